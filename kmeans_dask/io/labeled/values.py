"""The CF attributes that say what stored values mean: signedness, packing and missing data."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.io.labeled.description import Attributes, LabeledArray
from kmeans_dask.io.nodata import cast_nodata

_FILL_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")


@dataclass(frozen=True)
class MissingValues:
    """The values that mean no data. They are all read as `nodata`, so one value marks them."""

    nodata: float | None = None
    other_values: tuple[float, ...] = ()
    valid_min: float | None = None
    valid_max: float | None = None

    @classmethod
    def from_array(cls, array: LabeledArray) -> Self:
        """Combine every fill value, every missing value and the valid range of `array`."""
        dtype = get_value_dtype(array.dtype, array.attributes)
        numbers = [
            _apply_signedness(number, array.dtype, array.attributes)
            for name in _FILL_ATTRIBUTES
            for number in get_numbers(array.attributes, name)
        ]
        value_dtype = "uint8" if dtype.kind == "b" else dtype
        values = [number for number in dict.fromkeys(numbers) if cast_nodata(number, value_dtype)]
        valid_min, valid_max = _get_valid_range(array)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            valid_min = valid_min if valid_min > limits.min else -math.inf
            valid_max = valid_max if valid_max < limits.max else math.inf
            if not values and (valid_min, valid_max) != (-math.inf, math.inf):
                values = [limits.max if valid_max < math.inf else limits.min]
        return cls(
            values[0] if values else None,
            tuple(values[1:]),
            valid_min if math.isfinite(valid_min) and dtype.kind != "b" else None,
            valid_max if math.isfinite(valid_max) and dtype.kind != "b" else None,
        )

    def replace_with_nodata(self, values: Array) -> Array:
        """Return `values` with `nodata`, or else NaN, for each missing value. It is not changed."""
        masks = [values == value for value in self.other_values]
        if self.valid_min is not None:
            masks.append(values < self.valid_min)
        if self.valid_max is not None:
            masks.append(values > self.valid_max)
        for mask in masks:
            if mask.any():
                nodata = math.nan if self.nodata is None else self.nodata
                values = np.where(mask, values.dtype.type(nodata), values)
        return values


def get_value_dtype(stored_dtype: np.dtype[Any], attributes: Attributes) -> np.dtype[Any]:
    """Apply `_Unsigned`, with which NetCDF 3 declares the integer types that it lacks."""
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    is_overridden = kind and stored_dtype.kind in "iu"
    return np.dtype(f"{kind}{stored_dtype.itemsize}") if is_overridden else stored_dtype


def get_packing(attributes: Attributes) -> tuple[Array, Array] | None:
    """Return the scale and the offset, each of length 1 or one per band; None without either."""
    scale, offset = get_numbers(attributes, "scale_factor"), get_numbers(attributes, "add_offset")
    if not (scale or offset):
        return None
    return np.array(scale or [1], float), np.array(offset or [0], float)


def get_numbers(attributes: Attributes, name: str) -> list[float]:
    """Return the elements of a scalar or list attribute; none if it is absent or not numeric."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        values = np.ravel(attributes[name]).tolist()
        # `float` would round a 64-bit integer.
        return [value if isinstance(value, int) else float(value) for value in values]
    return []


def _apply_signedness(number: float, stored_dtype: np.dtype[Any], attributes: Attributes) -> float:
    dtype = get_value_dtype(stored_dtype, attributes)
    if dtype.kind == stored_dtype.kind or not (stored_values := cast_nodata(number, stored_dtype)):
        return number
    return int(stored_values[0].astype(dtype))


def _get_valid_range(array: LabeledArray) -> tuple[float, float]:
    """Return the inclusive bounds of valid values, in the units of the array's own values."""
    attributes = {**array.encoding, **array.attributes}
    bounds = get_numbers(attributes, "valid_range")
    if len(bounds) != 2:
        bounds = get_numbers(attributes, "valid_min")[:1] or [-math.inf]
        bounds += get_numbers(attributes, "valid_max")[:1] or [math.inf]
    stored_dtype = np.dtype(array.encoding.get("dtype", array.dtype))
    low, high = (_apply_signedness(bound, stored_dtype, attributes) for bound in bounds)
    if low > high:  # Such as [0, -1] for bytes that are unsigned but not declared so.
        return -math.inf, math.inf
    packing = get_packing(attributes)
    if packing is None or not (scale := float(packing[0][0])):
        return low, high
    offset = float(packing[1][0])
    is_integer = stored_dtype.kind in "iu"
    if is_integer and any(isinstance(bound, float) and math.isfinite(bound) for bound in bounds):
        # CF requires the packed type. As in netCDF-Java, floats are taken as unpacked values.
        low, high = sorted(np.rint((np.array([low, high]) - offset) / scale).tolist())
    if get_packing(array.encoding):
        margin = 0.5 if is_integer else 0  # Unpacking has rounded the values.
        low, high = sorted([(low - margin) * scale + offset, (high + margin) * scale + offset])
    return low, high
