"""Task execution in local worker processes, for jobs with many files.

Small files spend most of their time in Python, where threads contend for the GIL, and a decoder
crash terminates its process. Unlike `multiprocessing`, loky needs no `__main__` guard.
"""

import logging
import os
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any

from kmeans_dask.errors import ClusterError
from kmeans_dask.execution.base import Runner, Task, WorkerCrash

logger = logging.getLogger("kmeans_dask")

_DRIVER_POLL_SECONDS = 0.05
_STANDARD_STREAM_COUNT = 3
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # Do not import modules from the working directory.
    "PYTHONFAULTHANDLER": os.environ.get("PYTHONFAULTHANDLER", ""),  # The driver reports crashes.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # Compiled kernels and a large image are not a leak.
}


class ProcessRunner(Runner):
    """Starts up to `core_count` processes as they are needed. It takes callables, not graphs.

    A crash breaks an executor and fails all its tasks, so each process has its own.
    """

    supports_graphs = shares_memory = False

    def __init__(self, core_count: int) -> None:
        self._core_count = core_count
        self._pool = ThreadPoolExecutor(core_count, "kmeans-dask-process")
        self._executors: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._submit_task(int, "start")  # The first process starts while the driver prepares.

    @property
    def core_count(self) -> int:
        return self._core_count

    def close(self) -> None:
        """Cancel the waiting tasks, and kill the processes."""
        with self._lock:
            self._closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        for executor in filter(None, list(self._executors.values())):
            executor.shutdown(kill_workers=True)

    def _submit_task(self, task: Task, name: str) -> Future[Any]:
        return self._pool.submit(self._run_in_process, task)

    def _run_in_process(self, task: Task) -> Any:
        for _ in range(2):  # The first crash may have had another cause.
            executor = self._executors.get(threading.get_ident()) or self._start_executor()
            try:
                return executor.submit(task).result()
            except BrokenExecutor:
                self._executors[threading.get_ident()] = None
        return WorkerCrash()

    def _start_executor(self) -> Any:
        from loky import ProcessPoolExecutor

        with self._lock:
            if self._closed:
                raise ClusterError("The worker processes have been shut down.")
            _open_standard_streams()
            # Only the first worker logs, so that a message such as the compile notice appears once.
            log_level = logging.ERROR if self._executors else logger.getEffectiveLevel()
            self._executors[threading.get_ident()] = executor = ProcessPoolExecutor(
                max_workers=1,
                initializer=_initialize_worker,
                initargs=(os.getpid(), log_level),
                env=get_child_environment() | _WORKER_ENVIRONMENT,
            )
            first_task = executor.submit(int)  # A start-up failure must not fail an input.
        if first_task.exception():
            raise ClusterError(
                "A worker process exited during start-up. If it logged no error, check free memory."
            )
        return executor


def get_child_environment() -> dict[str, str]:
    """Return an environment in which `python -P` has this process's import path and no other."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def _open_standard_streams() -> None:
    """Open closed standard streams on the null device, so that no pipe gets their descriptors."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < _STANDARD_STREAM_COUNT:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):  # loky flushes both.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115


def _initialize_worker(driver_pid: int, log_level: int) -> None:
    os.setsid()  # Ctrl-C is for the driver.
    _open_standard_streams()
    with open(os.devnull, "wb") as null_file:  # The driver's standard output may be JSON.
        os.dup2(null_file.fileno(), 1)
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(log_level)
    threading.Thread(target=_exit_with_driver, args=(driver_pid,), daemon=True).start()


def _exit_with_driver(driver_pid: int) -> None:
    """Exit this process, even during a task, as soon as the driver is no longer its parent."""
    while os.getppid() == driver_pid:
        time.sleep(_DRIVER_POLL_SECONDS)
    os._exit(0)
