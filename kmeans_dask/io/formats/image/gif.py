"""GIF reader. It uses libvips, which composites frames as browsers do."""

import functools
from typing import IO

from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.io.formats.image import vips
from kmeans_dask.io.formats.image.header import ImageHeader

_LOADER = "gifload_source"


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the size and the frame timing of `file`."""
    with vips.open_sequential(file, _LOADER) as image:
        return ImageHeader(
            format_name="GIF",
            shape=(image.height, image.width),
            pixel_format=PixelFormat("uint8", image.bands, "rgb", alpha=image.bands == 4),
            # With n=-1, libvips stacks all frames vertically, so each strip is one frame.
            decode_frames=functools.partial(
                vips.decode_strips, loader=_LOADER, strip_height=image.height, n=-1
            ),
            durations=tuple(image.get("delay")) if image.get("n-pages") > 1 else (),
            loop_count=image.get("loop"),
        )
