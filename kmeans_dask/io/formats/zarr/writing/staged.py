"""The chunk files of an output array, which are written before its metadata exists."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numcodecs import Zstd

from kmeans_dask.core.pixels import (
    Array,
    Shape,
    Window,
    get_relative_window,
    get_window_shape,
    split_window,
)
from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.detection import ZarrFormat

ZSTD_LEVEL = 1

_MAX_CHUNK_LENGTH = 1024
# Without the checksum, a flipped bit would decode to wrong pixels with no error. zarr-python cannot
# write it in Zarr 2 without declaring a codec option that older readers reject.
_ZSTD = Zstd(level=ZSTD_LEVEL, checksum=True)


@dataclass(frozen=True, kw_only=True)
class StagedArray:
    """An array in a staging directory. `HierarchyBuilder.add_array` creates its metadata."""

    store_directory: str
    path: str
    shape: Shape
    chunk_shape: Shape
    dtype: np.dtype[Any]
    dimension_names: tuple[str, ...]
    zarr_format: ZarrFormat
    fill_value: float | None = None

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return self.dtype.newbyteorder("<")

    def write_window(self, window: Window, values: Array) -> None:
        """Write a chunk-aligned `window`. Empty chunks are written too, so a loss is detectable."""
        for chunk_window in split_window(window, self.chunk_shape):
            chunk = values[get_relative_window(chunk_window, window)]
            if chunk.shape != self.chunk_shape:
                padded_chunk = np.zeros(self.chunk_shape, self.dtype)
                padded_chunk[self._get_window_in_chunk(chunk_window)] = chunk
                chunk = padded_chunk
            content = _ZSTD.encode(np.ascontiguousarray(chunk, self.stored_dtype))
            storage.write_bytes(self._get_chunk_location(chunk_window), bytes(content))

    def read_window(self, window: Window) -> Array:
        values = np.empty(get_window_shape(window), self.dtype)
        for chunk_window in split_window(window, self.chunk_shape):
            content = _ZSTD.decode(storage.read_bytes(self._get_chunk_location(chunk_window)))
            chunk = np.frombuffer(content, self.stored_dtype).reshape(self.chunk_shape)
            selection = self._get_window_in_chunk(chunk_window)
            values[get_relative_window(chunk_window, window)] = chunk[selection]
        return values

    @property
    def grid_shape(self) -> Shape:
        """The number of chunks along each axis."""
        lengths = zip(self.shape, self.chunk_shape, strict=True)
        return tuple(math.ceil(length / chunk_length) for length, chunk_length in lengths)

    def is_chunk_key(self, key: str) -> bool:
        """Return whether `key`, a path in the store, is that of a chunk of this array."""
        indices = [int(part) for part in key.split("/")[-len(self.shape) :] if part.isdecimal()]
        return (
            len(indices) == len(self.shape)
            and all(map(operator.lt, indices, self.grid_shape, strict=True))
            and key == self._format_chunk_key(indices)
        )

    def _get_chunk_location(self, chunk_window: Window) -> str:
        lengths = zip(chunk_window, self.chunk_shape, strict=True)
        key = self._format_chunk_key(span.start // length for span, length in lengths)
        return f"{self.store_directory}/{key}"

    def _format_chunk_key(self, indices: Iterable[int]) -> str:
        components = ["c", *indices] if self.zarr_format == 3 else list(indices) or [0]
        return "/".join(map(str, [self.path, *components]))

    def _get_window_in_chunk(self, chunk_window: Window) -> Window:
        return tuple(
            slice(span.start % length, span.start % length + span.stop - span.start)
            for span, length in zip(chunk_window, self.chunk_shape, strict=True)
        )


def choose_chunk_shape(region_shape: Shape, array_shape: Shape) -> Shape:
    """Return a chunk shape of about one megapixel such that no chunk spans two regions."""
    lengths: list[int] = []
    for region_length, array_length in zip(region_shape[::-1], array_shape[::-1], strict=True):
        # Each chunk is a file, so the chunks of a narrow image are longer.
        max_length = max(_MAX_CHUNK_LENGTH, _MAX_CHUNK_LENGTH**2 // (4 * min(array_shape[-2:])))
        if len(lengths) >= 2:
            max_length = max(_MAX_CHUNK_LENGTH**2 // math.prod(lengths), 1)
        if region_length >= array_length:
            lengths.append(math.ceil(array_length / math.ceil(array_length / max_length)))
        else:
            max_length = min(region_length, max_length)
            candidates = range(max_length, max_length // 4, -1)
            divisors = (length for length in candidates if region_length % length == 0)
            lengths.append(next(divisors, region_length))
    return tuple(reversed(lengths))
