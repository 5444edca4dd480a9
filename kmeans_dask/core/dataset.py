"""The pixels of a fit, and the choice between reducing them by chunk or through a histogram."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.histogram import (
    ComputeHistogram,
    Histogram,
    HistogramOverflow,
    supports_packed_keys,
)
from kmeans_dask.core.in_memory_points import InMemoryPoints
from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.core.points import Points
from kmeans_dask.core.preprocessing.stage import NO_PREPROCESSING, Preprocessing
from kmeans_dask.core.reductions import (
    BlockFunction,
    PartialResults,
    PixelSource,
    ReductionGenerator,
    needs_chunk_location,
    run_in_lockstep,
)
from kmeans_dask.core.sampling import PixelSample, SamplePixels
from kmeans_dask.errors import InputError, NoValidPixelsError
from kmeans_dask.settings import FitOptions

logger = logging.getLogger("kmeans_dask")

SAMPLE_SIZE = 2**19
_MAX_HISTOGRAM_SIZE = 2**25
_MAX_AUTO_HASH_HISTOGRAM_SIZE = 2**16


def get_histogram_limit(pixel_format: PixelFormat, options: FitOptions) -> int:
    """Return the largest number of distinct values for the histogram strategy; 0 disables it."""
    if options.strategy == "blockwise":
        return 0
    if options.strategy == "auto" and not supports_packed_keys(pixel_format):
        return _MAX_AUTO_HASH_HISTOGRAM_SIZE
    return _MAX_HISTOGRAM_SIZE


@dataclasses.dataclass(frozen=True)
class _FusedBlockFunction:
    """Several block functions that share one read and one feature transform of a chunk."""

    block_functions: Sequence[BlockFunction]
    space: FeatureSpace

    @property
    def needs_location(self) -> bool:
        return any(map(needs_chunk_location, self.block_functions))

    def __call__(self, points: Points) -> PartialResults:
        functions = self.block_functions
        # Histograms and samples use only pixel values.
        if not all(isinstance(function, ComputeHistogram | SamplePixels) for function in functions):
            points = self.space.transform_points(points)
        return PartialResults(function(points) for function in functions)


class FitDataset:
    """Computes and caches the reductions of a fit, in as few data passes as possible.

    The first data pass also computes an exact histogram. If that is within `get_histogram_limit`,
    later reductions run on its weighted distinct values (the histogram strategy). Otherwise each
    is a pass over the chunks (the blockwise strategy).

    Parameters
    ----------
    pixels : PixelSource
        The chunks to reduce.
    options : FitOptions
        The options of the fit.
    preprocessing : Preprocessing
        The steps that `pixels` have been through.
    input_format : PixelFormat, optional
        The format of the pixels before those steps.
    histogram : Histogram, optional
        The histogram of `pixels`, if it is known.
    """

    def __init__(
        self,
        pixels: PixelSource,
        options: FitOptions,
        *,
        preprocessing: Preprocessing = NO_PREPROCESSING,
        input_format: PixelFormat | None = None,
        histogram: Histogram | None = None,
    ) -> None:
        self.pixels, self.options = pixels, options
        self.preprocessing, self.input_format = preprocessing, input_format or pixels.format
        self.space = FeatureSpace(pixels.format, options.space)
        self._histogram_limit = get_histogram_limit(pixels.format, options)
        # A blockwise fit also counts up to `max_clusters` distinct values, because an image with
        # no more than that must be reproduced exactly.
        self._histogram_function = ComputeHistogram(
            pixels.format, max(self._histogram_limit, options.max_clusters)
        )
        self._result_cache: dict[BlockFunction, Any] = {}
        self.expects_histogram = histogram is not None or bool(
            supports_packed_keys(pixels.format) and self._histogram_limit
        )
        """Whether the histogram strategy is expected, before any data pass."""
        if histogram is not None:
            self._result_cache[self._histogram_function] = histogram

    def with_options(self, options: FitOptions) -> FitDataset:
        """Return a dataset for another fit that shares this one's cached reductions.

        `options` must have the same `space` and `strategy`, and no larger `max_clusters`.
        """
        dataset = FitDataset(
            self.pixels, options, preprocessing=self.preprocessing, input_format=self.input_format
        )
        dataset.expects_histogram = self.expects_histogram
        dataset._histogram_function = self._histogram_function
        dataset._result_cache = self._result_cache
        if "in_memory_points" in vars(self):
            dataset.in_memory_points = self.in_memory_points
        return dataset

    def prefetch_reductions(self, block_functions: Sequence[BlockFunction]) -> None:
        """Compute the histogram and `block_functions` in one data pass, and cache the results."""
        if self.expects_histogram:
            # The histogram is expected to fit, and the other reductions are faster on it.
            block_functions = list(filter(needs_chunk_location, block_functions))
        requested: list[BlockFunction] = [self._histogram_function, *block_functions]
        missing = [
            function for function in dict.fromkeys(requested) if function not in self._result_cache
        ]
        if missing:
            self._result_cache.update(zip(missing, self._run_data_pass(missing), strict=True))

    def compute_reduction[T](self, block_function: Callable[[Points], T]) -> T:
        """Return the cached result of `block_function` over all pixels, computing it if needed."""
        if block_function not in self._result_cache:
            if needs_chunk_location(block_function):
                results = self._run_data_pass([block_function])
            else:
                results = self._compute_reductions([block_function])
            self._result_cache[block_function] = results[0]
        return self._result_cache[block_function]  # type: ignore[no-any-return]

    def reduce_chunks[T](self, block_function: Callable[[Points], T], pixel_indices: Array) -> T:
        """Return the result of `block_function` over the chunks that contain `pixel_indices`."""
        result: T = self._run_data_pass([block_function], pixel_indices)[0]
        return result

    def run_generators[T](self, generators: Sequence[ReductionGenerator[T]]) -> list[T]:
        """Run `generators` to completion. Under the blockwise strategy they share data passes."""
        if self.in_memory_points:
            return [self.in_memory_points.run_generator(generator) for generator in generators]
        return run_in_lockstep(generators, self._compute_reductions)

    @functools.cached_property
    def histogram(self) -> Histogram | None:
        """The exact histogram of all pixels, or None if there are too many distinct values."""
        self.prefetch_reductions([])
        histogram: Histogram | HistogramOverflow = self._result_cache[self._histogram_function]
        if isinstance(histogram, HistogramOverflow):
            if self.options.strategy == "histogram":
                raise InputError(
                    f"The input has more than {self._histogram_limit:,} distinct values, which is "
                    "the limit of the histogram strategy. Pass `strategy='blockwise'`."
                )
            return None
        if not len(histogram):
            raise NoValidPixelsError(
                f"No pixel has data: all {self.pixels.pixel_count:,} pixels are nodata, masked, "
                "fully transparent or not finite. Check `nodata` and `mask`."
            )
        return histogram

    @functools.cached_property
    def in_memory_points(self) -> InMemoryPoints | None:
        """The histogram as weighted points, or None under the blockwise strategy."""
        if self.histogram and self._histogram_limit:
            logger.debug("Strategy: histogram (%d distinct values).", len(self.histogram))
            return InMemoryPoints(self.space.transform_points(self.histogram.to_points()))
        limit = self._histogram_limit
        reason = f"more than {limit:,} distinct values" if limit else "requested"
        logger.debug("Strategy: blockwise (%s).", reason)
        self.pixels.enable_cache()
        return None

    @property
    def strategy(self) -> Literal["histogram", "blockwise"]:
        return "histogram" if self.in_memory_points else "blockwise"

    def make_sampler(self, size: int = SAMPLE_SIZE) -> SamplePixels:
        """Return the block function that samples about `size` pixel positions."""
        return SamplePixels(stride=-(-self.pixels.pixel_count // size), seed=self.options.seed)

    def get_sample(self, size: int = SAMPLE_SIZE) -> PixelSample:
        """Return up to about `size` valid pixels, or all of them if there are no more."""
        sampler = self.make_sampler(size)
        while len(sample := self.compute_reduction(sampler)) < size // 8 and sampler.stride > 1:
            # Most positions were nodata, so sample again with a proportionally smaller stride.
            stride = max(sampler.stride * (len(sample) + 1) // size, 1)
            sampler = SamplePixels(stride, sampler.seed)
        return sample

    def get_cached_sample(self) -> Points | None:
        """Return a sample that was already computed, in feature space, or None."""
        for result in self._result_cache.values():
            if isinstance(result, PixelSample):
                return self.space.transform_points(Points.from_values(result.values))
        return None

    def compute_sample_histogram(self, size: int = SAMPLE_SIZE) -> Histogram:
        """Return the histogram of `get_sample(size)`."""
        sample = self.get_sample(size)
        histogram = ComputeHistogram(self.pixels.format, len(sample))(sample.to_points())
        assert not isinstance(histogram, HistogramOverflow)
        return histogram

    @functools.cached_property
    def sample_points(self) -> Points:
        """The sample's distinct values, weighted by count, which makes initialization faster."""
        points = self.space.transform_points(self.compute_sample_histogram().to_points())
        return dataclasses.replace(points, weights=points.weights.astype(np.float64))

    @property
    def local_points(self) -> Points:
        """The points for serial algorithms: the histogram if it is used, otherwise the sample."""
        return self.in_memory_points.points if self.in_memory_points else self.sample_points

    def _compute_reductions(self, block_functions: list[BlockFunction]) -> Sequence[Any]:
        if self.in_memory_points:
            return self.in_memory_points.compute_reductions(block_functions)
        return self._run_data_pass(block_functions)

    def _run_data_pass(
        self, block_functions: list[BlockFunction], pixel_indices: Array | None = None
    ) -> Sequence[Any]:
        return self.pixels.reduce(_FusedBlockFunction(block_functions, self.space), pixel_indices)
