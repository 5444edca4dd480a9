"""The coordinates and CRS of an output, in the form that xarray, rioxarray and GDAL all read."""

import logging

import numpy as np

from kmeans_dask.io.formats.zarr.detection import JsonObject
from kmeans_dask.io.geo.crs import get_wkt
from kmeans_dask.io.metadata import Coordinate, Georeference
from kmeans_dask.io.raster import Raster

logger = logging.getLogger("kmeans_dask")

_GEO_KEY_DIRECTORY_TAG = 34735
_OMITTED_ATTRIBUTES = ("_FillValue", "bounds")  # Valid only for the input's encoding.
_TIME_UNITS = {
    "D": "days",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


def make_axis_coordinates(raster: Raster) -> dict[str, Coordinate]:
    """Return the coordinates of `raster`, or else pixel centres from its transform or spacing."""
    metadata, lengths = raster.metadata, dict(zip(raster.axes, raster.shape, strict=True))
    coordinates = {
        name: Coordinate(
            spacing.origin + spacing.step * np.arange(lengths[name]),
            {"units": spacing.unit} if spacing.unit else {},
        )
        for name, spacing in metadata.spacing.items()
        if name in lengths
    }
    if metadata.geo and metadata.geo.transform:
        a, b, c, d, e, f = metadata.geo.transform
        if not (b or d):  # A rotated grid has no coordinates along its axes.
            y, x = raster.axes[-2:]
            coordinates[y] = Coordinate(f + e * (np.arange(lengths[y]) + 0.5), {"axis": "Y"})
            coordinates[x] = Coordinate(c + a * (np.arange(lengths[x]) + 0.5), {"axis": "X"})
    for name, coordinate in metadata.coordinates.items():
        if coordinate.values.shape == (lengths.get(name),):
            coordinates[name] = _encode_coordinate(coordinate)
    return coordinates


def _encode_coordinate(coordinate: Coordinate) -> Coordinate:
    """Encode times as integers in the coarsest exact unit, and objects as strings."""
    values, kind = coordinate.values, coordinate.values.dtype.kind
    attributes = {
        key: value for key, value in coordinate.attributes.items() if key not in _OMITTED_ATTRIBUTES
    }
    if kind not in "mM":
        return Coordinate(values if kind in "biuf" else values.astype(str), attributes)
    exact_units = (
        unit for unit in _TIME_UNITS if (values.astype(f"{kind}8[{unit}]") == values).all()
    )
    unit = next(exact_units, "ns")
    if kind == "M":
        attributes |= {
            "units": f"{_TIME_UNITS[unit]} since 1970-01-01",
            "calendar": "proleptic_gregorian",
        }
    else:
        attributes |= {"units": _TIME_UNITS[unit], "dtype": "timedelta64[ns]"}
    return Coordinate(values.astype(f"{kind}8[{unit}]").astype(np.int64), attributes)


def make_crs_attributes(geo: Georeference, source: str) -> tuple[JsonObject, JsonObject]:
    """Return the attributes of the grid mapping variable, and those GDAL reads from the image."""
    grid_mapping: JsonObject = {}
    gdal_crs: JsonObject = {}
    if geo.epsg:
        grid_mapping |= {"spatial_ref": f"EPSG:{geo.epsg}", "epsg_code": f"EPSG:{geo.epsg}"}
        gdal_crs["url"] = f"http://www.opengis.net/def/crs/EPSG/0/{geo.epsg}"
    if wkt := get_wkt(geo):
        grid_mapping |= {"spatial_ref": wkt, "crs_wkt": wkt}
        gdal_crs["wkt"] = wkt
    if geo.transform:
        a, b, c, d, e, f = map(float, geo.transform)
        grid_mapping["GeoTransform"] = " ".join(map(repr, (c, a, b, f, d, e)))
    if geo.meters_per_unit:
        grid_mapping["metres_per_unit"] = geo.meters_per_unit
    if geo.tiff_tags and not (gdal_crs and geo.transform):
        grid_mapping["geotiff_tags"] = {str(code): value for code, _, _, value in geo.tiff_tags}
        if not gdal_crs and any(code == _GEO_KEY_DIRECTORY_TAG for code, *_ in geo.tiff_tags):
            logger.warning(
                "%s has a CRS with no EPSG code, which Zarr can store only as GeoTIFF tags. "
                "Install kmeans-dask[gdal] or write a .tif to keep it usable.",
                source,
            )
    return grid_mapping, {"_CRS": gdal_crs} if gdal_crs else {}
