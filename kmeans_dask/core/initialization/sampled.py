"""Initializations that sample their centres from weighted, unique points.

Each returns fewer than `n_clusters` centres if there are fewer points.
"""

import math
import operator

import numpy as np

from kmeans_dask.core.convergence import StoppingCriteria
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.in_memory_points import InMemoryPoints
from kmeans_dask.core.lloyd import run_lloyd
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.search.nearest import (
    NearestCenterSearch,
    select_distance_dtype,
    to_padded_columns,
)
from kmeans_dask.kernels.initialization import update_min_distances
from kmeans_dask.kernels.simd import LANE_COUNT

DEFAULT_ROUND_COUNT = 5
"""The number of k-means|| sampling rounds that Bahmani et al. found sufficient."""
_MAX_CANDIDATE_COUNT = 2**16 - 1  # Labels are uint16.


class _CenterSelection:
    """The points selected as centres, and each point's squared distance to the nearest of them.

    The first centre is drawn in proportion to the point weights.
    """

    def __init__(self, points: Points, distance: Distance, rng: np.random.Generator) -> None:
        features = distance.apply_scale(points.features)
        dtype = select_distance_dtype(points.features.dtype, features)
        self._columns = to_padded_columns(features, dtype)
        self._l1 = distance.l1
        self.weights = np.zeros_like(self._columns[0])
        self.weights[: len(points)] = points.dense_weights
        self.squared_distances = np.full_like(self.weights, np.inf)
        self.indices: list[int] = []
        self.add_best_candidate(_sample_indices(self.weights, 1, rng))

    def add_best_candidate(self, candidate_indices: Array) -> None:
        """Select the candidate that gives the lowest inertia."""
        trials = map(self._evaluate_candidate, candidate_indices.tolist())
        _, index, self.squared_distances = min(trials, key=operator.itemgetter(0))
        self.indices.append(index)

    def _evaluate_candidate(self, index: int) -> tuple[float, int, Array]:
        """Return the inertia, `index`, and the squared distances if point `index` is selected."""
        old_distances, center = self.squared_distances, self._columns[:, index].copy()
        new_distances = np.empty_like(old_distances)
        lane_sums = np.empty(LANE_COUNT, old_distances.dtype)
        update_min_distances(
            self._columns, self.weights, center, self._l1, old_distances, new_distances, lane_sums
        )
        return math.fsum(lane_sums.tolist()), index, new_distances


def _sample_indices(weights: Array, sample_count: int, rng: np.random.Generator) -> Array:
    """Draw `sample_count` indices with replacement, in proportion to `weights`.

    Drawing a group and then an index within it avoids a cumulative sum over all the weights.
    """
    groups = weights.reshape(-1, LANE_COUNT)
    group_cdf = np.cumsum(np.einsum("ij->i", groups), dtype=np.float64)
    group_indices = np.searchsorted(group_cdf, (1 - rng.random(sample_count)) * group_cdf[-1])
    lane_cdfs = np.cumsum(groups[group_indices], axis=1, dtype=np.float64)
    thresholds = (1 - rng.random((sample_count, 1))) * lane_cdfs[:, -1:]
    indices: Array = group_indices * LANE_COUNT + (lane_cdfs < thresholds).sum(axis=1)
    return indices


def init_macqueen(
    points: Points, n_clusters: int, distance: Distance, rng: np.random.Generator
) -> Array:
    """Draw random pixels with distinct values (MacQueen, 1967)."""
    # Sorting by exponential variates is equivalent to weighted sampling without replacement.
    sort_keys = rng.exponential(size=len(points)) / points.dense_weights
    return points.features[np.argsort(sort_keys)[:n_clusters]]


def init_maximin(
    points: Points, n_clusters: int, distance: Distance, rng: np.random.Generator
) -> Array:
    """Draw a random pixel, then repeatedly add the farthest point (Gonzalez, 1985)."""
    selection = _CenterSelection(points, distance, rng)
    while len(selection.indices) < n_clusters and selection.squared_distances.any():
        selection.add_best_candidate(selection.squared_distances.argmax(keepdims=True))
    return points.features[selection.indices]


def init_kmeans_plus_plus(
    points: Points,
    n_clusters: int,
    distance: Distance,
    rng: np.random.Generator,
    n_local_trials: int = 1,
) -> Array:
    """Draw each centre in proportion to squared distance (Arthur and Vassilvitskii, 2007).

    Each step draws `n_local_trials` candidates and keeps the one that gives the lowest inertia.
    """
    selection = _CenterSelection(points, distance, rng)
    while len(selection.indices) < n_clusters and selection.squared_distances.any():
        costs = selection.weights * selection.squared_distances
        selection.add_best_candidate(_sample_indices(costs, n_local_trials, rng))
    return points.features[selection.indices]


def init_greedy_kmeans_plus_plus(
    points: Points, n_clusters: int, distance: Distance, rng: np.random.Generator
) -> Array:
    """Run k-means++ with 2 + log2(`n_clusters`) candidates per centre."""
    return init_kmeans_plus_plus(points, n_clusters, distance, rng, int(2 + math.log2(n_clusters)))


def init_kmeans_parallel(
    points: Points,
    n_clusters: int,
    distance: Distance,
    rng: np.random.Generator,
    oversampling_factor: float = 2,
    round_count: int = DEFAULT_ROUND_COUNT,
) -> Array:
    """Run k-means||: oversample candidates, then cluster them (Bahmani et al., 2012).

    Sampling continues after `round_count` rounds until there are `n_clusters` candidates.
    """
    selection, remaining_rounds = _CenterSelection(points, distance, rng), round_count
    while (
        remaining_rounds > 0 or len(selection.indices) < n_clusters
    ) and selection.squared_distances.any():
        costs = selection.weights * selection.squared_distances.astype(np.float64)
        # The probability of drawing at least one of the pixels that a point represents.
        probabilities = -np.expm1(-oversampling_factor * n_clusters * costs / costs.sum())
        for index in np.argwhere(rng.random(len(probabilities)) < probabilities):
            selection.add_best_candidate(index)
        remaining_rounds -= 1
    features = points.features[selection.indices[:_MAX_CANDIDATE_COUNT]]
    labels = NearestCenterSearch(features, distance, features.dtype)(points.features)
    weights = np.bincount(labels, points.dense_weights, len(features))
    candidates = Points.from_values(features.astype(np.float64), weights)
    initial_centers = init_greedy_kmeans_plus_plus(candidates, n_clusters, distance, rng)
    fit = run_lloyd(initial_centers, distance, StoppingCriteria(tol=1e-4))
    return InMemoryPoints(candidates).run_generator(fit).centers
