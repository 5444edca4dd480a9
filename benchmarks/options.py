"""The time and peak memory of each option, against the same job without it."""

import contextlib
import functools
import json
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks import inputs
from benchmarks.measurement import (
    EXECUTABLE,
    make_temporary_directory,
    profile_command,
    time_functions,
)
from benchmarks.tables import Table, format_duration, format_ratio, format_usage

SMALL_MEGAPIXELS = 4
LARGE_MEGAPIXELS = int(os.environ.get("KMEANS_DASK_MEGAPIXELS", "1000"))
# By default, cached chunks may take half of the memory, which would hide any other growth.
COMMON_FLAGS = ("-q", "-k", 8, "--cache", "1GB")
LEGEND_TEXT = "class,name\n" + "".join(f"{number},cover {number % 3}\n" for number in range(1, 9))
AREA_VERTEX_COUNT = 10_000


class OptionCase(NamedTuple):
    flags: tuple
    get_input: Callable = inputs.get_mosaic
    """Returns the path of an input of the given megapixels."""
    base_flags: tuple = ()
    """The flags of both the job with the option and the job without it."""
    replaced_flags: tuple = ()
    """The flags of only the job without the option."""
    command: str = "segment"
    suffixes: tuple = (".zarr", ".zarr")
    """The output suffixes of the job without the option and of the job with it."""
    time_library: Callable | None = None
    """Returns the seconds that a library's own filter takes for the given input."""


