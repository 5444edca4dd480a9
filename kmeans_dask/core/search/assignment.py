"""An assignment step that reuses a block's labels and sums from the previous step.

A point is searched again only when the centres have moved by more than its margin (Hamerly,
"Making k-means even faster", 2010), and the sums are updated only for points that change cluster.
The labels are those of a full search, so the state of a block may be lost at any time.
"""

from weakref import WeakKeyDictionary

import numpy as np

from kmeans_dask.core.partial_sums import (
    PartialSums,
    compute_moments,
    has_exact_sums,
    make_integer_partial_sums,
)
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.search.nearest import NearestCenterSearch, round_up_to_multiple
from kmeans_dask.core.search.screening import ALL_ROWS, compute_relative_error
from kmeans_dask.kernels.screening import decrease_margins, store_labels

# Updating the sums for a point costs several times as much as adding it.
_MAX_MOVED_FRACTION = 0.2
# Float sums are recomputed before cancellation costs them more than five of their digits.
_MAX_CANCELLATION = 1e5
# The first search and the sums take turns on slices of this size, which stay in the CPU's cache.
_SLICE_BYTES = 2**23
# A cluster's diameter is this multiple of its root-mean-square radius, measured on a sample.
_DIAMETER_FACTOR, _SAMPLES_PER_CLUSTER = 4.5, 32
_MIN_POINTS_PER_CENTER_PAIR = 2


def assign_incrementally(
    points: Points, centers: Array, search: NearestCenterSearch
) -> PartialSums:
    """Return the sums of `points`, labelled by `search` for `centers`.

    This is faster if the previous call for the same `Points` object had similar centres.
    """
    # The state is removed while in use, so no other thread and no exception can corrupt it.
    state = _STATES.pop(points, None)
    search.prepare_screens(points.features)
    if state and state.is_compatible(search):
        state.update_sums(points, centers, *state.update_labels(points, search))
    else:
        state = _BlockState(points, centers, search)
    _STATES[points] = state
    return state.sums


