"""Time, memory and error measurements, applied identically to every tool."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

EXECUTABLE = str(Path(sys.executable).with_name("kmeans-dask"))
BLUR_SIGMA = 1.5


def time_functions(*functions, repeat_count=3):
    """Return the minimum time and the last result of each function.

    The calls are interleaved, so that changes in machine load affect all functions equally.
    """
    min_times, results = [np.inf] * len(functions), [None] * len(functions)
    for _ in range(repeat_count):
        for index, function in enumerate(functions):
            start_time = time.perf_counter()
            results[index] = function()
            min_times[index] = min(min_times[index], time.perf_counter() - start_time)
    return min_times, results


@contextlib.contextmanager
def limit_to_one_core():
    from threadpoolctl import threadpool_limits

    cores = os.sched_getaffinity(0)
    _set_thread_affinity({min(cores)})
    try:
        with threadpool_limits(1):
            yield
    finally:
        _set_thread_affinity(cores)


def _set_thread_affinity(cores):
    """Set the affinity of every thread, because a library's thread pool may already be running."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


@contextlib.contextmanager
def make_temporary_directory():
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def run_command(*arguments, **options):
    """Run a command, and return its standard output."""
    command = list(map(str, arguments))
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def prepare_cli_run(subcommand, source, output, *options):
    """Return a function that deletes the parent directory of `output` and runs kmeans-dask."""

    def run_cli():
        shutil.rmtree(output.parent, ignore_errors=True)
        return run_command(EXECUTABLE, subcommand, source, "-o", output, "-q", "--json", *options)

    return run_cli


class ResourceUsage(NamedTuple):
    wall_seconds: float
    peak_memory: int
    """The peak of the summed resident bytes of the process and its children."""
    driver_peak_memory: int
    driver_cpu_seconds: float


def profile_quantize(source, output, *options):
    return profile_command(EXECUTABLE, "quantize", source, "-o", output, "-q", *options)


def profile_command(*arguments):
    """Run a command, and return its resource usage.

    Memory is polled, because the `ru_maxrss` of a child process starts at its parent's value.
    """
    start_time, peak_memory, driver_peak_memory = time.perf_counter(), 0, 0
    with psutil.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL) as driver:
        while driver.status() != psutil.STATUS_ZOMBIE:
            with contextlib.suppress(psutil.Error):
                sizes = [process.memory_info().rss for process in (driver, *driver.children())]
                peak_memory = max(peak_memory, sum(sizes))
                driver_peak_memory = max(driver_peak_memory, sizes[0])
            time.sleep(0.02)
        cpu_seconds = sum(driver.cpu_times()[:2])
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, arguments)
    wall_seconds = time.perf_counter() - start_time
    return ResourceUsage(wall_seconds, peak_memory, driver_peak_memory, cpu_seconds)


def compute_mse(image, quantized):
    """Return the squared error, summed over bands and averaged over pixels."""
    differences = image.astype(np.float64).reshape(quantized.shape) - quantized
    return float(np.square(differences).sum(axis=-1).mean())


def compute_blurred_mse(image, quantized):
    """Return the MSE after a Gaussian blur, which approximates viewing from a distance."""
    from scipy.ndimage import gaussian_filter

    sigmas = BLUR_SIGMA, BLUR_SIGMA, 0
    return compute_mse(*(gaussian_filter(x.astype(np.float32), sigmas) for x in (image, quantized)))


def compute_geometric_mean(values):
    return float(np.exp(np.log(values).mean()))
