"""The shape of an image's chunks, and whether to split an image among tasks."""

import bisect
import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from kmeans_dask.core.pixels import (
    Array,
    PixelFormat,
    Shape,
    Window,
    get_window_shape,
    split_window,
)
from kmeans_dask.engine.sources import count_pixels
from kmeans_dask.io.raster import Raster

# Above this pixel size chunks shrink in proportion, so that hundreds of bands fit in memory.
_FULL_CHUNK_BYTES_PER_PIXEL = 16
_MIN_STRIP_ROWS = 16
_STREAMING_STRIP_ROWS = 256
# More inputs than this occupy every core without being split, so only large ones are.
_LARGE_INPUT_COUNT = 32
_MAX_UNSPLIT_CHUNKS = 8


def compute_chunk_area(pixel_format: PixelFormat, chunk_size: int) -> int:
    """Return the target pixel count of a chunk: `chunk_size**2`, or less for large pixels."""
    divisor = max(pixel_format.bytes_per_pixel / _FULL_CHUNK_BYTES_PER_PIXEL, 1)
    return max(int(chunk_size**2 / divisor), 1)


def compute_chunk_shape(page: Raster, chunk_size: int) -> Shape:
    """Return a chunk shape of about `compute_chunk_area(page.format, chunk_size)` pixels.

    It is a multiple of the storage chunk shape `page.chunks`, so that none is decoded twice.
    A page without random access is split into full-width strips.
    """
    chunk_area, (height, width) = compute_chunk_area(page.format, chunk_size), page.shape[-2:]
    if not page.random_access:
        row_count = min(chunk_area // width, height)
        if page.chunks[-2] < height:  # One task streams the page, so taller strips waste memory.
            target_rows = max(chunk_area // (4 * width), _STREAMING_STRIP_ROWS)
            row_count = min(row_count, target_rows, chunk_area // (2 * width))
        return (*(1 for _ in page.shape[:-2]), max(row_count, 1), width)
    plane_area = max(chunk_area // math.prod(page.chunks[:-2]), 1)
    if page.chunks[-2:] == (1, 1) and plane_area >= _MIN_STRIP_ROWS * width:
        # Full-width strips of an in-memory array are contiguous, and need no copy.
        shape = [math.ceil(height / math.ceil(height * width / plane_area)), width]
    else:
        chunk_width = _align_length(max(math.isqrt(plane_area), plane_area // height), page, -1)
        shape = [_align_length(plane_area // chunk_width, page, -2), chunk_width]
    for axis in reversed(range(len(page.shape) - 2)):
        max_length = chunk_area // (math.prod(shape) * math.prod(page.chunks[:axis]))
        shape.insert(0, _align_length(max_length, page, axis))
    return tuple(shape)


def align_chunk_shape(page: Raster, chunk_shape: Shape, step: int) -> Shape:
    """Return a shape of similar area whose last two sides are multiples of `step` or whole."""
    if step == 1:
        return chunk_shape
    (height, width), (row_count, column_count) = page.shape[-2:], chunk_shape[-2:]
    area = row_count * column_count
    if row_count < height:
        row_count = min(max(round(row_count / step), 1) * step, height)
    # Full-width strips stay whole if narrower chunks would decode them repeatedly.
    is_splittable = page.random_access and page.chunks[-1] < width
    if column_count < width or (is_splittable and row_count * width > 2 * area):
        column_count = min(max(round(area / row_count / step), 1) * step, width)
    return (*chunk_shape[:-2], row_count, column_count)


def compute_chunk_sizes(shape: Shape, chunk_shape: Shape) -> Array:
    """Return the pixel count of each chunk of an image of `shape`, in row-major order."""
    if shape == chunk_shape:
        return np.array([math.prod(shape)])
    axis_lengths = (
        np.minimum(np.arange(length, 0, -chunk_length), chunk_length)
        for length, chunk_length in zip(shape, chunk_shape, strict=True)
    )
    return functools.reduce(np.multiply.outer, axis_lengths).ravel()


def list_chunk_windows(window: Window, chunk_shape: Shape, chunks: slice) -> list[Window]:
    """Return `list(split_window(window, chunk_shape))[chunks]`, without making the rest."""
    if get_window_shape(window) == chunk_shape:
        return [window][chunks]
    axis_slices = [
        [span for (span,) in split_window((axis,), (length,))]
        for axis, length in zip(window, chunk_shape, strict=True)
    ]
    grid_shape = list(map(len, axis_slices))
    indices = np.arange(*chunks.indices(math.prod(grid_shape)))
    positions = np.column_stack(np.unravel_index(indices, grid_shape)).tolist()
    return [tuple(map(operator.getitem, axis_slices, row, strict=True)) for row in positions]


def split_range(indices: range, group_starts: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """Yield the index of each group that `indices` overlaps, and the overlap within that group.

    `group_starts` has the first index of each group, followed by the end of the last.
    """
    first_group = bisect.bisect_right(group_starts, indices.start) - 1
    for group in range(first_group, bisect.bisect_left(group_starts, indices.stop)):
        start, stop = group_starts[group], group_starts[group + 1]
        yield group, slice(max(indices.start, start) - start, min(indices.stop, stop) - start)


def fits_in_memory(pages: Sequence[Raster], chunk_size: int) -> bool:
    """Return whether loading all `pages` needs no more memory than reading one chunk."""
    page = pages[0]
    is_decoded_at_once = len(pages) == 1 and not page.random_access and page.chunks == page.shape
    return is_decoded_at_once or count_pixels(pages) <= compute_chunk_area(page.format, chunk_size)


def should_split_image(pages: Sequence[Raster], chunk_size: int, input_count: int) -> bool:
    """Return whether to split an image among tasks, in a job with `input_count` inputs."""
    max_chunks = _MAX_UNSPLIT_CHUNKS if input_count > _LARGE_INPUT_COUNT else 1
    can_split = len(pages) > 1 or pages[0].random_access
    max_pixels = max_chunks * compute_chunk_area(pages[0].format, chunk_size)
    return can_split and count_pixels(pages) > max_pixels


def _align_length(length: int, page: Raster, axis: int) -> int:
    """Round `length` down to at least one whole storage chunk, within the length of `axis`."""
    axis_length, storage_length = page.shape[axis], page.chunks[axis]
    if length >= axis_length:
        return axis_length
    return min(max(length // storage_length, 1) * storage_length, axis_length)
