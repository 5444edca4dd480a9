"""Reader for the formats that Pillow both parses and decodes, such as TGA, PSD, PCX and ICO."""

import functools
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import numpy as np
from PIL import Image, ImageSequence

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io import storage
from kmeans_dask.io.formats.image.header import Decoder, ImageHeader
from kmeans_dask.io.formats.image.pillow import (
    disable_pixel_limit,
    open_by_format_id,
    select_sgi_low_bytes,
)
from kmeans_dask.io.formats.image.samples import convert_cmyk, make_pixel_format

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# The other formats' frames are layers, mipmaps or icon sizes of the one image that Pillow opens.
_SEQUENCE_FORMATS = ("DCX", "FLI")
# These can encode any number of equal pixels in a few bytes. The others have bounded runs.
_UNBOUNDED_FORMATS = ("BLP", "CUR", "DIB", "FLI", "ICNS", "ICO", "JPEG2000", "MSP", "PCX")
_MAX_RUN_PIXELS_PER_BYTE = 1024
_PSD_IPTC_RESOURCE, _PSD_EXIF_RESOURCE, _PSD_XMP_RESOURCE = 1028, 1058, 1060
_SGI_SAMPLE_SIZE_OFFSET = 3
_TGA_DESCRIPTOR_OFFSET, _TGA_ALPHA_BITS_MASK = 17, 0x0F


def read_header(file: IO[bytes], format_id: str) -> ImageHeader:
    """Read the header of `file` with the Pillow plugin `format_id`."""
    image = open_by_format_id(format_id, file)
    pixel_format = _get_pixel_format(image)
    durations = read_durations(image) if format_id in _SEQUENCE_FORMATS else ()
    decode_frames: Decoder = make_decoder(format_id, pixel_format, len(durations) or 1)
    if format_id == "SGI":
        file.seek(_SGI_SAMPLE_SIZE_OFFSET)
        if file.read(1) == b"\2":
            pixel_format, decode_frames = replace(pixel_format, dtype="uint16"), _decode_sgi_16
    resources = {code: data for code, _, data in getattr(image, "resources", ())}
    return ImageHeader(
        format_name=format_id,
        shape=(image.height, image.width),
        pixel_format=pixel_format,
        decode_frames=decode_frames,
        max_pixels_per_byte=None if format_id in _UNBOUNDED_FORMATS else _MAX_RUN_PIXELS_PER_BYTE,
        durations=durations,
        may_be_indexed=image.mode in ("1", "P", "PA"),
        dpi=image.info.get("dpi"),
        exif=resources.get(_PSD_EXIF_RESOURCE, b""),
        iptc=resources.get(_PSD_IPTC_RESOURCE, b""),
        xmp=resources.get(_PSD_XMP_RESOURCE, b""),
    )


def read_durations(image: Image.Image) -> tuple[float, ...]:
    """Return the duration of each frame of `image`; none if it has only one frame."""
    if not getattr(image, "is_animated", False):
        return ()
    durations = []
    for frame in ImageSequence.Iterator(image):
        frame.load()  # Pillow reports a frame's duration only after decoding it.
        durations.append(frame.info.get("duration", 0))
    return tuple(durations)


def make_decoder(
    format_id: str, pixel_format: PixelFormat, frame_count: int
) -> functools.partial[Iterator[Array]]:
    """Make a `Decoder` that converts the first `frame_count` frames to `pixel_format`."""
    return functools.partial(
        _decode_frames, format_id=format_id, pixel_format=pixel_format, frame_count=frame_count
    )


def _get_pixel_format(image: Image.Image) -> PixelFormat:
    if image.mode.startswith("I;16"):
        return make_pixel_format((), "uint16")
    dtype = {"I": "int32", "F": "float32"}.get(image.mode, "uint8")
    is_gray = image.mode in ("1", "L", "LA", "I", "F")
    band_count = (1 if is_gray else 3) + image.has_transparency_data
    return make_pixel_format((*image.size, band_count), dtype, image.info.get("icc_profile"))


def _decode_frames(
    location: str, format_id: str, pixel_format: PixelFormat, frame_count: int
) -> Iterator[Array]:
    data = storage.read_bytes(location)
    image = open_by_format_id(format_id, io.BytesIO(data))
    for index in range(frame_count):
        with disable_pixel_limit():
            if index:
                image.seek(index)
            values = _convert_frame(image, pixel_format)
        if format_id == "TGA" and pixel_format.alpha and _has_padding_as_alpha(data, values):
            values = values.copy()
            values[..., -1] = 255
        yield values


def _decode_sgi_16(location: str) -> Iterator[Array]:
    """Decode a 16-bit SGI image twice, because Pillow keeps one byte of each sample."""
    data = storage.read_bytes(location)
    high_bytes, low_bytes = (open_by_format_id("SGI", io.BytesIO(data)) for _ in range(2))
    select_sgi_low_bytes(low_bytes, data)
    yield np.atleast_3d(np.asarray(high_bytes, np.uint16) << 8 | np.asarray(low_bytes))


def _convert_frame(image: Image.Image, pixel_format: PixelFormat) -> Array:
    if image.mode == "CMYK":
        return convert_cmyk(np.asarray(image), 8, image.info.get("icc_profile"))
    image.load()  # An icon's mode is final only afterwards.
    if pixel_format.dtype == "uint8" and image.mode != (mode := _MODES[pixel_format.bands]):
        image = image.convert(mode)
    return np.atleast_3d(np.asarray(image)).astype(pixel_format.dtype, copy=False)


def _has_padding_as_alpha(tga_data: bytes, values: Array) -> bool:
    """Return whether a TGA declares no alpha bits, and Pillow read its zero padding as alpha."""
    return not (tga_data[_TGA_DESCRIPTOR_OFFSET] & _TGA_ALPHA_BITS_MASK or values[..., -1].any())
