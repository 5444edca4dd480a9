"""The container-independent description of a labelled array."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kmeans_dask.core.pixels import Array, Shape
from kmeans_dask.io.axes import AxisRole
from kmeans_dask.io.metadata import Coordinate

type Attributes = Mapping[str, Any]

_ROLES_BY_AXIS_ATTRIBUTE: dict[str, AxisRole] = {"X": "x", "Y": "y", "Z": "depth", "T": "time"}
_ROLES_BY_STANDARD_NAME: dict[str, AxisRole] = {
    "longitude": "x",
    "latitude": "y",
    "grid_longitude": "x",
    "grid_latitude": "y",
    "projection_x_coordinate": "x",
    "projection_y_coordinate": "y",
    "projection_x_angular_coordinate": "x",
    "projection_y_angular_coordinate": "y",
}
_UNITS_BY_ROLE: dict[AxisRole, str] = {
    "x": "degrees_east degree_east degrees_e degree_e degreese degreee",
    "y": "degrees_north degree_north degrees_n degree_n degreesn degreen",
}
_ROLES_BY_UNIT = {unit: role for role, units in _UNITS_BY_ROLE.items() for unit in units.split()}


@dataclass(frozen=True)
class AuxiliaryGrid:
    """A two-dimensional coordinate, such as the longitude of each pixel of a swath."""

    dimension_names: tuple[str | None, ...]
    attributes: Attributes
    read_values: Callable[[tuple[Array, ...]], Any]
    """Reads the stored values at the outer product of one index array per dimension."""


@dataclass(frozen=True, kw_only=True)
class LabeledArray:
    """Everything about an array other than its values, as CF and GeoZarr define it."""

    shape: Shape
    dtype: np.dtype[Any]
    dimension_names: tuple[str | None, ...]
    attributes: Attributes
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    """The one-dimensional coordinates, keyed by dimension name."""
    auxiliary_grids: Sequence[AuxiliaryGrid] = ()
    grid_mapping: Attributes | None = None
    """The attributes of the variable that `get_grid_mapping_names` names, if it exists."""
    group_attributes: Attributes = field(default_factory=dict)
    encoding: Attributes = field(default_factory=dict)
    """The attributes that xarray has already applied to the values."""


def get_declared_role(coordinate: Coordinate | None) -> AxisRole | None:
    """Return the axis role that the dtype and attributes of `coordinate` declare."""
    if coordinate is None:
        return None
    attributes = coordinate.attributes
    if coordinate.values.dtype.kind in "mM" or " since " in str(attributes.get("units")):
        return "time"
    return (
        _ROLES_BY_AXIS_ATTRIBUTE.get(str(attributes.get("axis")))
        or _ROLES_BY_STANDARD_NAME.get(str(attributes.get("standard_name")))
        or _ROLES_BY_UNIT.get(str(attributes.get("units")).lower())
        or ("depth" if attributes.get("positive") in ("up", "down") else None)
    )


def get_geographic_role(attributes: Attributes) -> AxisRole | None:
    """Return 'x' if `attributes` declare a longitude, and 'y' if they declare a latitude."""
    standard_name = str(attributes.get("standard_name"))
    if standard_name in ("longitude", "latitude"):
        return _ROLES_BY_STANDARD_NAME[standard_name]
    return _ROLES_BY_UNIT.get(str(attributes.get("units")).lower())


def get_grid_mapping_names(attributes: Attributes) -> list[str]:
    """Return the names of the variables that may hold the CRS, in order of precedence."""
    declared = str(attributes.get("grid_mapping") or "")
    # The extended form is "crs_a: x y crs_b: lat lon".
    return [*filter(None, [declared.partition(":")[0].strip()]), "spatial_ref", "crs"]


def get_auxiliary_names(attributes: Attributes) -> list[str]:
    """Return the variables that `attributes` declare to be coordinates or their bounds."""
    keys = ("coordinates", "bounds", "climatology")
    return [name for key in keys for name in str(attributes.get(key, "")).split()]
