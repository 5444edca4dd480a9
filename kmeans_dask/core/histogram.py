"""Exact histograms: the distinct pixel values and their counts."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.core.points import Points, as_kernel_input
from kmeans_dask.kernels import counting
from kmeans_dask.kernels.counting import COUNTER_MAX, KEY_BATCH_SIZE, KEY_COUNT, KEYS_PER_MARK
from kmeans_dask.kernels.hashing import count_distinct_hashes, count_unique_rows
from kmeans_dask.kernels.jit import StaticLength, make_static_length
from kmeans_dask.kernels.simd import FLOAT32_PROTOTYPE

type _KeyBuffers = tuple[Array, Array, Array]
"""A table that is indexed by key, its dirty flags, and space for one batch of keys."""

_BUFFER_POOL: dict[type, list[_KeyBuffers]] = defaultdict(list)


def supports_packed_keys(pixel_format: PixelFormat) -> bool:
    """Return whether a pixel packs into an integer key: at most 24 bits, plus 8 bits of alpha."""
    byte_count = pixel_format.bytes_per_pixel
    return byte_count <= 2 or (
        pixel_format.dtype == "uint8" and byte_count - pixel_format.alpha <= 3
    )


@dataclasses.dataclass(frozen=True)
class HistogramOverflow:
    """The partial result when the number of distinct values exceeds `max_size`."""

    def __add__(self, other: object) -> HistogramOverflow:
        return self

    __radd__ = __add__


@dataclasses.dataclass(frozen=True, eq=False)
class KeyHistogram:
    """A histogram of packed keys, in ascending order.

    A key interleaves the bits of the bands (Morton order), so the keys of a colour cube are
    contiguous. Keys from `KEY_COUNT` upwards belong to translucent RGBA pixels.
    """

    keys: Array
    counts: Array
    pixel_count: int
    block_function: ComputeHistogram

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: KeyHistogram | HistogramOverflow) -> KeyHistogram | HistogramOverflow:
        if isinstance(other, HistogramOverflow):
            return other
        pixel_count, capacity = self.pixel_count + other.pixel_count, len(self) + len(other)
        dtype = np.uint32 if pixel_count < 2**32 else np.int64
        keys, counts = np.empty(capacity, np.uint32), np.empty(capacity, dtype)
        operands = (
            as_kernel_input(array)
            for histogram in (self, other)
            for array in (histogram.keys, histogram.counts.astype(dtype, copy=False))
        )
        size = counting.merge_histograms(*operands, keys, counts)  # type: ignore[call-arg]
        if size > self.block_function.max_size:
            return HistogramOverflow()
        return KeyHistogram(keys[:size], counts[:size], pixel_count, self.block_function)

    def to_points(self) -> Points:
        """Return the distinct values in key order, weighted by their counts."""
        pixel_format = self.block_function.pixel_format
        values = np.empty((len(self), pixel_format.bands), pixel_format.dtype)
        samples = values.view(f"u{values.itemsize}").ravel()
        static_band_count = make_static_length(pixel_format.bands)
        counting.decode_keys(as_kernel_input(self.keys), static_band_count, samples)
        return Points.from_values(values, self.counts)

    def map_labels_to_pixels(self, labels: Array, values: Array) -> Array:
        """Return a label for each of the counted `values`, given the `labels` of the keys."""
        pixel_labels = np.empty(len(values), np.uint16)
        table_key_count = np.searchsorted(self.keys, np.uint32(KEY_COUNT))
        keys = as_kernel_input(self.keys[:table_key_count])
        label_dtype = np.uint8 if labels.max(initial=0) < 256 else np.uint16
        with _borrow_key_buffers(label_dtype) as (table, _, key_batch):
            counting.lookup_labels(
                *_flatten_samples(values), keys, labels, key_batch, table, pixel_labels
            )
        if table_key_count < len(self):
            # Translucent pixels are outside the table, so they are found by binary search.
            translucent_rows = np.flatnonzero(values[:, 3] != 255)
            packed_colors = self.to_points().values[table_key_count:].view(np.uint32).ravel()
            order = np.argsort(packed_colors)
            packed_pixels = values.view(np.uint32)[translucent_rows, 0]
            indices = np.searchsorted(packed_colors[order], packed_pixels)
            pixel_labels[translucent_rows] = labels[table_key_count:][order[indices]]
        return pixel_labels


@dataclasses.dataclass(frozen=True, eq=False)
class HashHistogram:
    """An unordered histogram of values of any dtype and band count."""

    values: Array
    counts: Array
    block_function: ComputeHistogram

    def __len__(self) -> int:
        return len(self.values)

    def __add__(
        self, other: HashHistogram | HistogramOverflow
    ) -> HashHistogram | HistogramOverflow:
        if isinstance(other, HistogramOverflow):
            return other
        return self.block_function.count_by_hashing(
            np.concatenate([self.values, other.values]), np.concatenate([self.counts, other.counts])
        )

    def to_points(self) -> Points:
        """Return the distinct values in lexicographic order, weighted by their counts."""
        # `lexsort` sorts once per band, so it gets only the rows that are tied in the first band.
        order = np.argsort(self.values[:, 0])
        first_band = self.values[order, 0]
        equals_previous = np.zeros(len(order) + 1, bool)
        equals_previous[1:-1] = first_band[1:] == first_band[:-1]
        is_tied = equals_previous[1:] | equals_previous[:-1]
        tied_rows = order[is_tied]
        order[is_tied] = tied_rows[np.lexsort(self.values[tied_rows].T[::-1])]
        return Points.from_values(self.values[order], self.counts[order])


Histogram = KeyHistogram | HashHistogram


@dataclasses.dataclass(frozen=True)
class ComputeHistogram:
    """The block function for a histogram of at most `max_size` distinct values."""

    pixel_format: PixelFormat
    max_size: int

    def __call__(self, points: Points) -> Histogram | HistogramOverflow:
        if supports_packed_keys(self.pixel_format) and not len(points.weights):
            return self._count_by_keys(points.values)
        if self._is_certain_to_overflow(points.values):
            return HistogramOverflow()
        return self.count_by_hashing(points.values, points.weights)

    def _is_certain_to_overflow(self, values: Array) -> bool:
        """Return whether a cheap lower bound on the distinct `values` exceeds `max_size`."""
        if len(values) <= self.max_size:
            return False
        bitmap = np.zeros(1 << self.max_size.bit_length(), np.uint8)
        first_rows = as_kernel_input(values[: 2 * self.max_size + 1])
        return count_distinct_hashes(first_rows, self.max_size, bitmap) > self.max_size

    def count_by_hashing(self, values: Array, weights: Array) -> HashHistogram | HistogramOverflow:
        """Sum the `weights` of equal rows of `values` in a hash table."""
        capacity = min(self.max_size, len(values))
        hash_table = np.zeros(2 << capacity.bit_length(), np.uint32)
        row_indices = np.empty(capacity, np.int64)
        counts = np.zeros(capacity, np.float64 if weights.dtype.kind == "f" else np.int64)
        size = count_unique_rows(
            as_kernel_input(values), as_kernel_input(weights), hash_table, row_indices, counts
        )
        if size < 0:
            return HistogramOverflow()
        return HashHistogram(values[row_indices[:size]], counts[:size], self)

    def _count_by_keys(self, values: Array) -> KeyHistogram | HistogramOverflow:
        pixel_count, (samples, static_band_count) = len(values), _flatten_samples(values)
        # This lists a key each time that its 8-bit counter overflows, and each translucent pixel.
        overflow_capacity = pixel_count if values.shape[1] > 3 else pixel_count // COUNTER_MAX
        overflow_keys = np.empty(overflow_capacity, np.uint32)
        keys, counts = np.empty((2, min(pixel_count, KEY_COUNT)), np.uint32)
        with _borrow_key_buffers(np.uint8) as (counters, dirty_flags, key_batch):
            overflow_count = counting.count_keys(
                samples, static_band_count, key_batch, counters, dirty_flags, overflow_keys
            )
            size = counting.extract_counts(counters, dirty_flags, FLOAT32_PROTOTYPE, keys, counts)
        keys, counts = keys[:size], counts[:size]
        overflow_keys = np.sort(overflow_keys[:overflow_count])
        carry_count = np.searchsorted(overflow_keys, np.uint32(KEY_COUNT))
        carry_indices = np.searchsorted(keys, overflow_keys[:carry_count])
        np.add.at(counts, carry_indices, np.uint32(COUNTER_MAX))
        if carry_count < overflow_count:
            translucent_keys, translucent_counts = np.unique(
                overflow_keys[carry_count:], return_counts=True
            )
            keys = np.append(keys, translucent_keys)
            counts = np.append(counts, translucent_counts.astype(np.uint32))
        if len(keys) > self.max_size:
            return HistogramOverflow()
        return KeyHistogram(keys, counts, pixel_count, self)


def _flatten_samples(values: Array) -> tuple[Array, StaticLength]:
    """Return `values` as a flat array of unsigned integers, and their band count."""
    samples = as_kernel_input(values).view(f"u{values.itemsize}").ravel()
    return samples, make_static_length(values.shape[1])


@contextlib.contextmanager
def _borrow_key_buffers(dtype: type[np.unsignedinteger]) -> Iterator[_KeyBuffers]:
    """Take buffers with a zeroed table of `dtype` from the pool, and return them afterwards.

    The kernels reset the entries that they write, which is faster than zeroing a new table.
    """
    pool = _BUFFER_POOL[dtype]
    try:
        buffers = pool.pop()
    except IndexError:
        buffers = (
            np.zeros(KEY_COUNT, dtype),
            np.zeros(KEY_COUNT // KEYS_PER_MARK, np.uint8),
            np.empty(KEY_BATCH_SIZE, np.uint32),
        )
    yield buffers
    pool.append(buffers)
