"""The `Runner` interface, which local threads, local processes and Dask clusters implement.

Nothing here imports Dask, so that a small job starts quickly.
"""

import concurrent.futures
import contextlib
import itertools
import os
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from kmeans_dask.errors import ClusterError
from kmeans_dask.execution.resources import get_memory_limit

type Task = Any
"""A picklable callable without arguments, or a Dask collection."""

TASK_PREFIX = "kmeans_dask-"
"""The start of the key of every task. The name of its stage follows."""
POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class WorkerCrash:
    """The result of a task that crashed its worker process, also when retried in isolation."""


class Runner(ABC):
    """Runs tasks: picklable callables without arguments, or Dask collections."""

    is_local = True
    shares_memory = True
    supports_graphs = True
    prefers_graphs = False
    """Whether a pass of any size should be a graph, and not separate callables."""

    @property
    def file_runner(self) -> Runner:
        """The runner for tasks that open their own files."""
        return self

    @property
    @abstractmethod
    def core_count(self) -> int:
        """The threads that are available now; at least 1."""

    @property
    def memory_bytes(self) -> int:
        """The workers' total memory in bytes."""
        return get_memory_limit()

    def get_cache_bytes(self, requested_bytes: int | None = None) -> int:
        """Return `requested_bytes`, or by default half of the workers' memory."""
        return self.memory_bytes // 2 if requested_bytes is None else requested_bytes

    def map_tasks(
        self,
        tasks: Iterable[Task],
        *,
        name: str = "task",
        max_pending: int | Callable[[], int] | None = None,
        ordered: bool = False,
    ) -> Generator[tuple[int, Any]]:
        """Yield each task's index and result, holding at most `max_pending` tasks and results.

        A cluster shows callables under `name`. A task's exception is raised here.
        That, or closing the generator, cancels the rest.
        """
        indexed_tasks = enumerate(tasks)
        running: dict[Future[Any], tuple[int, Task]] = {}
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        results: dict[int, Any] = {}
        next_index = 0
        try:
            while True:
                limit = max_pending() if callable(max_pending) else max_pending
                capacity = (limit or 2 * self.core_count) - len(running) - len(results)
                for index, task in itertools.islice(indexed_tasks, max(capacity, 0)):
                    future = self._submit_task(task, name)
                    running[future] = index, task
                    future.add_done_callback(finished.put)
                if not running:
                    return
                future = self._wait_for_next(finished)
                index, task = running.pop(future)
                results[index] = self._get_result(future, task, name)
                del future, task  # They would keep the result alive while we are suspended.
                if not ordered:
                    yield index, results.pop(index)
                while next_index in results:
                    yield next_index, results.pop(next_index)
                    next_index += 1
        except Exception:
            self._cancel_futures(list(running), wait=True)
            raise
        except BaseException:
            self._cancel_futures(list(running), wait=False)
            raise

    def run_task(self, task: Task, *, name: str = "task") -> Any:
        """Return the result of `task`. Raise `ClusterError` if it crashes its worker."""
        [(_, result)] = self.map_tasks([task], name=name, max_pending=1)
        return raise_if_crashed(result)

    def persist_collections(self, collections: Sequence[Any]) -> list[Any]:
        """Compute Dask `collections` together, and return copies that hold their results."""
        from dask.base import persist

        return list(persist(*collections, scheduler=self._get_scheduler()))

    def check_paths_visible(self, paths: Iterable[str]) -> None:  # noqa: B027
        """Raise a `ClusterError` unless every worker sees `paths` as this process does."""

    def _submit_task(self, task: Task, name: str) -> Future[Any]:
        """Start `task`, for `map_tasks`."""
        raise NotImplementedError

    def _get_scheduler(self) -> Any:
        """Return the `scheduler` argument with which Dask computes a collection on this runner."""
        return "synchronous"

    def _get_result(self, future: Future[Any], task: Task, name: str) -> Any:
        return future.result()

    def _cancel_futures(self, futures: list[Future[Any]], *, wait: bool) -> None:
        """Cancel `futures`. With `wait`, the caller may then delete what they were writing."""
        started_futures = [future for future in futures if not future.cancel()]
        if wait:
            concurrent.futures.wait(started_futures)

    def _check_health(self) -> None:  # noqa: B027
        """Raise if results will never come."""

    def _wait_for_next(self, finished: queue.SimpleQueue[Future[Any]]) -> Future[Any]:
        while True:
            self._check_health()
            with contextlib.suppress(queue.Empty):
                return finished.get(timeout=POLL_INTERVAL_SECONDS)


class InlineRunner(Runner):
    """Runs callables in the calling thread, and graphs on `scheduler`."""

    def __init__(self, scheduler: Any = "synchronous") -> None:
        self._scheduler = scheduler

    @property
    def core_count(self) -> int:
        return 1

    def map_tasks(self, tasks: Iterable[Task], **options: Any) -> Generator[tuple[int, Any]]:
        for index, task in enumerate(tasks):
            if is_dask_collection(task):
                yield index, task.compute(scheduler=self._scheduler)
            else:
                yield index, task()

    def _get_scheduler(self) -> Any:
        return self._scheduler


def make_task_key(name: str) -> str:
    """Return a unique key for the stage `name`. Dask's default would hash all arguments."""
    return f"{TASK_PREFIX}{name}-{os.urandom(16).hex()}"


def raise_if_crashed(result: Any) -> Any:
    """Return the `result` of a task, or raise `ClusterError` if it is a `WorkerCrash`."""
    if isinstance(result, WorkerCrash):
        raise ClusterError(
            "A task crashed its worker process twice. "
            "Raise the worker memory limit, or use smaller chunks."
        )
    return result


def is_dask_collection(value: object) -> bool:
    """Return whether `value` is lazy. `callable` cannot tell, because a `Delayed` is callable."""
    get_graph = getattr(value, "__dask_graph__", None)
    # Every xarray object has the method, which returns None for values in memory.
    return get_graph is not None and (not hasattr(value, "dims") or get_graph() is not None)
