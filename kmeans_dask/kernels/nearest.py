"""Nearest-centre search: the distance formula, and bounding-box pruning.

Points are processed in batches of `POINT_BATCH_SIZE`. Centres that cannot be nearest to any point
in a batch's bounding box are pruned first (Kanungo et al., "An efficient k-means clustering
algorithm", 2002). Batches are compact both in a sorted histogram and along the rows of an image.

The kernels share these parameters:

- `centers`: the scaled centres, band-major, padded to a multiple of `LANE_COUNT` with copies of
  the last centre. Its dtype is the precision of every distance.
- `scale`: the factor of each band.
- `l1`: use the L1 distance, not the squared Euclidean distance.
- `batch`: scratch space of shape (bands, `BAND_STRIDE`) for scaled points.
- `bounds`: a bounding box of shape (bands, 2).
- `max_distances`, `candidates`: scratch space of `prune_centers`, with one entry per centre.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans_dask.kernels.jit import StaticLength, jit_inline, jit_kernel
from kmeans_dask.kernels.simd import (
    LANE_COUNT,
    absolute,
    broadcast,
    compare_less_mask,
    count_trailing_zeros,
    load,
    multiply_add,
    reduce_min,
    store,
    where_less,
)

type Array = NDArray[Any]
type Vector = Any
"""A SIMD vector; see `simd`."""

POINT_BATCH_SIZE = 256
BAND_STRIDE = POINT_BATCH_SIZE + 16
"""Elements between the bands of a batch. A power of two would cause cache-set conflicts."""
_ALL_LANES_MASK = 2**LANE_COUNT - 1
# Covers several float32 roundings per band, so that pruning never changes a label.
_PRUNING_MARGIN_PER_BAND = 1e-6


@jit_inline
def accumulate_distance(total: Vector, difference: Vector, l1: bool) -> Vector:
    """Add one band's term of the distance to `total`."""
    # The dot-product expansion is faster, but in float32 it loses the low digits of uint16 data.
    return total + absolute(difference) if l1 else multiply_add(difference, difference, total)


@jit_inline
def find_argmin(array: Array, length: int) -> int:
    """Return the first index of the minimum of `array[:length]`.

    `array` is padded to a multiple of `LANE_COUNT` with values not less than that minimum.
    """
    minimum = broadcast(np.inf, array)
    for offset in range(0, length, LANE_COUNT):
        vector = load(array, offset, array)
        minimum = where_less(vector, minimum, vector, minimum)
    minimum = broadcast(reduce_min(minimum), array)
    for offset in range(0, length, LANE_COUNT):
        mask = compare_less_mask(minimum, load(array, offset, array)) ^ _ALL_LANES_MASK
        if mask:
            return offset + count_trailing_zeros(mask)  # type: ignore[no-any-return]
    return 0


@jit_inline
def compute_distances(point: Array, columns: Array, offset: int, l1: bool) -> Vector:
    """Return the distances from a scaled `point` to `LANE_COUNT` band-major points at `offset`."""
    total = broadcast(0, columns)
    for band in range(len(columns)):
        vector = load(columns, band * columns.shape[1] + offset, columns)
        total = accumulate_distance(total, broadcast(point[band], columns) - vector, l1)
    return total


@jit_inline
def find_nearest_center(point: Array, centers: Array, l1: bool, distances: Array) -> int:
    """Return the label of one scaled `point`. Vectorised over centres, for serial algorithms."""
    for offset in range(0, centers.shape[1], LANE_COUNT):
        store(distances, offset, compute_distances(point, centers, offset, l1))
    return find_argmin(distances, centers.shape[1])


@jit_inline
def _compute_bound_distances(
    bounds: Array, band: int, position: Vector, l1: bool
) -> tuple[Vector, Vector]:
    """Return the distances along `band` from `position` to the lower and the upper bound."""
    zero = broadcast(0, bounds)
    return (
        accumulate_distance(zero, broadcast(bounds[band, 0], bounds) - position, l1),
        accumulate_distance(zero, broadcast(bounds[band, 1], bounds) - position, l1),
    )


