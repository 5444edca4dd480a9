"""Var-Part and PCA-Part, which repeatedly split the cluster of largest inertia at its mean.

Su and Dy, "In search of deterministic methods for initializing K-means and Gaussian mixture
clustering", 2007.
"""

import heapq
import itertools

import numpy as np

from kmeans_dask.core.distance import Distance
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.search.nearest import round_up_to_multiple
from kmeans_dask.kernels.initialization import split_leaves
from kmeans_dask.kernels.jit import make_static_band_count


def make_weighted_table(points: Points, distance: Distance) -> Array:
    """Return a float array with one row per point: the scaled features, then the weight."""
    return np.column_stack([distance.apply_scale(points.features), points.dense_weights])


def compute_weighted_mean(table: Array) -> Array:
    """Return the weighted mean of the features in a weighted `table`."""
    # This module uses einsum, because the rounding of BLAS depends on its thread count.
    mean: Array = np.einsum("i,ij->j", table[:, -1], table[:, :-1]) / table[:, -1].sum()
    return mean


class VariancePartitioner:
    """Incremental Var-Part, up to `max_leaf_count` leaves. It reorders the weighted `table`."""

    def __init__(self, table: Array, max_leaf_count: int) -> None:
        self._table, self._leaf_count = table, 0
        self._row_ranges = np.zeros((max_leaf_count, 2), np.int64)
        self._means = np.empty((max_leaf_count, table.shape[1]))
        self._split_axes = np.zeros(max_leaf_count, np.int64)
        self._negative_inertias = np.zeros(round_up_to_multiple(max_leaf_count))

    def split_leaves(self, target_count: int) -> Array:
        """Split until there are `target_count` leaves, and return them as a weighted table.

        There are fewer leaves if the table has fewer unique points.
        """
        static_bands = make_static_band_count(self._table.shape[1] - 1)
        state = self._row_ranges, self._means, self._split_axes, self._negative_inertias
        self._leaf_count = split_leaves(
            self._table, static_bands, self._leaf_count, target_count, *state
        )
        return self._means[: self._leaf_count].copy()

    def get_leaf_starts(self) -> Array:
        """Return the first row of each leaf in the reordered table, in ascending order."""
        return np.sort(self._row_ranges[: self._leaf_count, 0])


def init_var_part(points: Points, n_clusters: int, distance: Distance, rng: object = None) -> Array:
    """Return the leaf means after splitting along the band of largest variance."""
    partitioner = VariancePartitioner(make_weighted_table(points, distance), n_clusters)
    return distance.remove_scale(partitioner.split_leaves(n_clusters)[:, :-1])


def init_pca_part(points: Points, n_clusters: int, distance: Distance, rng: object = None) -> Array:
    """Return the leaf means after splitting along the principal axis."""
    tie_breaker = itertools.count()

    def make_heap_entry(table: Array) -> tuple[float, int, Array, Array, Array]:
        deviations = (table[:, :-1] - (mean := compute_weighted_mean(table))).T.copy()
        scatter = np.einsum("ai,bi->ab", deviations, deviations * table[:, -1])
        principal_axis = np.linalg.eigh(scatter).eigenvectors[:, -1]
        is_right = np.einsum("ai,a->i", deviations, principal_axis) > 0
        inertia = np.trace(scatter) if 0 < is_right.sum() < len(table) else 0.0
        return -inertia, next(tie_breaker), mean, table, is_right

    heap = [make_heap_entry(make_weighted_table(points, distance))]
    while len(heap) < n_clusters and heap[0][0] < 0:
        *_, table, is_right = heapq.heappop(heap)
        for child in (table[~is_right], table[is_right]):
            heapq.heappush(heap, make_heap_entry(child))
    return distance.remove_scale(np.array([mean for _, _, mean, _, _ in heap]))
