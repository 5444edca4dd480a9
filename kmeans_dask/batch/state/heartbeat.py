"""The files in `runs/`, which identify the process that holds the lock and give its progress."""

import contextlib
import json
import os
import socket
import time
from typing import Literal

import msgspec

from kmeans_dask.io.storage import list_directory, read_bytes

HEARTBEAT_INTERVAL_SECONDS = 1.0
HEARTBEAT_TIMEOUT_SECONDS = 60.0
"""A run on another host is considered dead after this time without a heartbeat."""
_READ_ATTEMPTS = 10


class Heartbeat(msgspec.Struct, kw_only=True):
    """The state of one run. Times are Unix timestamps.

    The encoded field names are stored on disk and printed by `status --json`.
    """

    state: Literal["running", "queued", "dead", "stopped", "failed", "finished"] = "running"
    """'dead' is never stored: readers derive it for a 'running' run that is not alive.

    A 'queued' run waits for a worker. It holds no lock, because its scheduler may have exited.
    """
    host: str = ""
    pid: int = 0
    pid_namespace: str = msgspec.field(default="", name="pid_space")
    """Containers can share a host name and still have separate process IDs."""
    token: str | None = None
    """The identifier of a detached job."""
    previous_run_crashed: bool = msgspec.field(default=False, name="follows_a_death")
    """Whether the previous run exited without writing a final state."""
    started: float = 0.0
    updated: float = 0.0
    stage: str = "starting"
    unit: str = "files"
    done: int = 0
    total: int | None = None
    rate: float | None = None
    """The recent progress in units per second."""
    failed: int = 0
    failures: list[tuple[str, str]] = []
    """The location and error message of the first few failed inputs."""
    error: str | None = None
    """The error message of a failed run."""

    @property
    def remaining_seconds(self) -> float | None:
        """The estimated time until the current stage completes."""
        if self.state != "running" or self.total is None or not self.rate:
            return None
        return max(self.total - self.done, 0) / self.rate

    def is_local(self) -> bool:
        return (self.host, self.pid_namespace) == get_host_identity()

    def is_alive(self) -> bool:
        if self.state != "running":
            return False
        is_recent = time.time() - self.updated < HEARTBEAT_TIMEOUT_SECONDS
        if not self.is_local():
            return is_recent
        import psutil

        try:
            process = psutil.Process(self.pid)
            # A process that started after the last heartbeat is another one with the same ID.
            is_pid_reused = process.create_time() > self.updated + 2
            return not is_pid_reused and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:  # The process has exited, or this user may not inspect it.
            return psutil.pid_exists(self.pid) and is_recent


def get_host_identity() -> tuple[str, str]:
    """Return the host name and the PID namespace of this process."""
    namespace = "/proc/self/ns/pid"
    return socket.gethostname(), os.readlink(namespace) if os.path.islink(namespace) else ""


def get_run_file_path(
    runs_directory: str, run_number: int, extension: Literal["json", "stop"] = "json"
) -> str:
    """Return the path of a run's heartbeat ('json') or of its stop request ('stop')."""
    return f"{runs_directory}/{run_number}.{extension}"


def get_latest_run_number(runs_directory: str) -> int:
    """Return the highest run number, whose run holds the lock, or 0 if there is no run."""
    names = (file.name.removesuffix(".json") for file in list_directory(runs_directory))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def read_heartbeat(runs_directory: str, run_number: int) -> Heartbeat:
    """Read a run's last heartbeat. A run that was killed before its first one is 'dead'."""
    path = get_run_file_path(runs_directory, run_number)
    for _ in range(_READ_ATTEMPTS):  # A lock file is empty between its creation and first write.
        with contextlib.suppress(OSError, ValueError, msgspec.ValidationError):
            return msgspec.convert(json.loads(read_bytes(path)), Heartbeat)
        time.sleep(0.05)
    return Heartbeat(state="dead")
