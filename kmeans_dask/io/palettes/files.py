"""Loading and saving of palettes. The content selects the reader, and the suffix the writer."""

import re
from pathlib import PurePosixPath

import numpy as np

from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.errors import OutputError, UsageError
from kmeans_dask.io import storage
from kmeans_dask.io.conversion import is_display_format
from kmeans_dask.io.palettes import image, text
from kmeans_dask.io.palettes.json_file import (
    StoredPalette,
    build_palette,
    check_color_count,
    palette_from_json,
    palette_to_json,
    wrap_palette_errors,
)
from kmeans_dask.io.raster import wrap_read_errors
from kmeans_dask.io.readers import detect_format

_SUFFIXES = (".json", ".gpl", ".hex", ".txt", ".png")
_PREFIX_BYTES = 64


def load_palette(location: str) -> BasePalette:
    """Read the JSON file, colour list or image at `location` as a palette."""
    with wrap_read_errors(location), wrap_palette_errors(location):
        with storage.open_binary(location) as file:
            data = file.read(_PREFIX_BYTES)
            if (file_format := detect_format(data)) and file_format.name in image.TABLE_READERS:
                return _palette_from_colors(*image.read_colors(location, file_format.name))
            if b"\0" in data:
                raise ValueError("it is neither UTF-8 text nor a PNG, GIF, TIFF or BMP image")
            data += file.read()
        # Only colour names and comments, which are ignored, can contain non-ASCII characters.
        content = data.decode("utf-8-sig", "replace")
        if re.match(r"\s*(\{|\[\s*\[)", content):
            return palette_from_json(content.encode(), location)
        return _palette_from_colors(text.parse_colors(content))


def save_palette(palette: BasePalette, location: str) -> None:
    """Write `palette` to `location`, in the format that its suffix selects."""
    check_palette_output(location, palette.center_format)
    try:
        storage.write_bytes(location, _encode_palette(palette, location))
    except OSError as error:
        raise OutputError(
            f"{location} can't be written: {error.strerror or error}. Choose another path."
        ) from error


def check_palette_output(location: str, pixel_format: PixelFormat | None = None) -> None:
    """Raise if the suffix of `location` is unknown, or its format cannot store `pixel_format`."""
    suffix = _get_suffix(location)
    if suffix not in _SUFFIXES:
        raise UsageError(
            f"{location} does not have the suffix of a palette format. "
            f"Use {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}."
        )
    if pixel_format is not None and suffix != ".json" and not is_display_format(pixel_format):
        raise OutputError(
            f"{location} can hold only colours, but the palette is for {pixel_format}. "
            "Write .json instead."
        )


def palette_from_centers(
    centers: Array, name: str, pixel_format: PixelFormat | None
) -> BasePalette:
    """Build a palette in `pixel_format` if `centers` has its band count, else of 8-bit colours."""
    if pixel_format and pixel_format.bands != centers.shape[1]:
        pixel_format = None
    with wrap_palette_errors(name):
        return build_palette(StoredPalette(centers=centers.tolist(), format=pixel_format))


def _palette_from_colors(rgba: Array, profile: bytes | None = None) -> BasePalette:
    colors = image.get_unique_visible_colors(rgba)
    check_color_count(len(colors), "visible colours")
    has_alpha = bool((colors[:, 3] < 255).any())
    pixel_format = PixelFormat("uint8", 3 + has_alpha, "rgb", has_alpha, profile)
    centers = colors[:, : pixel_format.bands].astype(np.float64)
    return BasePalette(centers=centers, format=pixel_format)


def _encode_palette(palette: BasePalette, location: str) -> bytes:
    match _get_suffix(location):
        case ".json":
            return palette_to_json(palette)
        case ".png":
            return image.encode_swatch_png(palette)
        case ".gpl":
            title = PurePosixPath(location).stem
            return text.encode_gimp_palette(image.get_display_colors(palette), title)
    return text.encode_hex_list(image.get_display_colors(palette))


def _get_suffix(location: str) -> str:
    return PurePosixPath(location).suffix.lower()
