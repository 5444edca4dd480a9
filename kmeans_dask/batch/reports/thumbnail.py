"""Thumbnails of an input and its output, for the HTML report and the comparison plot."""

import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from kmeans_dask.core.pixels import Array, PixelFormat, Window, split_window
from kmeans_dask.io import icc
from kmeans_dask.io.raster import Raster

MAX_SOURCE_PIXELS = 1 << 27
"""A larger image is cropped to its centre, because reading all of it could take hours."""

_MAX_EDGE_LENGTH = 520
_OVERSAMPLING = 3  # Averaging 3 x 3 samples prevents aliasing of dither patterns and thin text.
_WINDOW_BYTES = 16 << 20
_WINDOW_WIDTH = 2048


class _SampleGrid(NamedTuple):
    """Evenly spaced pixels of an image, in the one or three displayed bands."""

    values: Array
    opacity: Array
    format: PixelFormat


class ThumbnailPair(NamedTuple):
    input_webp: bytes
    output_webp: bytes
    is_cropped: bool


def make_thumbnail_pair(
    source: Raster, output: Raster, *, is_segmentation: bool = False, colors: Array | None = None
) -> ThumbnailPair:
    """Return thumbnails of `source` and `output` with the same brightness scale.

    A segmentation without a colour table is rendered in `colors`, or else in shades of grey.
    """
    input_grid, output_grid = _read_sample_grid(source), _read_sample_grid(output)
    input_range = _compute_display_range(input_grid)
    if is_segmentation and _has_raw_labels(output):
        output_rgba = _render_labels(output_grid.values[..., 0], colors)
    else:
        has_input_units = (
            not is_segmentation
            and input_grid.values.dtype == output_grid.values.dtype
            and input_grid.values.shape == output_grid.values.shape
        )
        output_range = input_range if has_input_units else _compute_display_range(output_grid)
        output_rgba = _render_values(output_grid, output_range)
    return ThumbnailPair(
        _encode_webp(_render_values(input_grid, input_range)),
        _encode_webp(output_rgba),
        is_cropped=math.prod(source.shape[-2:]) > MAX_SOURCE_PIXELS,
    )


