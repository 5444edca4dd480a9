"""`ImageHeader`: what each format's `read_header` returns, without decoding any pixel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io.formats.embedded.png_text import TextChunk

type Decoder = Callable[[str], Iterator[Array]]
"""Takes a path or URL and yields (height, width, bands) arrays in stored order. Picklable."""


@dataclass(frozen=True, kw_only=True)
class ImageHeader:
    """The size, pixel format, decoders and raw metadata of one file."""

    format_name: str
    """The name used in messages, such as 'progressive JPEG'."""
    shape: tuple[int, int]
    """Height and width as stored, before the orientation tag is applied."""
    pixel_format: PixelFormat
    decode_frames: Decoder
    """Yields each complete frame; a static image has one."""
    decode_strips: Decoder | None = None
    """Yields horizontal strips in bounded memory; None if the encoding does not allow that."""
    may_be_indexed: bool = True
    """Whether the stored samples may be colour table indices instead of the decoded values."""
    max_value: int | None = None
    """The decoded value of white, such as 4095 for 12 bits; None for that of the dtype."""
    max_pixels_per_byte: float | None = None
    """The best compression that the encoding can achieve; None if it has no bound."""
    orientation: int | None = None
    """The orientation of the decoded pixels, if the format defines it instead of Exif."""

    durations: tuple[float, ...] = ()
    is_timing_unknown: bool = False
    """Whether `durations` are a default, because the decoder does not report the file's own."""
    loop_count: int = 0
    dpi: tuple[float, float] | None = None
    text_chunks: tuple[TextChunk, ...] = ()
    exif: bytes = b""
    uses_exif_color_space: bool = False
    """Whether Exif's colour space applies to the decoded values if nothing else states one."""
    xmp: bytes = b""
    extended_xmp: bytes = b""
    """The second packet of a JPEG whose XMP exceeds one segment."""
    iptc: bytes = b""
    png_chunks: tuple[tuple[bytes, bytes], ...] = ()
