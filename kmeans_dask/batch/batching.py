"""Scheduling of a job's inputs: small ones in batches on workers, large ones from the driver."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.batch.worker import BatchWorker, ItemResult, WorkItem
from kmeans_dask.engine.sources import format_worker_crash
from kmeans_dask.execution.base import Runner, Task, WorkerCrash
from kmeans_dask.execution.batches import map_batches
from kmeans_dask.execution.context import ExecutionContext

# Long enough to amortize the overhead of a task, and short enough that a killed run loses little.
_MIN_TASK_SECONDS = 0.3
# One scheduler serves all cores, so tasks must be longer on a large cluster.
_TASK_SECONDS_PER_CORE = 0.01
_MAX_BATCH_SIZE = 4096
_MAX_SHRINK_FACTOR = 4
_WRITE_INTENT_BATCH_SIZE = 256


def process_inputs(
    worker: BatchWorker,
    items: Iterator[WorkItem],
    item_count: int,
    record_write_intents: Callable[[Sequence[WorkItem]], None],
    context: ExecutionContext,
    *,
    isolate_decoding: bool = False,
) -> Iterator[ItemResult]:
    """Process all `item_count` items, and yield their results in completion order.

    Each item is passed to `record_write_intents` before it is processed. With `isolate_decoding`,
    large images are decoded on workers too, although the driver's threads would be faster.
    """
    runner = context.runner
    queue = _BatchQueue(items, item_count, record_write_intents, runner)
    if item_count == 1 and runner.is_local and runner.file_runner is runner:
        driver_items = queue.take_batch()
    else:
        driver_items = []
        while queue.remaining_count:
            yield from _process_batches(worker, queue, driver_items, context)
    if isolate_decoding:
        context = dataclasses.replace(context, runner=runner.file_runner)
    for item in driver_items:
        result = worker.process_item(item, context)
        assert result
        yield result


class _BatchQueue:
    """A queue of work items whose batch size adapts so that a batch takes `target_seconds`."""

    def __init__(
        self,
        items: Iterator[WorkItem],
        item_count: int,
        record_write_intents: Callable[[Sequence[WorkItem]], None],
        runner: Runner,
    ) -> None:
        self.remaining_count = item_count
        self._items, self._runner = items, runner
        self._record_write_intents = record_write_intents
        self._ready_items: deque[WorkItem] = deque()
        self._item_count = item_count
        # A task stops early if its files are slow, so a large cluster can start with long tasks.
        self._batch_size = int(self.target_seconds / _MIN_TASK_SECONDS)

    @property
    def target_seconds(self) -> float:
        return max(_MIN_TASK_SECONDS, _TASK_SECONDS_PER_CORE * self._runner.core_count)

    def take_batch(self) -> list[WorkItem]:
        """Remove and return the next batch, which is empty if no items remain."""
        # Batches shrink towards the end, so that all cores finish at about the same time.
        # The lower limit keeps the last tasks from arriving faster than they can be scheduled.
        pending_count = 2 * self._runner.core_count
        min_size = min(self._batch_size // _MAX_SHRINK_FACTOR, self._item_count // pending_count)
        balanced_size = max(self.remaining_count // pending_count + 1, min_size)
        size = min(self._batch_size, balanced_size, self.remaining_count)
        if len(self._ready_items) < size:
            new_items = list(itertools.islice(self._items, max(size, _WRITE_INTENT_BATCH_SIZE)))
            self._record_write_intents(new_items)
            self._ready_items += new_items
        self.remaining_count -= size
        return [self._ready_items.popleft() for _ in range(size)]

    def requeue_items(self, items: Sequence[WorkItem]) -> None:
        self._ready_items.extendleft(reversed(items))
        self.remaining_count += len(items)

    def update_batch_size(self, records: Sequence[InputRecord]) -> None:
        """Set the batch size from the durations in `records`. It grows at most fourfold."""
        if total_seconds := sum(record.seconds or 0 for record in records):
            target_size = int(self.target_seconds * len(records) / total_seconds)
            self._batch_size = max(min(target_size, 4 * self._batch_size, _MAX_BATCH_SIZE), 1)


def _process_batches(
    worker: BatchWorker, queue: _BatchQueue, driver_items: list[WorkItem], context: ExecutionContext
) -> Iterator[ItemResult]:
    """Run batches until `queue` is empty, and append the large images to `driver_items`."""

    def make_task(batch: list[WorkItem]) -> Task:
        return functools.partial(worker.process_batch, batch, queue.target_seconds)

    runner, batches = context.runner.file_runner, iter(queue.take_batch, [])
    for batch, results in map_batches(runner, make_task, batches, name="write-files"):
        if isinstance(results, WorkerCrash):
            [item] = batch
            message = format_worker_crash(item.source, worker.processor.settings.chunk_size)
            results = [ItemResult(item.input_file.make_record("failed", message))]
        queue.requeue_items(batch[len(results) :])
        queue.update_batch_size([result.record for result in results if result])
        driver_items += (item for item, result in zip(batch, results, strict=False) if not result)
        yield from filter(None, results)
