"""The Dask graphs of the engine. A data pass is `map_reduce` on an array of partitions.

The blocks of such an array are Python objects, such as a `Partition`, and not NumPy arrays.
Importing `dask.array` takes longer than a small job, so this module is imported on demand.
"""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof
from dask.task_spec import Alias, Task

from kmeans_dask.core.pixels import Array, Shape, Window, expand_window
from kmeans_dask.engine.passes.blocks import BlockResult, CachedPartition, sum_pairwise
from kmeans_dask.engine.sources import attach_window_values, is_lazy_page, strip_pixels
from kmeans_dask.execution.base import TASK_PREFIX, Runner, make_task_key
from kmeans_dask.execution.batches import compute_task_count
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.raster import Raster

SPLIT_EVERY = 8
_MAX_MERGED_BYTES = 2**28  # While a block is merged, a worker also holds its parts.


def map_reduce(
    function: Callable[[Any], BlockResult],
    partitions: da.Array,
    name: str,
    split_every: int = SPLIT_EVERY,
) -> da.Array:
    """Return the lazy sum of `function` over the blocks of `partitions`, reduced in a tree."""
    return sum_blocks(map_partitions(function, partitions, name), name, split_every)


def sum_blocks(partial_results: da.Array, name: str, split_every: int = SPLIT_EVERY) -> da.Array:
    """Return the lazy sum of the blocks of `partial_results`, merging `split_every` at a time."""
    split_axis_count = max(sum(count > 1 for count in partial_results.numblocks), 1)
    axis_split_every = max(round(split_every ** (1 / split_axis_count)), 2)
    total: da.Array = da.reduction(
        partial_results,
        chunk=_sum_results,
        aggregate=_sum_results,
        split_every=dict.fromkeys(range(partial_results.ndim), axis_split_every),
        concatenate=False,
        dtype=object,
        meta=np.empty((), object),
        name=TASK_PREFIX + name,
    )
    return total


def map_partitions(function: Callable[[Any], Any], partitions: da.Array, name: str) -> da.Array:
    """Return the lazy result of `function` on each block of `partitions`."""
    results: da.Array = partitions.map_blocks(
        functools.partial(_apply_to_partition, function),
        name=make_task_key(name),
        meta=_make_meta(partitions.ndim),
    )
    return results


def from_partitions(partitions: Sequence[Any], name: str) -> da.Array:
    """Return a one-dimensional Dask array whose blocks are `partitions`."""
    return _make_block_array(_make_constant_task, partitions, name)


def map_windows(
    function: Callable[..., Any],
    arrays: Sequence[da.Array],
    name: str,
    axis_slices: Sequence[Sequence[slice]] | None = None,
) -> da.Array:
    """Return the lazy result of `function(window, *blocks)` on the aligned blocks of `arrays`.

    The last axis of `arrays[0]` is one chunk, and is not part of `window`. Further arrays lack it.
    `axis_slices` gives the slice of each block along each axis; the default is its position.
    """
    first_array, *other_arrays = arrays
    results: da.Array = da.map_blocks(
        _WindowFunction(function, axis_slices or list(map(_to_slices, first_array.chunks[:-1]))),
        first_array,
        *(array[..., None] for array in other_arrays),
        name=make_task_key(name),
        meta=_make_meta(first_array.ndim),
    )
    return results


def select_windows(array: da.Array, axis_slices: Sequence[Sequence[slice]]) -> da.Array:
    """Return an array whose blocks are the windows of `array` on a grid. Windows may overlap.

    This generalizes `dask.array.overlap`, whose depth must be the same for every block.
    """
    for axis, slices in enumerate(axis_slices):
        lengths = tuple(span.stop - span.start for span in slices)
        if list(slices) != _to_slices(lengths):
            array = da.concatenate([array[(slice(None),) * axis + (s,)] for s in slices], axis)
        array = array.rechunk({axis: lengths}, method="tasks")
    return array


def add_halo(array: da.Array, depth: int) -> tuple[da.Array, list[list[slice]]]:
    """Extend each block of an image (..., y, x, bands) by `depth` pixels along y and x.

    Also return the `axis_slices` of the original blocks, for `map_windows`.
    """
    axis_slices = list(map(_to_slices, array.chunks))
    halo_slices = axis_slices.copy()
    for axis in (-3, -2):
        shape = (array.shape[axis],)
        halo_slices[axis] = [expand_window((s,), depth, shape)[0] for s in axis_slices[axis]]
    return (select_windows(array, halo_slices) if depth else array), axis_slices[:-1]


