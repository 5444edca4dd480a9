"""Helpers for the tests of raster readers."""

import pickle

import numpy as np

from kmeans_dask.core.pixels import make_full_window, split_window


def make_noise(shape, dtype="uint8", max_value=127, seed=0):
    return np.random.default_rng(seed).integers(0, max_value, shape, endpoint=True).astype(dtype)


def read_pixels(raster, window_shape=(13, 29), leading_step=2):
    """Return the values and validity mask of a pickled copy of `raster`, read in windows.

    The default `window_shape` is aligned with no tile or strip.
    """
    raster = pickle.loads(pickle.dumps(raster))
    steps = (*(leading_step for _ in raster.shape[2:]), *window_shape)
    windows = list(split_window(make_full_window(raster.shape), steps))
    values = np.empty((*raster.shape, raster.format.bands), raster.format.dtype)
    valid = np.ones(raster.shape, bool)
    for window, chunk in zip(windows, raster.read(windows), strict=True):
        assert (chunk.values.dtype, chunk.values.shape) == (values.dtype, values[window].shape)
        values[window] = chunk.values
        if chunk.valid is not None:
            assert raster.maskable
            valid[window] = chunk.valid
    return values, valid
