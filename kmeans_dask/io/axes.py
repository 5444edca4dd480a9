"""Inference of the band axis, the y and x axes, and the leading axes of an array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kmeans_dask.core.pixels import Shape, Window
from kmeans_dask.errors import InputError

type AxisRole = Literal["band", "y", "x", "time", "depth"]

_NAMES_BY_ROLE: dict[AxisRole, str] = {
    "band": "c ch channel channels band bands rgb rgba color colour s samples wavelength variable "
    "feature features component components",
    "y": "y lat latitude rlat northing row rows line lines",
    "x": "x lon long longitude rlon easting col cols column columns",
    "time": "t time times date year month day step frame frames",
    "depth": "z depth altitude lev level plev plane planes slice slices page pages",
}
_ROLES_BY_NAME = {name: role for role, names in _NAMES_BY_ROLE.items() for name in names.split()}
_MAX_INFERRED_BAND_COUNT = 4
"""The longest unnamed last axis of a 3-D array that is assumed to be the band axis."""


class AxisError(InputError, ValueError):
    """The roles of an array's axes are ambiguous or invalid."""


@dataclass(frozen=True)
class AxisLayout:
    """The mapping from an array's stored axes to (*leading, y, x, bands)."""

    order: tuple[int, ...]
    """The stored index of each leading axis, then of y and x."""
    band_axis: int | None
    names: tuple[str, ...]
    """The name of each axis in `order`."""

    def reorder_shape(self, stored_shape: Sequence[int]) -> Shape:
        """Convert an array shape or a chunk shape to (*leading, y, x)."""
        return tuple(stored_shape[axis] for axis in self.order)

    def get_band_count(self, stored_shape: Shape) -> int:
        return 1 if self.band_axis is None else stored_shape[self.band_axis]

    def get_selection(self, window: Window, band_count: int) -> Window:
        """Return the slices of the stored array that select all bands of `window`."""
        slices = dict(zip(self.order, window, strict=True))
        ndim = len(self.order) + (self.band_axis is not None)
        return tuple(slices.get(axis, slice(0, band_count)) for axis in range(ndim))

    def to_bands_last(self, array: Any) -> Any:
        """Return a (*leading, y, x, bands) view of a stored NumPy or Dask `array`."""
        if self.band_axis is None:
            return array.transpose(self.order)[..., None]
        return array.transpose((*self.order, self.band_axis))

    def to_stored_order(self, array: Any) -> Any:
        """Invert `to_bands_last`."""
        if self.band_axis is None:
            return array[..., 0].transpose(np.argsort(self.order).tolist())
        return array.transpose(np.argsort((*self.order, self.band_axis)).tolist())


def get_axis_role(name: str | None) -> AxisRole | None:
    """Return the conventional role of an axis called `name`."""
    return _ROLES_BY_NAME.get(name.lower()) if name else None


def infer_axis_layout(
    source: str,
    shape: Shape,
    channel_axis: int | str | None = None,
    names: Sequence[str | None] | None = None,
    declared_roles: Sequence[AxisRole | None] | None = None,
) -> AxisLayout:
    """Infer the layout of the array called `source`, or raise `AxisError`.

    `channel_axis` takes precedence over `declared_roles`, and those over `names`.
    """
    if len(shape) < 2 or 0 in shape:
        raise AxisError(f"{source} has shape {shape}, but an image needs rows and columns.")
    unknown = [None] * len(shape)
    names = names or unknown
    roles = [
        role or get_axis_role(name)
        for role, name in zip(declared_roles or unknown, names, strict=True)
    ]
    if channel_axis is None:
        band_axis = _infer_band_axis(source, shape, names, roles)
    else:
        band_axis = _parse_channel_axis(source, shape, names, channel_axis)
    order = _move_yx_last([axis for axis in range(len(shape)) if axis != band_axis], roles)
    default_names = [*(f"axis_{axis}" for axis in order[:-2]), "y", "x"]
    axis_names = (names[axis] or name for axis, name in zip(order, default_names, strict=True))
    return AxisLayout(order, band_axis, tuple(axis_names))


def _infer_band_axis(
    source: str, shape: Shape, names: Sequence[str | None], roles: Sequence[AxisRole | None]
) -> int | None:
    if len(shape) == 2 and "band" not in roles:
        return None
    candidates = [axis for axis, role in enumerate(roles) if role == "band"]
    candidates = [axis for axis in candidates if shape[axis] > 1] or candidates[:1]
    if len(candidates) == 1 and len(shape) > 2:
        return candidates[0]
    if not candidates:
        if len(shape) == 3 and roles[-1] is None and shape[-1] <= _MAX_INFERRED_BAND_COUNT:
            return 2
        leading_axes = _move_yx_last(range(len(shape)), roles)[:-2]
        has_yx = "y" in roles and "x" in roles
        if all(roles[axis] or (has_yx and shape[axis] == 1) for axis in leading_axes):
            return None
    raise AxisError(
        f"{source} has {_format_axes(shape, names)}, so its band axis is ambiguous. "
        "Set `channel_axis` to the index or name of the band axis, or to 'none'."
    )


def _parse_channel_axis(
    source: str, shape: Shape, names: Sequence[str | None], channel_axis: int | str
) -> int | None:
    if isinstance(channel_axis, str) and channel_axis.lower() == "none":
        return None
    if len(shape) > 2:
        if channel_axis in names:
            return list(names).index(str(channel_axis))
        for axis in range(-len(shape), len(shape)):
            if str(channel_axis) == str(axis):
                return axis % len(shape)
    raise AxisError(
        f"{source} has {_format_axes(shape, names)}, so axis {channel_axis!r} cannot be the band "
        "axis. Set `channel_axis` to the zero-based index or the name of an axis other than the "
        "rows and columns, or to 'none'."
    )


def _move_yx_last(axes: Sequence[int], roles: Sequence[AxisRole | None]) -> tuple[int, ...]:
    # If no axis has the role y or x, the last axes without a role are used.
    ranked_axes = sorted(axes, key=lambda axis: (roles[axis] in ("y", "x"), roles[axis] is None))
    first, second = sorted(ranked_axes[-2:])
    is_transposed = roles[first] == "x" or roles[second] == "y"
    yx_axes = (second, first) if is_transposed else (first, second)
    return (*(axis for axis in axes if axis not in yx_axes), *yx_axes)


def _format_axes(shape: Shape, names: Sequence[str | None]) -> str:
    if not any(names):
        return f"shape {shape}"
    return f"axes ({', '.join(f'{name}: {size}' for name, size in zip(names, shape, strict=True))})"
