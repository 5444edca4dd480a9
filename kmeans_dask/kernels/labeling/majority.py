"""Two implementations of the majority filter.

Both read labels that are padded with the no-data label `n_clusters`, which is never counted.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans_dask.kernels.jit import StaticLength, jit_inline, jit_kernel

BLOCK_HEIGHT, BLOCK_WIDTH = 32, 64
"""The block size of `filter_by_blocks`. The width includes the window's margins."""

# Above this many classes in a block, the sliding window is faster than one pass per class.
_MAX_CLASSES_PER_BLOCK = 160


@jit_kernel
def filter_by_blocks(
    padded: NDArray[np.uint16],
    n_clusters: int,
    static_window: StaticLength,
    block: NDArray[np.uint16],
    column_votes: NDArray[np.uint16],
    best_scores: NDArray[np.uint16],
    best_labels: NDArray[np.uint16],
    counts: NDArray[np.int32],
    classes: NDArray[np.uint16],
    is_listed: NDArray[np.bool_],
    output: NDArray[np.uint16],
) -> None:
    """Filter with a small window, in one vectorised pass per class over each flattened block."""
    size = len(static_window)
    for top in range(0, output.shape[0], BLOCK_HEIGHT):
        for left in range(0, output.shape[1], BLOCK_WIDTH - size + 1):
            source = padded[top : top + BLOCK_HEIGHT + size - 1, left : left + BLOCK_WIDTH]
            target = output[top : top + BLOCK_HEIGHT, left : left + BLOCK_WIDTH - size + 1]
            class_count = _copy_block(
                padded, top, left, source.shape, n_clusters, block, classes, is_listed
            )
            if class_count > _MAX_CLASSES_PER_BLOCK:
                filter_by_sliding_window(
                    source, n_clusters, size, counts, classes, is_listed, target
                )
                continue
            length = len(target) * BLOCK_WIDTH
            best_scores[:] = 0
            for label in classes[:class_count]:
                _count_votes(
                    block, length, label, static_window, column_votes, best_scores, best_labels
                )
            for y in range(len(target)):
                input_row, best_row = (
                    block[(y + size // 2) * BLOCK_WIDTH + size // 2 :],
                    best_labels[y * BLOCK_WIDTH :],
                )
                output_row = output[top + y][left:]
                for x in range(target.shape[1]):
                    label, best_label = input_row[x], best_row[x]
                    output_row[x] = label if label == n_clusters else best_label


@jit_inline
def _copy_block(
    padded: Any,
    top: int,
    left: int,
    shape: Any,
    n_clusters: int,
    block: Any,
    classes: Any,
    is_listed: Any,
) -> int:
    """Copy a region of `padded` to `block`, list its `classes`, and return their count."""
    class_count, is_listed[n_clusters] = 0, True
    for y in range(shape[0]):
        source, target = padded[top + y][left:], block[y * BLOCK_WIDTH :]
        for x in range(shape[1]):
            label = target[x] = source[x]
            if not is_listed[label]:
                is_listed[label], classes[class_count] = True, label
                class_count += 1
    for label in classes[:class_count]:
        is_listed[label] = False
    return class_count


@jit_inline
def _count_votes(
    block: Any,
    length: int,
    label: Any,
    static_window: StaticLength,
    column_votes: Any,
    best_scores: Any,
    best_labels: Any,
) -> None:
    """Count `label` in every window of `block`, and update `best_scores` and `best_labels`."""
    size = len(static_window)
    for i in range(length):
        votes = np.uint16(0)
        for dy in range(size):
            votes = np.uint16(votes + (block[i + dy * BLOCK_WIDTH] == label))
        column_votes[i] = votes
    for i in range(length):
        votes = np.uint16(0)
        for dx in range(size):
            votes = np.uint16(votes + column_votes[i + dx])
        # The class of the central pixel gets an extra half vote, which only breaks ties.
        score = np.uint16(2 * votes + (block[i + size // 2 * (BLOCK_WIDTH + 1)] == label))
        best_score, best_label = best_scores[i], best_labels[i]
        is_better = (score > best_score) | ((score == best_score) & (label < best_label))
        best_scores[i], best_labels[i] = max(score, best_score), label if is_better else best_label


@jit_kernel
def filter_by_sliding_window(
    padded: NDArray[np.uint16],
    n_clusters: int,
    size: int,
    counts: NDArray[np.int32],
    classes: NDArray[np.uint16],
    is_listed: NDArray[np.bool_],
    output: NDArray[np.uint16],
) -> None:
    """Filter with any window, updating its histogram per column (Huang, Yang and Tang, 1979).

    For every class, `counts` and `is_listed` are zero on entry and on exit. `classes` lists every
    class in the window, and may still list classes whose count has dropped to zero.
    """
    for y in range(output.shape[0]):
        class_count, best_score, is_listed[n_clusters], counts[n_clusters] = 0, 0, True, -(1 << 30)
        for x in range(padded.shape[1]):
            for row in range(y, y + size):
                label = padded[row, x]
                if x >= size:
                    counts[padded[row, x - size]] -= 1
                counts[label] += 1
                if not is_listed[label]:
                    is_listed[label], classes[class_count] = True, label
                    class_count += 1
            for row in range(y, y + size):
                best_score = max(best_score, _pack_score(counts, padded[row, x]))
            if x < size - 1:
                continue
            result = padded[y + size // 2, x - size // 2]
            if result != n_clusters and 2 * counts[result] < size * size:
                if best_score != _pack_score(counts, _unpack_label(best_score)):  # Stale score.
                    class_count, best_score = _rescan_classes(
                        counts, classes, class_count, is_listed
                    )
                result = (
                    result
                    if counts[result] == counts[_unpack_label(best_score)]
                    else _unpack_label(best_score)
                )
            output[y, x - size + 1] = result
        for label in classes[:class_count]:
            counts[label], is_listed[label] = 0, False


@jit_inline
def _rescan_classes(counts: Any, classes: Any, class_count: int, is_listed: Any) -> tuple[int, int]:
    """Remove `classes` whose count is zero; return the new class count and the best score."""
    remaining_count, best_score = 0, 0
    for label in classes[:class_count]:
        classes[remaining_count], is_listed[label] = label, counts[label] > 0
        remaining_count += is_listed[label]
        best_score = max(best_score, _pack_score(counts, label))
    return remaining_count, best_score


@jit_inline
def _pack_score(counts: Any, label: Any) -> Any:
    """Return an integer that is largest for the highest count, and then for the lowest label."""
    return np.int64(counts[label]) << 16 | 0xFFFF - np.int64(label)


@jit_inline
def _unpack_label(score: int) -> Any:
    return np.uint16(0xFFFF - (score & 0xFFFF))
