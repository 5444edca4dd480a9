"""Atomic writes, and removal of the temporary files that a killed process leaves behind."""

import contextlib
import errno
import os
import posixpath
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from kmeans_dask.io.storage.errors import call_with_retries
from kmeans_dask.io.storage.files import exists, read_bytes, remove_path
from kmeans_dask.io.storage.paths import is_url, to_local_path
from kmeans_dask.io.storage.remote import (
    create_parent_directory,
    get_filesystem,
)
from kmeans_dask.io.storage.sync import sync_descriptor, sync_path

TEMPORARY_PREFIX_LENGTH = 50
"""How many characters of the target's name are in the name of its temporary file."""

_CONCURRENT_WRITE_SECONDS = 1.0
_TEMPORARY_NAME = re.compile(r"\.(?P<prefix>.+)\.[0-9a-f]{12}\.tmp", re.DOTALL)


def _make_temporary_name(target_name: str) -> str:
    return f".{target_name[:TEMPORARY_PREFIX_LENGTH]}.{os.urandom(6).hex()}.tmp"


@contextlib.contextmanager
def open_atomic(
    location: str, *, durable: bool = False, before_publish: Callable[[], object] = lambda: None
) -> Iterator[IO[bytes]]:
    """Yield a seekable file that replaces `location` only if the block exits without an error.

    A power failure leaves the old or the new content of an existing file. A new file is on the
    disk only with `durable`, or after `sync_paths`. `before_publish` is called when the new
    content is complete, and may raise to keep the old file.
    """
    if is_url(location := to_local_path(location)):
        # fsspec would commit a partial upload when the caller raises, so buffer on disk.
        with tempfile.NamedTemporaryFile() as file:
            yield file
            file.flush()
            before_publish()
            filesystem, path = get_filesystem(location)
            create_parent_directory(filesystem, path)
            call_with_retries(lambda: filesystem.put_file(file.name, path))
        return
    directory, name = os.path.split(os.path.abspath(location))
    os.makedirs(directory, exist_ok=True)
    temporary_path = os.path.join(directory, _make_temporary_name(name))
    try:
        with open(temporary_path, "w+b") as temporary_file:
            yield temporary_file
            if durable or os.path.lexists(location):
                temporary_file.flush()
                sync_descriptor(temporary_file.fileno())
        before_publish()
        os.replace(temporary_path, location)
    except BaseException:
        remove_path(temporary_path)
        raise
    if durable:
        sync_path(directory)


def write_bytes(location: str, content: bytes, *, durable: bool = False) -> None:
    """Write `content` to `location` atomically."""
    if is_url(location := to_local_path(location)):
        filesystem, path = get_filesystem(location)
        create_parent_directory(filesystem, path)
        call_with_retries(lambda: filesystem.pipe_file(path, content))
        return
    with open_atomic(location, durable=durable) as file:
        file.write(content)


def create_exclusive_file(url: str, content: bytes) -> None:
    """Write the unique `content` to a new remote file. Raise `FileExistsError` if it exists."""
    filesystem, path = get_filesystem(url)
    create_parent_directory(filesystem, path)
    try:
        filesystem.pipe_file(path, content, mode="create")
    except OSError as error:
        is_unsupported = error.errno == errno.ENOSYS or "If-None-Match" in str(error)
        if isinstance(error, FileExistsError) or not is_unsupported:
            raise
        # Without conditional writes, the last of the concurrent writers finds its own content.
        if exists(url):
            raise FileExistsError(url) from None
        write_bytes(url, content)
        time.sleep(_CONCURRENT_WRITE_SECONDS)
        if read_bytes(url) != content:
            raise FileExistsError(url) from None


def remove_temporary_files(directories: Iterable[str], targets: Iterable[str]) -> None:
    """Delete the temporary files of `targets` that `open_atomic` left in `directories`.

    No process may be writing to any of `targets`.
    """
    paths_by_target = defaultdict(list)
    for directory in filter(os.path.isdir, directories):
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if match := _TEMPORARY_NAME.fullmatch(entry.name):
                    paths_by_target[directory, match["prefix"]].append(entry.path)
    if not paths_by_target:  # `targets` may be a long lazy sequence.
        return
    for directory, name in map(posixpath.split, targets):
        for path in paths_by_target.pop((directory, name[:TEMPORARY_PREFIX_LENGTH]), ()):
            with contextlib.suppress(OSError):
                os.remove(path)
