"""A data pass over images: its slabs are reduced on the workers, and summed with checkpoints."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.preprocessing.stage import Preprocessing
from kmeans_dask.core.reductions import BlockFunction, needs_chunk_location
from kmeans_dask.engine.header_scan import HeaderScan
from kmeans_dask.engine.passes.blocks import BlockResult, InputFailure, reduce_partition
from kmeans_dask.engine.passes.checkpoint import Checkpoint
from kmeans_dask.engine.sources import SourceReader, format_worker_crash
from kmeans_dask.execution.base import Runner, Task, WorkerCrash, is_dask_collection
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.readers import InMemoryRaster

# The first pass merges histograms of many megabytes. Later results are small, so a lower tree is
# faster.
_FIRST_PASS_SPLIT_EVERY, _LATER_PASS_SPLIT_EVERY = 8, 32
_MANY_BANDS = 5

type PartitionFunction = Callable[[Any], BlockResult]


class RestartFit(Exception):
    """An input failed after it had affected the fit, which must be repeated without it."""


class Slab(NamedTuple):
    """The part of a pass that is submitted at once, and after which a checkpoint is possible."""

    items: range
    """Its indices among the items of the pass, which do not depend on the workers."""
    partitions: Any
    """A Dask array of partitions, or a single partition that runs without a graph."""


class ImagePixels(ABC):
    """The `PixelSource` of the inputs in `scan` that have not failed."""

    def __init__(
        self,
        scan: HeaderScan,
        reader: SourceReader,
        context: ExecutionContext,
        checkpoint: Checkpoint,
    ) -> None:
        input_format = scan.resolve_common_format()
        self.format = reader.preprocessing.get_clustered_format(input_format)
        self._scan, self._context, self._checkpoint = scan, context, checkpoint
        self._reader = reader.with_pixel_format(input_format)
        # Many bands need several passes, and converting an array for each costs a pass over memory.
        is_in_memory = isinstance(scan.sources[0], list) and isinstance(
            scan.sources[0][0], ArrayRaster | InMemoryRaster
        )
        self._cache_requested = is_in_memory and self.format.bands >= _MANY_BANDS
        self._cache_core_count = 0
        """The core count when the cache was filled, or 0."""
        self._pass_count = 0
        self._pixel_offsets = self._index_items()

    @property
    def image_count(self) -> int:
        return len(self._scan.sources) - len(self._scan.failures)

    @property
    def pixel_count(self) -> int:
        return int(self._pixel_offsets[-1])

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Return a source of the same inputs after `preprocessing`, which replaces this one."""
        if preprocessing == self._reader.preprocessing:
            return self
        reader = dataclasses.replace(self._reader, preprocessing=preprocessing)
        pixels = type(self)(self._scan, reader, self._context, self._checkpoint)
        pixels._pass_count = self._pass_count
        return pixels

    def reduce[T](
        self, block_function: Callable[[Points], T], pixel_indices: Array | None = None
    ) -> T:
        item_count, total = self._checkpoint.start_next_pass()
        self._pass_count += 1
        stage = "Fitting" if self._pass_count == 1 else f"Fitting, pass {self._pass_count}"
        if item_count < len(self._pixel_offsets) - 1:
            if self._cache_requested and self._should_fill_cache():
                self._cache_core_count = self._context.runner.core_count
                self._fill_cache()
            function = functools.partial(reduce_partition, block_function, pixel_indices)
            for items, result in self._reduce_slabs(function, item_count):
                total += result
                self._checkpoint.update_pass(items.stop, total)
                pixel_count = int(self._pixel_offsets[items.stop])
                self._context.report_progress(stage, pixel_count, self.pixel_count, "pixels")
        if total.failures:
            self._exclude_failed_inputs(total.failures, block_function)
        return total.partial_result  # type: ignore[no-any-return]

    @property
    def _cached_bytes_per_pixel(self) -> int:
        """The values, the validity mask and, with many bands, a label and a distance bound."""
        return self.format.bytes_per_pixel + 1 + 6 * (self.format.bands >= _MANY_BANDS)

    def enable_cache(self) -> None:
        self._cache_requested = True

    def _reduce_slabs(
        self, function: PartitionFunction, first_item: int
    ) -> Iterator[tuple[range, BlockResult]]:
        """Yield the items and the result of each slab from `first_item`, in order."""
        runner, slab_items = self._select_runner(), []
        is_first_pass = self._pass_count == 1
        split_every = _FIRST_PASS_SPLIT_EVERY if is_first_pass else _LATER_PASS_SPLIT_EVERY

        def make_task(slab: Slab) -> Task:
            slab_items.append(slab.items)
            if not is_dask_collection(slab.partitions):
                return functools.partial(function, slab.partitions)
            from kmeans_dask.engine.passes.graphs import map_reduce

            return map_reduce(function, slab.partitions, "fit", split_every)

        def get_max_slab_count() -> int:
            # Each level of a slab's tree may wait for a core that is busy with one later slab.
            return 1 + math.ceil(math.log(2 * runner.core_count, split_every))

        tasks = map(make_task, self._iter_slabs(runner, first_item))
        max_pending = get_max_slab_count if self._uses_graphs(runner) else None
        for index, result in runner.map_tasks(
            tasks, name="fit", max_pending=max_pending, ordered=True
        ):
            if isinstance(result, WorkerCrash):
                yield from self._retry_crashed_items(function, slab_items[index])
            else:
                yield slab_items[index], result

    def _exclude_failed_inputs(
        self, failures: Sequence[InputFailure], block_function: BlockFunction
    ) -> None:
        """Record `failures`, and raise `RestartFit` unless they contributed to no result."""
        self._scan.failures.update(reversed(failures))
        was_split = any(failure.input_index in self._scan.split_pages for failure in failures)
        is_same_format = self._scan.resolve_common_format() == self._reader.pixel_format
        is_first_pass = self._pass_count == 1 and not self._cache_core_count
        if (
            was_split
            or needs_chunk_location(block_function)
            or not (is_first_pass and is_same_format)
        ):
            raise RestartFit
        self._pixel_offsets = self._index_items()

    def _make_crash_result(self, input_index: int) -> BlockResult:
        source, chunk_size = self._scan.sources[input_index], self._reader.settings.chunk_size
        failure = InputFailure(input_index, format_worker_crash(source, chunk_size))
        return BlockResult(None, (failure,))

    def _should_fill_cache(self) -> bool:
        return not self._cache_core_count

    def _select_runner(self) -> Runner:
        return self._context.runner

    def _uses_graphs(self, runner: Runner) -> bool:
        return True

    @abstractmethod
    def _index_items(self) -> Array:
        """Number the items of a pass, and return the pixel count before each and after the last."""

    @abstractmethod
    def _iter_slabs(self, runner: Runner, first_item: int) -> Iterator[Slab]:
        """Yield the slabs that cover the items from `first_item`."""

    @abstractmethod
    def _fill_cache(self) -> None:
        """Keep decoded chunks in the workers' memory, as many as `cache` allows."""

    @abstractmethod
    def _retry_crashed_items(
        self, function: PartitionFunction, items: range
    ) -> Iterator[tuple[range, BlockResult]]:
        """Yield results that cover `items`, with a failure for each input that crashes a worker."""


def accumulate_counts(counts: Any) -> Array:
    """Return the cumulative sum of `counts`, starting with 0."""
    return np.concatenate(([0], counts)).cumsum(dtype=np.int64)
