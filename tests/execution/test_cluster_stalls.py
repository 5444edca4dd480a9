"""Workers that are frozen, paused at their memory limit, or only busy."""

import ctypes
import os
import signal
import time
from functools import partial

import pytest
from dask import delayed
from distributed import Client, get_worker, wait

from kmeans_dask.execution import open_runner
from kmeans_dask.execution.cluster import monitor, stalls
from kmeans_dask.settings import ExecutionOptions
from tests.clusters import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(90)]


@pytest.fixture
def client(start_dask, monkeypatch):
    """Yield the current client of a cluster with two workers and short timeouts."""
    monkeypatch.setattr(stalls, "STALL_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(monitor, "REFRESH_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(monitor, "SLOW_RESPONSE_SECONDS", 5)
    env = {"DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False"}  # It moves some tasks too.
    with Client(start_dask(2, env=env).address) as client:
        yield client


def get_statuses(client):
    return [worker["status"] for worker in client.scheduler_info()["workers"].values()]


def test_frozen_worker_is_replaced_and_keeps_other_data(client, caplog):
    (address, pid), (_, other_pid) = client.run(os.getpid).items()
    user_future = client.submit(os.getpid, workers=[address])
    wait(user_future)
    with open_runner(ExecutionOptions()) as runner:
        blocks = runner.persist_collections([delayed(pow)(n, 2) for n in range(8)])
        wait(blocks)
        assert len(client.has_what()[address]) > 1
        os.kill(pid, signal.SIGSTOP)
        results = dict(runner.map_tasks([delayed(sum)(blocks), *blocks, *[os.getpid] * 8]))
    assert results == dict(enumerate([140, *(n * n for n in range(8)), *[other_pid] * 8]))
    assert caplog.text.count(f"Worker {address} has not responded") == 1
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: get_statuses(client) == ["running"] * 2)
    assert user_future.result() == pid


def test_tasks_of_paused_worker_move(client, caplog):
    def pause_worker():
        get_worker().memory_manager.memory_pause_fraction = 0.001
        time.sleep(0.5)
        return get_worker().address

    def get_address():
        time.sleep(0.1)
        return get_worker().address

    with open_runner(ExecutionOptions()) as runner:
        results = dict(runner.map_tasks([pause_worker, *[get_address] * 7], max_pending=8))
        wait_until(lambda: f"Worker {results[0]} has been paused" in caplog.text)
    assert len(results) == 8
    assert sorted(get_statuses(client)) == ["paused", "running"]


def test_long_task_is_not_reported(client, caplog):
    with open_runner(ExecutionOptions()) as runner:
        runner.run_task(partial(time.sleep, 4))
    assert "Worker" not in caplog.text


def test_task_that_holds_the_gil_finishes_and_stops_no_worker(client):
    pids = client.run(os.getpid)
    with open_runner(ExecutionOptions()) as runner:
        assert runner.run_task(lambda: ctypes.PyDLL(None).sleep(4)) == 0
    wait_until(lambda: get_statuses(client) == ["running"] * 2)
    assert client.run(os.getpid) == pids
