"""Start-up, scaling and shutdown of the cluster that a `ClusterConfig` specifies."""

import contextlib
import importlib
import inspect
import json
import logging
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask.config
from distributed import Nanny, Security, SpecCluster, Worker
from distributed.comm.addressing import get_address_host
from distributed.utils import format_dashboard_link, get_ip_interface

from kmeans_dask.errors import ClusterError, UsageError
from kmeans_dask.execution.cluster import tls
from kmeans_dask.execution.cluster.config import ClusterConfig, TlsFiles
from kmeans_dask.execution.cluster.jobqueue import check_submit_command, maintain_worker_jobs
from kmeans_dask.execution.cluster.private_api import discard_ssh_output
from kmeans_dask.settings import format_suggestion

logger = logging.getLogger("kmeans_dask")

LOOPBACK_HOST = "127.0.0.1"
EPHEMERAL_LOOPBACK_ADDRESS = f"{LOOPBACK_HOST}:0"

# Longer than the interval between iterations, during which idle workers hold cached blocks.
ADAPTIVE_IDLE_SECONDS = 30
# jobs/submit-slurm.sh requests a signal 60 s before the time limit.
CLOSE_TIMEOUT_SECONDS = 45

_NETWORK_OPTIONS = frozenset({"host", "interface"})
_IGNORE_SIGINT_PRELOAD = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
_EXTRA_BY_MODULE = {"dask_jobqueue": "jobqueue", "dask_kubernetes": "kubernetes", "asyncssh": "ssh"}


@contextlib.contextmanager
def start_cluster(config: ClusterConfig) -> Iterator[Any]:
    """Yield the running cluster, and close it on exit, also after an exception."""
    with contextlib.ExitStack() as stack:
        with _wrap_cluster_errors(config):
            cluster_class = import_cluster_class(config)
            if config.class_name == "LocalCluster":
                _check_local_kwargs(config, cluster_class)
            kwargs = build_cluster_kwargs(config)
            if kwargs.get("security"):  # Workers connect before the monitor can apply the patch.
                tls.patch_tls_error_queue()
            cluster = cluster_class(*config.args, **kwargs)
            stack.callback(_close_cluster, cluster)
            if _is_jobqueue_class(type(cluster)):
                check_submit_command(cluster)
                _scale_cluster(cluster, config)
                stack.enter_context(maintain_worker_jobs(cluster))
            elif config.class_name == "SSHCluster":
                cluster.sync(discard_ssh_output, cluster)
            else:
                _scale_cluster(cluster, config)
        _log_dashboard_link(cluster, config, kwargs.get("scheduler_options", kwargs))
        yield cluster


def import_cluster_class(config: ClusterConfig) -> Any:
    """Return the class or factory function that `config` names."""
    sigint_handler = signal.getsignal(signal.SIGINT)
    module = importlib.import_module(config.module)
    if signal.getsignal(signal.SIGINT) is not sigint_handler:
        # Importing dask-jobqueue installs a handler that exits with status 0.
        signal.signal(signal.SIGINT, sigint_handler)
    if not hasattr(module, config.class_name):
        raise UsageError(
            f"{config.path}: {config.module} has no class {config.class_name!r}."
            f"{format_suggestion(config.class_name, dir(module))} "
            "Select another module with 'module:'."
        )
    return getattr(module, config.class_name)


def build_cluster_kwargs(config: ClusterConfig) -> dict[str, Any]:
    """Merge `config.kwargs` into defaults that bind every socket to the loopback interface."""
    kwargs = dict(config.kwargs)
    cluster_class = import_cluster_class(config)
    if config.tls:
        kwargs["security"] = _make_security(config)
    if config.class_name == "LocalCluster":
        return _build_local_kwargs(config, kwargs)
    if config.class_name == "SSHCluster":
        return _build_ssh_kwargs(config, kwargs)
    if _is_jobqueue_class(cluster_class):
        return _build_jobqueue_kwargs(config, cluster_class, kwargs)
    if config.class_name == "KubeCluster" and config.tls:
        raise UsageError(f"{config.path}: KubeCluster has no TLS option. Remove 'tls'.")
    return kwargs


def _build_local_kwargs(config: ClusterConfig, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "protocol": "tls://" if kwargs.get("security") else "tcp://",
        "dashboard_address": EPHEMERAL_LOOPBACK_ADDRESS,
        "worker_dashboard_address": EPHEMERAL_LOOPBACK_ADDRESS,
        "silence_logs": logging.CRITICAL + 1,
    }
    if "interface" not in kwargs:
        defaults["host"] = LOOPBACK_HOST
    if kwargs.get("processes", True):
        defaults["preload"] = [_IGNORE_SIGINT_PRELOAD]  # The driver handles Ctrl-C.
    if config.adapt:
        defaults |= {"n_workers": config.adapt.minimum, "threads_per_worker": 1}
    elif config.scale:
        defaults["n_workers"] = config.scale
    return defaults | kwargs


