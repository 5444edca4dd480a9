"""The axes, pixel format, metadata and missing values of a labelled array."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.errors import InputError
from kmeans_dask.io.axes import AxisLayout, AxisRole, infer_axis_layout
from kmeans_dask.io.labeled.description import LabeledArray, get_declared_role
from kmeans_dask.io.labeled.georeference import fit_regular_grid, parse_georeference
from kmeans_dask.io.labeled.values import MissingValues, get_packing, get_value_dtype
from kmeans_dask.io.metadata import Coordinate, Metadata, Spacing
from kmeans_dask.io.units import get_unit_name, is_microscopy_unit

_RGB_BAND_NAMES = ((), ("r", "g", "b"), ("red", "green", "blue"))
_ENCODING_ATTRIBUTES = ("_ARRAY_DIMENSIONS", "_Unsigned", "scale_factor", "add_offset")
_MAX_LISTED_NAMES = 20
_MAX_BANDWISE_COPY_COUNT = 8


class Interpretation(NamedTuple):
    """How to read a labelled array as an image."""

    layout: AxisLayout
    format: PixelFormat
    metadata: Metadata
    missing_values: MissingValues


def interpret_array(
    source: str, array: LabeledArray, channel_axis: int | str | None
) -> Interpretation:
    """Interpret the array called `source`. Raise `InputError` if its georeference is invalid."""
    coordinates = {name: _decode_coordinate(item) for name, item in array.coordinates.items()}
    names, roles = array.dimension_names, _get_axis_roles(array, coordinates)
    layout = infer_axis_layout(source, array.shape, channel_axis, names, roles)
    band_count = layout.get_band_count(array.shape)
    band_axis_name = None if layout.band_axis is None else names[layout.band_axis]
    band_names = _parse_band_names(array, coordinates.get(band_axis_name or ""), band_count)
    dtype = get_value_dtype(array.dtype, array.attributes)
    pixel_format = infer_pixel_format(source, dtype, band_count, band_names)
    try:
        geo = parse_georeference(array, layout, coordinates)
    except ValueError as error:
        raise InputError(
            f"{source} has a georeference that can't be read: {error}. Correct or remove it."
        ) from error
    missing_values = MissingValues.from_array(array)
    scales = offsets = ()
    if packing := get_packing(array.attributes):
        scales, offsets = (tuple(np.broadcast_to(term, band_count).tolist()) for term in packing)
    coordinates = {name: coordinates[name] for name in layout.names if name in coordinates}
    metadata = Metadata(
        geo=geo,
        nodata=missing_values.nodata,
        band_names=band_names,
        scales=scales,
        offsets=offsets,
        spacing={} if geo else _fit_spacing(coordinates),
        coordinates=coordinates,
    )
    return Interpretation(layout, pixel_format, metadata, missing_values)


def infer_pixel_format(
    source: str, dtype: np.dtype[Any], band_count: int, band_names: Sequence[str] = ()
) -> PixelFormat:
    """Return the `PixelFormat` in which an array is read. Arrays have no alpha band."""
    if dtype.kind not in "biuf":
        raise InputError(f"{source} has dtype {dtype}. Only real numbers can be clustered.")
    if dtype.kind == "f":
        dtype_name = "float32" if dtype.itemsize <= 4 else "float64"
    else:
        dtype_name = "uint8" if dtype.kind == "b" else dtype.name
    color: Literal["grey", "rgb"] | None = "grey" if band_count == 1 else None
    if band_count == 3 and tuple(band.lower() for band in band_names) in _RGB_BAND_NAMES:
        color = "rgb"
    return PixelFormat(dtype_name, band_count, color)


def select_variable(source: str, image_names: Sequence[str], variable: str | None) -> str:
    """Return `variable`, or the only one of `image_names` if `variable` is None."""
    if variable in image_names:
        return str(variable)
    if not image_names:
        raise InputError(f"{source} contains no image: no numeric array has two or more axes.")
    if variable is None and len(image_names) == 1:
        return image_names[0]
    choices = ", ".join(image_names[:_MAX_LISTED_NAMES])
    if (omitted_count := len(image_names) - _MAX_LISTED_NAMES) > 0:
        choices += f" and {omitted_count} more"
    problem = "contains several images" if variable is None else f"has no image named {variable!r}"
    raise InputError(f"{source} {problem}. Choose one with `variable`: {choices}.")


def make_contiguous(values: Array, dtype: str) -> Array:
    """Convert bands-last `values` to a C-contiguous array of `dtype`, copying only if needed."""
    band_count = values.shape[-1]
    if not 1 < band_count <= _MAX_BANDWISE_COPY_COUNT or values.strides[-1] == values.itemsize:
        return np.ascontiguousarray(values, dtype)
    # NumPy's inner loop runs over the last axis, however short, so this is several times faster.
    interleaved = np.empty(values.shape, dtype)
    for band in range(band_count):
        interleaved[..., band] = values[..., band]
    return interleaved


def _decode_coordinate(coordinate: Coordinate) -> Coordinate:
    values, attributes = coordinate.values, coordinate.attributes
    values = values.astype(get_value_dtype(values.dtype, attributes), copy=False)
    if packing := get_packing(attributes):
        values = values * packing[0] + packing[1]
    if values.dtype.kind == "T":
        values = np.array(values.tolist(), str)
    return Coordinate(
        values, {key: value for key, value in attributes.items() if key not in _ENCODING_ATTRIBUTES}
    )


def _get_axis_roles(
    array: LabeledArray, coordinates: Mapping[str, Coordinate]
) -> list[AxisRole | None]:
    spatial_names = {**array.group_attributes, **array.attributes}.get("spatial:dimensions", ())
    spatial_roles: dict[str | None, AxisRole] = dict(
        zip(spatial_names[::-1], ("x", "y"), strict=False)
    )
    return [
        get_declared_role(coordinates.get(name or "")) or spatial_roles.get(name)
        for name in array.dimension_names
    ]


def _parse_band_names(
    array: LabeledArray, band_coordinate: Coordinate | None, band_count: int
) -> tuple[str, ...]:
    if band_coordinate is not None:
        values = band_coordinate.values
        is_index = values.dtype.kind in "iu" and values[0] <= 1 and (np.diff(values) == 1).all()
        if not is_index:
            return tuple(map(str, np.char.decode(values) if values.dtype.kind == "S" else values))
    descriptions = array.attributes.get("long_name")  # rioxarray lists one for each band.
    if isinstance(descriptions, list | tuple) and len(descriptions) == band_count:
        return tuple(str(description or "") for description in descriptions)
    return ()


def _fit_spacing(coordinates: Mapping[str, Coordinate]) -> dict[str, Spacing]:
    """Return the spacing of each evenly spaced coordinate in a microscopy unit."""
    spacing = {}
    for name, coordinate in coordinates.items():
        unit = str(coordinate.attributes.get("units"))
        if is_microscopy_unit(unit) and (grid := fit_regular_grid(coordinate.values)):
            spacing[name] = Spacing(grid[1], get_unit_name(unit), float(coordinate.values[0]))
    return spacing
