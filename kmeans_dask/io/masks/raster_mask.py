"""A raster as the mask of an image, sampled at the centres of the image's pixels."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array, MaskedChunk, Window, get_window_shape
from kmeans_dask.errors import InputError
from kmeans_dask.io.masks.base import Mask
from kmeans_dask.io.masks.stored_values import open_stored_values
from kmeans_dask.io.nodata import cast_nodata, intersect_masks, union_masks
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.resampling import compute_pixel_mapping

_ROTATION_TOLERANCE = 0.01  # In mask pixels, across the whole image.
# A centre that lies on an edge of the mask's grid must not depend on the rounding of a transform.
_EDGE_TOLERANCE = 1e-6
_MAX_COMPARED_VALUES = 16  # Comparisons are vectorized, so a few are faster than `np.isin`.


class _AxisMapping(NamedTuple):
    """Along one axis: mask coordinate = `scale` x image coordinate + `offset`, in pixels."""

    scale: float
    offset: float
    mask_length: int

    def compute_indices(self, span: slice) -> Array:
        """Return the index of the mask pixel under the centre of each image pixel in `span`."""
        centers = (np.arange(span.start, span.stop) + 0.5) * self.scale + self.offset
        indices: Array = np.floor(centers + _EDGE_TOLERANCE).astype(np.intp)
        return indices.clip(0, self.mask_length - 1)

    def covers_length(self, image_length: int) -> bool:
        """Return whether the mask spans the image, up to half a pixel of the coarser grid."""
        start, stop = sorted((self.offset, self.offset + self.scale * image_length))
        tolerance = max(abs(self.scale), 1) / 2 + _EDGE_TOLERANCE
        return start >= -tolerance and stop <= self.mask_length + tolerance


@dataclass(frozen=True)
class RasterMask(Mask):
    """A mask file of any resolution. One without leading axes applies to every plane."""

    raster: Raster
    rows: _AxisMapping
    columns: _AxisMapping
    valid_values: tuple[np.generic, ...]
    """If empty, all values but 0 and the file's no-data value are valid."""

    @property
    def random_access(self) -> bool:
        return self.raster.random_access

    def read_valid(self, windows: Sequence[Window]) -> Iterator[Array]:
        # A sequential raster is read anew whenever the next window does not lie further down.
        is_reversed = self.rows.scale < 0 and not self.random_access
        for _, group in itertools.groupby(
            windows, key=lambda window: window if is_reversed else window[:-2]
        ):
            plane_windows = list(group)
            strips = [self._split_window(window) for window in plane_windows]
            chunks = self.raster.read([self._map_window(s) for s in itertools.chain(*strips)])
            for window, window_strips in zip(plane_windows, strips, strict=True):
                parts = [self._sample_chunk(next(chunks), strip) for strip in window_strips]
                valid = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-2)
                shape = get_window_shape(window)
                is_complete = valid.size == math.prod(shape)
                yield valid.reshape(shape) if is_complete else np.broadcast_to(valid, shape).copy()

    def _split_window(self, window: Window) -> list[Window]:
        """Split `window` into strips, so that a finer mask needs no more memory than the image."""
        *leading, rows, columns = window
        pixel_ratio = abs(self.rows.scale * self.columns.scale)
        if pixel_ratio < 2 or not self.random_access:
            return [window]
        # A strip that is lower than the mask's chunks would decode them repeatedly.
        chunk_height = self.raster.chunks[-2] / abs(self.rows.scale)
        height = math.ceil(max((rows.stop - rows.start) / pixel_ratio, chunk_height))
        return [
            (*leading, slice(start, min(start + height, rows.stop)), columns)
            for start in range(rows.start, rows.stop, height)
        ]

    def _map_window(self, window: Window) -> Window:
        """Return the smallest window of the mask that has the samples for `window`."""
        rows, columns = (
            slice(int(indices.min()), int(indices.max()) + 1)
            for indices in self._compute_indices(window)
        )
        leading_shape = self.raster.shape[:-2]
        is_one_plane = math.prod(leading_shape) == 1
        leading = (slice(0, 1),) * len(leading_shape) if is_one_plane else window[:-2]
        return (*leading, rows, columns)

    def _compute_indices(self, window: Window) -> tuple[Array, Array]:
        return self.rows.compute_indices(window[-2]), self.columns.compute_indices(window[-1])

    def _sample_chunk(self, chunk: MaskedChunk, window: Window) -> Array:
        valid = self._find_valid_pixels(chunk)
        if math.prod(self.raster.shape[:-2]) == 1:
            valid = valid.reshape(valid.shape[-2:])
        rows, columns = self._compute_indices(window)
        if self.columns.scale != 1 or len(columns) != valid.shape[-1]:
            valid = valid.take(columns - columns.min(), axis=-1)
        if self.rows.scale != 1 or len(rows) != valid.shape[-2]:
            valid = valid.take(rows - rows.min(), axis=-2)
        return valid

    def _find_valid_pixels(self, chunk: MaskedChunk) -> Array:
        pixel_format, values = self.raster.format, chunk.values
        if len(self.valid_values) > _MAX_COMPARED_VALUES:
            valid: Array | None = np.isin(values[..., 0], self.valid_values)
        elif self.valid_values:
            matches = (values[..., 0] == value for value in self.valid_values)
            valid = functools.reduce(np.logical_or, matches)
        else:
            excluded_values = (0, *cast_nodata(self.raster.metadata.nodata, pixel_format.dtype))
            bands = (values[..., index] for index in range(pixel_format.bands - pixel_format.alpha))
            band_masks = [
                intersect_masks([np.isfinite(band), *(band != value for value in excluded_values)])
                for band in bands
            ]
            valid = union_masks(band_masks)
        valid = intersect_masks([chunk.valid, valid])
        assert valid is not None
        return valid


