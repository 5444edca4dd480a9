"""Old-style JPEG (compression 6), whose headers are in tags that only libtiff reassembles."""

import io
import struct
from typing import Any

import numpy as np
import tifffile

from kmeans_dask.core.pixels import Array

_START_OF_IMAGE = b"\xff\xd8"


def is_old_style_jpeg(page: Any) -> bool:
    """Return whether `page` has compression 6, and segments that are not complete JPEG streams."""
    if page.compression != tifffile.COMPRESSION.OJPEG:
        return False
    handle = page.parent.filehandle
    handle.seek(page.dataoffsets[-1])
    return bool(handle.read(len(_START_OF_IMAGE)) != _START_OF_IMAGE)


def decode_old_style_jpeg(page: Any) -> Array:
    """Decode all of `page` to grey or RGB, in stored orientation."""
    from kmeans_dask.io.formats.image.pillow import disable_pixel_limit, open_by_format_id

    file = page.parent
    file.filehandle.seek(0)
    data = bytearray(file.filehandle.read())
    # Make `page` the first one, and reset the orientation, which Pillow would apply.
    struct.pack_into(file.tiff.offsetformat, data, file.tiff.offsetsize, page.offset)
    if tag := page.tags.get("Orientation"):
        struct.pack_into(f"{file.byteorder}H", data, tag.valueoffset, 1)
    with disable_pixel_limit():
        image = open_by_format_id("TIFF", io.BytesIO(data))
        return np.atleast_3d(np.array(image.convert("L" if page.samplesperpixel == 1 else "RGB")))
