"""Floyd-Steinberg and ordered dithering, with labels that are independent of the chunking.

Error is diffused within the cells of a fixed grid that starts at the image's origin. Each cell
also dithers a margin of its upper and left neighbours. Within that margin, those neighbours blend
their choices towards this cell's pattern, so that the cells meet without a seam.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmeans_dask.core.distance import Distance
from kmeans_dask.core.pixels import Array, Shape, Window, get_relative_window, get_window_shape
from kmeans_dask.core.points import as_kernel_input
from kmeans_dask.core.search.nearest import NearestCenterSearch, to_padded_columns
from kmeans_dask.kernels.jit import make_static_length
from kmeans_dask.kernels.labeling.dither import (
    ERROR_HISTORY_STEPS,
    WAVEFRONT_LAG,
    BlendWeights,
    apply_pattern_dither,
    diffuse_errors,
)
from kmeans_dask.kernels.simd import LANE_COUNT

DitherMethod = Literal["floyd-steinberg", "ordered"]

CELL_SHAPE = 112, 1024
"""(height, width). The height plus the margin is a multiple of `LANE_COUNT`, and is within the
number of rows that a sequential reader keeps."""
_CELL_MARGIN = 16
# The blend weight towards the next cell's labels at the end of the shared margin.
_MAX_BLEND_WEIGHT = 0.25
# The amplitude of a cell's initial error, in mean nearest-neighbour distances of the centres.
_INITIAL_NOISE_AMPLITUDE = 0.5
# The limit on diffused error, in largest nearest-neighbour distances of the centres. Without it,
# error accumulates in out-of-gamut regions and bleeds into the following pixels.
_ERROR_LIMIT_FACTOR = 1.5
# Error decays at each pixel, which prevents isolated dots of distant colours in smooth regions.
_ERROR_DECAY = 0.97
# The number of candidate centres from which ordered dithering selects each pixel's label.
_PATTERN_LENGTH = 16
# Ordered dithering reduces lightness differences by this fraction, so it prefers to mix darker and
# lighter colours. That pattern is uniform in every band, whereas a mixture of hues is mottled.
_LIGHTNESS_COMPRESSION = 0.3
_BAYER_MATRIX_ORDER = 4
_MAX_PAIRS_PER_BLOCK = 2**20
# In `FeatureSpace`, the alpha feature of opaque pixels exceeds all others by more than this factor.
_MIN_OPAQUE_ALPHA_RATIO = 4


def get_halo_window(window: Window, shape: Shape, method: DitherMethod) -> Window:
    """Return the window on which the labels of `window` depend, in a 2-D image of `shape`."""
    if method == "ordered":
        return window
    (rows, columns), (cell_height, cell_width) = window, CELL_SHAPE
    top, left = rows.start - rows.start % cell_height, columns.start - columns.start % cell_width
    # Error propagates one column to the left in each row.
    right = columns.stop + _CELL_MARGIN + cell_height
    return (
        slice(max(top - _CELL_MARGIN, 0), rows.stop),
        slice(max(left - _CELL_MARGIN, 0), min(right, shape[1])),
    )


def dither_window(
    features: Array,
    valid: NDArray[np.bool_] | None,
    outer_window: Window,
    window: Window,
    centers: Array,
    distance: Distance,
    method: DitherMethod,
    strength: float,
    grey_axis: Array,
) -> Array:
    """Return the dithered uint16 labels of `window`.

    `features` and the mask `valid` cover `outer_window`, which must contain the halo window of
    `window`. `grey_axis` is the direction from black to white, in feature space.
    """
    if valid is None:
        valid = np.ones(features.shape[:2], np.bool_)
    elif features.dtype.kind == "f":
        features = np.where(valid[..., None], features, 0)
    crop = get_relative_window(window, outer_window)
    if strength == 0:
        return _assign_labels(
            NearestCenterSearch(centers, distance, features.dtype), features[crop]
        )
    if features.dtype.kind != "f":
        centers = np.rint(centers)  # So that the pixels of a uniform region can equal a centre.

    def dither_subset(subset_centers: Array, mask: Array) -> Array:
        ditherer = _Ditherer(subset_centers, distance, features.dtype, strength, grey_axis)
        if method == "ordered":
            return ditherer.apply_ordered_dither(features[crop], window)
        halo_window = get_halo_window(window, (outer_window[0].stop, outer_window[1].stop), method)
        halo_crop = get_relative_window(halo_window, outer_window)
        halo_labels = _diffuse_cells(ditherer, features[halo_crop], mask[halo_crop], halo_window)
        return halo_labels[get_relative_window(window, halo_window)]

    if (threshold := _find_opacity_threshold(centers, features.dtype)) is None:
        return dither_subset(centers, valid)
    # Translucent and opaque pixels are dithered separately, so that they never mix.
    labels = np.zeros(get_window_shape(window), np.uint16)
    for compare in np.less, np.greater_equal:
        center_indices = np.flatnonzero(compare(centers[:, -1], threshold)).astype(np.uint16)
        mask = compare(features[..., -1], threshold) & valid
        if mask[crop].any():
            subset_labels = dither_subset(centers[center_indices], mask)
            np.copyto(labels, center_indices[subset_labels], where=mask[crop])
    return labels


class _CellSpan(NamedTuple):
    """The extent of a cell along one axis."""

    interior: slice
    """The positions whose output labels come from this cell."""
    padded: slice
    """`interior` with its margins."""
    blend_weights: Array
    """For each position of `padded`, the weight of the next cell's label."""


