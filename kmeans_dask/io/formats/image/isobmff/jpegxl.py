"""JPEG XL reader, through libjxl."""

import functools
import io
from collections.abc import Iterator
from typing import IO, Any

import imagecodecs
import numpy as np
from imagecodecs import JPEGXL

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io import icc
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.image.isobmff.boxes import iter_boxes
from kmeans_dask.io.formats.image.samples import (
    convert_cmyk,
    decode_with_codec,
    make_pixel_format,
)

_FRAME_DURATION_MS = 100.0
_METADATA_BOXES = (b"Exif", b"xml ")
_MAX_METADATA_BYTES = 1 << 24


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the image header and the metadata boxes of `file`."""
    data = file.read()
    info = imagecodecs.jpegxl_info(data, planar=False)
    is_sequence = info["frames"] > 1
    frame_shape = info["shape"][is_sequence:]
    boxes = dict(_read_metadata_boxes(io.BytesIO(data))) if info["usecontainer"] else {}
    exif = boxes.get(b"Exif", b"")
    is_cmyk = info["extrachannels"][:1] == (JPEGXL.CHANNEL.BLACK,)
    decode_frames = functools.partial(decode_with_codec, codec="jpegxl", is_sequence=is_sequence)
    if is_cmyk:
        decode_frames = functools.partial(_decode_cmyk, decode_frames=decode_frames, info=info)
    return ImageHeader(
        format_name="JPEG XL",
        shape=frame_shape[:2],
        pixel_format=_get_pixel_format(info, frame_shape, is_cmyk),
        decode_frames=decode_frames,
        max_value=None
        if is_cmyk or info["dtype"].kind == "f"
        else (1 << info["bitspersample"]) - 1,
        orientation=1,  # libjxl applies the codestream's orientation, which overrides Exif.
        may_be_indexed=False,
        durations=(_FRAME_DURATION_MS,) * info["frames"] if is_sequence else (),
        is_timing_unknown=is_sequence,
        exif=exif[4 + int.from_bytes(exif[:4]) :],  # The box starts with the TIFF header's offset.
        xmp=boxes.get(b"xml ", b""),
    )


def _get_pixel_format(
    info: dict[str, Any], frame_shape: tuple[int, ...], is_cmyk: bool
) -> PixelFormat:
    # libjxl synthesizes a profile for an enumerated colour space.
    is_srgb = (
        info["primaries"] in (None, JPEGXL.PRIMARIES.SRGB)
        and info["whitepoint"] == JPEGXL.WHITE_POINT.D65
        and info["transfer"] == JPEGXL.TRANSFER_FUNCTION.SRGB
    )
    profile = None if is_srgb else info["iccprofile"]
    extra_channels = info["extrachannels"][is_cmyk:]
    if is_cmyk:
        frame_shape = (*frame_shape[:2], frame_shape[2] - 1)
    pixel_format = make_pixel_format(frame_shape, info["dtype"], profile)
    if extra_channels in ((), (JPEGXL.CHANNEL.ALPHA,)):
        return pixel_format
    has_alpha = extra_channels[-1] == JPEGXL.CHANNEL.ALPHA
    profile = icc.get_valid_profile(profile, "rgb")
    return PixelFormat(pixel_format.dtype, pixel_format.bands, alpha=has_alpha, icc=profile)


def _decode_cmyk(location: str, decode_frames: Any, info: dict[str, Any]) -> Iterator[Array]:
    for values in decode_frames(location):
        # JPEG XL stores 0 for full ink coverage.
        np.subtract((1 << info["bitspersample"]) - 1, values[..., :4], out=values[..., :4])
        yield convert_cmyk(values, info["bitspersample"], info["iccprofile"])


def _read_metadata_boxes(file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    for box_type, size in iter_boxes(file):
        if box_type in _METADATA_BOXES:
            yield box_type, file.read(size)
        elif box_type == b"brob" and (inner_type := file.read(4)) in _METADATA_BOXES:
            try:
                payload = imagecodecs.brotli_decode(file.read(size - 4), out=_MAX_METADATA_BYTES)
            except imagecodecs.BrotliError:
                continue  # Corrupt metadata does not affect the pixels.
            yield inner_type, bytes(payload)
