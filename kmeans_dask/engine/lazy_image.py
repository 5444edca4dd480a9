"""An input as a lazy DataArray, of stored or of physical values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kmeans_dask.core.pixels import Array, Shape, Window, get_window_shape
from kmeans_dask.engine.chunking import compute_chunk_shape
from kmeans_dask.engine.passes.graphs import map_page_windows
from kmeans_dask.engine.sources import Source, SourceReader
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.formats.data_arrays import get_band_scaling, make_data_array
from kmeans_dask.io.raster import Raster, wrap_read_errors
from kmeans_dask.io.readers import open_image
from kmeans_dask.io.storage import cache_remote_files
from kmeans_dask.settings import Settings

# Each block of a sequential format is decoded from the start of the file, so blocks are larger.
_SEQUENTIAL_CHUNK_SIZE_FACTOR = 4


@cache_remote_files()
def open_lazy_image(source: Source, settings: Settings, *, masked: bool) -> Any:
    """Return `source` as a DataArray. Several pages are stacked, or listed if they differ.

    With `masked`, `settings.min_bands` must be set, so that the readers mask each band separately.
    """
    reader = SourceReader(settings, "segment" if masked else "fit")
    arrays = [_open_page(page, reader, masked) for page in reader.open_pages(source)]
    first = arrays[0]
    if len(arrays) == 1:
        return first
    if "page" in first.dims or not all(_has_same_layout(array, first) for array in arrays):
        return arrays
    import xarray as xr

    return xr.concat(arrays, "page", coords="minimal", compat="override", join="override")


def _has_same_layout(array: Any, other: Any) -> bool:
    has_same_type = (array.dims, array.shape, array.dtype) == (other.dims, other.shape, other.dtype)
    return has_same_type and bool(array.coords.identical(other.coords))


def _open_page(page: Raster, reader: SourceReader, masked: bool) -> Any:
    settings, selection = reader.settings, _apply_read_options(reader, page)
    band_count, dtype = selection.format.bands, np.dtype(selection.format.dtype)
    read_values: Callable[[Raster, Window], Array] = _read_stored_values
    if masked:
        band_count -= selection.format.alpha
        dtype, read_values = np.result_type(dtype, np.float32), _read_physical_values
    read_block = functools.partial(_read_block, read_values, reader)
    block_shape = _compute_block_shape(page, settings.chunk_size)
    values = map_page_windows(read_block, page, block_shape, band_count, dtype, "read")
    return make_data_array(selection, values, settings, is_physical=masked)


def _apply_read_options(reader: SourceReader, page: Raster) -> Raster:
    """Apply the read options to an array. A file's page already has them."""
    if not isinstance(page, ArrayRaster):
        return page
    return open_image(page, reader.settings, reader.command)[0]


def _compute_block_shape(page: Raster, chunk_size: int) -> Shape:
    if page.random_access:
        return compute_chunk_shape(page, chunk_size)
    strips = dataclasses.replace(
        page, random_access=True, chunks=(*page.chunks[:-1], page.shape[-1])
    )
    return compute_chunk_shape(strips, chunk_size * _SEQUENTIAL_CHUNK_SIZE_FACTOR)


def _read_block(
    read_values: Callable[[Raster, Window], Array],
    reader: SourceReader,
    page: Raster,
    window: Window,
) -> Array:
    with wrap_read_errors(page.name):
        return read_values(_apply_read_options(reader, page), window)


def _read_stored_values(page: Raster, window: Window) -> Array:
    """Read `window`, with all the no-data values of a band replaced by its first one."""
    [(values, _)] = page.read([window])
    for band, nodata_values in enumerate(page.metadata.band_nodata):
        if other_values := set(nodata_values[1:]) - set(nodata_values[:1]):
            values = values.copy()  # It may be a view of the user's array.
            values[..., band][np.isin(values[..., band], list(other_values))] = nodata_values[0]
    return values


def _read_physical_values(page: Raster, window: Window) -> Array:
    """Read `window` without alpha, scaled, and with NaN in each band where that has no data."""
    band_count = page.format.bands - page.format.alpha
    dtype = np.result_type(page.format.dtype, np.float32)
    planes = np.empty((band_count, *get_window_shape(window)), dtype)
    scales, offsets = get_band_scaling(page, band_count)
    [chunk] = page.read([window])
    for band, plane in enumerate(planes):
        stored, valid = chunk.values[..., band], chunk.valid
        is_scaled = (scales[band], offsets[band]) != (1, 0)
        plane[...] = stored * np.float64(scales[band]) + offsets[band] if is_scaled else stored
        if stored.dtype.kind == "f":
            np.copyto(plane, np.nan, where=np.isinf(plane))
        if valid is not None:
            np.copyto(plane, np.nan, where=~(valid[..., band] if chunk.has_band_masks else valid))
    return np.moveaxis(planes, 0, -1)
