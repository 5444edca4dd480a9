"""Reduction of a histogram to weighted colour cubes, which are much cheaper to cluster."""

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points, as_kernel_input
from kmeans_dask.kernels.initialization import compute_cube_weights, compute_segment_means

# The squared edge length of the smallest cube that contains two Morton keys, indexed by the bit
# length of their XOR. Three key bits double the edge.
_SQUARED_EDGE_LENGTHS = (4 ** (np.arange(34) / 3)).astype(np.float32)
_UNIFORM_CUBES_PER_OUTPUT_CUBE = 6
_RANK_SAMPLE_SIZE = 4096


def aggregate_color_cubes(keys: Array, points: Points, target_count: int) -> Points:
    """Return about `target_count` weighted means of `points`, whose Morton `keys` are sorted.

    Cubes are smaller where the pixel density is higher.
    """
    uniform_count = _UNIFORM_CUBES_PER_OUTPUT_CUBE * target_count
    if len(keys) > 3 * uniform_count:
        # Reduce to cubes of one size first: weighting every pair of adjacent keys in a long
        # histogram would take longer than the rest of the initialization.
        key_xors = keys[1:] ^ keys[:-1]
        min_xor = 1 << int(_estimate_nth_largest(key_xors, uniform_count)).bit_length() - 1
        split_rows = np.flatnonzero(key_xors >= min_xor)
        keys, points = keys[np.append(0, split_rows + 1)], _merge_segments(points, split_rows)
    if len(keys) <= target_count:
        return points
    key_xors, cube_weights = keys[1:] ^ keys[:-1], np.empty(len(keys) - 1, np.float32)
    cumulative_weights = np.append(0, np.cumsum(points.weights, dtype=np.float64))
    compute_cube_weights(key_xors, cumulative_weights, np.empty(len(keys), np.int64), cube_weights)
    merge_costs = cube_weights * _SQUARED_EDGE_LENGTHS[np.frexp(key_xors.astype(np.float32))[1]]
    min_cost = _estimate_nth_largest(merge_costs, target_count)
    return _merge_segments(points, np.flatnonzero(merge_costs >= min_cost))


def _estimate_nth_largest(values: Array, rank: int) -> float:
    """Estimate the `rank`-th largest of `values` from a strided sample."""
    stride = len(values) // _RANK_SAMPLE_SIZE | 1
    return float(np.sort(values[::stride])[-max(rank // stride, 1)])


def _merge_segments(points: Points, split_rows: Array) -> Points:
    """Split `points` after each of `split_rows`, and return the weighted mean of each segment."""
    starts = np.append(0, split_rows + 1)
    table = np.empty((len(starts), points.features.shape[1] + 1))
    features, weights = as_kernel_input(points.features), as_kernel_input(points.weights)
    compute_segment_means(features, weights, starts, table)
    return Points.from_values(table[:, :-1], table[:, -1])
