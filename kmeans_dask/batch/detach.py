"""Detached jobs, whose driver is a background process or a task on a Dask cluster."""

import contextlib
import dataclasses
import json
import logging
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from typing import IO, Any, ClassVar

import msgspec

from kmeans_dask.batch.driver import run_locked_job
from kmeans_dask.batch.job import Job
from kmeans_dask.batch.output_paths import OutputPaths
from kmeans_dask.batch.pending import list_pending_indices
from kmeans_dask.batch.plan import JobPlan
from kmeans_dask.batch.reports.summary import Summary
from kmeans_dask.batch.state.journal import encode_line
from kmeans_dask.batch.state.lock import RunLock
from kmeans_dask.batch.state.paths import Output, wrap_state_errors
from kmeans_dask.batch.state.status import is_detached_job_pending
from kmeans_dask.batch.state.stop_request import acquire_stoppable_lock
from kmeans_dask.errors import JobStopped, KMeansDaskError
from kmeans_dask.execution import uses_cluster
from kmeans_dask.execution.base import Runner
from kmeans_dask.execution.context import ProgressCallback, ignore_progress
from kmeans_dask.execution.processes import get_child_environment
from kmeans_dask.io.storage import is_url
from kmeans_dask.redaction import redact

logger = logging.getLogger("kmeans_dask")

# If the cluster has not started the driver within this time, the job is marked as queued.
_REMOTE_START_TIMEOUT_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class DetachRequest:
    """The arguments of a detached driver. Do not log it: its URLs contain credentials."""

    job: Job
    output: Output
    token: str


@dataclasses.dataclass(frozen=True)
class DetachedJob:
    """The result of a command with `--detach`."""

    output: str
    log: str | None
    """The path of the log file, or None if the driver logs to a cluster worker's log."""
    exit_status: ClassVar[int] = 0

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"detached": True, "done": 0, "skipped": 0, "failed": 0}

    def __str__(self) -> str:
        headline = "The job was submitted to the cluster."
        if self.log:
            headline = f"The job is running in the background. Its log is {self.log}"
        output = shlex.quote(self.output)
        return f"{headline}\n  kmeans-dask status {output}\n  kmeans-dask stop {output}"


def detach_job(job: Job) -> DetachedJob:
    """Run the checks of a foreground run, start a driver, and return once `status` shows it."""
    plan, settings, log_path = JobPlan.from_job(job), job.settings, None
    request = DetachRequest(job.resolve_relative_paths(), plan.output, secrets.token_hex(16))
    with RunLock(plan.output, token=request.token) as lock:
        ledger = plan.open_ledger()
        list_pending_indices(plan, ledger, OutputPaths(ledger))
        if settings.cluster:
            from kmeans_dask.execution.cluster.config import ClusterConfig

            ClusterConfig.load(settings.cluster)
        if settings.cluster or not uses_cluster(settings):
            log_path = _start_driver_process(request, lock)
        else:
            from kmeans_dask.execution.cluster.remote_driver import submit_remote_driver

            submit_remote_driver(
                settings, _run_request_on_worker, request, paths=plan.get_shared_paths()
            )
            deadline = time.monotonic() + _REMOTE_START_TIMEOUT_SECONDS
            lock.wait_for_successor(lambda: time.monotonic() < deadline)
    return DetachedJob(redact(plan.output.path), log_path)


def run_detached_job(message: bytes, progress: ProgressCallback) -> Summary:
    """Run the encoded `DetachRequest` that `detach_job` sent to this process."""
    return _run_request(msgspec.convert(json.loads(message), DetachRequest), progress)


def _run_request(
    request: DetachRequest, progress: ProgressCallback, runner: Runner | None = None
) -> Summary:
    if not is_detached_job_pending(request.output.path, request.token):
        raise JobStopped
    with acquire_stoppable_lock(request.output, request.token) as lock:
        return run_locked_job(JobPlan.from_job(request.job), lock, progress, runner)


def _run_request_on_worker(runner: Runner, request: DetachRequest) -> None:
    with contextlib.suppress(KMeansDaskError):  # The heartbeat records it for `status`.
        _run_request(request, ignore_progress, runner)


def _start_driver_process(request: DetachRequest, lock: RunLock) -> str:
    """Start the driver, wait until it has taken over `lock`, and return the path of its log."""
    flags = ["--verbose"] if logger.isEnabledFor(logging.DEBUG) else []
    with _open_log_file(request.output) as log_file:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kmeans_dask", "drive", *flags],
            env=get_child_environment(),
            stdin=subprocess.PIPE,  # Other users can read a command line, and URLs may be signed.
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(encode_line(request))
    if not lock.wait_for_successor(lambda: process.poll() is None):
        raise KMeansDaskError(
            f"The driver process exited with status {process.returncode} during start-up. "
            f"See its log, {log_file.name}."
        )
    return log_file.name


def _open_log_file(output: Output) -> IO[bytes]:
    if is_url(output.path):
        return tempfile.NamedTemporaryFile(prefix="kmeans-dask-", suffix=".log", delete=False)
    with wrap_state_errors(output.state_directory):
        return open(f"{output.state_directory}/log.txt", "ab")
