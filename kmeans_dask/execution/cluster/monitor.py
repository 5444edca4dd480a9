"""Health checks of a cluster: the scheduler responds, and every worker can run the tasks."""

import asyncio
import logging
import operator
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from typing import Any

from dask.typing import Key
from distributed import Client

from kmeans_dask._version import __version__
from kmeans_dask.errors import ClusterError
from kmeans_dask.execution.cluster.private_api import SchedulerConnection
from kmeans_dask.execution.cluster.stalls import StallDetector
from kmeans_dask.execution.cluster.tls import patch_tls_error_queue
from kmeans_dask.io import storage

logger = logging.getLogger("kmeans_dask")

REFRESH_INTERVAL_SECONDS = 1.0
FIRST_WARNING_DELAY_SECONDS = 2.0
WARNING_INTERVAL_SECONDS = 60.0
SLOW_RESPONSE_SECONDS = 15.0
SCHEDULER_TIMEOUT_SECONDS = 60.0  # A scheduler that is processing a large graph responds sooner.

_MAX_CONCURRENT_REQUESTS = 16  # Each takes a connection to the scheduler.
_DEFAULT_WORKER_MEMORY_BYTES = 2 * 2**30  # Assumed for a worker without a memory limit.


class ClusterMonitor:
    """Tracks a cluster's size and health. Its coroutines run on the client's event loop."""

    def __init__(self, client: Client, get_pending_keys: Callable[[], list[Key]]) -> None:
        self.core_count = 0
        self.memory_bytes = 0
        self.connection = SchedulerConnection(client)
        self._client = client
        self._uses_tls = self.connection.address.startswith("tls://")
        if self._uses_tls:
            patch_tls_error_queue()
        self._stall_detector = StallDetector(client, get_pending_keys)
        self._validated_workers: set[str] = set()
        self._request_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._required_paths: list[str] = []
        self._error: ClusterError | None = None
        self._last_response_time = time.monotonic()
        self._next_warning_time = self._last_response_time + FIRST_WARNING_DELAY_SECONDS

    def check_health(self) -> None:
        """Raise `ClusterError` if the run cannot continue, and warn periodically if it stalls."""
        self.check_connection()
        if self._error:
            raise self._error
        now, address = time.monotonic(), self.connection.address
        is_scheduler_slow = now - self._last_response_time > SLOW_RESPONSE_SECONDS
        if self.core_count and not is_scheduler_slow:
            self._next_warning_time = now + FIRST_WARNING_DELAY_SECONDS
        elif now >= self._next_warning_time:
            self._next_warning_time = now + WARNING_INTERVAL_SECONDS
            if is_scheduler_slow:
                logger.warning("Waiting for the scheduler at %s to respond.", address)
            else:
                logger.warning("Waiting for workers: the scheduler at %s has none.", address)

    def check_connection(self) -> None:
        """Raise `ClusterError` if the connection to the scheduler was lost."""
        if not self.connection.is_open():
            raise self._make_connection_error() from None

    async def monitor_cluster(self) -> None:
        """Poll the scheduler and validate new workers, until cancelled or a check fails."""
        try:
            async with asyncio.TaskGroup() as validations:
                while True:
                    await asyncio.sleep(REFRESH_INTERVAL_SECONDS)
                    # In a separate task, so that an unresponsive worker does not delay the polling.
                    validations.create_task(self._validate_workers(await self._poll_scheduler()))
        except* ClusterError as errors:
            self._error = ClusterError(str(errors.exceptions[0]))

    async def check_scheduler(self) -> None:
        """Check the Python and package versions of the scheduler, which also unpickles tasks."""
        for attribute, check_version in _VERSION_CHECKS.items():
            try:
                version = await self._client.run_on_scheduler(pkgutil.resolve_name, attribute)
            except ImportError:
                version = None
            check_version(f"The scheduler at {self.connection.address}", version)
        if self._uses_tls:
            await self._client.run_on_scheduler(operator.call, patch_tls_error_queue)

    async def refresh_workers(self) -> None:
        """Update `core_count` and `memory_bytes`, and validate every worker again."""
        self._validated_workers.clear()
        await self._validate_workers(await self._poll_scheduler())

    async def require_paths(self, paths: list[str]) -> None:
        """Check that `paths` exist on every worker, including those that connect later."""
        self._required_paths += paths
        await self._check_paths(paths, list(self._validated_workers))

    async def _poll_scheduler(self) -> list[str]:
        """Update `core_count` and `memory_bytes`, and return the addresses of new workers."""
        try:
            async with asyncio.timeout(SCHEDULER_TIMEOUT_SECONDS):
                workers = await self.connection.fetch_worker_info()
                await self._stall_detector.check_workers(workers)
        except OSError, RuntimeError:
            raise self._make_connection_error() from None
        self._last_response_time = time.monotonic()
        self.core_count = sum(worker["nthreads"] for worker in workers.values())
        self.memory_bytes = sum(
            worker["memory_limit"] or _DEFAULT_WORKER_MEMORY_BYTES for worker in workers.values()
        )
        new_workers = sorted(workers.keys() - self._validated_workers)
        self._validated_workers = set(workers)
        return new_workers

    async def _validate_workers(self, workers: list[str]) -> None:
        for attribute, check_version in _VERSION_CHECKS.items():
            versions = await self._run_on_workers(workers, pkgutil.resolve_name, attribute)
            for worker, version in versions.items():
                if isinstance(version, str | ImportError):
                    check_version(f"Worker {worker}", version if isinstance(version, str) else None)
            workers = list(versions)
        if self._uses_tls:
            await self._run_on_workers(workers, operator.call, patch_tls_error_queue)
        await self._check_paths(self._required_paths, workers)

    async def _check_paths(self, paths: list[str], workers: list[str]) -> None:
        if not workers:
            return
        if not (expected_paths := await asyncio.to_thread(_resolve_existing_paths, paths)):
            return
        missing_paths = await self._run_on_workers(workers, _find_missing_path, expected_paths)
        for worker, path in missing_paths.items():
            if isinstance(path, str):
                raise ClusterError(
                    f"Worker {worker} cannot access {path}. Every worker needs the inputs and the "
                    "output at the same path: use a shared file system or a URL."
                )

    async def _run_on_workers(
        self, workers: list[str], function: Callable[[Any], Any], argument: Any
    ) -> dict[str, Any]:
        """Return the result or exception of `function(argument)` on each of `workers`.

        A worker that disconnects or times out is omitted, and validated again on the next poll.
        """
        results: dict[str, Any] = {}

        async def run_on_worker(worker: str) -> None:
            try:
                async with self._request_semaphore, asyncio.timeout(SLOW_RESPONSE_SECONDS):
                    results.update(
                        await self._client.run(
                            function, argument, workers=[worker], on_error="return"
                        )
                    )
            except OSError, KeyError:
                self._validated_workers.discard(worker)

        await asyncio.gather(*map(run_on_worker, workers))
        return results

    def _make_connection_error(self) -> ClusterError:
        return ClusterError(
            f"Lost the connection to the scheduler at {self.connection.address}. "
            "When it is available, run the same command again to resume."
        )


