"""Windowed and reoriented reads from a decoder that cannot seek."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from kmeans_dask.core.pixels import Array, PixelFormat, Shape, Window, get_window_shape
from kmeans_dask.io.formats.orientation import (
    apply_orientation,
    get_oriented_shape,
    get_oriented_window,
)


def extract_windows(
    decode_blocks: Callable[[], Iterator[Array]], windows: Iterable[Window], overlap: int = 0
) -> Iterator[Array]:
    """Yield each of `windows` from the blocks that `decode_blocks` yields along the first axis.

    A block is released once it ends `overlap` before the current window. A window that starts
    before the buffered blocks restarts the decoder.
    """
    blocks, decoded_length = decode_blocks(), 0
    buffer: deque[tuple[int, Array]] = deque()  # Each block with its start index.
    for requested, *other_axes in windows:
        if buffer and requested.start < buffer[0][0]:
            blocks, decoded_length = decode_blocks(), 0
            buffer.clear()
        while True:
            while buffer and buffer[0][0] + len(buffer[0][1]) <= requested.start - overlap:
                buffer.popleft()
            if buffer and decoded_length >= requested.stop:
                break
            if (block := next(blocks, None)) is None:
                raise EOFError(f"the file is truncated after {decoded_length:,} rows or frames")
            buffer.append((decoded_length, block))
            decoded_length += len(block)
        parts = [
            block[max(requested.start - start, 0) : max(requested.stop - start, 0), *other_axes]
            for start, block in buffer
        ]
        parts = [part for part in parts if len(part)]
        yield parts[0] if len(parts) == 1 else np.concatenate(parts)


def reorient_via_temporary_file(
    strips: Iterable[Array],
    stored_shape: Shape,
    pixel_format: PixelFormat,
    orientation: int,
    strip_height: int,
) -> Iterator[Array]:
    """Yield the oriented image in strips of `strip_height` rows, given its stored `strips`.

    The first oriented row may depend on the last stored row, so all pixels are spooled to disk.
    """
    height, width = get_oriented_shape(stored_shape, orientation)
    with tempfile.TemporaryFile() as file:
        window_offsets, top = [], 0
        for strip in strips:
            stored_window = (slice(top, top + len(strip)), slice(0, stored_shape[1]))
            window = get_oriented_window(stored_window, stored_shape, orientation)
            window_offsets.append((window, file.tell()))
            file.write(make_contiguous(apply_orientation(strip, orientation)).data)
            top += len(strip)
        for top in range(0, height, strip_height):
            bottom = min(top + strip_height, height)
            strip = np.empty((bottom - top, width, pixel_format.bands), pixel_format.dtype)
            for window, offset in window_offsets:
                start, stop = max(top, window[0].start), min(bottom, window[0].stop)
                if start < stop:
                    row_bytes = get_window_shape(window)[1] * pixel_format.bytes_per_pixel
                    file.seek(offset + (start - window[0].start) * row_bytes)
                    target = strip[start - top : stop - top, window[1]]
                    data = file.read((stop - start) * row_bytes)
                    target[...] = np.frombuffer(data, pixel_format.dtype).reshape(target.shape)
            yield strip


def make_contiguous(values: Array) -> Array:
    """Return `np.ascontiguousarray(values)`, copying whole pixels: faster for a rotated view."""
    if values.flags.c_contiguous or values.strides[-1] != values.itemsize:
        return np.ascontiguousarray(values)
    pixels = values.view(f"V{values.shape[-1] * values.itemsize}")
    return np.ascontiguousarray(pixels).view(values.dtype)
