"""The efficiency of each stage on a simulated cluster, with the real driver and scheduler."""

import contextlib
import dataclasses
import sys
import time
from concurrent.futures import CancelledError
from typing import NamedTuple

import psutil
import zarr
from distributed import Client

import kmeans_dask as kd
from benchmarks import inputs
from benchmarks.cluster import simulated_workers, workloads
from benchmarks.measurement import make_temporary_directory
from benchmarks.tables import Table, format_ratio
from tests.clusters import DaskCluster

CORE_COUNTS = 16, 64, 256, 1024
STAGE_SECONDS = 30
"""The work of each core in a stage on an archive or a huge image."""
ITERATION_SECONDS, ITERATION_COUNT = 5, 2
ESTIMATE_PHOTO_COUNT, ESTIMATE_CORE_COUNT = 10_000_000, 1000


class StageTimes(NamedTuple):
    """The seconds of one stage. The last three are summed over cores or threads."""

    planning: float
    """From the call to the start of the first task."""
    elapsed: float
    """From the start of the first task to the return of the call."""
    final: float
    """The part of `elapsed` after the last work on a worker."""
    work: float
    driver_cpu: float
    scheduler_cpu: float


class Simulation:
    """Runs stages on a scheduler and `core_count` simulated cores."""

    def __init__(self, core_count, cluster, client):
        self.core_count, self._cluster, self._client = core_count, cluster, client

    def run_archive(self, costs):
        directories = _list_archive(self.core_count, costs.fit_per_pixel)
        self._call_on_workers(simulated_workers.install_workload, costs)
        palette, fit_times = self._time_stage(kd.fit, directories)
        directories = _list_archive(self.core_count, costs.write_per_pixel)
        output = self._cluster.directory / "archive"
        summary, write_times = self._time_stage(kd.quantize, directories, output, palette=palette)
        assert summary.done == len(directories) * workloads.FILES_PER_DIRECTORY
        return {"Archive: fitting": fit_times, "Archive: writing": write_times}

    def warm_up(self):
        """Run small real jobs, so that every process has imported its modules and kernels."""
        photos, directory = inputs.list_photo_files()[:2], self._cluster.directory
        kd.quantize(photos, directory / "warm-up")
        kd.segment(
            inputs.get_mosaic(1),
            directory / "warm-up.zarr",
            chunk_size=512,
            **workloads.SCENE_OPTIONS,
        )

    def run_image(self, costs, corner):
        self._call_on_workers(simulated_workers.install_workload, costs)
        source = self._write_image("fit", STAGE_SECONDS / costs.fit_per_pixel, corner)
        palette, fit_times = self._time_stage(kd.fit, source)
        source = self._write_image("write", STAGE_SECONDS / costs.write_per_pixel, corner)
        output = self._cluster.directory / "labels.zarr"
        regions_per_row = zarr.open_array(source, mode="r").shape[1] // workloads.CHUNK_SIZE
        costs = dataclasses.replace(costs, file_weight=regions_per_row)
        self._call_on_workers(simulated_workers.install_workload, costs)
        _, write_times = self._time_stage(kd.segment, source, output, palette=palette)
        return {"One image: fitting": fit_times, "One image: writing": write_times}

    def run_scene(self, costs, corner):
        """Time the passes after the two that read the scene and fill the cache."""
        pass_end_times = {}

        def record_time(stage, completed, total, unit):
            if stage.startswith("Fitting"):
                pass_end_times[stage] = time.time()
            if len(pass_end_times) == 2 + ITERATION_COUNT and completed == total:
                raise CancelledError

        self._call_on_workers(simulated_workers.install_workload, costs)
        source = self._write_image("scene", ITERATION_SECONDS / costs.fit_per_pixel, corner)
        centers = workloads.get_initial_centers(corner)
        with contextlib.suppress(CancelledError):
            kd.fit(
                source, init=centers, cache="100TB", progress=record_time, **workloads.SCENE_OPTIONS
            )
        _, start_time, *_, end_time = pass_end_times.values()
        intervals = self._call_on_workers(simulated_workers.take_work_intervals)
        work = sum(seconds for start, seconds in intervals if start >= start_time)
        return {"Blockwise iterations": StageTimes(0, end_time - start_time, 0, work, 0, 0)}

    def _write_image(self, name, pixels_per_core, corner):
        path = self._cluster.directory / f"{name}.zarr"
        return workloads.write_sparse_image(path, self.core_count * pixels_per_core, corner)

    def _time_stage(self, function, *args, **options):
        processes = psutil.Process(), psutil.Process(self._cluster.scheduler.pid)
        start_cpu_times = [sum(process.cpu_times()[:2]) for process in processes]
        call_time, result, end_time = time.time(), function(*args, **options), time.time()
        cpu_times = [
            sum(process.cpu_times()[:2]) - start
            for process, start in zip(processes, start_cpu_times, strict=True)
        ]
        intervals = self._call_on_workers(simulated_workers.take_work_intervals)
        start_time = min(start for start, _ in intervals)
        final = end_time - max(map(sum, intervals))
        work = sum(seconds for _, seconds in intervals)
        times = StageTimes(start_time - call_time, end_time - start_time, final, work, *cpu_times)
        return result, times

    def _call_on_workers(self, function, *args):
        """Call `function` once, because all workers share one process."""
        address = next(iter(self._client.nthreads()))
        return self._client.run(function, *args, workers=[address])[address]


