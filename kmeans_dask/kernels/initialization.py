"""Inner loops of the initialization methods. Distances are between scaled floating-point points.

A `table` has one row per point: the band values, then the weight.
"""

import numpy as np

from kmeans_dask.kernels.jit import StaticLength, jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import Array, compute_distances, find_argmin
from kmeans_dask.kernels.simd import LANE_COUNT, broadcast, load, multiply_add, store, where_less


@jit_kernel
def compute_segment_means(values: Array, weights: Array, starts: Array, table: Array) -> None:
    """Write the mean and weight of each segment of rows to `table`, for up to four bands.

    Segment i is `values[starts[i]:starts[i + 1]]`.
    """
    band_count = np.uint64(values.shape[1])
    # With fewer than four bands, the surplus accumulators repeat the last band.
    band_3 = band_count - np.uint64(1)
    band_1, band_2 = min(np.uint64(1), band_3), min(np.uint64(2), band_3)
    # Zero in the dtype of the products, which avoids a conversion to float for each integer.
    zero = weights[0] * values[0, 0] - weights[0] * values[0, 0]
    for segment in range(len(starts)):
        stop = starts[segment + 1] if segment + 1 < len(starts) else len(values)
        total_weight = sum_0 = sum_1 = sum_2 = sum_3 = zero
        for row in range(np.uint64(starts[segment]), np.uint64(stop)):
            weight = weights[row]
            total_weight += weight
            sum_0 += weight * values[row, 0]
            sum_1 += weight * values[row, band_1]
            sum_2 += weight * values[row, band_2]
            sum_3 += weight * values[row, band_3]
        table[segment, 0], table[segment, band_1] = sum_0 / total_weight, sum_1 / total_weight
        table[segment, band_2], table[segment, band_3] = sum_2 / total_weight, sum_3 / total_weight
        table[segment, band_count] = total_weight


@jit_kernel
def compute_cube_weights(
    key_xors: Array, cumulative_weights: Array, stack: Array, weights: Array
) -> None:
    """For each pair of adjacent keys, write the weight of the smallest cube that contains both.

    That cube extends to the next larger entry of `key_xors` on each side. `cumulative_weights`
    starts with zero.
    """
    depth = 0
    for pair in range(len(key_xors) + 1):
        while depth and (pair == len(key_xors) or key_xors[stack[depth - 1]] < key_xors[pair]):
            depth -= 1
            start = stack[depth - 1] + 1 if depth else 0
            weights[stack[depth]] = cumulative_weights[pair + 1] - cumulative_weights[start]
        stack[depth] = pair
        depth += 1


@jit_inline
def _compute_leaf_statistics(
    table: Array,
    band_count: int,
    leaf: int,
    row_ranges: Array,
    means: Array,
    split_axes: Array,
    negative_inertias: Array,
) -> None:
    """Write the mean, weight, band of largest variance and negated inertia of `leaf`."""
    start, stop = np.uint64(row_ranges[leaf, 0]), np.uint64(row_ranges[leaf, 1])
    inertia = max_band_inertia = 0.0
    for band in range(np.uint64(band_count)):
        # Moments about a member point avoid cancellation in a narrow leaf far from zero.
        origin = table[start, band]
        weight = first_moment = second_moment = 0.0
        for row in range(start, stop):
            difference = table[row, band] - origin
            weight += table[row, band_count]
            first_moment += table[row, band_count] * difference
            second_moment += table[row, band_count] * difference * difference
        band_inertia = second_moment - first_moment * first_moment / weight
        means[leaf, band], means[leaf, band_count] = origin + first_moment / weight, weight
        inertia += band_inertia
        if band_inertia > max_band_inertia:
            max_band_inertia, split_axes[leaf] = band_inertia, band
    negative_inertias[leaf] = -inertia


