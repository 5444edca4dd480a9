"""Pixel formats, and the rectangular windows in which images are read."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Shape = tuple[int, ...]
type Window = tuple[slice, ...]
"""One slice, with explicit start and stop, for each axis of an image except the band axis."""


@dataclass(frozen=True)
class PixelFormat:
    """The dtype and the interpretation of an image's bands.

    Users' pickled palettes store this class's module, name and field names.
    """

    dtype: str
    """The name of a NumPy dtype in native byte order, such as 'uint8'."""
    bands: int
    """The number of bands, including alpha."""
    color: Literal["grey", "rgb"] | None = None
    """The colour model, or None for measurements such as satellite bands or microscope channels."""
    alpha: bool = False
    """Whether the last band is straight (not premultiplied) alpha."""
    icc: bytes | None = None
    """The ICC profile. None means sRGB."""
    scaling: tuple[tuple[float, float], ...] = ()
    """In a palette, the (scale, offset) of each band except alpha, if its inputs declared any."""
    band_names: tuple[str, ...] = ()
    """In a palette, the name of each band except alpha, if its inputs had identifying names."""

    def with_alpha(self) -> PixelFormat:
        """Return this format with an alpha band, appending one if it has none."""
        return self if self.alpha else replace(self, bands=self.bands + 1, alpha=True)

    @property
    def has_opacity(self) -> bool:
        """Whether the format has alpha of 8 or 16 bits, which weights distances and errors."""
        return self.alpha and self.dtype in ("uint8", "uint16")

    @property
    def error_band_count(self) -> int:
        """The number of bands over which a squared error is summed."""
        return self.bands - self.has_opacity

    @property
    def bytes_per_pixel(self) -> int:
        return self.bands * np.dtype(self.dtype).itemsize

    @property
    def white_level(self) -> float:
        """The sample value of white, and of opaque alpha."""
        return 1.0 if np.dtype(self.dtype).kind == "f" else np.iinfo(self.dtype).max

    @property
    def unit_weights(self) -> tuple[float, ...] | None:
        """The factors from stored to physical differences, or None if they are all equal."""
        scales = [abs(scale) or 1.0 for scale, _ in self.scaling]
        return (*scales, *[max(scales)] * self.alpha) if len(set(scales)) > 1 else None

    def __str__(self) -> str:
        return f"{self.bands} band{'s' * (self.bands != 1)} of {self.dtype}"


class MaskedChunk(NamedTuple):
    """The pixels of one window, with their validity mask."""

    values: Array
    """An array of shape (*window_shape, n_bands)."""
    valid: NDArray[np.bool_] | None = None
    """False at nodata pixels. NaN and infinite values are nodata even where this is true.

    Under the option `min_bands`, it may also have a band axis.
    """

    @property
    def has_band_masks(self) -> bool:
        """Whether `valid` has a band axis."""
        return self.valid is not None and self.valid.ndim == self.values.ndim

    def crop_window(self, window: Window) -> MaskedChunk:
        """Return a view of `window`, which is relative to this chunk."""
        return MaskedChunk(self.values[window], None if self.valid is None else self.valid[window])


def make_full_window(shape: Shape) -> Window:
    """Return the window that covers an image of `shape`."""
    return tuple(slice(0, length) for length in shape)


def get_window_shape(window: Window) -> Shape:
    return tuple(axis.stop - axis.start for axis in window)


def get_window_size(window: Window) -> int:
    """Return the number of pixels in `window`."""
    return math.prod(get_window_shape(window))


def split_window(window: Window, chunk_shape: Sequence[int]) -> Iterator[Window]:
    """Split `window`, in row-major order, on the grid of `chunk_shape` from the image's origin."""
    axis_slices = (
        [
            slice(max(start, axis.start), min(start + length, axis.stop))
            for start in range(axis.start - axis.start % length, axis.stop, length)
        ]
        for axis, length in zip(window, chunk_shape, strict=True)
    )
    return itertools.product(*axis_slices)


def expand_window(window: Window, depth: int, shape: Shape) -> Window:
    """Return `window` with `depth` more pixels on each side along y and x, within `shape`."""
    plane_window = (
        slice(max(axis.start - depth, 0), min(axis.stop + depth, length))
        for axis, length in zip(window[-2:], shape[-2:], strict=True)
    )
    return (*window[:-2], *plane_window)


def get_relative_window(window: Window, outer_window: Window) -> Window:
    """Return the slices that select `window` from an array that covers `outer_window`."""
    return tuple(
        slice(axis.start - outer_axis.start, axis.stop - outer_axis.start)
        for axis, outer_axis in zip(window, outer_window, strict=True)
    )