@jit_inline
def prune_centers(
    bounds: Array,
    centers: Array,
    n_clusters: int,
    l1: bool,
    band_count: int,
    max_distances: Array,
    candidates: Array,
) -> int:
    """Write the centres that can be nearest to a point within `bounds` to `candidates`.

    The candidates are in ascending order. Returns their count.
    """
    stride = centers.shape[1]
    for offset in range(0, n_clusters, LANE_COUNT):
        max_distance = broadcast(0, centers)
        for band in range(band_count):
            low, high = _compute_bound_distances(
                bounds, band, load(centers, band * stride + offset, centers), l1
            )
            max_distance = max_distance + where_less(low, high, high, low)
        store(max_distances, offset, max_distance)
    reference_center = find_argmin(max_distances, n_clusters)

    margin = broadcast(_PRUNING_MARGIN_PER_BAND * (band_count + 2), centers)
    candidate_count = 0
    for offset in range(0, n_clusters, LANE_COUNT):
        # The distance to a centre minus the distance to `reference_center` is monotonic along
        # each band, so its minimum over the box is at a corner.
        min_excess = broadcast(0, centers)
        for band in range(band_count):
            low, high = _compute_bound_distances(
                bounds, band, load(centers, band * stride + offset, centers), l1
            )
            reference_low, reference_high = _compute_bound_distances(
                bounds, band, broadcast(centers[band, reference_center], centers), l1
            )
            low, high = low - reference_low, high - reference_high
            min_excess = min_excess + where_less(low, high, low, high)
        mask = (
            compare_less_mask(margin * load(max_distances, offset, max_distances), min_excess)
            ^ _ALL_LANES_MASK
        )
        mask &= (1 << min(n_clusters - offset, LANE_COUNT)) - 1
        while mask:
            candidates[candidate_count] = offset + count_trailing_zeros(mask)
            candidate_count += 1
            mask &= mask - 1
    return candidate_count


@jit_inline
def find_nearest_candidates(
    batch: Array,
    offset: int,
    centers: Array,
    candidates: Array,
    candidate_count: int,
    l1: bool,
    band_count: int,
) -> Vector:
    """Return the labels of the `LANE_COUNT` points at `offset`. Ties go to the lowest label."""
    min_distance = broadcast(np.inf, centers)
    labels = broadcast(candidates[0], centers)
    for index in range(candidate_count):
        center = candidates[np.uint64(index)]
        distance = broadcast(0, centers)
        for band in range(band_count):
            difference = load(batch, band * BAND_STRIDE + offset, batch) - broadcast(
                centers[band, center], batch
            )
            distance = accumulate_distance(distance, difference, l1)
        labels = where_less(distance, min_distance, broadcast(center, centers), labels)
        min_distance = where_less(distance, min_distance, distance, min_distance)
    return labels


@jit_inline
def _find_nearest_candidates_unrolled(
    batch: Array, offset: int, centers: Array, candidates: Array, count: int, l1: bool
) -> Vector:
    """Return the same labels as `find_nearest_candidates`, testing four candidates at a time.

    With many bands, a single accumulator is limited by the latency of its additions.
    """
    min_distance, labels = broadcast(np.inf, centers), broadcast(candidates[0], centers)
    for index in range(0, count, 4):
        a, b = candidates[index], candidates[min(index + 1, count - 1)]
        c, d = candidates[min(index + 2, count - 1)], candidates[min(index + 3, count - 1)]
        sum_a = sum_b = sum_c = sum_d = broadcast(0, centers)
        for band in range(np.uint64(len(centers))):
            vector = load(batch, band * BAND_STRIDE + offset, batch)
            sum_a = accumulate_distance(sum_a, vector - broadcast(centers[band, a], batch), l1)
            sum_b = accumulate_distance(sum_b, vector - broadcast(centers[band, b], batch), l1)
            sum_c = accumulate_distance(sum_c, vector - broadcast(centers[band, c], batch), l1)
            sum_d = accumulate_distance(sum_d, vector - broadcast(centers[band, d], batch), l1)
        for center, distance in ((a, sum_a), (b, sum_b), (c, sum_c), (d, sum_d)):
            labels = where_less(distance, min_distance, broadcast(center, centers), labels)
            min_distance = where_less(distance, min_distance, distance, min_distance)
    return labels


