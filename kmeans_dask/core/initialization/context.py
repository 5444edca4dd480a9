"""The arguments of an initialization method."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.distance import Distance
from kmeans_dask.settings import FitOptions


class InitContext(NamedTuple):
    """The inputs of one of a fit's `n_init` initializations."""

    dataset: FitDataset
    options: FitOptions
    n_clusters: int
    distance: Distance
    init_index: int

    def make_rng(self) -> np.random.Generator:
        """Return a new generator, seeded by `options.seed` and `init_index`."""
        return np.random.default_rng([self.options.seed, self.init_index])
