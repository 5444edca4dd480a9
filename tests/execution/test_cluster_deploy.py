"""Deployment of the examples in cluster-configs/: local, TLS, SSH and single-node SLURM."""

import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from distributed import Client, Security, get_worker

from kmeans_dask.errors import ClusterError
from kmeans_dask.execution import open_runner
from kmeans_dask.execution.base import WorkerCrash
from kmeans_dask.execution.cluster import deploy, jobqueue
from kmeans_dask.execution.cluster import tls as tls_module
from kmeans_dask.execution.cluster.client import open_client
from kmeans_dask.settings import ExecutionOptions
from tests.clusters import (
    REPOSITORY_ROOT,
    get_listening_addresses,
    get_listening_hosts,
    has_exited,
    wait_until,
    write_cluster_file,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(150)]


def open_cluster_runner(path):
    return open_runner(ExecutionOptions(cluster=str(path)))


def get_cluster_processes(runner):
    """Return the scheduler's address, and the PIDs of the scheduler, workers and nannies."""

    def query_cluster():
        client = get_worker().client
        nannies = client.run(os.getpid, nanny=True) if get_worker().nanny else {}
        pids = {client.run_on_scheduler(os.getpid), *client.run(os.getpid).values()}
        return client.scheduler.address, pids | set(nannies.values())

    return runner.run_task(query_cluster)


def check_cluster_lifecycle(path, *, core_count, protocol):
    """Check that the cluster scales, runs tasks, listens only on loopback and shuts down."""
    initial_addresses = get_listening_addresses([os.getpid()])
    with open_cluster_runner(path) as runner:
        wait_until(lambda: runner.core_count == core_count)
        squares = dict(runner.map_tasks(partial(pow, n, 2) for n in range(20)))
        assert squares == {n: n * n for n in range(20)}
        address, pids = get_cluster_processes(runner)
        assert address.startswith(f"{protocol}://127.0.0.1:")
        assert get_listening_hosts(pids) == {"127.0.0.1"}
    wait_until(lambda: all(map(has_exited, pids - {os.getpid()})), timeout=15)
    assert get_listening_addresses([os.getpid()]) <= initial_addresses


def run_tasks_until(runner, condition):
    deadline = time.monotonic() + 90
    for _, result in runner.map_tasks(iter(lambda: partial(time.sleep, 0.1), None)):
        assert result is None
        assert time.monotonic() < deadline, "timed out"
        if condition():
            return


def test_local_cluster_runs_tasks_without_output(capfd):
    check_cluster_lifecycle(
        REPOSITORY_ROOT / "cluster-configs/local.yaml", core_count=4, protocol="tcp"
    )
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("processes", [True, False])
def test_local_cluster_accepts_relative_certificate_paths(tmp_path, certificates, processes):
    relative_paths = {key: os.path.basename(path) for key, path in certificates.items()}
    path = write_cluster_file(
        tmp_path, "local.yaml", {"processes": processes}, scale=1, tls=relative_paths
    )
    check_cluster_lifecycle(path, core_count=2, protocol="tls")


def test_adaptive_tls_cluster_scales_and_rejects_other_certificates(tmp_path, monkeypatch):
    monkeypatch.setattr(deploy, "ADAPTIVE_IDLE_SECONDS", 2)
    path = write_cluster_file(tmp_path, "local-tls.yaml", adapt={"minimum": 1, "maximum": 2})
    with open_cluster_runner(path) as runner:
        assert runner.core_count == 1
        run_tasks_until(runner, lambda: runner.core_count == 2)
        address, pids = get_cluster_processes(runner)
        assert get_listening_hosts(pids) == {"127.0.0.1"}
        with pytest.raises(OSError, match=r"(?i)ssl|tls|certificate|timed out"):
            Client(address, security=Security.temporary(), timeout=2)
        wait_until(lambda: runner.core_count == 1)


def test_adaptive_target_is_maximum_only_while_tasks_wait(tmp_path):
    def get_targets():
        """Query the scheduler as the Kubernetes operator does, by RPC or through the method."""
        method_target = client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.adaptive_target()
        )
        return client.sync(client.scheduler.adaptive_target), method_target

    kwargs = {"processes": False, "threads_per_worker": 1}
    adapt = {"minimum": 1, "maximum": 5}
    path = write_cluster_file(tmp_path, "local.yaml", kwargs, scale=None, adapt=adapt)
    with open_client(ExecutionOptions(cluster=str(path))) as client:
        assert max(get_targets()) <= 1
        future = client.submit(int, resources={"absent": 1})
        wait_until(lambda: get_targets() == (5, 5), timeout=10)
        wait_until(lambda: len(client.nthreads()) == 5)
        future.cancel()
        wait_until(lambda: max(get_targets()) <= 1, timeout=10)


