"""The distance from each pixel to the centre that it was assigned to."""

import numpy as np

from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points

_BATCH_VALUE_COUNT = 2**16  # The float64 differences of a batch stay in the CPU cache.


def compute_center_distances(
    palette: BasePalette, points: Points, pixel_labels: Array, dtype: np.dtype[np.floating]
) -> Array:
    """Return the distances in the shape of `pixel_labels`, and NaN for pixels without data.

    They are Euclidean (not squared) or Manhattan distances in the space that was clustered.
    """
    space, distance = FeatureSpace(palette.format, palette.space), palette.distance
    centers = space.transform(palette.centers)
    labels = pixel_labels.ravel() if points.valid is None else pixel_labels.ravel()[points.valid]
    distances = np.empty(len(points), dtype)
    batch_size = max(_BATCH_VALUE_COUNT // palette.format.bands, 1)
    for start in range(0, len(points), batch_size):
        rows = slice(start, start + batch_size)
        values = palette.preprocessing.normalize_values(points.values[rows], palette.format)
        offsets = space.transform(values) - centers.take(labels[rows], axis=0)
        if distance.skips_nan:
            np.copyto(offsets, 0, where=np.isnan(offsets))
        offsets = distance.apply_scale(offsets) if distance.scale else offsets
        if distance.l1:
            distances[rows] = np.einsum("ij->i", np.abs(offsets))
        else:
            distances[rows] = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    distances /= space.unit_length
    if points.valid is None:
        return distances.reshape(pixel_labels.shape)
    pixel_distances = np.full(len(points.valid), np.nan, dtype)
    pixel_distances[points.valid] = distances
    return pixel_distances.reshape(pixel_labels.shape)
