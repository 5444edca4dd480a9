"""Online k-means, in which each reassigned point immediately updates both of its centres."""

import dataclasses

import numpy as np

from kmeans_dask.core.in_memory_points import InMemoryPoints
from kmeans_dask.core.partial_sums import PartialSums, compute_partial_sums
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points, as_kernel_input
from kmeans_dask.core.reductions import ComputePartialSums
from kmeans_dask.core.search.nearest import NearestCenterSearch
from kmeans_dask.kernels.online import reassign_points


class OnlinePoints(InMemoryPoints):
    """Replaces the assignment step of `run_lloyd` by an online pass, in one order from `rng`."""

    def __init__(self, points: Points, rng: np.random.Generator, n_fixed_centers: int = 0) -> None:
        super().__init__(points.take(rng.permutation(len(points))))
        self._n_fixed_centers = n_fixed_centers
        self._weights = self.points.dense_weights.astype(np.float64)
        self._labels: Array | None = None

    def compute_partial_sums(self, block_function: ComputePartialSums) -> PartialSums:
        """Assign the points in the first call, and run an online pass in each later one."""
        features, centers = as_kernel_input(self.points.features), block_function.centers
        search = NearestCenterSearch(centers, block_function.distance, features.dtype)
        if self._labels is None:
            labels, reassigned_weight = search(features), 0.0
        else:
            labels = self._labels
            reassigned_weight = self._reassign_points(features, labels, search)
        self._partial_sums = compute_partial_sums(features, self.points.weights, labels, centers)
        # `run_lloyd` relocates an empty cluster, after which all points must be assigned again.
        self._labels = labels if self._partial_sums.counts[self._n_fixed_centers :].all() else None
        return dataclasses.replace(self._partial_sums, reassigned_weight=reassigned_weight)

    def _reassign_points(
        self, features: Array, labels: Array, search: NearestCenterSearch
    ) -> float:
        """Update `labels` in place, and return the total weight of the reassigned points."""
        return reassign_points(
            features,
            self._weights,
            labels,
            self._partial_sums.cluster_sums.astype(np.float64),
            np.bincount(labels, minlength=search.n_clusters),
            search.center_columns,
            search.scale,
            search.l1,
            self._n_fixed_centers,
            np.empty_like(search.scale),
            np.empty_like(search.center_columns[0]),
        )
