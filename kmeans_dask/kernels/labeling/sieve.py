"""Merging of small 4-connected regions, by union-find on the horizontal runs of a label image.

`labels` is a flat int32 image whose outermost pixels are `OUTSIDE` or `nodata`. `run_indices` maps
each of its pixels to an item of `runs`. The root of a region is its first run. Indices are cast to
unsigned integers, which need no check for wraparound.
"""

from typing import Any

import numpy as np

from kmeans_dask.kernels.jit import jit_inline, jit_kernel
from kmeans_dask.kernels.nearest import Array

OUTSIDE = -1
"""The label of a pixel that belongs to another zone. A region next to one keeps its label."""
RUN_DTYPE = np.dtype(
    [(name, np.uint32) for name in ("start", "stop", "parent", "next", "area")], align=True
)
"""`next` links a region's runs in a circle. A root's `area` is `min_size` if its label is final."""


@jit_inline
def _to_signed(index: Any) -> Any:
    return np.int64(index)


@jit_inline
def _find_root(runs: Array, run: Any) -> Any:
    while runs[run].parent != run:
        runs[run].parent = runs[runs[run].parent].parent
        run = runs[run].parent
    return run


@jit_inline
def _join_regions(runs: Array, first_run: Any, second_run: Any, min_size: int) -> None:
    first_root, second_root = _find_root(runs, first_run), _find_root(runs, second_run)
    if first_root != second_root:
        root, child = runs[min(first_root, second_root)], runs[max(first_root, second_root)]
        child.parent = root.parent
        root.area = min(np.int64(root.area) + np.int64(child.area), min_size)
        root.next, child.next = child.next, root.next


@jit_kernel
def find_regions(
    labels: Array,
    width: int,
    nodata: int,
    min_size: int,
    run_indices: Array,
    runs: Array,
    roots: Array,
) -> int:
    """Fill `run_indices` and `runs`, list the small regions in `roots`, and return their count."""
    run_count, pixel = 0, width
    while pixel < len(labels) - width:
        start, label = pixel, labels[np.uint64(pixel)]
        if label in (OUTSIDE, nodata):
            pixel += 1
            continue
        run, neighbor_bits = np.uint32(run_count), labels[np.uint64(start - 1)]
        while labels[np.uint64(pixel)] == label:
            run_indices[np.uint64(pixel)] = run
            neighbor_bits |= labels[np.uint64(pixel - width)] | labels[np.uint64(pixel + width)]
            pixel += 1
        is_on_boundary = (neighbor_bits | labels[np.uint64(pixel)]) == OUTSIDE
        record = runs[run]
        record.start, record.stop, record.parent, record.next = start, pixel, run, run
        record.area = min_size if is_on_boundary else min(pixel - start, min_size)
        above = start - width
        while above < pixel - width:
            if labels[np.uint64(above)] == label:
                above_run = run_indices[np.uint64(above)]
                _join_regions(runs, run, above_run, min_size)
                above = _to_signed(runs[above_run].stop)
            above += 1
        run_count += 1
    root_count = 0
    for index in range(run_count):
        roots[root_count] = index
        root_count += (runs[index].parent == index) & (runs[index].area < min_size)
    return root_count


@jit_inline
def _list_neighbors(
    labels: Array, width: int, nodata: int, runs: Array, root: Any, neighbors: Array
) -> int:
    """List the pixel beyond each edge of a region's border, and return the count."""
    label, count, run = labels[runs[root].start], 0, root
    while True:
        start, stop = _to_signed(runs[run].start), _to_signed(runs[run].stop)
        for pixel in range(start, stop):
            for neighbor in (pixel - width, pixel + width):
                neighbor_label = labels[np.uint64(neighbor)]
                neighbors[np.uint64(count)] = neighbor
                count += (neighbor_label != label) & (neighbor_label != nodata)
        for neighbor in (start - 1, stop):
            neighbor_label = labels[np.uint64(neighbor)]
            neighbors[np.uint64(count)] = neighbor
            count += (neighbor_label != label) & (neighbor_label != nodata)
        run = runs[run].next
        if run == root:
            return count


@jit_inline
def _choose_label(labels: Array, neighbors: Array, votes: Array) -> Any:
    """Return the most frequent label among the `neighbors`."""
    for neighbor in neighbors:
        votes[np.uint32(labels[neighbor])] += 1
    # A tie goes to the first neighbour. The lowest label would inflate the area of dark classes.
    best_score = np.int64(0)
    for neighbor in neighbors:
        vote_count = np.int64(votes[np.uint32(labels[neighbor])])
        best_score = max(best_score, (vote_count << 32) - np.int64(neighbor))
    for neighbor in neighbors:
        votes[np.uint32(labels[neighbor])] = 0
    return labels[np.uint32(-best_score)]


@jit_inline
def _fill_region(labels: Array, runs: Array, root: Any, label: int) -> None:
    run = root
    while True:
        for pixel in range(_to_signed(runs[run].start), _to_signed(runs[run].stop)):
            labels[np.uint64(pixel)] = label
        run = runs[run].next
        if run == root:
            return


@jit_kernel
def merge_regions(
    labels: Array,
    width: int,
    nodata: int,
    min_size: int,
    run_indices: Array,
    runs: Array,
    roots: Array,
    votes: Array,
    neighbors: Array,
) -> None:
    """Merge the small regions that `find_regions` listed in `roots`, by size and then by root.

    `votes` has a zero for each label, and `neighbors` has `4 * min_size` items.
    """
    # At most `len(labels) / size` roots remain, so the scans take O(log(min_size)) per pixel.
    root_count = len(roots)
    for size in range(1, min_size):
        pending_count = 0
        for root in roots[:root_count]:
            record, count = runs[root], 0
            if (record.parent == root) & (record.area == size):
                count = _list_neighbors(labels, width, nodata, runs, root, neighbors)
            if count:
                label = _choose_label(labels, neighbors[:count], votes)
                _fill_region(labels, runs, root, label)
                for neighbor in neighbors[:count]:
                    if labels[neighbor] == label:
                        _join_regions(runs, root, run_indices[neighbor], min_size)
            roots[np.uint64(pending_count)] = root
            is_small = (size < record.area) & (record.area < min_size)
            pending_count += (record.parent == root) & is_small
        root_count = pending_count
        if not root_count:
            return
