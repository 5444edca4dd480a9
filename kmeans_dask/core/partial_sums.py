"""The sufficient statistics of an assignment step, from which means and inertia are computed.

Sums of integer pixels are exact, so they do not depend on the order in which chunks are combined.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import allocate_aligned, as_kernel_input
from kmeans_dask.kernels.jit import MAX_COLOR_BAND_COUNT, make_static_band_count
from kmeans_dask.kernels.missing_bands import accumulate_valid_bands
from kmeans_dask.kernels.simd import LANE_COUNT
from kmeans_dask.kernels.sums import (
    accumulate_floats,
    accumulate_residuals,
    accumulate_short_integers,
    accumulate_squares,
    accumulate_sums,
)

_ACCUMULATOR_ROW_COUNT = 32


@dataclass(frozen=True, eq=False)
class PartialSums:
    """The per-cluster sums of some labelled points. Those of disjoint points combine with `+`."""

    cluster_sums: Array
    """Shape (n_clusters, n_bands + 1): each cluster's sum in each band, then its total weight."""
    reference_points: Array
    """A point near each centre. Squares about it avoid the cancellation of squares about zero."""
    squared_deviations: Array
    """For each band, the sum of squared differences from the points to their reference points."""
    reassigned_weight: float = 0
    """The total weight of the points that changed cluster, or 0 if it was not computed."""
    missing_counts: Array | int = 0
    """For each cluster and band, the number of points that have NaN there, or 0 for none."""

    def __add__(self, other: PartialSums) -> PartialSums:
        return PartialSums(
            self.cluster_sums + other.cluster_sums,
            self.reference_points,
            self.squared_deviations + other.squared_deviations,
            self.reassigned_weight + other.reassigned_weight,
            self.missing_counts + other.missing_counts,
        )

    @property
    def counts(self) -> Array:
        """The total weight of each cluster."""
        return self.cluster_sums[:, -1]

    @property
    def band_counts(self) -> Array:
        """The weight of each cluster's valid values, which broadcasts to (n_clusters, n_bands)."""
        return self.cluster_sums[:, -1:] - self.missing_counts

    def compute_means(self, default: Array) -> Array:
        """Return each cluster's mean, or its row of `default` if the cluster is empty."""
        sums = self.cluster_sums[:, :-1].astype(np.float64)
        counts = self.band_counts.astype(np.float64)
        return np.divide(sums, counts, out=default.astype(np.float64), where=counts > 0)

    def compute_band_inertia(self, centers: Array) -> Array:
        """Return, for each band, the sum of squared differences from the points to `centers`."""
        sums, counts = self.cluster_sums[:, :-1], self.band_counts
        # For reference point r: sum((x - c)^2) = sum((x - r)^2) + (c - r)(n(c - r) - 2 sum(x - r)).
        first_moments = (sums - counts * self.reference_points).astype(np.float64)
        offsets = centers - self.reference_points.astype(np.float64)
        correction = offsets * (counts.astype(np.float64) * offsets - 2 * first_moments)
        squared_deviations = self.squared_deviations.astype(np.float64)
        band_inertia: Array = np.maximum(squared_deviations + correction.sum(axis=0), 0)
        return band_inertia

    def compute_inertia(self, centers: Array, scale: tuple[float, ...] | None = None) -> float:
        """Return the sum of squared distances to `centers`, with bands multiplied by `scale`."""
        band_inertia = self.compute_band_inertia(centers)
        return float((band_inertia * np.square(scale) if scale else band_inertia).sum())


def has_exact_sums(values: Array) -> bool:
    """Return whether `values` are summed as integers."""
    return values.dtype.kind != "f" and values.itemsize < 8


def compute_partial_sums(
    values: Array, weights: Array, labels: Array, centers: Array
) -> PartialSums:
    """Sum `values` by their `labels`, which index `centers`. Empty `weights` are all 1."""
    cluster_sums, squares = compute_moments(values, weights, labels, centers)
    if has_exact_sums(values):
        return make_integer_partial_sums(cluster_sums, squares, centers)
    return PartialSums(cluster_sums, centers * 1.0, squares)


def compute_valid_band_sums(
    values: Array, labels: Array, centers: Array
) -> tuple[PartialSums, Array]:
    """Sum the unweighted `values` that are not NaN. Also return each cluster's squared errors."""
    centers = np.array(centers, np.float64, order="C")
    sums, missing_counts, squared_errors = np.zeros((3, *centers.shape))
    accumulate_valid_bands(
        as_kernel_input(values), labels, centers, sums, missing_counts, squared_errors
    )
    counts = np.bincount(labels, minlength=len(centers))[:, None]
    partial_sums = PartialSums(
        np.hstack([sums, counts]), centers, squared_errors.sum(axis=0), 0, missing_counts
    )
    return partial_sums, squared_errors


def compute_moments(
    values: Array, weights: Array, labels: Array, centers: Array
) -> tuple[Array, Array]:
    """Return the cluster sums and each band's squares, about zero if exact, else `centers`."""
    is_vectorized = values.shape[1] > MAX_COLOR_BAND_COUNT and not len(weights)
    if not has_exact_sums(values):
        values = values.astype(np.result_type(values, np.float32), copy=False)
        if is_vectorized:
            return _compute_float_moments(values, labels, centers)
        squares = compute_cluster_squared_errors(values, weights, labels, centers).sum(axis=0)
    elif is_vectorized and values.itemsize <= 2:
        return _compute_short_integer_moments(values, labels, len(centers))
    else:
        squares = compute_sum_of_squares(values, weights)
    return compute_cluster_sums(values, weights, labels, len(centers)), squares