@jit_kernel
def split_leaves(
    table: Array,
    static_bands: StaticLength,
    leaf_count: int,
    target_count: int,
    row_ranges: Array,
    means: Array,
    split_axes: Array,
    negative_inertias: Array,
) -> int:
    """Run Var-Part until there are `target_count` leaves, and return the new leaf count.

    Each step splits the leaf of largest inertia at its mean, on its band of largest variance.
    `table` is reordered so that each leaf is one row range, and `means` has the same columns.
    Pass `leaf_count=0` to start, or the result of an earlier call to continue.
    """
    band_count = len(static_bands) or table.shape[1] - 1
    if leaf_count == 0:
        row_ranges[0, 1], leaf_count = len(table), 1
        _compute_leaf_statistics(
            table, band_count, 0, row_ranges, means, split_axes, negative_inertias
        )
    while leaf_count < target_count:
        leaf = find_argmin(negative_inertias, leaf_count)
        if negative_inertias[leaf] >= 0:
            break
        axis = np.uint64(split_axes[leaf])
        threshold, split_row = means[leaf, axis], np.uint64(row_ranges[leaf, 0])
        for row in range(split_row, np.uint64(row_ranges[leaf, 1])):
            is_left = table[row, axis] <= threshold
            for column in range(np.uint64(band_count + 1)):
                swapped = table[split_row, column]
                table[split_row, column] = table[row, column]
                table[row, column] = swapped
            split_row += np.uint64(is_left)
        if split_row == row_ranges[leaf, 0] or split_row == row_ranges[leaf, 1]:
            negative_inertias[leaf] = 0
            continue
        row_ranges[leaf_count, 0], row_ranges[leaf_count, 1], row_ranges[leaf, 1] = (
            split_row,
            row_ranges[leaf, 1],
            split_row,
        )
        for child in (leaf, leaf_count):
            _compute_leaf_statistics(
                table, band_count, child, row_ranges, means, split_axes, negative_inertias
            )
        leaf_count += 1
    return leaf_count


@jit_inline
def _find_ward_neighbor(
    cluster: int, centers: Array, inverse_weights: Array, point: Array, costs: Array
) -> int:
    """Write the cost of merging `cluster` with each other cluster, and return the argmin."""
    for band in range(len(centers)):
        point[band] = centers[band, cluster]
    inverse_weight = broadcast(inverse_weights[cluster], centers)
    for offset in range(0, len(costs), LANE_COUNT):
        distance = compute_distances(point, centers, offset, False)
        store(costs, offset, distance / (inverse_weight + load(inverse_weights, offset, centers)))
    costs[cluster] = np.inf
    return find_argmin(costs, len(costs))


@jit_kernel
def merge_clusters_ward(
    centers: Array,
    inverse_weights: Array,
    initial_count: int,
    n_clusters: int,
    point: Array,
    cost_buffers: Array,
    index_buffers: Array,
) -> None:
    """Merge the pair that adds the least inertia until `n_clusters` remain (Ward, 1963).

    `centers` is band-major. Padding is infinite, and so is a cluster after it has been merged into
    another. A merge never lowers the cost of another pair, so a cached cost is a lower bound and
    is recomputed only when it becomes the minimum.
    """
    costs, min_costs = cost_buffers[0], cost_buffers[1]
    neighbors, cached_at, modified_at = index_buffers[0], index_buffers[1], index_buffers[2]
    for cluster in range(len(costs)):
        min_costs[cluster] = -1 if cluster < initial_count else np.inf
        neighbors[cluster], cached_at[cluster], modified_at[cluster] = cluster, -1, 0
    merge_count = 0
    while merge_count < initial_count - n_clusters:
        cluster = find_argmin(min_costs, initial_count)
        neighbor = neighbors[cluster]
        if max(modified_at[cluster], modified_at[neighbor]) > cached_at[cluster]:
            neighbor = _find_ward_neighbor(cluster, centers, inverse_weights, point, costs)
            neighbors[cluster], min_costs[cluster] = neighbor, costs[neighbor]
            cached_at[cluster] = merge_count
            continue
        fraction = inverse_weights[cluster] / (inverse_weights[cluster] + inverse_weights[neighbor])
        for band in range(len(centers)):
            centers[band, cluster] += fraction * (centers[band, neighbor] - centers[band, cluster])
            centers[band, neighbor] = np.inf
        inverse_weights[cluster] = inverse_weights[neighbor] * fraction
        min_costs[neighbor] = np.inf
        merge_count += 1
        modified_at[cluster] = modified_at[neighbor] = merge_count


@jit_kernel
def update_min_distances(
    points: Array,
    weights: Array,
    center: Array,
    l1: bool,
    old_distances: Array,
    new_distances: Array,
    lane_sums: Array,
) -> None:
    """Write min(`old_distances`, squared distance to `center`) to `new_distances`.

    `points` is band-major. `lane_sums` receives the weighted sum of `new_distances` per lane.
    """
    total = broadcast(0, points)
    for offset in range(0, len(old_distances), LANE_COUNT):
        distance = compute_distances(center, points, offset, l1)
        if l1:
            distance = distance * distance
        old_distance = load(old_distances, offset, points)
        distance = where_less(distance, old_distance, distance, old_distance)
        store(new_distances, offset, distance)
        total = multiply_add(load(weights, offset, points), distance, total)
    store(lane_sums, 0, total)
