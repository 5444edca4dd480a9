"""Digests of the content of inputs, which decide where their fingerprints cannot."""

import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from kmeans_dask.batch.inputs.collection import InputFile
from kmeans_dask.batch.inputs.dependencies import get_suffix, iter_store_files
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.detection import is_zarr

_RANGE_BYTES = 64 << 20  # About as much work as one chunk of pixels.
_READ_BYTES = 4 << 20


class _ByteRange(NamedTuple):
    name: str
    """The role of the file in its input. Unlike `location`, it does not change in a move."""
    location: str
    start: int
    stop: int


def compute_input_digest(
    input_file: InputFile,
    parallel_map: storage.ParallelMap = storage.SERIAL_MAP,
    *,
    ignore_labels: bool = False,
) -> int:
    """Return a 64-bit hash of the input and its dependencies, or 0 if they cannot be read."""
    try:
        ranges, metadata_digest = list[_ByteRange](), 0
        for name, file in _iter_files(input_file, ignore_labels):
            if isinstance(file, int):
                metadata_digest += file
                continue
            # The last range is open, because a web server need not give the size.
            offsets = [*range(0, max(file.size, 1), _RANGE_BYTES), sys.maxsize]
            ranges += (
                _ByteRange(name, file.location, *pair) for pair in itertools.pairwise(offsets)
            )
        parallel_map = parallel_map if len(ranges) > 1 else storage.SERIAL_MAP
        return sum(parallel_map(_hash_range, ranges), metadata_digest) % 2**64
    except OSError:  # The reader reports the cause.
        return 0


def should_hash(input_file: InputFile) -> bool:
    """Return whether a record needs the input's digest. An ETag saves a second download."""
    return not (storage.is_url(input_file.location) and input_file.has_version)


def is_input_unchanged(
    record: InputRecord,
    input_file: InputFile,
    parallel_map: storage.ParallelMap = storage.SERIAL_MAP,
    *,
    ignore_labels: bool = False,
) -> bool:
    """Return whether `record` describes the present content of `input_file`."""
    if record.fingerprint == input_file.fingerprint:
        return True
    if not record.fingerprint:  # Version 1 recorded only the size and the modification time.
        return record.mtime_fingerprint == input_file.mtime_fingerprint and input_file.has_version
    if not record.input_digest or (record.bytes_in != input_file.size):
        return False
    digest = compute_input_digest(input_file, parallel_map, ignore_labels=ignore_labels)
    return digest == record.input_digest


def _iter_files(
    input_file: InputFile, ignore_labels: bool
) -> Iterator[tuple[str, storage.FileInfo | int]]:
    """Yield all files of the input as `iter_store_files` does, each named by its role."""
    for index, location in enumerate((input_file.location, *input_file.dependencies)):
        role = f"{index}{get_suffix(location) if index else ''}"
        if not index and _is_scene_directory(input_file):
            continue
        entry = storage.stat_path(location)
        if not entry or (entry.version is None and storage.is_http_store(location)):
            raise FileNotFoundError(location)
        if entry.is_directory:
            for name, file in iter_store_files(location, ignore_labels=ignore_labels):
                yield f"{role}/{name}", file
        else:
            yield role, entry


def _is_scene_directory(input_file: InputFile) -> bool:
    """Return whether the input is a directory of which only the dependencies are read."""
    location, dependencies = input_file.location, input_file.dependencies
    return (
        bool(dependencies) and dependencies[0].startswith(f"{location}/") and not is_zarr(location)
    )


def _hash_range(byte_range: _ByteRange) -> int:
    name, location, position, stop = byte_range
    digest = xxhash.xxh3_64(ascii((name, position)).encode())
    with storage.open_binary(location) as file:
        if position:
            file.seek(position)
        while position < stop and (block := file.read(min(_READ_BYTES, stop - position))):
            digest.update(block)
            position += len(block)
    return digest.intdigest()
