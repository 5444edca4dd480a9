"""Header reader for PNG and APNG."""

import os
import struct
from collections.abc import Iterator
from typing import IO

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io import icc
from kmeans_dask.io.formats.embedded.png_text import (
    TEXT_CHUNK_TYPES,
    TextChunk,
    extract_blocks,
    inflate_metadata,
)
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.image.png import chunks, decoding

_COLOR_CHUNKS = (b"cICP", b"sRGB", b"gAMA", b"cHRM")
_HEADER_CHUNKS = {b"IHDR", b"iCCP", b"tRNS", b"pHYs", b"eXIf", b"acTL", b"fcTL"}.union(
    TEXT_CHUNK_TYPES, _COLOR_CHUNKS
)
_TAIL_BYTES = 1 << 16


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the chunks of `file` that describe the image, seeking past the pixel data."""
    chunk_list = list(_read_header_chunks(file))
    first_bodies = dict(reversed(chunk_list))
    if b"IHDR" not in first_bodies:
        raise ValueError("it has no IHDR chunk")
    ihdr = chunks.Ihdr.parse(first_bodies[b"IHDR"])
    if ihdr.color_type not in chunks.SAMPLES_PER_PIXEL or not ihdr.bit_depth:
        raise ValueError(f"PNG has no colour type {ihdr.color_type} of {ihdr.bit_depth} bits")
    controls = _parse_frame_controls(chunk_list, first_bodies.get(b"acTL"))
    exposes_canvas = bool(controls) and decoding.exposes_canvas(ihdr, controls)
    pixel_format = _get_pixel_format(ihdr, first_bodies, exposes_canvas)
    text_chunks = tuple(
        TextChunk.parse(*chunk) for chunk in chunk_list if chunk[0] in TEXT_CHUNK_TYPES
    )
    blocks = extract_blocks(text_chunks)
    return ImageHeader(
        format_name="animated PNG" if controls else "interlaced PNG" if ihdr.interlaced else "PNG",
        shape=(ihdr.height, ihdr.width),
        pixel_format=pixel_format,
        decode_frames=(
            decoding.AnimationDecoder(pixel_format) if controls else decoding.decode_static_image
        ),
        decode_strips=None if controls or ihdr.interlaced else _decode_strips,
        max_pixels_per_byte=None if controls else 8 * chunks.MAX_DEFLATE_RATIO / ihdr.bit_depth,
        may_be_indexed=ihdr.color_type == chunks.INDEXED or ihdr.bit_depth < 8,
        durations=tuple(control.duration_ms for control in controls),
        loop_count=int.from_bytes(first_bodies[b"acTL"][4:]) if controls else 0,
        dpi=_parse_dpi(first_bodies.get(b"pHYs", b"")),
        text_chunks=text_chunks,
        exif=first_bodies.get(b"eXIf") or blocks.get("exif", b""),
        uses_exif_color_space=True,
        xmp=blocks.get("xmp", b""),
        iptc=blocks.get("iptc", b""),
        png_chunks=tuple(
            (chunk_type, first_bodies[chunk_type])
            for chunk_type in _COLOR_CHUNKS
            if chunk_type in first_bodies and not (chunk_type == b"sRGB" and pixel_format.icc)
        ),
    )


def _decode_strips(location: str) -> Iterator[Array]:
    from kmeans_dask.io.formats.image import vips

    return vips.decode_strips(location, "pngload_source", unlimited=True)


def _read_header_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    file.seek(len(chunks.SIGNATURE))
    is_animated = False
    while len(prefix := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", prefix)
        is_animated |= chunk_type == b"acTL"
        if chunk_type == b"IEND":
            return
        if chunk_type == b"IDAT" and not is_animated:
            yield from _read_trailing_chunks(file, file.tell() + length)
            return
        if chunk_type in _HEADER_CHUNKS:
            if len(body := file.read(length)) < length:
                break
            yield chunk_type, body
            length = 0
        file.seek(length + 4, os.SEEK_CUR)
    if not is_animated:
        raise EOFError("the file is truncated before its pixel data")


def _read_trailing_chunks(file: IO[bytes], min_offset: int) -> Iterator[tuple[bytes, bytes]]:
    """Search the end of `file` for text and Exif: following the IDAT chunks would download all."""
    file.seek(max(min_offset, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    tail = file.read()
    for chunk_type in (*TEXT_CHUNK_TYPES, b"eXIf"):
        offset = 3
        while (offset := tail.find(chunk_type, offset + 1)) >= 0:
            end = offset + 4 + int.from_bytes(tail[offset - 4 : offset])
            if chunks.compute_crc(chunk_type, tail[offset + 4 : end]) == tail[end : end + 4]:
                yield chunk_type, tail[offset + 4 : end]


def _parse_frame_controls(
    chunk_list: list[tuple[bytes, bytes]], animation_control: bytes | None
) -> list[decoding.FrameControl]:
    """Parse the fcTL chunks. The list is empty for a static image."""
    if animation_control is None:
        return []
    controls = [
        decoding.FrameControl.parse(body)
        for chunk_type, body in chunk_list
        if chunk_type == b"fcTL"
    ]
    if 0 < len(controls) < (frame_count := int.from_bytes(animation_control[:4])):
        raise EOFError(f"the file is truncated after {len(controls):,} of {frame_count:,} frames")
    return controls


def _get_pixel_format(
    ihdr: chunks.Ihdr, bodies: dict[bytes, bytes], exposes_canvas: bool
) -> PixelFormat:
    is_gray = ihdr.color_type in (chunks.GRAY, chunks.GRAY_ALPHA)
    transparency_size = len(bodies.get(b"tRNS", b""))
    has_color_key = transparency_size == 2 * chunks.SAMPLES_PER_PIXEL[ihdr.color_type]
    has_alpha = (
        exposes_canvas
        or ihdr.color_type in (chunks.GRAY_ALPHA, chunks.RGBA)
        or (transparency_size > 0 if ihdr.color_type == chunks.INDEXED else has_color_key)
    )
    profile = None
    if b"iCCP" in bodies:  # A name, a null byte and the compression method precede the profile.
        profile = inflate_metadata(bodies[b"iCCP"].partition(b"\0")[2][1:])
    return PixelFormat(
        dtype="uint16" if ihdr.bit_depth == 16 else "uint8",
        bands=(1 if is_gray else 3) + has_alpha,
        color="grey" if is_gray else "rgb",
        alpha=has_alpha,
        icc=icc.get_valid_profile(profile, "grey" if is_gray else "rgb"),
    )


def _parse_dpi(body: bytes) -> tuple[float, float] | None:
    if body[8:] != b"\1":  # The unit of pHYs is not the metre.
        return None
    x_density, y_density = struct.unpack_from(">2I", body)
    return x_density * chunks.METERS_PER_INCH, y_density * chunks.METERS_PER_INCH
