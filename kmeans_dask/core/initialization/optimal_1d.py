"""Globally optimal k-means for one integer band, computed from its histogram."""

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.kernels.optimal_1d import extend_partition


def compute_optimal_means(points: Points, n_clusters: int) -> Array:
    """Return the means of the partition into `n_clusters` intervals that minimises inertia."""
    order = np.argsort(points.features[:, 0], kind="stable")
    values = points.features[order, 0].astype(np.int64)
    counts = points.dense_weights[order].astype(np.int64)
    # Centring the values keeps the low digits of the scores, which decide between close splits.
    origin = (values * counts).sum() // counts.sum()
    prefix_weights, prefix_sums = (
        np.r_[0, np.cumsum(terms)] * 1.0 for terms in (counts, counts * (values - origin))
    )

    n_clusters = min(n_clusters, len(values))
    splits = np.zeros((n_clusters, len(prefix_weights)), np.uint16)
    scores = np.r_[-np.inf, prefix_sums[1:] ** 2 / prefix_weights[1:]]
    next_scores = np.empty_like(scores)
    for interval in range(1, n_clusters):
        extend_partition(
            prefix_weights, prefix_sums, scores, splits[interval - 1], next_scores, splits[interval]
        )
        scores, next_scores = next_scores, scores

    boundaries = [len(values)]
    for interval_splits in splits[::-1]:
        boundaries.insert(0, int(interval_splits[boundaries[0]]))
    interval_sums = np.add.reduceat(values * counts, boundaries[:-1])
    means: Array = (interval_sums / np.diff(prefix_weights[boundaries]))[:, None]
    return means
