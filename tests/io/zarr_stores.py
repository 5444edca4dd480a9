"""Small stores, written by zarr and xarray, for the tests of the Zarr reader and writers."""

import numpy as np
import rasterio
import xarray as xr
import zarr

from kmeans_dask.io.readers import load_raster, open_image
from kmeans_dask.settings import ReadOptions

UTM_CRS = rasterio.CRS.from_epsg(32633)


def make_random_array(shape, dtype="uint8", high=200):
    return np.random.default_rng(len(shape)).integers(1, high, shape).astype(dtype)


def open_raster(location, command="segment", **options):
    (raster,) = open_image(str(location), ReadOptions(**options), command)
    return raster


def read_pixels(location, **options):
    return load_raster(open_raster(location, **options)).pixels.values


def read_files(directory):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_ome_zarr(path, version="0.5", shape=(2, 3, 41, 50), axes="czyx", levels=3):
    """Write an image with 0.5-micrometre pixels at level 0, and return each level's values."""
    axis_types = {"c": {"type": "channel"}, "t": {"type": "time", "unit": "second"}}
    spatial_axis = {"type": "space", "unit": "micrometer"}
    datasets, arrays = [], []
    group = zarr.create_group(path, zarr_format=3 if version == "0.5" else 2)
    for level in range(levels):
        arrays.append(
            make_random_array((*shape[:-2], *(size >> level for size in shape[-2:])), "uint16")
        )
        names = {"dimension_names": list(axes)} if version == "0.5" else {}
        group.create_array(f"s{level}", data=arrays[-1], **names)
        transformations = [
            {"type": "scale", "scale": [1.0] * (len(axes) - 2) + [0.5 * 2**level] * 2},
            {"type": "translation", "translation": [0.0] * (len(axes) - 1) + [7.0]},
        ]
        datasets.append({"path": f"s{level}", "coordinateTransformations": transformations})
    axis_objects = [{"name": name, **axis_types.get(name, spatial_axis)} for name in axes]
    multiscale = {"name": "cells", "axes": axis_objects, "datasets": datasets}
    if version == "0.5":
        group.attrs["ome"] = {"version": version, "multiscales": [multiscale]}
    else:
        group.attrs["multiscales"] = [{"version": version, **multiscale}]
    return arrays


def write_geospatial_zarr(path, zarr_format=3):
    """Write two dates of three scaled bands with nodata, and return xarray's reading of them."""
    values = make_random_array((2, 3, 21, 30)) / 4
    values[:, :, :2, :5] = np.nan
    coords = {
        "time": np.array(["2020-01-01", "2021-06-01T12"], "M8[ns]"),
        "band": np.array(["nir", "red", "green"], object),
        "y": 3_999_995 - 10.0 * np.arange(21),
        "x": 500_005 + 10.0 * np.arange(30),
        "utm": ((), 0, {"crs_wkt": UTM_CRS.to_wkt()}),
    }
    image = xr.DataArray(values, coords, ("time", "band", "y", "x"), attrs={"grid_mapping": "utm"})
    encoding = {"light": {"dtype": "int16", "scale_factor": 0.25, "_FillValue": -9}}
    dataset = image.to_dataset(name="light")
    dataset.to_zarr(path, zarr_format=zarr_format, encoding=encoding, consolidated=False)
    return xr.open_zarr(path, consolidated=False).light.compute()
