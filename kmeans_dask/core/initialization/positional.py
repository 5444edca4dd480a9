"""Initializations based on pixel positions or on the feature range. They use no sample."""

import dataclasses
from typing import ClassVar

import numpy as np

from kmeans_dask.core.initialization.context import InitContext
from kmeans_dask.core.partial_sums import compute_cluster_sums
from kmeans_dask.core.pixels import Array, get_window_shape
from kmeans_dask.core.points import Points
from kmeans_dask.core.reductions import compute_feature_range
from kmeans_dask.core.sampling import PixelSample
from kmeans_dask.kernels.hashing import assign_partition_labels


@dataclasses.dataclass(frozen=True)
class PartitionSums:
    """A block function that sums the clusters of a partition by global pixel index.

    The label is a hash of the index and `seed`, or index % `n_clusters` if `seed` is negative.
    """

    n_clusters: int
    seed: int = -1
    needs_location: ClassVar = True

    def __call__(self, points: Points) -> Array:
        assert points.location
        row_starts, row_length = points.location.get_contiguous_runs()
        labels = np.empty((len(row_starts), row_length), np.uint16)
        assign_partition_labels(row_starts, self.n_clusters, self.seed, labels)
        valid_labels = labels.ravel() if points.valid is None else labels.ravel()[points.valid]
        return compute_cluster_sums(points.features, points.weights, valid_labels, self.n_clusters)


@dataclasses.dataclass(frozen=True)
class SampleDiagonal:
    """A block function that samples evenly along the concatenated diagonals of the images."""

    n_clusters: int
    image_count: int
    needs_location: ClassVar = True

    def __call__(self, points: Points) -> PixelSample:
        location = points.location
        assert location
        image_indices, diagonal_steps = np.divmod(
            np.arange(self.n_clusters) * self.image_count, self.n_clusters
        )
        origin = [axis.start for axis in location.window]
        positions = diagonal_steps[:, None] * location.page_shape // self.n_clusters - origin
        shape = get_window_shape(location.window)
        is_in_window = ((positions >= 0) & (positions < shape)).all(axis=1)
        is_on_page = (image_indices == location.image_index) & (location.page_index == 0)
        center_indices = np.flatnonzero(is_in_window & is_on_page)
        offsets = np.ravel_multi_index(tuple(positions[center_indices].T), shape)
        return PixelSample.from_offsets(points, offsets, center_indices)


def make_random_partition(context: InitContext) -> PartitionSums:
    return PartitionSums(context.n_clusters, int(context.make_rng().integers(2**63)))


def make_modulo_partition(context: InitContext) -> PartitionSums:
    return PartitionSums(context.n_clusters)


def make_diagonal_sampler(context: InitContext) -> SampleDiagonal:
    return SampleDiagonal(context.n_clusters, context.dataset.pixels.image_count)


def init_forgy(context: InitContext) -> Array:
    """Return the means of a random partition (Forgy, 1965)."""
    return _compute_means(context.dataset.compute_reduction(make_random_partition(context)))


def init_modulo(context: InitContext) -> Array:
    """Return the means of the partition that assigns pixel i to cluster i % `n_clusters`."""
    return _compute_means(context.dataset.compute_reduction(make_modulo_partition(context)))


def init_diagonal(context: InitContext) -> Array:
    """Return the valid pixels among `n_clusters` evenly spaced pixels on the image diagonals."""
    values = context.dataset.compute_reduction(make_diagonal_sampler(context)).to_points().values
    # If none is valid, any one centre will do: empty-cluster relocation then creates the others.
    return context.dataset.space.transform(values) if len(values) else init_spread(context)[:1]


def init_spread(context: InitContext) -> Array:
    """Return centres evenly spaced from the per-band minimum to the per-band maximum."""
    feature_range = context.dataset.compute_reduction(compute_feature_range)
    return np.linspace(feature_range.low, feature_range.high, context.n_clusters)


def init_uniform(context: InitContext) -> Array:
    """Return centres drawn uniformly from the bounding box of the features."""
    feature_range = context.dataset.compute_reduction(compute_feature_range)
    shape = context.n_clusters, len(feature_range.low)
    return context.make_rng().uniform(feature_range.low, feature_range.high, shape)


def _compute_means(sums: Array) -> Array:
    """Return the means of the non-empty clusters. The last column of `sums` is the weight."""
    nonempty_sums = sums[sums[:, -1] > 0].astype(np.float64)
    return nonempty_sums[:, :-1] / nonempty_sums[:, -1:]
