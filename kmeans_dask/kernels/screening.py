"""Approximate nearest-centre search by float32 matrix products, with a rigorous error bound.

Points are processed in tiles of `LANE_COUNT`, one point per lane. The band count is never a
compile-time constant, so the kernels are compiled once per dtype. They share these parameters:

- `rows`: the indices of the rows of `values` to process, or an empty array for all rows.
- `scale`, `origin`: a point is `values[row] * scale - origin`. Both are padded with zeros to a
  multiple of `TRANSPOSE_SIZE`.
- `axes`: orthonormal rows, padded with zeros to a multiple of `ROW_GROUP_SIZE`.
- `row_offsets`, `tile`: scratch space of shape (`LANE_COUNT`,) and (len(`scale`), `LANE_COUNT`).
- `margins`: for each point, a lower bound on the distance to its second-nearest centre minus the
  distance to its nearest. A positive margin proves that the exact formula gives the same label.
"""

import numpy as np

from kmeans_dask.kernels.jit import jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import Array, Vector, find_argmin
from kmeans_dask.kernels.simd import (
    CACHE_LINE_BYTES,
    INT32_PROTOTYPE,
    LANE_COUNT,
    TRANSPOSE_SIZE,
    broadcast,
    compare_less_mask,
    convert,
    count_trailing_zeros,
    load,
    look_up,
    multiply_add,
    multiply_pairs,
    prefetch,
    reduce_min,
    reinterpret,
    sqrt,
    store,
    transpose_square,
    where_less,
)

ROW_GROUP_SIZE = 2
"""The rows of a matrix that are multiplied at once. With three, AVX2 runs out of registers."""
MAX_QUANTIZED_NORM = 32_000
"""The largest norm of a quantized point. Each of its coordinates then fits in int16."""
_ALL_LANES_MASK = 2**LANE_COUNT - 1
_ROUND_DOWN_FACTOR = 1 - 2**-22
# Adding this to a small float32 leaves its rounded value in the low bits, as a signed integer.
_ROUNDING_OFFSET = 1.5 * 2**23
_MAX_PRUNED_NORM = 1e30  # Below this squared norm, no product in the pruning test overflows.
# After this many consecutive tiles that keep most centres, only every few tiles are pruned.
_MAX_PRUNING_FAILURES, _PRUNING_RETRY_INTERVAL = 6, 16
# A pruned centre's gap limits the margins, so it must be this fraction of `neighbor_gaps`.
_GAP_FRACTION_WITH_MARGINS, _GAP_FRACTION_WITHOUT_MARGINS = 1 / 4, 1 / 64

type RowPair = tuple[np.uint64, np.uint64]


@jit_inline
def _load_tile(
    values: Array,
    rows: Array,
    start: int,
    scale: Array,
    origin: Array,
    row_offsets: Array,
    tile: Array,
) -> None:
    """Transpose the points from `start` into `tile`, padding with the last point."""
    band_count, last = values.shape[1], (len(rows) or len(values)) - 1
    if len(rows):
        for lane in range(LANE_COUNT):
            row_offsets[lane] = rows[np.uint64(min(start + lane, last))] * band_count
    else:
        for lane in range(LANE_COUNT):
            row_offsets[lane] = min(start + lane, last) * band_count
    # `rows` is ascending. A square reads past the end of a row, so the last tile is copied singly.
    if row_offsets[LANE_COUNT - 1] + len(scale) > values.size:
        for lane in range(LANE_COUNT):
            for band in range(band_count):
                value = scale.dtype.type(values.flat[row_offsets[lane] + band])
                tile[band, lane] = value * scale[band] - origin[band]
        return
    is_sparse, line_length = 0 < 2 * len(rows) < len(values), CACHE_LINE_BYTES // values.itemsize
    for lane in range(0, LANE_COUNT, TRANSPOSE_SIZE):
        # The next tile is prefetched: row by row if rows are sparse, else a square at a time.
        for index in range(TRANSPOSE_SIZE if is_sparse else 0):
            offset = rows[np.uint64(min(start + LANE_COUNT + lane + index, last))] * band_count
            for band in range(0, band_count, line_length):
                prefetch(values, offset + band)
        next_offset = row_offsets[lane] + LANE_COUNT * band_count
        for band in range(0, band_count, TRANSPOSE_SIZE):
            for line in range(0 if is_sparse else values.itemsize):
                prefetch(values, next_offset + band * TRANSPOSE_SIZE + line * line_length)
            transpose_square(values, row_offsets, band, scale, origin, tile, lane)


