"""Hash-based kernels: unique rows, and random draws that depend only on the pixel index."""

import numpy as np

from kmeans_dask.kernels.jit import jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import Array

_HASHED_BAND_COUNT = 8


@jit_kernel
def count_unique_rows(
    values: Array, weights: Array, slots: Array, row_indices: Array, counts: Array
) -> int:
    """Write the index and total weight of each unique row to `row_indices` and `counts`.

    Returns the number of unique rows, or -1 if it exceeds `len(row_indices)`. `slots` is a zeroed
    open-addressing hash table whose length is a power of two greater than `len(row_indices)`.
    """
    unique_count = 0
    for row in range(len(values)):
        row_hash = np.uint64(0)
        for band in range(values.shape[1]):
            # Adding 0.0 normalises -0.0, so that both zeros have the same hash.
            row_hash = _mix_bits(row_hash ^ np.float64(values[row, band] + 0.0).view(np.uint64))
        slot = np.int64(row_hash >> np.uint64(1))
        while True:
            slot = (slot + 1) & (len(slots) - 1)
            if slots[slot] == 0:
                if unique_count == len(row_indices):
                    return -1
                row_indices[unique_count] = row
                unique_count += 1
                slots[slot] = unique_count
            is_equal, other_row = True, row_indices[slots[slot] - 1]
            for band in range(values.shape[1] if other_row != row else 0):
                is_equal &= values[row, band] == values[other_row, band]
            if is_equal:
                counts[slots[slot] - 1] += weights[row] if len(weights) else 1
                break
    return unique_count


@jit_kernel
def count_distinct_hashes(values: Array, limit: int, bitmap: Array) -> int:
    """Return a lower bound on the number of unique rows, stopping once it exceeds `limit`.

    Only the middle bands are hashed. `bitmap` is zeroed, and its length is a power of two.
    """
    first_band = max(values.shape[1] - _HASHED_BAND_COUNT, 0) // 2
    stop_band = min(first_band + _HASHED_BAND_COUNT, values.shape[1])
    count = 0
    for row in range(np.uint64(len(values))):
        row_hash = np.uint64(0)
        for band in range(np.uint64(first_band), np.uint64(stop_band)):
            bits = np.float32(values[row, band] + np.float32(0)).view(np.uint32)
            row_hash = row_hash * np.uint64(0x9E3779B97F4A7C15) + np.uint64(bits)
        row_hash = _mix_bits(row_hash)
        index, bit = row_hash >> np.uint64(3) & np.uint64(len(bitmap) - 1), np.int64(row_hash) & 7
        count += 1 - (bitmap[index] >> bit & 1)
        bitmap[index] |= 1 << bit
        if count > limit:
            break
    return count


@jit_inline
def _mix_bits(value: np.uint64) -> np.uint64:
    """Hash `value` with the SplitMix64 finaliser (Steele, Lea and Flood, 2014)."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


@jit_kernel
def assign_partition_labels(row_starts: Array, n_clusters: int, seed: int, labels: Array) -> None:
    """Label pixels by a hash of their global index, or by index % `n_clusters` if `seed` < 0.

    `row_starts` holds the global index of the first pixel of each row of `labels`.
    """
    seed_hash = _mix_bits(np.uint64(seed))
    for row in range(len(labels)):
        label = row_starts[row] % n_clusters
        for column in range(labels.shape[1]):
            if seed < 0:
                labels[row, column] = label
                label = label + 1 if label + 1 < n_clusters else 0
            else:
                bits = _mix_bits(seed_hash + np.uint64(row_starts[row] + column)) >> np.uint64(32)
                labels[row, column] = bits * np.uint64(n_clusters) >> np.uint64(32)


@jit_kernel
def sample_pixel_indices(
    row_starts: Array,
    row_length: int,
    stride: int,
    seed: int,
    local_indices: Array,
    global_indices: Array,
) -> int:
    """Draw one pixel from every `stride` consecutive global indices (stratified sampling).

    Writes the indices of the drawn pixels that lie in the rows at `row_starts`, and returns their
    count.
    """
    sample_count, seed_hash = 0, _mix_bits(np.uint64(seed))
    for row in range(len(row_starts)):
        start = row_starts[row]
        for stratum in range(start // stride, (start + row_length - 1) // stride + 1):
            offset = _mix_bits(seed_hash + np.uint64(stratum)) % np.uint64(stride)
            index = stratum * stride + np.int64(offset)
            if start <= index < start + row_length:
                local_indices[sample_count], global_indices[sample_count] = (
                    row * row_length + index - start,
                    index,
                )
                sample_count += 1
    return sample_count
