"""AVIF reader. Pillow reports the metadata, and imagecodecs decodes 10 and 12 bits."""

import functools
import io
from typing import IO

import imagecodecs
from PIL.AvifImagePlugin import AvifImageFile

from kmeans_dask.io.formats.image import pillow_formats
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.image.isobmff.cicp import make_cicp_chunks
from kmeans_dask.io.formats.image.pillow import open_with_plugin
from kmeans_dask.io.formats.image.samples import decode_with_codec, make_pixel_format


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the properties of the primary image or the image sequence of `file`."""
    data = file.read()
    info, image = imagecodecs.avif_info(data), open_with_plugin(AvifImageFile, io.BytesIO(data))
    is_sequence = info["frames"] > 1
    frame_shape = info["shape"][is_sequence:]
    decode_frames = functools.partial(decode_with_codec, codec="avif", is_sequence=is_sequence)
    pixel_format = make_pixel_format(frame_shape, info["dtype"], info["iccprofile"])
    if info["bitspersample"] == 8:  # Pillow is faster, and decodes a sequence frame by frame.
        decode_frames = pillow_formats.make_decoder("AVIF", pixel_format, info["frames"])
    return ImageHeader(
        format_name="AVIF",
        shape=frame_shape[:2],
        pixel_format=pixel_format,
        decode_frames=decode_frames,
        max_value=(1 << info["bitspersample"]) - 1,
        may_be_indexed=False,
        exif=image.info.get("exif", b""),  # Pillow sets its orientation to the container's.
        xmp=image.info.get("xmp", b""),
        png_chunks=()
        if pixel_format.icc
        else make_cicp_chunks(info["primaries"], info["transfer"]),
        durations=pillow_formats.read_durations(image) if is_sequence else (),
    )
