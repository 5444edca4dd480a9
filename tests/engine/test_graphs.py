"""A pass is one graph with few tasks, computes a lazy input once, and follows `dask.config`."""

import asyncio
import collections
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.local import get_sync
from dask.sizeof import sizeof
from dask.utils import key_split
from distributed import Client, LocalCluster, get_task_stream

import kmeans_dask as kd
from kmeans_dask.core.points import Points
from kmeans_dask.engine.passes import file_collection, graphs
from kmeans_dask.engine.passes.blocks import BlockResult, CachedPartition
from kmeans_dask.engine.passes.chunked_array import resolve_row_counts
from tests.clusters import wait_until

VALUES = np.random.default_rng(0).integers(0, 4000, (192, 256, 4), np.uint16)
OPTIONS = {"chunk_size": 16, "strategy": "blockwise", "max_iter": 3, "tol": 0}
CHUNKS = (16, 16, 4)
CORE_COUNT = 4
CLUSTER_OPTIONS = {
    "n_workers": 1,
    "threads_per_worker": CORE_COUNT,
    "processes": False,
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(**CLUSTER_OPTIONS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def expected_centers():
    return kd.fit(VALUES, 5, **OPTIONS).centers


def read_labels(path):
    return zarr.open_group(path, mode="r")["labels"][:]


def make_counted_array(values, chunks):
    """Return `values` as a Dask array, and the number of times that each chunk was computed."""
    calls = []

    def record_call(block, block_id=None):
        calls.append(block_id)
        return block

    array = da.from_array(values, chunks).map_blocks(record_call, meta=values[:0])
    return array, lambda: set(collections.Counter(calls).values())


@pytest.mark.parametrize("block_count", [1, 8, 9, 70])
def test_map_reduce_sums_in_order_with_fan_in_of_eight(block_count):
    partitions = graphs.from_partitions([range(n, n + 1) for n in range(block_count)], "fit")
    total = graphs.map_reduce(lambda items: BlockResult([*items]), partitions, "fit")
    assert total.compute(scheduler="synchronous") == BlockResult(list(range(block_count)))
    [optimized] = dask.optimize(total)
    merge_count = sum(len(node.dependencies) > 1 for node in optimized.dask.values())
    assert merge_count == {1: 0, 8: 1, 9: 2, 70: 11}[block_count]


def test_sizeof_counts_each_array_once():
    points = Points.from_values(np.zeros((10**5, 3), np.uint8))
    for value in (CachedPartition([points]), BlockResult((points, points))):
        assert 3 * 10**5 < sizeof(value) < 3.1 * 10**5


def test_select_windows_makes_overlapping_blocks():
    axis_slices = [[slice(0, 30), slice(20, 192)], [slice(0, 100), slice(100, 256)], [slice(0, 4)]]
    windows = graphs.select_windows(da.from_array(VALUES, (50, 70, 1)), axis_slices)
    assert windows.numblocks == (2, 2, 1)
    assert np.array_equal(windows.blocks[1, 0].compute(), VALUES[20:, :100])
    assert np.array_equal(windows.blocks[0, 1].compute(), VALUES[:30, 100:])


@pytest.mark.parametrize("cache", [None, 0])
@pytest.mark.parametrize("command", ["fit", "quantize", "segment"])
def test_global_reduction_is_computed_once_per_pass_or_once_in_all(tmp_path, command, cache):
    array, get_call_counts = make_counted_array(VALUES, (64, 64, 4))
    stages = set()
    arguments = [] if command == "fit" else [tmp_path / "out.zarr"]
    options = OPTIONS | {"chunk_size": 64, "cache": cache}
    getattr(kd, command)(
        array - array.min(), *arguments, 5, progress=lambda stage, *_: stages.add(stage), **options
    )
    assert len(stages) >= 3
    assert get_call_counts() == {len(stages) if cache == 0 else 1}


def test_estimator_computes_samples_and_weights_once():
    table, get_call_counts = make_counted_array(VALUES[0] * 1.0, (64, 4))
    samples, weights = xr.DataArray(table - table.mean()), xr.DataArray(table[:, 0] + 1)
    model = kd.KMeans(3, random_state=0).fit(samples, sample_weight=weights)
    assert get_call_counts() == {1}
    samples, weights = samples.compute(), weights.compute()
    expected = kd.KMeans(3, random_state=0).fit(samples, sample_weight=weights)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    assert np.array_equal(model.predict(samples), expected.labels_)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_estimator_computes_unknown_chunks_once(client, on_cluster, tmp_path):
    values = VALUES[0] * 1.0

    def record_call(block, block_id=None):
        with (tmp_path / "calls").open("a") as file:
            file.write(f"{block_id[0]}\n")
        return block

    table = da.from_array(values, (64, 4)).map_blocks(record_call, meta=values[:0])
    samples, selected = table[table[:, 0] > 1000], values[values[:, 0] > 1000]
    with dask.config.set(scheduler=client if on_cluster else None):
        model = kd.KMeans(3, random_state=0).fit(samples, sample_weight=samples[:, 1])
    assert sorted((tmp_path / "calls").read_text().split()) == ["0", "1", "2", "3"]
    expected = kd.KMeans(3, random_state=0).fit(selected, sample_weight=selected[:, 1])
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    assert np.array_equal(model.labels_.compute(scheduler="synchronous"), expected.labels_)


def test_unknown_chunks_beyond_the_cache_are_not_kept(monkeypatch):
    monkeypatch.setattr("kmeans_dask.execution.base.get_memory_limit", lambda: 1000)
    table, get_call_counts = make_counted_array(VALUES[0] * 1.0, (64, 4))
    [resolved] = resolve_row_counts(table[table[:, 0] > 1000])
    expected = VALUES[0][VALUES[0, :, 0] > 1000]
    assert (resolved.shape, get_call_counts()) == (expected.shape, {1})
    assert np.array_equal(resolved.compute(), expected)
    assert get_call_counts() == {2}


def test_arrays_beyond_the_cache_share_one_graph_per_pass(expected_centers):
    array, get_call_counts = make_counted_array(VALUES, (64, 64, 4))
    array, stages = array + 0 * array.min(), set()
    options = OPTIONS | {"chunk_size": 64, "cache": 0}
    parts = [array[:64], array[64:128], array[128:]]
    palette = kd.fit(parts, 5, progress=lambda stage, *_: stages.add(stage), **options)
    assert get_call_counts() == {len(stages)}
    assert np.array_equal(palette.centers, expected_centers)


@pytest.mark.parametrize("kind", ["file", "dask", "numpy"])
def test_cluster_job_has_few_named_tasks_and_the_local_result(tmp_path, client, kind):
    options = OPTIONS | {"majority": 3}
    kd.segment(VALUES, tmp_path / "local.zarr", 5, **options)
    zarr.create_array(tmp_path / "in.zarr", data=VALUES, chunks=CHUNKS)
    sources = {"file": tmp_path / "in.zarr", "dask": da.from_array(VALUES, CHUNKS), "numpy": VALUES}
    stages, plugin_names = set(), set(client.cluster.scheduler.plugins) | {"task-stream"}
    options["progress"] = lambda stage, *_: stages.add(stage)
    with dask.config.set(scheduler=client), get_task_stream(client) as stream:
        kd.segment(sources[kind], tmp_path / "out.zarr", 5, **options)
    assert np.array_equal(read_labels(tmp_path / "out.zarr"), read_labels(tmp_path / "local.zarr"))
    prefixes = [key_split(task["key"]) for task in stream.data]
    assert {"kmeans_dask-fit", "kmeans_dask-write", "kmeans_dask-publish"} <= set(prefixes)
    pass_count = sum(stage.startswith("Fitting") for stage in stages)
    fit_task_count = sum(prefix.startswith("kmeans_dask-fit") for prefix in prefixes)
    assert CORE_COUNT <= fit_task_count / pass_count <= 8 * CORE_COUNT
    assert set(client.cluster.scheduler.plugins) <= plugin_names


def test_large_local_image_is_reduced_by_graphs(monkeypatch, expected_centers):
    monkeypatch.setattr(file_collection, "_MIN_LOCAL_GRAPH_PIXELS", VALUES[..., 0].size)
    map_reduce, calls = graphs.map_reduce, []
    monkeypatch.setattr(graphs, "map_reduce", lambda *args: calls.append(1) or map_reduce(*args))
    palette = kd.fit(VALUES, 5, workers=2, cache=VALUES.nbytes // 2, **OPTIONS)
    assert np.array_equal(palette.centers, expected_centers)
    assert len(calls) >= palette.n_iter


def test_lazy_and_eager_arrays_fit_together():
    expected = kd.fit([VALUES[:50], VALUES[50:]], 5, **OPTIONS)
    palette = kd.fit([VALUES[:50], da.from_array(VALUES, (40, 60, 2))[50:]], 5, **OPTIONS)
    assert np.array_equal(palette.centers, expected.centers)


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
def test_configured_local_scheduler_overrides_current_client(client, scheduler, expected_centers):
    thread_names = set()

    def record_thread(block):
        thread_names.add(threading.current_thread().name)
        return block

    array = da.from_array(VALUES, (96, 128, 4)).map_blocks(record_thread, meta=VALUES[:0])
    with client.as_current(), dask.config.set(scheduler=scheduler):
        assert np.array_equal(kd.fit(array, 5, **OPTIONS).centers, expected_centers)
    prefix = "MainThread" if scheduler == "synchronous" else "kmeans-dask"
    assert {name[: len(prefix)] for name in thread_names} == {prefix}


def test_configured_scheduler_function_runs_every_pass(expected_centers):
    calls = []

    def compute_keys(*args, **options):
        calls.append(1)
        return get_sync(*args, **options)

    with dask.config.set(scheduler=compute_keys):
        palette = kd.fit(VALUES, 5, **OPTIONS)
    assert np.array_equal(palette.centers, expected_centers)
    assert len(calls) >= palette.n_iter


def test_configured_scheduler_function_writes_files(tmp_path):
    prefixes = set()

    def compute_in_copy(graph, keys, **options):
        nodes = cloudpickle.loads(cloudpickle.dumps(dict(graph.__dask_graph__())))
        prefixes.update(map(key_split, nodes))
        return get_sync(nodes, keys, **options)

    np.save(tmp_path / "in.npy", VALUES)
    palette = kd.fit(VALUES, 5)
    expected_labels = palette.predict(VALUES)
    large_image = np.tile(VALUES, (11, 9, 1))  # Several chunks, whose tasks fill one array.
    with dask.config.set(scheduler=compute_in_copy):
        kd.segment(tmp_path / "in.npy", tmp_path / "out.zarr", palette=palette, chunk_size=64)
        assert np.array_equal(palette.predict(large_image), np.tile(expected_labels, (11, 9)))
    assert "kmeans_dask-write" in prefixes
    assert np.array_equal(read_labels(tmp_path / "out.zarr"), expected_labels + 1)


@pytest.mark.parametrize("name", ["threads", "processes", "Synchronous"])
def test_local_scheduler_name_is_not_taken_for_a_host(monkeypatch, name):
    monkeypatch.setattr("kmeans_dask.execution.cluster.client.TimeoutClient", None)
    with pytest.raises(kd.UsageError, match=rf"`scheduler` is '{name}'.*dask\.config\.set"):
        kd.fit(VALUES, 5, scheduler=name)


def test_configured_executor_computes_the_array(expected_centers):
    with ThreadPoolExecutor(2) as executor, dask.config.set(scheduler=executor):
        palette = kd.fit(da.from_array(VALUES, (96, 128, 4)), 5, **OPTIONS)
        assert executor._threads
    assert np.array_equal(palette.centers, expected_centers)


@pytest.mark.slow
def test_configured_process_scheduler_computes_the_array(tmp_path):
    array = da.from_array(VALUES, (192, 128, 4))
    kd.segment(array, tmp_path / "threads.zarr", 5, max_iter=1)
    with dask.config.set(scheduler="processes", num_workers=1):
        kd.segment(array, tmp_path / "processes.zarr", 5, max_iter=1)
    labels = read_labels(tmp_path / "processes.zarr")
    assert np.array_equal(labels, read_labels(tmp_path / "threads.zarr"))


@pytest.mark.parametrize("kind", ["numpy", "dask", "persisted", "named_scheduler"])
def test_fits_that_occupy_every_worker_thread_finish(client, kind):
    values = VALUES[:32, :32]
    options = {"scheduler": client.scheduler.address} if kind == "named_scheduler" else {}

    def fit_in_task(n_clusters):
        source = da.from_array(values, CHUNKS) + 0 if kind in ("dask", "persisted") else values
        if kind == "persisted":
            source = distributed.get_client().persist(source)
        return kd.fit(source, n_clusters, chunk_size=16, **options).n_clusters

    cluster_counts = range(2, 3 + CORE_COUNT)
    futures = client.map(fit_in_task, cluster_counts, pure=False)
    assert [future.result(timeout=60) for future in futures] == list(cluster_counts)


def test_asynchronous_client_is_refused_in_its_event_loop(client):
    async def fit_in_event_loop():
        async with Client(client.scheduler.address, asynchronous=True):
            with pytest.raises(kd.UsageError, match="asynchronous"):
                kd.fit(VALUES, 5)
            return await asyncio.to_thread(kd.fit, VALUES, 5)

    assert asyncio.run(fit_in_event_loop()).n_clusters == 5


def test_scheduler_assigns_partitions_without_queuing():
    def count_queued_tasks(dask_scheduler):
        return len(dask_scheduler.tasks) > 8 and (len(dask_scheduler.queued),)

    def wait_for_release(partition):
        distributed.Event("release").wait(30)
        return BlockResult(partition)

    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 1, "threads_per_worker": 4, "processes": False, "protocol": "tcp://"}
    with (
        LocalCluster(host="127.0.0.1", **options, **addresses) as cluster,
        Client(cluster) as client,
    ):
        partitions = graphs.from_partitions(range(8), "fit")
        future = client.compute(graphs.map_reduce(wait_for_release, partitions, "fit"))
        [queued_count] = wait_until(lambda: client.run_on_scheduler(count_queued_tasks))
        distributed.Event("release").set()
        assert future.result().partial_result == 28
    assert queued_count == 0
