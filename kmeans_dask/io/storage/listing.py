"""Streaming directory listings, with the size and version of each file."""

import errno
import hashlib
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kmeans_dask.io.storage.errors import call_with_retries
from kmeans_dask.io.storage.files import is_readable, request_info
from kmeans_dask.io.storage.paths import (
    get_relative_path,
    is_http_url,
    is_url,
    resolve_path,
    to_local_path,
)
from kmeans_dask.io.storage.remote import get_filesystem

_VERSION_KEYS = (
    *("ETag", "etag", "generation"),
    *("LastModified", "last_modified", "Last-Modified", "mtime", "created"),
)
_FILE_SUFFIX = re.compile(r"\.(?!zarr$)[a-z]\w{1,4}$", re.IGNORECASE)
ZARR_NODE_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")
"""A directory that contains one of these files is a Zarr group or array."""


class FileInfo(NamedTuple):
    """A file or a directory. Symbolic links are followed, and a broken one is an empty file."""

    location: str
    is_directory: bool = False
    size: int = 0
    version: object = None
    """The modification time or the ETag."""
    change_id: tuple[int, int] | None = None
    """The inode and status change time of a local file. No copy or `touch` can preserve them."""

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def fingerprint(self) -> int:
        """A hash of `size` and `version`, which changes when a file is modified."""
        return compute_digest(self.size, self.version)


def compute_digest(*values: object) -> int:
    """Return a 63-bit hash of `values`. Ledgers store it, so the formula must not change."""
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest()) >> 1


def stat_path(location: str) -> FileInfo | None:
    """Return the current `FileInfo` of `location`, or None if it does not exist."""
    try:
        if not is_url(location):
            return _make_local_info(location, os.stat(location))
        info = _make_remote_info(location, request_info(location))
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        if is_http_store(location):
            return FileInfo(location)  # Its size and version are unknown.
        if isinstance(error, PermissionError):
            raise
        return None
    may_be_directory_page = info.version is None or ".zarr" in location
    return FileInfo(location) if may_be_directory_page and is_http_store(location) else info


def is_http_store(location: str) -> bool:
    """Return whether `location` is a Zarr store on a web server, whose keys cannot be listed."""
    if not is_http_url(location) or "?" in location or _FILE_SUFFIX.search(location):
        return False
    return any(is_readable(f"{location}/{name}") for name in ZARR_NODE_METADATA_NAMES)


def list_directory(directory: str) -> Iterator[FileInfo]:
    """Yield the entries of `directory` in arbitrary order; none if it does not exist."""
    return _list_remote(directory, recursive=False) if is_url(directory) else _list_local(directory)


def list_names(directory: str) -> list[str]:
    """Return the names in `directory` without a `stat` call for each; none if it does not exist."""
    if is_url(directory):
        return [file.name for file in list_directory(directory)]
    try:
        return os.listdir(directory)
    except FileNotFoundError, NotADirectoryError:
        return []


def walk_files(directory: str, *, follow_links: bool = True) -> Iterator[FileInfo]:
    """Yield every file below `directory` in arbitrary order.

    With `follow_links`, the target of each link to a directory is visited once, so cycles end.
    """
    if is_url(directory):
        yield from _list_remote(directory, recursive=True)
        return
    pending_directories, visited_targets = [directory], set()
    while pending_directories:
        for info in _list_local(pending_directories.pop()):
            if not info.is_directory:
                yield info
            elif not os.path.islink(info.location):
                pending_directories.append(info.location)
            elif follow_links and (target := resolve_path(info.location)) not in visited_targets:
                visited_targets.add(target)
                pending_directories.append(info.location)


def list_files(directory: str) -> list[str]:
    """Return the relative path of every file below `directory`, skipping linked directories."""
    directory = to_local_path(directory).rstrip("/")
    files = walk_files(directory, follow_links=False)
    return [get_relative_path(directory, info.location) for info in files]


def compute_size(info: FileInfo) -> int:
    """Return the size in bytes of a file, or of all the files below a directory."""
    return sum(file.size for file in walk_files(info.location)) if info.is_directory else info.size


def _list_local(directory: str) -> Iterator[FileInfo]:
    prefix = directory.rstrip("/") + "/"
    try:
        entries = os.scandir(directory)
    except FileNotFoundError, NotADirectoryError:
        return
    with entries:
        for entry in entries:
            try:
                status = entry.stat()
            except OSError as error:
                if error.errno != errno.ELOOP:
                    yield FileInfo(prefix + entry.name, entry.is_dir(follow_symlinks=False))
                continue
            # Opening a pipe or a device could block indefinitely.
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                yield _make_local_info(prefix + entry.name, status)


def _list_remote(directory: str, *, recursive: bool) -> Iterator[FileInfo]:
    filesystem, path = get_filesystem(directory)
    path = path.rstrip("/")
    try:
        for details in _request_listing(filesystem, path, recursive=recursive):
            entry_path = details["name"].rstrip("/")
            # Storage consoles represent a directory by an empty object whose key ends in a slash.
            if entry_path == path or (recursive and details["name"].endswith("/")):
                continue
            # The name of an object below an empty path segment, as in 'a//b', starts with a slash.
            is_below = entry_path.startswith(f"{path}/")
            name = entry_path[len(path) + 1 :] if is_below else posixpath.basename(entry_path)
            yield _make_remote_info(f"{directory}/{name}", details)
    except FileNotFoundError, NotADirectoryError:
        return


def _request_listing(filesystem: Any, path: str, *, recursive: bool) -> Iterable[Mapping[str, Any]]:
    if hasattr(filesystem, "call_s3"):
        return _iter_s3_listing(filesystem, path, recursive=recursive)
    if recursive:
        return list(call_with_retries(lambda: filesystem.find(path, detail=True)).values())
    return list(call_with_retries(lambda: filesystem.ls(path, detail=True)))


def _iter_s3_listing(filesystem: Any, path: str, *, recursive: bool) -> Iterator[dict[str, Any]]:
    # s3fs's `ls` and `find` keep the full listing in memory, at about a kilobyte for each object.
    bucket, _, key = path.partition("/")
    parameters = {"Bucket": bucket, "Prefix": key and f"{key}/"}
    if not recursive:
        parameters["Delimiter"] = "/"
    while True:
        page = call_with_retries(lambda: filesystem.call_s3("list_objects_v2", **parameters))
        for item in page.get("CommonPrefixes", ()):
            if item["Prefix"].endswith("//"):  # No location could name this unnamed directory.
                nested_path = f"{bucket}/{item['Prefix'][:-1]}"
                yield from _iter_s3_listing(filesystem, nested_path, recursive=False)
            else:
                yield {"name": f"{bucket}/{item['Prefix']}", "type": "directory"}
        for item in page.get("Contents", ()):
            yield {"name": f"{bucket}/{item['Key']}", "type": "file", "size": item["Size"], **item}
        if not page.get("IsTruncated"):
            return
        parameters["ContinuationToken"] = page["NextContinuationToken"]


def _make_local_info(location: str, status: os.stat_result) -> FileInfo:
    is_directory, change_id = stat.S_ISDIR(status.st_mode), (status.st_ino, status.st_ctime_ns)
    return FileInfo(location, is_directory, status.st_size, status.st_mtime_ns, change_id)


def _make_remote_info(location: str, details: Mapping[str, Any]) -> FileInfo:
    version = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), None)
    return FileInfo(location, details["type"] == "directory", details.get("size") or 0, version)
