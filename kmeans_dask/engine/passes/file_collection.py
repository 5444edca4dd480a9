"""The pixels of files and in-memory images, divided into partitions of equal work."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array, make_full_window
from kmeans_dask.core.points import ChunkLocation
from kmeans_dask.engine.chunking import (
    compute_chunk_area,
    compute_chunk_shape,
    compute_chunk_sizes,
    list_chunk_windows,
    split_range,
)
from kmeans_dask.engine.passes.blocks import (
    BlockResult,
    FileRun,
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
from kmeans_dask.engine.sources import crop_page
from kmeans_dask.execution.base import InlineRunner, Runner, Task, WorkerCrash
from kmeans_dask.execution.batches import retry_in_parts, split_work
from kmeans_dask.io.formats.arrays import ArrayRaster

logger = logging.getLogger("kmeans_dask")

_WORK_PER_ITEM = 1 / 16  # In chunks: opening a file, and merging its partial result.
_SLAB_TASKS_PER_CORE = 2
# A smaller local pass would spend over a twentieth of its time importing `dask.array`.
_MIN_LOCAL_GRAPH_PIXELS = 2**30


class _FileGroup(NamedTuple):
    """Consecutive valid inputs that are not split. Each is one item."""

    input_indices: Array
    first_image_index: int


class FileCollection(ImagePixels):
    """The items of a pass are whole files, and the chunks of the images that are split."""

    _cached_slabs: tuple[Slab, ...] = ()

    def _index_items(self) -> Array:
        scan, valid_indices = self._scan, self._scan.get_valid_indices()
        self._groups: list[_FileGroup | WindowRun] = []
        item_sizes: list[Array] = []
        split_indices = sorted(scan.split_pages.keys() - scan.failures.keys())
        split_positions = valid_indices.searchsorted(split_indices).tolist()
        pixel_offset = 0
        for previous, position in itertools.pairwise([-1, *split_positions, len(valid_indices)]):
            if len(input_indices := valid_indices[previous + 1 : position]):
                self._groups.append(_FileGroup(input_indices, previous + 1))
                item_sizes.append(scan.pixel_counts[input_indices])
                pixel_offset += int(item_sizes[-1].sum())
            for input_index in valid_indices[position : position + 1].tolist():
                for page_index, page in enumerate(scan.split_pages[input_index]):
                    window = make_full_window(page.shape)
                    location = ChunkLocation(position, page_index, pixel_offset, page.shape, window)
                    self._groups.append(WindowRun(input_index, page, location))
                    item_shape = page.shape
                    if page.random_access:
                        item_shape = compute_chunk_shape(page, self._reader.settings.chunk_size)
                    item_sizes.append(compute_chunk_sizes(page.shape, item_shape))
                    pixel_offset += math.prod(page.shape)
        self._group_starts = list(itertools.accumulate(map(len, item_sizes), initial=0))
        pixel_counts = np.concatenate(item_sizes)
        chunk_area = compute_chunk_area(self.format, self._reader.settings.chunk_size)
        self._item_work = pixel_counts / chunk_area + _WORK_PER_ITEM
        return accumulate_counts(pixel_counts)

    def _select_runner(self) -> Runner:
        runner = self._context.runner
        if not (self._cached_slabs or isinstance(self._scan.sources[0], list)):
            runner = runner.file_runner
        is_one_chunk = len(self._item_work) == 1 and self._item_work[0] <= 1 + _WORK_PER_ITEM
        # Starting a thread takes a tenth of a small photo's fit.
        is_inline = is_one_chunk and runner.is_local and runner.supports_graphs
        return InlineRunner() if is_inline else runner

    def _uses_graphs(self, runner: Runner) -> bool:
        is_large = self.pixel_count >= _MIN_LOCAL_GRAPH_PIXELS and runner.core_count > 1
        return runner.prefers_graphs or (runner.supports_graphs and is_large)

    def _iter_slabs(self, runner: Runner, first_item: int) -> Iterator[Slab]:
        if self._cached_slabs and not first_item:
            yield from self._cached_slabs
            first_item = self._cached_slabs[-1].items.stop
        yield from self._make_slabs(runner, range(first_item, len(self._item_work)))

    def _make_slabs(
        self, runner: Runner, items: range, *, for_cache: bool = False
    ) -> Iterator[Slab]:
        batches = split_work(self._item_work[: items.stop], runner, items.start)
        if not self._uses_graphs(runner) or (len(items) == 1 and not for_cache):
            yield from (Slab(batch, self._make_partition(batch)) for batch in batches)
            return
        from kmeans_dask.engine.passes.graphs import from_partitions

        while slab := list(itertools.islice(batches, _SLAB_TASKS_PER_CORE * runner.core_count)):
            partitions = list(map(self._make_partition, slab))
            array = from_partitions(partitions, "cache" if for_cache else "fit")
            yield Slab(range(slab[0].start, slab[-1].stop), array)

    def _make_partition(self, items: range) -> Partition:
        runs: list[FileRun | WindowRun] = []
        for group_index, span in split_range(items, self._group_starts):
            group = self._groups[group_index]
            if isinstance(group, _FileGroup):
                input_indices = group.input_indices[span]
                first_item = self._group_starts[group_index] + span.start
                offsets = self._pixel_offsets[first_item : first_item + len(input_indices) + 1]
                sources = list(map(self._scan.sources.__getitem__, input_indices.tolist()))
                image_index = group.first_image_index + span.start
                runs.append(FileRun(sources, input_indices, offsets, image_index))
            else:
                runs += self._select_chunks(group, span)
        return Partition(self._reader, runs)

    def _select_chunks(self, run: WindowRun, chunks: slice) -> list[WindowRun]:
        """Return runs for the `chunks` of a page. Those for a cluster carry no other pixels."""
        input_index, page, location = run.input_index, run.page, run.location
        if not page.random_access:
            return [run]
        if self._context.runner.shares_memory or not isinstance(page, ArrayRaster):
            return [WindowRun(input_index, page, location, chunks)]
        chunk_shape = compute_chunk_shape(page, self._reader.settings.chunk_size)
        runs = []
        for window in list_chunk_windows(location.window, chunk_shape, chunks):
            cropped_page = crop_page(
                page, self._reader.preprocessing.get_halo_window(window, page.shape)
            )
            runs.append(WindowRun(input_index, cropped_page, location._replace(window=window)))
        return runs

    def _should_fill_cache(self) -> bool:
        # Workers that joined after the cache was filled would have no partitions.
        return self._context.runner.core_count >= 2 * self._cache_core_count

    def _fill_cache(self) -> None:
        runner, self._cached_slabs = self._context.runner, ()
        cache_bytes = runner.get_cache_bytes(self._reader.settings.cache_bytes)
        max_pixels = cache_bytes // self._cached_bytes_per_pixel
        item_count = int(np.searchsorted(self._pixel_offsets, max_pixels, side="right")) - 1
        is_complete = item_count == len(self._item_work)
        logger.debug(
            "Keeping %s blocks in memory between iterations.", "all" if is_complete else item_count
        )
        if not item_count:
            return
        slabs = list(self._make_slabs(runner, range(item_count), for_cache=True))
        if self._uses_graphs(runner):
            from kmeans_dask.engine.passes.graphs import map_partitions

            arrays = [map_partitions(load_partition, slab.partitions, "cache") for slab in slabs]
            cached = runner.persist_collections(arrays)
        else:
            tasks = (functools.partial(load_partition, slab.partitions) for slab in slabs)
            cached = [partition for _, partition in runner.map_tasks(tasks, ordered=True)]
        self._cached_slabs = tuple(map(Slab, (slab.items for slab in slabs), cached, strict=True))

    def _retry_crashed_items(
        self, function: PartitionFunction, items: range
    ) -> Iterator[tuple[range, BlockResult]]:
        def make_task(batch: range) -> Task:
            return functools.partial(function, self._make_partition(batch))

        for batch, result in retry_in_parts(self._select_runner(), make_task, items, name="fit"):
            if isinstance(result, WorkerCrash):
                [run] = self._make_partition(batch).runs
                index = run.input_index if isinstance(run, WindowRun) else int(run.input_indices[0])
                result = self._make_crash_result(index)
            yield batch, result
