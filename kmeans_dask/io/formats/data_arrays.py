"""The xarray dimensions and coordinates of a raster. `io.labeled` reads them back."""

import json
from typing import Any

import numpy as np
import xarray as xr

from kmeans_dask.io.formats.zarr.writing.coordinates import (
    make_axis_coordinates,
    make_crs_attributes,
)
from kmeans_dask.io.labeled.band_stacking import UNIT_DIMENSION
from kmeans_dask.io.labeled.georeference import PIXEL_POSITION_ATTRIBUTES
from kmeans_dask.io.metadata import Coordinate
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import ReadOptions


def make_data_array(
    page: Raster, values: Any, options: ReadOptions, *, is_physical: bool
) -> xr.DataArray:
    """Label the bands-last `values` of `page`, and move the bands before the rows as in rioxarray.

    Unless `is_physical`, the no-data value, scale and offset of each band are coordinates. As
    attributes, xarray would copy them to every result of arithmetic.
    """
    metadata, band_count = page.metadata, values.shape[-1]
    band_dimension = "channel" if "band" in page.axes else "band"
    band_values: dict[str, Any] = {band_dimension: _make_band_labels(page, options)[:band_count]}
    if not is_physical and any(metadata.band_nodata):
        band_values["nodata"] = [(*nodata, np.nan)[0] for nodata in metadata.band_nodata]
    if not is_physical and metadata.is_scaled:
        band_values["scale_factor"], band_values["add_offset"] = get_band_scaling(page, band_count)
    coordinates = {name: (band_dimension, labels) for name, labels in band_values.items()}
    array = xr.DataArray(values, coordinates, (*page.axes, band_dimension))
    array = array.assign_coords(_make_grid_coordinates(page) | make_grid_mapping(page))
    array.name = None  # xarray takes the name of the Dask layer.
    if metadata.geo:
        array.encoding["grid_mapping"] = "spatial_ref"
    return array.transpose(*page.axes[:-2], band_dimension, *page.axes[-2:])


def make_pixel_array(template: xr.DataArray, page: Raster, values: Any, name: str) -> xr.DataArray:
    """Label `values`, one for each pixel of `page`, like the `template` that `page` wraps."""
    dimensions = {str(dimension): dimension for dimension in template.dims}
    page_dimensions = [dimensions[axis] for axis in page.axes]
    coordinates = template.coords.to_dataset().drop_dims(
        set(template.dims) - set(page_dimensions), errors="ignore"
    )
    band_names = ("band", "nodata", "scale_factor", "add_offset")  # Scalars, for a single band.
    coordinates = coordinates.drop_vars(set(band_names) - set(page.axes), errors="ignore")
    array = xr.DataArray(values, coordinates.coords, page_dimensions, name)
    if page.metadata.geo:  # The CRS may have been in attributes, or in a data variable.
        if "spatial_ref" not in array.coords:
            array = array.assign_coords(make_grid_mapping(page))
        array.encoding["grid_mapping"] = "spatial_ref"
    array = array.isel({UNIT_DIMENSION: 0}, missing_dims="ignore")
    return array.transpose(*template.dims, missing_dims="ignore")


def make_grid_mapping(page: Raster) -> dict[str, Any]:
    """Return the scalar coordinate with the CRS of `page`, which arithmetic preserves."""
    if not page.metadata.geo:
        return {}
    attributes, _ = make_crs_attributes(page.metadata.geo, page.name)
    if "geotiff_tags" in attributes:  # NetCDF cannot store a dictionary.
        attributes["geotiff_tags"] = json.dumps(attributes["geotiff_tags"])
    return {"spatial_ref": xr.Variable((), 0, attributes)}


def get_band_scaling(page: Raster, band_count: int) -> tuple[list[float], list[float]]:
    """Return the scale and the offset of each of the first `band_count` bands."""
    scales, offsets = page.metadata.scales, page.metadata.offsets
    return [*scales, *[1.0] * band_count][:band_count], [*offsets, *[0.0] * band_count][:band_count]


def _make_band_labels(page: Raster, options: ReadOptions) -> list[Any]:
    """Return the band names if they are distinct, and otherwise the band numbers in the input."""
    numbers: list[Any] = [*range(1, page.format.bands + 1)]
    if len(set(options.bands)) == len(numbers) and all(isinstance(b, int) for b in options.bands):
        numbers = list(options.bands)
    names = dict(enumerate(page.metadata.band_names))
    labels = [names.get(index) or str(number) for index, number in enumerate(numbers)]
    return labels if any(names.values()) and len(set(labels)) == len(labels) else numbers


def _make_grid_coordinates(page: Raster) -> dict[str, Any]:
    coordinates = make_axis_coordinates(page)
    if page.metadata.geo:
        # A rotated grid and control points refer to pixel positions, which a crop must preserve.
        for axis, length in zip(page.axes[-2:], page.shape[-2:], strict=True):
            positions = Coordinate(np.arange(length) + 0.5, PIXEL_POSITION_ATTRIBUTES)
            coordinates.setdefault(axis, positions)
    return {name: _decode_times(name, coordinate) for name, coordinate in coordinates.items()}


def _decode_times(name: str, coordinate: Coordinate) -> Any:
    variable = xr.Variable(name, coordinate.values, coordinate.attributes)
    try:
        return xr.decode_cf(xr.Dataset(coords={name: variable}), decode_coords=False)[name].variable
    except ValueError:  # A unit such as "months since 2000", which has no fixed length.
        return variable
