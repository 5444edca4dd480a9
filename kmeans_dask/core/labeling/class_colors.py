"""The display colours of a segmentation's classes."""

import functools

import numpy as np

from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array

_MAX_GLASBEY_COLORS = 256
_GRID_LEVELS = np.linspace(15, 245, 12).round()
_FIRST_COLOR = (36, 120, 182)
_BAND_WEIGHTS = (3, 4, 2)  # The approximate perceptual weights of red, green and blue.
# Odd, so that its multiples modulo 2^24 cover every 24-bit colour. Close to 2^24 divided by the
# golden ratio, so that consecutive classes have dissimilar colours.
_COLOR_STRIDE = 0x9E3779


def get_class_colors(palette: BasePalette) -> Array:
    """Return distinct, opaque uint8 RGBA colours of shape (n_clusters, 4).

    They are the palette's own colours if those are 8-bit RGB and distinct, otherwise generated.
    """
    n_clusters, colors = palette.n_clusters, palette.colors[:, :3]
    is_rgb8 = (palette.center_format.dtype, palette.format.color) == ("uint8", "rgb")
    if not is_rgb8 or len(set(map(bytes, colors))) < n_clusters:
        colors = _generate_distinct_colors(n_clusters)
    return np.column_stack([colors, np.full(n_clusters, 255)]).astype(np.uint8)


def format_hex_colors(colors: Array) -> list[str]:
    """Return each row of the uint8 `colors` as #rrggbb, or as #rrggbbaa if it has alpha."""
    return [f"#{color.tobytes().hex()}" for color in colors]


@functools.cache
def _generate_distinct_colors(color_count: int) -> Array:
    """Return `color_count` RGB colours. The colour at an index is independent of the count."""
    glasbey_colors = _generate_glasbey_colors(min(color_count, _MAX_GLASBEY_COLORS))
    packed_colors = np.arange(1, color_count + 1) * _COLOR_STRIDE % 2**24
    is_used = np.isin(packed_colors, glasbey_colors @ (1 << 16, 1 << 8, 1))
    packed_colors = packed_colors[~is_used][: color_count - len(glasbey_colors)]
    return np.concatenate([glasbey_colors, packed_colors[:, None] >> (16, 8, 0) & 255])


def _generate_glasbey_colors(color_count: int) -> Array:
    """Select each colour as the farthest from the previous ones (Glasbey et al., 2007)."""
    grid = np.stack(np.meshgrid(*[_GRID_LEVELS] * 3), axis=-1).reshape(-1, 3).astype(int)
    # Viewers display nodata as black or white, so those two count as selected.
    colors = [(0, 0, 0), (255, 255, 255), _FIRST_COLOR]
    min_distances = np.min([(grid - color) ** 2 @ _BAND_WEIGHTS for color in colors], axis=0)
    for _ in range(color_count - 1):
        colors.append(color := grid[min_distances.argmax()])
        min_distances = np.minimum(min_distances, (grid - color) ** 2 @ _BAND_WEIGHTS)
    return np.array(colors[2:])
