"""The pixels of images that are Dask arrays.

Each pass is one graph on all arrays. Computing arrays or slices separately would repeat whatever
they share upstream, such as the minimum in `x - x.min()`.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kmeans_dask.core.pixels import Array, Window, make_full_window
from kmeans_dask.core.points import ChunkLocation
from kmeans_dask.engine.chunking import compute_chunk_area, compute_chunk_shape
from kmeans_dask.engine.passes.blocks import (
    BlockResult,
    Partition,
    WindowRun,
    load_partition,
)
from kmeans_dask.engine.passes.data_pass import (
    ImagePixels,
    PartitionFunction,
    Slab,
    accumulate_counts,
)
from kmeans_dask.engine.sources import (
    SourceReader,
    attach_window_values,
    is_lazy_page,
    strip_pixels,
)
from kmeans_dask.execution.base import Runner, Task, WorkerCrash
from kmeans_dask.execution.batches import retry_in_parts
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import ExecutionOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class PersistedRaster(ArrayRaster):
    """A raster whose Dask array is in the workers' memory, in blocks of whole chunks."""


def persist_pages(
    pages: Sequence[Raster], options: ExecutionOptions, runner: Runner
) -> list[Raster]:
    """Return `pages` with as many of their Dask arrays persisted as `options.cache` allows."""
    pages = list(pages)
    lazy_pages = {index: page for index, page in enumerate(pages) if is_lazy_page(page)}
    if not lazy_pages:
        return pages
    from kmeans_dask.engine.passes.graphs import merge_chunks

    free_bytes, arrays = runner.get_cache_bytes(options.cache_bytes), {}
    for index, page in lazy_pages.items():
        free_bytes -= page.array.nbytes
        if free_bytes >= 0 and not isinstance(page, PersistedRaster):
            work = math.prod(page.shape) / compute_chunk_area(page.format, options.chunk_size)
            arrays[index] = merge_chunks(get_block_array(page, options.chunk_size), work, runner)
    for index, array in zip(arrays, runner.persist_collections(list(arrays.values())), strict=True):
        pages[index] = PersistedRaster(**vars(lazy_pages[index]) | {"array": array})
    return pages


def get_block_array(page: ArrayRaster, chunk_size: int) -> Any:
    """Return the pixels of `page` as a Dask array whose blocks are whole chunks, with all bands."""
    import dask.array as da

    if isinstance(page, PersistedRaster):
        return page.array
    chunks = (*compute_chunk_shape(page, chunk_size), -1)
    if is_lazy_page(page):
        return page.array.rechunk(chunks, method="tasks")
    return da.from_array(page.array, chunks, name=False, asarray=False)


class ChunkedImages(ImagePixels):
    """Each input is an array, and is one item of a pass. A pass is one slab."""

    def _index_items(self) -> Array:
        from kmeans_dask.engine.passes.graphs import add_halo, map_windows

        self._input_indices = self._scan.get_valid_indices().tolist()
        self._pages = [self._scan.split_pages[index][0] for index in self._input_indices]
        pixel_offsets = accumulate_counts(self._scan.pixel_counts[self._input_indices])
        self._partition_arrays = []
        for image_index, page in enumerate(self._pages):
            assert isinstance(page, ArrayRaster)
            offset, window = int(pixel_offsets[image_index]), make_full_window(page.shape)
            location = ChunkLocation(image_index, 0, offset, page.shape, window)
            run = WindowRun(self._input_indices[image_index], strip_pixels(page), location)
            make_partition = functools.partial(_make_partition, self._reader, run)
            array = get_block_array(page, self._reader.settings.chunk_size)
            array, axis_slices = add_halo(array, self._reader.preprocessing.radius)
            self._partition_arrays.append(map_windows(make_partition, [array], "fit", axis_slices))
        return pixel_offsets

    def _iter_slabs(self, runner: Runner, first_item: int) -> Iterator[Slab]:
        from kmeans_dask.engine.passes.graphs import concatenate_blocks

        items = range(first_item, len(self._partition_arrays))
        yield Slab(items, concatenate_blocks(self._partition_arrays[first_item:]))

    def _fill_cache(self) -> None:
        """Keep the converted chunks of the first blocks, in what the persisted arrays leave."""
        from kmeans_dask.engine.passes.graphs import persist_first_blocks

        runner = self._context.runner
        free_bytes = runner.get_cache_bytes(self._reader.settings.cache_bytes)
        free_bytes -= sum(p.array.nbytes for p in self._pages if isinstance(p, PersistedRaster))
        for index, array in enumerate(self._partition_arrays):
            block_sizes = functools.reduce(np.multiply.outer, map(np.array, array.chunks[:-1]))
            cumulative_bytes = block_sizes.cumsum() * self._cached_bytes_per_pixel
            if block_count := int(np.searchsorted(cumulative_bytes, free_bytes, side="right")):
                free_bytes -= int(cumulative_bytes[block_count - 1])
                cached_array = persist_first_blocks(load_partition, array, block_count, runner)
                self._partition_arrays[index] = cached_array

    def _retry_crashed_items(
        self, function: PartitionFunction, items: range
    ) -> Iterator[tuple[range, BlockResult]]:
        from kmeans_dask.engine.passes.graphs import concatenate_blocks, map_reduce

        def make_task(batch: range) -> Task:
            arrays = self._partition_arrays[batch.start : batch.stop]
            return map_reduce(function, concatenate_blocks(arrays), "fit")

        for batch, result in retry_in_parts(self._context.runner, make_task, items, name="fit"):
            if isinstance(result, WorkerCrash):
                result = self._make_crash_result(self._input_indices[batch.start])
            yield batch, result


def _make_partition(reader: SourceReader, run: WindowRun, window: Window, block: Any) -> Partition:
    halo_window = reader.preprocessing.get_halo_window(window, run.page.shape)
    page = attach_window_values(run.page, halo_window, block)
    return Partition(
        reader, [WindowRun(run.input_index, page, run.location._replace(window=window))]
    )
