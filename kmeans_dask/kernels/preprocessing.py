"""Separable filtering and normalization. The result for a pixel is independent of its position."""

import math

import numpy as np

from kmeans_dask.kernels.jit import StaticLength, jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import Array
from kmeans_dask.kernels.simd import LANE_COUNT, broadcast, load, multiply_add, store


@jit_inline
def _correlate_row(source: Array, start: int, stride: int, taps: Array, row: Array) -> None:
    for offset in range(0, len(row), LANE_COUNT):
        total = broadcast(0, taps)
        for tap in range(len(taps)):
            samples = load(source, start + offset + tap * stride, taps)
            total = multiply_add(broadcast(taps[tap], taps), samples, total)
        store(row, offset, total)


@jit_kernel
def correlate_plane(
    padded: Array, taps: Array, band_count: int, row_buffer: Array, result: Array
) -> None:
    """Correlate the rows of interleaved bands in `padded` with `taps`, along y and then along x.

    All row lengths are multiples of `LANE_COUNT`. `padded` exceeds `result` by at least
    `len(taps) - 1` pixels along both axes, and `row_buffer` is as long as its rows.
    """
    row_length = padded.shape[1]
    for y in range(len(result)):
        _correlate_row(padded, y * row_length, row_length, taps, row_buffer)
        _correlate_row(row_buffer, 0, band_count, taps, result[y])


@jit_kernel
def normalize_rows(
    values: Array,
    static_bands: StaticLength,
    scales: Array,
    offsets: Array,
    l1: bool,
    step_count: float,
    result: Array,
) -> None:
    """Scale each row of `values * scales + offsets` to norm 1, in multiples of 1 / `step_count`.

    A zero row stays zero. NaN stays NaN, and adds the mean of the other terms to the norm.
    """
    band_count = len(static_bands) or values.shape[1]
    step = 1 / step_count
    for row in range(len(values)):
        total, valid_count = 0.0, 0
        for band in range(band_count):
            value = values[row, band] * scales[band] + offsets[band]
            if value == value:
                total += abs(value) if l1 else value * value
                valid_count += 1
        if valid_count < band_count:
            total *= band_count / valid_count
        factor = step_count / (total if l1 else math.sqrt(total)) if total > 0 else 0.0
        for band in range(band_count):
            value = values[row, band] * scales[band] + offsets[band]
            result[row, band] = np.rint(value * factor) * step