@jit_inline
def _multiply_rows(
    matrix: Array, pair: RowPair, tile: Array, a: Vector, b: Vector
) -> tuple[Vector, Vector]:
    """Add the products of `tile` with a `pair` of rows of `matrix` to `a` and to `b`."""
    for band in range(np.uint64(matrix.shape[1])):
        vector = load(tile, band * np.uint64(LANE_COUNT), tile)
        a = multiply_add(vector, broadcast(matrix[pair[0], band], tile), a)
        b = multiply_add(vector, broadcast(matrix[pair[1], band], tile), b)
    return a, b


@jit_inline
def _multiply_quantized_rows(matrix: Array, pair: RowPair, tile: Array) -> tuple[Vector, Vector]:
    """Return the products of `tile` with a `pair` of rows of `matrix`. Both hold int16 pairs."""
    a = b = broadcast(0, matrix)
    for column in range(np.uint64(matrix.shape[1])):
        vector = reinterpret(load(tile, column * np.uint64(LANE_COUNT), tile), matrix)
        a = a + multiply_pairs(vector, broadcast(matrix[pair[0], column], matrix))
        b = b + multiply_pairs(vector, broadcast(matrix[pair[1], column], matrix))
    return convert(a, tile), convert(b, tile)


@jit_inline
def _project_tile(axes: Array, tile: Array, projection: Array) -> None:
    """Write `axes @ tile` to `projection`."""
    zero = broadcast(0, tile)
    for row in range(0, len(axes), ROW_GROUP_SIZE):
        a, b = _multiply_rows(axes, (np.uint64(row), np.uint64(row + 1)), tile, zero, zero)
        store(projection, row * LANE_COUNT, a)
        store(projection, (row + 1) * LANE_COUNT, b)


@jit_inline
def _quantize_tile(tile: Array, pair_count: int, factor: float) -> None:
    """Replace each leading row of `tile` by two of its rows, times `factor`, as int16 pairs."""
    factors, offsets = broadcast(factor, tile), broadcast(_ROUNDING_OFFSET, tile)
    for pair in range(pair_count):
        low = multiply_add(load(tile, 2 * pair * LANE_COUNT, tile), factors, offsets)
        high = multiply_add(load(tile, (2 * pair + 1) * LANE_COUNT, tile), factors, offsets)
        low = reinterpret(low, INT32_PROTOTYPE) & broadcast(0xFFFF, INT32_PROTOTYPE)
        high = reinterpret(high, INT32_PROTOTYPE) << broadcast(16, INT32_PROTOTYPE)
        store(tile, pair * LANE_COUNT, reinterpret(low | high, tile))


@jit_inline
def _compute_squared_norms(tile: Array, band_count: int) -> Vector:
    total = broadcast(0, tile)
    for band in range(band_count):
        vector = load(tile, band * LANE_COUNT, tile)
        total = multiply_add(vector, vector, total)
    return total


@jit_inline
def _maximum(a: Vector, b: Vector) -> Vector:
    """Return the larger value in each lane, or `b` if `a` is NaN."""
    return where_less(b, a, a, b)


@jit_inline
def _minimum(a: Vector, b: Vector) -> Vector:
    """Return the smaller value in each lane, or `b` if either is NaN."""
    return where_less(a, b, a, b)


@jit_inline
def _update_smallest_keys(
    a: Vector, b: Vector, pair: RowPair, label_mask: int, keys: Array
) -> None:
    """Merge the scores of a `pair` of centres into the two smallest `keys`.

    A key is the bits of a score, whose lowest bits are replaced by the label. Keys of non-negative
    scores are ordered as integers, so no separate comparison has to track the label.
    """
    mask = broadcast(~label_mask, keys)
    key_a = reinterpret(a, keys) & mask | broadcast(pair[0], keys)
    key_b = reinterpret(b, keys) & mask | broadcast(pair[1], keys)
    low, high = _minimum(key_a, key_b), _maximum(key_a, key_b)
    first, second = load(keys, 0, keys), load(keys, LANE_COUNT, keys)
    store(keys, 0, _minimum(first, low))
    store(keys, LANE_COUNT, _minimum(second, _minimum(high, _maximum(first, low))))


