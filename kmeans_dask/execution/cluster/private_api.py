"""Every use of a private API of distributed, dask-jobqueue or tornado.

None has a public equivalent. pyproject.toml sets an upper bound on the version of each of these
libraries, and tests/execution/test_private_api.py must pass before a bound is raised.
"""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, cast

from dask.typing import Key
from distributed import Client, Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState
from tornado.iostream import SSLIOStream


class TimeoutClient(Client):
    """A client whose `start_timeout` includes the handshake.

    Dask's `timeout` does not, so a server that accepts a connection and sends nothing would
    block forever. This relies on `Client.start` forwarding its keywords to `sync`.
    """

    def __init__(
        self, address: str, *, start_timeout: float, close_timeout: float, **kwargs: Any
    ) -> None:
        self._start_timeout, self._close_timeout = start_timeout, close_timeout
        super().__init__(address, **kwargs)  # type: ignore[no-untyped-call]

    def start(self, **kwargs: Any) -> None:
        try:
            super().start(callback_timeout=self._start_timeout, **kwargs)  # type: ignore[no-untyped-call]
        except BaseException:
            self.disconnect()
            raise

    def disconnect(self) -> None:
        """Close the client, waiting at most `close_timeout` seconds for the scheduler."""
        with contextlib.suppress(OSError):
            self.close(timeout=self._close_timeout)  # type: ignore[no-untyped-call]


class SchedulerConnection:
    """The connection that `client` has to its scheduler when this object is created."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._rpc = cast(Any, client.scheduler)
        self._stream = client.scheduler_comm
        self.address: str = self._rpc.address

    def is_open(self) -> bool:
        """Return False if the client has closed, or has reconnected and so lost its futures."""
        return self._client.status == "running" and self._client.scheduler_comm is self._stream

    async def fetch_worker_info(self) -> dict[str, Any]:
        """Return the description of each worker, by address.

        On the event loop, `Client.scheduler_info` returns a cached value without the workers.
        """
        return dict((await self._rpc.identity(n_workers=-1))["workers"])

    async def retry_task(self, key: Key) -> None:
        """Run the failed task `key` and its failed dependencies again.

        `Client.retry` raises `KeyError` for a failed dependency that has no future.
        """
        await self._rpc.retry(keys=[key], client=self._client.id)


def set_allowed_failures(scheduler: Scheduler, key: Key, allowed_failures: int) -> None:
    """Override the scheduler-wide `allowed-failures` for the task `key`."""
    scheduler.tasks[key].suspicious = scheduler.allowed_failures - allowed_failures


def override_adaptive_target(maximum: int, dask_scheduler: Scheduler) -> None:
    """Make the scheduler request `maximum` workers whenever a task is waiting for a thread.

    Dask's target follows the submitted tasks, which are only a few for each present core. Every
    cluster manager, including the Kubernetes operator, polls this one method.
    """
    get_default_target = dask_scheduler.adaptive_target

    def get_target(target_duration: float | None = None) -> int:
        task_count = sum(len(worker.processing) for worker in dask_scheduler.workers.values())
        has_unassigned_tasks = dask_scheduler.queued or dask_scheduler.unrunnable
        is_waiting = has_unassigned_tasks or task_count > dask_scheduler.total_nthreads
        return maximum if is_waiting else get_default_target(target_duration)

    dask_scheduler.adaptive_target = get_target  # type: ignore[method-assign]
    dask_scheduler.handlers["adaptive_target"] = get_target


def reassign_tasks(
    address: str, keys: list[Key], is_frozen: bool, dask_scheduler: Scheduler
) -> bool:
    """Move the work that `keys` wait for from the worker at `address` to other workers.

    The worker stays in the cluster, with all other tasks and data. A paused worker still finishes
    its running tasks and serves its results. Return whether anything was moved.
    """
    scheduler, stimulus = dask_scheduler, {"stimulus_id": f"kmeans-dask-reassign-{time.time()}"}
    if not (worker := scheduler.workers.get(address)) or not scheduler.running - {worker}:
        return False
    if is_frozen and worker.status == Status.running:
        scheduler.handle_worker_status_change(Status.paused, worker, **stimulus)
        # When the worker resumes, it confirms this status, which undoes the previous line.
        message = {"op": "worker-status-change", "status": Status.running.name}
        scheduler.worker_send(address, message | stimulus)
    tasks = _find_required_tasks(scheduler, keys, worker)
    assigned_tasks = tasks & worker.processing
    if not is_frozen:
        assigned_tasks -= worker.executing.keys()
    # Scattered data has no `run_spec`, and cannot be computed again.
    stored_keys = [
        task.key
        for task in tasks.intersection(worker.has_what if is_frozen else ())
        if task.run_spec or len(task.who_has or ()) > 1
    ]
    for key in stored_keys:
        scheduler.release_worker_data(key, address, **stimulus)
    for task in assigned_tasks:
        scheduler._reschedule(task.key, address, **stimulus)
    if stored_keys:
        scheduler.worker_send(address, {"op": "free-keys", "keys": stored_keys} | stimulus)
        # Abort the transfers that wait for the worker. Those of other keys are retried.
        scheduler.rpc.remove(address)
        for peer in scheduler.workers.keys() - {address}:
            scheduler.worker_send(peer, {"op": "remove-worker", "worker": address} | stimulus)
    return bool(assigned_tasks or stored_keys)


def _find_required_tasks(
    scheduler: Scheduler, keys: Iterable[Key], worker: WorkerState
) -> set[TaskState]:
    """Return the tasks `keys` and their dependencies, up to the results of other workers."""
    tasks, pending = set(), [scheduler.tasks[key] for key in keys if key in scheduler.tasks]
    while pending:
        if (task := pending.pop()) not in tasks:
            tasks.add(task)
            if (task.who_has or set()) <= {worker}:
                pending += task.dependencies
    return tasks


def is_fire_and_forget(key: Key, dask_scheduler: Scheduler) -> bool:
    """Return whether the scheduler has processed `fire_and_forget` for the task `key`."""
    return any(task.key == key for task in dask_scheduler.clients["fire-and-forget"].wants_what)


def disable_job_status_check(cluster: Any) -> None:
    """Let a dask-jobqueue `cluster` close.

    `SpecCluster` asserts that each job that it created has the status "closed", which
    dask-jobqueue never sets.
    """
    cluster._created.clear()


def delete_worker_tls_files(cluster: Any) -> None:
    """Delete the key and certificates that a dask-jobqueue `cluster` wrote for its workers.

    They would otherwise remain in the shared directory until `cluster` is garbage-collected.
    """
    for name in ("ca_file", "cert", "key"):
        if temporary_file := getattr(cluster, f"_job_{name}", None):
            temporary_file.close()


async def discard_ssh_output(cluster: Any) -> None:
    """Redirect the output of an SSH `cluster`'s remote processes to /dev/null.

    Nothing reads the channels after start-up, and a full channel would block its process.
    """
    from asyncssh import DEVNULL

    for server in (cluster.scheduler, *cluster.workers.values()):
        await server.proc.redirect(stdout=DEVNULL, stderr=DEVNULL)


def add_tls_close_hook(hook: Callable[[], None]) -> None:
    """Patch tornado to call `hook` before it closes any TLS connection of this process."""
    original_close = SSLIOStream.close_fd

    def close_with_hook(stream: SSLIOStream) -> None:
        hook()
        original_close(stream)

    SSLIOStream.close_fd = close_with_hook  # type: ignore[assignment, method-assign]