def _build_ssh_kwargs(config: ClusterConfig, kwargs: dict[str, Any]) -> dict[str, Any]:
    if config.scale or config.adapt:
        raise UsageError(
            f"{config.path}: the size of an SSHCluster is set by its list of hosts. "
            f"Remove {'scale' if config.scale else 'adapt'!r}."
        )
    hosts = config.args[0] if config.args else kwargs.get("hosts")
    if not isinstance(hosts, list) or len(hosts) < 2:
        raise UsageError(f"{config.path}: 'hosts' must list the scheduler, then each worker.")
    scheduler_options: dict[str, Any] = {
        "port": 0,
        "dashboard_address": EPHEMERAL_LOOPBACK_ADDRESS,
        "idle_timeout": "1h",  # Nothing else stops the scheduler if the driver is killed.
    }
    worker_options: dict[str, Any] = {
        "dashboard_address": EPHEMERAL_LOOPBACK_ADDRESS,
        "death_timeout": 60,
    }
    if config.tls is True:
        # Dask would put generated keys on each remote command line, which any user can read.
        raise UsageError(f"{config.path}: for an SSHCluster, 'tls' needs ca_file, cert and key.")
    if isinstance(config.tls, TlsFiles):
        security = _build_security_kwargs(config.tls, config.resolve_path)
        tls_options = {"protocol": "tls", "security": security}
        # Preloaded, because workers connect before the client can apply the patch.
        scheduler_options |= tls_options | {"preload": [tls.__name__]}
        worker_options |= tls_options
    scheduler_options |= kwargs.get("scheduler_options", {})
    if not scheduler_options.keys() & _NETWORK_OPTIONS:
        scheduler_options["host"] = hosts[0]
    worker_options |= kwargs.get("worker_options", {})
    # By default, workers listen on every interface.
    if _is_loopback(scheduler_options.get("host")) and "interface" not in worker_options:
        worker_options.setdefault("host", LOOPBACK_HOST)
    remote_options = {"scheduler_options": scheduler_options, "worker_options": worker_options}
    if "'" in json.dumps(remote_options):  # Dask single-quotes them for the shell without escaping.
        raise UsageError(
            f"{config.path}: for an SSHCluster, no path or option may contain an apostrophe."
        )
    return {"remote_python": shlex.quote(sys.executable)} | kwargs | remote_options


