"""Initialization for points with missing bands: any method runs on a sample with imputed values.

Filling a gap with the band's mean would make the pattern of gaps look like a class. Iterative
low-rank imputation (Troyanskaya et al., 2001) fills it from the point's other bands instead.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from kmeans_dask.core.convergence import StoppingCriteria
from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.in_memory_points import InMemoryPoints
from kmeans_dask.core.initialization.registry import compute_initial_centers
from kmeans_dask.core.lloyd import run_lloyd
from kmeans_dask.core.pixels import Array, PixelFormat, make_full_window
from kmeans_dask.core.points import ChunkLocation, Points

_MIN_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER = 2**14, 256
_IMPUTATION_ITERATION_COUNT = 20


def get_imputation_sample_size(n_clusters: int) -> int:
    """Return the size of the sample that `init_from_imputed_sample` requests."""
    return max(_MIN_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER * n_clusters)


def init_from_imputed_sample(
    dataset: FitDataset, n_clusters: int, distance: Distance
) -> list[Array]:
    """Return `dataset.options.n_init` arrays of `n_clusters` centres, which have no NaN."""
    options = dataset.options
    sample = dataset.get_sample(get_imputation_sample_size(n_clusters)).to_points()
    values = _impute_values(distance.apply_scale(sample.values), n_clusters)
    pixels = _SamplePixelSource(dataset.pixels.format, distance.remove_scale(values))
    center_sets = compute_initial_centers(
        FitDataset(pixels, options), options, n_clusters, distance._replace(skips_nan=False)
    )
    # Equal values in a band without data affect no label, even in an input that has the band.
    is_empty_band = np.isnan(sample.values).all(axis=0)
    center_sets = [np.where(is_empty_band, 0, centers) for centers in center_sets]
    if options.init != "auto":
        return center_sets
    # Iterations on the sample remove the bias of imputation, and save passes over all pixels.
    criteria, points = StoppingCriteria(tol=options.tol), InMemoryPoints(sample)
    return [
        points.run_generator(run_lloyd(centers, distance, criteria)).centers
        for centers in center_sets
    ]


def _impute_values(values: Array, n_clusters: int) -> Array:
    """Return `values` with each NaN replaced by its projection onto the principal axes."""
    is_missing = np.isnan(values)
    means = np.nansum(values, axis=0) / np.maximum((~is_missing).sum(axis=0), 1)
    deviations = np.where(is_missing, 0, values - means)
    # k centres span k - 1 dimensions. At nearly full rank, the projection would change nothing.
    rank = max(min(n_clusters - 1, values.shape[1] // 3), 1)
    for _ in range(_IMPUTATION_ITERATION_COUNT if is_missing.any() else 0):
        axes = np.linalg.eigh(deviations.T @ deviations).eigenvectors[:, -rank:]
        np.copyto(deviations, deviations @ axes @ axes.T, where=is_missing)
    imputed: Array = np.where(is_missing, deviations + means, values)
    return imputed


@dataclasses.dataclass(frozen=True, eq=False)
class _SamplePixelSource:
    """The `PixelSource` of an image whose one row is `values`."""

    format: PixelFormat
    values: Array
    image_count: int = 1

    @property
    def pixel_count(self) -> int:
        return len(self.values)

    def reduce[T](self, block_function: Callable[[Points], T], _: Array | None = None, /) -> T:
        shape = (1, self.pixel_count)
        points = Points.from_values(self.values.astype(self.format.dtype))
        location = ChunkLocation(0, 0, 0, shape, make_full_window(shape))
        return block_function(dataclasses.replace(points, location=location))

    def enable_cache(self) -> None:
        pass
