"""An in-memory or Dask array of shape (samples, features) as the `PixelSource` of a fit."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.core.partial_sums import compute_partial_sums
from kmeans_dask.core.pixels import Array, PixelFormat, Window
from kmeans_dask.core.points import UNWEIGHTED, ChunkLocation, Points
from kmeans_dask.engine.passes.blocks import BlockResult, CachedPartition, sum_pairwise
from kmeans_dask.execution import open_runner, open_thread_runner
from kmeans_dask.execution.base import InlineRunner, Runner, is_dask_collection, make_task_key
from kmeans_dask.settings import ExecutionOptions

# A block costs about 1 ms of Python in each pass. Its size must not depend on the core count,
# which would change the rounding of sums.
_TARGET_BLOCK_COUNT = 16
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2**24, 2**25
_MIN_BLOCK_ROWS = 256
_WORK_PER_BYTE = 2**-23  # In chunks of an image.


@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """The unweighted moments of all rows, merged as in Chan, Golub and LeVeque (1979)."""

    row_count: int
    mean: Array
    sum_of_squares: float
    total_weight: float

    def __add__(self, other: Moments) -> Moments:
        row_count, mean_difference = self.row_count + other.row_count, other.mean - self.mean
        between = (
            float(mean_difference @ mean_difference) * self.row_count * other.row_count / row_count
        )
        return Moments(
            row_count,
            self.mean + mean_difference * other.row_count / row_count,
            self.sum_of_squares + other.sum_of_squares + between,
            self.total_weight + other.total_weight,
        )

    @property
    def mean_variance(self) -> float:
        return self.sum_of_squares / self.row_count / len(self.mean)


@dataclasses.dataclass(frozen=True, eq=False)
class _RowBlock:
    location: ChunkLocation
    values: Any
    """Dense or sparse."""
    weights: Array = dataclasses.field(default_factory=UNWEIGHTED.copy)

    def to_points(self) -> Points:
        """Return the rows as `Points`, treating those of zero weight as nodata."""
        if self._shared_points is not None:
            return self._shared_points
        values, weights = _to_dense(self.values), self.weights
        if weights.all():
            return Points(values, weights, values, self.location)
        valid = weights > 0
        return Points(values := values[valid], weights[valid], values, self.location, valid)

    @functools.cached_property
    def _shared_points(self) -> Points | None:
        """The points for all passes, if they need no copy of `values`."""
        values = self.values
        if isinstance(values, np.ndarray) and values.flags.c_contiguous and self.weights.all():
            return Points(values, self.weights, values, self.location)
        return None

    def compute_moments(self) -> Moments:
        values = _to_dense(self.values)
        first = values[:1].astype(np.float64)
        partial_sums = compute_partial_sums(
            values, UNWEIGHTED, np.zeros(len(values), np.uint16), first
        )
        mean = partial_sums.compute_means(default=first)
        weight = float(self.weights.sum()) if len(self.weights) else len(values)
        return Moments(len(values), mean[0], partial_sums.compute_inertia(mean), weight)


class ChunkedArray:
    """Create it with `open_chunked_array`."""

    image_count = 1

    def __init__(self, table: Any, weights: Any, runner: Runner) -> None:
        self.pixel_count: int = table.shape[0]
        self.format = PixelFormat(table.dtype.name, table.shape[1])
        self._runner = runner
        self._partitions: Any
        if is_dask_collection(table):
            self._partitions = _make_lazy_partitions(table, weights, runner)
        else:
            weights = UNWEIGHTED if weights is None else np.asarray(weights)
            self._partitions = [
                _make_partition(table.shape[0], [], (rows,), table[rows], weights[rows])
                for rows in _split_rows(table)
            ]

    def reduce[T](
        self, block_function: Callable[[Points], T], pixel_indices: Array | None = None
    ) -> T:
        return self._map_reduce(functools.partial(_apply_to_points, block_function))

    def enable_cache(self) -> None:
        """Do nothing: blocks that fit in memory are cached from the start."""

    def compute_moments(self) -> Moments:
        return self._map_reduce(_RowBlock.compute_moments)

    def _map_reduce[T](self, function: Callable[[_RowBlock], T]) -> T:
        reduce_partition = functools.partial(_reduce_row_blocks, function)
        if isinstance(self._partitions, list):
            tasks = (functools.partial(reduce_partition, block) for block in self._partitions)
            total = sum_pairwise(
                result for _, result in self._runner.map_tasks(tasks, ordered=True)
            )
        else:
            from kmeans_dask.engine.passes.graphs import map_reduce

            total = self._runner.run_task(map_reduce(reduce_partition, self._partitions, "fit"))
        return total.partial_result  # type: ignore[no-any-return]


def _make_lazy_partitions(table: Any, weights: Any, runner: Runner) -> Any:
    """Return a Dask array of partitions, which is persisted if `table` fits in the cache."""
    import dask.array as da

    from kmeans_dask.engine.passes.graphs import map_windows, merge_chunks

    edges = list(itertools.accumulate(table.chunks[0]))
    fits_in_cache = table.nbytes <= runner.get_cache_bytes()
    if fits_in_cache and not runner.is_local:
        meta = np.empty((0, 0), table.dtype)
        dense_table = table.map_blocks(_to_dense, name=make_task_key("cache"), meta=meta)
        table = merge_chunks(dense_table, table.nbytes * _WORK_PER_BYTE, runner)
    arrays = [table]
    if weights is not None:
        arrays.append(da.asarray(weights).rechunk(table.chunks[:1], method="tasks"))
    make_partition = functools.partial(_make_partition, table.shape[0], edges)
    partitions = map_windows(make_partition, arrays, "cache" if fits_in_cache else "fit")
    return runner.persist_collections([partitions])[0] if fits_in_cache else partitions


def _make_partition(
    row_count: int, edges: list[int], window: Window, values: Any, weights: Array = UNWEIGHTED
) -> CachedPartition[_RowBlock]:
    """Split the rows `window` of a table of `row_count` rows at `edges`, the ends of its chunks."""
    [rows] = window
    inner_edges = edges[
        bisect.bisect_right(edges, rows.start) : bisect.bisect_left(edges, rows.stop)
    ]
    blocks = []
    for start, stop in itertools.pairwise(dict.fromkeys([rows.start, *inner_edges, rows.stop])):
        location = ChunkLocation(0, 0, 0, (row_count,), (slice(start, stop),))
        span = slice(start - rows.start, stop - rows.start)
        blocks.append(_RowBlock(location, values[span] if inner_edges else values, weights[span]))
    return CachedPartition(blocks)


def _reduce_row_blocks(
    function: Callable[[_RowBlock], Any], partition: CachedPartition[_RowBlock]
) -> BlockResult:
    return sum_pairwise(BlockResult(function(block)) for block in partition.chunks)


@contextlib.contextmanager
def open_chunked_array(table: Any, weights: Any = None) -> Iterator[ChunkedArray]:
    """Wrap the non-empty float `table`. A Dask array must have known chunks of whole rows."""
    with _select_runner(table) as runner:
        yield ChunkedArray(table, weights, runner)


def map_row_blocks(function: Callable[[Array], Array], table: Any) -> Any:
    """Apply `function` to dense blocks of rows, and join the results: lazily for a Dask array."""
    if is_dask_collection(table):
        meta = function(np.empty((0, table.shape[1]), table.dtype))
        chunks = (table.chunks[0], *((length,) for length in meta.shape[1:]))
        return table.map_blocks(function, chunks=chunks, drop_axis=[1][meta.ndim - 1 :], meta=meta)

    def apply_to_rows(rows: slice) -> Array:
        return function(_to_dense(table[rows]))

    with _select_runner(table) as runner:
        tasks = (functools.partial(apply_to_rows, rows) for rows in _split_rows(table))
        return np.concatenate([result for _, result in runner.map_tasks(tasks, ordered=True)])


def resolve_row_counts(*arrays: Any) -> list[Any]:
    """Return `arrays`, with the row count of each chunk computed where it is unknown.

    That computes an array, so the result keeps its blocks if they fit in the cache. Only the first
    axis may be chunked.
    """
    is_unknown = [is_dask_collection(a) and any(map(math.isnan, a.shape[:1])) for a in arrays]
    if not any(is_unknown):
        return list(arrays)
    with open_runner(ExecutionOptions()) as runner:
        unknown_arrays = list(itertools.compress(arrays, is_unknown))
        # A fit on a cluster also holds a copy in merged blocks.
        max_bytes = runner.get_cache_bytes() // (1 if runner.is_local else 2)
        resolved = iter(_measure_arrays(unknown_arrays, max_bytes, runner))
    return [next(resolved) if flag else a for a, flag in zip(arrays, is_unknown, strict=True)]


def with_row_counts(array: Any, row_counts: Sequence[int], source: Any = None) -> Any:
    """Return the Dask `array` with `row_counts` as its chunks, and any `source` as its blocks."""
    import dask.array as da

    source = array if source is None else source
    return da.Array(source.dask, source.name, (tuple(row_counts), *array.chunks[1:]), meta=array)


class _MeasuredBlock(NamedTuple):
    row_count: int
    values: Any
    """None if the block is too large to keep."""


def _measure_arrays(arrays: Sequence[Any], max_bytes: int, runner: Runner) -> list[Any]:
    """Compute `arrays` together. Keep those whose blocks are within a share of `max_bytes`."""
    from dask.sizeof import sizeof

    from kmeans_dask.engine.passes.graphs import map_partitions, map_reduce

    max_block_bytes = max_bytes // sum(array.npartitions for array in arrays)

    def measure_block(values: Any) -> _MeasuredBlock:
        is_kept = sizeof(values) <= max_block_bytes
        return _MeasuredBlock(values.shape[0], values if is_kept else None)

    def describe_block(block: _MeasuredBlock) -> BlockResult:
        return BlockResult([(block.row_count, block.values is not None)])

    measured = [map_partitions(measure_block, array, "cache") for array in arrays]
    results = []
    for array, blocks in zip(arrays, runner.persist_collections(measured), strict=True):
        descriptions = runner.run_task(map_reduce(describe_block, blocks, "cache")).partial_result
        row_counts, is_kept = zip(*descriptions, strict=True)
        values = map_partitions(operator.attrgetter("values"), blocks, "cache")
        results.append(with_row_counts(array, row_counts, values if all(is_kept) else None))
    return results


def _select_runner(table: Any) -> contextlib.AbstractContextManager[Runner]:
    """Return the runner for `table`. An in-memory table stays local, even with a cluster."""
    if is_dask_collection(table):
        return open_runner(ExecutionOptions())
    is_one_block = len(_split_rows(table)) == 1
    return contextlib.nullcontext(InlineRunner()) if is_one_block else open_thread_runner()


def _split_rows(table: Any) -> list[slice]:
    row_count, feature_count = table.shape
    row_bytes = feature_count * table.dtype.itemsize
    block_bytes = max(row_count * row_bytes // _TARGET_BLOCK_COUNT, _MIN_BLOCK_BYTES)
    block_bytes = min(block_bytes, _MAX_BLOCK_BYTES)
    step = max(block_bytes // (row_bytes * _MIN_BLOCK_ROWS), 1) * _MIN_BLOCK_ROWS
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def _to_dense(values: Any) -> Array:
    return np.ascontiguousarray(values.toarray() if hasattr(values, "toarray") else values)


def _apply_to_points[T](block_function: Callable[[Points], T], block: _RowBlock) -> T:
    return block_function(block.to_points())
