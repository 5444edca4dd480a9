"""Gaussian smoothing that ignores no data: normalized convolution (Knutsson and Westin, 1993)."""

import numpy as np

from kmeans_dask.core.pixels import Array, Window, get_window_shape
from kmeans_dask.kernels.preprocessing import correlate_plane
from kmeans_dask.kernels.simd import LANE_COUNT

_STRIP_SAMPLE_COUNT = 2**18  # The buffers of a strip stay in the CPU's cache.


def smooth_window(
    values: Array, valid: Array, crop: Window, sigma: float, radius: int, step: float
) -> Array:
    """Return the Gaussian-weighted mean of the valid neighbours of each of `values[crop]`.

    `valid` has a band axis, which may have length 1. Positions outside `values` are not valid. The
    means are floats that are multiples of `step`, unless it is 0, and NaN where `valid` is false.
    """
    dtype = np.result_type(values.dtype, np.float32)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps = (taps / taps.sum()).astype(dtype)
    (rows, columns), values, valid = crop[-2:], values[crop[:-2]], valid[crop[:-2]]
    result = np.empty((*get_window_shape(crop), values.shape[-1]), dtype)
    strip_height = max(_STRIP_SAMPLE_COUNT // (values.shape[-2] * values.shape[-1]), 8 * radius, 1)
    for plane in np.ndindex(values.shape[:-3]):
        for top in range(rows.start, rows.stop, strip_height):
            strip = slice(top, min(top + strip_height, rows.stop)), columns
            means = result[plane][top - rows.start :][:strip_height]
            weights = _sum_weights(valid[plane], strip, taps)
            if (
                weights.shape[-1] != means.shape[-1]
            ):  # Broadcasting along a short last axis is slow.
                weights = weights.repeat(means.shape[-1], axis=-1)
            np.divide(_correlate_strip(values[plane], valid[plane], strip, taps), weights, means)
            if step:
                np.multiply(np.rint(np.divide(means, step, means), means), step, means)
    return result


def _sum_weights(valid: Array, strip: Window, taps: Array) -> Array:
    """Return the weight of the valid neighbours in `strip`: one row if all rows are equal."""
    (rows, columns), radius = strip, len(taps) // 2
    is_interior = radius <= rows.start and rows.stop + radius <= len(valid)
    if is_interior and valid[rows.start - radius : rows.stop + radius].all():
        strip = slice(rows.start, rows.start + 1), columns
    weights = _correlate_strip(valid, None, strip, taps)
    np.copyto(weights, np.nan, where=~valid[strip])
    return weights


def _correlate_strip(plane: Array, valid: Array | None, strip: Window, taps: Array) -> Array:
    """Correlate the window `strip` of `plane` with `taps`. Invalid and outside values are 0."""
    radius, band_count = len(taps) // 2, plane.shape[-1]
    height, width = get_window_shape(strip)
    row_length, halo_length = (
        -(-pixel_count * band_count // LANE_COUNT) * LANE_COUNT
        for pixel_count in (width, 2 * radius)
    )
    padded = np.zeros((height + 2 * radius, row_length + halo_length), taps.dtype)
    halo = tuple(slice(max(axis.start - radius, 0), axis.stop + radius) for axis in strip)
    top, left = (max(radius - axis.start, 0) for axis in strip)
    source = plane[halo]
    target = padded[top:, left * band_count :][: len(source), : source[0].size]
    target = target.reshape(source.shape, copy=False)
    target[:] = source
    if valid is not None and not valid[halo].all():
        np.copyto(target, 0, where=~valid[halo])
    result = np.empty((height, row_length), taps.dtype)
    correlate_plane(padded, taps, band_count, np.empty_like(padded[0]), result)
    return result[:, : width * band_count].reshape(height, width, band_count)