@jit_inline
def _append_lanes(mask: int, start: int, stop: int, indices: Array, count: int) -> int:
    """Append `start + lane` to `indices[:count]` for each lane in `mask` that is before `stop`."""
    mask &= (1 << min(stop - start, LANE_COUNT)) - 1
    while mask:
        indices[np.uint64(count)] = start + count_trailing_zeros(mask)
        count += 1
        mask &= mask - 1
    return count


@jit_inline
def _reduce_max(vector: Vector, prototype: Array) -> Vector:
    """Return the maximum over the lanes of `vector` in every lane. It must not contain NaN."""
    return broadcast(-reduce_min(broadcast(0, prototype) - vector), prototype)


@jit_inline
def _compute_bounding_ball(points: Array, dimension_count: int, pivot: Array) -> Vector:
    """Write a point amid the tile `points` to `pivot`, and return the largest distance from it."""
    squared_distances = broadcast(0, points)
    for axis in range(np.uint64(dimension_count)):
        total = (points[axis, 2] + points[axis, 11]) + (points[axis, 20] + points[axis, 29])
        pivot[axis] = mean = total * np.float32(0.25)
        difference = load(points, axis * np.uint64(LANE_COUNT), points) - broadcast(mean, points)
        squared_distances = multiply_add(difference, difference, squared_distances)
    return sqrt(_reduce_max(squared_distances, points))


@jit_inline
def _compute_pivot_scores(pivot: Array, columns: Array, biases: Array, scores: Array) -> int:
    """Write the score of `pivot` for each centre to `scores`, and return the nearest centre."""
    for offset in range(0, len(scores), LANE_COUNT):
        score = load(biases, offset, biases)
        for axis in range(len(columns)):
            column = load(columns, axis * len(scores) + offset, columns)
            score = multiply_add(column, broadcast(pivot[np.uint64(axis)], columns), score)
        store(scores, offset, score)
    return find_argmin(scores, len(scores))


@jit_inline
def _prune_centers(
    scores: Array,
    nearest: int,
    radius: Vector,
    max_norm: Vector,
    min_gap: Vector,
    biases: Array,
    separations: Array,
    relative_error: float,
    candidates: Array,
) -> tuple[int, float]:
    """Write the centres whose gap may be at most `min_gap` to `candidates`, in ascending order.

    A centre's gap is a lower bound on its score minus that of `nearest`, for all points within
    `radius` of the pivot. That difference is linear, and `separations` has its gradient's norm.
    Returns the number of candidates, and the smallest gap of the other centres.
    """
    count, infinity = 0, broadcast(np.inf, scores)
    smallest_gap, radius = infinity, radius * broadcast(1 + 4 * relative_error, scores)
    for offset in range(0, len(separations), LANE_COUNT):
        magnitude = load(biases, offset, biases) + broadcast(biases[nearest], biases) + max_norm
        gap = (
            load(scores, offset, scores)
            - broadcast(scores[nearest], scores)
            - radius * load(separations, nearest * len(scores) + offset, separations)
            - magnitude * broadcast(4 * relative_error, scores)
        )
        smallest_gap = _minimum(where_less(min_gap, gap, gap, infinity), smallest_gap)
        mask = compare_less_mask(min_gap, gap) ^ _ALL_LANES_MASK
        count = _append_lanes(mask, offset, len(separations), candidates, count)
    return count, reduce_min(smallest_gap)


@jit_inline
def _pad_candidates(candidates: Array, count: int) -> None:
    """Append the lowest centre that `candidates[:count]` lacks, which completes the last pair."""
    center = 0
    while center < count and candidates[center] == center:
        center += 1
    candidates[count] = center


