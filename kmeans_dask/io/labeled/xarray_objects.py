"""Descriptions of xarray objects, which are duck-typed so that xarray is not imported."""

from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.io.labeled.description import (
    AuxiliaryGrid,
    LabeledArray,
    get_auxiliary_names,
    get_declared_role,
    get_grid_mapping_names,
)
from kmeans_dask.io.metadata import Coordinate


def list_image_names(dataset: Any) -> list[str]:
    """Return the numeric variables of two or more axes that are not coordinates or bounds."""
    auxiliary_names = {
        name for item in dataset.variables.values() for name in get_auxiliary_names(item.attrs)
    }
    return [
        str(name)
        for name, variable in dataset.data_vars.items()
        if variable.ndim >= 2 and variable.dtype.kind in "biuf" and name not in auxiliary_names
    ]


def describe_variable(dataset: Any, name: Any) -> LabeledArray:
    """Describe the variable `name` of a Dataset, which may hold its grid mapping."""
    return replace(
        _describe_array(dataset[name], dataset.variables), group_attributes=dataset.attrs
    )


def describe_data_array(array: Any) -> LabeledArray:
    """Describe a DataArray, without computing its values."""
    description = _describe_array(array, array.coords)
    # `dataset[name]` keeps the attribute but not the variable, so its absence is not an error.
    return replace(description, grid_mapping=description.grid_mapping or {})


def _describe_array(array: Any, variables: Any) -> LabeledArray:
    coordinates, auxiliary_grids = {}, []
    for name, variable in array.coords.variables.items():
        dimensions = tuple(map(str, variable.dims))
        if variable.ndim == 2:
            auxiliary_grids.append(AuxiliaryGrid(dimensions, variable.attrs, variable.__getitem__))
        elif variable.ndim == 1 and (name in variable.dims or variable.dims[0] not in array.coords):
            coordinate = Coordinate(np.asarray(variable), dict(variable.attrs))
            if name in variable.dims or get_declared_role(coordinate):
                coordinates[dimensions[0]] = coordinate
    mapping_names = get_grid_mapping_names({**array.encoding, **array.attrs})
    return LabeledArray(
        shape=array.shape,
        dtype=array.dtype,
        dimension_names=tuple(map(str, array.dims)),
        attributes=array.attrs,
        coordinates=coordinates,
        auxiliary_grids=auxiliary_grids,
        grid_mapping=next(
            (variables[key].attrs for key in mapping_names if key in variables), None
        ),
        encoding=array.encoding,
    )