def _list_archive(core_count, seconds_per_pixel):
    pixel_count = core_count * STAGE_SECONDS / seconds_per_pixel
    return workloads.list_archive_directories(pixel_count / workloads.PHOTO_PIXELS)


@contextlib.contextmanager
def open_simulation(core_count):
    with make_temporary_directory() as directory, DaskCluster(directory) as cluster:
        command = sys.executable, "-m", simulated_workers.__name__, cluster.address, core_count
        cluster.start(*command, env=cluster.env)
        with Client(cluster.address) as client:
            client.wait_for_workers(core_count // simulated_workers.THREADS_PER_WORKER, 120)
            simulation = Simulation(core_count, cluster, client)
            simulation.warm_up()
            yield simulation


def measure_workloads():
    """Return the arguments of `run_archive`, `run_image` and `run_scene`."""
    mosaic = inputs.get_mosaic(50)
    with make_temporary_directory() as directory:
        photo_costs = workloads.measure_image_costs(
            kd.quantize, inputs.list_photo_files(), directory / "photos"
        )
        image_costs = workloads.measure_image_costs(kd.segment, [mosaic], directory / "labels.zarr")
        file_costs = workloads.measure_file_costs(directory / "files")
    image_costs = dataclasses.replace(image_costs, **file_costs)
    corner = zarr.open_array(mosaic, mode="r")[:1024, :1024]
    return (photo_costs,), (image_costs, corner), workloads.measure_scene_costs()


def simulate_stages(arguments, core_count):
    """Return the `StageTimes` of each stage, by name."""
    archive, image, scene = arguments
    with open_simulation(core_count) as simulation:
        return (
            simulation.run_archive(*archive)
            | simulation.run_image(*image)
            | simulation.run_scene(*scene)
        )


def run_suite():
    arguments = measure_workloads()
    # One at a time: in the archive's writing stage, each cluster needs most of a real core.
    results = [simulate_stages(arguments, core_count) for core_count in CORE_COUNTS]
    yield from make_tables(arguments, results)


def make_tables(arguments, results):
    """Yield the tables for the `results` of `simulate_stages` at each of `CORE_COUNTS`."""
    (photo_costs,), (image_costs, _), (scene_costs, _) = arguments
    per_pixel_costs = [
        photo_costs.fit_per_pixel,
        photo_costs.write_per_pixel,
        image_costs.fit_per_pixel,
        image_costs.write_per_pixel,
        scene_costs.fit_per_pixel,
    ]
    header = ["Stage (simulated)", "Work per megapixel", *(f"{n:,} cores" for n in CORE_COUNTS)]
    rows = [
        [stage, f"{cost * 1e9:.1f} ms"]
        + [
            f"{result[stage].work / result[stage].elapsed / core_count:.0%}"
            for core_count, result in zip(CORE_COUNTS, results, strict=True)
        ]
        for stage, cost in zip(results[0], per_pixel_costs, strict=True)
    ]
    yield Table("efficiency", header, rows)

    photo_seconds = {
        "Fitting": workloads.PHOTO_PIXELS * photo_costs.fit_per_pixel + photo_costs.header_per_file,
        "Writing": workloads.PHOTO_PIXELS * photo_costs.write_per_pixel,
    }
    estimates = {
        stage: _estimate_stage(results[-1][f"Archive: {stage.lower()}"], seconds)
        for stage, seconds in photo_seconds.items()
    }
    estimates["Both"] = list(map(sum, zip(*estimates.values(), strict=True)))
    rows = [
        [
            stage,
            *(f"{seconds / 60:.0f} min" for seconds in times),
            format_ratio(times[-1] / times[0]),
        ]
        for stage, times in estimates.items()
    ]
    header = ["Stage", "Workers", "Scheduler CPU", "Driver CPU", "Estimate", "Estimate / workers"]
    yield Table("estimate", header, rows)


def _estimate_stage(times, seconds_per_photo):
    """Scale the whole call to the estimate's size, as if even its fixed costs grew with it."""
    work = ESTIMATE_PHOTO_COUNT * seconds_per_photo
    scale = work / times.work
    duration = times.planning + times.elapsed * CORE_COUNTS[-1] / ESTIMATE_CORE_COUNT
    scaled_times = (
        seconds * scale for seconds in (times.scheduler_cpu, times.driver_cpu, duration)
    )
    return [work / ESTIMATE_CORE_COUNT, *scaled_times]