def _check_python_version(process_name: str, version: str | None) -> None:
    """Compare the minor versions, between which the bytecode of a pickled function differs."""
    actual, expected = (".".join(text.split(".")[:2]) for text in (str(version), sys.version))
    if actual != expected:
        raise ClusterError(
            f"{process_name} runs Python {actual}, but this run requires Python {expected}. "
            "Use the same version for the driver, the scheduler and every worker."
        )


def _check_package_version(process_name: str, version: str | None) -> None:
    if version != __version__:
        problem = f"has kmeans-dask {version}" if version else "lacks kmeans-dask"
        raise ClusterError(
            f"{process_name} {problem}, but this run requires version {__version__}. "
            "Install that version on the scheduler and on every worker."
        )


# Read with `pkgutil.resolve_name`, since a process without this package cannot unpickle its code.
_VERSION_CHECKS = {
    "sys:version": _check_python_version,
    "kmeans_dask._version:__version__": _check_package_version,
}


def _resolve_existing_paths(paths: list[str]) -> list[str]:
    """Return the `paths` that are accessible from this process.

    A local path that does not exist yet, such as an output, is replaced by its nearest ancestor.
    """
    existing_paths = []
    for path in paths:
        if not storage.is_url(path):
            path = os.path.abspath(path)
            while not os.path.lexists(path):
                path = os.path.dirname(path)
        if _is_accessible(path):
            existing_paths.append(path)
    return existing_paths


async def _find_missing_path(paths: list[str]) -> str | None:
    for path in paths:
        # In a thread, so that a slow file system does not block the worker's event loop.
        if not await asyncio.to_thread(_is_accessible, path):
            return path
    return None


def _is_accessible(path: str) -> bool:
    try:
        return storage.exists(path)
    except Exception:  # Each file system has its own errors for missing drivers and credentials.
        return False
