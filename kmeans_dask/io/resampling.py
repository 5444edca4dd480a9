"""Upsample a coarse raster, such as a 60 m band, to a finer grid by repeating pixels."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kmeans_dask.core.pixels import Array, MaskedChunk, Window, get_window_shape
from kmeans_dask.errors import InputError
from kmeans_dask.io.raster import Raster

type ScaleFactors = tuple[int, int]
"""The (y, x) size of one coarse pixel, in fine pixels."""

_ALIGNMENT_TOLERANCE = 0.01  # In fine pixels. Transforms are often stored with few digits.


def compute_scale_factors(coarse: Raster, fine: Raster) -> ScaleFactors:
    """Return the factors from `coarse` to `fine`, or raise `InputError` if the grids do not nest.

    A `coarse` raster without leading axes applies to every plane of `fine`.
    """
    if coarse.shape[:-2] not in {(), fine.shape[:-2]}:
        raise _make_grid_error(coarse, fine, f"their shapes are {coarse.shape} and {fine.shape}")
    height, width = fine.shape[-2:]
    if (factors := _compute_factors_from_transforms(coarse, fine)) is None:
        factor = max(1, width // coarse.shape[-1])
        factors, expected_shape = (factor, factor), (height / factor, width / factor)
    else:
        expected_shape = (math.ceil(height / factors[0]), math.ceil(width / factors[1]))
    if coarse.shape[-2:] != expected_shape:
        sizes = f"{coarse.shape[-1]} x {coarse.shape[-2]} and {width} x {height}"
        raise _make_grid_error(coarse, fine, f"their sizes are {sizes} pixels")
    return factors


def compute_pixel_mapping(source: Raster, target: Raster) -> Array | None:
    """Return the 3 x 3 matrix from the (column, row) of `source` to those of `target`.

    Return None without two usable transforms. Raise `ValueError` if their CRSs differ.
    """
    source_geo, target_geo = source.metadata.geo, target.metadata.geo
    if not (source_geo and target_geo and source_geo.transform and target_geo.transform):
        return None
    if source_geo.epsg and target_geo.epsg and source_geo.epsg != target_geo.epsg:
        raise ValueError(
            f"{source.name} is in EPSG:{source_geo.epsg}, and the other in EPSG:{target_geo.epsg}"
        )
    source_to_world, target_to_world = (
        np.reshape([*transform, 0, 0, 1], (3, 3))
        for transform in (source_geo.transform, target_geo.transform)
    )
    try:
        return np.linalg.solve(target_to_world, source_to_world)
    except np.linalg.LinAlgError:
        return None


def _compute_factors_from_transforms(coarse: Raster, fine: Raster) -> ScaleFactors | None:
    """Return the factors that the georeferencing implies; None without two usable transforms."""
    try:
        if (coarse_to_fine := compute_pixel_mapping(coarse, fine)) is None:
            return None
    except ValueError as error:
        raise _make_grid_error(coarse, fine, str(error)) from None
    x_factor, y_factor = max(1, round(coarse_to_fine[0, 0])), max(1, round(coarse_to_fine[1, 1]))
    corners = np.array([[0, coarse.shape[-1], 0], [0, 0, coarse.shape[-2]], [1, 1, 1]])
    max_error = np.abs((coarse_to_fine - np.diag([x_factor, y_factor, 1])) @ corners).max()
    if max_error > _ALIGNMENT_TOLERANCE:
        reason = f"their pixel edges are misaligned by up to {max_error:.3g} pixels"
        raise _make_grid_error(coarse, fine, reason)
    return y_factor, x_factor


def _make_grid_error(coarse: Raster, fine: Raster, reason: str) -> InputError:
    return InputError(
        f"The grid of {coarse.name} does not nest with that of {fine.name}: {reason}. "
        "Resample one onto the grid of the other."
    )


def read_upsampled(
    raster: Raster, factors: ScaleFactors, windows: Sequence[Window]
) -> Iterator[MaskedChunk]:
    """Yield `windows` of the fine grid, with each pixel of `raster` repeated by `factors`."""
    ndim = len(raster.shape)
    # A 2-D raster may be sequential, so it is read anew for each plane of the fine grid.
    for _, group in itertools.groupby(windows, key=lambda window: window[:-ndim]):
        fine_windows = list(group)
        chunks = raster.read(
            [_downscale_window(window[-ndim:], factors) for window in fine_windows]
        )
        for window, (values, valid) in zip(fine_windows, chunks, strict=True):
            if valid is not None and valid.ndim == values.ndim:
                valid = _repeat_pixels(valid, factors, window)
            elif valid is not None:
                valid = _repeat_pixels(valid[..., None], factors, window)[..., 0]
            yield MaskedChunk(_repeat_pixels(values, factors, window), valid)


def _downscale_window(window: Window, factors: ScaleFactors) -> Window:
    """Return the smallest window of the coarse grid that covers `window`."""
    rows, columns = (
        slice(axis.start // factor, -(-axis.stop // factor))
        for axis, factor in zip(window[-2:], factors, strict=True)
    )
    return (*window[:-2], rows, columns)


def _repeat_pixels(values: Array, factors: ScaleFactors, window: Window) -> Array:
    if factors != (1, 1):
        rows, columns = (
            np.arange(axis.start, axis.stop) // factor - axis.start // factor
            for axis, factor in zip(window[-2:], factors, strict=True)
        )
        values = values.take(columns, axis=-2).take(rows, axis=-3)
    shape = (*get_window_shape(window), values.shape[-1])
    return values if values.shape == shape else np.broadcast_to(values, shape).copy()
