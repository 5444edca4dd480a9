"""The values that a mask file stores, in place of the colours that its reader makes of them."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io import storage
from kmeans_dask.io.formats.image.reader import ImageRaster
from kmeans_dask.io.raster import Raster, wrap_read_errors


def open_stored_values(mask: Raster) -> Raster:
    """Return `mask` with its colour table indices, and with samples of a few bits unscaled."""
    if photometry := getattr(mask, "photometry", None):
        if photometry.color_model not in ("palette", "miniswhite", "minisblack"):
            return mask
        photometry = replace(
            photometry,
            color_model="minisblack",
            conversion_table=None,
            nodata_values=(),
            scales_to_8_bits=False,
        )
        changes: dict[str, Any] = {"photometry": photometry}
        return replace(mask, format=photometry.get_pixel_format(), **changes)
    if not isinstance(mask, ImageRaster):
        return mask
    bit_depth = len(mask.shape) == 2 and _read_index_bit_depth(mask.name)
    if not bit_depth:
        return replace(mask, max_value=None)
    fields = mask.get_base_fields(format=PixelFormat("uint8", 1, "grey"))
    decoder = functools.partial(_decode_indices, divisor=255 // (2**bit_depth - 1))
    return ImageRaster(**fields, decoder=decoder, orientation=mask.orientation)


def _read_index_bit_depth(location: str) -> int | None:
    """Return 2 or 4 for grey of that depth, 8 for indexed or bilevel pictures, and else None."""
    from PIL import Image, UnidentifiedImageError

    from kmeans_dask.io.formats.image.pillow import disable_pixel_limit

    with wrap_read_errors(location), storage.open_binary(location) as file, disable_pixel_limit():
        try:
            image = Image.open(file, formats=("PNG", "GIF", "BMP"))
        except UnidentifiedImageError:
            return None
        if image.mode in ("P", "1"):
            return 8
        return {"L;2": 2, "L;4": 4}.get(str(image.tile[0].args))


def _decode_indices(location: str, divisor: int) -> Iterator[Array]:
    from PIL import Image

    from kmeans_dask.io.formats.image.pillow import disable_pixel_limit

    with storage.open_binary(location) as file, disable_pixel_limit():
        indices = np.asarray(Image.open(file)).astype(np.uint8, copy=False)
    yield indices[..., None] // divisor
