"""In-memory decoding of a PNG, and compositing of APNG frames."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import imagecodecs
import numpy as np

from kmeans_dask.core.pixels import Array, PixelFormat, Window, get_window_shape
from kmeans_dask.io import storage
from kmeans_dask.io.formats.image.png import chunks
from kmeans_dask.io.formats.image.png.chunks import Buffer, Ihdr
from kmeans_dask.io.formats.image.samples import unpremultiply_alpha

# libpng warns about every interlaced file, which logging would print on stderr.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

_DISPOSE_BACKGROUND, _DISPOSE_PREVIOUS = 1, 2
_MAX_LIBPNG_SIDE_LENGTH = 1_000_000
_MAX_TRAILING_BYTES = 1 << 16

type _ChunkList = list[tuple[bytes, memoryview]]


class FrameControl(NamedTuple):
    """The fields of the fcTL chunk."""

    window: Window
    duration_ms: float
    dispose_op: int
    is_blended: bool

    @classmethod
    def parse(cls, body: Buffer) -> Self:
        fields = chunks.FRAME_CONTROL.unpack(body)
        _, width, height, x, y, numerator, denominator, dispose_op, blend_op = fields
        window = (slice(y, y + height), slice(x, x + width))
        return cls(window, 1000 * numerator / (denominator or 100), dispose_op, bool(blend_op))


def exposes_canvas(ihdr: Ihdr, controls: Sequence[FrameControl]) -> bool:
    """Return whether the transparent canvas can be visible even if every frame is opaque."""
    return (
        controls[0].window != (slice(0, ihdr.height), slice(0, ihdr.width))
        or controls[0].dispose_op == _DISPOSE_PREVIOUS
        or any(control.dispose_op == _DISPOSE_BACKGROUND for control in controls[:-1])
    )


def decode_static_image(location: str) -> Iterator[Array]:
    """Yield the only frame of the PNG at `location`."""
    chunk_list = list(chunks.split_chunks(storage.read_bytes(location)))
    zlib_stream = b"".join(body for chunk_type, body in chunk_list if chunk_type == b"IDAT")
    if chunk_list[0][0] == b"CgBI":
        yield _decode_cgbi(chunk_list[1:], zlib_stream)
    else:
        ihdr = Ihdr.parse(chunk_list[0][1])
        yield _decode_frame(ihdr, _make_table_chunks(chunk_list), zlib_stream)


def _decode_cgbi(chunk_list: _ChunkList, deflate_stream: bytes) -> Array:
    """Decode Apple's variant: premultiplied BGRA in a deflate stream without a zlib wrapper."""
    ihdr = Ihdr.parse(chunk_list[0][1])
    scanlines = zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflate_stream, ihdr.inflated_size)
    values = _decode_frame(ihdr, _make_table_chunks(chunk_list), zlib.compress(scanlines, 0))
    if ihdr.color_type in (chunks.RGB, chunks.RGBA):
        values = np.dstack([values[..., 2::-1], values[..., 3:]])
    is_premultiplied = ihdr.color_type == chunks.RGBA
    return unpremultiply_alpha(values, ihdr.bit_depth) if is_premultiplied else values


@dataclass(frozen=True)
class AnimationDecoder:
    """A `Decoder` that yields each APNG frame composited as a viewer displays it."""

    pixel_format: PixelFormat

    def __call__(self, location: str) -> Iterator[Array]:
        chunk_list = list(chunks.split_chunks(storage.read_bytes(location)))
        ihdr, table_chunks = Ihdr.parse(chunk_list[0][1]), _make_table_chunks(chunk_list)
        canvas_shape = (ihdr.height, ihdr.width, self.pixel_format.bands)
        canvas = np.zeros(canvas_shape, self.pixel_format.dtype)
        for control, zlib_stream in _iter_frames(chunk_list):
            composite = canvas.copy()
            target = composite[control.window]
            height, width = get_window_shape(control.window)
            if target.shape[:2] != (height, width):
                raise ValueError(f"a frame extends outside the {ihdr.width} x {ihdr.height} canvas")
            frame_ihdr = ihdr._replace(height=height, width=width)
            frame = _decode_frame(frame_ihdr, table_chunks, zlib_stream)
            if frame.shape[2] < target.shape[2]:
                target[..., :-1], target[..., -1] = frame, np.iinfo(target.dtype).max
            elif control.is_blended and self.pixel_format.alpha:
                target[...] = _composite_over(frame, target)
            else:
                target[...] = frame
            yield composite
            if control.dispose_op != _DISPOSE_PREVIOUS:
                canvas[control.window] = 0 if control.dispose_op == _DISPOSE_BACKGROUND else target


