"""Dask workers that sleep for the measured cost of each task, all in one process.

Run as `python -m benchmarks.cluster.simulated_workers SCHEDULER_ADDRESS CORE_COUNT`. Everything
is real except the functions that `install_workload` replaces, and transfers between workers.
"""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import importlib
import math
import pickle
import sys
import threading
import time
from unittest.mock import patch

import dask.config
import msgspec
import numpy as np
from dask.sizeof import sizeof
from distributed import Worker
from distributed.worker_state_machine import GatherDepSuccessEvent

from benchmarks import inputs
from benchmarks.cluster.workloads import PHOTO_PIXELS
from kmeans_dask.batch.worker import BatchWorker
from kmeans_dask.core.histogram import KeyHistogram
from kmeans_dask.core.reductions import PartialResults
from kmeans_dask.engine import header_scan
from kmeans_dask.engine.chunking import compute_chunk_shape
from kmeans_dask.engine.passes import blocks
from kmeans_dask.engine.passes.blocks import BlockResult, CachedPartition, FileRun
from kmeans_dask.engine.writing import region_encoder, staged_regions
from kmeans_dask.io import storage
from kmeans_dask.io.formats.base_writer import Region
from kmeans_dask.io.storage import parallel

THREADS_PER_WORKER = 16
NETWORK_BYTES_PER_SECOND = 1.25e9
_SAMPLE_SIZE = 32
# A real worker does this on its own machine. Heartbeats, which load the scheduler, are unchanged.
_REDUCED_MONITORING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "60s",
    "distributed.admin.system-monitor.gil.enabled": False,
}

_workers_by_address = {}
_patches = contextlib.ExitStack()
_work_intervals = []


class SimulatedWorker(Worker):
    """Takes results from its peers by reference, after the time that their bytes would take."""

    @functools.cached_property
    def _network_lock(self):
        return asyncio.Lock()

    async def gather_dep(self, worker, to_gather, total_nbytes, *, stimulus_id):
        async with self._network_lock:
            await asyncio.sleep(total_nbytes / NETWORK_BYTES_PER_SECOND)
        peer_data = _workers_by_address[worker].data
        return GatherDepSuccessEvent(
            worker=worker,
            total_nbytes=total_nbytes,
            data={key: peer_data[key] for key in to_gather if key in peer_data},
            stimulus_id=f"{stimulus_id}-success",
        )


