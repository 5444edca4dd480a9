"""The sieve filter, which merges the 4-connected regions of under `min_size` pixels.

The smallest region takes the label with which it shares the longest border, until no small region
has a neighbour. Over a whole image that is not local: one merge can decide the next, along a chain
of any length. So the rule is applied in *zones* that depend only on `min_size`, and a region that
touches a zone's boundary is left to another zone. With a grid of square cells, and a margin of
`min_size + 1` pixels, the zones are, in order:

1. Corners: the squares within the margin of two grid lines.
2. Edges: the bands within the margin of one grid line. They are mitred at the corners, so that
   they are disjoint.
3. Cells.

The height and width of a small region sum to at most `min_size`, so the region and its neighbours
fit in one zone. Regions only grow, so none that is small and has a neighbour survives all zones.
A cell depends only on its edges and corners, which bounds the halo by the margin.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from kmeans_dask.core.pixels import Array, Shape, Window, expand_window, get_window_shape

_MIN_CELL_SIZE = 256
_MAX_PREFERRED_CELL_SIZE = 2048
MAX_CHUNKED_MIN_SIZE = 2000
"""Above this `min_size`, a cell and its halo exceed 8,192 x 8,192 pixels."""
MAX_UNCHUNKED_PIXELS = 1 << 25
"""A plane up to this size fits in memory whole, and so has no limit on `min_size`."""


@dataclasses.dataclass(frozen=True)
class Sieve:
    """The filter for one `min_size`. Each plane of the last two axes is filtered separately."""

    min_size: int

    @property
    def cell_size(self) -> int:
        """The spacing of the grid. A window of whole cells has the smallest halo."""
        preferred_size = min(max(4 * self._margin, _MIN_CELL_SIZE), _MAX_PREFERRED_CELL_SIZE)
        return 1 << (max(preferred_size, 2 * self._margin) - 1).bit_length()

    @property
    def _margin(self) -> int:
        return self.min_size + 1

    def get_halo_window(self, window: Window, shape: Shape) -> Window:
        """Return the window on which the result in `window` depends, in an image of `shape`."""
        step = self.cell_size
        cells = (
            slice(axis.start // step * step, -(-axis.stop // step) * step) for axis in window[-2:]
        )
        # With one more pixel, a zone reaches the end of the halo only where the image ends.
        return expand_window((*window[:-2], *cells), self._margin + 1, shape)

    def filter_plane(self, labels: Array, halo_window: Window, window: Window, nodata: int) -> None:
        """Filter in place the 2-D `labels` of `halo_window`, as far as `window` requires."""
        from kmeans_dask.kernels.labeling.sieve import (
            OUTSIDE,
            RUN_DTYPE,
            find_regions,
            merge_regions,
        )

        rows, columns = (
            _GridAxis(halo_window[axis], window[axis], self.cell_size, self._margin)
            for axis in (-2, -1)
        )
        min_size = min(self.min_size, labels.size + 1)
        max_area = np.prod(np.minimum(labels.shape, self.cell_size) + 2)
        run_indices, roots = np.empty((2, max_area), np.uint32)
        runs = np.empty(max_area, RUN_DTYPE)
        votes, neighbors = np.zeros(nodata + 1, np.uint32), np.empty(4 * min_size, np.uint32)
        for zone, is_excluded in _iter_zones(rows, columns):
            block = np.full(np.add(get_window_shape(zone), 2), OUTSIDE, np.int32)
            for sides, axis, length in zip((block, block.T), zone, labels.shape, strict=True):
                sides[0] = OUTSIDE if axis.start else nodata
                sides[-1] = OUTSIDE if axis.stop < length else nodata
            interior = block[1:-1, 1:-1]
            interior[...] = labels[zone]
            if is_excluded is not None:
                np.copyto(interior, OUTSIDE, where=is_excluded)
            arguments = block.ravel(), len(block.T), nodata, min_size, run_indices, runs
            if root_count := find_regions(*arguments, roots):
                merge_regions(*arguments, roots[:root_count], votes, neighbors)
                is_included = True if is_excluded is None else ~is_excluded
                np.copyto(labels[zone], interior, "unsafe", where=is_included)


class _GridAxis:
    """The grid along one axis, as far as it affects `span`, in the coordinates of `halo`."""

    def __init__(self, halo: slice, span: slice, cell_size: int, margin: int) -> None:
        length, first_cell = halo.stop - halo.start, span.start - span.start % cell_size
        bounds = range(first_cell - halo.start, span.stop + cell_size - halo.start, cell_size)
        lines = [bound for bound in bounds if 0 < bound < length]
        self.bands = [slice(line - margin, min(line + margin, length)) for line in lines]
        """The spans within `margin` of each grid line."""
        self.cells = [slice(start, min(start + cell_size, length)) for start in bounds[:-1]]
        self.distances = np.full(length, margin, np.int32)
        """The number of pixels between each pixel and the nearest grid line, up to `margin`."""
        for line, band in zip(lines, self.bands, strict=True):
            offsets = np.arange(band.start, band.stop) - line
            self.distances[band] = np.maximum(offsets, -1 - offsets)


def _iter_zones(rows: _GridAxis, columns: _GridAxis) -> Iterator[tuple[Window, Array | None]]:
    """Yield the bounding box of each zone, and a mask of the pixels that it excludes, if any."""
    for zone in itertools.product(rows.bands, columns.bands):
        yield zone, None
    for y, x in itertools.product(rows.bands, columns.cells):
        yield (y, x), rows.distances[y, None] >= columns.distances[x]
    for y, x in itertools.product(rows.cells, columns.bands):
        yield (y, x), rows.distances[y, None] <= columns.distances[x]
    for zone in itertools.product(rows.cells, columns.cells):
        yield zone, None
