"""Rasters for .npy files and for NumPy, Dask and xarray arrays, which are duck-typed."""

import functools
import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kmeans_dask.core.pixels import Array, MaskedChunk, PixelFormat, Shape, Window
from kmeans_dask.errors import InputError
from kmeans_dask.io import storage
from kmeans_dask.io.axes import AxisLayout
from kmeans_dask.io.labeled.band_stacking import is_xarray_object, select_data_array
from kmeans_dask.io.labeled.description import LabeledArray
from kmeans_dask.io.labeled.interpretation import Interpretation, interpret_array
from kmeans_dask.io.labeled.values import MissingValues
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import ReadOptions

_PILLOW_NUMERIC_MODES = ("F", "I", "I;16", "I;16B", "I;16L")


@dataclass(frozen=True, kw_only=True)
class ArrayRaster(Raster):
    array: Any = field(compare=False, repr=False)
    """A (*leading, y, x, bands) view of the input array, in its dtype, and lazy if it is."""
    layout: AxisLayout
    """The mapping from the axes of the input array to those of `array`."""
    missing_values: MissingValues
    keeps_band_masks: bool = False
    """Whether the mask of a masked array keeps its band axis."""

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        for window in windows:
            block = self.array[window]
            values, valid = to_masked_chunk(
                block.compute() if hasattr(block, "compute") else block,
                self.format,
                self.keeps_band_masks,
            )
            yield MaskedChunk(self.missing_values.replace_with_nodata(values), valid)


@dataclass(frozen=True, kw_only=True)
class NpyRaster(Raster):
    layout: AxisLayout

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        array = None
        for window in windows:
            # A new memory map for each window releases the pages of the previous window.
            if array is None or self.random_access:
                array = self.layout.to_bands_last(_load_npy(self.name))
            yield MaskedChunk(np.array(array[window], self.format.dtype, order="C"))


def to_masked_chunk(
    block: Array, format: PixelFormat, keeps_band_masks: bool = False
) -> MaskedChunk:
    """Convert a computed `block` of `ArrayRaster.array` to a contiguous chunk in `format`."""
    values = np.ascontiguousarray(block, format.dtype)
    if format.alpha:
        return MaskedChunk(values, values[..., -1] != 0)
    if type(block) is np.ndarray or not np.ma.is_masked(block):
        return MaskedChunk(values)
    mask = np.ma.getmaskarray(block)
    return MaskedChunk(values, np.asarray(~(mask if keeps_band_masks else mask.any(axis=-1))))


def make_array_raster(array: Any, options: ReadOptions, name: str = "The array") -> ArrayRaster:
    """Wrap a NumPy or Dask array, a DataArray, a Dataset or a Pillow image, without computing."""
    if is_pillow_image(array):
        return _make_pillow_raster(array, options, name)
    if is_xarray_object(array):
        array, description = select_data_array(array, options)
        return wrap_labeled_array(array.data, description, options, name)
    array = array if hasattr(array, "compute") else np.asanyarray(array)
    if any(map(math.isnan, array.shape)):
        raise InputError(f"{name} has chunks of unknown size. Call compute_chunk_sizes().")
    interpretation = _interpret_plain_array(name, array.shape, array.dtype, options.channel_axis)
    return _wrap_array(array, interpretation, options, name)


@functools.lru_cache  # The search for CF attributes would slow every call on a small array.
def _interpret_plain_array(
    name: str, shape: Shape, dtype: np.dtype[Any], channel_axis: int | str | None
) -> Interpretation:
    description = LabeledArray(
        shape=shape, dtype=dtype, dimension_names=(None,) * len(shape), attributes={}
    )
    return interpret_array(name, description, channel_axis)


def wrap_labeled_array(
    array: Any, description: LabeledArray, options: ReadOptions, name: str = "The array"
) -> ArrayRaster:
    """Wrap the NumPy or Dask `array` that `description` describes."""
    interpretation = interpret_array(name, description, options.channel_axis)
    return _wrap_array(array, interpretation, options, name)


def _wrap_array(
    array: Any, interpretation: Interpretation, options: ReadOptions, name: str
) -> ArrayRaster:
    layout, pixel_format, metadata, missing_values = interpretation
    bands_last = layout.to_bands_last(np.asarray(array) if isinstance(array, np.matrix) else array)
    return ArrayRaster(
        name=name,
        shape=tuple(bands_last.shape[:-1]),
        axes=layout.names,
        format=pixel_format,
        chunks=tuple(getattr(bands_last, "chunksize", (1,) * bands_last.ndim)[:-1]),
        maskable=hasattr(getattr(bands_last, "_meta", bands_last), "mask"),
        metadata=metadata,
        array=bands_last,
        layout=layout,
        missing_values=missing_values,
        keeps_band_masks=bool(options.min_bands),
    )


def is_pillow_image(image: Any) -> bool:
    return hasattr(image, "has_transparency_data")


def _make_pillow_raster(image: Any, options: ReadOptions, name: str) -> ArrayRaster:
    """Convert `image` by mode, since its raw values may be palette indices, CMYK or alpha."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in _PILLOW_NUMERIC_MODES:
        return make_array_raster(np.asarray(image), options, name)
    is_grayscale, has_alpha = image.mode in ("1", "L", "LA"), image.has_transparency_data
    mode = ("L" if is_grayscale else "RGB") + "A" * has_alpha
    format = PixelFormat("uint8", len(mode), "grey" if is_grayscale else "rgb", has_alpha)
    raster = make_array_raster(np.asarray(image.convert(mode)), options, name)
    return replace(raster, format=format, maskable=has_alpha)


def open_npy(location: str, options: ReadOptions) -> list[Raster]:
    """Open a .npy file. A local file is memory-mapped, and a URL is downloaded in full."""
    location = storage.to_local_path(location)
    array_raster = make_array_raster(_load_npy(location), options, location)
    is_local = not storage.is_url(location)
    raster = NpyRaster(
        name=location,
        shape=array_raster.shape,
        axes=array_raster.axes,
        format=array_raster.format,
        chunks=(*array_raster.chunks[:-1], array_raster.shape[-1]),
        random_access=is_local,
        layout=array_raster.layout,
    )
    return [raster]


def _load_npy(location: str) -> Any:
    try:
        if storage.is_url(location):
            return np.load(io.BytesIO(storage.read_bytes(location)))
        return np.load(location, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{location} is not a complete, numeric .npy file: {error}") from error
