"""The default initialization: over-split with Var-Part, merge with Ward's criterion, and refine.

For small `n_clusters`, several candidates are built and combined by merging their union. That
crossover is from Fränti, "Genetic algorithm with deterministic crossover for vector
quantization", 2000.
"""

import itertools
import operator

import numpy as np

from kmeans_dask.core.dataset import SAMPLE_SIZE
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.histogram import Histogram, KeyHistogram, supports_packed_keys
from kmeans_dask.core.initialization.color_cubes import aggregate_color_cubes
from kmeans_dask.core.initialization.context import InitContext
from kmeans_dask.core.initialization.optimal_1d import compute_optimal_means
from kmeans_dask.core.initialization.partition import (
    VariancePartitioner,
    compute_weighted_mean,
    make_weighted_table,
)
from kmeans_dask.core.initialization.projection import cluster_by_projection
from kmeans_dask.core.initialization.refinement import Candidate, CandidateRefiner
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.reductions import BlockFunction
from kmeans_dask.core.search.nearest import round_up_to_multiple, to_padded_columns
from kmeans_dask.kernels.initialization import merge_clusters_ward
from kmeans_dask.kernels.jit import MAX_COLOR_BAND_COUNT

MAX_OPTIMAL_CLUSTERS = 256
"""The largest `n_clusters` for which one integer band is clustered by dynamic programming."""

_MIN_CUBE_COUNT, _CUBES_PER_CLUSTER = 2560, 24
_MIN_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER = 2**16, 512
# The inertia varies more between local minima when there are few centres, so the candidate count
# is `_CENTER_BUDGET // n_clusters`.
_CENTER_BUDGET, _MAX_CANDIDATE_COUNT = 256, 8
# Leaves per cluster before merging: the maximum over several candidates, and the value for one.
_MAX_SPLIT_FACTOR, _SINGLE_CANDIDATE_SPLIT_FACTOR = 8, 4
_CLUSTERS_PER_REGION = 2048
_CANDIDATE_MAX_ITER, _FINAL_MAX_ITER = 5, 50
# Candidates whose inertias are within this relative tolerance have mostly the same centres.
_DUPLICATE_TOLERANCE = 3e-3
_get_inertia = operator.attrgetter("inertia")


def get_required_reduction(context: InitContext) -> BlockFunction | None:
    """Return the sampler that `init_auto` needs, or None if it will use the exact histogram."""
    if context.dataset.expects_histogram:
        return None
    return context.dataset.make_sampler(_get_sample_size(context))


def init_auto(context: InitContext) -> Array:
    """Return deterministic centres that are already close to a good local minimum."""
    dataset, n_clusters, distance = context.dataset, context.n_clusters, context.distance
    has_packed_keys = supports_packed_keys(dataset.pixels.format)
    if dataset.in_memory_points and dataset.histogram:
        histogram: Histogram | None = dataset.histogram
        points = dataset.in_memory_points.points
    else:
        sample_size = _get_sample_size(context)
        histogram = dataset.compute_sample_histogram(sample_size) if has_packed_keys else None
        sample = histogram or dataset.get_sample(sample_size)
        points = dataset.space.transform_points(sample.to_points())
    if has_packed_keys and dataset.pixels.format.bands == 1 and n_clusters <= MAX_OPTIMAL_CLUSTERS:
        return compute_optimal_means(points, n_clusters)

    if isinstance(histogram, KeyHistogram):
        points = aggregate_color_cubes(histogram.keys, points, _get_leaf_count(n_clusters))
    if points.features.shape[1] > MAX_COLOR_BAND_COUNT:
        return cluster_by_projection(points, n_clusters, distance, _cluster_points)
    return _cluster_points(points, n_clusters, distance)


def _cluster_points(points: Points, n_clusters: int, distance: Distance) -> Array:
    """Return up to `n_clusters` centres for `points` of few bands."""
    target_count = _get_leaf_count(n_clusters)
    # Centre the points and scale them to [-1, 1], so that float32 is accurate for any data.
    table = make_weighted_table(points, distance)
    table[:, :-1] -= (mean := compute_weighted_mean(table))
    table[:, :-1] /= (scale := np.abs(table[:, :-1]).max() or 1.0)
    if len(table) <= 2 * target_count:
        centers = _search_centers(table, n_clusters)
    else:
        # Splitting also sorts `table` by leaf, so its batches are compact and prune well.
        leaves = VariancePartitioner(table, target_count).split_leaves(target_count)
        centers = _search_centers(leaves, n_clusters)
        refiner = CandidateRefiner(table, n_clusters)
        centers = refiner.refine_centers(centers, _FINAL_MAX_ITER).centers
    return distance.remove_scale(centers * scale + mean)


