"""Palettes as images: colour tables, the unique colours of an image, and PNG swatches."""

import io
import math
from collections.abc import Callable, Iterator

import numpy as np

from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array, MaskedChunk, PixelFormat, make_full_window, split_window
from kmeans_dask.io import storage
from kmeans_dask.io.conversion import convert_raster, is_display_format
from kmeans_dask.io.formats.image.png import chunks
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.readers import InMemoryRaster, open_image
from kmeans_dask.settings import MAX_CLUSTERS, ReadOptions

_MAX_TABLE_ENTRIES = 256
_CELL_SIZE, _SMALL_CELL_SIZE = 32, 8
_MIN_COLUMN_COUNT = 16
_STRIP_PIXELS = 1 << 20
_OPAQUE_BLACK = (0, 0, 0, 255)
_GDAL_NODATA_TAG = 42113


def read_colors(location: str, format_name: str) -> tuple[Array, bytes | None]:
    """Return the RGBA colours of the image at `location`, and their ICC profile.

    They are the colour table of an indexed image, and otherwise the unique pixel values.
    """
    page = open_image(location, ReadOptions(), "quantize")[0]
    if not is_display_format(page.format):
        raise ValueError(f"it has {page.format}, not colours")
    profile = _get_rgb_profile(page.format)
    raster = _convert_to_rgba(page, profile)
    read_table = TABLE_READERS[format_name]
    if read_table is None or (table := read_table(location)) is None:
        return _collect_unique_colors(raster), profile
    return _remove_table_padding(table, raster, format_name), profile


def encode_swatch_png(palette: BasePalette) -> bytes:
    """Encode a PNG with one square per colour, in row-major order; indexed up to 256 colours."""
    from PIL import Image

    profile = _get_rgb_profile(palette.format)
    colors = get_display_colors(palette, profile)
    color_count, band_count = colors.shape
    is_indexed = color_count <= _MAX_TABLE_ENTRIES
    column_count = min(color_count, max(_MIN_COLUMN_COUNT, math.isqrt(color_count)))
    cell_count = math.ceil(color_count / column_count) * column_count
    cell_size = _CELL_SIZE if is_indexed else _SMALL_CELL_SIZE
    grid = np.arange(cell_count).clip(max=color_count - 1).reshape(-1, column_count)
    labels = grid.astype(np.uint16).repeat(cell_size, axis=0).repeat(cell_size, axis=1)
    if is_indexed:
        image = Image.fromarray(labels.astype(np.uint8))
        image.putpalette(colors.tobytes(), "RGBA"[:band_count])
    else:
        image = Image.fromarray(colors[labels])
    image.save(file := io.BytesIO(), "PNG", icc_profile=profile)
    return file.getvalue()


def get_display_colors(palette: BasePalette, profile: bytes | None = None) -> Array:
    """Return the colours as 8-bit RGB in `profile`, or as RGBA if any colour is translucent."""
    pixels, shape = MaskedChunk(palette.colors[None]), (1, palette.n_clusters)
    row = InMemoryRaster(name="", shape=shape, format=palette.format, chunks=shape, pixels=pixels)
    (colors,) = _iter_valid_pixels(_convert_to_rgba(row, profile))
    return colors if (colors[:, 3] < 255).any() else colors[:, :3]


def get_unique_visible_colors(colors: Array) -> Array:
    """Return the unique RGBA `colors` with non-zero alpha, in order of first occurrence."""
    colors = colors[colors[:, 3] > 0]
    _, first_indices = np.unique(colors.view(np.uint32), return_index=True)
    return colors[np.sort(first_indices)]


def _get_rgb_profile(pixel_format: PixelFormat) -> bytes | None:
    return pixel_format.icc if pixel_format.color == "rgb" else None


def _convert_to_rgba(raster: Raster, profile: bytes | None) -> Raster:
    return convert_raster(raster, PixelFormat("uint8", 4, "rgb", alpha=True, icc=profile))


