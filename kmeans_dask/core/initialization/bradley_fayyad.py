"""Bradley and Fayyad, "Refining initial points for k-means clustering", 1998.

Each subset is drawn from a single chunk, so the subsets are fitted in parallel.
"""

import dataclasses
import operator
from typing import ClassVar

import numpy as np

from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.convergence import StoppingCriteria
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.histogram import ComputeHistogram, HistogramOverflow
from kmeans_dask.core.in_memory_points import InMemoryPoints
from kmeans_dask.core.initialization.context import InitContext
from kmeans_dask.core.initialization.sampled import init_macqueen
from kmeans_dask.core.lloyd import run_lloyd
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.reductions import ComputePartialSums

_MAX_SUBSET_SIZE = 2**16
_STOPPING_CRITERIA = StoppingCriteria(tol=1e-4)


@dataclasses.dataclass(frozen=True, eq=False)
class FitSubsets:
    """A block function that fits one random subset of a chunk per `pixel_indices` entry in it.

    It returns pairs of a subset index and that subset's weighted centres.
    """

    pixel_indices: Array
    n_clusters: int
    space: FeatureSpace
    distance: Distance
    seed: int
    needs_location: ClassVar = True

    def __call__(self, points: Points) -> list[tuple[int, Points]]:
        assert points.location
        offsets = points.location.find_offsets(self.pixel_indices)
        subset_indices = np.flatnonzero(offsets >= 0).tolist()
        if not subset_indices:
            return []
        rng = np.random.default_rng([self.seed, subset_indices[0]])
        sample_size = min(len(points), len(subset_indices) * _MAX_SUBSET_SIZE)
        sampled_rows = rng.choice(len(points), sample_size, replace=False)
        subset_rows = np.array_split(sampled_rows, len(subset_indices))
        return [
            (subset_index, self._fit_subset(points.take(rows), rng))
            for subset_index, rows in zip(subset_indices, subset_rows, strict=True)
            if len(rows)
        ]

    def _fit_subset(self, subset: Points, rng: np.random.Generator) -> Points:
        """Return centres weighted by pixel count: at most one per unique value of `subset`."""
        histogram = ComputeHistogram(self.space.format, len(subset))(subset)
        assert not isinstance(histogram, HistogramOverflow)
        unique_points = InMemoryPoints(self.space.transform_points(histogram.to_points()))
        initial_centers = init_macqueen(unique_points.points, self.n_clusters, self.distance, rng)
        fit = run_lloyd(initial_centers.astype(np.float64), self.distance, _STOPPING_CRITERIA)
        centers = unique_points.run_generator(fit).centers
        sums = unique_points.compute_partial_sums(ComputePartialSums(centers, self.distance))
        return Points.from_values(centers, sums.counts.astype(np.float64))


def init_bradley_fayyad(context: InitContext) -> Array:
    """Cluster the union of the subsets' centres once from each subset; return the best result."""
    dataset, distance, rng = context.dataset, context.distance, context.make_rng()
    # Selecting chunks through sampled valid pixels skips the chunks that have no data.
    valid_indices = np.sort(dataset.get_sample().indices)
    subset_count = min(context.options.subsets, len(valid_indices))
    pixel_indices = rng.choice(valid_indices, subset_count, replace=False)
    seed = int(rng.integers(2**63))
    fit_subsets = FitSubsets(pixel_indices, context.n_clusters, dataset.space, distance, seed)
    indexed_centers = dataset.reduce_chunks(fit_subsets, pixel_indices)
    subset_centers = [centers for _, centers in sorted(indexed_centers, key=operator.itemgetter(0))]
    union = InMemoryPoints(
        Points.from_values(
            np.concatenate([centers.values for centers in subset_centers]),
            np.concatenate([centers.weights for centers in subset_centers]),
        )
    )
    initializations = (
        np.resize(centers.values, (context.n_clusters, centers.values.shape[1]))
        for centers in subset_centers
    )
    results = [
        union.run_generator(run_lloyd(centers, distance, _STOPPING_CRITERIA))
        for centers in initializations
    ]
    return min(results, key=lambda result: result.history[-1].inertia).centers