class _BlockState:
    """The labels, margins and sums of a block's points, for the centres of the last search.

    A margin plus twice the point's distance is at most the diameter of its cluster. By the triangle
    inequality, the margin to a centre beyond that diameter is larger by the excess, so the shifts
    of distant centres do not count.
    """

    sums: PartialSums
    _removed_weights: Array

    def __init__(self, points: Points, centers: Array, search: NearestCenterSearch) -> None:
        self._centers, self._scale = search.scaled_centers.astype(np.float64), search.scale
        self._diameters = _estimate_diameters(points.features, search)
        self._labels = np.zeros(round_up_to_multiple(len(points)), np.uint16)
        self._margins = np.zeros(len(self._labels), np.float32)
        self._compute_sums(points, centers, search)

    def is_compatible(self, search: NearestCenterSearch) -> bool:
        """Return whether `search` differs from the last one only in the centres' positions."""
        return (
            search.n_clusters == len(self._centers)
            and search.scale.dtype == self._scale.dtype
            and np.array_equal(search.scale, self._scale)
        )

    def update_labels(self, points: Points, search: NearestCenterSearch) -> tuple[Array, Array]:
        """Label `points` by `search`. Return the rows that changed, and their previous labels."""
        centers = search.scaled_centers.astype(np.float64)
        new_labels = self._find_permutation(centers)
        decrements = self._compute_decrements(centers[new_labels] if len(new_labels) else centers)
        if len(new_labels):
            self._reorder_clusters(np.argsort(new_labels))
        self._centers = centers
        rows = np.empty(len(points), np.int64)
        rows = rows[
            : decrease_margins(
                len(points), self._labels, new_labels, decrements, self._margins, rows
            )
        ]
        if not len(rows):
            return rows, self._labels[:0]
        labels = np.empty(round_up_to_multiple(len(rows)), np.uint16)
        margins = np.empty(len(labels), np.float32)
        search.label_by_screens(points.features, rows, self._diameters, labels, margins)
        moved_count = store_labels(rows, labels, margins, self._labels, self._margins)
        return rows[:moved_count], labels[:moved_count]

    def _find_permutation(self, centers: Array) -> Array:
        """Return each previous centre's new label if `centers` were reordered, else no labels."""
        shifts = np.linalg.norm(centers - self._centers, axis=1)
        if (shifts > self._diameters / _DIAMETER_FACTOR / 4).any():
            new_labels = _compute_separations(self._centers, centers).argmin(axis=1)
            if (np.diff(new_labels) < 0).any() and np.bincount(new_labels).max() == 1:
                return new_labels.astype(np.uint16)
        return np.empty(0, np.uint16)

    def _reorder_clusters(self, order: Array) -> None:
        sums = self.sums
        self.sums = PartialSums(
            sums.cluster_sums[order], sums.reference_points[order], sums.squared_deviations
        )
        self._diameters, self._removed_weights = (
            self._diameters[order],
            self._removed_weights[order],
        )

    def _compute_decrements(self, centers: Array) -> Array:
        """Return, for each label, the most that a margin shrinks by as the centres move."""
        shifts = np.linalg.norm(centers - self._centers, axis=1)
        # A margin allows for rounding in proportion to the distances, which grow with the shifts.
        relative_error = compute_relative_error(centers.shape[1])
        shifts *= 1 + relative_error
        other_shifts: Array | float = shifts.max()
        # Only a cluster that is small relative to the spread of the centres can gain from this.
        if (
            self._diameters.min()
            < 2 * np.linalg.norm(self._centers - self._centers[0], axis=1).max()
        ):
            separations = _compute_separations(self._centers, self._centers) * (1 - relative_error)
            excesses = np.maximum(separations - self._diameters[:, None], 0)
            other_shifts = (shifts - excesses).max(axis=1)
        decrements: Array = np.minimum(shifts + other_shifts, np.finfo(np.float32).max)
        return decrements.astype(np.float32)

    def _compute_sums(
        self, points: Points, centers: Array, search: NearestCenterSearch | None = None
    ) -> None:
        """Sum all `points` by their labels, which `search` assigns first if it is given."""
        row_bytes = points.features.shape[1] * points.features.itemsize
        min_step = _SAMPLES_PER_CLUSTER * len(centers)
        step, moments = round_up_to_multiple(max(_SLICE_BYTES // row_bytes, min_step)), None
        for start in range(0, len(points) or 1, step):
            rows = slice(start, start + step)
            features, labels = points.features[rows], self._labels[rows]
            if search:
                margins = self._margins[rows]
                search.label_by_screens(features, ALL_ROWS, self._diameters, labels, margins)
            sums, squares = compute_moments(features, points.weights[rows], labels, centers)
            moments = (moments[0] + sums, moments[1] + squares) if moments else (sums, squares)
        assert moments
        if has_exact_sums(points.features):
            self._sum_of_squares = moments[1]
            self.sums = make_integer_partial_sums(*moments, centers)
        else:
            self.sums = PartialSums(moments[0], centers * 1.0, moments[1])
        # The magnitudes of the terms since this call, which bound the rounding errors.
        self._inertia_magnitude, self._removed_weights = 0.0, np.zeros(len(centers))

    def update_sums(
        self, points: Points, centers: Array, moved_rows: Array, previous_labels: Array
    ) -> None:
        """Update `sums` for `centers`, and for the `moved_rows`, whose labels changed."""
        if len(moved_rows) > _MAX_MOVED_FRACTION * len(points):
            self._compute_sums(points, centers)
            return
        moved, sums = points.take(moved_rows), self.sums
        (added_sums, added_squares), (removed_sums, removed_squares) = (
            compute_moments(moved.features, moved.weights, labels, centers)
            for labels in (self._labels[moved_rows], previous_labels)
        )
        cluster_sums = sums.cluster_sums + (added_sums - removed_sums)
        if has_exact_sums(points.features):
            self.sums = make_integer_partial_sums(cluster_sums, self._sum_of_squares, centers)
            return

        band_inertia = sums.compute_band_inertia(centers)
        self.sums = PartialSums(
            cluster_sums, centers * 1.0, band_inertia + (added_squares - removed_squares)
        )
        shift_terms = np.abs((centers - sums.reference_points) * sums.cluster_sums[:, :-1])
        magnitudes = sums.squared_deviations + band_inertia + shift_terms.sum(axis=0)
        band_weights = np.square(self._scale, dtype=np.float64)
        self._inertia_magnitude += magnitudes @ band_weights
        self._removed_weights += removed_sums[:, -1]
        inertia = self.sums.squared_deviations @ band_weights
        # The second condition also gives an emptied cluster sums of exactly zero.
        is_accurate = (
            self._inertia_magnitude <= _MAX_CANCELLATION * inertia
            and (self._removed_weights <= _MAX_CANCELLATION * self.sums.counts).all()
        )
        if not is_accurate:
            self._compute_sums(points, centers)


_STATES: WeakKeyDictionary[Points, _BlockState] = WeakKeyDictionary()


def _estimate_diameters(features: Array, search: NearestCenterSearch) -> Array:
    """Return a diameter that covers most points of each cluster, or infinity if it is unknown."""
    diameters = np.full(search.n_clusters, np.inf)
    if len(features) >= _MIN_POINTS_PER_CENTER_PAIR * search.n_clusters**2:
        sample_size = _SAMPLES_PER_CLUSTER * search.n_clusters
        sample = np.ascontiguousarray(features[:: max(len(features) // sample_size, 32)])
        labels = search(sample)
        differences = sample * search.scale - search.scaled_centers[labels]
        squared_distances = np.einsum("ij,ij->i", differences, differences)
        counts = np.bincount(labels, minlength=search.n_clusters)
        totals = np.bincount(labels, squared_distances, search.n_clusters)
        is_known = counts > 1
        diameters[is_known] = _DIAMETER_FACTOR * np.sqrt(totals[is_known] / counts[is_known])
    return np.where(diameters < np.finfo(np.float32).max, diameters, np.inf).astype(np.float32)


def _compute_separations(centers: Array, other_centers: Array) -> Array:
    """Return a lower bound on the distance from each of `centers` to each of `other_centers`."""
    a, b = centers - centers[0], other_centers - centers[0]
    squared_norms = np.einsum("ij,ij->i", a, a)[:, None] + np.einsum("ij,ij->i", b, b)
    # The factor subtracts more than the rounding error.
    separations: Array = np.sqrt(np.maximum(squared_norms * (1 - 1e-9) - 2 * a @ b.T, 0))
    return separations