@jit_kernel
def screen_points(
    values: Array,
    rows: Array,
    scale: Array,
    origin: Array,
    coefficients: Array,
    biases: Array,
    n_clusters: int,
    label_mask: int,
    relative_error: float,
    score_error: float,
    axes: Array,
    quantized_coefficients: Array,
    point_factor: float,
    product_factor: float,
    max_center_error: float,
    absolute_error: float,
    coefficient_columns: Array,
    separations: Array,
    neighbor_gaps: Array,
    diameters: Array,
    row_offsets: Array,
    tile: Array,
    projection: Array,
    keys: Array,
    pivot: Array,
    pivot_scores: Array,
    candidates: Array,
    labels: Array,
    margins: Array,
    undecided: Array,
) -> int:
    """Write a label and a margin for each of `rows`, padded to a multiple of `LANE_COUNT`.

    Writes the positions of the zero margins to `undecided`, and returns their count. If `margins`
    is empty, none is stored. Otherwise a margin is at most the entry of `diameters` for its label,
    minus twice the point's distance. `core.screening.Screen` describes the centres' parameters.

    The rounding error of a squared distance D from point x to centre c is at most
    `relative_error` * ((|x| + |c|)^2 + |x|^2). Because |c| <= |x| + sqrt(D), that is less than
    `relative_error` * (7 |x|^2 + 5 D). Only the part in proportion to `score_error` differs between
    centres; the rest is equivalent to moving x by `relative_error` * |x| and adding a constant.

    Adjacent pixels are similar, so most centres are far from a ball around all points of a tile.
    Unless `separations` is empty, those are pruned, and their smallest gap bounds their scores.
    """
    zero, row_count, undecided_count = broadcast(0, tile), len(rows) or len(values), 0
    # Of the factor 4, the error in proportion to D takes 2.5, and the exact formula's takes 0.5.
    key_error = (label_mask + 1) * 2.0**-22
    upper_factor, lower_factor = 1 + 4 * relative_error + key_error, 1 - 4 * relative_error
    gap_fraction = _GAP_FRACTION_WITH_MARGINS if len(margins) else _GAP_FRACTION_WITHOUT_MARGINS
    points, failure_count = projection if len(axes) else tile, 0
    for start in range(0, row_count, LANE_COUNT):
        _load_tile(values, rows, start, scale, origin, row_offsets, tile)
        norms = _compute_squared_norms(tile, values.shape[1])
        lengths, norm_error = sqrt(norms), norms * broadcast(7 * relative_error, tile)
        error = norms * broadcast(7 * score_error, tile)
        if len(axes):
            _project_tile(axes, tile, projection)
            residuals = _maximum(norms - _compute_squared_norms(projection, len(axes)), zero)
            error = error + sqrt(residuals + norm_error) * broadcast(2 * max_center_error, tile)
        elif len(quantized_coefficients):
            error = error + lengths * broadcast(2 * max_center_error, tile)
            max_norms = broadcast((MAX_QUANTIZED_NORM / point_factor) ** 2, tile)
            error = where_less(
                norms, max_norms, error + broadcast(absolute_error, tile), broadcast(np.inf, tile)
            )

        candidate_count, pruned_gap = n_clusters, np.inf
        is_retry = start % (_PRUNING_RETRY_INTERVAL * LANE_COUNT) == 0
        is_finite = compare_less_mask(norms, broadcast(_MAX_PRUNED_NORM, tile)) == _ALL_LANES_MASK
        if len(separations) and is_finite and (failure_count < _MAX_PRUNING_FAILURES or is_retry):
            radius = _compute_bounding_ball(points, len(coefficient_columns), pivot)
            center = _compute_pivot_scores(pivot, coefficient_columns, biases, pivot_scores)
            min_gap = _reduce_max(error + norm_error, tile) * broadcast(4, tile)
            min_gap = min_gap + broadcast(gap_fraction * neighbor_gaps[center], tile)
            candidate_count, pruned_gap = _prune_centers(
                pivot_scores, center, radius, _reduce_max(norms, tile), min_gap,
                biases, separations, relative_error, candidates,
            )  # fmt: skip
            _pad_candidates(candidates, candidate_count)
            failure_count = failure_count + 1 if 4 * candidate_count > 3 * n_clusters else 0
        if len(quantized_coefficients):
            _quantize_tile(tile, quantized_coefficients.shape[1], point_factor)

        # A score is the squared distance plus its error bound, so it is never negative.
        offsets = norms + norm_error + error
        store(keys, 0, reinterpret(broadcast(np.inf, tile), keys))
        store(keys, LANE_COUNT, load(keys, 0, keys))
        for index in range(0, candidate_count, ROW_GROUP_SIZE):
            pair = np.uint64(index), np.uint64(index + 1)
            if candidate_count < n_clusters:
                pair = candidates[pair[0]], candidates[pair[1]]
            a = offsets + broadcast(biases[pair[0]], tile)
            b = offsets + broadcast(biases[pair[1]], tile)
            if len(quantized_coefficients):
                product_a, product_b = _multiply_quantized_rows(quantized_coefficients, pair, tile)
                a = multiply_add(product_a, broadcast(product_factor, tile), a)
                b = multiply_add(product_b, broadcast(product_factor, tile), b)
            else:
                a, b = _multiply_rows(coefficients, pair, points, a, b)
            _update_smallest_keys(a, b, pair, label_mask, keys)

        first, second = load(keys, 0, keys), load(keys, LANE_COUNT, keys)
        # With NaN scores, the label could be that of the padding.
        nearest = _minimum(first & broadcast(label_mask, keys), broadcast(n_clusters - 1, keys))
        upper = sqrt(reinterpret(first, tile)) * broadcast(upper_factor, tile)
        second_score = reinterpret(second & broadcast(~label_mask, keys), tile)
        first_score = reinterpret(first & broadcast(~label_mask, keys), tile)
        # The factor and `error` cover the rounding of the score from which the gap is measured.
        pruned_score = first_score * broadcast(lower_factor**2, tile) - error
        second_score = _minimum(pruned_score + broadcast(pruned_gap, tile), second_score)
        lower = sqrt(second_score - (error + error)) * broadcast(lower_factor, tile)
        lower = lower - lengths * broadcast(2 * relative_error, tile)
        store(labels, start, nearest)
        if len(margins):
            capped_lower = _minimum(look_up(diameters, labels, start) - upper, lower)
            store(margins, start, _maximum(capped_lower - upper, zero))
        mask = compare_less_mask(upper, lower) ^ _ALL_LANES_MASK
        undecided_count = _append_lanes(mask, start, row_count, undecided, undecided_count)
    return undecided_count


