"""Submission and replacement of the worker jobs of a dask-jobqueue cluster.

dask-jobqueue does not replace a job that ends, so a long run would stall at the first wall-time
limit. It also does not report a job that the queue rejects.
"""

import asyncio
import contextlib
import logging
import shlex
import shutil
import time
from collections.abc import Iterator
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from kmeans_dask.errors import ClusterError
from kmeans_dask.execution.cluster.private_api import (
    delete_worker_tls_files,
    disable_job_status_check,
)

logger = logging.getLogger("kmeans_dask")

CHECK_INTERVAL_SECONDS = 1.0
# Lets a job's nanny restart its worker. It must exceed Dask's `lost-worker-timeout` of 15 s, after
# which Dask cancels a single-worker job by name, and so would cancel an earlier replacement.
LOST_JOB_TIMEOUT_SECONDS = 20.0
RESUBMIT_DELAY_SECONDS = 60.0


def check_submit_command(cluster: Any) -> None:
    """Raise `ClusterError` if the queue's submit command, such as sbatch, is not on PATH."""
    program = shlex.split(cluster.job_cls.submit_command)[0]
    if not shutil.which(program):
        raise ClusterError(f"{program} is not on PATH. Run the job on the cluster's login node.")


@contextlib.contextmanager
def maintain_worker_jobs(cluster: Any) -> Iterator[None]:
    """Submit the initial jobs or raise `ClusterError`, then replace lost jobs until exit."""

    async def start_maintenance() -> asyncio.Task[None]:
        await _submit_missing_jobs(cluster)
        return asyncio.create_task(_replace_lost_jobs(cluster))

    with contextlib.ExitStack() as stack:
        stack.callback(delete_worker_tls_files, cluster)
        stack.callback(disable_job_status_check, cluster)
        maintenance = cluster.sync(start_maintenance)
        stack.callback(maintenance.get_loop().call_soon_threadsafe, maintenance.cancel)
        yield


class _WorkerJobTracker(SchedulerPlugin):
    """Records when each job last had a connected worker."""

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self._last_seen_times: dict[Any, float] = {}

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._record_connected_jobs()  # The worker may disconnect before the next periodic check.

    def pop_lost_jobs(self) -> list[Any]:
        """Remove and return the jobs that have had no worker for `LOST_JOB_TIMEOUT_SECONDS`."""
        self._record_connected_jobs()
        cutoff = time.monotonic() - LOST_JOB_TIMEOUT_SECONDS
        lost_jobs = [job for job, last_seen in self._last_seen_times.items() if last_seen < cutoff]
        for job in lost_jobs:
            del self._last_seen_times[job]
        return lost_jobs

    def _record_connected_jobs(self) -> None:
        names = {str(worker.name) for worker in self._cluster.scheduler.workers.values()}
        # The workers of a job with several processes are named JOB-0, JOB-1 and so on.
        names |= {name.rpartition("-")[0] for name in names}
        for name in names & self._cluster.workers.keys():
            self._last_seen_times[self._cluster.workers[name]] = time.monotonic()


async def _replace_lost_jobs(cluster: Any) -> None:
    tracker = _WorkerJobTracker(cluster)
    cluster.scheduler.add_plugin(tracker)
    while True:
        await asyncio.sleep(CHECK_INTERVAL_SECONDS)
        for job in tracker.pop_lost_jobs():
            if job.name in cluster.worker_spec:  # Otherwise, adaptive scaling retired it.
                logger.warning("Replacing worker job %s, which has ended.", job.job_id)
                if cluster.workers.get(job.name) is job:
                    await cluster.workers.pop(job.name).close()
        try:
            await _submit_missing_jobs(cluster)
        except ClusterError as error:
            logger.warning("Retrying in %d s: %s", RESUBMIT_DELAY_SECONDS, error)
            await asyncio.sleep(RESUBMIT_DELAY_SECONDS)


async def _submit_missing_jobs(cluster: Any) -> None:
    try:
        if cluster.worker_spec.keys() - cluster.workers.keys():
            await cluster  # Creates a job for each specification that has none.
        for job in list(cluster.workers.values()):
            await job  # Submits the job, unless an earlier submission succeeded.
    except (RuntimeError, OSError, ValueError) as error:
        reason = " ".join(str(error).rpartition("stderr:")[2].split())
        raise ClusterError(f"the queue rejected a worker job: {reason}") from error
