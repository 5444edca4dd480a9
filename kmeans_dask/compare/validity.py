"""Cluster validity indices: Calinski and Harabasz (1974), and Davies and Bouldin (1979).

Both cover all pixels, with Euclidean distances in the space that was clustered.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.reductions import ComputePartialSums
from kmeans_dask.core.search.nearest import NearestCenterSearch

_BLOCK_VALUE_COUNT = 1 << 16  # The float64 differences of one block stay in the CPU cache.


class ValidityIndices(NamedTuple):
    calinski_harabasz: float
    davies_bouldin: float


@dataclasses.dataclass(frozen=True, eq=False)
class _ComputeScatter:
    """Sums the distances (row 0) and their squares (row 1) from each cluster to its mean."""

    centers: Array
    distance: Distance
    means: Array

    def __call__(self, points: Points) -> Array:
        features, weights = points.features, points.dense_weights
        labels = NearestCenterSearch(self.centers, self.distance, features.dtype)(features)
        sums = np.zeros((2, n_clusters := len(self.centers)))
        block_length = max(_BLOCK_VALUE_COUNT // features.shape[1], n_clusters)
        for start in range(0, len(points), block_length):
            block = slice(start, start + block_length)
            means = self.means.take(labels[block], axis=0)
            differences = self.distance.apply_scale(features[block] - means)
            differences[np.isnan(differences)] = 0  # A missing band adds no distance.
            squares = np.einsum("ij,ij->i", differences, differences)
            for row, values in zip(sums, (np.sqrt(squares), squares), strict=True):
                row += np.bincount(labels[block], values * weights[block], n_clusters)
        return sums


def compute_validity_indices(dataset: FitDataset, palette: BasePalette) -> ValidityIndices | None:
    """Return the indices of the clusters of `palette`, or None for one cluster or no scatter."""
    centers, distance = dataset.space.transform(palette.centers), palette.distance
    sums = dataset.compute_reduction(ComputePartialSums(centers, distance))
    means, counts = sums.compute_means(default=centers), sums.counts.astype(np.float64)
    if (n_clusters := np.count_nonzero(is_used := counts > 0)) < 2:
        return None
    distance_sums, square_sums = dataset.compute_reduction(
        _ComputeScatter(centers, distance, means)
    )
    if not square_sums.any():
        return None
    means, counts = distance.apply_scale(means[is_used]), counts[is_used]
    between_sum = counts @ np.square(means - np.average(means, 0, counts)).sum(axis=1)
    variance_ratio = (
        between_sum / (n_clusters - 1) / square_sums.sum() * (counts.sum() - n_clusters)
    )
    return ValidityIndices(
        float(variance_ratio), _compute_davies_bouldin(means, distance_sums[is_used] / counts)
    )


def _compute_davies_bouldin(means: Array, scatters: Array) -> float:
    """Return the mean over the clusters of the largest ratio of scatter to separation."""
    total = 0.0
    for mean, scatter in zip(means, scatters, strict=True):
        separations = np.linalg.norm(means - mean, axis=1)
        total += ((scatters + scatter) / np.where(separations > 0, separations, np.inf)).max()
    return float(total / len(means))