def _iter_frames(chunk_list: _ChunkList) -> Iterator[tuple[FrameControl, bytes]]:
    # An IDAT before the first fcTL is the default image for static viewers, not a frame.
    frames: list[tuple[FrameControl, list[Buffer]]] = []
    for chunk_type, body in chunk_list:
        if chunk_type == b"fcTL":
            frames.append((FrameControl.parse(body), []))
        elif frames and chunk_type in (b"IDAT", b"fdAT"):
            frames[-1][1].append(body[4:] if chunk_type == b"fdAT" else body)
    return ((control, b"".join(parts)) for control, parts in frames)


def _composite_over(foreground: Array, background: Array) -> Array:
    """Apply the Porter-Duff 'over' operator to pixels with straight alpha."""
    max_value = np.iinfo(foreground.dtype).max
    foreground_weight = foreground[..., -1:].astype(np.float32)
    background_weight = background[..., -1:] * (1 - foreground_weight / max_value)
    alpha = foreground_weight + background_weight
    color = foreground[..., :-1] * foreground_weight + background[..., :-1] * background_weight
    blended: Array = np.rint(np.concatenate([color / np.maximum(alpha, 1), alpha], axis=-1))
    return blended.astype(foreground.dtype)


def _make_table_chunks(chunk_list: _ChunkList) -> bytes:
    """Make the PLTE and tRNS chunks that the decoder needs."""
    first_bodies = dict(reversed(chunk_list))
    palette, transparency = first_bodies.get(b"PLTE", b""), first_bodies.get(b"tRNS", b"")
    palette_chunk = b""
    if Ihdr.parse(chunk_list[0][1]).color_type == chunks.INDEXED:
        palette_chunk = chunks.make_chunk(b"PLTE", palette)
        # Some writers make tRNS longer than the palette, and libpng would then ignore all of it.
        transparency = transparency[: len(palette) // 3]
    return palette_chunk + (chunks.make_chunk(b"tRNS", transparency) if transparency else b"")


def _decode_frame(ihdr: Ihdr, table_chunks: bytes, zlib_stream: bytes) -> Array:
    # The PNG libraries inflate at a third of libdeflate's speed, so pass them stored blocks.
    stored_stream = imagecodecs.deflate_encode(_inflate_scanlines(ihdr, zlib_stream), 0)
    png = chunks.make_minimal_png(ihdr, table_chunks, stored_stream)
    del stored_stream  # It is as large as the image.
    if max(ihdr.width, ihdr.height) > _MAX_LIBPNG_SIDE_LENGTH:
        from kmeans_dask.io.formats.image import vips

        if (large_image := vips.decode_without_warnings(png, "pngload_buffer")) is not None:
            return large_image
    # libspng unfilters faster, but only libpng expands low bit depths, palettes and tRNS.
    is_truecolor_8_bit = ihdr.color_type in (chunks.RGB, chunks.RGBA) and ihdr.bit_depth == 8
    uses_libspng = is_truecolor_8_bit and not table_chunks
    values: Array = imagecodecs.spng_decode(png) if uses_libspng else imagecodecs.png_decode(png)
    return values.reshape(ihdr.height, ihdr.width, -1)


def _inflate_scanlines(ihdr: Ihdr, zlib_stream: bytes) -> bytes:
    size = ihdr.inflated_size
    try:
        scanlines = bytes(imagecodecs.deflate_decode(zlib_stream, out=size))
    except imagecodecs.DeflateError:
        # Either harmless bytes follow the last row, or zlib raises a more specific error.
        scanlines = zlib.decompressobj().decompress(zlib_stream, size + _MAX_TRAILING_BYTES)[:size]
    if len(scanlines) < size:
        raise EOFError(f"its pixel data is truncated ({len(scanlines):,} of {size:,} bytes)")
    return scanlines
