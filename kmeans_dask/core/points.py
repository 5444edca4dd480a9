"""Optionally weighted points: the common representation of a chunk, a sample and a histogram."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array, MaskedChunk, Shape, Window, get_window_shape

UNWEIGHTED: Array = np.frombuffer(b"", np.uint32)
"""The empty weight array, which gives every point weight 1."""
_MIN_LONG_ROW_LENGTH = 32
_CACHE_LINE_BYTES = 64


class ChunkLocation(NamedTuple):
    """The position of a chunk. All pixels of a fit have a global index, in row-major order."""

    image_index: int
    page_index: int
    first_pixel_index: int
    """The global index of the page's first pixel."""
    page_shape: Shape
    window: Window

    def get_contiguous_runs(self) -> tuple[Array, int]:
        """Return the start of each run of consecutive global indices, and the runs' length."""
        window, page_shape = self.window, self.page_shape
        window_shape, axis, stride = get_window_shape(window), len(page_shape) - 1, 1
        # Trailing axes that the window spans completely merge into one run.
        while axis and window_shape[axis] == page_shape[axis]:
            stride, axis = stride * page_shape[axis], axis - 1
        run_starts = np.array([self.first_pixel_index + window[axis].start * stride])
        run_length = window_shape[axis] * stride
        for outer_axis in reversed(range(axis)):
            stride *= page_shape[outer_axis + 1]
            offsets = np.arange(window[outer_axis].start, window[outer_axis].stop) * stride
            run_starts = (offsets[:, None] + run_starts).ravel()
        return run_starts, run_length

    def find_offsets(self, pixel_indices: Array) -> Array:
        """Return each global index's offset in the flattened window, or -1 if it is outside."""
        run_starts, run_length = self.get_contiguous_runs()
        run_indices = np.searchsorted(run_starts, pixel_indices, side="right") - 1
        run_offsets = pixel_indices - run_starts[run_indices]
        is_inside = (run_indices >= 0) & (run_offsets < run_length)
        return np.where(is_inside, run_indices * run_length + run_offsets, -1)


@dataclass(frozen=True, eq=False)
class FeatureRange:
    """The minimum and the maximum of each feature."""

    low: Array
    high: Array

    def __add__(self, other: FeatureRange) -> FeatureRange:
        return FeatureRange(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


@dataclass(frozen=True, eq=False)
class Points:
    """Valid pixels as the rows of an array. Build them with `from_values` or `from_chunk`."""

    values: Array
    """Pixel values, of shape (n_points, n_bands)."""
    weights: Array
    """One weight for each point, or an empty array if all are 1."""
    features: Array
    """`values` in the feature space, where distances are computed."""
    location: ChunkLocation | None = None
    valid: Array | None = None
    """The validity mask of the flattened window, if nodata pixels were removed."""
    value_range: FeatureRange | None = None
    """The range of `values`, if the check for finite values has already computed it."""

    @classmethod
    def from_values(cls, values: Array, weights: Array = UNWEIGHTED) -> Points:
        """Return points whose features are `values`."""
        return cls(values, weights, values)

    @classmethod
    def from_chunk(
        cls, chunk: MaskedChunk, band_count: int, location: ChunkLocation | None = None
    ) -> Points:
        """Return the first `band_count` bands of the valid, finite pixels of `chunk`."""
        values = np.ascontiguousarray(chunk.values[..., :band_count]).reshape(-1, band_count)
        valid = None if chunk.valid is None else chunk.valid.ravel()
        checks_range = valid is None and values.dtype in (np.float32, np.float64)
        if checks_range and (value_range := compute_range(values, requires_finite=True)):
            return cls(values, UNWEIGHTED, values, location, value_range=value_range)
        if values.dtype.kind == "f" and (is_finite := _find_finite_rows(values)) is not None:
            valid = is_finite if valid is None else valid & is_finite
        if valid is None or valid.all():
            return cls(values, UNWEIGHTED, values, location)
        # Boolean indexing is several times faster on void scalars than on rows.
        packed_pixels = values.view(f"V{values[0].nbytes}")[:, 0]
        values = packed_pixels[valid].view(values.dtype).reshape(-1, band_count)
        return cls(values, UNWEIGHTED, values, location, valid)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def dense_weights(self) -> Array:
        """One weight for each point, even if the points are unweighted."""
        return self.weights if len(self.weights) else np.ones(len(self), np.uint32)

    def take(self, indices: Array) -> Points:
        """Return the points at `indices`, without a location."""
        weights = self.weights[indices] if len(self.weights) else UNWEIGHTED
        values = self.values.take(indices, axis=0)
        features = values if self.features is self.values else self.features.take(indices, axis=0)
        return Points(values, weights, features)

    def get_row_indices(self, offsets: Array) -> Array:
        """Return the row for each of `offsets` in the flattened window, or -1 for nodata."""
        if self.valid is None:
            return offsets
        return np.where(self.valid[offsets], np.cumsum(self.valid)[offsets] - 1, -1)


def compute_range(rows: Array, *, requires_finite: bool = False) -> FeatureRange | None:
    """Return each column's range without NaN, or None if `requires_finite` is not met."""
    # Imported here so that importing this module does not load numba.
    from kmeans_dask.kernels.simd import LANE_COUNT
    from kmeans_dask.kernels.sums import update_range

    dtype = np.float32 if rows.dtype == np.float32 else np.float64
    low, high = allocate_aligned((2, LANE_COUNT, rows.shape[1]), dtype)
    low[:], high[:] = np.inf, -np.inf
    if not update_range(as_kernel_input(rows), requires_finite, low, high):
        return None
    return FeatureRange(low.min(axis=0).astype(np.float64), high.max(axis=0).astype(np.float64))


def _find_finite_rows(values: Array) -> Array | None:
    """Return whether each row of `values` is finite, or None if a quick check finds all to be."""
    if values.shape[1] < _MIN_LONG_ROW_LENGTH and np.isfinite(values).all():
        return None
    # Zero times infinity or NaN is NaN. This is several times faster than `all(axis=1)`.
    is_finite: Array = np.einsum("ij,j->i", values, np.zeros(values.shape[1], values.dtype)) == 0
    return is_finite


def as_kernel_input(array: Array) -> Array:
    """Return `array` as read-only and C-contiguous, so that numba compiles only one signature."""
    flags = array.flags
    if flags.c_contiguous and not flags.writeable:
        return array
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def allocate_aligned(shape: Shape, dtype: type[np.generic]) -> Array:
    """Return zeros that start at a cache line, so that no vector load from them spans two."""
    size, itemsize = math.prod(shape), np.dtype(dtype).itemsize
    buffer = np.zeros(size + _CACHE_LINE_BYTES // itemsize, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // itemsize
    return buffer[start : start + size].reshape(shape)
