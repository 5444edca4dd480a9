"""Outlier recovery for distance-based initializations, whose sample can miss isolated points."""

from collections.abc import Callable

import numpy as np

from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.core.reductions import FindFarthestPoints

# An outlier is more than twice as far from the centres as any point of the sample.
_OUTLIER_SQUARED_DISTANCE_RATIO = 4
_MAX_PASS_COUNT = 4


def init_with_outliers(
    dataset: FitDataset, distance: Distance, init_centers: Callable[[Points], Array]
) -> Array:
    """Run `init_centers` on the sample. While `dataset` has outliers, add them and rerun it."""
    centers = init_centers(points := dataset.sample_points)
    stride = dataset.make_sampler().stride
    # A sampled point represents `stride` points, and an outlier represents only itself.
    outlier_weight = points.weights.sum() / len(dataset.get_sample()) / stride
    for _ in range(_MAX_PASS_COUNT if stride > 1 else 0):
        find_farthest = FindFarthestPoints(centers.astype(np.float64), distance)
        farthest = dataset.compute_reduction(find_farthest)
        threshold = _OUTLIER_SQUARED_DISTANCE_RATIO * find_farthest(points).distances.max()
        outliers = farthest.features[farthest.distances > threshold]
        if not len(outliers):
            break
        features = np.concatenate([points.features, outliers.astype(points.features.dtype)])
        weights = np.append(points.weights, np.full(len(outliers), outlier_weight))
        centers = init_centers(points := Points.from_values(features, weights))
    return centers