@jit_inline
def _load_batch(values: Array, start: int, scale: Array, band_count: int, batch: Array) -> None:
    """Transpose and scale the rows of `values` from `start`, padding with the first of them."""
    point_count = min(POINT_BATCH_SIZE, len(values) - start)
    start_offset = np.uint64(start * band_count)
    for point in range(np.uint64(point_count)):
        for band in range(np.uint64(band_count)):
            batch.flat[band * np.uint64(BAND_STRIDE) + point] = values.flat[
                start_offset + point * np.uint64(band_count) + band
            ]
    for band in range(band_count):
        for point in range(point_count, POINT_BATCH_SIZE):
            batch[band, point] = batch[band, 0]
        if scale[band] != 1:
            for offset in range(
                band * BAND_STRIDE, band * BAND_STRIDE + POINT_BATCH_SIZE, LANE_COUNT
            ):
                store(batch, offset, load(batch, offset, batch) * broadcast(scale[band], batch))


@jit_inline
def _compute_bounds(batch: Array, band_count: int, bounds: Array) -> None:
    """Write the bounding box of `batch` to `bounds`."""
    for band in range(band_count):
        low = high = load(batch, band * BAND_STRIDE, batch)
        for offset in range(LANE_COUNT, POINT_BATCH_SIZE, LANE_COUNT):
            vector = load(batch, band * BAND_STRIDE + offset, batch)
            low = where_less(vector, low, vector, low)
            high = where_less(high, vector, vector, high)
        bounds[band, 0] = reduce_min(low)
        bounds[band, 1] = -reduce_min(broadcast(0, batch) - high)


@jit_kernel
def label_points(
    values: Array,
    centers: Array,
    n_clusters: int,
    scale: Array,
    l1: bool,
    static_bands: StaticLength,
    batch_bounds: Array,
    has_bounds: bool,
    batch: Array,
    max_distances: Array,
    candidates: Array,
    labels: Array,
) -> None:
    """Label finite `values`. `labels` is padded to a multiple of `POINT_BATCH_SIZE`.

    The bounding box of each batch is written to `batch_bounds`. Pass `has_bounds=True` to reuse
    the boxes of an earlier call.
    """
    band_count = len(static_bands) or values.shape[1]
    for batch_index in range(len(batch_bounds)):
        start, bounds = batch_index * POINT_BATCH_SIZE, batch_bounds[batch_index]
        candidate_count = (
            prune_centers(bounds, centers, n_clusters, l1, band_count, max_distances, candidates)
            if has_bounds
            else n_clusters
        )
        if candidate_count > 1:
            _load_batch(values, start, scale, band_count, batch)
        if candidate_count > 1 and not has_bounds:
            _compute_bounds(batch, band_count, bounds)
            candidate_count = prune_centers(
                bounds, centers, n_clusters, l1, band_count, max_distances, candidates
            )
        for offset in range(0, POINT_BATCH_SIZE, LANE_COUNT):
            if n_clusters == 1:
                lane_labels = broadcast(0, centers)
            elif candidate_count == 1:
                lane_labels = broadcast(candidates[0], centers)
            elif len(static_bands) == 0:
                lane_labels = _find_nearest_candidates_unrolled(
                    batch, offset, centers, candidates, candidate_count, l1
                )
            elif l1:
                lane_labels = find_nearest_candidates(
                    batch, offset, centers, candidates, candidate_count, True, band_count
                )
            else:
                lane_labels = find_nearest_candidates(
                    batch, offset, centers, candidates, candidate_count, False, band_count
                )
            store(labels, start + offset, lane_labels)


@jit_kernel
def find_farthest_points(
    features: Array,
    values: Array,
    labels: Array,
    centers: Array,
    scale: Array,
    distances: Array,
    row_indices: Array,
) -> None:
    """Write the squared distance and row index of each cluster's farthest point.

    Ties go to the lexicographically smallest row of `values`, so row order has no effect.
    """
    for row in range(len(values)):
        label = labels[row]
        distance = 0.0
        for band in range(values.shape[1]):
            scaled = centers.dtype.type(features[row, band]) * scale[band]
            distance += np.float64(scaled - centers[band, label]) ** 2
        is_farthest = distance > distances[label]
        if distance == distances[label] and distance > 0:
            for band in range(values.shape[1]):
                if values[row, band] != values[row_indices[label], band]:
                    is_farthest = values[row, band] < values[row_indices[label], band]
                    break
        if is_farthest:
            distances[label], row_indices[label] = distance, row