def _read_sample_grid(raster: Raster) -> _SampleGrid:
    """Sample `raster`. For a volume or an animation, sample the middle plane."""
    plane = [slice(length // 2, length // 2 + 1) for length in raster.shape[:-2]]
    crop = _compute_center_crop(*raster.shape[-2:])
    longest_edge = max(axis.stop - axis.start for axis in crop)
    stride = max(1, longest_edge / (_MAX_EDGE_LENGTH * _OVERSAMPLING))
    rows, columns = (_compute_sample_positions(axis, stride) for axis in crop)
    bands = [0, 1, 2] if raster.metadata.starts_with_rgb else _select_display_bands(raster.format)
    values = np.zeros((len(rows), len(columns), len(bands)), raster.format.dtype)
    opacity = np.full(values.shape[:2], 255, np.uint16)
    windows = [(*plane, *tile) for tile in split_window(crop, _compute_window_shape(raster))]
    for window, chunk in zip(windows, raster.read(windows), strict=False):
        row_slice, chunk_rows = _select_positions(rows, window[-2])
        column_slice, chunk_columns = _select_positions(columns, window[-1])
        target, selection = (row_slice, column_slice), np.ix_(chunk_rows, chunk_columns)
        samples = chunk.values.reshape(chunk.values.shape[-3:])[selection]
        values[target] = samples[..., bands]
        if raster.format.alpha and values.dtype.name in ("uint8", "uint16"):
            opacity[target] = samples[..., -1]
        if chunk.valid is not None:
            valid = chunk.valid.all(axis=-1) if chunk.has_band_masks else chunk.valid
            opacity[target] *= valid.reshape(valid.shape[-2:])[selection]
    opacity *= np.isfinite(values).all(axis=-1)
    values[opacity == 0] = 0
    if opacity.max() > 255:  # The dtype is no guide: GDAL writes 255 for opaque even in 16 bits.
        opacity >>= 8
    return _SampleGrid(values, opacity.astype(np.uint8), raster.format)


def _compute_center_crop(height: int, width: int) -> Window:
    row_count = min(height, max(math.isqrt(MAX_SOURCE_PIXELS), MAX_SOURCE_PIXELS // width))
    column_count = min(width, MAX_SOURCE_PIXELS // row_count)
    top, left = (height - row_count) // 2, (width - column_count) // 2
    return slice(top, top + row_count), slice(left, left + column_count)


def _compute_sample_positions(axis: slice, stride: float) -> Array:
    length = axis.stop - axis.start
    count = math.ceil(length / stride)
    positions: Array = axis.start + (2 * np.arange(count) + 1) * length // (2 * count)
    return positions


def _select_positions(positions: Array, axis: slice) -> tuple[slice, Array]:
    """Return the slice of `positions` that is inside `axis`, and its offsets from `axis.start`."""
    selected = slice(*np.searchsorted(positions, [axis.start, axis.stop]))
    return selected, positions[selected] - axis.start


def _compute_window_shape(raster: Raster) -> tuple[int, int]:
    """Return a multiple of the chunk shape that holds about `_WINDOW_BYTES`."""
    height, width = raster.chunks[-2:]
    pixel_count = _WINDOW_BYTES // raster.format.bytes_per_pixel
    width *= max(1, min(_WINDOW_WIDTH, pixel_count // height) // width)
    return height * max(1, pixel_count // (height * width)), width


def _select_display_bands(pixel_format: PixelFormat) -> list[int]:
    band_count = pixel_format.bands - pixel_format.alpha
    if pixel_format.color or band_count == 1:
        return list(range(band_count))
    # Sensors order their bands from blue to infrared, so the last one is displayed as red.
    return [band_count - 1, band_count // 2, 0]


def _compute_display_range(grid: _SampleGrid) -> Array:
    """Return the black point (row 0) and the white point (row 1) of each band."""
    visible = grid.values[grid.opacity > 0]
    if not len(visible):
        return np.array([[0], [1]])
    if grid.format.color and visible.dtype.name in ("uint8", "uint16"):
        # Cameras store 10 to 14 bits in a uint16, which would render as black.
        has_unused_bits = visible.itemsize == 2 and visible.max() < 1 << 14
        return np.array([[0], [visible.max() if has_unused_bits else np.iinfo(visible.dtype).max]])
    visible = visible[:: 1 + len(visible) // 100_000].astype(float)
    low, high = np.percentile(visible, [1, 99], axis=0)
    return np.where(low < high, [low, high], [visible.min(axis=0), visible.max(axis=0)])


def _render_values(grid: _SampleGrid, display_range: Array) -> Array:
    """Return `grid` as 8-bit sRGB with alpha."""
    scaled = np.empty(grid.values.shape, np.uint8)
    for band, limits in enumerate(np.broadcast_to(display_range.T, (grid.values.shape[-1], 2))):
        scaled[..., band] = np.interp(grid.values[..., band], limits, [0.5, 255.5])
    srgb = icc.to_srgb(scaled, grid.format.icc)
    return np.dstack([np.broadcast_to(srgb, (*grid.opacity.shape, 3)), grid.opacity])


def _has_raw_labels(output: Raster) -> bool:
    """Return whether `output` lacks a colour table, as Zarr and 16-bit PNG do."""
    return output.metadata.container.endswith("zarr") or output.format.dtype != "uint8"


def _render_labels(labels: Array, colors: Array | None) -> Array:
    if colors is None:
        colors = np.linspace([0, 0, 0, 255], 255, labels.max(), dtype=np.uint8)
    return np.vstack([np.zeros(4, np.uint8), colors]).take(labels, axis=0, mode="clip")


def _encode_webp(rgba: Array) -> bytes:
    image, buffer = Image.fromarray(rgba), io.BytesIO()
    scale = min(1, _MAX_EDGE_LENGTH / max(image.size))
    width, height = (max(1, round(length * scale)) for length in image.size)
    image = image.resize((width, height), Image.Resampling.BOX)
    # Lossy compression would blur a small image that the page enlarges.
    is_small = width * height < (_MAX_EDGE_LENGTH // 2) ** 2
    image.save(buffer, "WEBP", quality=90, method=2, lossless=is_small)
    return buffer.getvalue()
