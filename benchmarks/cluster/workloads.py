"""The workloads of the simulation: their inputs, and the measured cost of their work."""

import dataclasses
import math
import time

import numpy as np
import zarr

import kmeans_dask as kd
from benchmarks import inputs
from kmeans_dask.core.histogram import KeyHistogram
from kmeans_dask.engine.fit import apply_to_dataset
from kmeans_dask.engine.sources import SourceReader, count_pixels
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io import storage
from kmeans_dask.settings import Settings

PHOTO_PIXELS = 12_000_000
CHUNK_SIZE = Settings().chunk_size
FILES_PER_DIRECTORY = 250
SCENE_BAND_COUNT = 12
SCENE_CLUSTER_COUNT = 64
SCENE_OPTIONS = {"strategy": "blockwise", "max_iter": 4, "tol": 0, "channel_axis": -1}


@dataclasses.dataclass(frozen=True)
class Costs:
    """The seconds that one core takes, and the results that it returns."""

    fit_per_pixel: float
    write_per_pixel: float = 0.0
    load_per_pixel: float = 0.0
    header_per_file: float = 0.0
    merge_per_histogram: float = 0.0
    list_per_file: float = 0.0
    remove_per_file: float = 0.0
    file_weight: int = 1
    """The number of files of a huge output that each stored file represents."""
    histogram: KeyHistogram | None = None
    """The result of every task of a fit. If None, the block function runs on a few pixels."""


def measure_image_costs(command, paths, output):
    """Fit a palette to `paths` and write them with `command` on one core; return the `Costs`."""
    sources, reader = list(map(str, paths)), SourceReader(Settings(), "fit")

    def compute_histogram():
        return apply_to_dataset(lambda data: data.histogram, sources, reader, ExecutionContext())[0]

    def write_outputs():
        command(sources, output, palette=palette, workers=1, overwrite=True)

    palette = kd.fit(sources, workers=1)
    header_seconds, pages = _time_call(lambda: [reader.open_pages(path)[0] for path in sources])
    fit_seconds, histogram = _time_call(compute_histogram)
    merge_seconds, _ = _time_call(lambda: histogram + histogram)
    write_seconds, _ = _time_call(write_outputs)
    return Costs(
        fit_per_pixel=fit_seconds / count_pixels(pages),
        write_per_pixel=write_seconds / count_pixels(pages),
        header_per_file=header_seconds / len(sources),
        merge_per_histogram=merge_seconds,
        histogram=histogram,
    )


def measure_file_costs(directory, file_count=2000):
    """Return the fields of `Costs` for listing and deleting a file in the new `directory`."""
    directory.mkdir()
    for index in range(file_count):
        (directory / str(index)).write_bytes(b"chunk")
    list_seconds, _ = _time_call(lambda: storage.map_files(len, str(directory)))
    start_time = time.process_time()
    storage.remove_tree(str(directory))
    remove_seconds = time.process_time() - start_time
    return {
        "list_per_file": list_seconds / file_count,
        "remove_per_file": remove_seconds / file_count,
    }


def measure_scene_costs():
    """Return the `Costs` of one blockwise iteration, and the scene's top left corner."""
    scene, pass_end_times = inputs.make_scene(SCENE_BAND_COUNT), {}

    def record_time(stage, *_):
        pass_end_times[stage] = time.process_time()

    corner = scene[:1024, :1024].copy()
    options = {"init": get_initial_centers(corner), "workers": 1, **SCENE_OPTIONS}
    kd.fit(scene, progress=record_time, **options)
    pass_seconds = np.median(np.diff(list(pass_end_times.values())))
    stored_corner = zarr.create_array({}, data=corner, chunks=corner.shape)
    load_seconds, _ = _time_call(lambda: stored_corner[:])
    costs = Costs(
        fit_per_pixel=pass_seconds / math.prod(scene.shape[:2]),
        load_per_pixel=load_seconds / math.prod(corner.shape[:2]),
    )
    return costs, corner


def get_initial_centers(corner):
    return corner[0, :: corner.shape[1] // SCENE_CLUSTER_COUNT]


def list_archive_directories(file_count):
    """Return directories of about `file_count` empty files, which simulated workers do not open."""

    def write_input(directory):
        directory.mkdir(exist_ok=True)
        for index in range(FILES_PER_DIRECTORY):
            (directory / f"IMG_{index:04}.jpg").touch()

    directory_count = math.ceil(file_count / FILES_PER_DIRECTORY)
    return [inputs.get_cached_input(f"roll-{i:04}", write_input) for i in range(directory_count)]


def write_sparse_image(path, pixel_count, corner):
    """Write a square Zarr array of at least `pixel_count` pixels that stores only `corner`."""
    size = math.ceil(math.sqrt(pixel_count) / CHUNK_SIZE) * CHUNK_SIZE
    shape = size, size, corner.shape[-1]
    array = zarr.create_array(path, shape=shape, chunks=corner.shape, dtype=corner.dtype)
    array[: corner.shape[0], : corner.shape[1]] = corner
    return path


def _time_call(function):
    """Return the CPU time and the result of the second call, after one to load the kernels."""
    function()
    start_time, result = time.process_time(), function()
    return time.process_time() - start_time, result
