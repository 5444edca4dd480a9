"""One pass of online k-means (MacQueen, 1967): each reassignment updates both of its centres."""

import numpy as np

from kmeans_dask.kernels.jit import jit_kernel
from kmeans_dask.kernels.nearest import Array, find_nearest_center


@jit_kernel
def reassign_points(
    values: Array,
    weights: Array,
    labels: Array,
    sums: Array,
    member_counts: Array,
    centers: Array,
    scale: Array,
    l1: bool,
    n_fixed_centers: int,
    point: Array,
    distances: Array,
) -> float:
    """Assign each point, in order, to its nearest centre; return the total weight reassigned.

    `sums` has one row per cluster: the band sums, then the weight. The first `n_fixed_centers`
    centres do not move, and only their clusters may become empty.
    """
    n_clusters, band_count = len(sums), values.shape[1]
    reassigned_weight = 0.0
    for row in range(len(values)):
        for band in range(band_count):
            point[band] = centers.dtype.type(values[row, band]) * scale[band]
        old_label = labels[row]
        new_label = min(find_nearest_center(point, centers, l1, distances), n_clusters - 1)
        if new_label == old_label or (
            member_counts[old_label] == 1 and old_label >= n_fixed_centers
        ):
            continue
        labels[row] = new_label
        reassigned_weight += weights[row]
        for sign in range(-1, 2, 2):
            cluster = np.int64(old_label) if sign < 0 else new_label
            member_counts[cluster] += sign
            sums[cluster, band_count] += sign * weights[row]
            for band in range(band_count):
                sums[cluster, band] += sign * weights[row] * values[row, band]
                if cluster >= n_fixed_centers:
                    mean = sums[cluster, band] / sums[cluster, band_count]
                    # The padding columns must remain copies of the last centre.
                    last_column = cluster if cluster < n_clusters - 1 else len(distances) - 1
                    for column in range(cluster, last_column + 1):
                        centers[band, column] = centers.dtype.type(mean) * scale[band]
    return reassigned_weight
