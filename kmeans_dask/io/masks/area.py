"""An area of interest as the mask of an image: polygons, reprojected and rasterized by window."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask.core.pixels import Array, Window, get_window_shape
from kmeans_dask.errors import InputError
from kmeans_dask.io.masks.base import Mask
from kmeans_dask.io.masks.geojson import read_polygons
from kmeans_dask.io.raster import Raster

# An edge is straight in the file's CRS, and a curve in the image's. It is approximated by
# segments of at most this fraction of the image's extent.
_SEGMENT_FRACTION = 1 / 256
_CLIP_MARGIN_FRACTION = 0.05
_LONGITUDE_LATITUDE_BOX = np.array([[-180.0, -90.0], [180.0, 90.0]])


@dataclass(frozen=True, eq=False)
class AreaMask(Mask):
    """The pixels whose centres are inside any polygon, and outside its holes."""

    edges: Array
    """As in `Polygons`, but in the image's pixel coordinates."""

    def read_valid(self, windows: Sequence[Window]) -> Iterator[Array]:
        for window in windows:
            valid, shape = _rasterize_edges(self.edges, *window[-2:]), get_window_shape(window)
            yield valid if valid.shape == shape else np.broadcast_to(valid, shape).copy()


def open_area_mask(location: str, image: Raster) -> AreaMask:
    """Return the polygons of the GeoJSON file `location` on the grid of `image`."""
    import pyproj

    edges, crs = read_polygons(location)
    geo = image.metadata.geo
    if not (geo and geo.transform and (geo.wkt or geo.epsg)):
        raise InputError(
            f"The mask {location} is an area of interest, but {image.name} has no CRS and "
            "transform to locate it. Georeference the image, or pass a raster as `mask`."
        )
    pixel_to_world = np.reshape([*geo.transform, 0, 0, 1], (3, 3))
    height, width = image.shape[-2:]
    corners = np.array(list(itertools.product((0, width), (0, height))), np.float64)
    try:
        transformer = pyproj.Transformer.from_crs(crs, geo.wkt or geo.epsg, always_xy=True)
        _check_coordinates(edges, transformer.source_crs, location)
        edges = _reproject_edges(edges, transformer, _apply_affine(pixel_to_world, corners))
        return AreaMask(_apply_affine(np.linalg.inv(pixel_to_world), edges))
    except (pyproj.exceptions.ProjError, np.linalg.LinAlgError) as error:
        raise InputError(
            f"The mask {location} cannot be transformed from {crs} to the grid of {image.name}: "
            f"{error}. Save it in the CRS of the image."
        ) from error


def _check_coordinates(edges: Array, crs: Any, location: str) -> None:
    points = edges[:, 0]
    if crs.is_geographic and len(outliers := points[(np.abs(points) > (360, 90)).any(axis=1)]):
        x, y = outliers[0]
        raise InputError(
            f"The mask {location} has the position ({x:.10g}, {y:.10g}), which is not a longitude "
            "and a latitude. Save it in WGS 84, or name its CRS in the member 'crs'."
        )


def _reproject_edges(edges: Array, transformer: Any, image_corners: Array) -> Array:
    """Return `edges` in the image's CRS, clipped first because a projection may not be global."""
    box = _compute_source_box(transformer, image_corners)
    if transformer.source_crs.is_geographic:  # The box may extend beyond the antimeridian.
        edges = np.concatenate([edges + np.array([turn, 0]) for turn in (-360, 0, 360)])
    edges = _subdivide_edges(_clip_edges(edges, box), _SEGMENT_FRACTION * (box[1] - box[0]))
    if not len(edges):
        return edges
    return np.stack(transformer.transform(edges[..., 0], edges[..., 1], errcheck=True), axis=-1)


