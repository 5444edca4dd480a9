"""Status queries and stop requests for a run, from any host that can access its output."""

import contextlib
import time

import msgspec

from kmeans_dask.batch.state.heartbeat import (
    HEARTBEAT_INTERVAL_SECONDS,
    HEARTBEAT_TIMEOUT_SECONDS,
    Heartbeat,
    get_latest_run_number,
    get_run_file_path,
    read_heartbeat,
)
from kmeans_dask.batch.state.paths import list_output_candidates, wrap_state_errors
from kmeans_dask.errors import OutputError
from kmeans_dask.io.storage import exists, write_bytes


def read_status(output: str) -> Heartbeat:
    """Return the heartbeat of the latest run on `output`, without its token."""
    return msgspec.structs.replace(_read_latest_heartbeat(output), token=None)


def is_job_running(output: str) -> bool:
    """Return whether a live run holds the lock on `output`."""
    with contextlib.suppress(OutputError):
        return _read_latest_heartbeat(output).state == "running"
    return False


def is_detached_job_pending(output: str, token: str) -> bool:
    """Return whether the detached job with `token` is not finished, stopped or superseded.

    A failed job is pending too: a scheduler reruns a driver only after its worker died, and the
    driver may have recorded that as a failure.
    """
    status = _read_latest_heartbeat(output)
    return status.token == token and status.state not in ("stopped", "finished")


def request_stop(output: str) -> bool:
    """Write a stop request, which the run polls every second. Return False if no run is active."""
    status = _read_latest_heartbeat(output)
    may_be_rescheduled = status.token and status.state in ("queued", "dead")
    if status.state != "running" and not may_be_rescheduled:
        return False
    runs_directory, run_number = _find_latest_run(output)
    with wrap_state_errors(runs_directory):
        write_bytes(get_run_file_path(runs_directory, run_number, "stop"), b"stop\n")
    return True


def wait_for_stop(output: str) -> bool:
    """Return whether the run on `output` ends within `HEARTBEAT_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
    with contextlib.suppress(OutputError):  # A run that wrote nothing removes its state on exit.
        while read_status(output).state == "running":
            if time.monotonic() > deadline:
                return False
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 10)
    return True


def _read_latest_heartbeat(output: str) -> Heartbeat:
    runs_directory, run_number = _find_latest_run(output)
    status = read_heartbeat(runs_directory, run_number)
    if status.state == "running" and not status.is_alive():
        status.state = "dead"
    stop_request_path = get_run_file_path(runs_directory, run_number, "stop")
    if status.state in ("queued", "dead") and exists(stop_request_path):
        status.state = "stopped"
    return status


def _find_latest_run(output: str) -> tuple[str, int]:
    """Return the `runs/` directory of `output` and the number of its latest run."""
    for candidate in list_output_candidates(output):
        runs_directory = f"{candidate.state_directory}/runs"
        if run_number := get_latest_run_number(runs_directory):
            return runs_directory, run_number
    raise OutputError(f"No job has written to {output}. Specify the output path of a job.")
