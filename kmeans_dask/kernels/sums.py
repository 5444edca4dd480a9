"""Partial sums, computed in the dtype of the accumulator array (int64 or float64).

An empty `weights` array gives every point a weight of 1.
"""

import numpy as np

from kmeans_dask.kernels.jit import StaticLength, jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import Array
from kmeans_dask.kernels.simd import (
    CACHE_LINE_BYTES,
    LANE_COUNT,
    broadcast,
    compare_less_mask,
    count_trailing_zeros,
    load,
    multiply_add,
    prefetch,
    store,
    where_less,
)

# Adjacent points often share a label. Interleaving several segments of the input breaks the
# dependency chain between their additions.
_SEGMENT_COUNT = 4
_ROWS_PER_BATCH = 32
_BLOCKS_PER_RANGE_BATCH = 4
_ROWS_PER_FLUSH = 2**15  # This many 16-bit values cannot overflow int32.


@jit_inline
def _prefetch_vector(values: Array, offset: int) -> None:
    for line in range(max(LANE_COUNT * values.itemsize // CACHE_LINE_BYTES, 1)):
        prefetch(values, offset + line * (CACHE_LINE_BYTES // values.itemsize))


@jit_kernel
def accumulate_sums(
    values: Array, weights: Array, labels: Array, static_bands: StaticLength, sums: Array
) -> None:
    """Add each point to the row of `sums` for its label: the band sums, then the weight."""
    band_count = np.uint64(len(static_bands) or values.shape[1])
    sum_type = sums.dtype.type
    point_count = np.uint64(len(values))
    segment_length = (point_count + np.uint64(_SEGMENT_COUNT - 1)) // np.uint64(_SEGMENT_COUNT)
    for index in range(segment_length):
        for segment in range(np.uint64(_SEGMENT_COUNT)):
            point = segment * segment_length + index
            if point < point_count:
                offset = labels[point] * (band_count + np.uint64(1))
                weight = sum_type(weights[point]) if len(weights) else sum_type(1)
                for band in range(band_count):
                    sums.flat[offset + band] += weight * sum_type(
                        values.flat[point * band_count + band]
                    )
                sums.flat[offset + band_count] += weight


@jit_kernel
def accumulate_short_integers(
    values: Array, row_count: int, labels: Array, buffer: Array, sums: Array, squares: Array
) -> None:
    """Add unweighted rows of at most 16 bits to `sums` by label, and their squares to `squares`.

    `buffer` is int32 and zeroed, with one row for each cluster and two for the squares. Its rows
    are padded to a multiple of `LANE_COUNT`, and as many elements are read from each of the first
    `row_count` rows of `values`.
    """
    band_count, stride = values.shape[1], buffer.shape[1]
    total_offset, high_offset = len(sums) * stride, (len(sums) + 1) * stride
    for start in range(0, row_count, _ROWS_PER_BATCH):
        stop = min(start + _ROWS_PER_BATCH, row_count)
        for band in range(0, band_count, LANE_COUNT):
            # The total of the squares wraps around, and that of their high halves recovers it.
            total = load(buffer, total_offset + band, buffer)
            high = load(buffer, high_offset + band, buffer)
            for row in range(start, stop):
                _prefetch_vector(values, (row + _ROWS_PER_BATCH) * band_count + band)
                vector = load(values, row * band_count + band, buffer)
                offset = labels[np.uint64(row)] * stride + band
                store(buffer, offset, load(buffer, offset, buffer) + vector)
                square = vector * vector
                total, high = total + square, high + (square >> broadcast(16, buffer))
            store(buffer, total_offset + band, total)
            store(buffer, high_offset + band, high)
        for row in range(np.uint64(start), np.uint64(stop)):
            sums[labels[row], np.uint64(band_count)] += 1
        if stop % _ROWS_PER_FLUSH == 0 or stop == row_count:
            for band in range(band_count):
                high_part = np.int64(buffer[-1, band]) << 16
                squares[band] += high_part + (buffer[-2, band] - high_part & 0xFFFFFFFF)
            for label in range(len(sums)):
                for band in range(band_count):
                    sums[label, band] += buffer[label, band]
            for index in range(buffer.size):
                buffer.flat[index] = 0


@jit_kernel
def accumulate_floats(
    values: Array, row_count: int, labels: Array, centers: Array, sums: Array, squares: Array
) -> None:
    """Add unweighted rows to `sums` by label, and their squared residuals to `squares`.

    The rows of `centers`, `sums` and `squares` are padded to a multiple of `LANE_COUNT`, and as
    many elements are read from each of the first `row_count` rows of `values`.
    """
    band_count, stride = values.shape[1], len(squares)
    for start in range(0, row_count, _ROWS_PER_BATCH):
        for band in range(0, band_count, LANE_COUNT):
            total = load(squares, band, squares)
            for row in range(start, min(start + _ROWS_PER_BATCH, row_count)):
                _prefetch_vector(values, (row + _ROWS_PER_BATCH) * band_count + band)
                vector = load(values, row * band_count + band, sums)
                offset = labels[np.uint64(row)] * stride + band
                store(sums, offset, load(sums, offset, sums) + vector)
                residual = vector - load(centers, offset, centers)
                total = multiply_add(residual, residual, total)
            store(squares, band, total)


@jit_kernel
def update_sums(
    values: Array,
    weights: Array,
    old_labels: Array,
    new_labels: Array,
    static_bands: StaticLength,
    prototype: Array,
    sums: Array,
) -> None:
    """Update integer `sums` for the points whose label changed. `prototype` is float32."""
    band_count = np.uint64(len(static_bands) or values.shape[1])
    for offset in range(0, len(values), LANE_COUNT):
        old, new = load(old_labels, offset, prototype), load(new_labels, offset, prototype)
        changed_mask = compare_less_mask(old, new) | compare_less_mask(new, old)
        changed_mask &= (1 << min(len(values) - offset, LANE_COUNT)) - 1
        while changed_mask:
            point = np.uint64(offset + count_trailing_zeros(changed_mask))
            changed_mask &= changed_mask - 1
            old_offset = old_labels[point] * (band_count + np.uint64(1))
            new_offset = new_labels[point] * (band_count + np.uint64(1))
            weight = np.int64(weights[point]) if len(weights) else 1
            for band in range(band_count):
                weighted_value = weight * values.flat[point * band_count + band]
                sums.flat[old_offset + band] -= weighted_value
                sums.flat[new_offset + band] += weighted_value
            sums.flat[old_offset + band_count] -= weight
            sums.flat[new_offset + band_count] += weight


@jit_kernel
def accumulate_squares(
    values: Array, weights: Array, static_bands: StaticLength, squares: Array
) -> None:
    """Add the weighted squares of `values` to `squares`, which has one column per band.

    `squares` has several rows so that the unweighted loop vectorises. The caller sums the rows.
    """
    band_count = np.uint64(len(static_bands) or values.shape[1])
    sum_type = squares.dtype.type
    if len(weights):
        for band in range(band_count):
            total = sum_type(0)
            for point in range(np.uint64(len(values))):
                value = sum_type(values.flat[point * band_count + band])
                total += sum_type(weights[point]) * value * value
            squares[0, band] += total
        return
    for start in range(0, values.size, squares.size):
        for index in range(np.uint64(min(squares.size, values.size - start))):
            value = sum_type(values.flat[np.uint64(start) + index])
            squares.flat[index] += value * value


@jit_kernel
def accumulate_residuals(
    values: Array, weights: Array, labels: Array, centers: Array, squares: Array
) -> None:
    """Add each point's weighted squared residuals to the row of `squares` for its label."""
    for point in range(np.uint64(len(values))):
        label = labels[point]
        weight = weights[point] if len(weights) else 1.0
        for band in range(np.uint64(values.shape[1])):
            squares[label, band] += weight * (values[point, band] - centers[label, band]) ** 2


@jit_kernel
def update_range(values: Array, requires_finite: bool, low: Array, high: Array) -> bool:
    """Extend the floats `low` and `high`, of `LANE_COUNT` rows each, to all `values` but NaN.

    Returns False, and stops early, if `requires_finite` is set and a value is not finite.
    """
    zero, batch_size = broadcast(0, low), _BLOCKS_PER_RANGE_BATCH * low.size
    remainder_start = values.size - values.size % low.size
    for start in range(0, remainder_start, batch_size):
        stop, products = min(start + batch_size, remainder_start), zero
        next_offset = stop
        for offset in range(0, low.size, LANE_COUNT):
            lowest, highest = load(low, offset, low), load(high, offset, high)
            for block_start in range(start, stop, low.size):
                _prefetch_vector(values, next_offset)
                next_offset += LANE_COUNT
                vector = load(values, block_start + offset, low)
                lowest = where_less(vector, lowest, vector, lowest)
                highest = where_less(highest, vector, vector, highest)
                products = multiply_add(vector, zero, products)  # NaN if `vector` is not finite.
            store(low, offset, lowest)
            store(high, offset, highest)
        if requires_finite and compare_less_mask(products, broadcast(1, low)) != 2**LANE_COUNT - 1:
            return False
    for index in range(values.size - remainder_start):
        value = values.flat[remainder_start + index]
        if requires_finite and not np.isfinite(value):
            return False
        low.flat[index] = value if value < low.flat[index] else low.flat[index]
        high.flat[index] = value if value > high.flat[index] else high.flat[index]
    return True
