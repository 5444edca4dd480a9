"""Division of work into tasks, and isolation of the item that crashes a worker.

Work is measured in chunks. One chunk of the default size takes a core about 25 ms.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans_dask.execution.base import Runner, Task, WorkerCrash, raise_if_crashed
from kmeans_dask.io.storage import SERIAL_MAP, ParallelMap

# Unless tasks would become too long. With several, fast workers take work from slow ones.
_MAX_TASKS_PER_CORE = 6
# A local task cannot be interrupted, and a distributed one costs its scheduler about 3 ms.
_LOCAL_TASK_WORK_RANGE = 0.25, 32.0
_CLUSTER_TASK_WORK_RANGE = 4.0, 400.0
# One scheduler serves all cores, so a task needs 10 ms of work for each core of the cluster.
_MIN_TASK_WORK_PER_CORE = 0.4
# n tasks take n * overhead + work / n, which is least at n = sqrt(work / overhead).
_SCHEDULER_WORK_PER_TASK = 1 / 32
_MAX_RETRY_BATCH_COUNT = 1024


def compute_task_count(total_work: float, runner: Runner) -> int:
    """Return the number of tasks for `total_work`: the same number for each core, if possible."""
    core_count = runner.core_count
    min_work, max_work = _LOCAL_TASK_WORK_RANGE if runner.is_local else _CLUSTER_TASK_WORK_RANGE
    if not runner.is_local:
        min_work = max(min_work, _MIN_TASK_WORK_PER_CORE * core_count)
    core_work = total_work / core_count
    tasks_per_core = max(
        min(int(core_work / min_work), _MAX_TASKS_PER_CORE),
        math.ceil(core_work / max(max_work, min_work)),
    )
    if runner.is_local or tasks_per_core > 1:
        return max(tasks_per_core, 1) * core_count
    return min(core_count, math.isqrt(int(total_work / _SCHEDULER_WORK_PER_TASK)) + 1)


def split_work(work: NDArray[Any], runner: Runner, start: int = 0) -> Iterator[range]:
    """Yield tasks of equal work for the items from index `start`, which take `work` each.

    The remaining items are divided again whenever the number of cores has doubled.
    """
    while len(remaining_work := work[start:]) > 1:
        core_count, cumulative_work = runner.core_count, np.cumsum(remaining_work)
        task_count = compute_task_count(float(cumulative_work[-1]), runner)
        targets = np.arange(1, task_count) * (cumulative_work[-1] / task_count)
        stops = start + np.searchsorted(cumulative_work - remaining_work / 2, targets)
        for stop in [*stops.tolist(), len(work)]:
            if stop > start:
                yield range(start, stop)
                start = stop
            if runner.core_count >= 2 * core_count:
                break
    if start < len(work):
        yield range(start, len(work))


@dataclasses.dataclass(frozen=True)
class RunnerMap(ParallelMap):
    """Runs items of about one chunk of work each on `runner`, in tasks called `name`."""

    runner: Runner
    name: str

    @property
    def core_count(self) -> int:
        return self.runner.core_count

    def __call__[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        tasks = (
            functools.partial(SERIAL_MAP, function, items[batch.start : batch.stop])
            for batch in split_work(np.ones(len(items)), self.runner)
        )
        batches = self.runner.map_tasks(tasks, name=self.name, ordered=True)
        return [result for _, results in batches for result in raise_if_crashed(results)]


def map_batches[Batch: Sequence[Any]](
    runner: Runner,
    make_task: Callable[[Batch], Task],
    batches: Iterable[Batch],
    *,
    name: str,
    ordered: bool = False,
) -> Iterator[tuple[Batch, Any]]:
    """Run one task for each of `batches`, and yield each batch with its result.

    A batch that crashes its worker is yielded in parts, and only a single item has the result
    `WorkerCrash`.
    """
    running_batches: dict[int, Batch] = {}

    def iter_tasks() -> Iterator[Task]:
        for index, batch in enumerate(batches):
            running_batches[index] = batch
            yield make_task(batch)

    for index, result in runner.map_tasks(iter_tasks(), name=name, ordered=ordered):
        batch = running_batches.pop(index)
        if isinstance(result, WorkerCrash):
            yield from retry_in_parts(runner, make_task, batch, name=name)
        else:
            yield batch, result


def retry_in_parts[Batch: Sequence[Any]](
    runner: Runner, make_task: Callable[[Batch], Task], batch: Batch, *, name: str
) -> Iterator[tuple[Batch, Any]]:
    """Run a crashed `batch` through `map_batches` in small parts, in order."""
    if len(batch) == 1:
        return iter([(batch, WorkerCrash())])
    size = math.ceil(len(batch) / _MAX_RETRY_BATCH_COUNT)
    parts: Iterator[Any] = (batch[start : start + size] for start in range(0, len(batch), size))
    return map_batches(runner, make_task, parts, name=name, ordered=True)