def test_dashboard_link_is_logged_and_serves_the_status_page(tmp_path, caplog):
    caplog.set_level("INFO", "kmeans_dask")
    with open_cluster_runner(write_cluster_file(tmp_path, "local.yaml", {"processes": False})):
        [port] = re.findall(r"Dashboard: http://127\.0\.0\.1:(\d+)/status$", caplog.text, re.M)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
            connection.request("GET", "/status")
            assert b"Bokeh.safely" in connection.getresponse().read()


@pytest.mark.parametrize("use_tls", [False, True])
def test_tornado_is_patched_only_for_tls(tmp_path, monkeypatch, use_tls):
    hooks = []
    monkeypatch.setattr(tls_module, "add_tls_close_hook", hooks.append)
    tls_module.patch_tls_error_queue.cache_clear()
    path = write_cluster_file(tmp_path, "local.yaml", {"processes": False}, tls=use_tls)
    with open_cluster_runner(path) as runner:
        runner.run_task(int)
    tls_module.patch_tls_error_queue.cache_clear()
    assert len(hooks) == use_tls


DISCONNECT_SCRIPT = """
import json, socket, sys
from distributed import Security
context = Security(**json.loads(sys.argv[1])).get_connection_args("client")["ssl_context"]
for port in map(int, sys.argv[2:] * 5):
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as connection:
        connection.recv(9999)
"""


def test_tls_peer_disconnect_does_not_affect_other_connections(tmp_path, ssh_server, certificates):
    files = {"tls_ca_file": certificates["ca_file"]}
    files |= {f"tls_client_{part}": certificates[part] for part in ("cert", "key")}
    with open_cluster_runner(
        write_cluster_file(tmp_path, "ssh.yaml", ssh_server, tls=certificates)
    ) as runner:
        wait_until(lambda: runner.core_count == 2)
        initial_processes = get_cluster_processes(runner)
        addresses = initial_processes[0], runner.run_task(lambda: get_worker().address)
        ports = [server.rpartition(":")[2] for server in addresses]
        subprocess.run(
            [sys.executable, "-c", DISCONNECT_SCRIPT, json.dumps(files), *ports], check=True
        )
        time.sleep(2)  # Wait until every connection has been used again.
        assert get_cluster_processes(runner) == initial_processes


def test_local_cluster_survives_crashing_task(tmp_path, capfd):
    with open_cluster_runner(write_cluster_file(tmp_path, "local.yaml", scale=1)) as runner:
        results = dict(runner.map_tasks([partial(os._exit, 1), partial(int, 1)]))
    assert results == {0: WorkerCrash(), 1: 1}
    assert capfd.readouterr() == ("", "")


DRIVER_SCRIPT = """
import os, signal, sys, time
from kmeans_dask.settings import ExecutionOptions
from kmeans_dask.execution import open_runner

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
with open_runner(ExecutionOptions(cluster=sys.argv[1])) as runner:
    print(runner.run_task(os.getpid), flush=True)
    runner.run_task(lambda: time.sleep(600))
"""


@pytest.mark.parametrize(
    ("cluster_type", "signal_number"),
    [
        *itertools.product(["local", "slurm"], [signal.SIGINT, signal.SIGKILL]),
        ("ssh", signal.SIGINT),
    ],
)
def test_busy_workers_exit_when_driver_is_terminated(
    tmp_path, request, cluster_type, signal_number
):
    if cluster_type == "ssh":
        path = write_cluster_file(
            tmp_path, "ssh.yaml", request.getfixturevalue("ssh_server"), tls=None
        )
    else:
        kwargs = request.getfixturevalue("slurm").kwargs if cluster_type == "slurm" else {}
        path = write_cluster_file(tmp_path, f"{cluster_type}.yaml", kwargs, scale=1)
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER_SCRIPT, path], stdout=subprocess.PIPE
    ) as driver:
        worker_pid = int(driver.stdout.readline())
        time.sleep(0.5)  # Wait until the long task has started.
        driver.send_signal(signal_number)
    assert driver.returncode == -signal_number
    wait_until(lambda: has_exited(worker_pid))