def _collect_unique_colors(raster: Raster) -> Array:
    # A swatch of over 256 colours has a cell for each one, which distinguishes it from a photo.
    cell_count = math.prod(raster.shape) // _SMALL_CELL_SIZE**2
    max_count = min(MAX_CLUSTERS, max(_MAX_TABLE_ENTRIES, cell_count))
    colors = np.empty((0, 4), np.uint8)
    for pixels in _iter_valid_pixels(raster):
        colors = get_unique_visible_colors(np.concatenate([colors, pixels]))
        if len(colors) > max_count:
            raise ValueError(
                f"it has over {max_count:,} colours; fit a palette to it with `kmeans-dask fit`"
            )
    return colors


def _iter_valid_pixels(raster: Raster) -> Iterator[Array]:
    *leading_shape, _, width = raster.shape
    strip_shape = (*(1 for _ in leading_shape), max(1, _STRIP_PIXELS // width), width)
    for values, valid in raster.read(split_window(make_full_window(raster.shape), strip_shape)):
        yield values.reshape(-1, 4) if valid is None else values[valid]


def _remove_table_padding(table: Array, raster: Raster, format_name: str) -> Array:
    """Remove the unused black entries with which writers pad `table` to a power of two."""
    length = len(np.trim_zeros((table != _OPAQUE_BLACK).any(axis=1) & (table[:, 3] > 0), "b"))
    # PNG does not require padding, so a single trailing black entry is a real colour there.
    min_padding = 2 if format_name == "PNG" else 1
    if len(table).bit_count() != 1 or len(table) - length < min_padding:
        return table
    has_black_pixel = any(
        (pixels == _OPAQUE_BLACK).all(axis=1).any() for pixels in _iter_valid_pixels(raster)
    )
    return table if has_black_pixel else table[:length]


def _read_png_table(location: str) -> Array | None:
    bodies = dict(chunks.split_chunks(storage.read_bytes(location)))
    if chunks.Ihdr.parse(bodies[b"IHDR"]).color_type != chunks.INDEXED:
        return None
    if b"PLTE" not in bodies:
        raise ValueError("its colour table is missing")
    table = _add_opaque_alpha(np.frombuffer(bodies[b"PLTE"], np.uint8).reshape(-1, 3))
    alpha_values = np.frombuffer(bodies.get(b"tRNS", b""), np.uint8)[: len(table)]
    table[: len(alpha_values), 3] = alpha_values
    return table


def _read_pillow_table(location: str) -> Array | None:
    from PIL import Image

    with storage.open_binary(location) as file, Image.open(file) as image:
        if image.mode != "P":
            return None
        table = _add_opaque_alpha(np.array(image.getpalette(), np.uint8).reshape(-1, 3))
        table[np.arange(len(table)) == image.info.get("transparency"), 3] = 0
        return table


def _read_tiff_table(location: str) -> Array | None:
    import tifffile

    from kmeans_dask.io.formats.tiff.photometry import read_color_table

    with storage.open_binary(location) as file, tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        if page.photometric != tifffile.PHOTOMETRIC.PALETTE or page.colormap is None:
            return None
        table = _add_opaque_alpha(read_color_table(page))
        if _GDAL_NODATA_TAG in page.tags:
            table[np.arange(len(table)) == page.nodata, 3] = 0
        return table


def _add_opaque_alpha(colors: Array) -> Array:
    return np.column_stack([colors, np.full(len(colors), 255)]).astype(np.uint8, order="C")


TABLE_READERS: dict[str, Callable[[str], Array | None] | None] = {
    "PNG": _read_png_table,
    "GIF": _read_pillow_table,
    "BMP": _read_pillow_table,
    "TIFF": _read_tiff_table,
    "JPEG": None,
    "WebP": None,
}
"""The formats that are accepted as a palette, each with the reader of its colour table, if any."""
