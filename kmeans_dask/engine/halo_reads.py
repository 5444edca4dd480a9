"""Reading of windows with halos, without decoding a storage chunk for both of two neighbours."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from kmeans_dask.core.pixels import Array, MaskedChunk, Window
from kmeans_dask.io.raster import Raster


def read_halo_windows(page: Raster, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
    """Yield the chunks of `page.read(windows)`, reusing columns that consecutive windows share.

    A halo of a few pixels decodes whole storage chunks. The next window gets the rest of those.
    """
    windows, storage_width = list(windows), page.chunks[-1]
    read_windows, read_stop = [], 0
    overlaps = [False, *itertools.starmap(_overlaps_next, itertools.pairwise(windows)), False]
    if not (page.random_access and storage_width > 1 and any(overlaps)):
        yield from page.read(windows)
        return
    for index, (*other_axes, columns) in enumerate(windows):
        read_start, read_stop = read_stop if overlaps[index] else columns.start, columns.stop
        if overlaps[index + 1]:  # At least one column is left, so that no read is empty.
            read_stop = min(read_stop + -read_stop % storage_width, windows[index + 1][-1].stop - 1)
        read_windows.append((*other_axes, slice(read_start, read_stop)))
    remainder = None
    for index, chunk in enumerate(page.read(read_windows)):
        chunk, columns = _join_columns(remainder, chunk) if remainder else chunk, windows[index][-1]
        other_axes = [slice(None)] * (len(page.shape) - 1)
        remainder = None
        if overlaps[index + 1]:
            next_start = windows[index + 1][-1].start - columns.start
            remainder = chunk.crop_window((*other_axes, slice(next_start, None)))
        yield chunk.crop_window((*other_axes, slice(columns.stop - columns.start)))


def _overlaps_next(window: Window, next_window: Window) -> bool:
    """Return whether `next_window` has the same rows, and starts inside `window` and extends it."""
    columns, next_columns = window[-1], next_window[-1]
    is_staggered = columns.start <= next_columns.start < columns.stop < next_columns.stop
    return bool(is_staggered) and window[:-1] == next_window[:-1]


def _join_columns(left: MaskedChunk, right: MaskedChunk) -> MaskedChunk:
    axis = left.values.ndim - 2
    values = np.concatenate([left.values, right.values], axis)
    if left.valid is None and right.valid is None:
        return MaskedChunk(values)
    band_shapes = [c.valid.shape[axis + 1 :] for c in (left, right) if c.valid is not None]
    band_shape = max(band_shapes, key=len)

    def expand_mask(chunk: MaskedChunk) -> Array:
        valid = np.array(True) if chunk.valid is None else chunk.valid
        if band_shape and not chunk.has_band_masks:
            valid = valid[..., None]
        return np.broadcast_to(valid, (*chunk.values.shape[:-1], *band_shape))

    return MaskedChunk(values, np.concatenate([expand_mask(left), expand_mask(right)], axis))