def install_workload(costs):
    """Replace the functions that read, compute and write by ones that take `costs`."""
    _patches.close()
    templates, lock = {}, threading.Lock()
    is_real_call = contextvars.ContextVar("is_real_call", default=False)
    photo = str(inputs.list_photo_files()[0])

    def replace_function(owner, name):
        def decorator(replacement):
            original = getattr(owner, name)

            @functools.wraps(original)  # The driver's tasks refer to it by name.
            def call_replacement(*args):
                return original(*args) if is_real_call.get() else replacement(original, *args)

            _patches.enter_context(patch.object(owner, name, call_replacement))

        return decorator

    def get_template(function, *args, key=None):
        """Return the real result of the first call with `key`, which stands for all others."""
        with lock, is_real_call.set(True):
            if (function, key) not in templates:
                templates[function, key] = function(*args)
        return templates[function, key]

    @replace_function(header_scan, "_read_headers")
    def read_headers(original, reader, input_count, sources):
        if input_count == 1:
            return original(reader, input_count, sources)
        with _simulate_work(len(sources) * costs.header_per_file):
            return get_template(original, reader, input_count, [photo])._replace(
                pixel_counts=[PHOTO_PIXELS] * len(sources), format_ids=[0] * len(sources)
            )

    def read_sample(partition):
        window = (slice(0, _SAMPLE_SIZE),) * 2
        run = partition.runs[0]
        run = dataclasses.replace(
            run, location=run.location._replace(window=window), chunks=slice(1)
        )
        sample = dataclasses.replace(partition, runs=[run])
        return blocks.load_partition(sample).chunks

    @replace_function(blocks, "load_partition")
    def load_partition(original, partition):
        pixel_count = _count_pixels(partition)
        with _simulate_work(pixel_count * costs.load_per_pixel):
            byte_count = pixel_count * partition.reader.pixel_format.bytes_per_pixel
            sample = get_template(read_sample, partition)
            return _SimulatedPartition(sample, (), pixel_count, byte_count)

    @replace_function(blocks, "reduce_partition")
    def reduce_partition(original, block_function, pixel_indices, partition):
        with _simulate_work(_count_pixels(partition) * costs.fit_per_pixel):
            if costs.histogram:
                return BlockResult(PartialResults([costs.histogram]))
            is_cached = isinstance(partition, CachedPartition)
            sample = partition.chunks if is_cached else get_template(read_sample, partition)
            arguments = block_function, pixel_indices, CachedPartition(sample)
            return get_template(original, *arguments, key=pickle.dumps(block_function))

    @replace_function(KeyHistogram, "__add__")
    def merge_histograms(original, histogram, other):
        time.sleep(costs.merge_per_histogram)  # Overhead, so it does not count as work.
        return histogram

    @replace_function(BatchWorker, "process_batch")
    def process_batch(original, worker, items, target_seconds):
        if worker.input_count == 1:  # This task only finds that the image needs many tasks.
            return original(worker, items, target_seconds)
        seconds = PHOTO_PIXELS * costs.write_per_pixel
        with _simulate_work(len(items) * seconds):
            [result] = get_template(original, worker, [items[0]._replace(source=photo)], 60)
            return [_copy_result(result, item, seconds) for item in items]

    @replace_function(region_encoder.RegionEncoder, "encode_runs")
    def encode_runs(original, encoder, runs):
        """Store only the first region of each row, so that publishing finds every directory."""
        [run] = runs
        region_shape = encoder.writer.get_region_shape(0)
        indices = range(run.regions.start, run.regions.stop)
        with _simulate_work(len(indices) * math.prod(region_shape) * costs.write_per_pixel):
            result = get_template(original, encoder, [run._replace(regions=slice(0, 1))])
            for index in indices[-indices.start % costs.file_weight :: costs.file_weight]:
                top = index // costs.file_weight * region_shape[0]
                region = Region(0, (slice(top, top + region_shape[0]), slice(0, region_shape[1])))
                encoder.writer.encode_region(region, np.zeros(region_shape, np.uint8))
            return result

    @replace_function(parallel, "_apply_to_part")
    def apply_to_part(original, function, root, part):
        files = list(storage.list_files(part)) if isinstance(part, str) else part
        time.sleep(len(files) * costs.file_weight * costs.list_per_file)
        result = original(function, root, part)
        return result * costs.file_weight if isinstance(result, int) else result  # A count.

    @replace_function(staged_regions.StagedRegions, "_remove_regions")
    def remove_regions(original, staged, start):
        time.sleep(staged_regions._REGIONS_PER_DELETION * costs.remove_per_file)


def take_work_intervals():
    """Remove and return the start time and the duration of each simulated piece of work."""
    intervals = _work_intervals.copy()
    _work_intervals.clear()
    return intervals


@dataclasses.dataclass(frozen=True)
class _SimulatedPartition(CachedPartition):
    pixel_count: int = 0
    byte_count: int = 0


sizeof.register(_SimulatedPartition, lambda partition: partition.byte_count)


@contextlib.contextmanager
def _simulate_work(seconds):
    start_time = time.time()
    yield
    time.sleep(max(start_time + seconds - time.time(), 0))
    _work_intervals.append((start_time, seconds))


def _count_pixels(partition):
    if isinstance(partition, _SimulatedPartition):
        return partition.pixel_count
    [run] = partition.runs
    if isinstance(run, FileRun):
        return int(run.pixel_offsets[-1] - run.pixel_offsets[0])
    chunk_size = partition.reader.settings.chunk_size
    chunk_shape = compute_chunk_shape(run.page, chunk_size)
    return (run.chunks.stop - run.chunks.start) * math.prod(chunk_shape)


def _copy_result(result, item, seconds):
    record = msgspec.structs.replace(
        result.record,
        input=item.input_file.location,
        fingerprint=item.input_file.fingerprint,
        output=f"{item.target}.png",
        seconds=seconds,
        counts=list(result.record.counts),  # A shared list would be pickled only once.
    )
    return result._replace(record=record)


async def run_workers(scheduler_address, core_count):
    dask.config.set(_REDUCED_MONITORING)
    sys.setswitchinterval(0.05)  # Each thread that waits for the GIL wakes at this interval.
    options = {
        "nthreads": THREADS_PER_WORKER,
        "memory_limit": 0,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    for _ in range(core_count // THREADS_PER_WORKER):
        worker = await SimulatedWorker(scheduler_address, **options)
        _workers_by_address[worker.address] = worker
    await worker.finished()


if __name__ == "__main__":
    # The driver's calls import this module by name, and must see the same state.
    module = importlib.import_module(__spec__.name)
    asyncio.run(module.run_workers(sys.argv[1], int(sys.argv[2])))
