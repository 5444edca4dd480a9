"""The area of each class on a grid whose pixels differ in area, as they do in degrees."""

import dataclasses

import numpy as np

from kmeans_dask.core.pixels import Array, Window, get_relative_window, split_window

# Areas are summed as whole multiples of `PixelAreas.unit`, so the chunking cannot change them.
# The sum of one block is at most 2**52, which float64 represents exactly.
_UNITS_PER_PIXEL = 2**36
_BLOCK_SHAPE = (32, 2048)


@dataclasses.dataclass(frozen=True, eq=False)
class PixelAreas:
    """The area of a pixel, as a piecewise linear function of its distance from the equator."""

    positions: Array
    """Ascending values of `row * row_step + column * column_step`."""
    areas: Array
    """The area of a pixel at each of `positions`."""
    row_step: float
    column_step: float

    @property
    def unit(self) -> float:
        """The area in which the results of `sum_by_label` are counted."""
        return float(self.areas.max()) / _UNITS_PER_PIXEL

    def reverse_rows(self, height: int) -> PixelAreas:
        """Return the areas of the same image with its `height` rows in reverse order."""
        positions = self.positions - (height - 1) * self.row_step
        return dataclasses.replace(self, positions=positions, row_step=-self.row_step)

    def sum_by_label(self, labels: Array, window: Window, class_count: int) -> Array:
        """Return the area of each class in the `labels` of `window`, as Python integers."""
        totals, unit = np.zeros(class_count, object), self.unit
        for block in split_window(window, (*[1] * (len(window) - 2), *_BLOCK_SHAPE)):
            rows, columns = (np.arange(axis.start, axis.stop) for axis in block[-2:])
            positions = rows[:, None] * self.row_step
            if self.column_step:
                positions = positions + columns * self.column_step
            weights = np.rint(np.interp(positions, self.positions, self.areas) / unit)
            weights = np.broadcast_to(weights, (len(rows), len(columns)))
            block_labels = labels[get_relative_window(block, window)]
            sums = np.bincount(block_labels.ravel(), weights.ravel(), class_count)
            totals += sums[:class_count].astype(np.int64).astype(object)
        return totals