def _compute_source_box(transformer: Any, image_corners: Array) -> Array:
    """Return the lower and upper corner of a box around the image, in the polygons' CRS."""
    from pyproj.exceptions import ProjError

    is_geographic = transformer.source_crs.is_geographic
    bounds = (*image_corners.min(axis=0), *image_corners.max(axis=0))
    try:
        bounds = transformer.transform_bounds(*bounds, errcheck=True, direction="INVERSE")
    except ProjError:
        if is_geographic:  # The corners of a world map or a full disk are not on the Earth.
            return _LONGITUDE_LATITUDE_BOX
        raise
    box = np.reshape(bounds, (2, 2))
    box[1, 0] += 360 * (box[1, 0] < box[0, 0])
    padded_box: Array = box + _CLIP_MARGIN_FRACTION * (box[1] - box[0]) * [[-1], [1]]
    if not is_geographic:
        return padded_box
    # A margin beyond the antimeridian would be projected to the other side of a world map.
    west, east = (-180, 180) if np.abs(box[:, 0]).max() <= 180 + 1e-6 else (-np.inf, np.inf)
    return padded_box.clip((west, -90), (east, 90))


def _clip_edges(edges: Array, box: Array) -> Array:
    """Move all that is outside `box` onto its border, which keeps the winding numbers inside."""
    for axis, side in itertools.product((0, 1), (0, 1)):
        limit = box[side, axis]
        is_crossing = (edges[:, 0, axis] < limit) != (edges[:, 1, axis] < limit)
        start, end = edges[is_crossing].swapaxes(0, 1)
        fractions = (limit - start[:, axis]) / (end - start)[:, axis]
        crossing = start + fractions[:, None] * (end - start)
        crossing[:, axis] = limit
        halves = np.stack([start, crossing], axis=1), np.stack([crossing, end], axis=1)
        edges = np.concatenate([edges[~is_crossing], *halves])
    edges = edges.clip(*box)
    return np.asarray(edges[(edges[:, 0] != edges[:, 1]).any(axis=1)])


def _subdivide_edges(edges: Array, max_lengths: Array) -> Array:
    """Split each edge into equal segments that are at most `max_lengths` long in x and y."""
    counts = np.ceil(np.abs(edges[:, 1] - edges[:, 0]) / max_lengths).max(axis=1).astype(np.intp)
    edge_indices, segment_indices = _expand_counts(counts)
    fractions = ((segment_indices[:, None] + [0, 1]) / counts[edge_indices, None])[..., None]
    # This form reproduces both endpoints exactly, so the rings stay closed.
    return np.asarray(
        edges[edge_indices, :1] * (1 - fractions) + edges[edge_indices, 1:] * fractions
    )


def _rasterize_edges(edges: Array, rows: slice, columns: slice) -> Array:
    """Return where the winding number of `edges` around a pixel's centre is not zero.

    All arithmetic is in the coordinates of the whole image, so it does not depend on the window.
    """
    height, width = rows.stop - rows.start, columns.stop - columns.start
    row_limits = np.ceil(edges[..., 1] - 0.5).clip(rows.start, rows.stop).astype(np.intp)
    edge_indices, row_offsets = _expand_counts(np.abs(row_limits[:, 1] - row_limits[:, 0]))
    crossed_rows = row_limits[edge_indices].min(axis=1) + row_offsets
    (x0, y0), (x1, y1) = edges[edge_indices].transpose(1, 2, 0)
    x = x0 + (crossed_rows + 0.5 - y0) * (x1 - x0) / (y1 - y0)
    crossed_columns = np.floor(x + 0.5).clip(columns.start, columns.stop).astype(np.intp)
    # The crossings of each row cancel, so one running sum serves the flattened window.
    positions = (crossed_rows - rows.start) * width + crossed_columns - columns.start
    order = np.argsort(positions)
    winding_numbers = np.cumsum(np.sign(y1 - y0)[order])
    run_lengths = np.diff(positions[order], prepend=0, append=height * width)
    return np.repeat(np.append(False, winding_numbers != 0), run_lengths).reshape(height, width)


def _expand_counts(counts: Array) -> tuple[Array, Array]:
    """Return each pair (index, offset) with `offset < counts[index]`, as two arrays."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


def _apply_affine(matrix: Array, points: Array) -> Array:
    # A matrix product could round the two copies of a shared endpoint differently.
    x, y = points[..., :1], points[..., 1:]
    return np.asarray(x * matrix[:2, 0] + y * matrix[:2, 1] + matrix[:2, 2])
