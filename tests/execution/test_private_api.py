"""The private library behaviour that `private_api` relies on. Run these before raising a bound.

`TimeoutClient` and `set_allowed_failures` are covered by test_cluster_faults.py, and
`discard_ssh_output` by test_cluster_deploy.py.
"""

import asyncio
import socket
import ssl
import threading
import time

import pytest
from dask import delayed
from distributed import Client, fire_and_forget
from distributed.core import Status
from distributed.deploy import ProcessInterface
from tornado.iostream import SSLIOStream

from kmeans_dask.execution.cluster import private_api
from kmeans_dask.execution.cluster.config import ClusterConfig
from kmeans_dask.execution.cluster.deploy import build_cluster_kwargs, import_cluster_class
from tests.clusters import wait_until, write_cluster_file


@pytest.fixture
def client(dask_cluster):
    with Client(dask_cluster.address, set_as_default=False) as client:
        yield client


def test_connection_lists_workers_and_detects_closed_client(dask_cluster, client):
    connection = private_api.SchedulerConnection(client)
    workers = client.sync(connection.fetch_worker_info).values()
    assert [(worker["nthreads"], worker["memory_limit"]) for worker in workers] == [(1, 2e9)] * 2
    assert connection.address == dask_cluster.address
    assert connection.is_open()
    client.close()
    assert not connection.is_open()


def test_retry_task_reruns_failed_dependency(client, tmp_path):
    path = tmp_path / "value.txt"
    future = client.compute(delayed(int)(delayed(path.read_text)()), optimize_graph=False)
    assert isinstance(future.exception(), FileNotFoundError)
    path.write_text("7")
    client.sync(private_api.SchedulerConnection(client).retry_task, future.key)
    assert client.submit(abs, future).result() == 7


def test_is_fire_and_forget_is_true_only_after_the_call(client):
    future = client.submit(time.sleep, 0.5, pure=False)
    assert not client.run_on_scheduler(private_api.is_fire_and_forget, future.key)
    fire_and_forget(future)
    wait_until(lambda: client.run_on_scheduler(private_api.is_fire_and_forget, future.key), 5)
    future.result()


def test_jobqueue_cluster_closes_and_deletes_worker_keys(tmp_path):
    kwargs = {"interface": None, "log_directory": None, "shared_temp_directory": str(tmp_path)}
    config = ClusterConfig.load(str(write_cluster_file(tmp_path, "slurm.yaml", kwargs, tls=True)))
    cluster_class = import_cluster_class(config)

    class UnsubmittedJob(cluster_class.job_cls):
        start = ProcessInterface.start

    with cluster_class(job_cls=UnsubmittedJob, **build_cluster_kwargs(config)) as cluster:
        cluster.scale(jobs=1)
        [job] = wait_until(lambda: list(cluster.workers.values()))
        assert len(list(tmp_path.glob(".dask-jobqueue.*"))) == 3
        private_api.disable_job_status_check(cluster)
        private_api.delete_worker_tls_files(cluster)
    assert not list(tmp_path.glob(".dask-jobqueue.*"))
    assert job.status == Status.running, "dask-jobqueue now sets the status: remove the workaround"


def test_tls_close_hook_runs_when_stream_closes(monkeypatch):
    monkeypatch.setattr(SSLIOStream, "close_fd", SSLIOStream.close_fd)  # Undo the patch afterwards.
    hook_called = threading.Event()
    private_api.add_tls_close_hook(hook_called.set)

    async def close_stream():
        with socket.socket() as unconnected_socket:
            SSLIOStream(unconnected_socket, ssl_options=ssl.create_default_context()).close()

    asyncio.run(close_stream())
    assert hook_called.is_set()
