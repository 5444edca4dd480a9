"""The contract of every `Runner`, and the behaviour of `LocalRunner`."""

import gc
import itertools
import subprocess
import sys
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest
from dask import delayed

from kmeans_dask.errors import InputError
from kmeans_dask.execution import open_runner, resources
from kmeans_dask.execution.base import InlineRunner
from kmeans_dask.execution.threads import LocalRunner
from kmeans_dask.settings import ExecutionOptions


@pytest.fixture(params=["inline", "local", "cluster"])
def runner(request):
    if request.param == "inline":
        yield InlineRunner()
        return
    options = {"workers": 3}
    if request.param == "cluster":
        options = {"scheduler": request.getfixturevalue("dask_cluster").address}
    with open_runner(ExecutionOptions(**options)) as runner:
        assert runner.is_local == (request.param == "local")
        yield runner


def make_tree_sum(nodes):
    while len(nodes) > 1:
        nodes = [delayed(sum)(nodes[start : start + 2]) for start in range(0, len(nodes), 2)]
    return nodes[0]


def test_callables_and_graphs_return_their_results(runner):
    tasks = [partial(pow, n, 2) if n % 2 else delayed(pow)(n, 2) for n in range(20)]
    assert dict(runner.map_tasks(tasks)) == {n: n * n for n in range(20)}
    assert list(runner.map_tasks([])) == []
    assert runner.memory_bytes > 10**8


def test_ordered_results_wait_for_slow_task(runner):
    tasks = [partial(time.sleep, 0.1), *(partial(int, n) for n in range(1, 9))]
    expected = [(0, None), *((n, n) for n in range(1, 9))]
    assert list(runner.map_tasks(tasks, ordered=True)) == expected


@pytest.mark.parametrize("ordered", [False, True])
def test_max_pending_limits_task_consumption(runner, ordered):
    task_counter = itertools.count()
    tasks = (partial(time.sleep, 0.1 * (n == 0)) for n in task_counter)
    list(itertools.islice(runner.map_tasks(tasks, max_pending=3, ordered=ordered), 5))
    assert next(task_counter) <= 5 + 2


def test_yielded_result_is_not_retained(runner):
    results = runner.map_tasks(partial(np.zeros, 10) for _ in range(50))
    first_result = weakref.ref(next(results)[1])
    next(results)
    gc.collect()
    assert first_result() is None


@pytest.mark.parametrize("make_task", [partial, lambda *call: delayed(call[0])(*call[1:])])
def test_exception_propagates_and_cancels_remaining_tasks(runner, make_task, tmp_path):
    def write_file(index):
        if index == 0:
            raise InputError("a.png is truncated.")
        time.sleep(0.05)
        (tmp_path / str(index)).touch()

    with pytest.raises(InputError, match="truncated"):
        list(runner.map_tasks(make_task(write_file, n) for n in range(100)))
    assert runner.run_task(partial(pow, 2, 3)) == 8
    assert len(list(tmp_path.iterdir())) < 20


def test_persisted_blocks_are_computed_once(runner, tmp_path):
    def read_block(index):
        with open(tmp_path / "reads", "a") as log:
            log.write("x")
        return np.full(4, index)

    blocks = runner.persist_collections([delayed(read_block)(n) for n in range(6)])
    for _ in range(3):
        assert runner.run_task(make_tree_sum([delayed(np.sum)(block) for block in blocks])) == 60
    assert (tmp_path / "reads").read_text() == "x" * 6


@pytest.mark.parametrize("core_count", [1, 3])
def test_concurrent_graphs_share_one_thread_pool(core_count):
    thread_ids = set()

    def record_thread(index):
        thread_ids.add(threading.get_ident())
        time.sleep(0.002)
        return index

    graphs = [
        make_tree_sum([delayed(record_thread)(n + offset) for n in range(8)])
        for offset in range(12)
    ]
    with LocalRunner(core_count) as runner:
        results = dict(runner.map_tasks([*graphs, partial(record_thread, 7)], max_pending=20))
    assert results == {offset: 28 + 8 * offset for offset in range(12)} | {12: 7}
    assert len(thread_ids) == core_count


def test_closing_results_cancels_running_graph():
    started, release_event = [], threading.Event()
    graph = make_tree_sum(
        [delayed(lambda n: started.append(n) or release_event.wait())(n) for n in range(50)]
    )
    with LocalRunner(2) as runner:
        results = runner.map_tasks([int, graph])
        next(results)
        results.close()
        release_event.set()
        list(runner.map_tasks([partial(time.sleep, 0.05)] * 4))
    assert len(started) <= 2


def test_local_callables_do_not_import_dask():
    script = """
import sys
from kmeans_dask.settings import ExecutionOptions
from kmeans_dask.execution import open_runner
with open_runner(ExecutionOptions()) as runner:
    assert runner.run_task(int) == 0 and runner.memory_bytes
assert not {"dask", "distributed"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/cpu.max": "50000 100000", "job/memory.max": "4096", "job/step/memory.max": "max"},
        ),
        (
            "3:cpu,cpuacct:/job\n2:memory:/job",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_cgroups_limit_cores_and_memory(membership, files, tmp_path, monkeypatch):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_read_cpu_quotas", resources._read_cpu_quotas.__wrapped__)
    assert (resources.get_core_count(), resources.get_memory_limit.__wrapped__()) == (1, 4096)
