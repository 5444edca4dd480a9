"""The last stage of a fit: sort the centres, and ensure that no cluster is empty once rounded."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.partial_sums import PartialSums
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.reductions import (
    ComputePartialSums,
    FindFarthestPoints,
    ReductionGenerator,
    compute_feature_range,
)
from kmeans_dask.core.search.nearest import NearestCenterSearch


class FinalCenters(NamedTuple):
    """The centres of a palette, with their statistics over all pixels."""

    centers: Array
    """Pixel values, sorted by lightness."""
    counts: Array
    inertia: float
    rounded_inertia: float
    """The inertia with centres rounded to the pixels' dtype, or NaN without `target_psnr`."""


def finalize_centers(
    dataset: FitDataset, centers: Array, distance: Distance, n_fixed_centers: int = 0
) -> FinalCenters:
    """Sort `centers`, and relocate those whose cluster is empty before or after rounding.

    `centers` are pixel values, of which the first `n_fixed_centers` are never changed. The loop
    terminates because a centre that is relocated onto a pixel stays nearest to that pixel.
    """
    space = dataset.space
    is_free = np.arange(len(centers)) >= n_fixed_centers
    centers = _ensure_opaque_center(dataset, centers, is_free)
    while True:
        order = space.argsort_by_lightness(centers)
        centers, is_free = centers[order], is_free[order]
        rounded_centers = space.round_centers(centers).astype(np.float64)
        skips_rounded = np.array_equal(rounded_centers, centers) or (
            not dataset.options.target_psnr
            and _has_sample_in_each_cluster(dataset, rounded_centers, distance)
        )
        variants = [centers] if skips_rounded else [centers, rounded_centers]
        results = dataset.run_generators(
            [_compute_value_sums(dataset, variant, distance) for variant in variants]
        )
        sums, rounded_sums = results[0], results[-1]

        fixed_colors = rounded_centers[~is_free]
        has_fixed_color = (rounded_centers[:, None] == fixed_colors).all(axis=2).any(axis=1)
        is_redundant = ((rounded_sums.counts == 0) | has_fixed_color) & is_free
        unused_clusters = np.flatnonzero(is_redundant | ((sums.counts == 0) & is_free))
        if not len(unused_clusters):
            return FinalCenters(
                centers,
                sums.counts,
                sums.compute_inertia(centers),
                rounded_sums.compute_inertia(rounded_centers)
                if dataset.options.target_psnr
                else np.nan,
            )
        farthest_points = dataset.compute_reduction(
            FindFarthestPoints(space.transform(rounded_centers), distance)
        )
        if len(indices := farthest_points.select_farthest(len(unused_clusters))):
            centers[unused_clusters[: len(indices)]] = farthest_points.values[indices]
        else:  # Every pixel equals a rounded centre.
            centers, is_free = rounded_centers[~is_redundant], is_free[~is_redundant]


def _has_sample_in_each_cluster(dataset: FitDataset, centers: Array, distance: Distance) -> bool:
    """Return whether a sample proves that no cluster is empty, which saves labelling all pixels."""
    if dataset.in_memory_points or not (sample := dataset.get_cached_sample()):
        return False
    search = NearestCenterSearch(dataset.space.transform(centers), distance, sample.features.dtype)
    return bool(np.bincount(search(sample.features), minlength=len(centers)).all())


def _compute_value_sums(
    dataset: FitDataset, centers: Array, distance: Distance
) -> ReductionGenerator[PartialSums]:
    """Assign the pixels to `centers` in feature space, and sum their pixel values."""
    center_values = None if dataset.space.is_identity else centers
    partial_sums: PartialSums = yield ComputePartialSums(
        dataset.space.transform(centers), distance, center_values=center_values
    )
    return partial_sums


def _ensure_opaque_center(dataset: FitDataset, centers: Array, is_free: Array) -> Array:
    """Make a centre opaque if any pixel is, so that opaque pixels stay opaque in the output."""
    space = dataset.space
    if not space.format.alpha or space.is_identity:
        return centers
    centers, alpha = centers.copy(), np.rint(centers[:, -1])
    centers[alpha == space.peak, -1] = space.peak
    if space.peak and alpha.max() < space.peak:
        max_features = dataset.compute_reduction(compute_feature_range).high
        if space.inverse_transform(max_features[None])[0, -1] == space.peak:
            centers[np.where(is_free, alpha, -1).argmax(), -1] = space.peak
    return centers
