"""Reductions over points in this process's memory, with incremental assignment steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kmeans_dask.core.distance import Distance
from kmeans_dask.core.partial_sums import (
    PartialSums,
    compute_cluster_sums,
    compute_sum_of_squares,
    make_integer_partial_sums,
)
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points, as_kernel_input
from kmeans_dask.core.reductions import (
    BlockFunction,
    ComputePartialSums,
    ReductionGenerator,
    run_in_lockstep,
)
from kmeans_dask.core.search.nearest import NearestCenterSearch, supports_screening
from kmeans_dask.kernels.jit import make_static_band_count
from kmeans_dask.kernels.simd import FLOAT32_PROTOTYPE
from kmeans_dask.kernels.sums import update_sums


class _AssignmentState(NamedTuple):
    """The intermediate results of an assignment step, which the next one reuses."""

    n_clusters: int
    distance: Distance
    bounding_boxes: Array
    labels: Array
    cluster_sums: Array


class InMemoryPoints:
    """Computes reductions over `points`, with the same results as the block functions give."""

    def __init__(self, points: Points) -> None:
        self.points = points
        self._state: _AssignmentState | None = None
        self._sum_of_squares: Array | None = None

    def run_generator[T](self, generator: ReductionGenerator[T]) -> T:
        """Run `generator` to completion on the points, and return its return value."""
        return run_in_lockstep([generator], self.compute_reductions)[0]

    def compute_reductions(self, block_functions: Sequence[BlockFunction]) -> list[Any]:
        """Return the result of each of `block_functions` on the points."""
        return [
            self.compute_partial_sums(function)
            if isinstance(function, ComputePartialSums)
            else function(self.points)
            for function in block_functions
        ]

    def compute_partial_sums(self, block_function: ComputePartialSums) -> PartialSums:
        """Return `block_function(points)`, computed incrementally where that is exact.

        The previous call's bounding boxes are reused, and its sums are updated only for the points
        whose label changed.
        """
        features, weights = self.points.features, self.points.weights
        centers, distance = block_function.centers, block_function.distance
        if (
            features.itemsize > 2  # Only int64 sums can be updated without rounding drift.
            or supports_screening(centers, distance)  # Incremental in the block function.
            or block_function.previous_centers is not None
            or block_function.center_values is not None
        ):
            return block_function(self.points)
        search, state = NearestCenterSearch(centers, distance, features.dtype), self._state
        if state and (state.n_clusters, state.distance) == (len(centers), distance):
            bounding_boxes, cluster_sums = state.bounding_boxes, state.cluster_sums.copy()
            labels = search.label_by_batches(features, bounding_boxes, reuse_boxes=True)
            update_sums(
                as_kernel_input(features),
                as_kernel_input(weights),
                state.labels,
                labels,
                make_static_band_count(features.shape[1]),
                FLOAT32_PROTOTYPE,
                cluster_sums,
            )
        else:
            bounding_boxes = search.allocate_bounding_boxes(features)
            labels = search.label_by_batches(features, bounding_boxes)
            cluster_sums = compute_cluster_sums(features, weights, labels, len(centers))
        if self._sum_of_squares is None:
            self._sum_of_squares = compute_sum_of_squares(features, weights)
        self._state = _AssignmentState(len(centers), distance, bounding_boxes, labels, cluster_sums)
        return make_integer_partial_sums(cluster_sums, self._sum_of_squares, centers)
