"""For each input format: read time relative to the decoding library, and memory scaling."""

import math
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pyvips
import skimage.data
import tifffile
import zarr
from PIL import Image

from benchmarks.measurement import (
    limit_to_one_core,
    make_temporary_directory,
    profile_quantize,
    time_functions,
)
from benchmarks.tables import Table, format_ratio
from kmeans_dask.io.readers import load_raster, open_image
from kmeans_dask.settings import Settings

READ_MEGAPIXELS = 4
REPEAT_COUNT = 9
TILE_SIZE = 2048
SAVE_OPTIONS = {
    "png": {"compression": 1, "filter": "sub"},
    "jpg": {"Q": 90},
    "progressive.jpg": {"Q": 90, "interlace": True},
    "webp": {"effort": 0},
    "gif": {"effort": 1},
    "tiles.tif": {"compression": "deflate", "level": 1, "tile": True, "bigtiff": True},
    "strips.tif": {"compression": "deflate", "level": 1, "tile_height": 16, "bigtiff": True},
}
PILLOW_SAVE_OPTIONS = {
    "bmp": {},
    "avif": {"speed": 10},
    "jp2": {"irreversible": True, "quality_layers": [40]},
    "ppm": {},
    "tga": {},
}
ENCODERS = {
    "12-bit.jpg": lambda pixels: imagecodecs.jpeg_encode(
        pixels * np.uint16(16), 90, bitspersample=12
    ),
    "jxl": lambda pixels: imagecodecs.jpegxl_encode(pixels, distance=1, effort=3),
    "qoi": imagecodecs.qoi_encode,
}
SUFFIXES = (*SAVE_OPTIONS, *PILLOW_SAVE_OPTIONS, *ENCODERS, "heic", "zarr")
MEMORY_MEGAPIXELS = {"png": 100, "jpg": 100, "tiles.tif": 50, "strips.tif": 50, "zarr": 50}
"""The smaller input size of the memory measurement, for the formats that are read in chunks."""


def run_suite():
    header = ["Input", "Read time ratio", "Megapixels", "Peak memory (MB)", "Memory ratio"]
    rows = [
        [f"`.{suffix}`", _measure_read_time(suffix), *_measure_memory(suffix)]
        for suffix in SUFFIXES
    ]
    yield Table("formats", header, rows)


def _make_tile():
    photo = np.asarray(Image.fromarray(skimage.data.astronaut()).resize((TILE_SIZE, TILE_SIZE)))
    noise = np.random.default_rng(0).integers(-3, 4, photo.shape)
    return (photo + noise).clip(0, 255).astype(np.uint8)


def _write_input(directory, suffix, megapixels):
    path, size = Path(directory, f"{megapixels}.{suffix}"), math.isqrt(int(megapixels * 10**6))
    tiles_per_axis = math.ceil(size / TILE_SIZE)
    image = pyvips.Image.new_from_array(_make_tile(), interpretation="srgb")
    image = image.replicate(tiles_per_axis, tiles_per_axis).crop(0, 0, size, size)
    if suffix == "zarr":
        array = zarr.create_array(path, shape=(size, size, 3), chunks=(1024, 1024, 3), dtype="u1")
        for top in range(0, size, 1024):
            array[top : top + 1024] = image.crop(0, top, size, min(1024, size - top)).numpy()
    elif suffix in PILLOW_SAVE_OPTIONS:
        Image.fromarray(image.numpy()).save(path, **PILLOW_SAVE_OPTIONS[suffix])
    elif suffix in ENCODERS:
        path.write_bytes(ENCODERS[suffix](image.numpy()))
    elif suffix == "heic":
        heif_file = pillow_heif.from_pillow(Image.fromarray(image.numpy()))
        heif_file.save(path, enc_params={"preset": "ultrafast"})
    else:
        image.write_to_file(str(path), **SAVE_OPTIONS[suffix])
    return path


def _list_baseline_readers(path):
    """Return one function for each library that decodes `path` to an RGB array."""
    if path.suffix == ".zarr":
        return [lambda: zarr.open_array(path, mode="r")[:]]
    if path.suffix == ".tif":
        return [lambda: tifffile.imread(path, maxworkers=1)]
    if path.suffix == ".heic":
        return [lambda: np.asarray(pillow_heif.open_heif(path))]
    if path.name.endswith((".12-bit.jpg", ".jxl")):
        return [lambda: imagecodecs.imread(path)]

    def read_with_pillow():
        with Image.open(path) as image:
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    if path.suffix == ".ppm":
        return [read_with_pillow]
    return [read_with_pillow, lambda: imagecodecs.imread(path)]


def _measure_read_time(suffix):
    with make_temporary_directory() as directory, limit_to_one_core():
        path = _write_input(directory, suffix, READ_MEGAPIXELS)
        (our_time, *baseline_times), _ = time_functions(
            lambda: load_raster(*open_image(str(path), Settings(), "quantize")),
            *_list_baseline_readers(path),
            repeat_count=REPEAT_COUNT,
        )
    return format_ratio(our_time / min(baseline_times))


def _measure_memory(suffix):
    def measure_peak_megabytes(megapixels):
        with make_temporary_directory() as directory:
            source = _write_input(directory, suffix, megapixels)
            output = (directory / "output").with_suffix(source.suffix.replace("jpg", "png"))
            return profile_quantize(source, output).peak_memory / 1e6

    if not (size := MEMORY_MEGAPIXELS.get(suffix)):
        return ["", "", ""]
    measure_peak_megabytes(5)  # A warm-up run, because compiling the kernels uses extra memory.
    small, large = measure_peak_megabytes(size), measure_peak_megabytes(10 * size)
    return [f"{size}, {10 * size:,}", f"{small:.0f}, {large:.0f}", format_ratio(large / small)]
