"""Reading, copying and deleting files."""

import copy
import errno
import functools
import io
import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from typing import IO, Any, cast

from kmeans_dask.io.storage.cache import BlockReader, get_cache
from kmeans_dask.io.storage.errors import call_with_retries
from kmeans_dask.io.storage.paths import is_http_url, is_url, to_local_path
from kmeans_dask.io.storage.remote import (
    create_parent_directory,
    get_filesystem,
)

# s3fs reads 50 MiB ahead by default, and a tile is often a thousandth of that.
_READ_AHEAD_BYTES = 256 * 1024
_BUFFER_BYTES = 4096
_GLOB_CHARACTER = re.compile(r"[*?\[]")


def exists(location: str) -> bool:
    """Return whether `location` exists. A broken symbolic link counts as existing."""
    if not is_url(location := to_local_path(location)):
        return os.path.lexists(location)
    filesystem, path = get_filesystem(location)
    if filesystem.async_impl and not is_http_url(location):
        return bool(call_with_retries(lambda: filesystem.exists(path)))
    try:  # fsspec's generic `exists` returns false after any error.
        return bool(request_info(location))
    except FileNotFoundError, NotADirectoryError:
        return False


def is_readable(location: str) -> bool:
    """Return whether an optional file, such as a sidecar, exists and may be read."""
    try:
        return exists(location)
    except PermissionError:  # Without list permission, a bucket denies access to a missing key.
        return False


def request_info(location: str) -> dict[str, Any]:
    """Return fsspec's details of a URL. A job asks a web server for an absent file only once."""
    (filesystem, path), (cache, is_job_cache) = get_filesystem(location), get_cache()
    if error := cache.lookup_errors.get(location):
        raise copy.copy(error)
    try:
        return dict(call_with_retries(lambda: filesystem.info(path)))
    except (FileNotFoundError, PermissionError) as error:
        if is_job_cache and is_http_url(location):
            cache.lookup_errors[location] = copy.copy(error)  # A copy has no traceback.
        raise


def open_binary(location: str) -> IO[bytes]:
    """Open the file at `location` for seekable binary reading."""
    if not is_url(location := to_local_path(location)):
        return open(location, "rb")
    if location.startswith(("http://", "https://", "sftp://", "ssh://")):
        return _open_cached_file(location)
    filesystem, path = get_filesystem(location)
    file = call_with_retries(lambda: filesystem.open(path, "rb", block_size=_READ_AHEAD_BYTES))
    if filesystem.async_impl:  # These files keep their offset after a failed read.
        read = file.read
        file.read = lambda length=-1: call_with_retries(lambda: read(length))
    return cast(IO[bytes], file)


def _open_cached_file(location: str) -> IO[bytes]:
    (filesystem, path), (cache, is_job_cache) = get_filesystem(location), get_cache()
    info = request_info(location)
    if info["type"] == "directory":
        raise IsADirectoryError(location)
    size, version = info["size"], (info.get("ETag"), info.get("Last-Modified"))
    # A job writes to SFTP too, whose one-second timestamps do not tell two versions apart.
    is_shared = is_http_url(location) and (is_job_cache or any(version))
    key = (location, size, version) if is_shared else object()

    def fetch_range(start: int, stop: int) -> bytes:
        return bytes(call_with_retries(lambda: filesystem.cat_file(path, start, min(stop, size))))

    def download_file(file: IO[bytes]) -> None:
        call_with_retries(lambda: filesystem.download_file(path, file))

    if info.get("partial", True):
        reader = BlockReader(size, functools.partial(cache.get_blocks, key, fetch=fetch_range))
    else:
        download = cache.get_download(key, download_file)
        reader = BlockReader(download.size, download.read_blocks)
    return io.BufferedReader(reader, _BUFFER_BYTES)


def read_bytes(location: str) -> bytes:
    if not is_url(location := to_local_path(location)) or is_http_url(location):
        with open_binary(location) as file:
            return file.read()
    filesystem, path = get_filesystem(location)
    return bytes(call_with_retries(lambda: filesystem.cat_file(path)))


def copy_file(source: str, target: str) -> None:
    """Copy `source` to `target` on the server. Both must be URLs of one file system."""
    (filesystem, source_path), (_, target_path) = get_filesystem(source), get_filesystem(target)
    create_parent_directory(filesystem, target_path)
    call_with_retries(lambda: filesystem.cp_file(source_path, target_path))


def remove_path(location: str) -> None:
    """Delete the file or directory tree at `location`, if it exists. Links are not followed."""
    if not exists(location := to_local_path(location)):
        return
    if is_url(location):
        filesystem, path = get_filesystem(location)
        if filesystem.async_impl:
            _remove_objects(filesystem, call_with_retries(lambda: filesystem.find(path)))
        else:
            filesystem.rm(path, recursive=True)
    elif os.path.isdir(location) and not os.path.islink(location):
        shutil.rmtree(location)
    else:
        os.remove(location)


def remove_files(directory: str, relative_paths: Sequence[str]) -> None:
    """Delete the files at `relative_paths` in `directory`."""
    if is_url(directory := to_local_path(directory)):
        filesystem, path = get_filesystem(directory)
        _remove_objects(filesystem, [f"{path}/{name}" for name in relative_paths])
        return
    for name in relative_paths:
        os.remove(os.path.join(directory, name))


def _remove_objects(filesystem: Any, paths: list[str]) -> None:
    # `rm` deletes in bulk, but expands brackets and asterisks in a name as a glob pattern.
    if any(_GLOB_CHARACTER.search(path) for path in paths):
        for path in paths:
            call_with_retries(functools.partial(filesystem.rm_file, path))
    elif paths:
        call_with_retries(lambda: filesystem.rm(paths))
        # A bulk delete reports a denied key in its response body, which s3fs ignores.
        prefix = paths[0] if len(paths) == 1 else posixpath.commonpath(paths)
        if remaining := set(call_with_retries(lambda: filesystem.find(prefix))).intersection(paths):
            raise PermissionError(errno.EACCES, f"the store denied the delete of {min(remaining)}")