def _get_leaf_count(n_clusters: int) -> int:
    """Return the number of weighted points to which the data is reduced for the search."""
    return max(_MIN_CUBE_COUNT, _CUBES_PER_CLUSTER * n_clusters)


def _get_sample_size(context: InitContext) -> int:
    if supports_packed_keys(context.dataset.pixels.format):
        return SAMPLE_SIZE
    if context.dataset.pixels.format.bands > MAX_COLOR_BAND_COUNT:
        small_size = max(_MIN_SAMPLE_SIZE // 4, 4 * _SAMPLES_PER_CLUSTER * context.n_clusters)
        if small_size < _MIN_SAMPLE_SIZE:
            return small_size
    return min(max(_MIN_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER * context.n_clusters), SAMPLE_SIZE)


def _search_centers(table: Array, n_clusters: int) -> Array:
    """Return the refined centres of the best candidate for the weighted `table`."""
    refiner = CandidateRefiner(table, n_clusters)

    def build_candidate(leaves: Array) -> Candidate:
        return refiner.refine_centers(_merge_leaves(leaves, n_clusters), _CANDIDATE_MAX_ITER)

    candidate_count = min(_CENTER_BUDGET // n_clusters, _MAX_CANDIDATE_COUNT)
    if candidate_count < 2:
        centers = np.concatenate(
            [_split_and_merge(*region) for region in _divide_table(table, n_clusters)]
        )
        return refiner.refine_centers(centers, _FINAL_MAX_ITER).centers

    partitioner = VariancePartitioner(table, _MAX_SPLIT_FACTOR * n_clusters)
    leaf_counts = (
        int(n_clusters * _MAX_SPLIT_FACTOR ** (index / candidate_count))
        for index in range(1, candidate_count + 1)
    )
    candidates = sorted(
        (build_candidate(partitioner.split_leaves(count)) for count in leaf_counts),
        key=_get_inertia,
    )
    best = candidates[0]
    for previous, candidate in itertools.pairwise(candidates):
        if candidate.inertia > previous.inertia * (1 + _DUPLICATE_TOLERANCE):
            union = refiner.compute_partition(np.concatenate([best.centers, candidate.centers]))
            best = min(best, build_candidate(union), key=_get_inertia)
    return refiner.refine_centers(best.centers, _FINAL_MAX_ITER).centers


def _divide_table(table: Array, n_clusters: int) -> list[tuple[Array, int]]:
    """Return regions of `table`, each with as many of `n_clusters` as Var-Part gives it.

    Ward's merging takes quadratic time, so it runs on regions of about `_CLUSTERS_PER_REGION`.
    """
    if n_clusters < 2 * _CLUSTERS_PER_REGION:
        return [(table, n_clusters)]
    partitioner = VariancePartitioner(table, n_clusters)
    partitioner.split_leaves(n_clusters // _CLUSTERS_PER_REGION)
    region_stops = partitioner.get_leaf_starts()[1:]
    partitioner.split_leaves(n_clusters)
    leaf_starts = partitioner.get_leaf_starts()
    counts = np.diff([0, *np.searchsorted(leaf_starts, region_stops), len(leaf_starts)])
    return list(zip(np.split(table, region_stops), counts.tolist(), strict=True))


def _split_and_merge(table: Array, n_clusters: int) -> Array:
    """Return `n_clusters` centres, merged from several times as many leaves of `table`."""
    leaf_count = _SINGLE_CANDIDATE_SPLIT_FACTOR * n_clusters
    return _merge_leaves(
        VariancePartitioner(table, leaf_count).split_leaves(leaf_count), n_clusters
    )


def _merge_leaves(leaves: Array, n_clusters: int) -> Array:
    """Merge the weighted table `leaves` down to `n_clusters` centres with Ward's criterion."""
    leaf_count, band_count = len(leaves), leaves.shape[1] - 1
    padded_count = round_up_to_multiple(leaf_count)
    centers = to_padded_columns(leaves[:, :-1], np.float32)
    centers[:, leaf_count:] = np.inf
    inverse_weights = np.ones(padded_count, np.float32)
    inverse_weights[:leaf_count] = leaves[:, -1].max() / leaves[:, -1]
    scratch_buffers = (
        np.empty(band_count, np.float32),
        np.empty((2, padded_count), np.float32),
        np.empty((3, padded_count), np.int64),
    )
    merge_clusters_ward(centers, inverse_weights, leaf_count, n_clusters, *scratch_buffers)
    return centers[:, np.isfinite(centers[0])].T
