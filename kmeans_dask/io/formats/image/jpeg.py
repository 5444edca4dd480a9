"""JPEG reader: Pillow parses the header, and libjpeg-turbo decodes. MPO gives its first image."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import imagecodecs
import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from kmeans_dask.core.pixels import Array
from kmeans_dask.io import icc, storage
from kmeans_dask.io.formats.embedded.iptc import extract_iptc
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.image.pillow import (
    AnyDepthJpegMixin,
    get_jpeg_segments,
    open_with_plugin,
)
from kmeans_dask.io.formats.image.samples import convert_cmyk, make_pixel_format

_END_OF_IMAGE = b"\xff\xd9"
_SCAN_DATA = bytes(range(254, 0, -1)) * 8  # No marker, and unlike libjpeg's padding of zeros.
# A scan that ends at a restart interval continues only after the next of the 8 restart markers.
_SCAN_PADDING = _SCAN_DATA + b"".join(
    bytes([0xFF, 0xD0 + index]) + _SCAN_DATA for index in range(8)
)
_SMALLEST_SCALE = (1, 8)
_MAX_HUFFMAN_PIXELS_PER_BYTE = 8 * 64  # Each block of 64 pixels takes at least one bit.
_EXTENDED_XMP_ID = b"http://ns.adobe.com/xmp/extension/\0"
_EXTENDED_XMP_HEADER_BYTES = 40  # A digest, the total size, and the offset of the part.
_JFIF_PHYSICAL_UNITS = (1, 2)  # Inch and centimetre; 0 gives only an aspect ratio.


class _JpegFile(AnyDepthJpegMixin, JpegImageFile):
    """A JPEG whose Exif is left to `tags.py`, which tolerates corrupt Exif and parses it once."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the segments of `file` up to its first scan."""
    image = open_with_plugin(_JpegFile, file)
    # Pillow's "icc_profile" omits segments after the frame header. Each segment starts with its
    # sequence number and the segment count.
    profile = b"".join(part[2:] for part in sorted(get_jpeg_segments(image, b"ICC_PROFILE\0")))
    scan_offset = file.tell()
    file.seek(0)
    info = imagecodecs.jpeg_info(file.read(scan_offset) + _END_OF_IMAGE)
    is_cmyk = image.mode == "CMYK"
    decoder = _JpegDecoder(
        height=image.height,
        scan_offset=scan_offset,
        bit_depth=image.precision,
        is_progressive=info["progressive"],
        color_space="GRAY" if image.mode == "L" else image.mode,
        cmyk_profile=icc.get_valid_profile(profile, "cmyk"),
    )
    shape = (image.height, image.width, 1 if image.mode == "L" else 3)
    can_stream = image.precision == 8 and not (
        info["progressive"] or info["lossless"] or info["arithmetic"]
    )
    return ImageHeader(
        format_name="progressive JPEG" if info["progressive"] else "JPEG",
        shape=shape[:2],
        pixel_format=make_pixel_format(shape, info["dtype"], profile),
        decode_frames=decoder.decode_frames,
        decode_strips=decoder.decode_strips if can_stream else None,
        max_value=None if is_cmyk else (1 << image.precision) - 1,
        max_pixels_per_byte=None if info["arithmetic"] else _MAX_HUFFMAN_PIXELS_PER_BYTE,
        may_be_indexed=False,
        # Without a JFIF unit, Pillow reports a default of 72 dpi.
        dpi=image.info["dpi"] if image.info.get("jfif_unit") in _JFIF_PHYSICAL_UNITS else None,
        iptc=extract_iptc(b"".join(get_jpeg_segments(image, b"Photoshop 3.0\0"))),
        exif=image.info.get("exif", b""),
        uses_exif_color_space=image.mode != "CMYK",
        xmp=image.info.get("xmp", b""),
        extended_xmp=b"".join(
            part[_EXTENDED_XMP_HEADER_BYTES:]
            for part in sorted(get_jpeg_segments(image, _EXTENDED_XMP_ID))
        ),
    )


@dataclass(frozen=True, kw_only=True)
class _JpegDecoder:
    """Decodes a JPEG, and detects a scan that ends early, which libjpeg pads with a warning."""

    height: int
    scan_offset: int
    bit_depth: int
    is_progressive: bool
    color_space: str
    cmyk_profile: bytes | None

    def decode_frames(self, location: str) -> Iterator[Array]:
        data = storage.read_bytes(location)
        is_8_bit = self.bit_depth == 8
        values = self._decode_without_warnings(data) if is_8_bit else None
        if values is None:
            values = np.atleast_3d(imagecodecs.jpeg_decode(data))
            has_end_marker = data.rfind(_END_OF_IMAGE) >= self.scan_offset
            may_end_early = is_8_bit or self.is_progressive or self._ends_in_mid_gray(values)
            if may_end_early or not has_end_marker:
                self._check_last_scan(data, values)
        # JPEG stores CMYK inverted, following Adobe's convention. libvips undoes that itself.
        is_cmyk = values.shape[2] == 4
        yield self._convert_colors((1 << self.bit_depth) - 1 - values if is_cmyk else values)

    def decode_strips(self, location: str) -> Iterator[Array]:
        from kmeans_dask.io.formats.image import vips

        row_count = 0
        for strip in vips.decode_strips(location, "jpegload_source", unlimited=True):
            row_count += len(strip)
            if row_count == self.height and self._ends_in_mid_gray(strip):
                data = storage.read_bytes(location)
                reduced = imagecodecs.jpeg_decode(data, scale=_SMALLEST_SCALE)
                self._check_last_scan(data, reduced, _SMALLEST_SCALE)
            yield self._convert_colors(strip)

    def _decode_without_warnings(self, data: bytes) -> Array | None:
        """Decode `data`, or return None if libjpeg warns. imagecodecs hides those warnings."""
        import simplejpeg

        try:
            values: Array = simplejpeg.decode_jpeg(data, self.color_space, strict=True)
        except ValueError:
            return None
        return values

    def _ends_in_mid_gray(self, values: Array) -> bool:
        """Return whether the last pixel has the value to which a block without data decodes."""
        return bool(np.abs(values[-1, -1] - float(1 << self.bit_depth - 1)).max() <= 1)

    def _check_last_scan(
        self, data: bytes, values: Array, scale: tuple[int, int] | None = None
    ) -> None:
        """Raise `EOFError` if more data in the last scan would change the decoded `values`."""
        end = data.find(_END_OF_IMAGE, self.scan_offset)
        # A final 0xFF would form a marker with the padding.
        padded_data = (
            (data if end < 0 else data[:end]).rstrip(b"\xff") + _SCAN_PADDING + _END_OF_IMAGE
        )
        # Without an end marker, whole scans of a progressive image may be missing.
        if (end < 0 and self.is_progressive) or not np.array_equal(
            imagecodecs.jpeg_decode(padded_data, scale=scale).ravel(), values.ravel()
        ):
            raise EOFError("the file is damaged: its JPEG scan ends before the last pixel")

    def _convert_colors(self, values: Array) -> Array:
        is_cmyk = values.shape[2] == 4
        return convert_cmyk(values, self.bit_depth, self.cmyk_profile) if is_cmyk else values
