"""Interruption of the driver thread by `kmeans-dask stop`, wherever that thread is executing."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from kmeans_dask.batch.state.lock import RunLock
from kmeans_dask.batch.state.paths import Output
from kmeans_dask.errors import JobStopped


class StopInterrupt(BaseException):
    """Like `KeyboardInterrupt`, it bypasses per-input error handling and cancels running tasks."""


@contextlib.contextmanager
def acquire_stoppable_lock(output: Output, token: str | None = None) -> Iterator[RunLock]:
    """Lock `output`, and raise `JobStopped` in the calling thread when a stop is requested.

    A run with a `token` is detached, and keeps its last heartbeat.
    """
    thread_id = ctypes.c_ulong(threading.get_ident())
    mutex, is_interruptible = threading.Lock(), True

    def interrupt_thread() -> None:
        # A signal reaches only the main thread, and a driver on a Dask worker runs in another.
        with mutex:
            if is_interruptible:
                exception_type = ctypes.py_object(StopInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, exception_type)

    lock = RunLock(output, on_stop=interrupt_thread, token=token, keep_heartbeat=bool(token))
    try:
        with lock:
            try:
                yield lock
            finally:
                with mutex:  # Releasing the lock must not be interrupted.
                    is_interruptible = False
    except StopInterrupt:
        raise JobStopped from None
