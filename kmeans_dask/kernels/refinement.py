"""Lloyd iterations that refine candidate initial centres.

The loop is compiled because one iteration on a small table takes less time than a call from
Python. Parameters shared with `nearest` are described there.
"""

import numpy as np

from kmeans_dask.kernels.jit import StaticLength, jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import Array, label_points
from kmeans_dask.kernels.sums import accumulate_sums


@jit_inline
def _update_centers(sums: Array, relaxation_factor: float, centers: Array) -> float:
    """Move each centre by `relaxation_factor` times the offset to its cluster mean.

    Returns the weighted sum of the squared means, which is the explained sum of squares.
    """
    n_clusters, band_count = len(sums), len(centers)
    explained_squares = 0.0
    for center in range(centers.shape[1]):
        for band in range(band_count):
            if center >= n_clusters:
                centers[band, center] = centers[band, n_clusters - 1]
            elif sums[center, band_count] > 0:
                mean = sums[center, band] / sums[center, band_count]
                explained_squares += mean * sums[center, band]
                centers[band, center] += relaxation_factor * (mean - centers[band, center])
    return explained_squares


@jit_kernel
def run_lloyd_iterations(
    values: Array,
    weights: Array,
    total_squares: float,
    scale: Array,
    static_bands: StaticLength,
    batch_bounds: Array,
    batch: Array,
    max_distances: Array,
    candidates: Array,
    labels: Array,
    has_bounds: bool,
    max_iter: int,
    relaxation_factor: float,
    tolerance: float,
    centers: Array,
    sums: Array,
) -> float:
    """Update `centers` in place, and return the inertia about the means of the final `sums`.

    Stops after `max_iter` iterations, or when the relative improvement is below `tolerance`.
    """
    inertia = np.inf
    for iteration in range(max_iter):
        label_points(
            values, centers, len(sums), scale, False, static_bands,
            batch_bounds, has_bounds or iteration > 0, batch, max_distances, candidates, labels,
        )  # fmt: skip
        for index in range(sums.size):
            sums.flat[index] = 0
        accumulate_sums(values, weights, labels, static_bands, sums)
        previous_inertia, inertia = (
            inertia,
            total_squares - _update_centers(sums, relaxation_factor, centers),
        )
        if inertia > previous_inertia * (1 - tolerance):
            break
    return inertia
