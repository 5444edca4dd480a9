"""The resolution levels and tile shapes of a TIFF output."""

import math
from typing import NamedTuple

from kmeans_dask.core.pixels import Shape
from kmeans_dask.io.raster import Raster

_TILE_SIZE = 256
_MIN_TILE_LENGTH = 16  # TIFF requires a multiple of this.
_LARGE_IMAGE_LENGTH = 4096
_MAX_UNTILED_COG_LENGTH = 512


class Level(NamedTuple):
    """The full-resolution image or one overview."""

    shape: Shape
    tile_shape: Shape

    @property
    def grid_shape(self) -> Shape:
        """The number of tile rows and tile columns."""
        return tuple(math.ceil(length / step) for length, step in zip(*self, strict=True))


def choose_tile_shape(shape: Shape) -> Shape:
    """Return a square, or a rectangle of equal area if a square would be mostly padding."""
    if max(shape) <= _LARGE_IMAGE_LENGTH:
        return _TILE_SIZE, _TILE_SIZE
    short_side = min(max(1 << (min(shape) - 1).bit_length(), _MIN_TILE_LENGTH), _TILE_SIZE)
    long_side = _TILE_SIZE**2 // short_side
    return (short_side, long_side) if shape[0] < shape[1] else (long_side, short_side)


def downscale_length(length: int, level_index: int) -> int:
    """Return `length / 2 ** level_index`, rounded up."""
    return -(-length >> level_index)


def list_levels(page: Raster) -> list[Level]:
    """Return the full resolution and, for a map or a large image, overviews down to one tile."""
    shape, is_map = page.shape[-2:], bool(page.metadata.geo)
    levels = [Level(shape, choose_tile_shape(shape))]
    # GDAL derives the scale of an overview from its width, which one column cannot halve.
    if (is_map or max(shape) > _LARGE_IMAGE_LENGTH) and shape[1] > 1:
        while max(levels[-1].grid_shape) > 1:
            level_shape = tuple(downscale_length(length, len(levels)) for length in shape)
            levels.append(levels[0]._replace(shape=level_shape))
    return list(map(_distinguish_from_strips, levels)) if is_map else levels


def _distinguish_from_strips(level: Level) -> Level:
    """Widen tiles that are exactly as wide as `level`, which COG validators take for strips."""
    (height, width), (tile_height, tile_width) = level
    if width == tile_width and max(height, width) > _MAX_UNTILED_COG_LENGTH:
        return level._replace(tile_shape=(tile_height, 2 * tile_width))
    return level
