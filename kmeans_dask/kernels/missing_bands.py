"""Points that have NaN in their missing bands: their extraction and their assignment step."""

import numpy as np

from kmeans_dask.kernels.jit import jit_kernel
from kmeans_dask.kernels.nearest import Array
from kmeans_dask.kernels.simd import (
    LANE_COUNT,
    absolute,
    broadcast,
    load,
    multiply_add,
    store,
    where_less,
)


@jit_kernel
def copy_valid_bands(
    values: Array, valid: Array, min_bands: int, compact: bool, result: Array, is_selected: Array
) -> int:
    """Copy `values` to `result`, with NaN where they are not `valid` or not finite.

    A row is selected if it has `min_bands` valid bands. With `compact`, only those rows are
    copied. Return the number of copied rows.
    """
    row_count, nan = np.uint64(0), result.dtype.type(np.nan)
    for row in range(np.uint64(len(values))):
        valid_count = 0
        for band in range(np.uint64(result.shape[1])):
            value = result.dtype.type(values[row, band])
            is_valid = valid[row, band] & (value - value == 0)
            result[row_count, band] = value if is_valid else nan
            valid_count += is_valid
        is_selected[row] = valid_count >= min_bands
        row_count += np.uint64(valid_count >= min_bands or not compact)
    return int(row_count)


@jit_kernel
def label_by_valid_bands(
    features: Array,
    scaled_centers: Array,
    scale: Array,
    l1: bool,
    columns: Array,
    column_mask: Array,
    labels: Array,
    distances: Array,
) -> None:
    """Find each point's nearest centre and its distance, both over the point's valid bands.

    `columns` and `column_mask` are buffers of shape (n_bands, LANE_COUNT). `labels` and `distances`
    are padded to a multiple of `LANE_COUNT`.
    """
    point_count, band_count = features.shape
    zero, one = broadcast(0, scale), broadcast(1, scale)
    for start in range(0, point_count, LANE_COUNT):
        for lane in range(min(LANE_COUNT, point_count - start)):
            for band in range(band_count):
                columns[band, lane] = features[start + lane, band]
        for band in range(band_count):
            values = load(columns, band * LANE_COUNT, scale) * broadcast(scale[band], scale)
            magnitudes, minus_one = absolute(values), zero - one  # NaN compares false.
            store(column_mask, band * LANE_COUNT, where_less(minus_one, magnitudes, one, zero))
            store(columns, band * LANE_COUNT, where_less(minus_one, magnitudes, values, zero))
        min_distances, nearest = broadcast(np.inf, scale), zero
        for label in range(len(scaled_centers)):
            total = zero
            for band in range(band_count):
                difference = multiply_add(
                    load(column_mask, band * LANE_COUNT, scale),
                    broadcast(-scaled_centers[label, band], scale),
                    load(columns, band * LANE_COUNT, scale),
                )
                if l1:
                    total = total + absolute(difference)
                else:
                    total = multiply_add(difference, difference, total)
            nearest = where_less(total, min_distances, broadcast(label, scale), nearest)
            min_distances = where_less(total, min_distances, total, min_distances)
        store(labels, start, nearest)
        store(distances, start, min_distances)


@jit_kernel
def accumulate_valid_bands(
    values: Array,
    labels: Array,
    centers: Array,
    sums: Array,
    missing_counts: Array,
    squared_errors: Array,
) -> None:
    """Add each valid value and its squared error, or count a NaN, by its label and band."""
    for point in range(np.uint64(len(values))):
        label = labels[point]
        for band in range(np.uint64(values.shape[1])):
            value = np.float64(values[point, band])
            if value == value:
                error = value - centers[label, band]
                sums[label, band] += value
                squared_errors[label, band] += error * error
            else:
                missing_counts[label, band] += 1
