"""The SFTP file system, with the atomic writes and the thread safety that jobs rely on."""

import contextlib
import io
import os
import posixpath
import stat
import tempfile
import threading
import urllib.parse
from typing import IO, Any

from fsspec.implementations.sftp import SFTPFileSystem

_MAX_TEMPORARY_PREFIX_LENGTH = 50


class AtomicSftpFileSystem(SFTPFileSystem):  # type: ignore[misc]
    """fsspec's SFTP file system, which writes in place and cannot copy."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("use_listings_cache", None)  # The base class passes every option to paramiko.
        # fsspec connects once for each thread, but Zarr's threads share their caller's connection,
        # and paramiko's client loses responses to concurrent requests.
        self._lock = threading.RLock()
        super().__init__(*args, **options)

    @property
    def ftp(self) -> Any:
        """The SFTP client. A server may close a connection that is idle during a long fit."""
        with self._lock:
            if self._client.get_channel().closed:
                self.client.close()
                self._connect()
            return self._client

    @ftp.setter
    def ftp(self, client: Any) -> None:
        self._client = client

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        # A URL parser would cut a file name at '?' or '#'.
        return "/" + path.partition("://")[2].partition("/")[2] if "://" in path else path or "/"

    @staticmethod
    def _get_kwargs_from_urls(urlpath: str) -> dict[str, Any]:
        options: dict[str, Any] = SFTPFileSystem._get_kwargs_from_urls(urlpath)
        texts = {key: options[key] for key in ("host", "username", "password") if key in options}
        port = {"port": options["port"]} if "port" in options else {}
        return {key: urllib.parse.unquote(text) for key, text in texts.items()} | port

    def info(self, path: str, **_: Any) -> Any:
        with self._lock:
            return super().info(path)

    def ls(self, path: str, detail: bool = False, **_: Any) -> Any:
        with self._lock:
            entries = super().ls(path, detail=True)
        if not detail:
            return sorted(entry["name"] for entry in entries)
        for entry in entries:
            if entry["type"] == "link" and self.isfile(entry["name"]):
                entry |= self.info(entry["name"])  # A link has the size and time of its target.
        return entries

    def rm(self, path: str | list[str], recursive: bool = False, **_: Any) -> None:
        """Delete `path`, which is literal: the base class would expand it as a glob pattern."""
        for name in map(self._strip_protocol, [path] if isinstance(path, str) else path):
            if not stat.S_ISDIR(self.ftp.lstat(name).st_mode):
                self.ftp.remove(name)
                continue
            if recursive:
                self.rm(self.ls(name), recursive=True)
            self.ftp.rmdir(name)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        with self._lock, self.ftp.open(self._strip_protocol(path), "rb") as file:
            start, end, _step = slice(start, end).indices(file.stat().st_size)
            # Unlike `read`, `readv` does not wait for each 32 kB response before the next request.
            return b"".join(file.readv([(start, end - start)])) if start < end else b""

    def makedirs(self, path: str, exist_ok: bool = False, mode: int = 0o777) -> None:
        if not self.isdir(path := self._strip_protocol(path)) and path.strip("/"):
            self.makedirs(posixpath.dirname(path), exist_ok=True, mode=mode)
            try:
                self.ftp.mkdir(path, mode)
            except OSError:
                if not self.isdir(path):  # Otherwise another worker has created it.
                    raise

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        self._upload_file(io.BytesIO(value), path, is_exclusive=mode == "create")

    def put_file(self, lpath: str, rpath: str, **_: Any) -> None:
        with open(lpath, "rb") as file:
            self._upload_file(file, rpath)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        with tempfile.TemporaryFile() as file:
            self.ftp.getfo(self._strip_protocol(path1), file)
            file.seek(0)
            self._upload_file(file, path2)

    def _upload_file(self, source: IO[bytes], path: str, *, is_exclusive: bool = False) -> None:
        """Write `source` to a temporary name, and rename it to `path`."""
        directory, name = posixpath.split(path := self._strip_protocol(path))
        temporary_name = f".{name[:_MAX_TEMPORARY_PREFIX_LENGTH]}.{os.urandom(6).hex()}.tmp"
        temporary_path = posixpath.join(directory, temporary_name)
        try:
            self.ftp.putfo(source, temporary_path)
            # The protocol's own rename fails if the target exists; the POSIX extension replaces it.
            (self.ftp.rename if is_exclusive else self.ftp.posix_rename)(temporary_path, path)
        except OSError:
            with contextlib.suppress(OSError):
                self.ftp.remove(temporary_path)
            if is_exclusive and self.exists(path):
                raise FileExistsError(path) from None
            raise
