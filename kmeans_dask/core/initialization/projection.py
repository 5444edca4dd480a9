"""Clustering of many bands: first along a few principal axes, then in the full space.

This module uses einsum, because the rounding of BLAS and LAPACK depends on their thread count.
"""

from collections.abc import Callable

import numpy as np

from kmeans_dask.core.convergence import StoppingCriteria
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.in_memory_points import InMemoryPoints
from kmeans_dask.core.initialization.refinement import RELAXATION_FACTOR
from kmeans_dask.core.lloyd import run_lloyd
from kmeans_dask.core.partial_sums import compute_moments
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.reductions import compute_feature_range
from kmeans_dask.core.search.nearest import NearestCenterSearch
from kmeans_dask.core.search.screening import project_features

_MAX_AXIS_COUNT = 16
_AXES_PER_STRIDE, _MIN_SUBSET_SIZE, _MIN_POINTS_PER_CLUSTER = 4, 2**14, 256
_AXIS_SAMPLE_SIZE, _SUBSPACE_ITERATION_COUNT = 512, 2
# A vector that keeps less of its norm than this after orthogonalization is linearly dependent.
_MIN_RELATIVE_NORM = 1e-12
# An axis is kept if its variance is at least this fraction of that expected within a cluster.
_MIN_RELATIVE_VARIANCE = 1 / 8
_CRITERIA = StoppingCriteria(max_iter=20, tol=5e-4)


def cluster_by_projection(
    points: Points,
    n_clusters: int,
    distance: Distance,
    cluster_points: Callable[[Points, int, Distance], Array],
) -> Array:
    """Return up to `n_clusters` centres: those of `cluster_points` on a projection, refined."""
    features, euclidean = points.features, distance._replace(l1=False)
    sample = distance.apply_scale(features[:: max(len(points) // _AXIS_SAMPLE_SIZE, 1)])
    mean = sample.mean(axis=0, dtype=np.float64)
    deviations = sample - mean
    axes = _select_axes(deviations / (np.abs(deviations).max() or 1.0), n_clusters)
    # Scale all points to [-1, 1], so that their squares fit in float32.
    feature_range = compute_feature_range(points)
    spread = distance.apply_scale(feature_range.high - feature_range.low).max() or 1.0
    scale = distance.apply_scale(np.ones(features.shape[1]))
    # The last coordinate is the distance from the axes, which separates the rare classes that the
    # sample for the axes missed.
    projection = project_features(features, scale / spread, mean / spread, axes)
    # More axes take longer to cluster, and mean a smoother distribution that needs fewer points.
    # A histogram is used whole, because any of its points may have most of the weight.
    max_stride = len(points) // max(_MIN_SUBSET_SIZE, _MIN_POINTS_PER_CLUSTER * n_clusters)
    stride = 1 if len(points.weights) else max(min(len(axes) // _AXES_PER_STRIDE, max_stride), 1)
    subset = Points.from_values(projection[::stride], points.weights)
    centers = cluster_points(subset, n_clusters, Distance())
    labels = NearestCenterSearch(centers, Distance(), projection.dtype)(projection)
    sums = compute_moments(features, points.weights, labels, np.zeros((len(centers), len(mean))))[0]
    sums = sums[sums[:, -1] > 0].astype(np.float64)
    lloyd = run_lloyd(
        sums[:, :-1] / sums[:, -1:], euclidean, _CRITERIA, relaxation=RELAXATION_FACTOR
    )
    return InMemoryPoints(points).run_generator(lloyd).centers


def _select_axes(deviations: Array, n_clusters: int) -> Array:
    """Return the principal axes along which `n_clusters` clusters can be expected to differ."""
    max_count = min(_MAX_AXIS_COUNT, 2 * n_clusters, deviations.shape[1])
    axes = _compute_principal_axes(deviations, max_count)
    if not len(axes):
        return axes
    variances = np.square(np.einsum("ab,ib->ai", axes, deviations)).sum(axis=1)
    # By rate-distortion theory, the clusters divide the leading axes to one common variance.
    counts = np.arange(1, len(axes) + 1)
    log_variances = np.log(np.sort(variances)[::-1])
    cluster_variance = np.exp(((log_variances.cumsum() - 2 * np.log(n_clusters)) / counts).max())
    selected_axes: Array = axes[variances >= _MIN_RELATIVE_VARIANCE * cluster_variance]
    return selected_axes


def _compute_principal_axes(deviations: Array, max_count: int) -> Array:
    """Return up to `max_count` orthonormal rows, in roughly descending order of variance.

    `deviations` are the rows of a float64 table minus their mean.
    """
    coordinates = np.random.default_rng(0).standard_normal((max_count, len(deviations)))
    axes: Array = np.einsum("ai,ib->ab", coordinates, deviations)
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        coordinates = np.einsum("ab,ib->ai", axes, deviations)
        axes = _orthonormalize(np.einsum("ai,ib->ab", coordinates, deviations))
    return axes


def _orthonormalize(vectors: Array) -> Array:
    """Apply Gram-Schmidt to the rows of `vectors`, and drop the linearly dependent ones."""
    basis, count = np.empty_like(vectors), 0
    min_norms = _MIN_RELATIVE_NORM * np.sqrt(np.einsum("ab,ab->a", vectors, vectors))
    for vector, min_norm in zip(vectors, min_norms, strict=True):
        for _ in range(2):  # The second projection removes the rounding error of the first.
            coordinates = np.einsum("ab,b->a", basis[:count], vector)
            vector = vector - np.einsum("a,ab->b", coordinates, basis[:count])
        if (norm := np.einsum("b,b->", vector, vector) ** 0.5) > min_norm:
            basis[count] = vector / norm
            count += 1
    return basis[:count]
