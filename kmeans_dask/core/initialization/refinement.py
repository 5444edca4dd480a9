"""Over-relaxed Lloyd iterations on a small table, with no history or empty-cluster relocation."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import as_kernel_input
from kmeans_dask.core.search.nearest import round_up_to_multiple, to_padded_columns
from kmeans_dask.kernels.jit import make_static_band_count
from kmeans_dask.kernels.nearest import BAND_STRIDE, POINT_BATCH_SIZE
from kmeans_dask.kernels.refinement import run_lloyd_iterations

RELAXATION_FACTOR = 1.8
"""An over-relaxed iteration moves each centre by this multiple of the offset to its mean."""
_TOLERANCE = 1e-4


class Candidate(NamedTuple):
    """A candidate set of initial centres, with its inertia."""

    inertia: float
    centers: Array


class CandidateRefiner:
    """Refines sets of up to `2 * n_clusters` centres on one weighted `table`.

    Distances are computed in float32, so the features should be centred and scaled.
    """

    def __init__(self, table: Array, n_clusters: int) -> None:
        values = as_kernel_input(table[:, :-1].astype(np.float32))
        weights, band_count = as_kernel_input(table[:, -1].copy()), values.shape[1]
        padded_length = round_up_to_multiple(len(table), POINT_BATCH_SIZE)
        self._has_bounds = False
        # The leading arguments of `run_lloyd_iterations`, which every call shares.
        self._kernel_arguments = (
            values,
            weights,
            float(np.einsum("i,ij,ij->", weights, values, values)),
            np.ones(band_count, np.float32),
            make_static_band_count(band_count),
            np.empty((padded_length // POINT_BATCH_SIZE, band_count, 2), np.float32),
            np.empty((band_count, BAND_STRIDE), np.float32),
            np.empty(round_up_to_multiple(2 * n_clusters), np.float32),
            np.empty(2 * n_clusters, np.uint16),
            np.empty(padded_length, np.uint16),
        )

    def compute_partition(self, centers: Array) -> Array:
        """Return the means and weights of the non-empty clusters of `centers`, as a table."""
        _, _, sums = self._run_iterations(centers, 1)
        table = sums[sums[:, -1] > 0]
        table[:, :-1] /= table[:, -1:]
        return table

    def refine_centers(self, centers: Array, max_iter: int) -> Candidate:
        """Return the cluster means after up to `max_iter` iterations from `centers`."""
        inertia, updated_centers, sums = self._run_iterations(centers, max_iter)
        means = updated_centers.astype(np.float64)
        np.divide(sums[:, :-1], sums[:, -1:], out=means, where=sums[:, -1:] > 0)
        return Candidate(inertia, means)

    def _run_iterations(self, centers: Array, max_iter: int) -> tuple[float, Array, Array]:
        """Return the inertia, the over-relaxed centres and the cluster sums."""
        center_count, band_count = centers.shape
        columns = to_padded_columns(centers, np.float32)
        sums = np.empty((center_count, band_count + 1))
        parameters = self._has_bounds, max_iter, RELAXATION_FACTOR, _TOLERANCE
        inertia = run_lloyd_iterations(*self._kernel_arguments, *parameters, columns, sums)
        self._has_bounds = True
        return inertia, columns[:, :center_count].T, sums
