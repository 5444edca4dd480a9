"""No-data values and validity masks. A mask of None means that every pixel is valid."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kmeans_dask.core.pixels import Array

_FLOAT_TOLERANCE = 4 * float(np.finfo(np.float32).eps)


def intersect_masks(masks: Sequence[Array | None]) -> Array | None:
    """Return the mask of the pixels that are valid in all of `masks`."""
    arrays = [mask for mask in masks if mask is not None]
    return functools.reduce(np.logical_and, arrays) if arrays else None


def union_masks(masks: Sequence[Array | None]) -> Array | None:
    """Return the mask of the pixels that are valid in any of `masks`."""
    arrays = [mask for mask in masks if mask is not None]
    return functools.reduce(np.logical_or, arrays) if len(arrays) == len(masks) else None


def stack_masks(masks: Sequence[Array | None]) -> Array | None:
    """Return one mask that has `masks` along a new last axis."""
    if all(mask is None for mask in masks):
        return None
    arrays = np.broadcast_arrays(*(True if mask is None else mask for mask in masks))
    return np.moveaxis(np.stack(arrays), 0, -1)


def cast_nodata(nodata: float | None, dtype: str | np.dtype[Any]) -> tuple[np.generic, ...]:
    """Return the finite values of `dtype` that match `nodata`; none if it is not representable."""
    dtype = np.dtype(dtype)
    if nodata is None or not math.isfinite(nodata):
        return ()
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        is_representable = nodata == int(nodata) and limits.min <= nodata <= limits.max
        return (dtype.type(int(nodata)),) if is_representable else ()
    max_value = float(np.finfo(dtype).max)
    # The dtype's extreme is a common no-data value, and is often printed with too few digits.
    if abs(nodata) > max_value and not math.isclose(abs(nodata), max_value, rel_tol=1e-5):
        return ()
    return (dtype.type(max(-max_value, min(nodata, max_value))),)


def find_valid_values(values: Array, nodata: np.generic) -> Array:
    """Return where `values` differ from `nodata`, a result of `cast_nodata`, as in GDAL's mask.

    GDAL masks a float if `abs(value - nodata) < 2 * eps * abs(value + nodata)`, with the epsilon
    of float32. Near the end of the range that sum overflows, so the extreme value matches too.
    """
    if values.dtype.kind != "f" or not nodata:
        return np.asarray(values != nodata)
    center, max_value = abs(float(nodata.item())), float(np.finfo(values.dtype).max)
    low, high = center * (1 - _FLOAT_TOLERANCE), min(center * (1 + _FLOAT_TOLERANCE), max_value)
    if center > max_value / 2:  # No measurement is this large.
        low, high = max_value / 2, max_value
    if nodata.item() < 0:
        low, high = -high, -low
    valid: Array = values < low
    valid |= values > high
    return valid


def choose_nodata_value(values: Array, preferred: float | None) -> float | None:
    """Return a value that is not in `values`, `preferred` if possible; None if all are in use."""
    preferred_values = [value.item() for value in cast_nodata(preferred, values.dtype)]
    if values.dtype.kind == "f":
        # GDAL also masks floats that are only close to the no-data value.
        return next(
            (value for value in preferred_values if not np.isclose(values, value, atol=0).any()),
            math.nan,
        )
    limits, used_values = np.iinfo(values.dtype), set(values.ravel().tolist())
    candidates = itertools.chain(preferred_values, [limits.max], range(limits.min, limits.max))
    return next((value for value in candidates if value not in used_values), None)
