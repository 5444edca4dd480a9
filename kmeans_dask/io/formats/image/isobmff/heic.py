"""HEIC reader, through pillow-heif, which is optional. A collection gives its primary image."""

import io
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pillow_heif

from kmeans_dask.core.pixels import Array
from kmeans_dask.io import storage
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.image.isobmff.cicp import make_cicp_chunks
from kmeans_dask.io.formats.image.samples import make_pixel_format, unpremultiply_alpha


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the properties of the primary image of `file`."""
    image = _open_primary_image(file.read())
    (width, height), info = image.size, image.info
    shape = (height, width, len(image.mode.partition(";")[0]))
    dtype = "uint8" if info["bit_depth"] <= 8 else "uint16"
    pixel_format = make_pixel_format(shape, dtype, info.get("icc_profile"))
    nclx = info.get("nclx_profile")
    return ImageHeader(
        format_name="HEIC",
        shape=(height, width),
        pixel_format=pixel_format,
        decode_frames=_decode_frames,
        max_value=(1 << info["bit_depth"]) - 1,
        orientation=1,  # libheif applies the container's rotation, which Exif only repeats.
        may_be_indexed=False,
        exif=info.get("exif") or b"",
        xmp=info.get("xmp") or b"",
        png_chunks=(
            make_cicp_chunks(nclx["color_primaries"], nclx["transfer_characteristics"])
            if nclx
            else ()
        ),
    )


def _open_primary_image(data: bytes) -> Any:
    try:
        file = pillow_heif.open_heif(
            io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False
        )
    except (ValueError, EOFError, SyntaxError, RuntimeError) as error:
        raise ValueError(f"its HEIC structure is invalid ({str(error).strip()})") from error
    return file[file.primary_index]


def _decode_frames(location: str) -> Iterator[Array]:
    image = _open_primary_image(storage.read_bytes(location))
    values = np.atleast_3d(np.array(image))
    if image.premultiplied_alpha:
        values = unpremultiply_alpha(values, image.info["bit_depth"])
    yield values