def make_raster_mask(mask: Raster, image: Raster, mask_values: Sequence[int]) -> RasterMask:
    """Return `mask` on the grid of `image`, or raise `InputError` if it does not cover it."""
    if math.prod(mask.shape[:-2]) > 1 and mask.shape[:-2] != image.shape[:-2]:
        raise _make_extent_error(mask, image, f"their shapes are {mask.shape} and {image.shape}")
    rows, columns = _map_by_georeference(mask, image) or _map_by_size(mask, image)
    if not mask_values:
        return RasterMask(mask, rows, columns, ())
    mask = open_stored_values(mask)
    if mask.format.bands - mask.format.alpha > 1:
        raise InputError(
            f"The mask {mask.name} has {mask.format}, but `mask_values` needs a single band."
        )
    valid_values = {v for value in mask_values for v in cast_nodata(value, mask.format.dtype)}
    if not valid_values:
        raise InputError(
            f"The mask {mask.name} has {mask.format}, which cannot hold any of `mask_values`, "
            f"such as {mask_values[0]}."
        )
    return RasterMask(mask, rows, columns, tuple(valid_values))


def _map_by_georeference(mask: Raster, image: Raster) -> tuple[_AxisMapping, _AxisMapping] | None:
    try:
        if (matrix := compute_pixel_mapping(image, mask)) is None:
            return None
    except ValueError as error:
        raise _make_extent_error(mask, image, str(error)) from None
    height, width = image.shape[-2:]
    (x_scale, x_shear, x_offset), (y_shear, y_scale, y_offset), _ = matrix.tolist()
    if max(abs(x_shear) * height, abs(y_shear) * width) > _ROTATION_TOLERANCE:
        raise _make_extent_error(mask, image, "their grids are rotated against each other")
    rows = _AxisMapping(y_scale, y_offset, mask.shape[-2])
    columns = _AxisMapping(x_scale, x_offset, mask.shape[-1])
    if not (rows.covers_length(height) and columns.covers_length(width)):
        reason = f"their bounds are {_format_bounds(mask)} and {_format_bounds(image)}"
        raise _make_extent_error(mask, image, reason)
    return rows, columns


def _map_by_size(mask: Raster, image: Raster) -> tuple[_AxisMapping, _AxisMapping]:
    """Stretch `mask` over `image`, if only rounding separates their aspect ratios."""
    (mask_height, mask_width), (height, width) = mask.shape[-2:], image.shape[-2:]
    longest_edge = max(mask_height, mask_width, height, width)
    is_one_axis_equal = (mask_height == height) != (mask_width == width)
    if is_one_axis_equal or abs(mask_height * width - mask_width * height) >= longest_edge:
        sizes = f"{mask_width} x {mask_height} and {width} x {height}"
        raise _make_extent_error(mask, image, f"their sizes are {sizes} pixels")
    return (
        _AxisMapping(mask_height / height, 0, mask_height),
        _AxisMapping(mask_width / width, 0, mask_width),
    )


def _format_bounds(raster: Raster) -> str:
    assert raster.metadata.geo
    assert raster.metadata.geo.transform
    corners = [[0, raster.shape[-1]], [0, raster.shape[-2]], [1, 1]]
    points = np.reshape(raster.metadata.geo.transform, (2, 3)) @ corners
    return f"({', '.join(f'{value:.10g}' for value in np.sort(points).T.ravel())})"


def _make_extent_error(mask: Raster, image: Raster, reason: str) -> InputError:
    return InputError(
        f"The mask {mask.name} does not cover the extent of {image.name}: {reason}. "
        "Resample the mask onto the grid of the image."
    )
