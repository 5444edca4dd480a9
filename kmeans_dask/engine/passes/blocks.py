"""Partitions, the pixels that one task reads, and the map step that applies a function to them.

A partition describes its pixels and does not contain them. A task streams through its chunks, one
in memory at a time, and returns their sum as one `BlockResult`.
"""

import dataclasses
import functools
import itertools
import logging
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kmeans_dask.core.pixels import Array, Window, get_relative_window, make_full_window
from kmeans_dask.core.points import ChunkLocation, Points
from kmeans_dask.core.reductions import BlockFunction
from kmeans_dask.engine.chunking import compute_chunk_shape, list_chunk_windows
from kmeans_dask.engine.halo_reads import read_halo_windows
from kmeans_dask.engine.sources import Source, SourceReader
from kmeans_dask.errors import InputError
from kmeans_dask.io.raster import Raster

logger = logging.getLogger("kmeans_dask")


class InputFailure(NamedTuple):
    input_index: int
    error_message: str


@dataclasses.dataclass(frozen=True)
class BlockResult:
    """The result of a block function, and the inputs that could not be read."""

    partial_result: Any = None
    failures: tuple[InputFailure, ...] = ()

    def __add__(self, other: BlockResult) -> BlockResult:
        partial_results = [
            partial_result
            for partial_result in (self.partial_result, other.partial_result)
            if partial_result is not None
        ]
        total = functools.reduce(operator.add, partial_results) if partial_results else None
        return BlockResult(total, self.failures + other.failures)


def sum_pairwise(results: Iterable[BlockResult]) -> BlockResult:
    """Sum `results` as they are produced, merging each long histogram only a few times."""
    levels: list[BlockResult] = []
    for count, result in enumerate(results, start=1):
        levels.append(result)
        while count % 2 == 0:
            levels[-2:], count = [levels[-2] + levels[-1]], count // 2
    return functools.reduce(lambda later, earlier: earlier + later, reversed(levels), BlockResult())


type _InputPoints = Iterator[tuple[int, Iterator[Points]]]
"""The index of each input, with its chunks. Reading them may raise `InputError`."""


@dataclasses.dataclass(frozen=True)
class FileRun:
    """Consecutive inputs that are read whole."""

    sources: Sequence[Source]
    input_indices: Array
    pixel_offsets: Array
    """The global index of each input's first pixel, followed by the end of the last input."""
    first_image_index: int
    """The index of the first input among those that have not failed."""

    def iter_inputs(self, reader: SourceReader, pixel_indices: Array | None) -> _InputPoints:
        bounds = itertools.pairwise(self.pixel_offsets.tolist())
        for position, (start, stop) in enumerate(bounds):
            if pixel_indices is None or ((pixel_indices >= start) & (pixel_indices < stop)).any():
                yield int(self.input_indices[position]), self._read_input(reader, position, start)

    def _read_input(
        self, reader: SourceReader, position: int, pixel_offset: int
    ) -> Iterator[Points]:
        image_index = self.first_image_index + position
        for page_index, page in enumerate(reader.open_pages(self.sources[position])):
            window = make_full_window(page.shape)
            location = ChunkLocation(image_index, page_index, pixel_offset, page.shape, window)
            yield from _read_points(reader, page, location, _list_chunks(reader, page, window))
            pixel_offset += math.prod(page.shape)


@dataclasses.dataclass(frozen=True)
class WindowRun:
    """The `chunks` of the window `location.window` of one page, in row-major order."""

    input_index: int
    page: Raster
    location: ChunkLocation
    chunks: slice = slice(None)

    def iter_inputs(self, reader: SourceReader, pixel_indices: Array | None) -> _InputPoints:
        windows = [
            window
            for window in _list_chunks(reader, self.page, self.location.window, self.chunks)
            if _contains_any_pixel(self.location._replace(window=window), pixel_indices)
        ]
        if windows:
            yield self.input_index, _read_points(reader, self.page, self.location, windows)


@dataclasses.dataclass(frozen=True)
class Partition:
    """The runs that one task reads."""

    reader: SourceReader
    runs: Sequence[FileRun | WindowRun]


@dataclasses.dataclass(frozen=True)
class CachedPartition[Chunk = Points]:
    """The decoded chunks of a partition, and the inputs that could not be read."""

    chunks: Sequence[Chunk]
    failures: tuple[InputFailure, ...] = ()


def reduce_partition(
    block_function: BlockFunction,
    pixel_indices: Array | None,
    partition: Partition | CachedPartition,
) -> BlockResult:
    """Sum `block_function` over the chunks of `partition`. A failed input contributes nothing.

    If `pixel_indices` is given, chunks that contain none of those pixels may be skipped.
    """

    def reduce_chunks(chunks: Iterable[Points]) -> BlockResult:
        return sum_pairwise(BlockResult(block_function(points)) for points in chunks)

    def reduce_input(input_index: int, chunks: Iterator[Points]) -> BlockResult:
        try:
            return reduce_chunks(chunks)
        except InputError as error:
            logger.debug("An input failed.", exc_info=True)
            return BlockResult(None, (InputFailure(input_index, str(error)),))

    if isinstance(partition, CachedPartition):
        selected_chunks = (
            points
            for points in partition.chunks
            if _contains_any_pixel(points.location, pixel_indices)
        )
        return reduce_chunks(selected_chunks) + BlockResult(None, partition.failures)
    return sum_pairwise(
        reduce_input(input_index, chunks)
        for run in partition.runs
        for input_index, chunks in run.iter_inputs(partition.reader, pixel_indices)
    )


def load_partition(partition: Partition) -> CachedPartition:
    """Decode all chunks of `partition`."""
    result = reduce_partition(lambda points: [points], None, partition)
    return CachedPartition(result.partial_result or (), result.failures)


def _list_chunks(
    reader: SourceReader, page: Raster, window: Window, chunks: slice = slice(None)
) -> list[Window]:
    return list_chunk_windows(window, compute_chunk_shape(page, reader.settings.chunk_size), chunks)


def _read_points(
    reader: SourceReader, page: Raster, location: ChunkLocation, windows: list[Window]
) -> Iterator[Points]:
    assert reader.pixel_format
    halo_windows = [reader.preprocessing.get_halo_window(window, page.shape) for window in windows]
    chunks = read_halo_windows(reader.convert_page(page), halo_windows)
    for window, halo_window, chunk in zip(windows, halo_windows, chunks, strict=True):
        crop, location = get_relative_window(window, halo_window), location._replace(window=window)
        yield reader.preprocessing.extract_points(chunk, reader.pixel_format, crop, location)


def _contains_any_pixel(location: ChunkLocation | None, pixel_indices: Array | None) -> bool:
    if location is None or pixel_indices is None:
        return True
    return bool((location.find_offsets(pixel_indices) >= 0).any())
