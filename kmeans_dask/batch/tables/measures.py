"""The area and the volume of each class, in the units of the tables."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from kmeans_dask.core.labeling.chunk_labeler import ErrorStatistics
from kmeans_dask.core.labeling.pixel_areas import PixelAreas
from kmeans_dask.io.axes import get_axis_role
from kmeans_dask.io.geo.crs import is_mercator
from kmeans_dask.io.geo.ground_areas import compute_ground_areas
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.units import get_unit_length


def compute_pixel_area(raster: Raster) -> tuple[float, str] | None:
    """Return the constant area of a pixel and its unit: 'm2' on a map, 'um2' for microscopy."""
    geo = raster.metadata.geo
    if geo and geo.transform:
        if not geo.meters_per_unit or is_mercator(geo):
            return None
        a, b, _, d, e, _ = geo.transform
        return abs(a * e - b * d) * geo.meters_per_unit**2, "m2"
    height, width = (_get_step_micrometers(raster, axis) for axis in raster.axes[-2:])
    return (height * width, "um2") if height and width else None


def find_varying_areas(pages: Sequence[Raster]) -> PixelAreas | None:
    """Return the pixel areas of `pages`, if they share a grid in degrees or in Mercator."""
    page = pages[0]
    return compute_ground_areas(page.metadata.geo, page.shape) if _count_grids(pages) == 1 else None


def compute_measures(
    pages: Sequence[Raster],
    statistics: ErrorStatistics,
    varying_areas: PixelAreas | None,
    split_axes: Collection[str] = (),
) -> dict[str, list[float]]:
    """Return the area of each class, and its volume in a depth stack, by column name.

    `statistics` covers one index of each of `split_axes`, and the whole of the other axes. The
    planes of a stack show one field, so the area of a class is its mean over the planes.
    """
    page, pixel_area = pages[0], compute_pixel_area(pages[0])
    if varying_areas and statistics.areas is not None:
        areas, unit = statistics.areas.astype(np.float64) * varying_areas.unit, "m2"
    elif pixel_area and all(compute_pixel_area(other) == pixel_area for other in pages):
        areas, unit = statistics.partial_sums.counts * pixel_area[0], pixel_area[1]
    else:
        return {}
    pages = pages[:1] if "page" in split_axes else pages
    plane_count = sum(math.prod(_get_lengths(other, split_axes).values()) for other in pages)
    if plane_count == (grid_count := _count_grids(pages)):
        return {f"area_{unit}": areas.tolist()}
    if grid_count > 1:
        return {}
    measures = {f"area_{unit}_per_plane": (areas / plane_count).tolist()}
    for axis, length in _get_lengths(page, split_axes).items():
        step = _get_step_micrometers(page, axis)
        if step and length > 1 and unit == "um2" and get_axis_role(axis) == "depth":
            name = "volume_um3" if length == plane_count else "volume_um3_per_stack"
            measures[name] = (areas * step * length / plane_count).tolist()
    return measures


def _get_lengths(page: Raster, excluded_axes: Collection[str]) -> dict[str, int]:
    """Return the length of each leading axis of `page` that is not in `excluded_axes`."""
    lengths = zip(page.axes[:-2], page.shape, strict=False)
    return {axis: length for axis, length in lengths if axis not in excluded_axes}


def _count_grids(pages: Sequence[Raster]) -> int:
    return len(
        {(page.shape[-2:], page.metadata.geo and page.metadata.geo.transform) for page in pages}
    )


def _get_step_micrometers(raster: Raster, axis: str) -> float | None:
    spacing = raster.metadata.spacing.get(axis)
    if not (spacing and spacing.unit and (meters := get_unit_length(spacing.unit))):
        return None
    return abs(spacing.step) * (meters / 1e-6)
