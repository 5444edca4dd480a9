"""Task execution on local threads, local processes or a Dask cluster.

This package knows nothing of images. It imports Dask only when a task or an option needs it,
which keeps the start-up time of small jobs low.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

from kmeans_dask.execution import dask_config
from kmeans_dask.execution.base import InlineRunner, Runner
from kmeans_dask.execution.threads import LocalRunner
from kmeans_dask.io.storage import is_url
from kmeans_dask.settings import ExecutionOptions

_MIN_FILES_FOR_PROCESSES = 200


@contextlib.contextmanager
def open_runner(options: ExecutionOptions, *, use_processes: bool = False) -> Iterator[Runner]:
    """Yield a runner for the cluster if `uses_cluster(options)`, or else for the local cores.

    With `use_processes`, a local runner reads files in worker processes instead of threads.
    """
    if uses_cluster(options):
        from kmeans_dask.execution.cluster.client import open_client
        from kmeans_dask.execution.cluster.executor import ClusterRunner, release_worker_thread

        with (
            release_worker_thread(),
            open_client(options) as client,
            ClusterRunner(client) as runner,
        ):
            yield runner
    else:
        with open_local_runner(options.workers, use_processes=use_processes) as local_runner:
            yield local_runner


def open_local_runner(
    core_count: int | None = None, *, use_processes: bool = False
) -> contextlib.AbstractContextManager[Runner]:
    """Return a runner for this machine that follows `scheduler` and `num_workers` in `dask.config`.

    Inside a task of a cluster, it uses only the task's thread unless `core_count` is given.
    """
    scheduler = dask_config.get_local_scheduler()
    if dask_config.is_inside_task():
        from kmeans_dask.execution.cluster.executor import compute_in_task

        if not core_count:
            return contextlib.nullcontext(InlineRunner(compute_in_task))
        return LocalRunner(core_count)  # A worker is a daemon, which cannot start processes.
    if scheduler in dask_config.SYNCHRONOUS_NAMES and not core_count:
        return contextlib.nullcontext(InlineRunner())
    uses_threads = scheduler in dask_config.THREAD_NAMES
    return LocalRunner(
        core_count or dask_config.get_dask_option("num_workers"),
        use_processes=use_processes
        and (scheduler is None or scheduler in dask_config.PROCESS_NAMES),
        scheduler=None if uses_threads else scheduler,
    )


def open_thread_runner(core_count: int | None = None) -> contextlib.AbstractContextManager[Runner]:
    """Return a runner for callables that share the caller's arrays, whatever the `scheduler`."""
    if isinstance(dask_config.get_local_scheduler(), str | None) or dask_config.is_inside_task():
        return open_local_runner(core_count)
    return LocalRunner(core_count or dask_config.get_dask_option("num_workers"))


def uses_cluster(options: ExecutionOptions) -> bool:
    """Return whether `options`, the environment or a current `Client` selects a cluster.

    Only `options` can override a local scheduler in `dask.config`, or send work out of a task.
    """
    if options.scheduler or options.scheduler_file or options.cluster:
        return True
    if dask_config.get_local_scheduler() or dask_config.is_inside_task():
        return False
    return bool(os.environ.get("DASK_SCHEDULER_ADDRESS") or dask_config.get_current_client())


def should_use_processes(paths: Sequence[object], after_crash: bool = False) -> bool:
    """Return whether to read `paths` in worker processes, which are slow to start.

    URLs are always read in this process, where the user may have configured their file systems.
    """
    all_local = all(isinstance(path, str) and not is_url(path) for path in paths)
    is_requested = dask_config.get_local_scheduler() in dask_config.PROCESS_NAMES
    return all_local and (after_crash or is_requested or len(paths) >= _MIN_FILES_FOR_PROCESSES)
