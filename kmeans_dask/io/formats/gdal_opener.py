"""Remote files for GDAL, read through `storage` to share its credentials and its cache."""

import io
import posixpath
import re
from collections.abc import Callable
from typing import IO, Any

from rasterio.abc import FileContainer

from kmeans_dask.io import storage
from kmeans_dask.io.geo.sidecar_search import find_sidecars

# Other formats, such as VRT and ENVI, consist of several files whose names only GDAL knows.
_SINGLE_FILE_SUFFIX = re.compile(r"\.(jp[2fx]?|j2k|hgt|dt[012]|gri?b2?|fits)$", re.IGNORECASE)


class _GuardedFile(io.RawIOBase):
    """A file that passes read errors to `on_error`, because they cannot propagate through GDAL."""

    def __init__(self, file: IO[bytes], on_error: Callable[[Exception], None]) -> None:
        self._file, self._on_error = file, on_error

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except Exception as error:
            self._on_error(error)
            return b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def close(self) -> None:
        self._file.close()
        super().close()


class RemoteContainer(FileContainer):  # type: ignore[misc]
    """The file at the URL `location` and its siblings. GDAL opens the file as `path`."""

    def __init__(self, location: str, *, needs_overviews: bool) -> None:
        self._location = location
        url = location.partition("?")[0] if storage.is_http_url(location) else location
        match = re.fullmatch(r"(.+?://[^/]*/?)(.*)", url, re.DOTALL)
        assert match
        self._origin, self.path = match.groups()
        self._error: Exception | None = None
        self._paths: list[str] | None = None
        """The only files that GDAL can see. Otherwise it probes hundreds of sidecar names."""
        if url != location:  # A signed URL grants access to one object only.
            self._paths = [self.path]
        elif _SINGLE_FILE_SUFFIX.search(url):
            optional_urls = [url + ".msk", *[url + ".ovr"] * needs_overviews]
            urls = [url, *find_sidecars(url, is_tiff=False)]
            urls += [item for item in optional_urls if storage.is_readable(item)]
            self._paths = [item.removeprefix(self._origin) for item in urls if item]

    def check_requests(self) -> None:
        """Raise the first failure, which GDAL takes for an absent file or for the end of one."""
        if self._error:
            raise self._error

    def record_error(self, error: Exception) -> None:
        self._error = self._error or error

    def _request[T](self, function: Callable[[str], T], path: str) -> T:
        if self._paths is not None and path not in self._paths:
            raise FileNotFoundError(path)
        try:
            return function(self._location if path == self.path else self._origin + path)
        except FileNotFoundError, PermissionError:
            raise
        except Exception as error:
            self.record_error(error)
            raise FileNotFoundError(path) from error

    def open(self, path: str, mode: str = "r", **_: Any) -> _GuardedFile:
        return _GuardedFile(self._request(storage.open_binary, path), self.record_error)

    def isfile(self, path: str) -> bool:
        if self._paths is not None:
            return path in self._paths
        try:
            return self._request(storage.is_readable, path)
        except FileNotFoundError:
            return False

    def size(self, path: str) -> int:
        with self.open(path) as file:
            return file.seek(0, io.SEEK_END)

    def isdir(self, path: str) -> bool:
        return self._paths is not None and path.strip("/.") == posixpath.dirname(self.path)

    def ls(self, path: str) -> list[str]:
        return [posixpath.basename(item) for item in self._paths or ()]

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(f"{path} is read-only")
