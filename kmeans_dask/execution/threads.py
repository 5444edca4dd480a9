"""Task execution on local threads, which run in parallel because the kernels release the GIL."""

import concurrent.futures
import functools
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Self
from weakref import WeakKeyDictionary

from kmeans_dask.execution.base import Runner, Task, is_dask_collection, make_task_key
from kmeans_dask.execution.processes import ProcessRunner
from kmeans_dask.execution.resources import get_core_count


class LocalRunner(Runner):
    """Runs at most `core_count` callables or graph nodes at a time.

    Graphs run on `scheduler` instead if it is given, in any form that `dask.compute` accepts. If it
    is a function or an executor, so do callables.
    """

    def __init__(
        self, core_count: int | None = None, *, use_processes: bool = False, scheduler: Any = None
    ) -> None:
        self._core_count = core_count or get_core_count()
        self._processes = ProcessRunner(self._core_count) if use_processes else None
        self._scheduler = scheduler
        self.prefers_graphs = scheduler is not None and not isinstance(scheduler, str)
        self.shares_memory = not self.prefers_graphs  # An executor may use other processes.
        self._pool = ThreadPoolExecutor(self._core_count, "kmeans-dask")
        # A graph's scheduler only waits for its nodes. In the pool it would starve them.
        self._schedulers = ThreadPoolExecutor(2 * self._core_count, "kmeans-dask-graph")
        self._graphs: WeakKeyDictionary[Future[Any], _GraphRun] = WeakKeyDictionary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._schedulers.shutdown(wait=False, cancel_futures=True)
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._processes:
            self._processes.close()

    @property
    def file_runner(self) -> Runner:
        return self._processes or self

    @property
    def core_count(self) -> int:
        return self._core_count

    def _get_scheduler(self) -> Any:
        return self._scheduler or _GraphRun(self._pool, self._core_count).compute_keys

    def _submit_task(self, task: Task, name: str) -> Future[Any]:
        if not is_dask_collection(task):
            if not self.prefers_graphs:
                return self._pool.submit(task)
            from dask.delayed import delayed

            task = delayed(task)(dask_key_name=make_task_key(name))
        graph = _GraphRun(self._pool, self._core_count)
        scheduler = self._scheduler or graph.compute_keys
        future = self._schedulers.submit(functools.partial(task.compute, scheduler=scheduler))
        self._graphs[future] = graph
        return future

    def _cancel_futures(self, futures: list[Future[Any]], *, wait: bool) -> None:
        for future in futures:
            if graph := self._graphs.get(future):
                graph.cancelled = True
        super()._cancel_futures(futures, wait=wait)


class _GraphRun:
    """Dask's local scheduler for one graph, on a shared pool. Set `cancelled` to stop it."""

    def __init__(self, pool: ThreadPoolExecutor, core_count: int) -> None:
        self.cancelled = False
        self._pool = pool
        self._core_count = core_count
        self._nodes: list[Future[Any]] = []

    def compute_keys(self, graph: Any, keys: Any, **options: Any) -> Any:
        from dask.local import get_async

        try:
            return get_async(self._submit_node, self._core_count, graph, keys, **options)
        finally:
            concurrent.futures.wait([node for node in self._nodes if not node.cancel()])
            self._nodes.clear()

    def _submit_node(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        node = self._pool.submit(self._run_node, function, *args)
        self._nodes = [*(other for other in self._nodes if not other.done()), node]
        return node

    def _run_node(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.cancelled:
            raise CancelledError
        return function(*args)
