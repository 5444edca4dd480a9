"""Screens: fast approximate searches that prove most labels, and leave the rest undecided.

A screen never changes a label, so the choice of screens may depend on the chunk and on BLAS.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import allocate_aligned, as_kernel_input
from kmeans_dask.kernels.screening import (
    MAX_QUANTIZED_NORM,
    ROW_GROUP_SIZE,
    project_points,
    screen_points,
)
from kmeans_dask.kernels.simd import LANE_COUNT, TRANSPOSE_SIZE

ALL_ROWS: Array = np.empty(0, np.int64)
"""The empty array of row indices, which selects every row."""

_FLOAT32_ROUNDOFF = 2.0**-24
# Roundings other than those of a dot product: of its operands, the bias and the final sums.
_EXTRA_ROUNDING_COUNT = 8
# If the centres spread less or more than this, float32 products could underflow or overflow.
_MIN_SPREAD, _MAX_SPREAD = 1e-12, 1e12
_MAX_AXIS_COUNT = 24
# Choosing an approximation takes about as long as a third of this many multiply-adds.
_MIN_APPROXIMATION_WORK = 2**26
_SAMPLE_ROW_COUNT = 128
# The costs of loading a band, quantizing it, and comparing a centre's score, in multiply-adds.
_LOAD_COST, _QUANTIZATION_COST, _COMPARISON_COST = 6, 3, 4
# Points may be this many times as far from the origin as the farthest sampled point.
_QUANTIZATION_HEADROOM = 1.5
# Covers the rounding of the bounds on an approximation's error.
_ERROR_BOUND_FACTOR = 1.01
# Pruning costs as much as a few centres for each tile, and needs a table of all pairs of centres.
_MIN_PRUNED_CLUSTERS, _MAX_PRUNED_CLUSTERS, _MIN_PRUNED_ROWS_PER_CLUSTER = 24, 1024, 64


class Screen(NamedTuple):
    """The centres as `screen_points` takes them. Points x and centres c are relative to `origin`.

    A squared distance is computed as |x|^2 + |c|^2 - 2 x.c. The product x.c is in float32, unless
    it is approximated by projection (`axes`) or by quantization (`quantized_coefficients`).
    """

    scale: Array
    origin: Array
    coefficients: Array
    """-2c for each centre, in the coordinates of `axes` if there are any."""
    biases: Array
    """|c|^2 for each centre, padded with infinity."""
    n_clusters: int
    label_mask: int
    relative_error: float
    score_error: float
    """The part of `relative_error` that differs between the centres."""
    axes: Array = np.empty((0, 0), np.float32)
    quantized_coefficients: Array = np.empty((0, 0), np.int32)
    """The centres as pairs of int16."""
    point_factor: float = 1.0
    """The factor that quantizes a point."""
    product_factor: float = 1.0
    """The factor that converts a quantized product to -2 x.c."""
    max_center_error: float = 0.0
    """The largest distance from a centre to its approximation."""
    absolute_error: float = 0.0
    """The bound on the error that the quantization of a point causes."""
    coefficient_columns: Array = np.empty((0, 0), np.float32)
    """`coefficients` transposed, and padded like `biases`."""
    separations: Array = np.empty((0, 0), np.float32)
    """Upper bounds on the distances between the rows of `coefficients`. Empty disables pruning."""
    neighbor_gaps: Array = np.empty(0, np.float32)
    """The squared distance from each centre to the nearest other."""

    def label_rows(
        self, features: Array, rows: Array, diameters: Array, labels: Array, margins: Array
    ) -> Array:
        """Write the `labels` and `margins` of `rows`, and return the undecided positions in them.

        `screen_points` describes the parameters.
        """
        undecided = np.empty(len(rows) or len(features), np.int64)
        tiles = allocate_aligned((2 + len(self.axes) + len(self.scale), LANE_COUNT), np.float32)
        keys, projection, tile = tiles[:2], tiles[2 : -len(self.scale)], tiles[-len(self.scale) :]
        buffers = np.empty(LANE_COUNT, np.int64), tile, projection, keys.view(np.int32)
        pivot, pivot_scores = np.empty_like(self.scale, np.float32), np.empty_like(self.biases)
        pruning_buffers = pivot, pivot_scores, np.empty(self.n_clusters + 1, np.uint64)
        undecided_count = screen_points(
            as_kernel_input(features), rows, *self, diameters,
            *buffers, *pruning_buffers, labels, margins, undecided,
        )  # fmt: skip
        return undecided[:undecided_count]


def make_screens(centers: Array, scale: Array, features: Array, row_count: int) -> list[Screen]:
    """Return the screens for `row_count` points such as `features`, the cheapest first.

    `centers` are already multiplied by `scale`. Both have the dtype of the exact distances.
    """
    origin = centers.mean(axis=0, dtype=np.float64).astype(scale.dtype)
    deviations = np.subtract(centers, origin, dtype=np.float64, order="C")
    if not _MIN_SPREAD < np.abs(deviations).max() < _MAX_SPREAD:
        return []
    screen = Screen(
        _pad_rows(scale, TRANSPOSE_SIZE),
        _pad_rows(origin, TRANSPOSE_SIZE),
        _pad_rows((-2 * deviations).astype(np.float32), ROW_GROUP_SIZE),
        _pad_rows(_compute_squared_norms(deviations).astype(np.float32), LANE_COUNT, np.inf),
        n_clusters=len(centers),
        label_mask=2 ** (len(centers) - 1).bit_length() - 1,
        relative_error=compute_relative_error(len(scale)),
        score_error=compute_relative_error(len(scale)),
    )
    if row_count * centers.size < _MIN_APPROXIMATION_WORK:
        return [screen]
    sample = features[:: max(len(features) // _SAMPLE_ROW_COUNT, 1)] * scale.astype(np.float64)
    screens = [*_select_approximation(screen, deviations, sample - origin), screen]
    max_pruned_count = min(_MAX_PRUNED_CLUSTERS, row_count // _MIN_PRUNED_ROWS_PER_CLUSTER)
    if _MIN_PRUNED_CLUSTERS <= len(centers) <= max_pruned_count:
        screens[0] = _enable_pruning(screens[0])
    return screens


def project_features(features: Array, scale: Array, origin: Array, axes: Array) -> Array:
    """Return the coordinates of `features * scale - origin` along `axes`, then the residual norm.

    The result is float32, and is the same on every CPU.
    """
    padded_axes = _pad_rows(axes.astype(np.float32), ROW_GROUP_SIZE)
    scale, origin = _pad_rows(scale, TRANSPOSE_SIZE), _pad_rows(origin, TRANSPOSE_SIZE)
    tile_count = -(-len(features) // LANE_COUNT)
    tiles = np.empty((tile_count, len(padded_axes) + 1, LANE_COUNT), np.float32)
    buffers = np.empty(LANE_COUNT, np.int64), allocate_aligned((len(scale), LANE_COUNT), np.float32)
    project_points(as_kernel_input(features), ALL_ROWS, scale, origin, padded_axes, *buffers, tiles)
    squared_residuals = tiles[:, -1] - np.square(tiles[:, :-1]).sum(axis=1)
    tiles[:, len(axes)] = np.sqrt(np.maximum(squared_residuals, 0))
    return tiles[:, : len(axes) + 1].transpose(0, 2, 1).reshape(-1, len(axes) + 1)[: len(features)]


def compute_relative_error(band_count: int, axis_count: int = 0) -> float:
    """Return the bound on a float32 dot product's error, relative to the product of the norms."""
    rounding_count = band_count + axis_count + _EXTRA_ROUNDING_COUNT
    # Each projected coordinate has the error of a whole dot product.
    return rounding_count * _FLOAT32_ROUNDOFF * (1 + math.sqrt(axis_count))


