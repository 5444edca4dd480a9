"""Orientation, resolution, colour space and descriptive metadata, from a picture's header."""

import math
from dataclasses import replace
from typing import NamedTuple

from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.io.formats.embedded.exif import Exif, parse_exif
from kmeans_dask.io.formats.embedded.selection import add_embedded_metadata
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.orientation import swaps_axes
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.settings import ReadOptions


class ImageTags(NamedTuple):
    """The result of `read_tags`."""

    orientation: int
    metadata: Metadata
    """The metadata of the image with `orientation` applied."""
    display_format: PixelFormat
    """The header's pixel format, with a profile for the colour space that the file states."""


def read_tags(header: ImageHeader, options: ReadOptions) -> ImageTags:
    """Interpret the raw metadata in `header`."""
    exif = parse_exif(header.exif)
    orientation = header.orientation or exif.orientation
    dpi = header.dpi or exif.dpi
    if dpi and not all(0 < value < math.inf for value in dpi):
        dpi = None
    metadata = Metadata(
        container="image",
        dpi=(dpi[1], dpi[0]) if dpi and swaps_axes(orientation) else dpi,
        png_chunks=header.png_chunks,
        durations=header.durations,
        loop_count=header.loop_count,
    )
    metadata = add_embedded_metadata(
        metadata,
        options,
        exif=exif,
        xmp_packets=(header.xmp, header.extended_xmp),
        iptc=header.iptc,
        text_chunks=header.text_chunks,
    )
    return ImageTags(orientation, metadata, _resolve_display_format(header, exif))


def _resolve_display_format(header: ImageHeader, exif: Exif) -> PixelFormat:
    from kmeans_dask.io.color_descriptions import get_adobe_rgb_profile, resolve_png_profile

    pixel_format = header.pixel_format
    profile, color = pixel_format.icc, pixel_format.color
    if header.png_chunks and color:
        profile = resolve_png_profile(header.png_chunks, profile, color == "grey")
    elif not profile and color == "rgb" and header.uses_exif_color_space and exif.is_adobe_rgb:
        profile = get_adobe_rgb_profile()
    return replace(pixel_format, icc=profile)