def _compute_float_moments(values: Array, labels: Array, centers: Array) -> tuple[Array, Array]:
    """Return the moments of many unweighted float bands, in one vectorized pass."""
    n_clusters, band_count = centers.shape
    padded_count = band_count + -band_count % LANE_COUNT
    padded_centers, sums = allocate_aligned((2, n_clusters, padded_count), np.float64)
    padded_centers[:, :band_count], squares = centers, np.zeros(padded_count)
    for arguments in _iter_padded_rows(values, labels):
        accumulate_floats(*arguments, padded_centers, sums, squares)
    counts = np.bincount(labels[: len(values)], minlength=n_clusters)
    return np.column_stack([sums[:, :band_count], counts]), squares[:band_count]


def _compute_short_integer_moments(
    values: Array, labels: Array, n_clusters: int
) -> tuple[Array, Array]:
    """Return the moments of many unweighted bands of up to 16 bits, in one vectorized pass."""
    band_count = values.shape[1]
    buffer = allocate_aligned((n_clusters + 2, band_count + -band_count % LANE_COUNT), np.int32)
    cluster_sums = np.zeros((n_clusters, band_count + 1), np.int64)
    squares = np.zeros(band_count, np.int64)
    for arguments in _iter_padded_rows(values, labels):
        accumulate_short_integers(*arguments, buffer, cluster_sums, squares)
    # As uint64, the squares of 2**32 rows fit.
    return cluster_sums, squares.view(np.uint64).astype(object)


def _iter_padded_rows(values: Array, labels: Array) -> Iterator[tuple[Array, int, Array]]:
    """Yield (rows, row count, labels) for kernels that read whole vectors from each row.

    They read past the end of a row, so the last rows come in a longer copy.
    """
    row_count, band_count = values.shape
    tail_count = min(math.ceil(-band_count % LANE_COUNT / band_count), row_count)
    head_count = row_count - tail_count
    yield as_kernel_input(values), head_count, labels
    if tail_count:
        tail = np.zeros((tail_count + LANE_COUNT, band_count), values.dtype)
        tail[:tail_count] = values[head_count:]
        yield as_kernel_input(tail), tail_count, labels[head_count:]


def make_integer_partial_sums(
    cluster_sums: Array, sum_of_squares: Array, centers: Array
) -> PartialSums:
    """Build exact `PartialSums` from `sum_of_squares`, which is about zero, and `cluster_sums`."""
    reference_points = np.rint(centers).astype(np.int64)
    max_product = float(np.abs(reference_points).max()) ** 2 * float(cluster_sums[:, -1].sum())
    may_overflow = max(max_product, sum_of_squares.max()) > 2**60
    exact_sums = cluster_sums.astype(object) if may_overflow else cluster_sums
    sums, counts = exact_sums[:, :-1], exact_sums[:, -1:]
    # For reference point r: sum((x - r)^2) = sum(x^2) - r(2 sum(x) - nr).
    correction = (reference_points * (2 * sums - counts * reference_points)).sum(axis=0)
    return PartialSums(cluster_sums, reference_points, sum_of_squares - correction.astype(object))


def compute_cluster_sums(values: Array, weights: Array, labels: Array, n_clusters: int) -> Array:
    """Return `PartialSums.cluster_sums`, as Python integers where int64 could overflow."""
    band_count = values.shape[1]
    inputs = as_kernel_input(values), as_kernel_input(weights)

    def compute_sums(dtype: type[np.number]) -> Array:
        cluster_sums = np.zeros((n_clusters, band_count + 1), dtype)
        accumulate_sums(*inputs, labels, make_static_band_count(band_count), cluster_sums)
        return cluster_sums

    if values.dtype.kind == "f":
        return compute_sums(np.float64)
    return compute_sums(np.int64) if values.itemsize <= 2 else _compute_exact_sums(compute_sums)


def compute_cluster_squared_errors(
    values: Array, weights: Array, labels: Array, centers: Array
) -> Array:
    """Return the sum of squared differences from `centers`, for each cluster and band."""
    squared_errors = np.zeros(centers.shape)
    centers = np.ascontiguousarray(centers, np.float64)
    accumulate_residuals(
        as_kernel_input(values), as_kernel_input(weights), labels, centers, squared_errors
    )
    return squared_errors


def compute_sum_of_squares(values: Array, weights: Array) -> Array:
    """Return each band's weighted sum of the squares of integer `values`, as Python integers."""
    band_count = values.shape[1]
    inputs = as_kernel_input(values), as_kernel_input(weights)

    def compute_sums(dtype: type[np.number]) -> Array:
        accumulators = np.zeros((_ACCUMULATOR_ROW_COUNT, band_count), dtype)
        accumulate_squares(*inputs, make_static_band_count(band_count), accumulators)
        return accumulators.sum(axis=0)

    total_weight = int(weights.sum()) if len(weights) else len(values)
    if total_weight << 16 * values.itemsize < 2**63:
        return compute_sums(np.int64).astype(object)
    return _compute_exact_sums(compute_sums)


def _compute_exact_sums(compute_sums: Callable[[type[np.number]], Array]) -> Array:
    """Return the result of `compute_sums` as Python integers, even where it overflows int64.

    The int64 sum is exact modulo 2**64, and the float64 sum gives the number of wraparounds.
    """
    wrapped_sums = compute_sums(np.int64)
    wrap_counts = np.rint((compute_sums(np.float64) - wrapped_sums) / 2.0**64).astype(np.int64)
    exact_sums: Array = wrapped_sums.astype(object) + wrap_counts.astype(object) * 2**64
    return exact_sums
