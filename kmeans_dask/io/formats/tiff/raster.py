"""`TiffRaster`: read windows of one TIFF image, converted and in display orientation."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kmeans_dask.core.pixels import Array, MaskedChunk, Window, get_window_shape
from kmeans_dask.io.formats.orientation import (
    apply_orientation,
    get_oriented_shape,
    get_stored_window,
)
from kmeans_dask.io.formats.tiff.file import open_tiff_file, read_page_at, suppress_tifffile_logging
from kmeans_dask.io.formats.tiff.images import PlaneLocation
from kmeans_dask.io.formats.tiff.photometry import PhotometricRaster
from kmeans_dask.io.formats.tiff.segments import iter_stored_tile_masks, read_windows
from kmeans_dask.io.formats.tiff.tifffile_internals import release_page_tables
from kmeans_dask.io.raster import wrap_read_errors

_INTERLEAVE_BLOCK_BYTES = 1 << 18  # Small enough to stay in the CPU cache between bands.


@dataclass(frozen=True, kw_only=True)
class TiffRaster(PhotometricRaster):
    planes: Sequence[PlaneLocation]
    """In row-major order over the leading axes and then the channels."""
    mask: PlaneLocation | None = None
    orientation: int = 1
    fill_value: np.generic | float = 0
    """The value of the tiles that a sparse file omits."""
    masks_omitted_tiles: bool = False

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        windows = list(windows)
        windows_by_plane = self._group_windows_by_plane(windows)
        with wrap_read_errors(self.name), contextlib.ExitStack() as stack:
            files = {
                location: stack.enter_context(open_tiff_file(location))
                for location in {plane.location for plane in windows_by_plane}
            }
            readers: dict[PlaneLocation, Iterator[Array]] = {}
            tile_masks: dict[PlaneLocation, Iterator[Array]] = {}

            def read_next_window(plane: PlaneLocation) -> Array:
                if plane not in readers:
                    file = files[plane.location]
                    page = read_page_at(file, plane.ifd_offset)
                    stack.callback(release_page_tables, page, file.pages.first)
                    fill_value = 0 if plane == self.mask else self.fill_value
                    readers[plane] = read_windows(
                        page, windows_by_plane[plane], plane.data_shift, fill_value
                    )
                    if self.masks_omitted_tiles:
                        tile_masks[plane] = iter_stored_tile_masks(page, windows_by_plane[plane])
                with suppress_tifffile_logging():
                    return next(readers[plane])

            for window in windows:
                chunks = [
                    self._read_chunk(channels, read_next_window, tile_masks)
                    for channels in self._select_planes(window)
                ]
                yield _stack_chunks(chunks, window)

    def _group_windows_by_plane(self, windows: list[Window]) -> dict[PlaneLocation, list[Window]]:
        """Return the 2-D windows to read from each plane, in order and in stored orientation."""
        stored_shape = get_oriented_shape(self.shape[-2:], self.orientation)
        windows_by_plane = collections.defaultdict(list)
        for window in windows:
            stored_window = get_stored_window(window[-2:], stored_shape, self.orientation)
            for channels in self._select_planes(window):
                for plane in (*channels, self.mask) if self.mask else channels:
                    windows_by_plane[plane].append(stored_window)
        return windows_by_plane

    def _select_planes(self, window: Window) -> list[Sequence[PlaneLocation]]:
        """Return the channel planes at each index of the leading axes of `window`."""
        if len(window) == 2:
            return [self.planes]
        leading_shape = self.shape[:-2]
        channel_count = len(self.planes) // math.prod(leading_shape)
        starts = np.arange(0, len(self.planes), channel_count).reshape(leading_shape)[window[:-2]]
        return [self.planes[start : start + channel_count] for start in starts.ravel().tolist()]

    def _read_chunk(
        self,
        channels: Sequence[PlaneLocation],
        read_next_window: Callable[[PlaneLocation], Array],
        tile_masks: Mapping[PlaneLocation, Iterator[Array]],
    ) -> MaskedChunk:
        stored = _interleave_channels([read_next_window(plane) for plane in channels])
        masks = [np.asarray(read_next_window(self.mask).all(axis=-1))] if self.mask else []
        masks += [next(tile_masks[plane]) for plane in channels if plane in tile_masks]
        values, valid = self.photometry.convert_samples(stored, masks)
        return MaskedChunk(
            self._orient_array(values), None if valid is None else self._orient_array(valid)
        )

    def _orient_array(self, stored: Array) -> Array:
        return np.ascontiguousarray(apply_orientation(stored, self.orientation))


def _interleave_channels(channels: Sequence[Array]) -> Array:
    """Concatenate (height, width, samples) arrays along the last axis, in C order."""
    if len(channels) == 1 and channels[0].flags.c_contiguous:
        return channels[0]
    # Copying one band at a time is several times as fast as NumPy's copy of a transposed array.
    bands = [channel[..., index] for channel in channels for index in range(channel.shape[-1])]
    output = np.empty((*bands[0].shape, len(bands)), bands[0].dtype)
    row_count = max(1, _INTERLEAVE_BLOCK_BYTES // output.strides[0])
    for top in range(0, len(output), row_count):
        for index, band in enumerate(bands):
            output[top : top + row_count, :, index] = band[top : top + row_count]
    return output


def _stack_chunks(chunks: Sequence[MaskedChunk], window: Window) -> MaskedChunk:
    """Combine 2-D `chunks` into one chunk with the shape of `window`."""
    shape = get_window_shape(window)
    values, valid = chunks[0]
    if len(chunks) > 1:
        values = np.stack([chunk.values for chunk in chunks])
        valid = None if valid is None else np.array([chunk.valid for chunk in chunks])
    return MaskedChunk(values.reshape(*shape, -1), None if valid is None else valid.reshape(shape))