def _build_jobqueue_kwargs(
    config: ClusterConfig, cluster_class: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Merge `kwargs` into the site's `jobqueue` configuration, and that into loopback defaults."""
    section = kwargs.get("config_name") or cluster_class.job_cls.default_config_name()

    def get_option(name: str) -> Any:
        return dask.config.get(f"jobqueue.{section}.{name}", None, override_with=kwargs.get(name))

    site_options = dask.config.get(f"jobqueue.{section}.scheduler-options", None) or {}
    site_options = {name.replace("-", "_"): value for name, value in site_options.items()}
    # TLS does not cover the dashboard, so only the cluster file can expose it.
    dashboard_port = str(site_options.pop("dashboard_address", None) or 0).rpartition(":")[2]
    file_options = kwargs.get("scheduler_options") or {}
    file_names_network = kwargs.get("interface") or file_options.keys() & _NETWORK_OPTIONS
    if file_names_network:
        site_options = {k: v for k, v in site_options.items() if k not in _NETWORK_OPTIONS}
    scheduler_options = {"dashboard_address": f"{LOOPBACK_HOST}:{dashboard_port}"}
    scheduler_options |= site_options | file_options
    interface = scheduler_options.get("interface") or get_option("interface")
    if not (host := scheduler_options.get("host")) and not interface:
        host = scheduler_options["host"] = LOOPBACK_HOST
    if not (file_names_network or kwargs.get("security")) and not _is_loopback(
        host or get_ip_interface(interface)
    ):
        raise UsageError(
            f"{config.path}: jobqueue.{section} in Dask's configuration makes the scheduler listen "
            f"on {host or interface}, where anyone could run code as you. Add 'tls: true', or "
            "confirm the network with 'interface' under kwargs."
        )

    overrides: dict[str, Any] = {"scheduler_options": scheduler_options}
    worker_args = ["--dashboard-address", EPHEMERAL_LOOPBACK_ADDRESS]
    if _is_loopback(host) and not kwargs.get("interface"):
        worker_args += ["--host", LOOPBACK_HOST]
        overrides["interface"] = ""  # None would select the interface in Dask's configuration.
    return (
        kwargs
        | overrides
        | {
            "python": get_option("python") or shlex.quote(sys.executable),
            "shared_temp_directory": get_option("shared_temp_directory") or "~",
            "worker_extra_args": [*worker_args, *(get_option("worker_extra_args") or ())],
        }
    )


def _is_loopback(host: str | None) -> bool:
    return host in (LOOPBACK_HOST, "localhost")


def _log_dashboard_link(cluster: Any, config: ClusterConfig, options: dict[str, Any]) -> None:
    """Log the dashboard's URL. `options` are the arguments of the scheduler."""
    if not (link := getattr(cluster, "dashboard_link", None)):
        return
    is_remote = config.class_name == "SSHCluster"
    # Dask's link has the scheduler's host, also if the dashboard listens on another interface.
    if _is_loopback(str(options.get("dashboard_address")).rpartition(":")[0]):
        link = format_dashboard_link(LOOPBACK_HOST, cluster.scheduler_info["services"]["dashboard"])
        if is_remote:
            link += f" on {get_address_host(cluster.scheduler_address)}"
    if isinstance(cluster, SpecCluster) and not is_remote and not find_spec("bokeh"):
        link += " (requires pip install 'kmeans-dask[dashboard]')"
    logger.info("Dashboard: %s", link)


def _make_security(config: ClusterConfig) -> Security | bool:
    if not isinstance(config.tls, TlsFiles):
        return True

    # Pass the content, because dask-jobqueue would put a path into the job script unquoted.
    def read_pem(name: str) -> str:
        return Path(config.resolve_path(name)).read_text()

    return Security(**_build_security_kwargs(config.tls, read_pem))


def _build_security_kwargs(files: TlsFiles, resolve_file: Callable[[str], str]) -> dict[str, Any]:
    kwargs = {"require_encryption": True, "tls_ca_file": resolve_file(files.ca_file)}
    for role in ("client", "scheduler", "worker"):
        kwargs[f"tls_{role}_cert"] = resolve_file(files.cert)
        kwargs[f"tls_{role}_key"] = resolve_file(files.key)
    return kwargs


def _check_local_kwargs(config: ClusterConfig, cluster_class: Any) -> None:
    """Reject unknown keywords. `LocalCluster` forwards them to workers, which fail silently."""
    valid_names = {
        name for cls in (cluster_class, Nanny, Worker) for name in inspect.signature(cls).parameters
    }
    if name := min(config.kwargs.keys() - valid_names, default=None):
        raise UsageError(
            f"{config.path}: unknown argument {name!r}.{format_suggestion(name, valid_names)}"
        )


def _scale_cluster(cluster: Any, config: ClusterConfig) -> None:
    if adapt := config.adapt:
        kwargs = {"wait_count": ADAPTIVE_IDLE_SECONDS} if isinstance(cluster, SpecCluster) else {}
        cluster.adapt(minimum=adapt.minimum, maximum=adapt.maximum, **kwargs)
    elif config.scale:
        cluster.scale(config.scale)
    elif isinstance(cluster, SpecCluster) and not cluster.worker_spec:
        raise UsageError(f"{config.path} starts no workers. Set 'scale' or 'adapt'.")


def _close_cluster(cluster: Any) -> None:
    with contextlib.suppress(OSError):  # The scheduler may have exited already.
        cluster.close(timeout=CLOSE_TIMEOUT_SECONDS)


def _is_jobqueue_class(cluster_class: Any) -> bool:
    return hasattr(cluster_class, "job_script")


@contextlib.contextmanager
def _wrap_cluster_errors(config: ClusterConfig) -> Iterator[None]:
    """Convert any exception of a cluster class to a one-line error that names `config.path`."""
    try:
        yield
    except UsageError:
        raise
    except ClusterError as error:
        raise ClusterError(f"{config.path}: {error}") from error
    except ImportError as error:
        module = "asyncssh" if "asyncssh" in str(error) else (error.name or config.module)
        extra = _EXTRA_BY_MODULE.get(module.partition(".")[0])
        hint = f"pip install 'kmeans-dask[{extra}]'" if extra else "check the name, or install it"
        raise ClusterError(f"{config.path} requires the module {module}: {hint}.") from error
    except Exception as error:
        root_cause: BaseException = error
        while root_cause.__cause__:
            root_cause = root_cause.__cause__
        reason = (str(root_cause).strip() or type(root_cause).__name__).splitlines()[0]
        if config.class_name == "SSHCluster" and reason == "Worker failed to start":
            reason = "Dask did not start on a host. Check remote_python, the options and any tls."
        error_class = UsageError if isinstance(root_cause, TypeError | ValueError) else ClusterError
        raise error_class(f"{config.path}: cannot start {config.class_name}: {reason}") from error