def _select_approximation(screen: Screen, centers: Array, sample: Array) -> list[Screen]:
    """Return the approximation of `screen` that labels the `sample` points fastest, if any helps.

    A coarser approximation costs less, but leaves more points for `screen` to decide.
    """
    if not np.abs(sample).max() < _MAX_SPREAD:
        return []
    n_clusters, band_count = centers.shape
    scores = _compute_squared_norms(centers) - 2 * sample @ centers.T
    gaps = np.diff(np.partition(scores, 1)[:, :2])
    fixed_cost = _LOAD_COST * band_count + _COMPARISON_COST * n_clusters
    full_cost = fixed_cost + centers.size

    def estimate_costs(product_costs: Array | float, errors: Array) -> Array:
        # The undecided rows are scattered, which doubles their cost.
        costs: Array = fixed_cost + product_costs + (gaps < 2 * errors).mean(axis=0) * 2 * full_cost
        return costs

    norms = np.sqrt(_compute_squared_norms(sample))[:, None]
    quantized = _quantize_screen(screen, centers, norms.max())
    [quantized_cost] = estimate_costs(
        centers.size / 2 + _QUANTIZATION_COST * band_count + 2 * n_clusters,
        2 * norms * quantized.max_center_error + quantized.absolute_error,
    )
    axes = _find_axes(centers)
    axis_counts = (np.arange(len(axes)) // ROW_GROUP_SIZE + 1) * ROW_GROUP_SIZE
    projected_costs = estimate_costs(
        axis_counts * (n_clusters + band_count),
        2 * _compute_residuals(sample, axes) * _compute_residuals(centers, axes).max(axis=0),
    )
    if projected_costs.min() < min(quantized_cost, full_cost):
        return [_project_screen(screen, centers, axes[: axis_counts[projected_costs.argmin()]])]
    return [quantized] if quantized_cost < full_cost else []


def _find_axes(centers: Array) -> Array:
    """Return orthonormal rows near the principal axes of `centers`, by subspace iteration."""
    axis_count = max(min(centers.size // sum(centers.shape), _MAX_AXIS_COUNT), 1)
    vectors = centers.T @ (centers @ _make_random_vectors(centers.shape[1])[:, :axis_count])
    axes: Array = np.linalg.qr(centers.T @ (centers @ vectors)).Q.T
    return axes


@functools.lru_cache(1)
def _make_random_vectors(band_count: int) -> Array:
    return np.random.default_rng(0).standard_normal((band_count, _MAX_AXIS_COUNT))


def _project_screen(screen: Screen, centers: Array, axes: Array) -> Screen:
    """Return `screen` with products along `axes` only."""
    axes = _pad_rows(axes, ROW_GROUP_SIZE)
    coordinates = centers @ axes.T
    return screen._replace(
        coefficients=_pad_rows((-2 * coordinates).astype(np.float32), ROW_GROUP_SIZE),
        relative_error=compute_relative_error(centers.shape[1], len(axes)),
        score_error=compute_relative_error(len(axes)),
        axes=axes.astype(np.float32),
        max_center_error=_ERROR_BOUND_FACTOR * _compute_max_norm(centers - coordinates @ axes),
    )


def _quantize_screen(screen: Screen, centers: Array, max_point_norm: float) -> Screen:
    """Return `screen` with products of int16, which leaves much farther points undecided."""
    max_center_norm = _compute_max_norm(centers)
    max_norm = max(_QUANTIZATION_HEADROOM * max_point_norm, max_center_norm)
    point_factor = float(np.float32(MAX_QUANTIZED_NORM / max_norm))
    center_factor = MAX_QUANTIZED_NORM / max_center_norm
    integers = np.rint(centers * center_factor)
    pairs = np.ascontiguousarray(_pad_rows(integers.T, 2).T, "<i2").view("<i4").astype(np.int32)
    approximations = integers / center_factor
    max_point_error = math.sqrt(centers.shape[1]) / 2 / point_factor
    return screen._replace(
        quantized_coefficients=_pad_rows(pairs, ROW_GROUP_SIZE),
        score_error=compute_relative_error(0),
        point_factor=point_factor,
        product_factor=-2 / (point_factor * center_factor),
        max_center_error=_ERROR_BOUND_FACTOR * _compute_max_norm(centers - approximations),
        absolute_error=_ERROR_BOUND_FACTOR
        * 2
        * max_point_error
        * _compute_max_norm(approximations),
    )


def _enable_pruning(screen: Screen) -> Screen:
    """Return `screen` with the tables with which it skips the centres that are far from a tile."""
    rows = screen.coefficients[: screen.n_clusters].astype(np.float64)
    squared_norms = _compute_squared_norms(rows)
    # The factor adds more than the rounding error.
    squared_distances = (squared_norms[:, None] + squared_norms) * (1 + 1e-9) - 2 * rows @ rows.T
    columns, separations = (
        np.ascontiguousarray(_pad_rows(table, LANE_COUNT).T, np.float32)
        for table in (rows, np.sqrt(squared_distances))
    )
    np.fill_diagonal(squared_distances, np.inf)
    neighbor_gaps = (squared_distances.min(axis=1) / 4).astype(np.float32)
    return screen._replace(
        coefficient_columns=columns, separations=separations, neighbor_gaps=neighbor_gaps
    )


def _compute_squared_norms(rows: Array) -> Array:
    squared_norms: Array = np.einsum("ij,ij->i", rows, rows)
    return squared_norms


def _compute_max_norm(rows: Array) -> float:
    return math.sqrt(_compute_squared_norms(rows).max())


def _compute_residuals(rows: Array, axes: Array) -> Array:
    """Return the distance from each of `rows` to the span of each number of leading `axes`."""
    squared_projections = np.square(rows @ axes.T).cumsum(axis=1)
    residuals: Array = np.sqrt(np.abs(_compute_squared_norms(rows)[:, None] - squared_projections))
    return residuals


def _pad_rows(array: Array, multiple: int, fill_value: float = 0) -> Array:
    """Return a C-contiguous copy of `array`, with rows of `fill_value` up to a `multiple`."""
    padded = np.empty((len(array) + -len(array) % multiple, *array.shape[1:]), array.dtype)
    padded[: len(array)], padded[len(array) :] = array, fill_value
    return padded
