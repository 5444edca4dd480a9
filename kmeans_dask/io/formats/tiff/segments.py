"""Read windows of a page's stored samples, decoding only the segments that they intersect.

A segment is a strip or a tile. `page.shaped` is tifffile's normalized shape:
(separate samples, depth, height, width, interleaved samples).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from kmeans_dask.core.pixels import Array, Shape, Window, get_window_shape
from kmeans_dask.io.formats.tiff.old_style_jpeg import decode_old_style_jpeg, is_old_style_jpeg
from kmeans_dask.io.formats.tiff.tifffile_internals import disable_segment_padding

JPEG_COMPRESSIONS = frozenset({6, 7, 33007, 34892})
_MAX_COMPRESSION_RATIOS = {
    tifffile.COMPRESSION.NONE: 1,
    tifffile.COMPRESSION.PACKBITS: 64,
    tifffile.COMPRESSION.ADOBE_DEFLATE: 1032,
    tifffile.COMPRESSION.DEFLATE: 1032,
    tifffile.COMPRESSION.LZW: 4096,
    tifffile.COMPRESSION.ZSTD: 1 << 16,
}
_READ_BUFFER_BYTES = 4 << 20


def get_decode_block_shape(page: Any) -> Shape:
    """Return the height and width of the smallest block of `page` that can be decoded alone."""
    if is_old_style_jpeg(page):
        return page.imagelength, page.imagewidth
    height, width = (1, page.imagewidth) if _has_raw_rows(page) else _get_segment_shape(page)
    return min(height, page.imagelength), min(width, page.imagewidth)


def check_declared_size(page: Any) -> None:
    """Raise `EOFError` if the segments of `page` cannot hold the size that it declares."""
    height, width = _get_segment_shape(page)
    segment_count = (
        page.shaped[0] * math.ceil(page.imagelength / height) * math.ceil(page.imagewidth / width)
    )
    if len(page.dataoffsets) < segment_count and not is_old_style_jpeg(page):
        raise EOFError(
            f"the file lists {len(page.dataoffsets):,} of its {segment_count:,} strips or tiles"
        )
    ratio = _MAX_COMPRESSION_RATIOS.get(page.compression, math.inf)
    bits_per_pixel = int(np.min(page.bitspersample)) * page.shaped[-1]
    pixel_count = min(height, page.imagelength) * min(width, page.imagewidth)
    min_bytes = pixel_count * bits_per_pixel // 8 // math.prod(_get_chroma_subsampling(page))
    file_size = page.parent.filehandle.size
    if min_bytes > ratio * file_size and any(page.dataoffsets):  # A sparse file may omit them all.
        raise EOFError(
            f"the file is truncated or damaged: {file_size:,} bytes cannot hold a strip or tile "
            f"of {width:,} x {height:,} pixels"
        )


def read_windows(
    page: Any, windows: Sequence[Window], data_shift: int, fill_value: Any
) -> Iterator[Array]:
    """Return an iterator over `windows`, each of shape (height, width, samples).

    `data_shift` is added to the offsets of uncompressed strips. Segments that a sparse file
    omits are filled with `fill_value`.
    """
    if is_old_style_jpeg(page):
        return map(decode_old_style_jpeg(page).__getitem__, windows)
    if _has_raw_rows(page):
        return (_read_raw_window(page, window, data_shift, fill_value) for window in windows)
    return map(_SegmentReader(page, windows, fill_value).read_window, range(len(windows)))


def iter_stored_tile_masks(page: Any, windows: Sequence[Window]) -> Iterator[Array]:
    """Yield a mask for each of `windows` that is false in the tiles that `page` omits."""
    height, width = _get_segment_shape(page)
    grid_shape = math.ceil(page.imagelength / height), math.ceil(page.imagewidth / width)
    byte_counts = np.asarray(page.databytecounts[: page.shaped[0] * math.prod(grid_shape)])
    is_stored = np.asarray(byte_counts.reshape(-1, *grid_shape).all(axis=0))
    for rows, columns in windows:
        row_masks = is_stored.take(np.arange(rows.start, rows.stop) // height, axis=0)
        yield row_masks.take(np.arange(columns.start, columns.stop) // width, axis=1)


def _get_segment_shape(page: Any) -> Shape:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength) or page.imagelength, page.imagewidth


def _get_chroma_subsampling(page: Any) -> Shape:
    """Return the (x, y) subsampling factors; (1, 1) if the codec upsamples the chroma itself."""
    is_ycbcr = page.photometric == tifffile.PHOTOMETRIC.YCBCR
    if not is_ycbcr or page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        return 1, 1
    return tuple(page.subsampling or (2, 2))


def _has_raw_rows(page: Any) -> bool:
    """Return whether `page` has uncompressed strips, whose rows can be read individually."""
    return bool(
        page.compression == page.predictor == 1
        and not page.is_tiled
        and _get_chroma_subsampling(page) == (1, 1)
        and isinstance(page.bitspersample, int)
        and (page.bitspersample == 8 * page.dtype.itemsize or page.dtype.kind in "bu")
    )


def _allocate_window(page: Any, window: Window) -> Array:
    """Return an empty array of shape (separate samples, height, width, interleaved samples)."""
    return np.empty((page.shaped[0], *get_window_shape(window), page.shaped[-1]), page.dtype)


def _move_samples_last(planes: Array) -> Array:
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)


class _SegmentReader:
    """Decodes each segment once, and caches it until the last window that intersects it."""

    def __init__(self, page: Any, windows: Sequence[Window], fill_value: Any) -> None:
        self.page, self.windows, self.fill_value = page, windows, fill_value
        self.segment_shape = height, width = _get_segment_shape(page)
        self.row_count = math.ceil(page.imagelength / height)
        self.column_count = math.ceil(page.imagewidth / width)
        self.decode_segment = _make_decoder(page)
        self.cache: dict[int, Array] = {}
        self.last_window_index = {
            segment_index: window_index
            for window_index, window in enumerate(windows)
            for segment_index in self._list_segment_indices(window)
        }

    def read_window(self, window_index: int) -> Array:
        rows, columns = window = self.windows[window_index]
        height, width = self.segment_shape
        output = _allocate_window(self.page, window)
        for index, segment in self._load_segments(self._list_segment_indices(window)):
            if self.last_window_index[index] > window_index:
                self.cache[index] = segment
            plane, index_in_plane = divmod(index, self.row_count * self.column_count)
            row, column = divmod(index_in_plane, self.column_count)
            top, left = row * height - rows.start, column * width - columns.start
            target = output[plane, max(top, 0) : top + height, max(left, 0) : left + width]
            y, x = max(-top, 0), max(-left, 0)
            target[...] = segment[y : y + target.shape[0], x : x + target.shape[1]]
        return _move_samples_last(output)

    def _list_segment_indices(self, window: Window) -> list[int]:
        rows, columns = window
        height, width = self.segment_shape
        return [
            (plane * self.row_count + row) * self.column_count + column
            for plane in range(self.page.shaped[0])
            for row in range(rows.start // height, math.ceil(rows.stop / height))
            for column in range(columns.start // width, math.ceil(columns.stop / width))
        ]

    def _load_segments(self, indices: list[int]) -> Iterator[tuple[int, Array]]:
        """Yield (index, decoded segment) in any order, removing cached segments from the cache."""
        uncached = [index for index in indices if index not in self.cache]
        yield from [(index, self.cache.pop(index)) for index in indices if index in self.cache]
        if not uncached:
            return
        offsets = [self.page.dataoffsets[index] for index in uncached]
        byte_counts = [self.page.databytecounts[index] for index in uncached]
        for data, index in self.page.parent.filehandle.read_segments(
            offsets, byte_counts, uncached, buffersize=_READ_BUFFER_BYTES
        ):
            if data:
                yield index, self.decode_segment(data, index)
            else:
                yield index, np.broadcast_to(self.fill_value, (*self.segment_shape, 1))


def _make_decoder(page: Any) -> Callable[[bytes, int], Array]:
    """Return a function from a segment's bytes and index to its (height, width, samples) array."""
    if _get_chroma_subsampling(page) != (1, 1):
        return lambda data, index: _decode_subsampled_ycbcr(page, data)
    if page.compression == tifffile.COMPRESSION.LERC:
        return lambda data, index: _decode_lerc(page, data)
    disable_segment_padding(page)
    decode, tables, header = page.decode, page.jpegtables, page.jpegheader
    if page.compression in JPEG_COMPRESSIONS and page.shaped[0] > 1:
        # tifffile would request RGB output from each single-sample plane.
        return lambda data, index: imagecodecs.jpeg_decode(data, tables=tables)[..., None]
    return lambda data, index: decode(data, index, jpegtables=tables, jpegheader=header)[0][0]


