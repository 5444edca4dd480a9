"""The error that is visible through alpha.

It is the squared error of the colour bands, averaged over compositing on black and on white. For
the differences e of (colour - white / 2) x opacity and d of alpha, that is e² + d² / 4 per band.
"""

import dataclasses

import numpy as np

from kmeans_dask.core.distance import Distance
from kmeans_dask.core.partial_sums import compute_sum_of_squares
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.search.nearest import NearestCenterSearch

# Differences are integers in this fraction of a level, which is exact for 8 bits. Their sums are
# therefore independent of the chunking.
_STEPS_PER_LEVEL = 2 * 255
VISIBLE_ERROR_SCALE = _STEPS_PER_LEVEL**2
"""The result of `compute_visible_error` for a squared error of 1."""


def compute_visible_error(values: Array, weights: Array, labels: Array, centers: Array) -> int:
    """Return the scaled error of replacing each of `values` with its row of `centers`.

    `values` are uint8 or uint16, with alpha last. If `centers` have no alpha, pixels keep theirs.
    """
    color_band_count, white_level = values.shape[1] - 1, np.iinfo(values.dtype).max
    has_center_alpha = centers.shape[1] > color_band_count
    differences = np.zeros(values.shape, np.int32)
    alpha = values[:, -1] * (_STEPS_PER_LEVEL / white_level)
    center_alpha = centers[:, -1] * (_STEPS_PER_LEVEL / white_level)
    output_alpha = center_alpha.take(labels) if has_center_alpha else alpha
    for band in range(color_band_count):
        difference = (values[:, band] - white_level / 2) * alpha
        difference -= (centers[:, band] - white_level / 2).take(labels) * output_alpha
        differences[:, band] = np.rint(difference, out=difference)
    differences[:, -1] = np.rint((alpha - output_alpha) * (white_level / 2))
    *color_errors, alpha_error = compute_sum_of_squares(differences, weights)
    return int(sum(color_errors) + color_band_count * alpha_error)


@dataclasses.dataclass(frozen=True, eq=False)
class ComputeVisibleError:
    """The block function that labels points with `center_features`, and sums the visible error."""

    center_features: Array
    center_values: Array
    distance: Distance

    def __call__(self, points: Points) -> int:
        search = NearestCenterSearch(self.center_features, self.distance, points.features.dtype)
        labels = search(points.features)
        return compute_visible_error(points.values, points.weights, labels, self.center_values)
