"""Submission of a job's driver as a task, so that it continues after the submitter exits."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from distributed import Client, Future, fire_and_forget, worker_client

from kmeans_dask.errors import ClusterError, UsageError
from kmeans_dask.execution.cluster.client import open_client
from kmeans_dask.execution.cluster.executor import DRIVER_PREFIX, ClusterRunner
from kmeans_dask.execution.cluster.private_api import is_fire_and_forget
from kmeans_dask.settings import ExecutionOptions

SUBMIT_TIMEOUT_SECONDS = 30


def submit_remote_driver(
    options: ExecutionOptions,
    function: Callable[..., object],
    *args: Any,
    paths: Sequence[str] = (),
) -> str:
    """Run `function(runner, *args)` on a worker, and return its key once the scheduler has it.

    Every worker must be able to access `paths`. If the worker crashes, `function` is called again
    on another, so it must be able to resume. Its result and exceptions are discarded, so it must
    record them itself.
    """
    if options.cluster:
        raise UsageError(
            f"The cluster of {options.cluster} shuts down when this process exits, so it cannot "
            "run a detached driver."
        )
    key = DRIVER_PREFIX + uuid.uuid4().hex
    # Entering the runner validates the scheduler and the workers.
    with open_client(options) as client, ClusterRunner(client) as runner:
        if client.nthreads():  # Without workers, the check would block until one connects.
            runner.check_paths_visible(paths)
        future = client.submit(_DriverTask(function, args), key=key)
        fire_and_forget(future)
        _wait_until_accepted(client, future)
    return key


class _DriverTask:
    """Hides `args` from Dask, which would otherwise search them for keys and futures."""

    def __init__(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._function = function
        self._args = args

    def __call__(self) -> None:
        # `worker_client` secedes from the thread pool, so one single-threaded worker is enough.
        with worker_client() as client, ClusterRunner(client) as runner:
            self._function(runner, *self._args)


def _wait_until_accepted(client: Client, future: Future[Any]) -> None:
    """Wait until the scheduler will keep the task of `future` after `client` disconnects."""
    deadline = time.monotonic() + SUBMIT_TIMEOUT_SECONDS
    while not future.done():
        if client.run_on_scheduler(
            is_fire_and_forget, future.key, callback_timeout=SUBMIT_TIMEOUT_SECONDS
        ):
            return
        if time.monotonic() > deadline:
            raise ClusterError(
                f"The scheduler did not accept the job within {SUBMIT_TIMEOUT_SECONDS} s. "
                "Check the scheduler's log."
            )
        time.sleep(0.02)
