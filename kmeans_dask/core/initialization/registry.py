"""The initialization methods, by the name that the `init` option takes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.initialization import auto, bradley_fayyad, partition, positional, sampled
from kmeans_dask.core.initialization.context import InitContext
from kmeans_dask.core.initialization.outliers import init_with_outliers
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.reductions import BlockFunction, compute_feature_range
from kmeans_dask.settings import FitOptions


class InitMethod(NamedTuple):
    """An initialization function, and the reduction over the pixels that it needs."""

    init_centers: Callable[[InitContext], Array]
    """Returns up to `n_clusters` centres, in feature space."""
    get_required_reduction: Callable[[InitContext], BlockFunction | None] = lambda context: (
        context.dataset.make_sampler()
    )
    """Returns the reduction that `init_centers` will request, so the first pass can compute it."""


def _make_sample_method(init_from_points: Callable[..., Array]) -> InitMethod:
    """Adapt a function of (points, n_clusters, distance, rng) to run on the sample."""

    def init_centers(context: InitContext) -> Array:
        points = context.dataset.sample_points
        return init_from_points(points, context.n_clusters, context.distance, context.make_rng())

    return InitMethod(init_centers)


def _make_outlier_method(init_from_points: Callable[..., Array]) -> InitMethod:
    """Adapt a function of (points, n_clusters, distance, rng) to run on the sample and outliers."""

    def init_centers(context: InitContext) -> Array:
        bound_init = functools.partial(
            init_from_points,
            n_clusters=context.n_clusters,
            distance=context.distance,
            rng=context.make_rng(),
        )
        return init_with_outliers(context.dataset, context.distance, bound_init)

    return InitMethod(init_centers)


INIT_METHODS = {
    "auto": InitMethod(auto.init_auto, auto.get_required_reduction),
    "forgy": InitMethod(positional.init_forgy, positional.make_random_partition),
    "macqueen": _make_sample_method(sampled.init_macqueen),
    "maximin": _make_outlier_method(sampled.init_maximin),
    "bradley-fayyad": InitMethod(bradley_fayyad.init_bradley_fayyad),
    "kmeans++": _make_outlier_method(sampled.init_kmeans_plus_plus),
    "greedy-kmeans++": _make_outlier_method(sampled.init_greedy_kmeans_plus_plus),
    "kmeans-parallel": _make_outlier_method(sampled.init_kmeans_parallel),
    "pca-part": _make_sample_method(partition.init_pca_part),
    "var-part": _make_sample_method(partition.init_var_part),
    "diagonal": InitMethod(positional.init_diagonal, positional.make_diagonal_sampler),
    "modulo": InitMethod(positional.init_modulo, positional.make_modulo_partition),
    "spread": InitMethod(positional.init_spread, lambda context: compute_feature_range),
    "random": InitMethod(positional.init_uniform, lambda context: compute_feature_range),
}
_INIT_ALIASES = {
    "k-means++": "kmeans++",
    "k-means||": "kmeans-parallel",
    "kmeans||": "kmeans-parallel",
}


def get_init_method(name: str) -> InitMethod | None:
    """Return the method with this name or alias, or None if there is none."""
    return INIT_METHODS.get(_INIT_ALIASES.get(name, name))


def list_required_reductions(
    dataset: FitDataset, options: FitOptions, n_clusters: int
) -> list[BlockFunction]:
    """Return the reductions that `compute_initial_centers` will request from `dataset`."""
    if not n_clusters:
        return []
    initializations = _list_initializations(dataset, options, n_clusters, Distance())
    reductions = (method.get_required_reduction(context) for method, context in initializations)
    return [reduction for reduction in reductions if reduction is not None]


def compute_initial_centers(
    dataset: FitDataset, options: FitOptions, n_clusters: int, distance: Distance
) -> list[Array]:
    """Return `options.n_init` arrays of `n_clusters` centres.

    If a method returns fewer centres, they are repeated; `run_lloyd` relocates the duplicates.
    """
    initializations = _list_initializations(dataset, options, n_clusters, distance)
    center_sets = (method.init_centers(context) for method, context in initializations)
    return [
        np.resize(centers.astype(np.float64), (n_clusters, centers.shape[1]))
        for centers in center_sets
    ]


def _list_initializations(
    dataset: FitDataset, options: FitOptions, n_clusters: int, distance: Distance
) -> list[tuple[InitMethod, InitContext]]:
    first_method = get_init_method(options.init)
    assert first_method
    # "auto" is deterministic, so its restarts use a randomised method.
    restart_method = INIT_METHODS["greedy-kmeans++"] if options.init == "auto" else first_method
    return [
        (
            restart_method if init_index else first_method,
            InitContext(dataset, options, n_clusters, distance, init_index),
        )
        for init_index in range(options.n_init)
    ]
