"""Sequential decoding with libvips, which keeps only the requested rows in memory."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyvips

from kmeans_dask.core.pixels import Array
from kmeans_dask.io import storage

_STRIP_PIXELS = 1 << 17  # libvips buffers about 12 strips, and larger strips are no faster.
_MAX_STRIP_HEIGHT = 256  # The time of a fetch grows with the square of its row count.


@contextlib.contextmanager
def open_sequential(file: IO[bytes], loader: str, **loader_options: Any) -> Iterator[Any]:
    """Open `file` with the libvips operation `loader`, for reading from top to bottom."""
    read_errors: list[Exception] = []

    def read_bytes(size: int) -> bytes:
        try:
            return file.read(size)
        except Exception as error:  # An exception cannot propagate through C: signal end of file.
            read_errors.append(error)
            return b""

    source = pyvips.SourceCustom()
    source.on_read(read_bytes)
    source.on_seek(file.seek)
    load_image = getattr(pyvips.Image, loader)
    try:
        yield load_image(source, access="sequential", fail_on="error", **loader_options)
    except pyvips.Error as error:
        message = error.detail.strip().partition("\n")[0] or error.message
        raise read_errors[0] if read_errors else ValueError(message) from error


def decode_without_warnings(data: bytes, loader: str) -> Array | None:
    """Decode `data` with the libvips operation `loader`. Return None on any warning or error."""
    load_image = getattr(pyvips.Image, loader)
    try:
        # `revalidate` keeps `data` out of libvips's operation cache.
        image = load_image(
            data, access="sequential", fail_on="warning", unlimited=True, revalidate=True
        )
        return np.reshape(image.numpy(), (image.height, image.width, image.bands))
    except pyvips.Error:
        return None


def decode_strips(
    location: str, loader: str, strip_height: int | None = None, **loader_options: Any
) -> Iterator[Array]:
    """Yield the image in strips of `strip_height` rows, by default of `_STRIP_PIXELS` pixels."""
    with (
        storage.open_binary(location) as file,
        open_sequential(file, loader, **loader_options) as image,
    ):
        region = pyvips.Region.new(image)
        dtype = np.uint16 if image.format == "ushort" else np.uint8
        row_count = strip_height or min(max(1, _STRIP_PIXELS // image.width), _MAX_STRIP_HEIGHT)
        for top in range(0, image.height, row_count):
            strip = region.fetch(0, top, image.width, min(row_count, image.height - top))
            yield np.frombuffer(strip, dtype).reshape(-1, image.width, image.bands)
