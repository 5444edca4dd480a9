"""The resolution levels of a staged image. Nearest-neighbour resampling keeps labels valid."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kmeans_dask.core.pixels import (
    Array,
    Shape,
    Window,
    get_window_shape,
    make_full_window,
    split_window,
)
from kmeans_dask.io.formats.zarr.writing.staged import StagedArray, choose_chunk_shape
from kmeans_dask.io.storage import ParallelMap

_MIN_REGION_PIXELS = 128 * 128  # A level with smaller regions is resampled at the end instead.


@dataclass(frozen=True)
class Pyramid:
    """Each region writes the base level and the next few. The others are resampled at the end."""

    levels: tuple[StagedArray, ...]
    base_level: int
    """The index of the level that has the shape of the labels."""
    level_strides: tuple[Shape, ...]
    """For each of `direct_levels`, its stride in the base level along each stored axis."""
    axis_order: tuple[int, ...]
    """The stored axes, as indices into (page, *leading, y, x, bands). Others have length 1."""

    @classmethod
    def from_levels(
        cls,
        levels: Sequence[StagedArray],
        axis_order: tuple[int, ...],
        region_shape: Shape,
        base_level: int = 0,
    ) -> Pyramid:
        """Choose the chunk shape of each level for regions of shape (*leading, y, x)."""
        band_axis = len(region_shape) + 1
        band_count = dict(zip(axis_order, levels[base_level].shape, strict=True)).get(band_axis, 1)
        stored_region_shape = tuple((1, *region_shape, band_count)[axis] for axis in axis_order)
        level_strides = _compute_level_strides(levels[base_level:], stored_region_shape)
        chunked_levels = []
        for index, level in enumerate(levels):
            write_shape = level.shape
            if base_level <= index < base_level + len(level_strides):
                write_shape = _divide_shape(stored_region_shape, level_strides[index - base_level])
            chunk_shape = _choose_level_chunk_shape(write_shape, level.shape, axis_order, band_axis)
            chunked_levels.append(dataclasses.replace(level, chunk_shape=chunk_shape))
        return cls(tuple(chunked_levels), base_level, tuple(level_strides), axis_order)

    @property
    def direct_levels(self) -> tuple[StagedArray, ...]:
        """The levels that `write_region` writes."""
        return self.levels[self.base_level : self.base_level + len(self.level_strides)]

    def write_region(self, page_index: int, window: Window, values: Array) -> None:
        """Write the bands-last `values` of `window` to each of `direct_levels`."""
        omitted_axes = [axis for axis in range(len(window) + 2) if axis not in self.axis_order]
        level_windows = self._iter_level_windows(page_index, window, values.shape[-1])
        values = values[None].transpose(*omitted_axes, *self.axis_order)[(0,) * len(omitted_axes)]
        for level, strides, level_window in level_windows:
            level_values = values[tuple(slice(None, None, stride) for stride in strides)]
            shape = get_window_shape(level_window)
            level.write_window(level_window, level_values[make_full_window(shape)])

    def is_region_intact(self, page_index: int, window: Window, band_count: int) -> bool:
        """Return whether each chunk that `write_region` wrote for `window` passes its checksum."""
        try:
            for level, _, level_window in self._iter_level_windows(page_index, window, band_count):
                level.read_window(level_window)
        except FileNotFoundError, RuntimeError, ValueError:
            return False
        return True

    def _iter_level_windows(
        self, page_index: int, window: Window, band_count: int
    ) -> Iterator[tuple[StagedArray, Shape, Window]]:
        """Yield each of `direct_levels` that has pixels of `window`, its strides and its window."""
        spans = (slice(page_index, page_index + 1), *window, slice(0, band_count))
        window = tuple(spans[axis] for axis in self.axis_order)
        for level, strides in zip(self.direct_levels, self.level_strides, strict=True):
            level_window = tuple(
                slice(span.start // stride, min(math.ceil(span.stop / stride), length))
                for span, stride, length in zip(window, strides, level.shape, strict=True)
            )
            if min(get_window_shape(level_window)) > 0:
                yield level, strides, level_window

    def resample_remaining_levels(self, parallel_map: ParallelMap) -> None:
        """Write each level that is not in `direct_levels`, from its neighbour."""
        for index in range(self.base_level + len(self.level_strides), len(self.levels)):
            _resample_level(self.levels[index - 1], self.levels[index], parallel_map)
        for index in reversed(range(self.base_level)):
            _resample_level(self.levels[index + 1], self.levels[index], parallel_map)


def _divide_shape(shape: Shape, strides: Shape) -> Shape:
    return tuple(math.ceil(length / stride) for length, stride in zip(shape, strides, strict=True))


def _choose_level_chunk_shape(
    region_shape: Shape, level_shape: Shape, axis_order: tuple[int, ...], band_axis: int
) -> Shape:
    image_axes = sorted(axis for axis in axis_order if 0 < axis < band_axis)
    stored_indices = [axis_order.index(axis) for axis in image_axes]
    chunk_shape = choose_chunk_shape(
        tuple(region_shape[index] for index in stored_indices),
        tuple(level_shape[index] for index in stored_indices),
    )
    chunk_lengths = dict(zip(image_axes, chunk_shape, strict=True))
    if axis_order[-1] == band_axis:  # Interleaved bands share a chunk; planar bands do not.
        chunk_lengths[band_axis] = level_shape[-1]
    return tuple(chunk_lengths.get(axis, 1) for axis in axis_order)


def _compute_level_strides(levels: Sequence[StagedArray], region_shape: Shape) -> list[Shape]:
    """Return the strides of the first `levels`, while they are integers that divide a region."""
    level_strides = [(1,) * len(region_shape)]
    for fine, coarse in itertools.pairwise(levels):
        ratios = [
            stride * _compute_scale_ratio(*lengths)
            for stride, *lengths in zip(level_strides[-1], fine.shape, coarse.shape, strict=True)
        ]
        strides = tuple(map(math.ceil, ratios))
        is_aligned = all(
            ratio == stride and (region_length % stride == 0 or region_length >= base_length)
            for ratio, stride, region_length, base_length in zip(
                ratios, strides, region_shape, levels[0].shape, strict=True
            )
        )
        if not is_aligned or math.prod(_divide_shape(region_shape, strides)) < _MIN_REGION_PIXELS:
            break
        level_strides.append(strides)
    return level_strides


def _compute_scale_ratio(source_length: int, target_length: int) -> float:
    """Return source pixels per target pixel: n or 1 / n if the lengths are so up to rounding."""
    longer, shorter = max(source_length, target_length), min(source_length, target_length)
    factor = round(longer / shorter)
    if shorter not in (longer // factor, math.ceil(longer / factor)):
        return source_length / target_length
    return factor if source_length >= target_length else 1 / factor


def _resample_level(source: StagedArray, target: StagedArray, parallel_map: ParallelMap) -> None:
    chunk_windows = split_window(make_full_window(target.shape), target.chunk_shape)
    parallel_map(functools.partial(_resample_chunk, source, target), list(chunk_windows))


def _resample_chunk(source: StagedArray, target: StagedArray, chunk_window: Window) -> None:
    source_indices = list(
        map(_compute_source_indices, chunk_window, source.shape, target.shape, strict=True)
    )
    values = source.read_window(
        tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in source_indices)
    )
    for axis, indices in enumerate(source_indices):
        values = values.take(indices - indices[0], axis)
    target.write_window(chunk_window, values)


def _compute_source_indices(span: slice, source_length: int, target_length: int) -> Array:
    ratio = _compute_scale_ratio(source_length, target_length)
    positions = np.arange(span.start, span.stop) * ratio + 1e-6  # 3 * (1 / 3) must not round down.
    indices: Array = np.minimum(positions, source_length - 1).astype(int)
    return indices
