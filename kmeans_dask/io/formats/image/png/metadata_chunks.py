"""The ancillary chunks of a PNG output: colour space, resolution, metadata and frame timing."""

import struct
import zlib
from collections.abc import Iterator

from kmeans_dask.io.formats.embedded.png_text import XMP_KEYWORD, encode_raw_profile
from kmeans_dask.io.formats.image.png.chunks import FRAME_CONTROL, METERS_PER_INCH, Ihdr, make_chunk
from kmeans_dask.io.metadata import Metadata

_DEFAULT_DURATION_MS = 100
_MAX_KEYWORD_BYTES = 79
_ITXT_FIELDS = bytes(5)  # After the keyword: no compression, no language and no translation.


def make_color_chunks(profile: bytes | None, metadata: Metadata) -> Iterator[bytes]:
    """Yield iCCP for `profile`, and the input's colour chunks that do not conflict with it."""
    if profile:
        yield make_chunk(b"iCCP", b"ICC profile\0\0", zlib.compress(profile))
    for chunk_type, body in metadata.png_chunks:
        if not (profile and chunk_type == b"sRGB"):
            yield make_chunk(chunk_type, body)


def make_metadata_chunks(metadata: Metadata) -> Iterator[bytes]:
    """Yield the resolution, text, Exif, XMP and IPTC chunks for `metadata`."""
    if metadata.dpi:
        pixels_per_meter = [round(dpi / METERS_PER_INCH) for dpi in metadata.dpi]
        if all(0 < density < 2**31 for density in pixels_per_meter):
            yield make_chunk(b"pHYs", struct.pack(">2IB", *pixels_per_meter, 1))
    copied_keywords = set()
    for chunk_type, body in metadata.png_text_chunks:
        copied_keywords.add(body.partition(b"\0")[0])
        yield make_chunk(chunk_type, body)
    for keyword, text in metadata.text.items():
        encoded_keyword = keyword.encode("latin-1", "replace")[:_MAX_KEYWORD_BYTES]
        if encoded_keyword and encoded_keyword not in copied_keywords:
            chunk_type, separator = (b"tEXt", b"\0") if text.isascii() else (b"iTXt", _ITXT_FIELDS)
            encoded_text = text.replace("\0", " ").encode(errors="replace")
            yield make_chunk(chunk_type, encoded_keyword, separator, encoded_text)
    if metadata.exif:
        yield make_chunk(b"eXIf", metadata.exif)
    if metadata.xmp:
        yield make_chunk(b"iTXt", XMP_KEYWORD.encode(), _ITXT_FIELDS, metadata.xmp)
    if metadata.iptc:
        yield make_chunk(b"zTXt", encode_raw_profile("iptc", metadata.iptc))


def make_animation_control_chunk(frame_count: int, metadata: Metadata) -> bytes:
    """Make the acTL chunk."""
    return make_chunk(b"acTL", struct.pack(">2I", frame_count, metadata.loop_count))


def make_frame_control_chunk(
    sequence_number: int, frame_index: int, ihdr: Ihdr, metadata: Metadata
) -> bytes:
    """Make the fcTL chunk of a frame that replaces the whole canvas."""
    from fractions import Fraction

    duration_ms = metadata.durations[frame_index] if metadata.durations else _DEFAULT_DURATION_MS
    seconds = min(Fraction(duration_ms) / 1000, Fraction(0xFFFF))
    # The numerator and the denominator have 16 bits each.
    delay = seconds.limit_denominator(0xFFFF // max(seconds, Fraction(1))).as_integer_ratio()
    fields = (sequence_number, ihdr.width, ihdr.height, 0, 0, *delay, 0, 0)
    return make_chunk(b"fcTL", FRAME_CONTROL.pack(*fields))