def _iter_cell_spans(axis: slice, cell_length: int, trailing_margin: int) -> Iterator[_CellSpan]:
    """Yield the cells that overlap one `axis` of a halo window, in reverse order."""
    first_start = axis.start + -axis.start % cell_length
    for start in reversed(range(first_start, axis.stop + _CELL_MARGIN, cell_length)):
        stop = start + cell_length
        interior = slice(min(start, axis.stop), min(stop, axis.stop))
        padded = slice(max(start - _CELL_MARGIN, 0), min(stop + trailing_margin, axis.stop))
        margin_depth = np.arange(padded.start, padded.stop) - (stop - _CELL_MARGIN) + 1
        ramp = _MAX_BLEND_WEIGHT * margin_depth.clip(0) / _CELL_MARGIN
        blend_weights = np.where(margin_depth > _CELL_MARGIN, 1, ramp)
        yield _CellSpan(interior, padded, blend_weights.astype(np.float32))


def _diffuse_cells(ditherer: _Ditherer, features: Array, valid: Array, window: Window) -> Array:
    """Dither the cells of `window` in reverse: each blends into its right and lower neighbours."""
    labels = np.empty(valid.shape, np.uint16)
    dithered_cells: dict[tuple[int, int], tuple[Window, Array]] = {}
    for row, y_span in enumerate(_iter_cell_spans(window[0], CELL_SHAPE[0], 0)):
        for column, x_span in enumerate(_iter_cell_spans(window[1], CELL_SHAPE[1], _CELL_MARGIN)):
            interior, padded = (y_span.interior, x_span.interior), (y_span.padded, x_span.padded)
            cell_labels = np.zeros(get_window_shape(padded), np.uint16)
            neighbors = map(dithered_cells.get, [(row, column - 1), (row - 1, column)])
            for neighbor_window, neighbor_labels in filter(None, neighbors):
                overlap = tuple(
                    slice(neighbor_axis.start, axis.stop)
                    for neighbor_axis, axis in zip(neighbor_window, padded, strict=True)
                )
                overlap_labels = neighbor_labels[get_relative_window(overlap, neighbor_window)]
                cell_labels[get_relative_window(overlap, padded)] = overlap_labels
            crop = get_relative_window(padded, window)
            ditherer.apply_error_diffusion(
                features[crop],
                valid[crop],
                cell_labels,
                (y_span.blend_weights, x_span.blend_weights),
                add_initial_noise=y_span.padded.start > 0,
            )
            dithered_cells[row, column] = padded, cell_labels
            interior_labels = cell_labels[get_relative_window(interior, padded)]
            labels[get_relative_window(interior, window)] = interior_labels
    return labels


def _find_opacity_threshold(centers: Array, dtype: np.dtype[np.generic]) -> float | None:
    """Return an alpha feature between the translucent and the opaque centres, if both exist."""
    if dtype.kind != "i" or centers.shape[1] not in (2, 4):
        return None
    levels = np.unique(centers[:, -1])
    is_separated = (
        len(levels) > 1 and levels[0] >= 0 and levels[-1] > _MIN_OPAQUE_ALPHA_RATIO * levels[-2]
    )
    return levels[-1] / 2 if is_separated else None


def _assign_labels(search: NearestCenterSearch, features: Array) -> Array:
    """Return the nearest-centre labels of `features` of shape (height, width, n_bands)."""
    return search(features.reshape(-1, features.shape[2])).reshape(features.shape[:2])


