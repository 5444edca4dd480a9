"""Connection to a cluster, and handling of missing or failed schedulers and workers."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import dask.array as da
import dask.config
import numpy as np
import pytest
from dask import delayed
from distributed import Client
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.errors import ClusterError, KMeansDaskError
from kmeans_dask.execution import open_runner
from kmeans_dask.execution.base import WorkerCrash
from kmeans_dask.execution.cluster import client as client_module
from kmeans_dask.execution.cluster import monitor
from kmeans_dask.settings import ExecutionOptions
from tests.clusters import REPOSITORY_ROOT, wait_until


def connect_runner(cluster):
    return open_runner(ExecutionOptions(scheduler=cluster.address))


def make_slow_square_tasks(count):
    return [partial(lambda n: time.sleep(0.05) or n * n, n) for n in range(count)]


def count_live_workers(cluster):
    return sum(worker.poll() is None for worker in cluster.workers)


def test_cluster_is_selected_by_file_environment_or_current_client(dask_cluster, monkeypatch):
    def get_worker_pid(**options):
        with open_runner(ExecutionOptions(**options)) as runner:
            assert (runner.core_count, runner.memory_bytes) == (2, 4 * 10**9)
            return runner.run_task(os.getpid)

    pids = {worker.pid for worker in dask_cluster.workers}
    assert get_worker_pid(scheduler_file=str(dask_cluster.scheduler_file)) in pids
    with Client(dask_cluster.address) as client:
        assert get_worker_pid() in pids
        assert client.status == "running"
    monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", dask_cluster.address)
    assert get_worker_pid() in pids


@pytest.mark.slow
def test_tls_certificates_are_read_from_dask_config(start_dask, certificates):
    files = {"CA_FILE": certificates["ca_file"]}
    for role in ("CLIENT", "SCHEDULER", "WORKER"):
        files |= {f"{role}__CERT": certificates["cert"], f"{role}__KEY": certificates["key"]}
    env = {f"DASK_DISTRIBUTED__COMM__TLS__{name}": path for name, path in files.items()}
    cluster = start_dask(1, protocol="tls", env=env)
    assert cluster.address.startswith("tls://")
    tls = dask.config.collect_env(env)["distributed"]["comm"]["tls"]
    tls = dask.config.merge(dask.config.get("distributed.comm.tls"), tls)
    with dask.config.set({"distributed.comm.tls": tls}), connect_runner(cluster) as runner:
        assert runner.run_task(os.getpid) == cluster.workers[0].pid


def test_closing_results_releases_all_scheduler_tasks(dask_cluster):
    with connect_runner(dask_cluster) as runner, Client(dask_cluster.address) as client:
        results = runner.map_tasks(make_slow_square_tasks(100))
        next(results)
        results.close()
        wait_until(
            lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )


@pytest.mark.parametrize("banner", [None, b"", b"SSH-2.0-OpenSSH\r\n"])
def test_closed_silent_or_non_dask_port_raises_cluster_error(banner, monkeypatch):
    monkeypatch.setattr(client_module, "CONNECT_TIMEOUT_SECONDS", 0.5)

    def send_banner():
        accepted = sockets.enter_context(server.accept()[0])
        accepted.sendall(banner)

    with contextlib.ExitStack() as sockets:
        server = sockets.enter_context(socket.socket())
        server.bind(("127.0.0.1", 0))
        if banner is not None:
            server.listen()
            threading.Thread(target=send_banner, daemon=True).start()
        options = ExecutionOptions(scheduler=f"127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(ClusterError, match="No Dask scheduler responds"), open_runner(options):
            pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": "http://127.0.0.1:1"}, "expected the form"),
        ({"scheduler": "tcp://127.0.0.1:port"}, "expected the form"),
        ({"scheduler": "tls://127.0.0.1:1"}, "requires TLS"),
        ({"scheduler_file": "absent.json"}, "Cannot read the scheduler file absent.json"),
        ({"scheduler_file": __file__}, "contains no address"),
    ],
)
def test_invalid_scheduler_address_is_reported(options, message):
    with pytest.raises(KMeansDaskError, match=message), open_runner(ExecutionOptions(**options)):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_path_missing_on_workers_is_reported(dask_cluster, tmp_path):
    driver_only_path = f"/proc/self/task/{os.getpid()}"
    with connect_runner(dask_cluster) as runner:
        runner.check_paths_visible([str(tmp_path), str(tmp_path / "new" / "output")])
        with pytest.raises(ClusterError, match=f"cannot access {driver_only_path}"):
            runner.check_paths_visible([driver_only_path])


def test_crashing_task_kills_two_workers_and_fails_no_other_task(start_dask):
    cluster = start_dask(3, threads=2)
    tasks = make_slow_square_tasks(20)
    tasks[5] = partial(os._exit, 1)
    with connect_runner(cluster) as runner:
        results = dict(runner.map_tasks(tasks))
    assert results == {n: n * n for n in range(20)} | {5: WorkerCrash()}
    assert count_live_workers(cluster) == 1


def test_externally_killed_worker_fails_no_task(start_dask):
    cluster = start_dask(2)
    with connect_runner(cluster) as runner:
        blocks = runner.persist_collections([delayed(pow)(n, 2) for n in range(8)])
        assert runner.run_task(delayed(sum)(blocks)) == 140
        results = []
        for index, result in runner.map_tasks(make_slow_square_tasks(12), ordered=True):
            results.append(result)
            if index == 2:
                cluster.kill(cluster.workers[0])
        assert results == [n * n for n in range(12)]
        assert runner.run_task(delayed(sum)(blocks)) == 140


@pytest.mark.slow
def test_crashing_graph_fails_no_other_graph(start_dask):
    cluster = start_dask(
        1, restart=True, env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
    )
    graphs = [delayed(abs)(delayed(time.sleep)(0.2) == 1), delayed(abs)(delayed(os._exit)(1))]
    with connect_runner(cluster) as runner:
        results = dict(runner.map_tasks([*graphs, delayed(abs)(delayed(int)(-3))]))
    assert results == {0: 0, 1: WorkerCrash(), 2: 3}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
@pytest.mark.slow
def test_lost_scheduler_raises_cluster_error(start_dask, signal_number, monkeypatch, capfd):
    monkeypatch.setattr(monitor, "SCHEDULER_TIMEOUT_SECONDS", 3)
    cluster = start_dask(1)
    with connect_runner(cluster) as runner:
        results = runner.map_tasks(make_slow_square_tasks(500))
        next(results)
        cluster.scheduler.send_signal(signal_number)
        with pytest.raises(ClusterError, match="Lost the connection to the scheduler"):
            list(results)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_empty_cluster_logs_warning_and_core_count_tracks_new_workers(start_dask, caplog):
    cluster = start_dask(0)

    def add_worker_after_warning():
        wait_until(lambda: "Waiting for workers" in caplog.text)
        cluster.add_workers(1)

    with connect_runner(cluster) as runner:
        threading.Thread(target=add_worker_after_warning).start()
        assert runner.core_count == 1
        cluster.add_workers(1, threads=3)
        wait_until(lambda: runner.core_count == 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compatible_worker_count", "joins_late"), [(1, False), (1, True), (0, True)]
)
@pytest.mark.parametrize("fault", ["lacks kmeans-dask", "has kmeans-dask 0.0.0"])
def test_worker_with_missing_or_different_version_is_reported(
    start_dask, tmp_path, fault, compatible_worker_count, joins_late
):
    package = shutil.copytree(REPOSITORY_ROOT / "kmeans_dask", tmp_path / "kmeans_dask")
    if "lacks" in fault:
        (package / "__init__.py").write_text("raise ModuleNotFoundError('kmeans_dask')")
    (package / "_version.py").write_text("__version__ = '0.0.0'")
    cluster = start_dask(compatible_worker_count)
    add_incompatible_worker = partial(cluster.add_workers, env={"PYTHONPATH": str(tmp_path)})

    def run_tasks():
        if not joins_late:
            add_incompatible_worker()
        with connect_runner(cluster) as runner:
            assert joins_late
            add_incompatible_worker(wait=False)
            list(runner.map_tasks(make_slow_square_tasks(1000)))

    with pytest.raises(ClusterError, match=f"Worker .* {fault}"):
        run_tasks()


@pytest.mark.slow
@pytest.mark.parametrize("joins_late", [False, True])
def test_worker_with_other_python_version_is_reported_and_survives(
    start_dask, tmp_path, joins_late
):
    python, env = os.environ.get("KMEANS_DASK_OTHER_PYTHON"), {}
    if not python:  # Without a second interpreter that has Dask, imitate its version.
        (tmp_path / "sitecustomize.py").write_text(
            "import sys; sys.version = '3.99' + sys.version[4:]"
        )
        env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{REPOSITORY_ROOT}"}
    cluster = start_dask(0)
    add_worker = partial(cluster.add_workers, python=python, env=env)

    def run_tasks():
        if not joins_late:
            add_worker()
        with connect_runner(cluster) as runner:
            assert joins_late
            add_worker(wait=False)
            list(runner.map_tasks(make_slow_square_tasks(1000)))

    with pytest.raises(ClusterError, match=r"Worker .* runs Python 3\.\d+, but .* Python 3\.\d+"):
        run_tasks()
    assert count_live_workers(cluster) == 1


def test_relative_mask_is_in_driver_working_directory(dask_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    Image.fromarray(pixels).save("in.png")
    Image.fromarray(pixels // 48).save("mask.png")
    options = {"mask": "mask.png", "scheduler": dask_cluster.address}
    palette = kd.fit("in.png", 2, **options)
    assert palette.counts.sum() == 16
    kd.segment("in.png", "out.png", 2, **options)
    np.testing.assert_array_equal(np.array(Image.open("out.png")) > 0, pixels >= 48)
    with Client(dask_cluster.address):
        labels = palette.predict(da.from_array(pixels, 4), mask="mask.png").compute()
    np.testing.assert_array_equal(labels >= 0, pixels >= 48)


SUBMIT_SCRIPT = """
import os, pathlib, sys, time
from kmeans_dask.settings import ExecutionOptions
from kmeans_dask.execution.cluster.remote_driver import submit_remote_driver

def run_driver(runner, directory):
    with open(directory / "pids", "a") as pid_file:
        print(os.getpid(), file=pid_file)
    while not (directory / "continue").exists():
        time.sleep(0.02)
    (directory / "sum").write_text(str(sum(n for n, _ in runner.map_tasks([int] * 10))))

submit_remote_driver(ExecutionOptions(scheduler=sys.argv[1]), run_driver, pathlib.Path(sys.argv[2]))
"""


@pytest.mark.parametrize("crash_count", [0, pytest.param(5, marks=pytest.mark.slow)])
def test_remote_driver_survives_submitter_exit_and_worker_crashes(
    start_dask, tmp_path, crash_count
):
    cluster = start_dask(1, restart=bool(crash_count))
    pid_file, result = tmp_path / "pids", tmp_path / "sum"
    pid_file.touch()
    command = [sys.executable, "-c", SUBMIT_SCRIPT, cluster.address, tmp_path]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    for crash_index in range(crash_count):
        pid = wait_until(
            lambda crash_index=crash_index: pid_file.read_text().split()[crash_index:]
        )[0]
        os.kill(int(pid), signal.SIGKILL)
    (tmp_path / "continue").touch()
    assert wait_until(lambda: result.exists() and result.read_text()) == "45"