def _decode_lerc(page: Any, data: bytes) -> Array:
    """Decode a LERC segment with its masks of NaN or transparent pixels, which tifffile drops."""
    values: Any
    values, masks = imagecodecs.lerc_decode(data, masks=True)
    if masks is not None and masks.ndim == 3:  # One mask per band.
        return np.moveaxis(np.where(masks, values, np.nan), 0, -1)
    samples = np.atleast_3d(values)
    valid = np.ones(samples.shape[:2], bool) if masks is None else masks
    if samples.shape[-1] < page.shaped[-1]:  # The mask replaces the alpha band.
        return np.dstack([samples, valid * np.uint8(255)])
    return np.where(valid[..., None], samples, np.nan) if samples.dtype.kind == "f" else samples


def _decode_subsampled_ycbcr(page: Any, data: bytes) -> Array:
    """Decode and upsample blocks that each hold several luma samples, one Cb and one Cr."""
    if page.planarconfig != 1 or page.bitspersample != 8 or page.predictor != 1:
        raise NotImplementedError("subsampled YCbCr that is planar, predicted or not 8-bit")
    x_factor, y_factor = _get_chroma_subsampling(page)
    blocks_per_row = math.ceil(_get_segment_shape(page)[1] / x_factor)
    block_bytes = x_factor * y_factor + 2
    samples = np.frombuffer(tifffile.TIFF.DECOMPRESSORS[page.compression](data), np.uint8)
    samples = samples[: samples.size - samples.size % (blocks_per_row * block_bytes)]
    blocks = samples.reshape(-1, blocks_per_row, block_bytes)
    output = np.empty((len(blocks), y_factor, blocks_per_row, x_factor, 3), np.uint8)
    output[..., 0] = blocks[..., :-2].reshape(-1, blocks_per_row, y_factor, x_factor).swapaxes(1, 2)
    output[..., 1:] = blocks[:, None, :, None, -2:]
    return output.reshape(-1, blocks_per_row * x_factor, 3)


