"""The distance metric between points and centres."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array


class Distance(NamedTuple):
    """The squared Euclidean distance, or the Manhattan distance if `l1` is true."""

    l1: bool = False
    scale: tuple[float, ...] | None = None
    """The factor for each band's differences, or None for 1."""
    skips_nan: bool = False
    """Whether points may have NaN in missing bands, which add nothing to the distance."""

    def apply_scale(self, features: Array) -> Array:
        """Return `features` times `scale`, as floats, for use with the unweighted metric."""
        scaled_features: Array = features * np.array(self.scale or 1.0)
        return scaled_features

    def remove_scale(self, scaled_features: Array) -> Array:
        """Invert `apply_scale`."""
        features: Array = scaled_features / np.array(self.scale or 1.0)
        return features
