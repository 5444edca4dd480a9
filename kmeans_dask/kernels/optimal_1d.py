"""Optimal k-means in one dimension, by dynamic programming.

Grønlund et al., "Fast exact k-means, k-medians and Bregman divergence clustering in 1D", 2017.
"""

import numpy as np

from kmeans_dask.kernels.jit import jit_kernel
from kmeans_dask.kernels.nearest import Array


@jit_kernel
def extend_partition(
    weights: Array,
    sums: Array,
    previous_scores: Array,
    previous_splits: Array,
    scores: Array,
    splits: Array,
) -> None:
    """Compute the best `scores` and `splits` for m + 1 intervals from those for m intervals.

    Entry i of each array covers the first i sorted values; `weights` and `sums` are prefix sums.
    A score is the total of sum^2 / weight over the intervals, so higher is better. `splits[i]` is
    the start of the last interval. It is monotonic in i, which allows divide and conquer, and in
    m, so `previous_splits` is a lower bound.
    """
    value_count = len(weights) - 1
    stride = 1
    while stride * 2 <= value_count:
        stride *= 2
    scores[0], splits[0] = -np.inf, 0
    while stride:
        for end in range(stride, value_count + 1, 2 * stride):
            max_split = (
                min(end - 1, splits[end + stride]) if end + stride <= value_count else end - 1
            )
            min_split = min(max(splits[end - stride], previous_splits[end]), max_split)
            best_score, best_split = -np.inf, np.uint64(max_split)
            for split in range(np.uint64(min_split), np.uint64(max_split + 1)):
                total = sums[end] - sums[split]
                score = previous_scores[split] + total * total / (weights[end] - weights[split])
                if score > best_score:
                    best_score, best_split = score, np.uint64(split)
            scores[end], splits[end] = best_score, best_split
        stride //= 2
