"""Test inputs written with other libraries, and helpers that run the command line."""

import json
import subprocess
import sys

import numpy as np
import zarr
from affine import Affine
from PIL import Image

from tests.end_to_end.readers import open_gdal

UTM_GEOREFERENCE = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 4_000_000)}


def make_photo(height=90, width=130, band_count=3, dtype="uint8", seed=0):
    """Return a smooth, noisy image that changes under every rotation and reflection."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width][..., None]
    waves = np.sin(x / rng.uniform(9, 30, band_count) + y / rng.uniform(9, 30, band_count) + seed)
    values = 0.5 + 0.4 * waves + rng.uniform(-0.05, 0.05, waves.shape)
    return (values * (1 if dtype.startswith("float") else np.iinfo(dtype).max)).astype(dtype)


def save_image(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values.squeeze()).save(path, **options)
    return path


def save_geotiff(path, values, *, scales=None, offsets=None, **profile):
    height, width, count = values.shape
    size = {"height": height, "width": width, "count": count, "dtype": values.dtype}
    with open_gdal(path, "w", driver="GTiff", **size, **UTM_GEOREFERENCE | profile) as dataset:
        dataset.write(np.moveaxis(values, -1, 0))
        if scales:
            dataset.scales, dataset.offsets = scales, offsets
    return path


def save_zarr(path, values, chunks=(32, 48)):
    zarr.create_array(path, data=values, chunks=(*chunks, *values.shape[2:]))
    return path


def save_ome_zarr(path, values):
    """Write `values` of shape (c, z, y, x) as an OME-Zarr with two pyramid levels."""
    group, levels = zarr.open_group(path, mode="w-"), []
    for level, step in enumerate((1, 2)):
        data = values[..., ::step, ::step]
        group.create_array(str(level), data=data, chunks=(1, 1, 32, 32), dimension_names=[*"czyx"])
        scale = {"type": "scale", "scale": [1, 2, step / 2, step / 2]}
        levels.append({"path": str(level), "coordinateTransformations": [scale]})
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    pyramid = {"axes": [{"name": "c", "type": "channel"}, *axes], "datasets": levels}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [pyramid]}
    return path


def run_cli(*arguments, **options):
    arguments = [sys.executable, "-m", "kmeans_dask", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, **options)


def run_cli_json(*arguments):
    """Run a command with --json, assert that it succeeds, and return the parsed output."""
    process = run_cli(*arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def snapshot_directory(directory):
    """Map every path below `directory` to its content, or to False if it is not a file."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}
