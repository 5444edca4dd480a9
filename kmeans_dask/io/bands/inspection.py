"""Tests on a sample of pixels, for what a header does not tell about a band."""

import itertools
import math

import numpy as np

from kmeans_dask.core.pixels import Window, make_full_window, split_window
from kmeans_dask.io.nodata import cast_nodata, find_valid_values
from kmeans_dask.io.raster import Raster

_ALPHA_GRID_LENGTH, _ALPHA_WINDOW_LENGTH = 3, 32
# One window can be saturated by a cloud, so it does not show that a band is opacity.
_MIN_OPAQUE_WINDOW_COUNT = 2
_EMPTY_BAND_WINDOW_COUNT, _EMPTY_BAND_WINDOW_LENGTH = 64, 512


def has_measurements_in_alpha(raster: Raster) -> bool:
    """Return whether the alpha band of a scene varies as a measurement does.

    GDAL tags the fourth band of an 8-bit GeoTIFF as alpha by default, and it is often infrared.
    The real alpha band of a scene is opaque or transparent, except at edges.
    """
    if not (raster.format.alpha and (raster.metadata.is_quantitative or not raster.format.color)):
        return False
    # GDAL also uses 255 for opaque in wider types.
    opaque_levels = [255, raster.format.white_level]
    samples, opaque_window_count = [], 0
    for values, _ in raster.read(_list_alpha_windows(raster)):
        alpha = values[..., -1]
        samples.append(alpha[alpha > 0])
        opaque_window_count += bool(np.isin(alpha, opaque_levels).all())
        if opaque_window_count == _MIN_OPAQUE_WINDOW_COUNT:
            return False
    alpha = np.concatenate(samples)
    partial_alpha = alpha[~np.isin(alpha, opaque_levels)]
    return 2 * len(partial_alpha) > len(alpha) and bool(np.ptp(partial_alpha))


def _list_alpha_windows(raster: Raster) -> list[Window]:
    """Return small windows on a regular grid in the first plane, in row-major order."""
    axis_slices = []
    for length in raster.shape[-2:]:
        step = math.ceil(length / _ALPHA_GRID_LENGTH)
        size = min(step, _ALPHA_WINDOW_LENGTH)
        starts = range((step - size) // 2, length, step)
        axis_slices.append([slice(start, min(start + size, length)) for start in starts])
    return list(itertools.product(*([slice(0, 1)] for _ in raster.shape[:-2]), *axis_slices))


def find_empty_bands(raster: Raster) -> list[int]:
    """Return the indices of the bands that have no data, unless that is true of all bands.

    A large raster is sampled, so call this only to explain why no pixel is valid.
    """
    metadata, band_count = raster.metadata, raster.format.bands - raster.format.alpha
    chunk_shape = (*(1 for _ in raster.shape[:-2]), *[_EMPTY_BAND_WINDOW_LENGTH] * 2)
    windows = list(split_window(make_full_window(raster.shape), chunk_shape))
    indices = list(range(band_count))
    for values, _ in raster.read(windows[:: math.ceil(len(windows) / _EMPTY_BAND_WINDOW_COUNT)]):
        for index in indices.copy():
            band = values[..., index]
            valid = np.isfinite(band)
            for nodata in metadata.get_nodata_values(index):
                for value in cast_nodata(nodata, band.dtype):
                    valid &= find_valid_values(band, value)
            if valid.any():
                indices.remove(index)
        if not indices:
            break
    return indices if len(indices) < band_count else []
