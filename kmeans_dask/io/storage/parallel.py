"""Operations on every file of a large directory tree, divided among workers by subdirectory."""

import contextlib
import errno
import functools
import itertools
import os
from collections.abc import Callable, Sequence

from kmeans_dask.io.storage.files import remove_files, remove_path
from kmeans_dask.io.storage.listing import (
    FileInfo,
    compute_size,
    list_directory,
    stat_path,
    walk_files,
)
from kmeans_dask.io.storage.paths import get_relative_path, to_local_path

_SUBTREES_PER_CORE = 4
_MAX_LISTED_DIRECTORIES = 128  # For each level of the tree. This process lists them serially.
_FILES_PER_ITEM = 64

type FileSizes = dict[str, int]
"""The size in bytes of some files, by relative path."""
type _TreePart = str | tuple[FileInfo, ...]
"""A directory with everything below it, or a batch of files."""


class ParallelMap:
    """Calls a picklable, idempotent function on each of some items. This base class is serial."""

    @property
    def core_count(self) -> int:
        return 1

    def __call__[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return list(map(function, items))


SERIAL_MAP = ParallelMap()


def map_files[R](
    function: Callable[[FileSizes], R], directory: str, parallel_map: ParallelMap = SERIAL_MAP
) -> list[R]:
    """Call `function` on disjoint batches of the files that `list_files(directory)` lists."""
    directory = to_local_path(directory).rstrip("/")
    parts = _split_tree(directory, parallel_map.core_count)
    return parallel_map(functools.partial(_apply_to_part, function, directory), parts)


def get_total_size(location: str, parallel_map: ParallelMap = SERIAL_MAP) -> int:
    """Return the size in bytes of a file or a directory tree, or raise `FileNotFoundError`."""
    if (info := stat_path(to_local_path(location))) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location)
    if not info.is_directory or parallel_map.core_count == 1:
        return compute_size(info)
    return sum(map_files(_sum_sizes, location, parallel_map))


def remove_tree(directory: str, parallel_map: ParallelMap = SERIAL_MAP) -> None:
    """Delete `directory` as `remove_path` does."""
    directory = to_local_path(directory).rstrip("/")
    if parallel_map.core_count > 1 and not os.path.islink(directory):
        parts = _split_tree(directory, parallel_map.core_count)
        parallel_map(functools.partial(_remove_part, directory), parts)
    remove_path(directory)


def _split_tree(root: str, core_count: int) -> list[_TreePart]:
    """List `root` breadth-first until it has enough subtrees for `core_count` cores."""
    target_count = min(_SUBTREES_PER_CORE * (core_count - 1), _MAX_LISTED_DIRECTORIES)
    directories, files = [root], list[FileInfo]()
    while 0 < len(directories) < target_count:
        entries = [info for directory in directories for info in list_directory(directory)]
        files += (info for info in entries if not info.is_directory)
        directories = [
            info.location
            for info in entries
            if info.is_directory and not os.path.islink(info.location)
        ]
    return [*directories, *itertools.batched(files, _FILES_PER_ITEM, strict=False)]


def _apply_to_part[R](function: Callable[[FileSizes], R], root: str, part: _TreePart) -> R:
    files = walk_files(part, follow_links=False) if isinstance(part, str) else part
    return function({get_relative_path(root, info.location): info.size for info in files})


def _sum_sizes(sizes: FileSizes) -> int:
    return sum(sizes.values())


def _remove_part(root: str, part: _TreePart) -> None:
    if isinstance(part, str):
        remove_path(part)
        return
    with contextlib.suppress(FileNotFoundError):  # The task may run twice.
        remove_files(root, [get_relative_path(root, info.location) for info in part])
