"""Error diffusion (Floyd and Steinberg, 1976) and Knoll's pattern dithering, for any palette.

A pixel that equals a centre is assigned to it, so flat areas stay flat. Parameters shared with
`nearest` are described there.
"""

import numpy as np

from kmeans_dask.kernels.jit import StaticLength, jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import (
    BAND_STRIDE,
    Array,
    Vector,
    accumulate_distance,
    find_nearest_candidates,
    prune_centers,
)
from kmeans_dask.kernels.simd import (
    LANE_COUNT,
    broadcast,
    compare_less_mask,
    gather,
    load,
    multiply_add,
    reduce_min,
    sqrt,
    store,
    where_less,
)

WAVEFRONT_LAG = 2
"""Each lane processes one row, this many pixels behind the row above, whose errors it reads."""
ERROR_HISTORY_STEPS = 3
"""The number of earlier wavefront steps from which a pixel receives error."""

# Offsets of three vectors in each band of `batch`: the input pixels, the pixels plus their
# incoming error, and the query points of the nearest-centre search.
_PIXEL_OFFSET, _TARGET_OFFSET, _QUERY_OFFSET = 0, LANE_COUNT, 2 * LANE_COUNT
# The fraction of the accumulated error that a pattern's next entry corrects. A gain of 1 would
# select distant colours.
_ERROR_GAIN = 0.5

type BlendWeights = tuple[Array, Array]
"""Non-decreasing weights in [0, 1], per row and per column. A pixel uses the larger of its two."""


@jit_inline
def _skew_rows(values: Array, valid: Array, top: int, band_count: int, wavefront: Array) -> None:
    """Copy `LANE_COUNT` rows to `wavefront` as (step, band, lane), with `valid` as a last band."""
    pixel_stride, band_stride = np.uint64(band_count), np.uint64(LANE_COUNT)
    for step in range(len(wavefront)):
        store(
            wavefront, (step * (band_count + 1) + band_count) * LANE_COUNT, broadcast(0, wavefront)
        )
    for lane in range(min(LANE_COUNT, len(values) - top)):
        row_start = np.uint64((top + lane) * values.shape[1])
        offset = np.uint64(WAVEFRONT_LAG * lane * (band_count + 1) * LANE_COUNT + lane)
        for pixel in range(row_start, row_start + np.uint64(values.shape[1])):
            for band in range(pixel_stride):
                wavefront.flat[offset + band * band_stride] = values.flat[
                    pixel * pixel_stride + band
                ]
            wavefront.flat[offset + pixel_stride * band_stride] = valid.flat[pixel]
            offset += pixel_stride * band_stride + band_stride


@jit_inline
def _sum_incoming_errors(errors: Array, step: int, band: int, band_count: int) -> Vector:
    """Return the Floyd-Steinberg weighted sum of the errors of four neighbours.

    Slot 0 of `errors` is the row above lane 0. Lane i therefore reads the row above it from slot
    i, and its own row from slot i + 1.
    """
    stride = band_count * (LANE_COUNT + 1)
    offset = step * stride + band * (LANE_COUNT + 1)
    total = load(errors, offset, errors) * broadcast(1 / 16, errors)
    total = multiply_add(load(errors, offset + stride, errors), broadcast(5 / 16, errors), total)
    total = multiply_add(
        load(errors, offset + 2 * stride, errors), broadcast(3 / 16, errors), total
    )
    return multiply_add(
        load(errors, offset + 2 * stride + 1, errors), broadcast(7 / 16, errors), total
    )


