"""The scheduler that the caller has selected through Dask, found without importing Dask."""

import os
import sys
from typing import TYPE_CHECKING, Any

from kmeans_dask.errors import UsageError

if TYPE_CHECKING:
    from distributed import Client

SYNCHRONOUS_NAMES = ("sync", "synchronous", "single-threaded")
THREAD_NAMES = ("threads", "threading")
PROCESS_NAMES = ("processes", "multiprocessing")
LOCAL_SCHEDULER_NAMES = SYNCHRONOUS_NAMES + THREAD_NAMES + PROCESS_NAMES
_CLIENT_NAMES = ("distributed", "dask.distributed")


def get_dask_option(name: str) -> Any:
    """Return the value of `name` in `dask.config`, or None if the caller cannot have set it."""
    if "dask" not in sys.modules and f"DASK_{name.upper()}" not in os.environ:
        return None
    import dask.config

    return dask.config.get(name, None)


def get_local_scheduler() -> Any:
    """Return the configured `scheduler` (a name, function or executor), unless it is a client."""
    scheduler = get_dask_option("scheduler")
    if isinstance(scheduler, str):
        return None if scheduler.lower() in _CLIENT_NAMES else scheduler.lower()
    return None if _is_client(getattr(scheduler, "__self__", scheduler)) else scheduler


def get_current_client() -> Client | None:
    """Return the `Client` that `dask.compute` would use. Raise `UsageError` if it cannot block."""
    if "distributed" not in sys.modules or get_local_scheduler():
        return None
    from distributed import Client

    scheduler = get_dask_option("scheduler")
    client: Client = getattr(scheduler, "__self__", scheduler)  # `client.get` is a scheduler too.
    if not _is_client(client):
        try:
            client = Client.current()
        except ValueError:
            return None
    if client.asynchronous:
        raise UsageError(
            "The current Dask client is asynchronous, and this call would block its event loop. "
            "Use a synchronous client, or make the call through `asyncio.to_thread`."
        )
    return client


def is_inside_task() -> bool:
    """Return whether this thread is running a task of a distributed worker."""
    if "distributed" not in sys.modules:
        return False
    from distributed import get_worker

    try:
        get_worker()
    except ValueError:
        return False
    return True


def _is_client(value: object) -> bool:
    return "distributed" in sys.modules and isinstance(value, sys.modules["distributed"].Client)
