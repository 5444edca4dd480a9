"""The georeference of a file as GDAL interprets it, through rasterio, which is optional."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import rasterio

from kmeans_dask.io.geo.geotiff import replace_control_points, replace_rpc
from kmeans_dask.io.metadata import Georeference

# The attributes of `rasterio.rpc.RPC`, in the order of the RPCCoefficient tag.
_RPC_ATTRIBUTES = (
    "line_off", "samp_off", "lat_off", "long_off", "height_off",
    "line_scale", "samp_scale", "lat_scale", "long_scale", "height_scale",
    "line_num_coeff", "line_den_coeff", "samp_num_coeff", "samp_den_coeff",
)  # fmt: skip
_warning_filter_lock = threading.Lock()  # Warning filters are global to the process.


@contextlib.contextmanager
def ignore_missing_georeference() -> Iterator[None]:
    """Suppress the warning that rasterio gives when it opens a file without a transform."""
    with _warning_filter_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield


def read_file_georeference(path: str) -> Georeference | None:
    """Return the georeference that GDAL finds in the local file at `path` and in its sidecars."""
    with ignore_missing_georeference(), rasterio.open(os.path.abspath(path)) as dataset:
        return convert_georeference(dataset)


def convert_georeference(dataset: Any) -> Georeference | None:
    """Return the georeference of a rasterio dataset, if it has one."""
    control_points, control_point_crs = dataset.gcps
    transform = None if dataset.transform.is_identity else dataset.transform[:6]
    geo = Georeference(transform=transform)
    uses_control_points = control_points and not transform
    if crs := (uses_control_points and control_point_crs) or dataset.crs:
        geo = Georeference(
            transform=transform,
            epsg=crs.to_epsg(confidence_threshold=100),
            wkt=crs.to_wkt(),
            meters_per_unit=crs.linear_units_factor[1] if crs.is_projected else None,
        )
    if uses_control_points:
        points = [(point.col, point.row, point.x, point.y, point.z) for point in control_points]
        geo = replace_control_points(geo, points)
    if rpc := dataset.rpcs:
        coefficients = np.hstack([getattr(rpc, name) for name in _RPC_ATTRIBUTES])
        geo = replace_rpc(geo, [rpc.err_bias or -1, rpc.err_rand or -1, *coefficients])
    return None if geo == Georeference() else geo
