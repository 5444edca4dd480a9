"""Histograms and label lookup through a direct-address table of 24-bit keys.

A key interleaves the bits of up to three bytes (Morton order), so a colour cube is a contiguous
key range. Alpha is inverted and stored in the top byte, so the key of an opaque pixel is still a
valid table index. A single-band pixel is its own key. `pixels` is always flat and unsigned, and
the length of `static_bands` is its band count.
"""

import numpy as np

from kmeans_dask.kernels.jit import StaticLength, jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import Array
from kmeans_dask.kernels.simd import (
    LANE_COUNT,
    broadcast,
    compare_less_mask,
    count_trailing_zeros,
    load,
    store,
)

KEY_COUNT = 2**24
KEYS_PER_MARK = 64
"""Consecutive keys that share one dirty flag, which is set when any of them is counted."""
KEY_BATCH_SIZE = 1024
"""Keys encoded per batch. Encoding is a separate loop so that it vectorises."""
COUNTER_MAX = 255
"""The count that one overflow of a uint8 counter represents."""


@jit_inline
def _interleave_bits(byte: np.uint32) -> np.uint32:
    """Move bit i of `byte` to bit 3i."""
    byte = np.uint32((byte | byte << 8) & 0x00F00F)
    byte = np.uint32((byte | byte << 4) & 0x0C30C3)
    return np.uint32((byte | byte << 2) & 0x249249)


@jit_inline
def deinterleave_bits(key: np.uint32) -> np.uint32:
    """Move bit 3i of `key` to bit i."""
    key = np.uint32(key & 0x249249)
    key = np.uint32((key | key >> 2) & 0x0C30C3)
    key = np.uint32((key | key >> 4) & 0x00F00F)
    return np.uint32(key | key >> 8)


