"""Conversion from sRGB to CIELAB or Oklab: a matrix, a cube root and a second matrix.

Only IEEE addition and multiplication are used, so the result is bit-identical on every CPU.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans_dask.kernels.jit import jit_inline, jit_kernel

COLOR_BATCH_SIZE = 256

# The bits of a float, read as an integer, approximate its logarithm. This constant minus a third
# of the bits of x gives the bits of x^(-1/3), with a relative error of at most 3.5%.
_INVERSE_CUBE_ROOT_BIAS = 0x54A2FA8C


@jit_kernel
def convert_colors(
    srgb_values: NDArray[Any],
    linear_table: NDArray[Any],
    input_matrix: NDArray[Any],
    curve_parameters: NDArray[Any],
    output_matrix: NDArray[Any],
    planes: NDArray[Any],
    features: NDArray[Any],
) -> None:
    """Convert `srgb_values` to rounded `features`. Both are flat, with three values per colour.

    `linear_table` maps an sRGB value to linear light. `curve_parameters` is (threshold, slope,
    offset): the curve is slope * x up to the threshold, and cbrt(x) - offset above it. `planes` is
    scratch space for one band-major batch.
    """
    threshold, slope, offset = curve_parameters[0], curve_parameters[1], curve_parameters[2]
    for start in range(0, len(srgb_values), 3 * COLOR_BATCH_SIZE):
        source, target = (
            srgb_values[start : start + 3 * COLOR_BATCH_SIZE],
            features[start : start + 3 * COLOR_BATCH_SIZE],
        )
        color_count = len(source) // 3
        for i in range(color_count):
            for band in range(3):
                planes[band * COLOR_BATCH_SIZE + i] = linear_table[source[3 * i + band]]
        _apply_matrix(input_matrix, planes, color_count)
        for band in range(3):
            for i in range(band * COLOR_BATCH_SIZE, band * COLOR_BATCH_SIZE + color_count):
                x = planes[i]
                root = _compute_cube_root(x, planes.dtype.type) - offset
                planes[i] = root if x > threshold else x * slope
        _apply_matrix(output_matrix, planes, color_count)
        for i in range(color_count):
            for band in range(3):
                target[3 * i + band] = np.int32(np.rint(planes[band * COLOR_BATCH_SIZE + i]))


@jit_inline
def _apply_matrix(matrix: NDArray[Any], planes: NDArray[Any], color_count: int) -> None:
    """Multiply each colour in `planes` by the 3 x 3 `matrix`, in place."""
    m00, m01, m02 = matrix[0, 0], matrix[0, 1], matrix[0, 2]
    m10, m11, m12 = matrix[1, 0], matrix[1, 1], matrix[1, 2]
    m20, m21, m22 = matrix[2, 0], matrix[2, 1], matrix[2, 2]
    for i in range(color_count):
        x, y, z = planes[i], planes[COLOR_BATCH_SIZE + i], planes[2 * COLOR_BATCH_SIZE + i]
        planes[i] = m00 * x + m01 * y + m02 * z
        planes[COLOR_BATCH_SIZE + i] = m10 * x + m11 * y + m12 * z
        planes[2 * COLOR_BATCH_SIZE + i] = m20 * x + m21 * y + m22 * z


@jit_inline
def _compute_cube_root(x: Any, float_type: Any) -> Any:
    """Return the cube root of `x` to nine digits.

    Runs three Newton iterations on the inverse cube root, which need no division.
    """
    third_of_bits = np.int32(np.float32(np.float32(x).view(np.int32)) * np.float32(1 / 3))
    inverse = float_type(np.int32(_INVERSE_CUBE_ROOT_BIAS - third_of_bits).view(np.float32))
    third_of_x = x * float_type(1 / 3)
    for _ in range(3):
        inverse *= float_type(4 / 3) - third_of_x * inverse * (inverse * inverse)
    return x * inverse * inverse
