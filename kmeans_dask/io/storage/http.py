"""The HTTP file system: URLs are sent as given, and only status 404 or 410 means "absent"."""

import asyncio
import contextlib
import errno
import re
import urllib.parse
from collections.abc import AsyncIterator
from typing import IO, Any

import aiohttp
import yarl
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem
from fsspec.utils import range_response_window

from kmeans_dask.io.storage import errors

_MAX_RETRY_AFTER_SECONDS = 60
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=120)  # The default limits a whole body.
_ORIGIN_AND_TARGET = re.compile(r"(\w+://[^/?#]*)(.*)", re.DOTALL)
_LITERAL_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_ZARR_METADATA_NAMES = ("/zarr.json", "/.zgroup", "/.zarray", "/.zattrs", "/.zmetadata")


class StrictHttpFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """fsspec's HTTP file system, which would report any failed request as a missing file."""

    def __init__(self, **options: Any) -> None:
        client_options = {"requote_redirect_url": False, "timeout": _TIMEOUT}
        super().__init__(client_kwargs=client_options | options.pop("client_kwargs", {}), **options)

    def encode_url(self, url: str) -> yarl.URL:
        """Escape only what a request cannot contain: a signature covers the exact encoding."""
        match = _ORIGIN_AND_TARGET.fullmatch(url)
        assert match
        target = urllib.parse.quote(_LITERAL_PERCENT.sub("%25", match[2]), "%/?#[]@!$&'()*+,;=:|")
        return yarl.URL(f"{str(yarl.URL(match[1])).rstrip('/')}{target}", encoded=True)

    @contextlib.asynccontextmanager
    async def _get_response(self, url: str, byte_range: str | None = None) -> AsyncIterator[Any]:
        """Yield the response to a GET. Retry it after status 408, 429 or 5xx, and then raise."""
        options = dict(self.kwargs)
        self._set_request_auth(url, options)
        if byte_range:  # Offsets and sizes must refer to the file, not to a compressed transfer.
            range_headers = {"Range": byte_range, "Accept-Encoding": "identity"}
            options["headers"] = options.get("headers", {}) | range_headers
        session = await self.set_session()
        for delay_seconds in (*errors.RETRY_DELAYS_SECONDS, None):
            async with session.get(self.encode_url(url), **options) as response:
                status, retry_after = response.status, response.headers.get("Retry-After", "")
                if status < 400 or (status == 416 and byte_range == "bytes=0-0"):
                    yield response
                    return
            # A bucket without list permission answers 403 for each file name that Zarr probes.
            if status == 403 and url.endswith(_ZARR_METADATA_NAMES):
                raise FileNotFoundError(errno.ENOENT, "HTTP 403 Forbidden", url)
            if delay_seconds is None or not (status in (408, 429) or status >= 500):
                raise errors.make_status_error(url, status)
            requested_seconds = int(retry_after) if retry_after.isdecimal() else 0
            await asyncio.sleep(
                max(delay_seconds, min(requested_seconds, _MAX_RETRY_AFTER_SECONDS))
            )

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        # Not HEAD: a URL is signed for one method, and only a range request shows range support.
        async with self._get_response(url, "bytes=0-0") as response:
            headers, size = response.headers, response.content_length
            if has_ranges := response.status in (206, 416):
                await response.read()  # Otherwise the connection is not reused.
                total = headers.get("Content-Range", "").rpartition("/")[2]
                size = 0 if response.status == 416 else int(total) if total.isdecimal() else None
        versions = {key: headers[key] for key in ("ETag", "Last-Modified") if key in headers}
        is_seekable = has_ranges and size is not None
        return {"name": url, "type": "file", "size": size, "partial": is_seekable, **versions}

    async def _exists(self, path: str, **_: Any) -> bool:
        try:
            return bool(await self._info(path))
        except FileNotFoundError:
            return False

    async def _cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        if end is not None and (start or 0) == end:
            return b""
        is_whole = start is None and end is None
        byte_range = None if is_whole else await self._process_limits(url, start, end)
        async with self._get_response(url, byte_range) as response:
            content: bytes = await response.read()
        if is_whole:
            return content
        return bytes(range_response_window(content, response.status, response.headers, start, end))

    def _raise_not_found_for_status(self, response: Any, url: str) -> None:
        if response.status >= 400:
            raise errors.make_status_error(url, response.status)

    def download_file(self, url: str, file: IO[bytes]) -> None:
        """Replace the content of `file` with that of `url`, in bounded memory."""

        async def copy_body() -> None:
            async with self._get_response(url) as response:
                async for data in response.content.iter_any():
                    file.write(data)

        file.seek(0)
        file.truncate()
        sync(self.loop, copy_body)
        file.flush()
