"""The area on the ellipsoid of the pixels of a geographic or a Mercator grid."""

import math
from typing import TYPE_CHECKING

import numpy as np

from kmeans_dask.core.labeling.pixel_areas import PixelAreas
from kmeans_dask.core.pixels import Array, Shape
from kmeans_dask.io.geo.crs import is_geographic, is_mercator, load_horizontal_crs
from kmeans_dask.io.metadata import Georeference

if TYPE_CHECKING:
    import pyproj

# Linear interpolation between this many latitudes from pole to pole is accurate to 2e-8.
_MAX_SAMPLE_COUNT = 8192


def compute_ground_areas(geo: Georeference | None, shape: Shape) -> PixelAreas | None:
    """Return the pixel areas in square metres, if they depend on the latitude, and else None."""
    if not (geo and geo.transform and (definition := geo.wkt or geo.epsg)):
        return None
    if not (is_mercator(geo) or (not geo.meters_per_unit and is_geographic(definition))):
        return None
    a, b, _, d, e, f = geo.transform
    if not (crs := load_horizontal_crs(definition)) or a * e == b * d:
        return None
    height, width = shape[-2:]
    corners = [row * e + column * d for row in (0, height - 1) for column in (0, width - 1)]
    sample_count = _MAX_SAMPLE_COUNT if d else min(height, _MAX_SAMPLE_COUNT)
    positions = np.linspace(min(corners), max(corners), sample_count)
    # The strip of this height has the same variance of y as a pixel, also if that is rotated.
    strip_height = math.hypot(d, e)
    edges = positions + f + (d + e) / 2 + np.array([[-0.5], [0.5]]) * strip_height
    latitudes, radians_per_unit = _convert_to_latitudes(crs, edges)
    lower, upper = _compute_zone_areas(crs, latitudes)
    areas = np.abs((upper - lower) * radians_per_unit * (a * e - b * d) / strip_height)
    return PixelAreas(positions, areas, e, d) if areas.max() > 0 else None


def _convert_to_latitudes(crs: pyproj.CRS, y: Array) -> tuple[Array, float]:
    """Return the latitudes of `y`, and the longitude that one unit of x spans, in radians."""
    if crs.is_geographic:
        radians_per_unit = crs.axis_info[0].unit_conversion_factor
        # The first and last row of a global grid may be centred on a pole.
        return np.clip(y * radians_per_unit, -math.pi / 2, math.pi / 2), radians_per_unit
    import pyproj

    projection = pyproj.Proj(crs)
    _, latitudes = projection(np.zeros_like(y), y, inverse=True, radians=True)
    (west, east), _ = projection([0.0, 1e5], [0.0, 0.0], inverse=True, radians=True)
    return latitudes, math.remainder(east - west, math.tau) / 1e5


def _compute_zone_areas(crs: pyproj.CRS, latitudes: Array) -> Array:
    """Return the signed area from the equator to each latitude, per radian of longitude."""
    assert crs.ellipsoid
    semi_minor, sines = crs.ellipsoid.semi_minor_metre, np.sin(latitudes)
    eccentricity = math.sqrt(1 - (semi_minor / crs.ellipsoid.semi_major_metre) ** 2)
    scaled_sines = eccentricity * sines
    logarithmic_term = np.arctanh(scaled_sines) / eccentricity if eccentricity else sines
    areas: Array = semi_minor**2 / 2 * (sines / (1 - scaled_sines**2) + logarithmic_term)
    return areas
