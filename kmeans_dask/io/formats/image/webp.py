"""WebP reader: Pillow parses the container, and libwebp decodes."""

import functools
import io
from collections.abc import Iterator
from typing import IO

import imagecodecs
import numpy as np
from PIL import ImageSequence
from PIL.WebPImagePlugin import WebPImageFile

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io import icc, storage
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.image.pillow import open_with_plugin


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the chunks of `file` without decoding a frame."""
    image = open_with_plugin(WebPImageFile, file)
    has_alpha = image.mode == "RGBA"
    profile = icc.get_valid_profile(image.info.get("icc_profile"), "rgb")
    decode_frames = _decode_animation if image.is_animated else _decode_static_image
    return ImageHeader(
        format_name="WebP",
        shape=(image.height, image.width),
        pixel_format=PixelFormat("uint8", 3 + has_alpha, "rgb", has_alpha, profile),
        decode_frames=functools.partial(decode_frames, has_alpha=has_alpha),
        may_be_indexed=False,
        durations=_read_durations(file) if image.is_animated else (),
        loop_count=image.info["loop"] if image.is_animated else 0,
        exif=image.info.get("exif", b""),
        uses_exif_color_space=True,
        xmp=image.info.get("xmp", b""),
    )


def _read_durations(file: IO[bytes]) -> tuple[float, ...]:
    # Pillow reports a frame's duration only after decoding that frame.
    from kmeans_dask.io.formats.image import vips

    file.seek(0)
    with vips.open_sequential(file, "webpload_source") as image:
        return tuple(image.get("delay"))


def _decode_static_image(location: str, has_alpha: bool) -> Iterator[Array]:
    yield imagecodecs.webp_decode(storage.read_bytes(location), hasalpha=has_alpha)


def _decode_animation(location: str, has_alpha: bool) -> Iterator[Array]:
    image = open_with_plugin(WebPImageFile, io.BytesIO(storage.read_bytes(location)))
    for frame in ImageSequence.Iterator(image):
        yield np.array(frame.convert("RGBA" if has_alpha else "RGB"))
