"""Fixed-point conversion between sRGB and CIELAB (D65) or Oklab (Ottosson, 2020).

This module calls neither libm nor BLAS, whose low-order bits differ between processors.
"""

import functools
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import as_kernel_input
from kmeans_dask.kernels.perceptual import COLOR_BATCH_SIZE, convert_colors


class _ColorModel(NamedTuple):
    """A colour space that is a matrix, a cube root and another matrix, applied to linear sRGB."""

    response_matrix: Array
    """Maps linear sRGB to three responses (XYZ or LMS), which are 1 for white."""
    linear_segment: Array
    """The response below which a line replaces the cube root, its slope, and the root's offset."""
    opponent_matrix: Array
    """Maps the responses' roots to lightness, which is 1 for white, and two opponent axes."""
    fixed_point_scale: int
    """Lightness units per pixel level: the largest for which 8-bit features fit in int16."""


_SRGB_TO_XYZ = np.array(
    [
        [0.4124564, 0.3575761, 0.1804375],
        [0.2126729, 0.7151522, 0.0721750],
        [0.0193339, 0.1191920, 0.9503041],
    ]
)
_COLOR_MODELS = {
    "lab": _ColorModel(
        response_matrix=_SRGB_TO_XYZ / _SRGB_TO_XYZ.sum(axis=1, keepdims=True),
        linear_segment=np.array([216 / 24389, 841 / 108, 4 / 29]),
        opponent_matrix=np.array([[0, 1.16, 0], [5, -5, 0], [0, 2, -2]]),
        fixed_point_scale=118,
    ),
    "oklab": _ColorModel(
        response_matrix=np.array(
            [
                [0.4122214708, 0.5363325363, 0.0514459929],
                [0.2119034982, 0.6806995451, 0.1073969566],
                [0.0883024619, 0.2817188376, 0.6299787005],
            ]
        ),
        linear_segment=np.zeros(3),
        opponent_matrix=np.array(
            [
                [0.2104542553, 0.7936177850, -0.0040720468],
                [1.9779984951, -2.4285922050, 0.4505937099],
                [0.0259040371, 0.7827717662, -0.8086757660],
            ]
        ),
        fixed_point_scale=128,
    ),
}


def get_unit_length(peak: int, space_name: str) -> float:
    """Return the feature distance that is 1 in the space's usual units: white is 100, or 1."""
    white_lightness = 100 if space_name == "lab" else 1
    return _COLOR_MODELS[space_name].fixed_point_scale * peak / white_lightness


def encode_srgb(values: Array, peak: int, space_name: str) -> Array:
    """Convert (n, 3) sRGB or (n, 1) grey `values` in [0, peak] to features in `space_name`.

    Integer values give integer features. Float values, such as centres, give integral floats.
    """
    if values.dtype.kind == "f":
        linear_table = _linearize_srgb(values.clip(0, peak).astype(np.float64).ravel(), peak)
        indices = np.arange(values.size, dtype=np.uint32).reshape(values.shape)
        return _compute_features(indices, linear_table, peak, space_name).astype(np.float64)
    if values.shape[1] == 1:
        return _get_grey_feature_table(peak, space_name).take(values)
    return _compute_features(values, _get_linear_table(peak), peak, space_name)


def decode_srgb(features: Array, peak: int, space_name: str) -> Array:
    """Invert `encode_srgb`, and return float values that are clipped to the sRGB gamut."""
    model, band_count = _COLOR_MODELS[space_name], features.shape[1]
    threshold, slope, offset = model.linear_segment
    coordinates = np.pad(features / (model.fixed_point_scale * peak), ((0, 0), (0, 3 - band_count)))
    nonlinear_responses = _solve_linear_system(model.opponent_matrix, coordinates)
    roots = nonlinear_responses + offset
    responses = roots * roots * roots
    if slope:
        responses = np.where(responses > threshold, responses, nonlinear_responses / slope)
    linear = _solve_linear_system(model.response_matrix, responses)[:, :band_count].clip(0, 1)
    power = _compute_root(linear * np.sqrt(np.sqrt(linear)), 3)  # linear^(1 / 2.4)
    signal = np.where(linear > 0.04045 / 12.92, power + 0.055 * (power - 1), 12.92 * linear)
    values = peak * signal
    # Undo the rounding of the features, so that a cluster of one colour decodes to that colour.
    rounded_values = np.rint(values)
    is_exact = encode_srgb(rounded_values, peak, space_name) == features
    decoded: Array = np.where(is_exact.all(axis=1, keepdims=True), rounded_values, values)
    return decoded


def _compute_features(indices: Array, linear_table: Array, peak: int, space_name: str) -> Array:
    """Return the features of the colours whose linear values are `linear_table[indices]`."""
    model, (color_count, band_count) = _COLOR_MODELS[space_name], indices.shape
    float_dtype, integer_dtype = (np.float32, np.int16) if peak == 255 else (np.float64, np.int32)
    opponent_matrix = model.opponent_matrix * (model.fixed_point_scale * peak)
    features = np.empty((color_count, 3), integer_dtype)
    convert_colors(
        as_kernel_input(np.broadcast_to(indices, (color_count, 3))).ravel(),
        linear_table.astype(float_dtype, copy=False),
        model.response_matrix.astype(float_dtype, copy=False),
        model.linear_segment.astype(float_dtype, copy=False),
        opponent_matrix.astype(float_dtype, copy=False),
        np.empty(3 * COLOR_BATCH_SIZE, float_dtype),
        features.ravel(),
    )
    return np.ascontiguousarray(features[:, :band_count])


@functools.cache
def _get_grey_feature_table(peak: int, space_name: str) -> Array:
    levels = np.arange(peak + 1, dtype=np.uint32)[:, None]
    return _compute_features(levels, _get_linear_table(peak), peak, space_name).ravel()


@functools.cache
def _get_linear_table(peak: int) -> Array:
    return _linearize_srgb(np.arange(peak + 1.0), peak)


def _linearize_srgb(values: Array, peak: int) -> Array:
    """Apply the sRGB transfer function (IEC 61966-2-1) to `values` in [0, peak]."""
    signal = values / peak
    base = (signal + 0.055) / 1.055
    square = base * base
    return np.where(signal > 0.04045, square * _compute_root(square, 5), signal / 12.92)


def _compute_root(values: Array, degree: int) -> Array:
    """Return the roots of `values` by Newton's method, starting at the next power of two."""
    roots: Array = np.ldexp(1.0, -(-np.frexp(values)[1] // degree))
    for _ in range(9):
        power = functools.reduce(np.multiply, [roots] * (degree - 1))
        roots = roots + (values / power - roots) / degree
    return roots


def _solve_linear_system(matrix: Array, rows: Array) -> Array:
    """Solve `matrix @ x = row` for each of `rows`, by Cramer's rule."""
    cofactors = np.cross(matrix[[1, 2, 0]], matrix[[2, 0, 1]])
    determinant = (matrix[0] * cofactors[0]).sum()
    solutions: Array = (rows[:, :, None] * cofactors).sum(axis=1) / determinant
    return solutions