def _read_raw_window(page: Any, window: Window, data_shift: int, fill_value: Any) -> Array:
    """Read only the rows of `window` from uncompressed strips of any size."""
    rows, columns = window
    output = _allocate_window(page, window)
    samples_per_row = page.imagewidth * page.shaped[-1]
    row_bytes = math.ceil(samples_per_row * page.bitspersample / 8)
    can_read_in_place = (
        output.strides[1] == row_bytes
        and page.bitspersample == 8 * output.itemsize
        and page.fillorder == 1
        and np.dtype(page.parent.byteorder + output.dtype.char).isnative
    )
    handle = page.parent.filehandle
    for plane in range(len(output)):
        top = 0
        for offset, row_count in _iter_row_runs(page, plane, rows, row_bytes):
            target, top = output[plane, top : top + row_count], top + row_count
            if not offset:
                target[...] = fill_value
                continue
            data = target if can_read_in_place else np.empty(row_count * row_bytes, np.uint8)
            handle.seek(offset + data_shift)
            if handle.readinto(data.data.cast("B")) != data.nbytes:
                raise EOFError("the file is truncated before the end of its pixel data")
            if not can_read_in_place:
                samples = _unpack_samples(page, data, samples_per_row)
                target[...] = samples.reshape(row_count, page.imagewidth, -1)[:, columns]
    return _move_samples_last(output)


def _iter_row_runs(page: Any, plane: int, rows: slice, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield (file offset, row count) for each contiguous run of `rows`; offset 0 if omitted."""
    strip_height = _get_segment_shape(page)[0]
    strip_count = math.ceil(page.imagelength / strip_height)
    offsets = page.dataoffsets[plane * strip_count : (plane + 1) * strip_count]
    max_row_count = max(1, _READ_BUFFER_BYTES // row_bytes)
    row = rows.start
    while row < rows.stop:
        first_strip = last_strip = row // strip_height
        max_stop = min(rows.stop, row + max_row_count)
        while (last_strip + 1) * strip_height < max_stop and offsets[last_strip + 1] == (
            offsets[last_strip] and offsets[last_strip] + strip_height * row_bytes
        ):
            last_strip += 1
        stop = min(max_stop, (last_strip + 1) * strip_height)
        strip_offset = offsets[first_strip]
        yield strip_offset and strip_offset + row % strip_height * row_bytes, stop - row
        row = stop


def _unpack_samples(page: Any, data: Any, samples_per_row: int) -> Array:
    if page.fillorder == 2:
        data = imagecodecs.bitorder_decode(data)
    if page.bitspersample == 8 * page.dtype.itemsize:
        return np.frombuffer(data, page.parent.byteorder + page.dtype.char)
    return imagecodecs.packints_decode(data, page.dtype, page.bitspersample, runlen=samples_per_row)
