"""Overlapping windows give the pixels of a plain read, and read each column of a row once."""

import dataclasses

import numpy as np
import pytest

from kmeans_dask.core.pixels import (
    MaskedChunk,
    PixelFormat,
    expand_window,
    make_full_window,
    split_window,
)
from kmeans_dask.engine.halo_reads import read_halo_windows
from kmeans_dask.io.readers import InMemoryRaster


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordingRaster(InMemoryRaster):
    read_windows: list

    def read(self, windows):
        self.read_windows.extend(windows)
        for values, valid in super().read(windows):
            yield MaskedChunk(values, None if valid.all() else valid)


@pytest.mark.parametrize("band_shape", [(), (3,)])
@pytest.mark.parametrize(("depth", "storage_width"), [(0, 8), (1, 8), (3, 16), (20, 4), (2, 64)])
def test_chunks_equal_plain_reads(band_shape, depth, storage_width):
    rng, shape = np.random.default_rng(0), (2, 20, 75)
    values, valid = rng.random((*shape, 3)), rng.random((*shape, *band_shape)) > 0.003
    page = RecordingRaster(
        name="test",
        shape=shape,
        format=PixelFormat("float64", 3),
        chunks=(1, 8, storage_width),
        pixels=MaskedChunk(values, valid),
        read_windows=[],
    )
    grid = split_window(make_full_window(shape), (1, 8, 16))
    windows = [expand_window(window, depth, shape) for window in grid]
    for window, chunk in zip(windows, read_halo_windows(page, windows), strict=True):
        np.testing.assert_array_equal(chunk.values, values[window])
        np.testing.assert_array_equal(True if chunk.valid is None else chunk.valid, valid[window])
    if depth < 11:  # A deeper halo of the last but one window reaches the image's edge.
        assert sum(window[-1].stop - window[-1].start for window in page.read_windows) == 6 * 75
