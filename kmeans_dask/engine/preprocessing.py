"""The preprocessing of a fit: its parameters, and the dataset of its results."""

import dataclasses

import numpy as np

from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.histogram import (
    ComputeHistogram,
    Histogram,
    HistogramOverflow,
    KeyHistogram,
    supports_packed_keys,
)
from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.core.preprocessing.background import find_background_threshold
from kmeans_dask.core.preprocessing.stage import Preprocessing
from kmeans_dask.engine.passes.data_pass import ImagePixels
from kmeans_dask.settings import Command, Settings

_MAX_DISTINCT_COLORS = 2**25


def make_fit_dataset(pixels: ImagePixels, settings: Settings, command: Command) -> FitDataset:
    """Return the dataset of the preprocessed `pixels`. Finding a background takes data passes."""
    input_format = pixels.format
    if not (preprocessing := make_preprocessing(settings, command, input_format)):
        return FitDataset(pixels, settings)
    preprocessing.check_format(input_format)
    if preprocessing.min_bands:  # NaN equals nothing, so a histogram could not merge pixels.
        settings = settings.replace(strategy="blockwise")
    is_pointwise = not preprocessing.smooth and settings.strategy != "blockwise"
    histogram = None
    if preprocessing.background or is_pointwise:
        pixels = pixels.with_preprocessing(Preprocessing(min_bands=preprocessing.min_bands))
        histogram = _count_colors(pixels)
    if preprocessing.background:
        colors = None if histogram is None else histogram.to_points()
        threshold = find_background_threshold(pixels, preprocessing, colors)
        preprocessing = preprocessing.replace(background_threshold=threshold)
    pixels = pixels.with_preprocessing(preprocessing)
    return FitDataset(
        pixels,
        settings,
        preprocessing=preprocessing,
        input_format=input_format,
        histogram=(
            _preprocess_histogram(histogram, preprocessing, input_format)
            if histogram is not None and is_pointwise
            else None
        ),
    )


def make_preprocessing(
    settings: Settings, command: Command, pixel_format: PixelFormat
) -> Preprocessing:
    """Return the steps that `settings` request, without a background threshold."""
    needs_colors = bool(
        command == "quantize" or settings.space != "rgb" or settings.keep or pixel_format.alpha
    )
    is_integer = np.dtype(pixel_format.dtype).kind != "f"
    return Preprocessing(
        min_bands=settings.min_bands,
        background=settings.background,
        smooth=settings.smooth,
        rounds_smoothed=bool(settings.smooth) and needs_colors and is_integer,
        normalize=settings.normalize,
    )


def _count_colors(pixels: ImagePixels) -> KeyHistogram | None:
    """Return the histogram of `pixels`, or None unless their format makes it fast to compute."""
    if not supports_packed_keys(pixels.format):
        return None
    histogram = pixels.reduce(ComputeHistogram(pixels.format, _MAX_DISTINCT_COLORS))
    return histogram if isinstance(histogram, KeyHistogram) else None


def _preprocess_histogram(
    histogram: KeyHistogram, preprocessing: Preprocessing, pixel_format: PixelFormat
) -> Histogram:
    """Return the histogram of the preprocessed pixels, by processing each distinct colour once."""
    if preprocessing.background:
        colors = histogram.to_points().values[:, : pixel_format.bands - pixel_format.alpha]
        is_foreground = preprocessing.find_foreground(colors)
        keys, counts = histogram.keys[is_foreground], histogram.counts[is_foreground]
        histogram = dataclasses.replace(histogram, keys=keys, counts=counts)
    if not preprocessing.normalize:
        return histogram
    values = preprocessing.normalize_values(histogram.to_points().values, pixel_format)
    counter = ComputeHistogram(preprocessing.get_clustered_format(pixel_format), len(values))
    normalized = counter.count_by_hashing(values, histogram.counts)
    assert not isinstance(normalized, HistogramOverflow)
    return normalized
