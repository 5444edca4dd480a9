"""Flushing of local files to the disk. An object store is durable once a request returns."""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Iterable

from kmeans_dask.io.storage.listing import walk_files
from kmeans_dask.io.storage.paths import is_url

# Each `fsync` waits for the disk, whereas one `syncfs` also waits for other programs' data.
_MAX_FSYNC_COUNT = 32


def sync_paths(locations: Iterable[str]) -> None:
    """Flush the files and stores at `locations`, and the directory entries that name them."""
    paths = {os.path.abspath(location) for location in locations if not is_url(location)}
    directories = set(map(os.path.dirname, paths))
    for store in list(filter(os.path.isdir, paths)):
        for file in walk_files(store, follow_links=False):
            paths.update((file.location, os.path.dirname(file.location)))
            if _should_sync_file_system(len(paths)):
                break
    if not _should_sync_file_system(len(paths)):
        for path in (*paths, *directories):
            sync_path(path)
        return
    directories_by_device = {
        os.stat(path).st_dev: path for path in filter(os.path.isdir, directories)
    }
    for directory in directories_by_device.values():
        _sync_file_system(directory)


def sync_path(location: str) -> None:
    """Flush one file, or the entries of one directory, if it exists."""
    if is_url(location):
        return
    with contextlib.suppress(FileNotFoundError, PermissionError):
        descriptor = os.open(location, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    """Call `fsync`, unless the file system does not support it, as SMB for a directory."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def _should_sync_file_system(path_count: int) -> bool:
    return sys.platform == "linux" and path_count > _MAX_FSYNC_COUNT


def _sync_file_system(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), directory)
    finally:
        os.close(descriptor)
