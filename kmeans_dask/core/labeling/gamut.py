"""Gamut expansion of a palette that will be dithered."""

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points

# The displacement of a centre, as a fraction of its distance from the mean of all points.
_EXPANSION_FACTOR = 0.05
# A cluster with this fraction of its weight in the centre's own colour is a uniform region.
_MIN_UNIFORM_FRACTION = 0.1
# A colour with more than this fraction of a cluster's weight becomes its centre.
_MIN_DOMINANT_FRACTION = 1 / 3


def expand_gamut(
    centers: Array,
    points: Points,
    labels: Array,
    has_alpha: bool,
    n_fixed_centers: int,
    strength: float,
) -> Array:
    """Move `centers` outwards, so that their convex hull contains more of `points`.

    Means lie inside their clusters, so no mixture of them reproduces the outermost colours. The
    first `n_fixed_centers` and the alpha band are not expanded, and the centre of a uniform region
    takes that region's exact colour.

    `centers` are pixel values, and `points` are distinct values with the given `labels`.
    """
    values, weights, n_clusters = points.values, points.dense_weights, len(centers)
    colors = centers.astype(values.dtype) if values.dtype.kind == "f" else np.rint(centers)
    counts = np.bincount(labels, weights, n_clusters)
    equals_center = (values == colors[labels]).all(axis=1)
    exact_counts = np.bincount(labels, weights * equals_center, n_clusters)

    offsets = centers - np.average(centers, axis=0, weights=counts)
    low, high = np.minimum(values.min(axis=0), centers), np.maximum(values.max(axis=0), centers)
    expanded_centers = (centers + _EXPANSION_FACTOR * strength * offsets).clip(low, high)
    if has_alpha:
        expanded_centers[:, -1] = centers[:, -1]
    is_varied = exact_counts < _MIN_UNIFORM_FRACTION * counts
    result = np.where(is_varied[:, None], expanded_centers, centers)
    # Antialiased edges bias a mean away from the uniform colour. The most frequent colour of a
    # cluster is assigned last, so it takes precedence.
    dominant_rows = np.flatnonzero(weights > _MIN_DOMINANT_FRACTION * counts[labels])
    for row in dominant_rows[np.lexsort((*values[dominant_rows].T, weights[dominant_rows]))]:
        result[labels[row]] = values[row]
    result[:n_fixed_centers] = centers[:n_fixed_centers]
    return result