@jit_inline
def encode_keys(pixels: Array, start: int, band_count: int, keys: Array) -> np.uint64:
    """Write the keys of up to `KEY_BATCH_SIZE` pixels from index `start`; return their count."""
    key_count = np.uint64(min(KEY_BATCH_SIZE, len(pixels) // band_count - start))
    for index in range(key_count):
        offset = (np.uint64(start) + index) * np.uint64(band_count)
        key = (
            np.uint32(pixels[offset])
            if band_count == 1
            else _interleave_bits(np.uint32(pixels[offset]))
        )
        for band in range(1, min(band_count, 3)):
            key = np.uint32(
                key | _interleave_bits(np.uint32(pixels[offset + np.uint64(band)])) << band
            )
        if band_count > 3:
            key = np.uint32(key | (np.uint32(pixels[offset + np.uint64(3)]) ^ 255) << 24)
        keys[index] = key
    return key_count


@jit_inline
def _count_key(
    key: np.uint32,
    band_count: int,
    counters: Array,
    dirty_flags: Array,
    overflow_keys: Array,
    overflow_count: int,
) -> int:
    """Increment the counter of `key`, and return the new `overflow_count`."""
    if band_count > 3 and key >= KEY_COUNT:
        overflow_keys[overflow_count] = key
        return overflow_count + 1
    if not dirty_flags[key >> 6]:  # A load is cheaper than an unconditional store.
        dirty_flags[key >> 6] = 1
    count = counters[key]
    if count == COUNTER_MAX:
        overflow_keys[overflow_count], counters[key] = key, 1
        return overflow_count + 1
    counters[key] = count + 1
    return overflow_count


@jit_kernel
def count_keys(
    pixels: Array,
    static_bands: StaticLength,
    key_batch: Array,
    counters: Array,
    dirty_flags: Array,
    overflow_keys: Array,
) -> int:
    """Count the keys of `pixels`, and return the number of entries written to `overflow_keys`.

    `counters` is uint8, so that a photo's counters stay in the CPU cache. `overflow_keys` receives
    a key each time its counter overflows, and every key that is `KEY_COUNT` or greater.
    """
    band_count, overflow_count = len(static_bands), 0
    for start in range(0, len(pixels) // band_count, KEY_BATCH_SIZE):
        key_count = encode_keys(pixels, start, band_count, key_batch)
        # Adjacent pixels often share a counter. Interleaving four quarters of the batch breaks
        # the dependency chain between their increments.
        stride = key_count >> np.uint64(2)
        for i in range(stride):
            for index in (i, i + stride, i + stride + stride, i + stride + stride + stride):
                overflow_count = _count_key(
                    key_batch[index], band_count, counters, dirty_flags, overflow_keys,
                    overflow_count,
                )  # fmt: skip
        for i in range(stride << np.uint64(2), key_count):
            overflow_count = _count_key(
                key_batch[i], band_count, counters, dirty_flags, overflow_keys, overflow_count
            )
    return overflow_count


@jit_kernel
def extract_counts(
    counters: Array, dirty_flags: Array, prototype: Array, keys: Array, counts: Array
) -> int:
    """Write the non-zero counters to `keys` and `counts` in key order, and return their number.

    Resets `counters` and `dirty_flags` to zero. `prototype` is any float32 array.
    """
    key_count, zero = np.uint64(0), broadcast(0, prototype)
    for flag_offset in range(0, len(dirty_flags), LANE_COUNT):
        dirty_mask = compare_less_mask(zero, load(dirty_flags, flag_offset, prototype))
        store(dirty_flags, flag_offset, zero)
        while dirty_mask:
            first_key = (flag_offset + count_trailing_zeros(dirty_mask)) * KEYS_PER_MARK
            dirty_mask &= dirty_mask - 1
            key_mask = 0
            for offset in range(0, KEYS_PER_MARK, LANE_COUNT):
                key_mask |= (
                    compare_less_mask(zero, load(counters, first_key + offset, prototype)) << offset
                )
            while key_mask:
                key = np.uint64(first_key + count_trailing_zeros(key_mask))
                key_mask &= key_mask - 1
                keys[key_count], counts[key_count] = key, counters[key]
                key_count += np.uint64(1)
            for offset in range(0, KEYS_PER_MARK, LANE_COUNT):
                store(counters, first_key + offset, zero)
    return int(key_count)


@jit_kernel
def decode_keys(keys: Array, static_bands: StaticLength, pixels: Array) -> None:
    """Write the pixel value of each of `keys` to `pixels`."""
    band_count = len(static_bands)
    for index in range(np.uint64(len(keys))):
        key, offset = keys[index], index * np.uint64(band_count)
        for band in range(min(band_count, 3)):
            pixels[offset + np.uint64(band)] = (
                key if band_count == 1 else deinterleave_bits(np.uint32(key >> band))
            )
        if band_count > 3:
            pixels[offset + np.uint64(3)] = key >> 24 ^ 255


@jit_kernel
def lookup_labels(
    pixels: Array,
    static_bands: StaticLength,
    keys: Array,
    key_labels: Array,
    key_batch: Array,
    table: Array,
    labels: Array,
) -> None:
    """Label each pixel with the `key_labels` entry of its key, ignoring alpha.

    `table` is scratch space. The entries that were used are reset to zero.
    """
    band_count = len(static_bands)
    for index in range(np.uint64(len(keys))):
        table[keys[index]] = key_labels[index]
    for start in range(0, len(labels), KEY_BATCH_SIZE):
        for index in range(encode_keys(pixels, start, band_count, key_batch)):
            labels[np.uint64(start) + index] = table[np.uint32(key_batch[index] & (KEY_COUNT - 1))]
    for index in range(np.uint64(len(keys))):
        table[keys[index]] = 0


@jit_kernel
def merge_histograms(
    left_keys: Array,
    left_counts: Array,
    right_keys: Array,
    right_counts: Array,
    keys: Array,
    counts: Array,
) -> int:
    """Merge two sorted histograms into `keys` and `counts`, and return the merged length."""
    i = j = key_count = np.uint64(0)
    while i < len(left_keys) and j < len(right_keys):
        # Branchless, because the result of the comparison is unpredictable.
        left_step, right_step = (
            np.uint64(left_keys[i] <= right_keys[j]),
            np.uint64(right_keys[j] <= left_keys[i]),
        )
        keys[key_count] = min(left_keys[i], right_keys[j])
        counts[key_count] = left_counts[i] * left_step + right_counts[j] * right_step
        i, j, key_count = i + left_step, j + right_step, key_count + np.uint64(1)
    for index in range(i, np.uint64(len(left_keys))):
        keys[key_count], counts[key_count] = left_keys[index], left_counts[index]
        key_count += np.uint64(1)
    for index in range(j, np.uint64(len(right_keys))):
        keys[key_count], counts[key_count] = right_keys[index], right_counts[index]
        key_count += np.uint64(1)
    return int(key_count)
