"""The threshold that separates a slide's background from its specimen."""

import dataclasses
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import FeatureRange, Points
from kmeans_dask.core.preprocessing.stage import Preprocessing
from kmeans_dask.core.reductions import PixelSource, compute_feature_range
from kmeans_dask.errors import InputError

_BIN_COUNT = 2**16
# Four standard deviations of a normal distribution, in lower quartiles of the absolute deviation.
# Unlike the median, that quartile does not mistake two slides' different glass for noise.
_NOISE_MARGIN = 4 / 0.3186
# In standard deviations of the lower class. Splitting a normal or uniform mode gives 2.7 or 3.5.
_MIN_MODE_SEPARATION = 5
# As fractions of the highest level. The glass of different slides lies between the two.
_MAX_NOISE_CONTRAST, _MIN_STAIN_CONTRAST = 0.05, 0.15
_MIN_SHARE = 0.1  # A smaller mode beyond the background is glare or padding.


def find_background_threshold(
    pixels: PixelSource, preprocessing: Preprocessing, distinct_values: Points | None
) -> float:
    """Return `background_threshold` for all `pixels`, or for their weighted `distinct_values`."""
    band_count = pixels.format.bands - pixels.format.alpha
    counter = _LevelCounter(preprocessing, band_count)
    if distinct_values is None:
        level_range = pixels.reduce(counter.compute_range)
    else:
        level_range = counter.compute_range(distinct_values)
    low, high = float(level_range.low[0]), float(level_range.high[0])
    if low > high:  # No pixel is valid, which the fit reports.
        return 0.0
    if low == high:
        raise InputError(
            f"`background='{preprocessing.background}'` finds no threshold, because all pixels "
            f"have the same brightness ({low:g}). Remove `background`."
        )
    is_integer = np.dtype(pixels.format.dtype).kind != "f" or (low % 1, high % 1) == (0, 0)
    bin_width = high / (_BIN_COUNT - 1) - low / (_BIN_COUNT - 1)
    if is_integer:  # With a power of 2, each integer level is the lower edge of its bin.
        bin_width = float(2 ** np.ceil(np.log2(bin_width)))
    counter = dataclasses.replace(counter, low=low, bin_width=bin_width)
    counts = counter(distinct_values) if distinct_values is not None else pixels.reduce(counter)
    peak = max(abs(low), abs(high)) / bin_width
    if preprocessing.background == "dark":
        return low + bin_width * _find_upper_bound(counts, peak)
    return low + bin_width * (_BIN_COUNT - 1 - _find_upper_bound(counts[::-1], peak))


@dataclasses.dataclass(frozen=True)
class _LevelCounter:
    """The block function for a histogram of the levels that the threshold is compared with."""

    preprocessing: Preprocessing
    band_count: int
    low: float = 0.0
    bin_width: float = 1.0

    def __call__(self, points: Points) -> Array:
        bins = (self._compute_levels(points).astype(np.float64) - self.low) / self.bin_width
        weights = points.weights if len(points.weights) else None
        return np.bincount(bins.astype(np.uint16), weights, _BIN_COUNT).astype(np.int64)

    def compute_range(self, points: Points) -> FeatureRange:
        return compute_feature_range(Points.from_values(self._compute_levels(points)[:, None]))

    def _compute_levels(self, points: Points) -> Array:
        return self.preprocessing.compute_background_levels(points.values[:, : self.band_count])


def _find_upper_bound(counts: Array, peak: float) -> float:
    """Return the fractional bin index below which the histogram `counts` is background.

    `peak` is the highest level, in bin widths. Otsu's threshold (1979) lies midway between the
    background and the mean specimen, which would discard faint stain. It is therefore moved two
    thirds of the way to the median of the background, or as far as its noise allows.
    """
    bins = np.flatnonzero(counts)
    weights = counts[bins].astype(np.float64)
    split = _find_otsu_split(bins, weights)
    if not split.is_bimodal and split.contrast < _MAX_NOISE_CONTRAST * peak:
        # The specimen is absent or tiny, so Otsu's threshold lies within the background's noise.
        return max(_measure_background(bins, weights)[1], split.threshold + 2 * split.contrast)
    # Faint stain that is more frequent than glass falls into the same class as the glass.
    while split.bin_count > 1:
        lower_weights = weights[: split.bin_count]
        inner = _find_otsu_split(bins[: split.bin_count], lower_weights)
        is_frequent = weights[: inner.bin_count].sum() >= _MIN_SHARE * lower_weights.sum()
        if not (inner.is_bimodal and is_frequent and inner.contrast > _MIN_STAIN_CONTRAST * peak):
            break
        split = inner
    median, noise_bound = _measure_background(bins[: split.bin_count], weights[: split.bin_count])
    return float(np.clip(noise_bound, (2 * median + split.threshold) / 3, split.threshold))


class _OtsuSplit(NamedTuple):
    bin_count: int
    """The number of occupied bins in the lower class."""
    threshold: float
    contrast: float
    """The difference of the two class means."""
    is_bimodal: bool


def _find_otsu_split(bins: Array, weights: Array) -> _OtsuSplit:
    sizes, sums = weights.cumsum(), (weights * bins).cumsum()
    lower_sizes, upper_sizes = sizes[:-1], sizes[-1] - sizes[:-1]
    lower_means, upper_means = sums[:-1] / lower_sizes, (sums[-1] - sums[:-1]) / upper_sizes
    last = int(np.argmax(lower_sizes * upper_sizes * (upper_means - lower_means) ** 2))
    lower_mean, upper_mean = float(lower_means[last]), float(upper_means[last])
    variance = np.average((bins[: last + 1] - lower_mean) ** 2, weights=weights[: last + 1])
    contrast = upper_mean - lower_mean
    is_bimodal = contrast > _MIN_MODE_SEPARATION * float(variance) ** 0.5
    return _OtsuSplit(last + 1, (lower_mean + upper_mean) / 2, contrast, is_bimodal)


def _measure_background(bins: Array, weights: Array) -> tuple[float, float]:
    """Return the median of a histogram, and the upper bound of the noise around it."""
    median = np.quantile(bins, 0.5, weights=weights, method="inverted_cdf")
    deviation = np.quantile(np.abs(bins - median), 0.25, weights=weights, method="inverted_cdf")
    return float(median), float(median + _NOISE_MARGIN * deviation)