@jit_kernel
def project_points(
    values: Array,
    rows: Array,
    scale: Array,
    origin: Array,
    axes: Array,
    row_offsets: Array,
    tile: Array,
    projections: Array,
) -> None:
    """Write the coordinates along `axes`, then the squared norm, of the points of each tile.

    `projections` has shape (tiles, len(`axes`) + 1, `LANE_COUNT`).
    """
    for index in range(len(projections)):
        _load_tile(values, rows, index * LANE_COUNT, scale, origin, row_offsets, tile)
        _project_tile(axes, tile, projections[index])
        norms = _compute_squared_norms(tile, values.shape[1])
        store(projections[index], len(axes) * LANE_COUNT, norms)


@jit_kernel
def decrease_margins(
    row_count: int,
    labels: Array,
    new_labels: Array,
    decrements: Array,
    margins: Array,
    expired_rows: Array,
) -> int:
    """Subtract the decrement for each point's label from its margin.

    Writes the rows whose margin is no longer positive to `expired_rows`, and returns their count.
    Unless `new_labels` is empty, each label is then replaced by its entry.
    `labels` and `margins` are padded to a multiple of `LANE_COUNT`.
    """
    zero, factor, count = broadcast(0, margins), broadcast(_ROUND_DOWN_FACTOR, margins), 0
    for start in range(0, row_count, LANE_COUNT):
        decrement = look_up(decrements, labels, start)
        if len(new_labels):
            store(labels, start, look_up(new_labels, labels, start))
        margin = (load(margins, start, margins) - decrement) * factor
        store(margins, start, margin)
        mask = compare_less_mask(zero, margin) ^ _ALL_LANES_MASK
        count = _append_lanes(mask, start, row_count, expired_rows, count)
    return count


@jit_kernel
def store_labels(
    rows: Array, row_labels: Array, row_margins: Array, labels: Array, margins: Array
) -> int:
    """Write `row_labels` and `row_margins` to `rows` of `labels` and `margins`.

    Returns the number of labels that changed. That many leading entries of `rows` are replaced by
    their rows, and of `row_labels` by their previous labels.
    """
    count = np.uint64(0)
    for index in range(np.uint64(len(rows))):
        row, label = np.uint64(rows[index]), row_labels[index]
        previous_label = labels[row]
        labels[row], margins[row] = label, row_margins[index]
        rows[count], row_labels[count] = row, previous_label
        count += np.uint64(label != previous_label)
    return np.int64(count)  # type: ignore[return-value]
