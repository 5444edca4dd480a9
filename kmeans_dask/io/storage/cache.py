"""A cache on local disk, so that the passes of a job fetch each byte of a remote file once."""

import contextlib
import io
import itertools
import os
import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import IO, Any

BLOCK_BYTES = 64 * 1024
_MAX_READ_AHEAD_BLOCKS = 64
_MAX_CACHE_BYTES = 2 << 30
_MAX_FREE_SPACE_FRACTION = 1 / 8
_MAX_DOWNLOAD_COUNT = 16

type RangeFetcher = Callable[[int, int], bytes]
"""Takes the start and stop offsets, and returns those bytes of a file."""
type _BlockKey = tuple[Hashable, int]


class RemoteCache:
    """Blocks of remote files in one anonymous temporary file, with LRU eviction."""

    def __init__(self) -> None:
        self.lookup_errors: dict[str, OSError] = {}
        """The error of each HTTP URL that is absent or forbidden."""
        self._condition = threading.Condition()
        self._slots: OrderedDict[_BlockKey, tuple[int, int]] = OrderedDict()
        """The offset in `_file` and the length of each block."""
        self._pending_blocks: set[_BlockKey] = set()
        self._downloads: OrderedDict[Hashable, _Download] = OrderedDict()
        self._file: IO[bytes] | None = None
        self._max_block_count = 0

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def get_blocks(self, key: Hashable, indices: range, fetch: RangeFetcher) -> list[bytes]:
        """Return the first block of `indices` if it is cached, or else fetch a run from there."""
        with self._condition:
            self._condition.wait_for(lambda: (key, indices[0]) not in self._pending_blocks)
            if slot := self._slots.get((key, indices[0])):
                assert self._file
                self._slots.move_to_end((key, indices[0]))
                self._file.seek(slot[0])
                return [self._file.read(slot[1])]
            keys = list(itertools.takewhile(self._is_absent, ((key, index) for index in indices)))
            self._pending_blocks.update(keys)
        blocks = []
        try:
            data = fetch(indices[0] * BLOCK_BYTES, (indices[0] + len(keys)) * BLOCK_BYTES)
            starts = range(0, len(data), BLOCK_BYTES)
            blocks = [data[start : start + BLOCK_BYTES] for start in starts]
        finally:
            with self._condition:
                self._pending_blocks.difference_update(keys)
                with contextlib.suppress(OSError):  # A full disk only costs further requests.
                    for block_key, block in zip(keys, blocks, strict=False):
                        self._store_block(block_key, block)
                self._condition.notify_all()
        return blocks

    def _is_absent(self, key: _BlockKey) -> bool:
        return key not in self._slots and key not in self._pending_blocks

    def _store_block(self, key: _BlockKey, block: bytes) -> None:
        if not self._file:
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            max_bytes = min(_MAX_CACHE_BYTES, int(free_bytes * _MAX_FREE_SPACE_FRACTION))
            self._max_block_count = max(max_bytes // BLOCK_BYTES, 1)
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if len(self._slots) < self._max_block_count:
            offset = len(self._slots) * BLOCK_BYTES
        else:
            _, (offset, _) = self._slots.popitem(last=False)
        is_written = False
        try:
            self._file.seek(offset)
            is_written = self._file.write(block) == len(block)
        finally:  # The slot stays allocated, because the next offset follows from the slot count.
            self._slots[key if is_written else (object(), 0)] = offset, len(block)

    def get_download(self, key: Hashable, download: Callable[[IO[bytes]], None]) -> _Download:
        """Return the local copy of a file that can only be fetched whole."""
        with self._condition:
            copy = self._downloads[key] = self._downloads.get(key) or _Download()
            self._downloads.move_to_end(key)
            if len(self._downloads) > _MAX_DOWNLOAD_COUNT:
                self._downloads.popitem(last=False)
        copy.complete_download(download)
        return copy


class _Download:
    """A temporary file that is deleted when neither the cache nor a reader refers to it."""

    def __init__(self) -> None:
        self.size = -1
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def complete_download(self, download: Callable[[IO[bytes]], None]) -> None:
        with self._lock:
            if self.size < 0:
                download(self._file)
                self.size = self._file.tell()

    def read_blocks(self, indices: range) -> list[bytes]:
        with self._lock:
            self._file.seek(indices[0] * BLOCK_BYTES)
            return [self._file.read(BLOCK_BYTES)]


class BlockReader(io.RawIOBase):
    """A seekable file of `size` bytes. `get_blocks` returns one or more of the first `indices`."""

    def __init__(self, size: int, get_blocks: Callable[[range], list[bytes]]) -> None:
        self._size, self._get_blocks = size, get_blocks
        self._position = 0
        self._blocks: list[bytes] = []
        self._first_index = self._sequential_count = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to the negative offset {position}")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(target), self._size)
        while self._position < stop:
            index, offset = divmod(self._position, BLOCK_BYTES)
            data = self._get_block(index, stop)[offset : offset + stop - self._position]
            if not data:
                raise OSError(f"the server sent {self._position:,} of {self._size:,} bytes")
            target[self._position - start :][: len(data)] = data
            self._position += len(data)
        return self._position - start

    def _get_block(self, index: int, stop_offset: int) -> bytes:
        next_index = self._first_index + len(self._blocks)
        if not self._first_index <= index < next_index:
            # Read ahead as far as the file has been read in sequence, so few bytes are wasted.
            count = self._sequential_count + len(self._blocks) if index == next_index else 0
            read_ahead_index = index + min(count, _MAX_READ_AHEAD_BLOCKS)
            stop_offset = max(stop_offset, read_ahead_index * BLOCK_BYTES)
            indices = range(index, -(-min(stop_offset, self._size) // BLOCK_BYTES))
            self._blocks = self._get_blocks(indices) or [b""]
            self._first_index, self._sequential_count = index, count
        return self._blocks[index - self._first_index]


class _CacheScope:
    """The cache of this process, and the number of jobs that are using it."""

    cache, job_count, lock = RemoteCache(), 0, threading.Lock()


def get_cache() -> tuple[RemoteCache, bool]:
    """Return the cache of this process, and whether it ends with the jobs that are now running.

    The cache of a worker process does not, so it can hold only files that have a version.
    """
    return _CacheScope.cache, _CacheScope.job_count > 0


@contextlib.contextmanager
def cache_remote_files() -> Iterator[None]:
    """Start a job with an empty cache, and delete the cache afterwards. Calls can be nested."""
    with _CacheScope.lock:
        if not _CacheScope.job_count:
            _CacheScope.cache = RemoteCache()
        _CacheScope.job_count += 1
    try:
        yield
    finally:
        with _CacheScope.lock:
            _CacheScope.job_count -= 1
            if not _CacheScope.job_count:
                _CacheScope.cache = RemoteCache()
