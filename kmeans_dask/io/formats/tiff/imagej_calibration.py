"""ImageJ's non-linear calibration functions, which map stored integers to measured values."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval
from tifffile import PHOTOMETRIC

from kmeans_dask.core.pixels import Array

STRAIGHT_LINE = 0
_OPTICAL_DENSITY = 21
_NO_FUNCTION = 20
_MAX_COEFFICIENT_COUNT = 5
# By the code `cf`, a function of the stored value and the coefficients `c0`, `c1` and so on.
_FUNCTIONS: dict[int, Callable[[Array, list[float]], Any]] = {
    **dict.fromkeys((1, 2, 3), polyval),
    4: lambda x, c: c[0] * np.exp(c[1] * x),
    5: lambda x, c: c[0] * x ** c[1],
    6: lambda x, c: c[0] * np.log(c[1] * x),
    7: lambda x, c: c[3] + (c[0] - c[3]) / (1 + (x / c[2]) ** c[1]),  # Rodbard.
    8: lambda x, c: c[1] * (x - c[0]).clip(0) ** c[2] * np.exp((c[0] - x) / c[3]),  # Gamma variate.
    9: lambda x, c: c[0] + c[1] * np.log(x - c[2]),
    # NIH Image's Rodbard function is the inverse of function 7, and 0 outside its range.
    10: lambda x, c: np.where(
        (c[0] <= x) & (x < c[3]), c[2] * ((x - c[0]) / (c[3] - x)) ** (1 / c[1]), 0
    ),
    11: lambda x, c: c[0] * np.exp(-c[1] * x) + c[2],
    12: lambda x, c: c[0] + (c[1] - c[0]) * np.exp(-(((x - c[2]) / c[3]) ** 2) / 2),
    13: lambda x, c: c[0] * (1 - np.exp(-c[1] * x)) + c[2],
}


def compute_value_table(metadata: Mapping[str, Any], page: Any) -> Array | None:
    """Return the measured value of each stored integer; None without a non-linear calibration.

    A value outside the function's domain is not finite, so its pixels have no data.
    """
    code = metadata.get("cf", _NO_FUNCTION)
    is_gray_integer = page.dtype.name in ("uint8", "uint16") and page.samplesperpixel == 1
    if code in (STRAIGHT_LINE, _NO_FUNCTION) or not is_gray_integer:
        return None
    stored = np.arange(np.iinfo(page.dtype).max + 1.0)
    if code == _OPTICAL_DENSITY:
        brightness = stored[::-1] if page.photometric == PHOTOMETRIC.MINISWHITE else stored
        return np.asarray(np.log10(stored[-1] / brightness.clip(0.5)), np.float32)
    if "c0" not in metadata:  # ImageJ also ignores a function without coefficients.
        return None
    if code not in _FUNCTIONS:
        raise NotImplementedError(f"ImageJ's calibration function {code}")
    coefficients = [float(metadata.get(f"c{index}", 0)) for index in range(_MAX_COEFFICIENT_COUNT)]
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[code](stored, coefficients), np.float32)
