"""The majority filter, which removes speckle from a label image."""

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.kernels.jit import make_static_length
from kmeans_dask.kernels.labeling.majority import (
    BLOCK_HEIGHT,
    BLOCK_WIDTH,
    filter_by_blocks,
    filter_by_sliding_window,
)


def apply_majority_filter(labels: Array, n_clusters: int, size: int) -> Array:
    """Return, as uint16, the mode of the `size` x `size` window around each of the 2-D `labels`.

    The label `n_clusters` means nodata: it is neither counted nor changed. In a tie, a pixel keeps
    its label if that is one of the modes, and otherwise takes the lowest mode.
    """
    padded = np.pad(np.ascontiguousarray(labels, np.uint16), size // 2, constant_values=n_clusters)
    result = np.empty(labels.shape, np.uint16)
    vote_buffers = (
        np.zeros(n_clusters + 1, np.int32),
        np.empty(n_clusters + 1, np.uint16),
        np.zeros(n_clusters + 1, np.bool_),
    )
    if static_size := make_static_length(size):
        block, column_counts, max_counts, modes = np.zeros(
            (4, (BLOCK_HEIGHT + size) * BLOCK_WIDTH), np.uint16
        )
        block_buffers = block, column_counts, max_counts, modes
        filter_by_blocks(padded, n_clusters, static_size, *block_buffers, *vote_buffers, result)
    else:
        filter_by_sliding_window(padded, n_clusters, size, *vote_buffers, result)
    return result