def merge_chunks(array: da.Array, work: float, runner: Runner) -> da.Array:
    """Merge adjacent chunks of `array`, which takes `work` in all, into one block for each task.

    Local tasks are cheap enough that the copy would not pay.
    """
    if runner.is_local:
        return array
    remaining_count = max(compute_task_count(work, runner), int(array.nbytes) // _MAX_MERGED_BYTES)
    merged_chunks = []
    for lengths in array.chunks:
        block_count = min(len(lengths), remaining_count)
        merged_chunks.append(tuple(int(sum(g)) for g in np.array_split(lengths, block_count)))
        remaining_count = math.ceil(remaining_count / block_count)
    merged: da.Array = array.rechunk(tuple(merged_chunks), method="tasks")
    return merged


def persist_first_blocks(
    load_block: Callable[[Any], Any], partitions: da.Array, block_count: int, runner: Runner
) -> da.Array:
    """Replace the first `block_count` blocks with the persisted results of `load_block`."""
    keys = list(flatten(partitions.__dask_keys__()))
    loaded = map_partitions(load_block, _select_blocks(partitions, keys[:block_count]), "cache")
    [cached] = runner.persist_collections([loaded])
    remainder = [_select_blocks(partitions, keys[block_count:])] if keys[block_count:] else []
    combined: da.Array = da.concatenate([cached, *remainder])
    return combined


def concatenate_blocks(arrays: Sequence[da.Array]) -> da.Array:
    """Return one array with the blocks of all `arrays`, in order."""
    if len(arrays) == 1:
        return arrays[0]
    keys = [key for array in arrays for key in flatten(array.__dask_keys__())]
    return _make_block_array(Alias, keys, "fit", arrays)


def map_page_windows(
    function: Callable[[Raster, Window], Array],
    page: Raster,
    block_shape: Shape | None,
    value_count: int,
    dtype: np.dtype[Any],
    name: str,
    halo_depth: int = 0,
) -> da.Array:
    """Return the lazy array of `function(page, window)`, with `value_count` values for each pixel.

    A Dask array keeps its chunks, and needs no `block_shape`. Its slices are never computed alone.
    `function` may read `halo_depth` pixels beyond its window.
    """
    arrays = []
    if is_lazy_page(page):
        arrays = [page.array.rechunk({-1: -1})]
    elif isinstance(page, ArrayRaster) and block_shape:
        arrays = [da.from_array(page.array, (*block_shape, -1), name=False, asarray=False)]
    chunks = arrays[0].chunks[:-1] if arrays else da.core.normalize_chunks(block_shape, page.shape)
    read_block = functools.partial(_apply_to_window, function, strip_pixels(page), halo_depth)
    results: da.Array = da.map_blocks(
        _WindowFunction(read_block, list(map(_to_slices, chunks))),
        *(add_halo(array, halo_depth)[0] for array in arrays),
        chunks=(*chunks, (value_count,)),
        name=make_task_key(name),
        meta=np.empty((0,) * (len(chunks) + 1), dtype),
    )
    return results


@dataclasses.dataclass(frozen=True)
class _WindowFunction:
    function: Callable[..., Any]
    axis_slices: Sequence[Sequence[slice]]

    def __call__(self, *blocks: Any, block_id: tuple[int, ...] = ()) -> Any:
        window = tuple(
            slices[index] for slices, index in zip(self.axis_slices, block_id[:-1], strict=True)
        )
        return self.function(window, *blocks[:1], *(block[..., 0] for block in blocks[1:]))


def _select_blocks(array: da.Array, keys: Sequence[Any]) -> da.Array:
    return _make_block_array(Alias, keys, "fit", [array])


def _make_constant_task(key: Any, value: Any) -> Task:
    """Return a task whose result is `value`.

    The scheduler would queue a `DataNode`, and its queue gives some workers more tasks than
    threads. Those then take a whole extra round, while other workers idle.
    """
    return Task(key, functools.partial(_return_value, value))


def _return_value(value: Any) -> Any:
    return value


def _make_block_array(
    make_node: Callable[[Any, Any], Any],
    values: Sequence[Any],
    name: str,
    dependencies: Sequence[da.Array] = (),
) -> da.Array:
    """Return a one-dimensional array with the block `make_node(key, value)` for each value."""
    name = make_task_key(name)
    layer: dict[Any, Any] = {(name, i): make_node((name, i), v) for i, v in enumerate(values)}
    graph = HighLevelGraph.from_collections(name, layer, dependencies)
    return da.Array(graph, name, ((1,) * len(values),), meta=_make_meta(1))


def _apply_to_window(
    function: Callable[[Raster, Window], Array],
    page: Raster,
    halo_depth: int,
    window: Window,
    block: Any = None,
) -> Array:
    if block is not None:
        page = attach_window_values(page, expand_window(window, halo_depth, page.shape), block)
    return function(page, window)


def _apply_to_partition(function: Callable[[Any], Any], partition: Any) -> Any:
    # Unpickling this function imports this module, which registers `sizeof` on the worker.
    return function(partition)


def _sum_results(results: Any, axis: Shape, keepdims: bool, computing_meta: bool = False) -> Any:
    """Sum the nested lists of `BlockResult` that `dask.array.reduction` passes."""
    if isinstance(results, list):
        return sum_pairwise(flatten(results))
    return results


def _to_slices(lengths: Sequence[int]) -> list[slice]:
    edges = itertools.accumulate(lengths, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _make_meta(ndim: int) -> Array:
    return np.empty((0,) * ndim, object)


def _compute_size(value: object) -> int:
    """Return the bytes of the distinct arrays in `value`, by which Dask spills and places it."""
    sizes, pending = {}, [value]
    while pending:
        item = pending.pop()
        if id(item) in sizes:
            continue
        is_container = isinstance(item, list | tuple) or dataclasses.is_dataclass(item)
        sizes[id(item)] = sys.getsizeof(item) if is_container else sizeof(item)
        if is_container:
            pending += item if isinstance(item, list | tuple) else vars(item).values()
    return sum(sizes.values())


sizeof.register((BlockResult, CachedPartition), _compute_size)
