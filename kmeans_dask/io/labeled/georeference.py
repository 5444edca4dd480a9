"""The CRS and transform of a labelled array, from CF, GeoZarr, rioxarray or GDAL attributes."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.core.pixels import Array, Shape
from kmeans_dask.io.axes import AxisLayout
from kmeans_dask.io.geo.crs import (
    convert_grid_mapping,
    get_meters_per_unit,
    get_satellite_height,
    parse_crs,
)
from kmeans_dask.io.labeled.description import (
    Attributes,
    AuxiliaryGrid,
    LabeledArray,
    get_geographic_role,
)
from kmeans_dask.io.labeled.values import get_numbers, get_packing
from kmeans_dask.io.metadata import Coordinate, Georeference, Transform
from kmeans_dask.io.units import get_unit_length, is_microscopy_unit

PIXEL_POSITION_ATTRIBUTES = {"long_name": "pixel position", "units": "pixel"}
"""Marks a coordinate of pixel centres in the grid that a transform or control points refer to."""

_CRS_ATTRIBUTES = (
    "crs_wkt", "spatial_ref", "proj:wkt2", "proj:code", "proj:projjson", "proj:epsg", "crs",
    "epsg_code",
)  # fmt: skip
_PROJ_STRING_ATTRIBUTES = ("proj4", "proj4text", "proj4_params", "proj4string")
_CONTROL_POINTS_PER_AXIS = 17
_RADIAN_UNITS = ("rad", "radian", "radians")


def parse_georeference(
    array: LabeledArray, layout: AxisLayout, coordinates: Mapping[str, Coordinate]
) -> Georeference | None:
    """Return the georeference of `array`, if any. Raise `ValueError` if it is invalid."""
    shape, dimensions = layout.reorder_shape(array.shape)[-2:], layout.names[-2:]
    y, x = map(coordinates.get, dimensions)
    sources = (array.grid_mapping or {}, array.attributes, array.group_attributes)
    crs = next(filter(None, (_parse_crs_attributes(source, x) for source in sources)), None)
    if crs is None and x is not None and get_geographic_role(x.attributes) == "x":
        crs = Georeference(epsg=4326)  # GDAL and QGIS assume it for latitude and longitude.
    if crs is None and array.grid_mapping is None and array.attributes.get("grid_mapping"):
        raise ValueError(f"its grid_mapping {array.attributes['grid_mapping']!r} does not exist")
    attributes = {**sources[2], **sources[1], **sources[0]}
    declared_transform = _parse_transform_attributes(attributes, shape)
    if y and x and all(PIXEL_POSITION_ATTRIBUTES.items() <= c.attributes.items() for c in (y, x)):
        geo = replace(crs or Georeference(), transform=declared_transform)
        return _crop_to_positions(geo, attributes.get("geotiff_tags"), y, x)
    transform = _fit_transform(declared_transform, crs, y, x)
    is_located = declared_transform or (crs and x and y)
    if not is_located and (swath := _sample_control_points(array, shape, dimensions)):
        return swath
    if not (crs or declared_transform or (transform and x and _is_map_grid(transform, x))):
        return None
    geo = replace(crs or Georeference(), transform=transform)
    unit_length = geo.meters_per_unit or next(iter(get_numbers(attributes, "metres_per_unit")), 0)
    if not unit_length and geo.epsg not in (None, 4326):
        unit_length = get_meters_per_unit(geo.epsg) or 0
    return replace(geo, meters_per_unit=unit_length or None)


def fit_regular_grid(
    centers: Array, declared_origin: float = 0, declared_step: float = 0, unit_factor: float = 1
) -> tuple[float, float] | None:
    """Return the (origin, step) of evenly spaced pixel `centers`; the declared pair if it fits."""
    if centers.dtype.kind not in "iuf":
        return None
    is_float = centers.dtype.kind == "f"
    rounding_error = 2 * unit_factor * float(np.spacing(np.abs(centers).max())) if is_float else 0
    centers = centers.astype(float) * unit_factor
    length = len(centers)
    mean_step = float(centers[-1] - centers[0]) / (length - 1) if length > 1 else declared_step
    candidates = (
        (declared_origin, declared_step, 1e-6),
        (float(centers[0]) - mean_step / 2, mean_step, 1e-2),
    )
    for origin, step, relative_tolerance in candidates:
        error = np.abs(origin + (np.arange(length) + 0.5) * step - centers).max()
        if step and error <= relative_tolerance * abs(step) + rounding_error:
            return origin, step
    return None


def _crop_to_positions(
    geo: Georeference, encoded_tags: Any, y: Coordinate, x: Coordinate
) -> Georeference:
    """Return `geo`, with its GeoTIFF tags, for the pixels at the positions `y` and `x`."""
    from kmeans_dask.io.geo import geotiff  # It imports tifffile.

    if isinstance(encoded_tags, str):
        tags = (geotiff.make_geotiff_tag(int(k), v) for k, v in json.loads(encoded_tags).items())
        geo = replace(geo, tiff_tags=tuple(tags))
    rows, columns = (fit_regular_grid(axis.values, 0, 1) for axis in (y, x))
    if rows is None or columns is None:
        raise ValueError("its rows or columns were selected at uneven intervals")
    geo = geotiff.shift_georeference(geo, rows[0], columns[0])
    return geotiff.scale_georeference(geo, rows[1], columns[1])


def _sample_control_points(
    array: LabeledArray, shape: Shape, dimensions: tuple[str, ...]
) -> Georeference | None:
    """Return control points from a longitude and a latitude for each pixel, if `array` has them."""
    grids = {
        get_geographic_role(grid.attributes): grid
        for grid in array.auxiliary_grids
        if set(grid.dimension_names) == set(dimensions)
    }
    if not {"x", "y"} <= grids.keys():
        return None
    from kmeans_dask.io.geo.geotiff import replace_control_points  # It imports tifffile.

    rows, columns = (
        np.unique(np.linspace(0, length - 1, _CONTROL_POINTS_PER_AXIS).round().astype(int))
        for length in shape
    )
    longitudes = _read_grid(grids["x"], dimensions, rows, columns)
    latitudes = _read_grid(grids["y"], dimensions, rows, columns)
    is_valid = (np.abs(longitudes) <= 360) & (np.abs(latitudes) <= 90)
    points = [
        (columns[column] + 0.5, rows[row] + 0.5, longitudes[row, column], latitudes[row, column], 0)
        for row, column in np.argwhere(is_valid)
    ]
    return replace_control_points(Georeference(epsg=4326), points) if points else None


def _read_grid(
    grid: AuxiliaryGrid, dimensions: tuple[str, ...], rows: Array, columns: Array
) -> Array:
    """Return the unpacked values of `grid` at `rows` and `columns`, with NaN for fill values."""
    if grid.dimension_names == dimensions:
        values = np.array(grid.read_values((rows, columns)), float)
    else:
        values = np.array(grid.read_values((columns, rows)), float).T
    values[np.isin(values, get_numbers(grid.attributes, "_FillValue"))] = math.nan
    scale, offset = get_packing(grid.attributes) or (1, 0)
    return np.asarray(values * scale + offset)


def _parse_crs_attributes(attributes: Attributes, x: Coordinate | None) -> Georeference | None:
    definitions = _list_definitions(attributes, *_CRS_ATTRIBUTES)
    gdal_crs = attributes.get("_CRS")
    if isinstance(gdal_crs, dict):
        definitions += _list_definitions(gdal_crs, "wkt", "url", "projjson")
    if not definitions and "grid_mapping_name" in attributes:
        definitions = [convert_grid_mapping(attributes, _get_unit_length(x) or 1)]
    definitions = definitions or _list_definitions(attributes, *_PROJ_STRING_ATTRIBUTES)
    return parse_crs(*definitions) if definitions else None


def _list_definitions(attributes: Attributes, *names: str) -> list[str]:
    values = (attributes[name] for name in names if attributes.get(name) is not None)
    texts = (json.dumps(value) if isinstance(value, dict) else str(value) for value in values)
    return [f"EPSG:{text}" if text.isdecimal() else text for text in texts if text.strip()]


def _get_unit_length(coordinate: Coordinate | None) -> float | None:
    return get_unit_length(str(coordinate.attributes.get("units"))) if coordinate else None


def _parse_transform_attributes(attributes: Attributes, shape: Shape) -> Transform | None:
    """Return the transform of GDAL's `GeoTransform`, or of GeoZarr's transform or bounding box."""
    if attributes.get("GeoTransform") is not None:
        c, a, b, f, d, e = _parse_terms(attributes, "GeoTransform", 6)
        return a, b, c, d, e, f
    if (transform_type := attributes.get("spatial:transform_type", "affine")) != "affine":
        raise ValueError(f"its spatial:transform_type is {transform_type!r}, not 'affine'")
    # With node registration, the attributes locate pixel centres instead of corners.
    is_node = attributes.get("spatial:registration") == "node"
    name = "spatial:transform" if "spatial:transform" in attributes else "proj:transform"
    # A group's transform does not apply to a member of another resolution.
    declared_shape = get_numbers(attributes, name.replace("transform", "shape"))
    if name in attributes and declared_shape in ([], list(shape)):
        a, b, c, d, e, f = _parse_terms(attributes, name, 6, 9)[:6]
    elif "spatial:bbox" in attributes and min(shape) > is_node:
        c, bottom, right, f = _parse_terms(attributes, "spatial:bbox", 4)
        a, b, d, e = (right - c) / (shape[1] - is_node), 0, 0, (bottom - f) / (shape[0] - is_node)
    else:
        return None
    return a, b, c - is_node * (a + b) / 2, d, e, f - is_node * (d + e) / 2


def _parse_terms(attributes: Attributes, name: str, *term_counts: int) -> list[float]:
    value: Any = attributes[name]
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    terms = get_numbers({name: items}, name)
    if len(terms) not in term_counts or not all(map(math.isfinite, terms)):
        raise ValueError(f"its {name} is {value!r}, which is not {term_counts[0]} numbers")
    return list(map(float, terms))


def _fit_transform(
    declared: Transform | None, crs: Georeference | None, y: Coordinate | None, x: Coordinate | None
) -> Transform | None:
    """Derive the affine transform from `y` and `x` if possible, or else return `declared`.

    Coordinates take precedence because an attribute becomes stale when an array is cropped.
    """
    a, b, c, d, e, f = declared or (0.0,) * 6
    if b or d or x is None or y is None:
        return declared
    if (
        get_geographic_role(x.attributes) == "x" and x.values.dtype.kind == "f"
    ):  # The grid may cross the antimeridian.
        x = replace(x, values=np.unwrap(x.values, period=360))
    x_grid = fit_regular_grid(x.values, c, a, _get_unit_factor(x, crs))
    y_grid = fit_regular_grid(y.values, f, e, _get_unit_factor(y, crs))
    if x_grid is None or y_grid is None:
        return None
    (x_origin, x_step), (y_origin, y_step) = x_grid, y_grid
    return x_step, 0.0, x_origin, 0.0, y_step, y_origin


def _get_unit_factor(coordinate: Coordinate, crs: Georeference | None) -> float:
    """Return the factor that converts `coordinate` to the unit of `crs`."""
    if crs is None or not (definition := crs.wkt or crs.epsg):
        return 1
    unit_length = _get_unit_length(coordinate)
    if str(coordinate.attributes.get("units")) in _RADIAN_UNITS:  # A satellite's scan angles.
        unit_length = get_satellite_height(definition)
    if not unit_length or not (crs_unit_length := get_meters_per_unit(definition)):
        return 1
    factor = unit_length / crs_unit_length
    return 1 if math.isclose(factor, 1, rel_tol=1e-5) else factor  # "ft" names several feet.


def _is_map_grid(transform: Transform, x: Coordinate) -> bool:
    """Return False if the coordinates are pixel indices or are in a microscopy unit."""
    a, _, c, _, e, f = transform
    is_pixel_index = a == e == 1 and max(abs(c), abs(f)) <= 0.5
    return not (is_pixel_index or is_microscopy_unit(str(x.attributes.get("units"))))
