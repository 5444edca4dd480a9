"""Connection to the cluster that `ExecutionOptions` selects, which is started if necessary."""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import dask.config
from distributed import Client, Security

from kmeans_dask.errors import ClusterError, UsageError
from kmeans_dask.execution.cluster.config import ClusterConfig
from kmeans_dask.execution.cluster.deploy import start_cluster
from kmeans_dask.execution.cluster.private_api import TimeoutClient, override_adaptive_target
from kmeans_dask.execution.dask_config import LOCAL_SCHEDULER_NAMES, get_current_client
from kmeans_dask.settings import ExecutionOptions

CONNECT_TIMEOUT_SECONDS = 8
CLOSE_TIMEOUT_SECONDS = 2
DEFAULT_SCHEDULER_PORT = 8786

_DASK_LOGGER_NAMES = (
    "distributed",
    "dask_jobqueue",
    "dask_kubernetes",
    "asyncssh",
    "tornado",
    "asyncio",
)


@contextlib.contextmanager
def open_client(options: ExecutionOptions) -> Iterator[Client]:
    """Yield a client for the selected cluster, and on exit close only what was opened here.

    A cluster named in `options` takes precedence over the current `Client`, and that over the
    environment variable DASK_SCHEDULER_ADDRESS.
    """
    names_cluster = options.scheduler or options.scheduler_file or options.cluster
    if not names_cluster and (current_client := get_current_client()) is not None:
        yield current_client
        return
    with _silence_dask_logs(), contextlib.ExitStack() as stack:
        security = None
        if config := ClusterConfig.load(options.cluster) if options.cluster else None:
            cluster = stack.enter_context(start_cluster(config))
            address, security = cluster.scheduler_address, getattr(cluster, "security", None)
        elif options.scheduler_file:
            address = _read_scheduler_address(options.scheduler_file)
        else:
            address = options.scheduler or os.environ["DASK_SCHEDULER_ADDRESS"]
        client = _connect_to_scheduler(address, security)
        stack.callback(client.disconnect)
        if config and config.adapt:
            with contextlib.suppress(ImportError):  # The monitor reports a missing package.
                client.run_on_scheduler(override_adaptive_target, config.adapt.maximum)  # type: ignore[no-untyped-call]
        yield client


def _connect_to_scheduler(address: str, security: Security | None) -> TimeoutClient:
    address = address.strip().rstrip("/")
    if address.lower() in LOCAL_SCHEDULER_NAMES:
        raise UsageError(
            f"`scheduler` is {address!r}: expected an address such as tcp://host:8786. Select a "
            "local scheduler with dask.config.set, or the environment variable DASK_SCHEDULER."
        )
    if ":" not in address.rpartition("://")[2]:
        address += f":{DEFAULT_SCHEDULER_PORT}"
    has_certificates = security or dask.config.get("distributed.comm.tls.ca-file")
    if address.startswith("tls://") and not has_certificates:
        raise ClusterError(
            f"The scheduler at {address} requires TLS. Set distributed.comm.tls.ca-file, "
            "client.cert and client.key in Dask's configuration."
        )
    try:
        return TimeoutClient(
            address,
            start_timeout=CONNECT_TIMEOUT_SECONDS,
            close_timeout=CLOSE_TIMEOUT_SECONDS,
            security=security,
            set_as_default=False,
        )
    except (FileNotFoundError, PermissionError) as error:
        raise ClusterError(
            "Cannot read the files under distributed.comm.tls in Dask's configuration: "
            f"{error.strerror}."
        ) from error
    # Dask parses another protocol's banner as a message length, which causes the MemoryError.
    except (OSError, MemoryError) as error:
        raise ClusterError(
            f"No Dask scheduler responds at {address}. "
            "Check the address, that the scheduler is running, and any TLS certificates."
        ) from error
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"Invalid scheduler address {address!r}: expected the form tcp://host:8786."
        ) from error
    except (RuntimeError, ImportError) as error:
        raise ClusterError(f"Cannot connect to the scheduler at {address}: {error}") from error


def _read_scheduler_address(path: str) -> str:
    # `Client(scheduler_file=path)` would wait forever for a file that does not exist.
    hint = "Create it with 'dask scheduler --scheduler-file'."
    try:
        with open(path, "rb") as file:
            scheduler_info: Any = json.load(file)
        return str(scheduler_info["address"])
    except OSError as error:
        raise ClusterError(
            f"Cannot read the scheduler file {path}: {error.strerror}. {hint}"
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"The scheduler file {path} contains no address. {hint}") from error


@contextlib.contextmanager
def _silence_dask_logs() -> Iterator[None]:
    """Suppress Dask's logs and warnings, unless the `kmeans_dask` logger is at level DEBUG.

    Cluster failures are still reported, as `ClusterError`.
    """
    if logging.getLogger("kmeans_dask").isEnabledFor(logging.DEBUG):
        yield
        return
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"distributed|dask_jobqueue|dask_kubernetes")
        for name in {*_DASK_LOGGER_NAMES, *logging.root.manager.loggerDict}:
            if name.startswith(_DASK_LOGGER_NAMES):
                dask_logger = logging.getLogger(name)
                stack.callback(dask_logger.setLevel, dask_logger.level)
                dask_logger.setLevel(logging.CRITICAL + 1)
        yield
