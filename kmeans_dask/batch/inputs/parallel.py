"""Tasks that read whole inputs, to hash them on the workers."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from kmeans_dask.batch.inputs.collection import InputFile
from kmeans_dask.execution.base import Runner, Task, WorkerCrash
from kmeans_dask.execution.batches import RunnerMap
from kmeans_dask.io import storage

_MAX_BATCH_SIZE = 256
_MAX_BATCH_BYTES = 256 << 20


def map_input_files[T, R](
    function: Callable[[InputFile, T, storage.ParallelMap], R],
    items: Iterable[tuple[InputFile, T]],
    runner: Runner,
    *,
    name: str = "hash-inputs",
) -> Iterator[tuple[InputFile, R]]:
    """Call `function(input_file, argument, parallel_map)` for `items`, and yield in any order.

    Small inputs are batched into tasks. A large one gets a `parallel_map` that uses all workers.
    """
    large_items: list[tuple[InputFile, T]] = []
    batches: dict[int, list[tuple[InputFile, T]]] = {}

    def iter_tasks() -> Iterator[Task]:
        for index, batch in enumerate(_iter_batches(items, large_items)):
            batches[index] = batch
            yield functools.partial(_apply_to_batch, function, batch)

    for index, results in runner.file_runner.map_tasks(iter_tasks(), name=name):
        batch = batches.pop(index)
        if isinstance(results, WorkerCrash):
            large_items += batch
        else:
            yield from zip((input_file for input_file, _ in batch), results, strict=True)
    for input_file, argument in large_items:
        yield input_file, function(input_file, argument, RunnerMap(runner, name))


def _iter_batches[T](
    items: Iterable[tuple[InputFile, T]], large_items: list[tuple[InputFile, T]]
) -> Iterator[list[tuple[InputFile, T]]]:
    batch: list[tuple[InputFile, T]] = []
    byte_count = 0
    for item in items:
        if item[0].size > _MAX_BATCH_BYTES:
            large_items.append(item)
            continue
        batch.append(item)
        byte_count += item[0].size
        if len(batch) == _MAX_BATCH_SIZE or byte_count > _MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def _apply_to_batch(function: Callable[..., Any], batch: Sequence[tuple[Any, Any]]) -> list[Any]:
    return [function(input_file, argument, storage.SERIAL_MAP) for input_file, argument in batch]
