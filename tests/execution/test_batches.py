"""Task sizing, and isolation of the item that crashes a worker."""

import functools
import types

import numpy as np
import pytest

from kmeans_dask.execution import batches
from kmeans_dask.execution.base import InlineRunner, WorkerCrash
from kmeans_dask.execution.batches import RunnerMap, compute_task_count, map_batches, split_work
from kmeans_dask.execution.threads import LocalRunner
from kmeans_dask.io import storage


def make_runner(core_count, is_local=False):
    return types.SimpleNamespace(core_count=core_count, is_local=is_local)


@pytest.mark.parametrize("seed", range(20))
def test_tasks_cover_each_item_once_with_balanced_work(seed):
    rng = np.random.default_rng(seed)
    work = rng.exponential(size=rng.integers(1, 3000))
    start, runner = int(rng.integers(len(work))), make_runner(int(rng.integers(1, 40)), seed % 2)
    tasks = list(split_work(work, runner, start))
    assert [index for task in tasks for index in task] == list(range(start, len(work)))
    assert all(tasks)
    total_work = work[start:].sum()
    max_work = total_work / compute_task_count(total_work, runner) + work.max()
    assert max(work[task].sum() for task in tasks) <= max_work


@pytest.mark.parametrize("core_count", [16, 64, 256, 1024])
@pytest.mark.parametrize("seconds_per_core", [5, 30, 3600])
def test_cluster_tasks_occupy_every_core_without_saturating_the_scheduler(
    core_count, seconds_per_core
):
    task_count = compute_task_count(core_count * seconds_per_core / 0.025, make_runner(core_count))
    assert task_count % core_count == 0
    task_seconds = seconds_per_core * core_count / task_count
    assert min(0.01 * core_count, seconds_per_core) * 0.95 <= task_seconds <= 20.5


def test_remaining_work_is_divided_again_when_workers_join():
    tasks = split_work(np.ones(600), runner := make_runner(1))
    assert next(tasks) == range(100)
    runner.core_count = 50
    remaining_tasks = list(tasks)
    assert remaining_tasks == [range(start, start + 10) for start in range(100, 600, 10)]


def test_small_job_uses_only_part_of_a_large_cluster():
    assert 10 < compute_task_count(100, make_runner(1024)) < 100


def test_only_crashing_items_fail(monkeypatch):
    monkeypatch.setattr(batches, "_MAX_RETRY_BATCH_COUNT", 4)

    def make_task(batch):
        return WorkerCrash if {17, 50} & set(batch) else functools.partial(sum, batch)

    inputs = [range(50), range(50, 51), range(51, 60)]
    results = dict(map_batches(InlineRunner(), make_task, inputs, name="sum", ordered=True))
    assert [item for batch in results for item in batch] == list(range(60))
    crashed = [batch for batch, result in results.items() if result == WorkerCrash()]
    assert crashed == [range(17, 18), range(50, 51)]
    assert all(results[batch] == sum(batch) for batch in results.keys() - crashed)


@pytest.mark.parametrize("row_count", [2, 20])
def test_tree_operations_are_divided_and_do_not_follow_links(tmp_path, row_count):
    root, outside = tmp_path / "store", tmp_path / "outside"
    sizes = {f"c/{row}/{column}": row for row in range(row_count) for column in range(70)}
    sizes["zarr.json"] = 3
    for key, size in sizes.items():
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(bytes(size))
    outside.mkdir()
    (outside / "photo.jpg").touch()
    for link in (root / "link", root / "c/0/link", tmp_path / "link"):
        link.symlink_to(outside)
    with LocalRunner(3) as runner:
        parallel_map = RunnerMap(runner, "publish")
        file_batches = storage.map_files(dict, str(root), parallel_map)
        assert sorted(item for batch in file_batches for item in batch.items()) == sorted(
            sizes.items()
        )
        assert max(map(len, file_batches)) <= 70
        assert storage.get_total_size(str(root), parallel_map) == sum(sizes.values())
        storage.remove_tree(str(root), parallel_map)
        storage.remove_tree(str(tmp_path / "link"), parallel_map)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["outside", "photo.jpg"]