def get_gappy_series(megapixels):
    """Return the path of a six-band Zarr array in which a fifth of each band's tiles is 0."""

    def write_input(path):
        import zarr

        mosaic, rng = zarr.open_array(inputs.get_mosaic(megapixels)), np.random.default_rng(0)
        (size, _, _), (chunk_size, _, _) = mosaic.shape, mosaic.chunks
        array = zarr.create_array(
            path,
            shape=(size, size, 6),
            chunks=(chunk_size, chunk_size, 6),
            dtype="u1",
            dimension_names=("y", "x", "band"),
            overwrite=True,
        )
        for top in range(0, size, chunk_size):
            strip = np.maximum(mosaic[top : top + chunk_size], 1)
            values = np.concatenate([strip, strip[:, ::-1]], axis=2)
            is_clear = rng.random((len(strip) // 64 + 1, size // 64 + 1, 6)) > 0.2
            is_clear = is_clear.repeat(64, axis=0).repeat(64, axis=1)[: len(strip), :size]
            array[top : top + chunk_size] = values * is_clear

    return inputs.get_cached_input(f"gappy-{megapixels}.zarr", write_input)


def get_band_directory(megapixels):
    """Return a directory with one GeoTIFF per band of the mosaic, next to two masks for it."""

    def write_input(directory):
        import pyproj
        import rasterio
        import zarr

        mosaic, rng = zarr.open_array(inputs.get_mosaic(megapixels)), np.random.default_rng(0)
        (size, _, _), (chunk_size, _, _) = mosaic.shape, mosaic.chunks
        (directory / "bands").mkdir(parents=True, exist_ok=True)
        for band, name in enumerate(["bands/B1", "bands/B2", "bands/B3", "SCL"]):
            step = 2 if name == "SCL" else 1
            transform = rasterio.Affine(10 * step, 0, 4e5, 0, -10 * step, 52e5)
            length = -(-size // step)
            profile = "GTiff", length, length, 1, "EPSG:32632", transform, "uint8"
            path = directory / f"{name}.tif"
            with rasterio.open(path, "w", *profile, tiled=True, compress="deflate") as dataset:
                for top in range(0, size, chunk_size):
                    strip = mosaic[top : top + chunk_size : step, ::step, band % 3]
                    window = (top // step, top // step + len(strip)), (0, length)
                    dataset.write(strip // 32 if name == "SCL" else strip, 1, window=window)
        angles = np.linspace(0, 2 * np.pi, AREA_VERTEX_COUNT)
        points = 5 * size * (1 - 1j + rng.uniform(0.99, 1, len(angles)) * np.exp(1j * angles))
        transformer = pyproj.Transformer.from_crs("EPSG:32632", "EPSG:4326", always_xy=True)
        ring = np.column_stack(transformer.transform(4e5 + points.real, 52e5 + points.imag))
        polygon = {"type": "Polygon", "coordinates": [ring.tolist()]}
        (directory / "area.geojson").write_text(json.dumps(polygon))

    return inputs.get_cached_input(f"band-files-{megapixels}", write_input) / "bands"


def get_geographic_scene(megapixels):
    """Return the path of the mosaic as a GeoTIFF in degrees, whose pixels differ in area."""

    def write_input(path):
        import rasterio
        import zarr

        mosaic = zarr.open_array(inputs.get_mosaic(megapixels))
        (size, _, _), (chunk_size, _, _) = mosaic.shape, mosaic.chunks
        profile = "GTiff", size, size, 3, "EPSG:4326", rasterio.Affine(1e-4, 0, 8, 0, -1e-4, 60)
        with rasterio.open(path, "w", *profile, "uint8", tiled=True, compress="zstd") as dataset:
            for top in range(0, size, chunk_size):
                strip = mosaic[top : top + chunk_size]
                window = (top, top + len(strip)), (0, size)
                dataset.write(np.moveaxis(strip, -1, 0), window=window)

    return inputs.get_cached_input(f"degrees-{megapixels}.tif", write_input)


def get_time_lapse(megapixels):
    """Return the path of a 16-bit Zarr array of one-megapixel frames that fade to a tenth."""

    def write_input(path):
        import zarr

        photos = [image[:1000, :1000, 1] for image in inputs.read_resized_photos(4)]
        array = zarr.create_array(
            path, shape=(megapixels, 1000, 1000), chunks=(1, 1000, 1000), dtype="u2",
            dimension_names=["t", "y", "x"],
        )  # fmt: skip
        rng = np.random.default_rng(0)
        for index, gain in enumerate(np.geomspace(16, 1.6, megapixels)):
            array[index] = rng.poisson(photos[index % len(photos)] * gain)

    return inputs.get_cached_input(f"time-lapse-{megapixels}.zarr", write_input)


def time_gaussian_filter(path):
    import dask.array as da
    from scipy.ndimage import gaussian_filter

    smooth_block = functools.partial(gaussian_filter, sigma=(2, 2, 0), output=np.float32)
    smoothed = da.from_zarr(path).map_overlap(smooth_block, (8, 8, 0), dtype=np.float32)
    return time_functions(smoothed.max().compute, repeat_count=1)[0][0]


def time_gdal_sieve(path, min_size):
    """Time GDAL's sieve on the labels of `path`, which it needs whole in memory."""
    import zarr
    from rasterio.features import sieve

    import kmeans_dask as kd

    with make_temporary_directory() as directory:
        kd.segment(path, directory / "labels.zarr", n_clusters=8)
        labels = zarr.open_group(directory / "labels.zarr")["labels"][...]
    return time_functions(functools.partial(sieve, labels, min_size), repeat_count=1)[0][0]


CASES = [
    OptionCase(("--stack-pattern", "B*.tif"), get_band_directory, replaced_flags=("--stack",)),
    OptionCase(
        ("--mask", "{dir}/../SCL.tif", "--mask-values", "0-5"), get_band_directory, ("--stack",)
    ),
    OptionCase(("--mask", "{dir}/../area.geojson"), get_band_directory, ("--stack",)),
    OptionCase(("--per-axis", "t"), get_time_lapse),
    OptionCase(("--normalize", "l2")),
    OptionCase(("--smooth", 2), time_library=time_gaussian_filter),
    OptionCase(("--background", "dark")),
    OptionCase(("--min-size", 10), time_library=functools.partial(time_gdal_sieve, min_size=10)),
    OptionCase(("--min-size", 500), time_library=functools.partial(time_gdal_sieve, min_size=500)),
    OptionCase(("--min-bands", 3), get_gappy_series, ("--nodata", 0)),
    OptionCase(("--legend", "legend.csv")),
    OptionCase(("--image-table", "job/table.csv"), get_geographic_scene),
    OptionCase(("--bands", "1-2,4-6"), get_gappy_series),
    OptionCase(("--report",)),
    OptionCase((), get_geographic_scene, suffixes=(".zarr", ".tif")),
    OptionCase(("--per-image",), command="fit", suffixes=(".json", ".csv")),
]


def run_suite():
    header = ["Option", "Input", "Without", "With", "Time ratio", "Library's filter alone"]
    sizes = sorted({SMALL_MEGAPIXELS, LARGE_MEGAPIXELS})
    yield Table("options", header, [_measure_case(case, size) for case in CASES for size in sizes])


def _measure_case(case, megapixels):
    source = case.get_input(megapixels)
    run_count = 3 if megapixels == SMALL_MEGAPIXELS else 1  # The first run compiles the kernels.
    without, with_option = (
        _profile_job(case.command, source, suffix, case.base_flags + flags, run_count)
        for suffix, flags in zip(case.suffixes, (case.replaced_flags, case.flags), strict=True)
    )
    shown_flags = case.flags
    if len(set(case.suffixes)) > 1:
        shown_flags = case.command, *case.flags, "-o", f"result{case.suffixes[1]}"
    return [
        f"`{' '.join(map(str, shown_flags))}`",
        f"{megapixels:,} MP",
        *(format_usage(usage.wall_seconds, usage.peak_memory) for usage in (without, with_option)),
        format_ratio(with_option.wall_seconds / without.wall_seconds),
        format_duration(case.time_library(source)) if case.time_library else "",
    ]


@functools.cache
def _profile_job(command, source, suffix, flags, run_count):
    """Return the resource usage of the fastest of `run_count` runs."""
    usages = []
    with make_temporary_directory() as directory, contextlib.chdir(directory):
        (directory / "legend.csv").write_text(LEGEND_TEXT)
        output = directory / "job" / f"result{suffix}"
        for _ in range(run_count):
            arguments = command, source, "-o", output, *COMMON_FLAGS, *flags
            usages.append(profile_command(EXECUTABLE, *arguments))
            shutil.rmtree(output.parent)
    return min(usages)