class _Ditherer:
    """Prepares the arguments of the dithering kernels for one set of `centers`."""

    def __init__(
        self,
        centers: Array,
        distance: Distance,
        dtype: np.dtype[np.generic],
        strength: float,
        grey_axis: Array,
    ) -> None:
        self.search = NearestCenterSearch(centers, distance, dtype)
        self.distance_dtype = self.search.center_columns.dtype
        self.static_band_count = make_static_length(centers.shape[1])
        self.strength = float(strength)
        self.scaled_centers = distance.apply_scale(centers)
        scaled_axis = distance.apply_scale(grey_axis)
        self.grey_axis = scaled_axis / math.hypot(*scaled_axis)
        self.neighbor_distances = _compute_neighbor_distances(self.scaled_centers)
        self.error_limit = _ERROR_LIMIT_FACTOR * float(self.neighbor_distances.max())
        bounding_box = np.empty((centers.shape[1], 2), self.distance_dtype)
        self.scratch_buffers = bounding_box, *self.search.allocate_buffers()

    def apply_error_diffusion(
        self,
        features: Array,
        valid: Array,
        labels: Array,
        blend_weights: BlendWeights,
        add_initial_noise: bool,
    ) -> None:
        """Dither one cell into `labels`, which on entry holds the targets of `blend_weights`."""
        _, width, band_count = features.shape
        step_count = width + WAVEFRONT_LAG * (LANE_COUNT - 1)
        error_row_count = step_count + ERROR_HISTORY_STEPS + WAVEFRONT_LAG * LANE_COUNT
        errors = np.zeros((error_row_count, band_count, LANE_COUNT + 1), self.distance_dtype)
        if add_initial_noise:
            errors[:step_count, :, 0] = self._generate_initial_noise(step_count)
        diffuse_errors(
            as_kernel_input(features),
            as_kernel_input(valid),
            *self.search.center_arguments,
            self.static_band_count,
            self.error_limit,
            self.strength * _ERROR_DECAY,
            blend_weights,
            np.zeros((step_count, band_count + 1, LANE_COUNT), self.distance_dtype),
            errors,
            *self.scratch_buffers,
            labels,
        )

    def apply_ordered_dither(self, features: Array, window: Window) -> Array:
        """Return the labels of `features`, which cover `window`, by Bayer pattern dithering."""
        axis = self.grey_axis * math.sqrt(_LIGHTNESS_COMPRESSION)
        lightness = (self.scaled_centers * axis).sum(axis=1)
        # The kernel identifies centres by their rank in lightness.
        rank_to_label = lightness.argsort(kind="stable").astype(np.uint16)
        label_to_rank = rank_to_label.argsort().astype(np.uint16)
        sorted_centers = (self.scaled_centers - lightness[:, None] * axis)[rank_to_label]
        pixel_ranks = label_to_rank.take(_assign_labels(self.search, features))
        thresholds = np.roll(_make_bayer_matrix(), [-span.start for span in window], (0, 1))
        thresholds = np.tile(thresholds, LANE_COUNT // len(thresholds))
        pattern_indices, phases = np.divmod(thresholds * _PATTERN_LENGTH, 1)
        apply_pattern_dither(
            as_kernel_input(features),
            to_padded_columns(sorted_centers, self.distance_dtype),
            self.search.n_clusters,
            self.search.scale,
            self.static_band_count,
            axis.astype(self.distance_dtype),
            _compute_neighbor_distances(sorted_centers).astype(self.distance_dtype),
            self.error_limit,
            self.strength,
            pattern_indices,
            phases,
            np.empty((_PATTERN_LENGTH, LANE_COUNT), self.distance_dtype),
            *self.scratch_buffers,
            pixel_ranks,
        )
        labels: Array = rank_to_label.take(pixel_ranks)
        return labels

    def _generate_initial_noise(self, length: int) -> Array:
        """Return the errors of a cell's first row. Zeros would give a uniform tone stripes."""
        amplitude = _INITIAL_NOISE_AMPLITUDE * self.strength * float(self.neighbor_distances.mean())
        rng = np.random.default_rng(0)
        noise: Array = rng.uniform(-amplitude, amplitude, (length, 1)) * self.grey_axis
        return noise


def _compute_neighbor_distances(points: Array) -> Array:
    """Return the distance from each point to the nearest different point, or 0 if there is none."""
    min_squares = []
    for block in np.array_split(points, math.ceil(len(points) ** 2 / _MAX_PAIRS_PER_BLOCK)):
        squares = sum(
            (block_band[:, None] - band) ** 2
            for block_band, band in zip(block.T, points.T, strict=True)
        )
        min_squares.append(np.min(squares, axis=1, initial=np.inf, where=squares > 0))
    distances: Array = np.sqrt(np.nan_to_num(np.concatenate(min_squares), posinf=0))
    return distances


def _make_bayer_matrix() -> Array:
    """Return the Bayer threshold matrix, with values between 0 and 1."""
    ranks = np.zeros((1, 1))
    for _ in range(_BAYER_MATRIX_ORDER):
        ranks = np.block([[4 * ranks, 4 * ranks + 2], [4 * ranks + 3, 4 * ranks + 1]])
    return (ranks + 0.5) / ranks.size