def test_ctrl_c_prints_no_traceback_from_local_workers(tmp_path):
    command = [
        sys.executable,
        "-c",
        DRIVER_SCRIPT,
        write_cluster_file(tmp_path, "local.yaml", {}, scale=1),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, text=True, **pipes) as driver:
        worker_pid = int(driver.stdout.readline())
        os.killpg(driver.pid, signal.SIGINT)
        assert "Dask Worker" not in driver.stderr.read()
    assert has_exited(worker_pid)


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_ssh_cluster_runs_tasks(tmp_path, ssh_server, certificates, protocol):
    tls = certificates if protocol == "tls" else None
    check_cluster_lifecycle(
        write_cluster_file(tmp_path, "ssh.yaml", ssh_server, tls=tls),
        core_count=2,
        protocol=protocol,
    )


def test_large_ssh_worker_output_does_not_block(tmp_path, ssh_server):
    with open_cluster_runner(
        write_cluster_file(tmp_path, "ssh.yaml", ssh_server, tls=None)
    ) as runner:
        runner.run_task(lambda: print("a log message\n" * 10**6, file=sys.stderr, flush=True))
        assert runner.run_task(int) == 0


@pytest.mark.parametrize(
    ("connect_options", "message"),
    [
        ({"client_keys": None}, "Permission denied"),
        ({"known_hosts": os.devnull}, "Host key is not trusted"),
        ({}, "remote_python"),
    ],
)
def test_ssh_startup_failure_is_reported(tmp_path, ssh_server, connect_options, message):
    kwargs = {
        "connect_options": ssh_server["connect_options"] | connect_options,
        "remote_python": "absent",
    }
    path = write_cluster_file(tmp_path, "ssh.yaml", ssh_server | kwargs, tls=None)
    with pytest.raises(ClusterError, match=f"ssh.yaml: .*{message}"), open_cluster_runner(path):
        pass


@pytest.mark.parametrize("use_certificate_files", [False, True])
def test_slurm_cluster_runs_tasks_and_deletes_its_keys(
    tmp_path, slurm, certificates, use_certificate_files, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    tls = certificates if use_certificate_files else True
    kwargs = slurm.kwargs | {"shared_temp_directory": None}
    path = write_cluster_file(tmp_path, "slurm.yaml", kwargs, scale=2, tls=tls)
    check_cluster_lifecycle(path, core_count=2, protocol="tls")
    wait_until(lambda: not slurm.list_jobs(), timeout=15)
    assert not list(tmp_path.glob(".dask-jobqueue.*")), "the keys were not deleted"


def test_adaptive_slurm_cluster_scales_from_and_to_zero(tmp_path, slurm, monkeypatch):
    monkeypatch.setattr(deploy, "ADAPTIVE_IDLE_SECONDS", 2)
    path = write_cluster_file(
        tmp_path, "slurm.yaml", slurm.kwargs, scale=None, adapt={"maximum": 2}
    )
    with open_cluster_runner(path) as runner:
        assert not slurm.list_jobs()
        run_tasks_until(runner, lambda: runner.core_count == 2)
        assert len(slurm.list_jobs()) == 2
        wait_until(lambda: not slurm.list_jobs())
        assert runner.run_task(int) == 0


@pytest.mark.parametrize("processes", [1, 2])
def test_cancelled_slurm_job_is_replaced(tmp_path, slurm, processes, monkeypatch):
    monkeypatch.setattr(jobqueue, "CHECK_INTERVAL_SECONDS", 10)  # Longer than the job runs.
    kwargs = slurm.kwargs | {"cores": processes, "processes": processes}
    with open_cluster_runner(
        write_cluster_file(tmp_path, "slurm.yaml", kwargs, scale=processes)
    ) as runner:
        get_worker_job_id = partial(runner.run_task, partial(os.getenv, "SLURM_JOB_ID"))
        first_job_id = get_worker_job_id()
        wait_until(lambda: runner.core_count == processes)
        slurm.run_command("scancel", first_job_id)
        wait_until(lambda: not slurm.list_jobs())
        assert get_worker_job_id() == str(int(first_job_id) + 1)
        time.sleep(3)  # Dask's `lost-worker-timeout` must not cancel the new job.
        assert slurm.list_jobs() == [str(int(first_job_id) + 1)]


def test_rejected_slurm_job_is_reported(tmp_path, slurm):
    path = write_cluster_file(tmp_path, "slurm.yaml", slurm.kwargs | {"queue": "absent"})
    with (
        pytest.raises(ClusterError, match=r"rejected a worker job: .*partition"),
        open_cluster_runner(path),
    ):
        pass
