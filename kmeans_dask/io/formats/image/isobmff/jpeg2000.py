"""JPEG 2000 reader for pictures, through OpenJPEG. Scenes are left to GDAL."""

import functools
import io
import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import imagecodecs
import numpy as np
from imagecodecs import JPEG2K
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile

from kmeans_dask.core.pixels import Array
from kmeans_dask.io import icc, storage
from kmeans_dask.io.formats.image import pillow_formats
from kmeans_dask.io.formats.image.header import Decoder, ImageHeader
from kmeans_dask.io.formats.image.isobmff.boxes import iter_boxes
from kmeans_dask.io.formats.image.pillow import open_with_plugin
from kmeans_dask.io.formats.image.samples import (
    convert_cmyk,
    make_pixel_format,
    unpremultiply_alpha,
)

_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
_MAIN_HEADER_BYTES = 1 << 20
_MIN_TILE_BYTES = 14  # The SOT and SOD markers. OpenJPEG decodes a missing tile as zeros.
_UUID_NAMES = {
    bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03"): b"geo",  # GeoJP2
    bytes.fromhex("96a9f1f1dc98402da7aed68e34451809"): b"geo",  # A world file.
    bytes.fromhex("be7acfcb97a942e89c71999491e3afac"): b"xmp",
    bytes.fromhex("33c7a4d2b81d4723a0baf1a3e097ad38"): b"iptc",
    bytes.fromhex("0537cdab9d0c4431a72afa561f2a113e"): b"exif",  # As Photoshop writes it.
    b"JpgTiffExif->JP2": b"exif",
}
_OPACITY, _PREMULTIPLIED_OPACITY = 1, 2


def read_header(file: IO[bytes], decode_strips: Decoder | None) -> ImageHeader | None:
    """Read the boxes and the main header of `file`. Return None if it is not a picture.

    `decode_strips` yields the stored components. imagecodecs cannot decode a part of an image.
    """
    boxes, codestream_offset = _read_boxes(file)
    if b"geo" in boxes:
        return None
    file.seek(0)
    info = imagecodecs.jpeg2k_info(file.read(codestream_offset + _MAIN_HEADER_BYTES), planar=False)
    band_count, bit_depth = (*info["shape"], 1)[2], info["bitspersample"]
    if palette := boxes.get(b"pclr"):  # The entry count, the column count and each column's depth.
        band_count, bit_depth = band_count - 1 + palette[2], palette[3] + 1
    channel_types = {entry[1] for entry in struct.iter_unpack(">3H", boxes.get(b"cdef", b"")[2:])}
    is_cmyk = (
        info["colorspace"] == JPEG2K.CLRSPC.CMYK or (info["iccprofile"] or b"")[16:20] == b"CMYK"
    )
    if not _is_picture(info, band_count, channel_types, is_cmyk):
        return None
    file.seek(0)
    if b"bpcc" in boxes and not palette:  # Only Pillow scales components of different depths.
        header = pillow_formats.read_header(file, "JPEG2000")
        profile = icc.get_valid_profile(info["iccprofile"], header.pixel_format.color or "rgb")
        return replace(header, pixel_format=replace(header.pixel_format, icc=profile))
    dtype = "uint8" if bit_depth <= 8 else "uint16"
    is_premultiplied = _PREMULTIPLIED_OPACITY in channel_types
    needs_conversion = (
        palette or is_cmyk or is_premultiplied or info["subsampling"] or _is_ycc(info)
    )
    return ImageHeader(
        format_name="JPEG 2000",
        shape=info["shape"][:2],
        pixel_format=make_pixel_format(
            (*info["shape"][:2], band_count - is_cmyk), dtype, info["iccprofile"]
        ),
        decode_frames=functools.partial(
            _decode_frames,
            bit_depth=bit_depth,
            is_premultiplied=is_premultiplied,
            is_cmyk=is_cmyk,
            profile=info["iccprofile"],
        ),
        decode_strips=None if needs_conversion else decode_strips,
        max_value=None if is_cmyk else (1 << bit_depth) - 1,
        max_pixels_per_byte=math.prod(info["tile"]) / _MIN_TILE_BYTES if info["tile"] else None,
        may_be_indexed=bool(palette),
        dpi=open_with_plugin(Jpeg2KImageFile, file).info.get("dpi") if b"res " in boxes else None,
        exif=boxes.get(b"exif", b""),
        xmp=boxes.get(b"xmp", b""),
        iptc=boxes.get(b"iptc", b""),
    )


def _is_ycc(info: dict[str, Any]) -> bool:
    return info["colorspace"] in (JPEG2K.CLRSPC.SYCC, JPEG2K.CLRSPC.EYCC)


def _is_picture(
    info: dict[str, Any], band_count: int, channel_types: set[int], is_cmyk: bool
) -> bool:
    """Return whether the components are unsigned colours, with at most one more for alpha."""
    is_gray = info["colorspace"] == JPEG2K.CLRSPC.GRAY or band_count < 3
    extra_count = band_count - (4 if is_cmyk else 1 if is_gray else 3)
    may_have_alpha = (
        info["codecformat"] == JPEG2K.CODEC.J2K  # A bare codestream cannot declare its alpha.
        or _is_ycc(info)
        or bool(channel_types & {_OPACITY, _PREMULTIPLIED_OPACITY})
    )
    return info["dtype"].name in ("uint8", "uint16") and 0 <= extra_count <= may_have_alpha


def _read_boxes(file: IO[bytes]) -> tuple[dict[bytes, bytes], int]:
    """Return the header and metadata boxes by name, and the offset of the first codestream."""
    boxes: dict[bytes, bytes] = {}
    if file.read(len(_CODESTREAM_SIGNATURE)) == _CODESTREAM_SIGNATURE:
        return boxes, 0
    codestream_offset = 0
    for box_type, size in iter_boxes(file):
        if box_type == b"jp2c":
            codestream_offset = codestream_offset or file.tell()
        elif box_type == b"jp2h":
            header = io.BytesIO(file.read(size))
            boxes |= {name: header.read(length) for name, length in iter_boxes(header)}
        elif box_type == b"uuid" and (name := _UUID_NAMES.get(file.read(16))):
            boxes[name] = file.read(max(size - 16, 0))
        elif box_type == b"asoc" and b"gml.data" in file.read(16):  # The label of GMLJP2.
            boxes[b"geo"] = b""
    if not codestream_offset:
        raise EOFError("the file is truncated before its JPEG 2000 codestream")
    return boxes, codestream_offset


def _decode_frames(
    location: str, bit_depth: int, is_premultiplied: bool, is_cmyk: bool, profile: bytes | None
) -> Iterator[Array]:
    values = np.atleast_3d(imagecodecs.jpeg2k_decode(storage.read_bytes(location), planar=False))
    if is_premultiplied:
        values = unpremultiply_alpha(values, bit_depth)
    yield convert_cmyk(values, bit_depth, profile) if is_cmyk else values
