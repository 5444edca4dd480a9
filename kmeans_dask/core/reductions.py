"""The reductions that a fit computes over its pixels.

As in `dask.array.reduction`, a reduction has two stages. A block function, which is a picklable
callable, maps the `Points` of one chunk to a partial result. Partial results combine with `+`.

A block function whose `needs_location` attribute is true depends on pixel positions, so it must
run on the chunks. Any other gives the same result on a histogram of the pixels.
"""

import dataclasses
import operator
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

import numpy as np

from kmeans_dask.core.distance import Distance
from kmeans_dask.core.partial_sums import PartialSums, compute_partial_sums, compute_valid_band_sums
from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.core.points import FeatureRange, Points, as_kernel_input, compute_range
from kmeans_dask.core.search.assignment import assign_incrementally
from kmeans_dask.core.search.nearest import NearestCenterSearch, get_search, supports_screening
from kmeans_dask.kernels.nearest import find_farthest_points

type BlockFunction = Callable[[Points], Any]
type ReductionGenerator[T] = Generator[BlockFunction, Any, T]
"""An algorithm that yields block functions, is sent each reduction's result, and returns a `T`.

It never reads pixels itself, so several can share one data pass.
"""


class PixelSource(Protocol):
    """The chunks of pixels that a fit reduces: files, an array, or blocks on a cluster."""

    @property
    def format(self) -> PixelFormat: ...

    @property
    def pixel_count(self) -> int:
        """The number of pixels, including nodata pixels."""

    @property
    def image_count(self) -> int: ...

    def reduce[T](
        self, block_function: Callable[[Points], T], pixel_indices: Array | None = None, /
    ) -> T:
        """Apply `block_function` to every chunk, and combine the partial results.

        If `pixel_indices` is given, chunks that contain none of those pixels may be skipped.
        """

    def enable_cache(self) -> None:
        """Keep decoded chunks in memory, because many data passes will follow."""


def needs_chunk_location(block_function: BlockFunction) -> bool:
    """Return whether `block_function` depends on pixel positions."""
    return getattr(block_function, "needs_location", False)


def run_in_lockstep[T](
    generators: Sequence[ReductionGenerator[T]],
    compute_reductions: Callable[[list[BlockFunction]], Sequence[Any]],
) -> list[T]:
    """Run `generators` to completion, and return their return values in order.

    Each round advances every unfinished generator once, and passes the block functions that they
    yield to a single call of `compute_reductions`.
    """
    return_values: dict[int, T] = {}
    results: dict[int, Any] = dict.fromkeys(range(len(generators)))
    while results:
        block_functions = {}
        for index, result in results.items():
            try:
                block_functions[index] = generators[index].send(result)
            except StopIteration as stop:
                return_values[index] = stop.value
        computed = compute_reductions(list(block_functions.values())) if block_functions else ()
        results = dict(zip(block_functions, computed, strict=True))
    return [return_values[index] for index in range(len(generators))]


class PartialResults(tuple[Any, ...]):
    """The partial results of several block functions, which combine element-wise."""

    def __add__(self, other: tuple[Any, ...]) -> PartialResults:
        return PartialResults(map(operator.add, self, other, strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class ComputePartialSums:
    """The block function of the assignment step: it labels the points and sums each cluster."""

    centers: Array
    distance: Distance
    previous_centers: Array | None = None
    """If given, points are also labelled with these, which counts reassignments without state."""
    center_values: Array | None = None
    """`centers` as pixel values. If given, pixel values are summed instead of features."""

    def __call__(self, points: Points) -> PartialSums:
        features, weights = points.features, points.weights
        search = get_search(self.centers, self.distance, features.dtype)
        if self.center_values is not None:
            return compute_partial_sums(
                points.values, weights, search(features), self.center_values
            )
        if self.previous_centers is None and supports_screening(self.centers, self.distance):
            return assign_incrementally(points, self.centers, search)
        labels = search(features)
        if self.distance.skips_nan:
            partial_sums, _ = compute_valid_band_sums(features, labels, self.centers)
        else:
            partial_sums = compute_partial_sums(features, weights, labels, self.centers)
        if self.previous_centers is None:
            return partial_sums
        previous_search = NearestCenterSearch(self.previous_centers, self.distance, features.dtype)
        is_reassigned = labels != previous_search(features)
        reassigned_weight = (
            weights[is_reassigned].sum().item()
            if len(weights)
            else int(np.count_nonzero(is_reassigned))
        )
        return dataclasses.replace(partial_sums, reassigned_weight=reassigned_weight)


@dataclasses.dataclass(frozen=True, eq=False)
class FarthestPoints:
    """The point of each cluster that is farthest from its centre. An empty one has distance 0."""

    distances: Array
    features: Array
    values: Array

    def __add__(self, other: FarthestPoints) -> FarthestPoints:
        # As in the kernel, a tie goes to the lexicographically smallest value, so that the result
        # does not depend on the order of the chunks.
        first_unequal_band = (self.values != other.values).argmax(axis=1)[:, None]
        is_smaller = np.take_along_axis(other.values < self.values, first_unequal_band, axis=1)
        is_farther = (other.distances > self.distances)[:, None]
        use_other = np.where((other.distances == self.distances)[:, None], is_smaller, is_farther)
        return FarthestPoints(
            np.maximum(self.distances, other.distances),
            np.where(use_other, other.features, self.features),
            np.where(use_other, other.values, self.values),
        )

    def select_farthest(self, max_count: int) -> Array:
        """Return the indices of up to `max_count` points of non-zero distance, farthest first."""
        indices = np.argsort(-self.distances, kind="stable")[:max_count]
        return indices[self.distances[indices] > 0]


@dataclasses.dataclass(frozen=True, eq=False)
class FindFarthestPoints:
    """The block function that finds each cluster's farthest point."""

    centers: Array
    distance: Distance

    def __call__(self, points: Points) -> FarthestPoints:
        n_clusters = len(self.centers)
        distances, row_indices = np.zeros(n_clusters), np.zeros(n_clusters, np.int64)
        if not len(points):
            return FarthestPoints(distances, self.centers, self.centers)
        search = NearestCenterSearch(self.centers, self.distance, points.features.dtype)
        features, values = as_kernel_input(points.features), as_kernel_input(points.values)
        labels = search(features)
        if self.distance.skips_nan:
            # Filled from its centre, a point keeps its distance and can become a centre itself.
            centers = self.centers.astype(features.dtype)
            features = values = as_kernel_input(
                np.where(np.isnan(features), centers[labels], features)
            )
        find_farthest_points(
            features, values, labels, search.center_columns, search.scale, distances, row_indices
        )
        return FarthestPoints(distances, features[row_indices] * 1.0, values[row_indices] * 1.0)


def compute_feature_range(points: Points) -> FeatureRange:
    """Return the range of each feature of `points`, ignoring NaN. This is a block function."""
    known_range = points.value_range if points.features is points.values else None
    feature_range = known_range or compute_range(points.features)
    assert feature_range
    return feature_range
