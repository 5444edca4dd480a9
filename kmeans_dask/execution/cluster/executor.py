"""Task execution on a Dask cluster, where workers join, leave and may crash on an input."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import operator
import pickle
import sys
import threading
import uuid
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle
import distributed
from dask import task_spec
from dask.core import flatten
from dask.local import get_sync
from dask.typing import Key
from distributed import Client, KilledWorker, Scheduler, SchedulerPlugin

from kmeans_dask._version import __version__
from kmeans_dask.execution.base import (
    POLL_INTERVAL_SECONDS,
    TASK_PREFIX,
    Runner,
    Task,
    WorkerCrash,
    is_dask_collection,
    make_task_key,
)
from kmeans_dask.execution.cluster.monitor import ClusterMonitor
from kmeans_dask.execution.cluster.private_api import set_allowed_failures
from kmeans_dask.execution.dask_config import is_inside_task

logger = logging.getLogger("kmeans_dask")

DRIVER_PREFIX = "kmeans_dask_driver-"
_VERSIONS = sys.version_info[:2], __version__
_UNREGISTER_TIMEOUT_SECONDS = 2.0


class AllowedFailuresPlugin(SchedulerPlugin):
    """Overrides `allowed-failures` for keys that start with `TASK_PREFIX` or `DRIVER_PREFIX`.

    By default Dask tries a task on four workers, so one bad file would crash four, and four more on
    the retry. A driver needs a higher limit: it fails whenever another task crashes its worker.
    """

    def __init__(self, client_id: str) -> None:
        self.name = f"kmeans-dask-allowed-failures-{uuid.uuid4().hex}"
        self._client_id = client_id

    def update_graph(self, scheduler: Scheduler, *, client: str, keys: set[Any], **_: Any) -> None:
        for key in keys if client == self._client_id else ():
            for prefix, allowed_failures in ((TASK_PREFIX, 0), (DRIVER_PREFIX, 19)):
                if isinstance(key, str) and key.startswith(prefix):
                    set_allowed_failures(scheduler, key, allowed_failures)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client_id:  # A killed driver cannot unregister its plugin.
            scheduler.remove_plugin(self.name)


@dataclass(frozen=True)
class _InterruptedTask:
    """A task that was on a worker when it died, perhaps without having started."""

    remote: distributed.Future[Any]


class ClusterRunner(Runner):
    """Runs tasks through `client`, and leaves it open."""

    is_local = shares_memory = False
    prefers_graphs = True

    def __init__(self, client: Client) -> None:
        self._client = client
        self._monitor = ClusterMonitor(client, lambda: list(self._in_flight.copy().values()))
        self._plugin = AllowedFailuresPlugin(client.id)
        self._event_loop = client.sync(_get_event_loop, asynchronous=False)
        self._in_flight: dict[Future[Any], Key] = {}
        self._submit_lock = threading.RLock()  # Held while a task is retried in isolation.

    def __enter__(self) -> Self:
        self._monitor_future = self._schedule_coroutine(self._monitor.monitor_cluster())
        try:
            self._wait_for_result(self._schedule_coroutine(self._prepare_cluster()))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancel_futures([self._monitor_future, *self._in_flight.copy()], wait=False)
        if self._monitor.connection.is_open():
            removal = self._schedule_coroutine(self._unregister_plugin())
            concurrent.futures.wait([removal], _UNREGISTER_TIMEOUT_SECONDS)
            removal.cancel()

    @property
    def core_count(self) -> int:
        self._wait_for_worker()
        return max(self._monitor.core_count, 1)

    @property
    def memory_bytes(self) -> int:
        self._wait_for_worker()
        return self._monitor.memory_bytes

    def persist_collections(self, collections: Sequence[Any]) -> list[Any]:
        self._check_health()
        return list(self._client.persist(list(collections))) if collections else []

    def check_paths_visible(self, paths: Iterable[str]) -> None:
        self._wait_for_worker()
        self._wait_for_result(self._schedule_coroutine(self._monitor.require_paths(list(paths))))

    async def _prepare_cluster(self) -> None:
        await self._monitor.check_scheduler()
        await self._monitor.refresh_workers()
        await self._client.register_plugin(self._plugin)

    async def _unregister_plugin(self) -> None:
        await self._client.unregister_scheduler_plugin(self._plugin.name)

    def _wait_for_worker(self) -> None:
        if not self._monitor.core_count:
            self.run_task(int)  # An adaptive cluster grows only for a task.
            self._wait_for_result(self._schedule_coroutine(self._monitor.refresh_workers()))

    def _submit_task(self, task: Task, name: str = "task") -> Future[Any]:
        with self._submit_lock:
            self._check_health()
            if is_dask_collection(task):
                return self._track_future(self._client.compute(task))
            key = make_task_key(name)
            return self._track_future(self._client.submit(operator.call, _wrap_task(task), key=key))

    def _track_future(self, remote: distributed.Future[Any]) -> Future[Any]:
        """Return a local future of the result, so that waiting never blocks on the network."""

        def release_future(future: Future[Any]) -> None:
            self._in_flight.pop(future, None)
            if future.cancelled() or future.exception() or not _is_interrupted(future.result()):
                remote.release()

        future = self._schedule_coroutine(self._fetch_result(remote))
        self._in_flight[future] = remote.key
        future.add_done_callback(release_future)
        return future

    async def _fetch_result(self, remote: distributed.Future[Any]) -> Any:
        try:
            return await remote
        except KilledWorker:
            return _InterruptedTask(remote)
        except ImportError:
            await self._monitor.refresh_workers()  # Names the worker if it has another version.
            raise
        except Exception:
            if remote.status != "error":  # Not the task's own exception.
                self._monitor.check_connection()
            raise

    def _get_result(self, future: Future[Any], task: Task, name: str) -> Any:
        result = self._wait_for_result(future)
        return (
            self._retry_in_isolation(task, name, result)
            if isinstance(result, _InterruptedTask)
            else result
        )

    def _retry_in_isolation(self, task: Task, name: str, interrupted: _InterruptedTask) -> Any:
        logger.info("A worker crashed. Retrying one of its tasks in isolation.")
        with self._submit_lock:
            for other_future in self._in_flight.copy():
                self._wait_until_done(other_future)
            # Simultaneous crashes are not all detected at once, so wait for a live worker first.
            while _is_interrupted(self._wait_for_result(self._submit_task(int))):
                pass
            self._wait_for_result(self._schedule_coroutine(self._monitor.refresh_workers()))
            retry_future = (
                self._retry_graph(interrupted)
                if is_dask_collection(task)
                else self._submit_task(task, name)
            )
            result = self._wait_for_result(retry_future)
        return WorkerCrash() if _is_interrupted(result) else result

    def _retry_graph(self, interrupted: _InterruptedTask) -> Future[Any]:
        """Rerun the failed nodes, which keep their keys and fail on the next worker crash."""
        self._wait_for_result(
            self._schedule_coroutine(self._monitor.connection.retry_task(interrupted.remote.key))
        )
        # A new future: the old one may still have the error status.
        return self._track_future(self._client.submit(_identity, interrupted.remote, pure=False))

    def _check_health(self) -> None:
        self._monitor.check_health()

    def _schedule_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._event_loop)

    def _wait_for_result(self, future: Future[Any]) -> Any:
        try:
            self._wait_until_done(future)
            return future.result()
        finally:
            future.cancel()

    def _wait_until_done(self, future: Future[Any]) -> None:
        while not future.done():
            self._check_health()
            concurrent.futures.wait([future], POLL_INTERVAL_SECONDS)
        self._check_health()


@contextlib.contextmanager
def release_worker_thread() -> Iterator[None]:
    """Inside a task, let the worker run other tasks, which this one may be waiting for."""
    with distributed.worker_client() if is_inside_task() else contextlib.nullcontext():
        yield


def compute_in_task(graph: Any, keys: Any, **options: Any) -> Any:
    """Compute `keys` in this task's thread, or on its cluster if `graph` has persisted data."""
    nodes = dict(graph.__dask_graph__())
    required_keys = set(flatten(keys)).union(
        *(getattr(node, "dependencies", ()) for node in nodes.values())
    )
    has_futures = any(isinstance(node, distributed.Future) for node in nodes.values())
    if not has_futures and required_keys <= nodes.keys():
        return get_sync(nodes, keys, **options)
    with distributed.worker_client() as client:
        return client.get(nodes, keys, **options)


async def _get_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def _is_interrupted(result: object) -> bool:
    return isinstance(result, _InterruptedTask)


def _wrap_task(task: Callable[[], Any]) -> task_spec.Task:
    """Return an argument that any worker can load, and that evaluates to `task` with a check.

    A new worker receives tasks before the monitor has validated it. Without this package, or with
    another Python version, it would crash while unpickling them, and report no error.
    """
    checked_task = functools.partial(_run_pickled_task, _VERSIONS, cloudpickle.dumps(task))
    return task_spec.Task(None, pickle.loads, pickle.dumps(checked_task))


def _run_pickled_task(driver_versions: object, pickled_task: bytes) -> Any:
    if driver_versions != _VERSIONS:
        raise ImportError("A worker has another version of Python or kmeans-dask.")
    return pickle.loads(pickled_task)()


def _identity(value: Any) -> Any:
    return value
