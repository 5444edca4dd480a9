"""Reader for the formats that imagecodecs both parses and decodes, such as JPEG-LS and QOI."""

import functools
from collections.abc import Iterator
from typing import IO

import imagecodecs

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io.formats.image.header import Decoder, ImageHeader
from kmeans_dask.io.formats.image.samples import (
    decode_with_codec,
    make_pixel_format,
    unpremultiply_alpha,
)

_FORMAT_NAMES = {"exr": "OpenEXR", "jpegls": "JPEG-LS", "jpegxr": "JPEG XR", "rgbe": "Radiance HDR"}
_MAX_PIXELS_PER_BYTE = {"qoi": 62, "rgbe": 64}
_EXR_COLOR_CHANNELS = ({"Y"}, {"Y", "A"}, {"R", "G", "B"}, {"R", "G", "B", "A"})
_JXR_IMAGE_OFFSET, _JXR_IMAGE_BYTE_COUNT = 0xBCC0, 0xBCC1
_MAX_QOI_TRAILER_BYTES = 1024
_QOI_END_MARKER = bytes(7) + b"\1"


def read_header(file: IO[bytes], codec: str) -> ImageHeader:
    """Read the header of `file` with the imagecodecs codec `codec`."""
    data = file.read()
    info = getattr(imagecodecs, f"{codec}_info")(data)
    pixel_format = make_pixel_format(info["shape"], info["dtype"], info.get("iccprofile"))
    decode_frames: Decoder = functools.partial(decode_with_codec, codec=codec)
    if _is_truncated(data, codec):
        raise EOFError("the file is truncated before the end of its pixel data")
    if codec == "jpegxr" and info["photometric"] == imagecodecs.JPEGXR.PI.CMYK:
        raise NotImplementedError("JPEG XR in CMYK")
    if codec == "exr" and set(info["channels"]) not in _EXR_COLOR_CHANNELS:
        pixel_format = PixelFormat(pixel_format.dtype, pixel_format.bands)
    elif codec == "exr" and pixel_format.alpha:
        decode_frames = _decode_exr_with_alpha
    return ImageHeader(
        format_name=_FORMAT_NAMES.get(codec, codec.upper()),
        shape=info["shape"][:2],
        pixel_format=pixel_format,
        decode_frames=decode_frames,
        max_value=(1 << info["bitspersample"]) - 1 if codec == "jpegls" else None,
        max_pixels_per_byte=_MAX_PIXELS_PER_BYTE.get(codec),
        dpi=info.get("resolution"),
    )


def _is_truncated(data: bytes, codec: str) -> bool:
    """Return whether `data` is truncated, for the codecs that would decode it without an error."""
    if codec == "jpegxr":
        from PIL import Image

        tags = Image.Exif()
        tags.load(b"II*\0" + data[4:])  # The container is a TIFF with another signature.
        return bool(tags[_JXR_IMAGE_OFFSET] + tags[_JXR_IMAGE_BYTE_COUNT] > len(data))
    return codec == "qoi" and _QOI_END_MARKER not in data[-_MAX_QOI_TRAILER_BYTES:]


def _decode_exr_with_alpha(location: str) -> Iterator[Array]:
    for values in decode_with_codec(location, "exr"):
        yield unpremultiply_alpha(values, 32)  # OpenEXR's colours are always premultiplied.
