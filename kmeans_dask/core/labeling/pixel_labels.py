"""Nearest-centre labels for a window: by direct search, by histogram or by lookup table."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.histogram import ComputeHistogram, KeyHistogram, supports_packed_keys
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array, Shape
from kmeans_dask.core.points import Points
from kmeans_dask.core.search.nearest import get_search

# Up to this many centres, a search for each pixel of a small image is cheaper than a table.
_MAX_DIRECT_SEARCH_CENTERS = 24
# The pixel counts from which the lookup table is faster than a histogram, and than a search.
_MIN_PIXELS_TABLE_VS_HISTOGRAM = 2**17
_MIN_PIXELS_TABLE_VS_SEARCH = 2**21


class WindowLabels(NamedTuple):
    """The labels of a window, both as an image and as labelled points."""

    pixel_labels: Array
    """uint16 labels in the window's shape. Nodata pixels have the label `n_clusters`."""
    points: Points
    """The valid pixels, or their histogram."""
    point_labels: Array
    """The labels of `points`."""


def label_window(
    palette: BasePalette,
    points: Points,
    shape: Shape,
    *,
    round_centers: bool = False,
    prefer_histogram: bool = False,
) -> WindowLabels:
    """Label `points`, the valid pixels of a window of `shape`, with their nearest centres.

    `points` are masked and smoothed, but not normalized, so that a histogram can count them.
    With `round_centers`, distances are to `palette.colors`. Pass `prefer_histogram` if partial sums
    of the result will be computed, because those are faster on a histogram.
    """
    pixel_format, n_clusters = palette.format, palette.n_clusters
    space = FeatureSpace(pixel_format, palette.space)
    center_values = palette.colors.astype(np.float64) if round_centers else palette.centers

    has_keys = supports_packed_keys(pixel_format) and points.values.dtype == pixel_format.dtype
    is_identity = space.is_identity and not palette.preprocessing.normalize
    is_search_slow = (
        n_clusters > _MAX_DIRECT_SEARCH_CENTERS or pixel_format.bands == 1 or not is_identity
    )
    supports_table = has_keys and pixel_format.bands == 3 and is_identity and n_clusters <= 256
    min_pixels = _MIN_PIXELS_TABLE_VS_HISTOGRAM if is_search_slow else _MIN_PIXELS_TABLE_VS_SEARCH
    use_table = supports_table and not prefer_histogram and len(points) >= min_pixels
    use_histogram = has_keys and (prefer_histogram or is_search_slow) and not use_table

    histogram = ComputeHistogram(pixel_format, len(points))(points) if use_histogram else None
    query_points = histogram.to_points() if isinstance(histogram, KeyHistogram) else points
    features = space.transform(
        palette.preprocessing.normalize_values(query_points.values, pixel_format)
    )
    search = get_search(space.transform(center_values), palette.distance, features.dtype)
    pixel_labels = point_labels = search.label_by_cubes(features) if use_table else search(features)
    if isinstance(histogram, KeyHistogram):
        pixel_labels = histogram.map_labels_to_pixels(point_labels, points.values)
    if points.valid is not None:
        valid_labels, pixel_labels = pixel_labels, np.full(len(points.valid), n_clusters, np.uint16)
        pixel_labels[points.valid] = valid_labels
    return WindowLabels(pixel_labels.reshape(shape), query_points, point_labels)
