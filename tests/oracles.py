"""A reference k-means in float64 NumPy, which shares no code with the package."""

import itertools

import numpy as np


def compute_distances(points, centers, metric="l2", scale=1.0):
    """Return (n_points, n_centers) squared Euclidean distances, or Manhattan ones under l1."""
    points, centers = np.asarray(points, np.float64), np.asarray(centers, np.float64)
    distances = np.zeros((len(points), len(centers)))
    for band, weight in enumerate(np.broadcast_to(scale, points.shape[1])):
        difference = (points[:, band, None] - centers[:, band]) * weight
        distances += np.abs(difference) if metric == "l1" else difference**2
    return distances


def assign_labels(points, centers, metric="l2", scale=1.0):
    """Return the index of each point's nearest centre. Ties go to the lowest index."""
    blocks = np.array_split(points, len(points) * len(centers) // 2**22 + 1)
    return np.concatenate(
        [compute_distances(block, centers, metric, scale).argmin(axis=1) for block in blocks]
    )


def assert_nearest(labels, points, centers, metric="l2", scale=1.0):
    """Assert that `labels` are the nearest centres, within the rounding error of float32."""
    points, centers = np.asarray(points, np.float64), np.asarray(centers, np.float64)
    expected = assign_labels(points, centers, metric, scale)
    mismatches = np.flatnonzero(labels != expected)
    points, order = points[mismatches], 1 if metric == "l1" else 2
    actual_distances, min_distances = (
        np.linalg.norm((points - centers[assignment[mismatches]]) * scale, order, axis=1)
        for assignment in (labels, expected)
    )
    tolerance = 1e-6 * (min_distances + np.abs(points * scale).sum(axis=1))
    assert (actual_distances <= min_distances + tolerance).all()


def compute_means(points, labels, centers, weights=None):
    """Return the mean of each cluster. An empty cluster keeps its row of `centers`."""
    weights = np.ones(len(points)) if weights is None else weights
    means = np.array(centers, np.float64)
    for label in np.unique(labels):
        is_member = labels == label
        means[label] = np.average(points[is_member].astype(np.float64), 0, weights[is_member])
    return means


def compute_inertia(points, labels, centers):
    return float(np.square(np.asarray(points, np.float64) - np.asarray(centers)[labels]).sum())


def iterate_lloyd(points, centers, metric="l2", scale=1.0, n_fixed_centers=0):
    """Yield each iteration's labels and new centres forever. The first `n_fixed_centers` stay."""
    while True:
        labels = assign_labels(points, centers, metric, scale)
        centers = np.concatenate(
            [centers[:n_fixed_centers], compute_means(points, labels, centers)[n_fixed_centers:]]
        )
        yield labels, centers


def run_lloyd(points, centers, max_iter=300, **options):
    """Return the centres at convergence, or after `max_iter` iterations."""
    for _, next_centers in itertools.islice(iterate_lloyd(points, centers, **options), max_iter):
        if np.array_equal(next_centers, centers):
            break
        centers = next_centers
    return centers


def sort_rows(rows):
    """Sort `rows` lexicographically, so that two sets of centres can be compared."""
    rows = np.asarray(rows, np.float64)
    return rows[np.lexsort(rows.T[::-1])]
