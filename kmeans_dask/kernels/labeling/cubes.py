"""Labels for 8-bit RGB pixels from a lookup table, filled lazily in 8 x 8 x 8 colour cubes.

Parameters shared with `nearest` are described there.
"""

import numpy as np

from kmeans_dask.kernels.counting import KEY_BATCH_SIZE, KEY_COUNT, deinterleave_bits, encode_keys
from kmeans_dask.kernels.jit import jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import BAND_STRIDE, Array, find_nearest_candidates, prune_centers
from kmeans_dask.kernels.simd import LANE_COUNT, broadcast, load, store

_BAND_COUNT, _CUBE_EDGE, _CUBE_KEY_BITS = 3, 8, 9
_KEYS_PER_CUBE = _CUBE_EDGE**_BAND_COUNT
CUBE_COUNT = KEY_COUNT // _KEYS_PER_CUBE
# Shape (band, key): the offset of each colour from the origin of its cube.
_COLOR_OFFSETS = np.array(
    [
        sum((np.arange(_KEYS_PER_CUBE) >> 3 * bit + band & 1) << bit for bit in range(3))
        for band in range(_BAND_COUNT)
    ],
    np.float32,
)


@jit_inline
def _label_cube(
    cube_index: int,
    centers: Array,
    n_clusters: int,
    scale: Array,
    l1: bool,
    bounds: Array,
    batch: Array,
    max_distances: Array,
    candidates: Array,
    table: Array,
) -> None:
    """Write the label of every colour in one cube to `table`."""
    first_key = cube_index * _KEYS_PER_CUBE
    for band in range(_BAND_COUNT):
        low = np.uint8(deinterleave_bits(np.uint32(first_key >> band)))
        bounds[band, 0], bounds[band, 1] = (
            low * scale[band],
            np.float32(low + _CUBE_EDGE - 1) * scale[band],
        )
    candidate_count = prune_centers(
        bounds, centers, n_clusters, l1, _BAND_COUNT, max_distances, candidates
    )
    for offset in range(0, _KEYS_PER_CUBE, LANE_COUNT):
        if candidate_count == 1:
            store(table, first_key + offset, broadcast(candidates[0], batch))
            continue
        for band in range(_BAND_COUNT):
            origin = broadcast(np.uint8(deinterleave_bits(np.uint32(first_key >> band))), batch)
            values = origin + load(_COLOR_OFFSETS, band * _KEYS_PER_CUBE + offset, batch)
            store(batch, band * BAND_STRIDE, values * broadcast(scale[band], batch))
        labels = find_nearest_candidates(
            batch, 0, centers, candidates, candidate_count, l1, _BAND_COUNT
        )
        store(table, first_key + offset, labels)


@jit_kernel
def label_by_cubes(
    pixels: Array,
    centers: Array,
    n_clusters: int,
    scale: Array,
    l1: bool,
    bounds: Array,
    batch: Array,
    max_distances: Array,
    candidates: Array,
    key_batch: Array,
    is_labeled: Array,
    table: Array,
    labels: Array,
) -> None:
    """Label flat `pixels`. `is_labeled` flags the cubes that `table` holds; pass it zeroed."""
    for start in range(0, len(labels), KEY_BATCH_SIZE):
        index, key_count = np.uint64(0), encode_keys(pixels, start, _BAND_COUNT, key_batch)
        while index < key_count:
            # Table hits have their own loop, so that its variables stay in registers.
            while index < key_count and is_labeled[np.uint32(key_batch[index] >> _CUBE_KEY_BITS)]:
                labels[np.uint64(start) + index] = table[key_batch[index]]
                index += np.uint64(1)
            if index < key_count:
                cube_index = key_batch[index] >> _CUBE_KEY_BITS
                _label_cube(
                    cube_index, centers, n_clusters, scale, l1,
                    bounds, batch, max_distances, candidates, table,
                )  # fmt: skip
                is_labeled[cube_index] = 1
