"""A 500-megapixel Zarr array, timed as whole processes."""

import contextlib
import operator
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import kmeans_dask as kd
from benchmarks import inputs, peers
from benchmarks.measurement import (
    compute_mse,
    make_temporary_directory,
    prepare_cli_run,
    profile_quantize,
    time_functions,
)
from benchmarks.tables import Table, format_duration, format_ratio, format_usage
from tests.clusters import DaskCluster


def run_suite():
    small, large = inputs.get_mosaic(50), inputs.get_mosaic(500)
    with make_temporary_directory() as directory:
        output = directory / "ours" / "labels.zarr"
        header = ["Workload", "kmeans-dask", "Baseline", "Ratio"]
        yield Table("large", header, list(_compare_with_baselines(large, output)))

        header = ["Output", "50 MP", "500 MP", "Time ratio", "Memory ratio"]
        rows = [_measure_scaling(small, large, directory, suffix) for suffix in (".zarr", ".png")]
        yield Table("growth", header, rows)

        header = ["Workload", "Serial fraction (driver thread)"]
        yield Table("serial", header, [_measure_serial_fraction(large, directory)])


def run_speedup_suite():
    large = inputs.get_mosaic(500)
    with make_temporary_directory() as directory:
        output = directory / "ours" / "labels.zarr"
        header = ["Workers", "One core", "Two cores", "Speed-up", "Speed-up excluding start-up"]
        rows = [
            _measure_speedup("Threads", large, output, ["--workers", 1], ["--workers", 2]),
            _measure_cluster_speedup(large, output, directory),
            _measure_control_speedup(large, directory),
        ]
        yield Table("cores", header, rows)


def _compare_with_baselines(source, output):
    import dask.array as da
    import zarr

    def format_row(label, our_time, baseline_time, ratio):
        return [label, format_duration(our_time), format_duration(baseline_time), ratio]

    run_cli = prepare_cli_run("segment", source, output)
    run_cli()
    labels = zarr.open_group(output, mode="r")["labels"][:]

    def run_io_baseline():
        image = da.from_zarr(source)
        for _ in range(2):
            image.map_blocks(lambda block: block[:1, :1], chunks=(1, 1, 3)).compute()
        da.from_array(labels, 1024, name=False).to_zarr(
            output.parent / "baseline.zarr", overwrite=True
        )

    (our_time, io_time), _ = time_functions(run_cli, run_io_baseline)
    label = "500 MP to labels; baseline: Dask reads it twice and writes the labels"
    yield format_row(label, our_time, io_time, f"{format_ratio(our_time / io_time)} the time")

    photo = next(inputs.read_resized_photos(3))
    (photo_time,), (our_result,) = time_functions(peers.prepare_kmeans_dask(photo, 16))
    (peer_time,), (peer_result,) = time_functions(peers.prepare_dask_ml(photo, 16), repeat_count=1)
    our_mse, peer_mse = (
        compute_mse(photo, peers.reconstruct_pixels(result)) for result in (our_result, peer_result)
    )
    ratio = f"{format_ratio(peer_time / photo_time)} as fast, MSE ratio {our_mse / peer_mse:.3f}"
    yield format_row("3 MP in memory; baseline: dask-ml", photo_time, peer_time, ratio)

    scaled_time = peer_time * labels.size / photo[..., 0].size
    label = "500 MP to labels; baseline: dask-ml's 3 MP time, scaled by pixel count"
    ratio = f"{format_ratio(scaled_time / our_time)} as fast"
    yield format_row(label, our_time, scaled_time, ratio)


def _measure_scaling(small, large, directory, suffix):
    sources, output = (small, large), directory / "scaling" / f"output{suffix}"
    times, _ = time_functions(
        *(prepare_cli_run("quantize", source, output) for source in sources), repeat_count=2
    )
    peaks = [profile_quantize(source, output, "--overwrite").peak_memory for source in sources]
    ratios = [format_ratio(times[1] / times[0]), format_ratio(peaks[1] / peaks[0])]
    return [suffix, *map(format_usage, times, peaks, strict=True), *ratios]


def _measure_speedup(label, source, output, *option_lists):
    """Compare one core with two. The start-up time is that of the same command on 1 megapixel."""
    runs = (
        prepare_cli_run("segment", path, output, *options)
        for path in (source, inputs.get_mosaic(1))
        for options in option_lists
    )
    times, _ = time_functions(*runs)
    total_times, startup_times = times[:2], times[2:]
    speedups = np.divide(*total_times), np.divide(*np.subtract(total_times, startup_times))
    return [label, *map(format_duration, total_times), *map(format_ratio, speedups)]


def _measure_cluster_speedup(source, output, directory):
    with contextlib.ExitStack() as stack:
        option_lists = []
        for worker_count in (1, 2):
            (cluster_directory := directory / f"cluster-{worker_count}").mkdir()
            cluster = stack.enter_context(DaskCluster(cluster_directory))
            cluster.add_workers(worker_count)
            option_lists.append(["--scheduler", cluster.address])
        return _measure_speedup("`dask worker` processes", source, output, *option_lists)


def _measure_control_speedup(source, directory):
    """Time two independent single-threaded jobs, sequentially and then concurrently."""
    runs = [
        prepare_cli_run("segment", source, directory / name / "labels.zarr", "--workers", 1)
        for name in "ab"
    ]

    def run_jobs(concurrency):
        with ThreadPoolExecutor(concurrency) as pool:
            list(pool.map(operator.call, runs))

    times, _ = time_functions(lambda: run_jobs(1), lambda: run_jobs(2), repeat_count=2)
    speedup = format_ratio(times[0] / times[1])
    return ["Control: two independent jobs", *map(format_duration, times), speedup, ""]


def _measure_serial_fraction(source, directory):
    """Divide the CPU time of the driver thread by that of all threads, after a warm-up run."""
    kd.segment(inputs.get_mosaic(50), directory / "warm-up.zarr")
    thread_start, process_start = time.thread_time(), time.process_time()
    kd.segment(source, directory / "serial.zarr")
    fraction = (time.thread_time() - thread_start) / (time.process_time() - process_start)
    return ["500 MP to labels", f"{fraction:.1%} of the CPU time"]