@jit_inline
def _blend_queries(
    batch: Array,
    centers: Array,
    labels: Array,
    blend_weights: BlendWeights,
    top: int,
    step: int,
    band_count: int,
) -> None:
    """Interpolate each query point towards the centre that `labels` holds for its pixel."""
    row_weights, column_weights = blend_weights
    bottom, width = min(top + LANE_COUNT, len(labels)), labels.shape[1]
    if not row_weights[bottom - 1] and not column_weights[min(step, width - 1)]:
        return
    for lane in range(
        max((step - width) // WAVEFRONT_LAG + 1, 0), min(step // WAVEFRONT_LAG + 1, bottom - top)
    ):
        y, x, offset = (
            np.uint64(top + lane),
            np.uint64(step - WAVEFRONT_LAG * lane),
            np.uint64(_QUERY_OFFSET + lane),
        )
        weight = max(row_weights[y], column_weights[x])
        if weight:
            label = labels[y, x]
            for band in range(band_count):
                batch[band, offset] += weight * (centers[band, label] - batch[band, offset])


@jit_inline
def _compute_bounds(batch: Array, valid: Vector, band_count: int, bounds: Array) -> None:
    """Write the bounding box of the pixels and query points of the `valid` lanes to `bounds`."""
    zero, infinity = broadcast(0, batch), broadcast(np.inf, batch)
    for band in range(band_count):
        pixel, query = (
            load(batch, band * BAND_STRIDE + _PIXEL_OFFSET, batch),
            load(batch, band * BAND_STRIDE + _QUERY_OFFSET, batch),
        )
        bounds[band, 0] = reduce_min(
            where_less(zero, valid, where_less(pixel, query, pixel, query), infinity)
        )
        bounds[band, 1] = -reduce_min(
            where_less(zero, valid, zero - where_less(pixel, query, query, pixel), infinity)
        )


@jit_inline
def _select_labels(
    batch: Array, centers: Array, candidates: Array, candidate_count: int, l1: bool, band_count: int
) -> Vector:
    """Return the centre that equals each pixel, or else the centre nearest to its query point."""
    labels = find_nearest_candidates(
        batch, _QUERY_OFFSET, centers, candidates, candidate_count, l1, band_count
    )
    zero = broadcast(0, batch)
    for index in range(candidate_count - 1, -1, -1):
        center, distance = candidates[np.uint64(index)], zero
        for band in range(band_count):
            difference = load(batch, band * BAND_STRIDE + _PIXEL_OFFSET, batch) - broadcast(
                centers[band, center], batch
            )
            distance = accumulate_distance(distance, difference, l1)
        labels = where_less(zero, distance, labels, broadcast(center, batch))
    return labels


@jit_inline
def _compute_errors(
    batch: Array, centers: Array, labels: Vector, max_error: float, band_count: int
) -> Vector:
    """Subtract the centres of `labels` from the targets in `batch`, leaving the errors there.

    Returns the factor that clips the Euclidean norm of each error to `max_error`.
    """
    squared_norm = broadcast(0, batch)
    for band in range(band_count):
        error = load(batch, band * BAND_STRIDE + _TARGET_OFFSET, batch) - gather(
            centers[band], labels
        )
        store(batch, band * BAND_STRIDE + _TARGET_OFFSET, error)
        squared_norm = accumulate_distance(squared_norm, error, False)
    max_norm, norm = broadcast(max_error, batch), sqrt(squared_norm)
    return where_less(max_norm, norm, max_norm / norm, broadcast(1, batch))


@jit_kernel
def diffuse_errors(
    values: Array,
    valid: Array,
    centers: Array,
    n_clusters: int,
    scale: Array,
    l1: bool,
    static_bands: StaticLength,
    max_error: float,
    strength: float,
    blend_weights: BlendWeights,
    wavefront: Array,
    errors: Array,
    bounds: Array,
    batch: Array,
    max_distances: Array,
    candidates: Array,
    labels: Array,
) -> None:
    """Label `values` by error diffusion in raster order, `LANE_COUNT` rows at a time.

    Where a blend weight is positive, the query point moves by that fraction towards the centre
    that `labels` holds on entry. `wavefront` has one row per step. `errors` has
    `ERROR_HISTORY_STEPS + WAVEFRONT_LAG * LANE_COUNT` more rows than `wavefront`. It is zero on
    entry except in slot 0, which holds the errors of the row above `values`.
    """
    band_count = len(static_bands) or values.shape[2]
    zero = broadcast(0, batch)
    for center in range(n_clusters):
        candidates[center] = center
    for top in range(0, len(values), LANE_COUNT):
        _skew_rows(values, valid, top, band_count, wavefront)
        for step in range(len(wavefront)):
            offset = step * (band_count + 1) * LANE_COUNT
            valid_lanes = load(wavefront, offset + band_count * LANE_COUNT, batch)
            for band in range(band_count):
                pixel = load(wavefront, offset + band * LANE_COUNT, batch) * broadcast(
                    scale[band], batch
                )
                target = pixel + _sum_incoming_errors(errors, step, band, band_count)
                store(batch, band * BAND_STRIDE + _PIXEL_OFFSET, pixel)
                store(batch, band * BAND_STRIDE + _TARGET_OFFSET, target)
                store(batch, band * BAND_STRIDE + _QUERY_OFFSET, target)
            _blend_queries(batch, centers, labels, blend_weights, top, step, band_count)
            if not compare_less_mask(zero, valid_lanes):
                candidate_count = 1
            elif n_clusters <= LANE_COUNT:  # Pruning so few centres costs more than it saves.
                candidate_count = n_clusters
            else:
                _compute_bounds(batch, valid_lanes, band_count, bounds)
                candidate_count = prune_centers(
                    bounds, centers, n_clusters, l1, band_count, max_distances, candidates
                )
            if l1:
                selected = _select_labels(
                    batch, centers, candidates, candidate_count, True, band_count
                )
            else:
                selected = _select_labels(
                    batch, centers, candidates, candidate_count, False, band_count
                )
            store(wavefront, offset + band_count * LANE_COUNT, selected)
            error_scale = _compute_errors(
                batch, centers, selected, max_error, band_count
            ) * broadcast(strength, batch)
            for band in range(band_count):
                error = where_less(
                    zero,
                    valid_lanes,
                    load(batch, band * BAND_STRIDE + _TARGET_OFFSET, batch) * error_scale,
                    zero,
                )
                store(errors[step + ERROR_HISTORY_STEPS], band * (LANE_COUNT + 1) + 1, error)

        for lane in range(min(LANE_COUNT, len(values) - top)):
            for x in range(np.uint64(values.shape[1])):
                labels[top + lane, x] = wavefront[
                    np.uint64(WAVEFRONT_LAG * lane) + x, band_count, lane
                ]
        # The last lane is the row above lane 0 of the next `LANE_COUNT` rows.
        for step in range(len(wavefront) + ERROR_HISTORY_STEPS):
            for band in range(band_count):
                errors[step, band, 0] = errors[step + WAVEFRONT_LAG * LANE_COUNT, band, LANE_COUNT]


@jit_inline
def _subtract_projection(batch: Array, axis: Array, band_count: int) -> None:
    """Subtract (pixel . axis) * axis from each pixel. The norm of `axis` is less than 1."""
    dot_product = broadcast(0, batch)
    for band in range(band_count):
        dot_product = multiply_add(
            load(batch, band * BAND_STRIDE + _PIXEL_OFFSET, batch),
            broadcast(axis[band], batch),
            dot_product,
        )
    for band in range(band_count):
        pixel = load(batch, band * BAND_STRIDE + _PIXEL_OFFSET, batch)
        store(
            batch,
            band * BAND_STRIDE + _PIXEL_OFFSET,
            pixel - dot_product * broadcast(axis[band], batch),
        )


@jit_inline
def _initialize_pattern(
    batch: Array,
    centers: Array,
    nearest_labels: Vector,
    spacing: Vector,
    phase: Vector,
    strength: float,
    band_count: int,
) -> None:
    """Scale each pixel's offset from its nearest centre by `strength`, and set its initial error.

    The initial error is the steady-state error, at `phase` of its period, of a long pattern that
    mixes the nearest centre with a centre at distance `spacing`.
    """
    zero = squared_norm = broadcast(0, batch)
    for band in range(band_count):
        center = gather(centers[band], nearest_labels)
        residual = (load(batch, band * BAND_STRIDE + _PIXEL_OFFSET, batch) - center) * broadcast(
            strength, batch
        )
        store(batch, band * BAND_STRIDE + _PIXEL_OFFSET, center + residual)
        store(batch, band * BAND_STRIDE + _TARGET_OFFSET, residual)
        squared_norm = accumulate_distance(squared_norm, residual, False)
    norm, half = sqrt(squared_norm), broadcast(0.5, batch)
    midpoint_distance = where_less(norm, half * spacing, half * spacing - norm, zero)
    error = midpoint_distance * broadcast(1 / _ERROR_GAIN - 1, batch) + (phase - half) * spacing
    error_scale = where_less(zero, norm, error / norm, zero)
    for band in range(band_count):
        store(
            batch,
            band * BAND_STRIDE + _TARGET_OFFSET,
            load(batch, band * BAND_STRIDE + _TARGET_OFFSET, batch) * error_scale,
        )


@jit_inline
def _select_by_rank(pattern: Array, rank: Vector, n_clusters: int) -> Vector:
    """Return the label at `rank` in each lane's sorted `pattern`, by binary search on its bits."""
    zero, one = broadcast(0, pattern), broadcast(1, pattern)
    label, bit = zero, 1
    while 2 * bit < n_clusters:
        bit *= 2
    while bit:
        pivot, lower_count = label + broadcast(bit, pattern), zero
        for entry in range(len(pattern)):
            lower_count = lower_count + where_less(
                load(pattern, entry * LANE_COUNT, pattern), pivot, one, zero
            )
        label = where_less(rank, lower_count, label, pivot)
        bit //= 2
    return label


@jit_kernel
def apply_pattern_dither(
    values: Array,
    centers: Array,
    n_clusters: int,
    scale: Array,
    static_bands: StaticLength,
    axis: Array,
    center_spacings: Array,
    max_error: float,
    strength: float,
    ranks: Array,
    phases: Array,
    pattern: Array,
    bounds: Array,
    batch: Array,
    max_distances: Array,
    candidates: Array,
    labels: Array,
) -> None:
    """Replace the nearest-centre `labels` by pattern-dithered labels.

    For each pixel, `pattern` receives a list of centres whose mean approximates the pixel: each
    entry compensates for the error of the earlier entries. `ranks` selects one entry by pixel
    position, in label order. `phases` varies the initial error, so that tones between two
    patterns are reproduced too. Both are tiles of width `LANE_COUNT`. The caller has subtracted
    the projection on `axis` from `centers`, and computed `center_spacings` from the result.
    """
    band_count = len(static_bands) or values.shape[2]
    one = broadcast(1, batch)
    for center in range(n_clusters):
        candidates[center] = center
    for y in range(len(values)):
        tile_offset = y % len(ranks) * LANE_COUNT
        for left in range(0, values.shape[1], LANE_COUNT):
            pixel_count = min(LANE_COUNT, values.shape[1] - left)
            for lane in range(LANE_COUNT):
                x = np.uint64(left + min(lane, pixel_count - 1))
                pattern[0, lane] = labels[y, x]
                for band in range(band_count):
                    batch[band, lane] = scale.dtype.type(values[y, x, band]) * scale[band]
            nearest_labels = load(pattern, 0, batch)
            spacing, phase = (
                gather(center_spacings, nearest_labels),
                load(phases, tile_offset, batch),
            )
            _subtract_projection(batch, axis, band_count)
            _initialize_pattern(
                batch, centers, nearest_labels, spacing, phase, strength, band_count
            )

            error_scale, candidate_count = one, n_clusters
            for entry in range(len(pattern)):
                for band in range(band_count):
                    error = load(batch, band * BAND_STRIDE + _TARGET_OFFSET, batch) * error_scale
                    pixel = load(batch, band * BAND_STRIDE + _PIXEL_OFFSET, batch)
                    store(batch, band * BAND_STRIDE + _TARGET_OFFSET, pixel + error)
                    store(
                        batch,
                        band * BAND_STRIDE + _QUERY_OFFSET,
                        multiply_add(error, broadcast(_ERROR_GAIN, batch), pixel),
                    )
                if n_clusters > LANE_COUNT:
                    _compute_bounds(batch, one, band_count, bounds)
                    candidate_count = prune_centers(
                        bounds, centers, n_clusters, False, band_count, max_distances, candidates
                    )
                selected = find_nearest_candidates(
                    batch, _QUERY_OFFSET, centers, candidates, candidate_count, False, band_count
                )
                store(pattern, entry * LANE_COUNT, selected)
                error_scale = _compute_errors(
                    batch, centers, selected, max_error / _ERROR_GAIN, band_count
                )

            store(pattern, 0, _select_by_rank(pattern, load(ranks, tile_offset, batch), n_clusters))
            for lane in range(pixel_count):
                labels[y, left + lane] = pattern[0, lane]
