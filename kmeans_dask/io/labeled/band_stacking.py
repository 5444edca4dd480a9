"""Reduction of a Dataset or a DataArray to one array whose attributes describe all of its bands."""

from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.errors import InputError
from kmeans_dask.io.axes import get_axis_role
from kmeans_dask.io.labeled.description import LabeledArray
from kmeans_dask.io.labeled.interpretation import select_variable
from kmeans_dask.io.labeled.values import MissingValues, get_packing, get_value_dtype
from kmeans_dask.io.labeled.xarray_objects import (
    describe_data_array,
    describe_variable,
    list_image_names,
)
from kmeans_dask.settings import ReadOptions

UNIT_DIMENSION = "_row"
"""The dimension of length 1 that makes an image of a list of pixels, as `DataArray.stack` gives."""

_VARIABLE_DIMENSION = "variable"
_BAND_COORDINATES = ("nodata", "scale_factor", "add_offset")
_VALUE_ATTRIBUTES = (
    "_FillValue", "missing_value", "nodata", "valid_range", "valid_min", "valid_max", "_Unsigned",
    "scale_factor", "add_offset", "long_name",
)  # fmt: skip


def is_xarray_object(value: Any) -> bool:
    """Return whether `value` is a DataArray or a Dataset."""
    return hasattr(value, "dims") and hasattr(value, "coords")


def select_data_array(source: Any, options: ReadOptions) -> tuple[Any, LabeledArray]:
    """Return the image in a DataArray or Dataset as a DataArray, with its description."""
    if not hasattr(source, "data_vars"):
        array = _apply_band_coordinates(source)
        is_named_axis = options.channel_axis is None or options.channel_axis in array.dims
        if array.ndim == 2 and is_named_axis and "band" in map(get_axis_role, map(str, array.dims)):
            array = array.expand_dims(UNIT_DIMENSION)
        return array, describe_data_array(array)
    source = _distribute_band_coordinates(source)
    names = list_image_names(source)
    keys = {str(key): key for key in source.data_vars}
    if options.variable is not None or len(names) < 2:
        key = keys[select_variable("The dataset", names, options.variable)]
        if options.bands != (str(key),):
            return source[key], describe_variable(source, key)
        names = [str(key)]
    elif options.bands and set(options.bands) <= set(names):  # The others may be on other grids.
        names = [name for name in names if name in options.bands]
    _check_stackable(source, [keys[name] for name in names], options.channel_axis)
    return _stack_variables(source, [keys[name] for name in names])


def _apply_band_coordinates(array: Any) -> Any:
    """Return `array` with the no-data values and scales that `open_image` gave to its bands.

    xarray drops the band coordinate from a combination of bands, to which they do not apply.
    """
    if not any(get_axis_role(str(name)) == "band" for name in array.coords):
        return array
    attributes = {
        name: array.coords[name].values.ravel().tolist()
        for name in _BAND_COORDINATES
        if name in array.coords and array.coords[name].ndim <= 1
    }
    if len(np.unique(attributes.get("nodata", []))) > 1:
        array = array.where(array != array.coords["nodata"])
        del attributes["nodata"]
    return array.assign_attrs(attributes)


def _distribute_band_coordinates(dataset: Any) -> Any:
    """Give each variable its element of the band coordinates that `to_dataset("band")` leaves."""
    is_split = dataset.sizes.get("band") == len(dataset.data_vars) and not any(
        "band" in variable.dims for variable in dataset.data_vars.values()
    )
    if not is_split:
        return dataset
    names = [name for name in _BAND_COORDINATES if name in dataset.coords]
    values = {name: np.broadcast_to(dataset[name], dataset.sizes["band"]) for name in names}
    variables = {
        key: variable.assign_attrs({name: values[name][index].item() for name in names})
        for index, (key, variable) in enumerate(dataset.data_vars.items())
    }
    return dataset.assign(variables).drop_dims("band")


def _check_stackable(dataset: Any, keys: list[Any], channel_axis: int | str | None) -> None:
    """Raise `InputError` unless the variables `keys` can be the bands of one image."""
    largest = max((dataset[key] for key in keys), key=lambda variable: variable.ndim)
    choices = ", ".join(map(str, keys))
    if channel_axis not in (None, _VARIABLE_DIMENSION) or any(
        get_axis_role(str(name)) == "band" and length > 1 for name, length in largest.sizes.items()
    ):
        raise InputError(
            "The variables of the dataset cannot be bands, because they have a band axis "
            f"themselves. Choose one with `variable`: {choices}."
        )
    for key in keys:
        if not set(dataset[key].dims) <= set(largest.dims):
            raise InputError(
                f"The variables {largest.name} {largest.dims} and {key} {dataset[key].dims} of the "
                f"dataset are on different grids. Select those of one grid with `bands`: {choices}."
            )


def _stack_variables(dataset: Any, keys: list[Any]) -> tuple[Any, LabeledArray]:
    """Stack the variables `keys`. One that lacks a dimension, such as time, is repeated."""
    descriptions = [describe_variable(dataset, key) for key in keys]
    missing_values = [MissingValues.from_array(description) for description in descriptions]
    nodata = missing_values[0].nodata
    has_shared_nodata = set(missing_values) == {MissingValues(nodata)}
    variables = {}
    for key, description, missing in zip(keys, descriptions, missing_values, strict=True):
        dtype = get_value_dtype(description.dtype, description.attributes)
        variable = dataset[key].astype(dtype, copy=False)
        variables[key] = variable if has_shared_nodata else _mask_missing(variable, missing)
    reference = max(descriptions, key=lambda description: len(description.shape))
    selection = dataset[keys].assign(variables)
    unit_axes = [name for name in selection.dims if get_axis_role(str(name)) == "band"]
    array = selection.squeeze(unit_axes, drop=True).to_dataarray(_VARIABLE_DIMENSION)
    order = [name for name in reference.dimension_names if name in array.dims]
    array = array.transpose(_VARIABLE_DIMENSION, *order, ...)
    array.attrs = {k: v for k, v in reference.attributes.items() if k not in _VALUE_ATTRIBUTES}
    if has_shared_nodata and nodata is not None:
        array.attrs["_FillValue"] = nodata
    packings = [get_packing(description.attributes) for description in descriptions]
    if any(packings):
        terms = np.array([packing or ([1], [0]) for packing in packings])[..., 0]
        array.attrs |= {"scale_factor": terms[:, 0], "add_offset": terms[:, 1]}
    return array, replace(
        describe_data_array(array),
        grid_mapping=reference.grid_mapping,
        group_attributes=reference.group_attributes,
    )


def _mask_missing(variable: Any, missing: MissingValues) -> Any:
    """Return `variable` with NaN for its `missing` values."""
    if missing.valid_min is not None:
        variable = variable.where(variable >= missing.valid_min)
    if missing.valid_max is not None:
        variable = variable.where(variable <= missing.valid_max)
    if missing.nodata is not None:
        variable = variable.where(~variable.isin([missing.nodata, *missing.other_values]))
    return variable
