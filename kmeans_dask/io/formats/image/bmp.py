"""BMP reader: Pillow parses the header, and decodes all but the common 24-bit variant."""

import functools
import io
import struct
from collections.abc import Iterator
from typing import IO

import imagecodecs
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io import icc, storage
from kmeans_dask.io.formats.image import imagecodecs_formats
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.image.pillow import get_raw_layout, open_with_plugin

_FILE_HEADER_SIZE = 14
_INFO_HEADER_SIZE = 40
# Of BITMAPV5HEADER: its size, the colour space type, and the profile's offset and size.
_V5_PROFILE_FIELDS = struct.Struct("<I52x4s52x2I4x")
_PROFILE_EMBEDDED = b"DEBM"  # 'MBED' in little-endian order.


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the headers and the colour profile of `file`."""
    try:
        image = open_with_plugin(BmpImageFile, file)
    except NotImplementedError as error:  # Such as arbitrary bit fields, or an embedded PNG.
        file.seek(0)
        try:
            return imagecodecs_formats.read_header(file, "bmp")
        except imagecodecs.BmpError:
            raise error from None
    if image.mode in ("1", "L"):
        mode, pixel_format = "L", PixelFormat("uint8", 1, "grey")
    else:
        mode = "RGBA" if image.mode == "RGBA" else "RGB"
        pixel_format = PixelFormat("uint8", len(mode), "rgb", mode == "RGBA", _read_profile(file))
    return ImageHeader(
        format_name="BMP",
        shape=(image.height, image.width),
        pixel_format=pixel_format,
        decode_frames=functools.partial(_decode_frames, mode=mode),
        max_pixels_per_byte=8 if get_raw_layout(image) else None,
        may_be_indexed=image.mode not in ("RGB", "RGBA"),
        dpi=image.info.get("dpi"),
    )


def _read_profile(file: IO[bytes]) -> bytes | None:
    """Read the embedded ICC profile, which Pillow ignores. libvips has no BMP loader."""
    file.seek(_FILE_HEADER_SIZE)
    fields = file.read(_V5_PROFILE_FIELDS.size).ljust(_V5_PROFILE_FIELDS.size)
    header_size, color_space, profile_offset, profile_size = _V5_PROFILE_FIELDS.unpack(fields)
    if header_size != _V5_PROFILE_FIELDS.size or color_space != _PROFILE_EMBEDDED:
        return None
    file.seek(_FILE_HEADER_SIZE + profile_offset)
    return icc.get_valid_profile(file.read(profile_size), "rgb")


def _decode_frames(location: str, mode: str) -> Iterator[Array]:
    data = storage.read_bytes(location)
    image = open_with_plugin(BmpImageFile, io.BytesIO(data))
    if _is_basic_24_bit(data, image):  # imagecodecs is faster, but only Pillow reads every variant.
        values = imagecodecs.bmp_decode(data)
    else:
        values = np.asarray(image if image.mode == mode else image.convert(mode))
    yield values.reshape(image.height, image.width, -1)


def _is_basic_24_bit(data: bytes, image: BmpImageFile) -> bool:
    """Return whether `data` is exactly a BITMAPINFOHEADER file of uncompressed BGR rows."""
    layout = get_raw_layout(image)
    if layout is None or layout.raw_mode != "BGR":
        return False
    declared_size = int.from_bytes(data[2:6], "little")
    return layout.offset == _FILE_HEADER_SIZE + _INFO_HEADER_SIZE and (
        declared_size == len(data) == layout.offset + image.height * layout.row_stride
    )
