"""Stratified sampling by global pixel index, which is independent of the chunking."""

import dataclasses
from typing import ClassVar

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import Points
from kmeans_dask.kernels.hashing import sample_pixel_indices


@dataclasses.dataclass(frozen=True, eq=False)
class PixelSample:
    """Sampled pixels, with the `indices` that define their order."""

    indices: Array
    values: Array
    weights: Array

    @classmethod
    def from_offsets(cls, points: Points, offsets: Array, indices: Array) -> PixelSample:
        """Return the valid pixels at `offsets` in the chunk of `points`, with their `indices`."""
        row_indices = points.get_row_indices(offsets)
        is_valid = row_indices >= 0
        selected_points = points.take(row_indices[is_valid])
        return cls(indices[is_valid], selected_points.values, selected_points.weights)

    def __len__(self) -> int:
        return len(self.indices)

    def __add__(self, other: PixelSample) -> PixelSample:
        return PixelSample(
            np.concatenate([self.indices, other.indices]),
            np.concatenate([self.values, other.values]),
            np.concatenate([self.weights, other.weights]),
        )

    def to_points(self) -> Points:
        """Return the pixels, sorted by `indices`."""
        points = Points.from_values(self.values, self.weights)
        if (self.indices[:-1] <= self.indices[1:]).all():
            return points
        return points.take(np.argsort(self.indices, kind="stable"))


@dataclasses.dataclass(frozen=True)
class SamplePixels:
    """The block function that samples one random pixel from every `stride` consecutive ones."""

    stride: int
    seed: int
    needs_location: ClassVar = True

    def __call__(self, points: Points) -> PixelSample:
        assert points.location
        run_starts, run_length = points.location.get_contiguous_runs()
        capacity = len(run_starts) * (run_length // self.stride + 2)
        offsets, indices = np.empty((2, capacity), np.int64)
        size = sample_pixel_indices(
            run_starts, run_length, self.stride, self.seed, offsets, indices
        )
        return PixelSample.from_offsets(points, offsets[:size], indices[:size])
