"""A lock that allows one live run for each output, and never needs manual removal.

A run acquires the lock by creating the next numbered file. Exclusive creation is atomic on NFS and
S3 too. No run contends for a dead run's file, so two takeovers cannot both succeed.
"""

import contextlib
import logging
import os
import posixpath
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from kmeans_dask.batch.state import heartbeat
from kmeans_dask.batch.state.heartbeat import (
    Heartbeat,
    get_host_identity,
    get_latest_run_number,
    get_run_file_path,
    read_heartbeat,
)
from kmeans_dask.batch.state.journal import encode_line
from kmeans_dask.batch.state.lease import Lease
from kmeans_dask.batch.state.paths import Output, wrap_state_errors
from kmeans_dask.errors import JobStopped, OutputError
from kmeans_dask.io import storage
from kmeans_dask.io.storage import list_directory
from kmeans_dask.redaction import redact

logger = logging.getLogger("kmeans_dask")

_MAX_LISTED_FAILURES = 10
_RATE_SAMPLE_COUNT = 60


class RunLock:
    """A context manager that locks `output` and publishes the run's progress for `status`.

    When a stop is requested or another run takes over, the heartbeat thread sets `stop_event` and
    calls `on_stop` once. A run with the holder's `token` takes over immediately.

    The lock file is removed on exit if the run leaves no other state, unless `keep_heartbeat` is
    set: `status` reads the error of a detached run from it.
    """

    def __init__(
        self,
        output: Output,
        *,
        on_stop: Callable[[], object] | None = None,
        token: str | None = None,
        keep_heartbeat: bool = False,
    ) -> None:
        self.stop_event = threading.Event()
        self._output, self._on_stop, self._keep_heartbeat = output, on_stop, keep_heartbeat
        self._runs_directory = f"{output.state_directory}/runs"
        self._run_number = 0
        self._is_queued = False
        self._lease: Lease | None = None
        self._created_directories: list[str] = []
        host, namespace = get_host_identity()
        self._heartbeat = Heartbeat(
            host=host, pid_namespace=namespace, pid=os.getpid(), token=token
        )
        self._progress_samples: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLE_COUNT)
        self._mutex = threading.Lock()
        self._close_event = threading.Event()
        self._thread = threading.Thread(
            target=self._run_heartbeat_loop, name="heartbeat", daemon=True
        )

    def __enter__(self) -> Self:
        self._heartbeat.started = time.time()
        with wrap_state_errors(self._output.state_directory):
            self._created_directories = _list_missing_directories(self._runs_directory)
            while not self._try_acquire_lock():
                pass
            self._remove_earlier_run_files()
        self._thread.start()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._close_event.set()
        self._thread.join()
        if self._is_queued and not error:
            self._heartbeat.state = "queued"
        elif self.stop_event.is_set() or isinstance(error, KeyboardInterrupt | SystemExit):
            self._heartbeat.state = "stopped"
        elif error:
            self._heartbeat.state = "failed"
            self._heartbeat.error = redact(str(error) or repr(error))
        else:
            self._heartbeat.state = "finished"
        with contextlib.suppress(OSError):  # The next run deletes it too, or fails.
            if self._lease:
                storage.remove_path(self._lease.path)
        with contextlib.suppress(OSError):
            self._release_lock()

    @property
    def previous_run_crashed(self) -> bool:
        return self._heartbeat.previous_run_crashed

    def issue_lease(self) -> Lease:
        """Return the lease that lets this run's tasks publish until the lock is released."""
        if not self._lease:
            path = f"{self._runs_directory}/{self._run_number}.{secrets.token_hex(8)}.lease"
            with wrap_state_errors(self._output.state_directory):
                storage.write_bytes(path, b"lease\n")
            self._lease = Lease(path, self._heartbeat.host)
            if not self._is_latest_run():  # A later run has deleted the earlier leases already.
                raise JobStopped
        return self._lease

    def set_progress(
        self, stage: str, done: int, total: int | None = None, unit: str = "files"
    ) -> None:
        """Update the progress in memory. The next heartbeat publishes it."""
        with self._mutex:
            status = self._heartbeat
            if (stage, unit) != (status.stage, status.unit) or done < status.done:
                self._progress_samples.clear()
            if not self._progress_samples:
                self._progress_samples.append((time.monotonic(), done))
            status.stage, status.done, status.total, status.unit = stage, done, total, unit

    def record_failure(self, location: str, error_message: str) -> None:
        """Count one failed input."""
        with self._mutex:
            self._heartbeat.failed += 1
            if len(self._heartbeat.failures) < _MAX_LISTED_FAILURES:
                self._heartbeat.failures.append((redact(location), redact(error_message)))

    def wait_for_successor(self, should_wait: Callable[[], bool]) -> bool:
        """Wait for a run with this token to take over, for as long as `should_wait()` is true.

        Return whether one did. Otherwise the job is marked as queued when the lock is released.
        """
        self._is_queued = self._keep_heartbeat = True
        while should_wait() and self._is_latest_run():
            time.sleep(0.02)
        return not self._is_latest_run()

    @property
    def _heartbeat_path(self) -> str:
        return get_run_file_path(self._runs_directory, self._run_number)

    @property
    def _stop_request_path(self) -> str:
        return get_run_file_path(self._runs_directory, self._run_number, "stop")

    def _is_latest_run(self) -> bool:
        return get_latest_run_number(self._runs_directory) == self._run_number

    def _try_acquire_lock(self) -> bool:
        if latest_number := get_latest_run_number(self._runs_directory):
            self._wait_for_lock_holder(latest_number)
        self._run_number = latest_number + 1
        try:
            create_lock_file(self._heartbeat_path, self._encode_heartbeat())
        except FileExistsError:
            return False
        # The number may have been free only because a later run had removed its file.
        return self._is_latest_run()

    def _wait_for_lock_holder(self, run_number: int) -> None:
        """Return once run `run_number` is known to have ended. Raise `OutputError` if it lives."""
        holder = read_heartbeat(self._runs_directory, run_number)
        if holder.token is not None and holder.token == self._heartbeat.token:
            self._heartbeat.previous_run_crashed = holder.previous_run_crashed
            return
        self._heartbeat.previous_run_crashed = holder.state in ("running", "dead")
        timeout = heartbeat.HEARTBEAT_TIMEOUT_SECONDS
        interval = heartbeat.HEARTBEAT_INTERVAL_SECONDS
        first_update_time, start_time, has_warned = holder.updated, time.monotonic(), False
        while holder.is_alive() and time.monotonic() - start_time < timeout:
            if holder.is_local() or holder.updated != first_update_time:
                raise OutputError(
                    f"{self._output.path} is being written by another run (process {holder.pid} "
                    f"on {holder.host}). Wait for it to finish, or choose another output."
                )
            if not has_warned and time.monotonic() - start_time > 3 * interval:
                logger.warning(
                    "Waiting up to %g s for the lock of the run on %s to expire.",
                    timeout,
                    holder.host,
                )
                has_warned = True
            time.sleep(interval / 2)
            holder = read_heartbeat(self._runs_directory, run_number)

    def _remove_earlier_run_files(self) -> None:
        for file in list(list_directory(self._runs_directory)):
            run_number = file.name.lstrip(".").partition(".")[0]
            if run_number.isdecimal() and int(run_number) < self._run_number:
                with contextlib.suppress(FileNotFoundError):
                    storage.remove_path(file.location)

    def _run_heartbeat_loop(self) -> None:
        while not self._close_event.wait(heartbeat.HEARTBEAT_INTERVAL_SECONDS):
            # The steps fail independently, so a stop request is noticed on a full disk too.
            for step in (self._write_heartbeat, self._poll_stop_request):
                try:
                    step()
                except Exception as error:  # Each file system has its own exception types.
                    logger.debug("A heartbeat failed and will be retried: %s", error)

    def _poll_stop_request(self) -> None:
        files = list_directory(self._runs_directory)
        is_requested = any(file.location == self._stop_request_path for file in files)
        if not self.stop_event.is_set() and (
            is_requested or get_latest_run_number(self._runs_directory) > self._run_number
        ):
            self.stop_event.set()
            if self._on_stop:
                self._on_stop()

    def _write_heartbeat(self) -> None:
        storage.write_bytes(self._heartbeat_path, self._encode_heartbeat())

    def _encode_heartbeat(self) -> bytes:
        with self._mutex:
            status, samples, now = self._heartbeat, self._progress_samples, time.monotonic()
            status.updated, status.rate = time.time(), None
            if samples:
                oldest_time, oldest_done = samples[0]
                if now > oldest_time:
                    status.rate = (status.done - oldest_done) / (now - oldest_time)
                # Sampling only after progress keeps the rate above zero while items are slow.
                if status.done != samples[-1][1]:
                    samples.append((now, status.done))
            return encode_line(status)

    def _release_lock(self) -> None:
        state_directory = self._output.state_directory
        if not self._is_queued:
            storage.remove_path(self._stop_request_path)
        has_state = any(file.name != "runs" for file in list_directory(state_directory))
        if (self._keep_heartbeat or has_state) and self._is_latest_run():
            # If the final state cannot be written, removing the file releases the lock.
            with contextlib.suppress(OSError):
                self._write_heartbeat()
                return
        storage.remove_path(self._heartbeat_path)
        if not storage.is_url(state_directory):
            directories = [self._runs_directory, state_directory, *self._created_directories]
            for directory in dict.fromkeys(directories):
                os.rmdir(directory)  # The first non-empty one raises, which ends the clean-up.


def _list_missing_directories(directory: str) -> list[str]:
    """Return the directories that `os.makedirs(directory)` would create, innermost first."""
    if storage.is_url(directory) or os.path.lexists(directory):
        return []
    return [directory, *_list_missing_directories(posixpath.dirname(directory))]


def create_lock_file(location: str, data: bytes) -> None:
    """Write `data` to a new file. Raise `FileExistsError` if `location` exists."""
    if storage.is_url(location):
        storage.create_exclusive_file(location, data)
        return
    try:
        os.makedirs(posixpath.dirname(location), exist_ok=True)
    except FileExistsError as error:  # The caller would mistake it for contention and retry.
        raise NotADirectoryError(f"{error.filename} is not a directory") from error
    with open(location, "xb") as file:
        file.write(data)
