"""Task sizes and driver traffic on a real cluster that announces 16 cores."""

import contextlib
import math
import operator
import time
from unittest.mock import patch

import dask.array as da
import distributed.comm.tcp
import numpy as np
from distributed import Client, get_task_stream, wait

import kmeans_dask as kd
from benchmarks import inputs
from benchmarks.measurement import make_temporary_directory
from benchmarks.tables import Table, format_duration
from tests.clusters import DaskCluster

WORKER_COUNT, THREADS_PER_WORKER = 2, 8
JPEG_COUNT, MOSAIC_MEGAPIXELS = 400, 944
ITERATION_CHUNK_COUNT = 256


def run_suite():
    """Run each stage on workers that announce more threads than this machine has cores."""
    copy_count = math.ceil(JPEG_COUNT / len(inputs.list_photo_files()))
    jpegs = sorted(inputs.get_jpeg_directory(copy_count).iterdir())[:JPEG_COUNT]
    mosaic = inputs.get_mosaic(MOSAIC_MEGAPIXELS)
    with make_temporary_directory() as directory, DaskCluster(directory) as cluster:
        cluster.add_workers(WORKER_COUNT, threads=THREADS_PER_WORKER, memory_limit="8GB")
        with Client(cluster.address) as client:
            palette = kd.fit(inputs.get_mosaic(50))
            kd.segment(inputs.get_mosaic(50), directory / "warm-up.zarr", palette=palette)
            stages = {
                f"Fit {len(jpegs)} JPEGs": lambda: kd.fit(jpegs),
                f"Fit a {MOSAIC_MEGAPIXELS} MP Zarr": lambda: kd.fit(mosaic),
                "Write its labels": lambda: kd.segment(
                    mosaic, directory / "labels.zarr", palette=palette
                ),
            }
            rows = [[name, *_measure_stage(client, stage)] for name, stage in stages.items()]
            header = ["Stage", "Tasks", "Work per task", "Received by the driver", "Scheduler CPU"]
            yield Table("tasks", header, rows)
            header = ["Input", "Tasks per iteration", "Per core"]
            yield Table("iterations", header, list(_count_iteration_tasks(client)))


def _measure_stage(client, run_stage):
    """Work is the CPU time of task threads, because they share cores and so mostly wait."""

    def get_cpu_times():
        worker_seconds = client.run(lambda: time.process_time() - time.thread_time()).values()
        return np.array([sum(worker_seconds), client.run_on_scheduler(time.process_time)])

    start_times = get_cpu_times()
    with get_task_stream(client) as stream, _record_received_sizes() as sizes:
        run_stage()
        received_bytes = sum(sizes)
        work, scheduler_seconds = get_cpu_times() - start_times
    return [
        len(stream.data),
        format_duration(work / len(stream.data)),
        f"{received_bytes / 1e6:.1f} MB",
        f"{scheduler_seconds / work:.1%} of the work",
    ]


@contextlib.contextmanager
def _record_received_sizes():
    """Yield a list that collects the size of each message that this process receives."""
    sizes, from_frames = [], distributed.comm.tcp.from_frames

    def record_size(frames, **options):
        sizes.extend(memoryview(frame).nbytes for frame in frames)
        return from_frames(frames, **options)

    with patch.object(distributed.comm.tcp, "from_frames", record_size):
        yield sizes


def _count_iteration_tasks(client):
    """Yield the tasks that each further iteration adds to a blockwise fit."""
    side = int(ITERATION_CHUNK_COUNT**0.5) * 256
    shape, chunks = (side, side, 3), (256, 256, 3)
    image = da.random.default_rng(0).integers(256, size=shape, dtype="u1", chunks=chunks).persist()
    wait(image)
    sources = {"Dask array": (image, 256), "Zarr array": (inputs.get_mosaic(51, 448), 448)}
    for name, (source, chunk_size) in sources.items():
        options = {"strategy": "blockwise", "tol": 0, "init": np.arange(24).reshape(8, 3) * 10}
        task_counts, pass_counts = [], []
        for max_iter in (1, 7):
            stages = set()
            with get_task_stream(client) as stream:
                kd.fit(
                    source,
                    max_iter=max_iter,
                    chunk_size=chunk_size,
                    progress=lambda stage, *_, stages=stages: stages.add(stage),
                    **options,
                )
            task_counts.append(len(stream.data))
            pass_counts.append(len(stages))
        task_count = operator.sub(*task_counts) / operator.sub(*pass_counts)
        per_core = task_count / (WORKER_COUNT * THREADS_PER_WORKER)
        yield [f"{name}, {ITERATION_CHUNK_COUNT} chunks", f"{task_count:.0f}", f"{per_core:.1f}"]
