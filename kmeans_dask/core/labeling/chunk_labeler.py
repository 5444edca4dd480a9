"""The output labels of a chunk, after dithering or filtering, and their statistics."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.labeling.class_colors import get_class_colors
from kmeans_dask.core.labeling.legend import Legend
from kmeans_dask.core.labeling.pixel_areas import PixelAreas
from kmeans_dask.core.labeling.pixel_labels import label_window
from kmeans_dask.core.labeling.sieve import Sieve
from kmeans_dask.core.labeling.visible_error import VISIBLE_ERROR_SCALE, compute_visible_error
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.partial_sums import (
    PartialSums,
    compute_cluster_squared_errors,
    compute_partial_sums,
    compute_valid_band_sums,
)
from kmeans_dask.core.pixels import (
    Array,
    MaskedChunk,
    Shape,
    Window,
    expand_window,
    get_relative_window,
    get_window_shape,
)
from kmeans_dask.core.points import Points
from kmeans_dask.settings import Command, RenderOptions


@dataclasses.dataclass(frozen=True, eq=False)
class ErrorStatistics:
    """The sums of the input pixels by output label. Those of disjoint chunks combine with `+`."""

    partial_sums: PartialSums
    cluster_squared_errors: Array | None
    """The sum of squared errors for each cluster and band. Only `class_table` needs it."""
    visible_error: int | None = None
    """The result of `compute_visible_error`, or None if the input and output are opaque."""
    areas: Array | None = None
    """The area of each class in multiples of `PixelAreas.unit`, if the pixels differ in area."""

    def compute_sse(self, output_values: Array | None) -> float:
        """Return the squared error of the output, or for None that about the class means.

        With alpha, it is the visible error.
        """
        if output_values is None:
            output_values = self.partial_sums.compute_means(self.partial_sums.reference_points)
        if self.visible_error is None:
            return self.partial_sums.compute_inertia(output_values)
        return self.visible_error / VISIBLE_ERROR_SCALE

    def __add__(self, other: ErrorStatistics) -> ErrorStatistics:
        squared_errors = self.cluster_squared_errors
        if squared_errors is not None:
            squared_errors = squared_errors + other.cluster_squared_errors
        visible_error = None
        if (self.visible_error, other.visible_error) != (None, None):
            visible_error = self._get_scaled_error() + other._get_scaled_error()
        partial_sums = self.partial_sums + other.partial_sums
        areas = None if self.areas is None else self.areas + other.areas
        return ErrorStatistics(partial_sums, squared_errors, visible_error, areas)

    def _get_scaled_error(self) -> int:
        if self.visible_error is not None:
            return self.visible_error
        # The reference points of `quantize` are its output values, so this sum is exact.
        return int(self.partial_sums.squared_deviations.sum()) * VISIBLE_ERROR_SCALE


def _has_translucency(*arrays: Array) -> bool:
    """Return whether the last band of any of the integer `arrays` is below the white level."""
    return any((values[..., -1] < np.iinfo(values.dtype).max).any() for values in arrays)


class LabeledChunk(NamedTuple):
    """The result of `ChunkLabeler.label_chunk`."""

    labels: Array
    """Labels in the window's shape. Nodata pixels have the label `class_count`."""
    statistics: ErrorStatistics


@dataclasses.dataclass(frozen=True)
class ChunkLabeler:
    """Labels chunks with `palette` for `command`. The labels are independent of the chunking."""

    palette: BasePalette
    command: Command
    options: RenderOptions
    legend: Legend | None = None
    """It merges clusters before any filter, so that a filter sees only the classes."""
    pixel_areas: PixelAreas | None = None

    @functools.cached_property
    def output_values(self) -> Array:
        """The pixel value that each label represents in the output."""
        if self.legend:
            return self.legend.merge_centers(self.palette)
        return self.palette.get_output_values(self.command, self.options.paint)

    @property
    def class_count(self) -> int:
        """The number of output labels, which is also the label of nodata pixels."""
        return len(self.output_values)

    @property
    def class_colors(self) -> Array:
        """The uint8 RGBA colour in which a segmentation displays each class."""
        if self.legend:
            return self.legend.resolve_colors(self.palette)
        return get_class_colors(self.palette)

    @property
    def sieve(self) -> Sieve | None:
        """The filter that merges small regions, if `min_size` requires one."""
        min_size = self.options.min_size or 1
        return Sieve(min_size) if self.command == "segment" and min_size > 1 else None

    def compute_sse(self, statistics: ErrorStatistics) -> float:
        """Return the squared error of the output that `statistics` describes."""
        is_normalized = self.palette.preprocessing.normalize  # Its centres are in other units.
        return statistics.compute_sse(None if is_normalized else self.output_values)

    def select_page(self, page_index: int) -> ChunkLabeler:
        """Return the labeler for the chunks of one page."""
        return self

    def get_halo_window(self, window: Window, shape: Shape) -> Window:
        """Return the window on which the labels of `window` depend, in an image of `shape`."""
        neighborhood = self._get_neighborhood(window, shape)
        return self.palette.preprocessing.get_halo_window(neighborhood, shape)

    def _get_neighborhood(self, window: Window, shape: Shape) -> Window:
        """Return the window whose preprocessed pixels dithering or filtering `window` needs."""
        if self._is_dithered and self.options.dither:
            from kmeans_dask.core.labeling.dither import get_halo_window

            return (*window[:-2], *get_halo_window(window[-2:], shape[-2:], self.options.dither))
        if self.sieve:
            window = self.sieve.get_halo_window(window, shape)
        return expand_window(window, self._filter_size // 2, shape)

    def label_chunk(self, chunk: MaskedChunk, halo_window: Window, window: Window) -> LabeledChunk:
        """Label the pixels of `window`, given the `chunk` that covers its `halo_window`."""
        labels, statistics = self._label_palette_bands(chunk, halo_window, window)
        pixel_format = self.palette.format
        preserves_alpha = self.command == "quantize" and chunk.values.shape[-1] > pixel_format.bands
        has_opacity = preserves_alpha and pixel_format.with_alpha().has_opacity
        if has_opacity and _has_translucency(chunk.values):
            values = chunk.values[get_relative_window(window, halo_window)]
            is_valid = labels != self.palette.n_clusters
            points = Points.from_chunk(MaskedChunk(values, is_valid), values.shape[-1])
            error = compute_visible_error(
                points.values, points.weights, labels[is_valid], self.output_values
            )
            statistics = dataclasses.replace(statistics, visible_error=error)
        if self.pixel_areas:
            areas = self.pixel_areas.sum_by_label(labels, window, self.class_count)
            statistics = dataclasses.replace(statistics, areas=areas)
        return LabeledChunk(labels, statistics)

    def _label_palette_bands(
        self, chunk: MaskedChunk, halo_window: Window, window: Window
    ) -> LabeledChunk:
        preprocessing, pixel_format = self.palette.preprocessing, self.palette.format
        chunk = preprocessing.mask_chunk(chunk, pixel_format)
        neighborhood = self._get_neighborhood(window, tuple(axis.stop for axis in halo_window))
        smoothed = preprocessing.smooth_chunk(
            chunk, pixel_format, get_relative_window(neighborhood, halo_window)
        )
        points = preprocessing.select_points(smoothed, pixel_format)
        if self._is_dithered:
            labels = self._dither_chunk(smoothed, points, neighborhood, window)
        else:
            is_filtered = self._filter_size > 1 or self.sieve is not None
            nearest = label_window(
                self.palette,
                points,
                get_window_shape(neighborhood),
                round_centers=self.command == "quantize" and self.options.paint == "mean",
                prefer_histogram=not (is_filtered or preprocessing.smooth),
            )
            if self.legend:
                nearest = self.legend.merge_labels(nearest, self.palette.n_clusters)
            if not (is_filtered or preprocessing.smooth):
                statistics = self._compute_statistics(nearest.points, nearest.point_labels)
                return LabeledChunk(nearest.pixel_labels, statistics)
            labels = self._filter_labels(nearest.pixel_labels, neighborhood, window)
        if halo_window != window or preprocessing.smooth:  # Statistics describe the input's values.
            chunk = chunk.crop_window(get_relative_window(window, halo_window))
            points = preprocessing.select_points(chunk, pixel_format)
        point_labels = labels.ravel() if points.valid is None else labels.ravel()[points.valid]
        return LabeledChunk(labels, self._compute_statistics(points, point_labels))

    @property
    def _is_dithered(self) -> bool:
        return self.command == "quantize" and self.options.dither is not None

    @property
    def _filter_size(self) -> int:
        return (self.command == "segment" and self.options.majority) or 1

    def _dither_chunk(
        self, chunk: MaskedChunk, points: Points, halo_window: Window, window: Window
    ) -> Array:
        from kmeans_dask.core.labeling.dither import dither_window

        palette, options = self.palette, self.options
        assert options.dither
        space, band_count = FeatureSpace(palette.format, palette.space), palette.format.bands
        shape = get_window_shape(halo_window)
        features = space.transform(chunk.values[..., :band_count].reshape(-1, band_count))
        features = features.reshape(*shape, band_count)
        valid = None if points.valid is None else points.valid.reshape(shape)
        centers = space.transform(self.output_values.astype(np.float64))
        labels = np.empty(get_window_shape(window), np.uint16)
        for plane_index in np.ndindex(shape[:-2]):
            labels[plane_index] = dither_window(
                features[plane_index],
                None if valid is None else valid[plane_index],
                halo_window[-2:],
                window[-2:],
                centers,
                palette.distance,
                options.dither,
                options.dither_strength,
                space.grey_axis,
            )
        if valid is not None:
            labels[~valid[get_relative_window(window, halo_window)]] = palette.n_clusters
        return labels

    def _filter_labels(self, labels: Array, neighborhood: Window, window: Window) -> Array:
        """Filter the `labels` of `neighborhood` in place, and return those of `window`."""
        for plane_index in np.ndindex(labels.shape[:-2]):
            plane = labels[plane_index]
            if self._filter_size > 1:
                from kmeans_dask.core.labeling.majority import apply_majority_filter

                plane[...] = apply_majority_filter(plane, self.class_count, self._filter_size)
            if self.sieve:
                self.sieve.filter_plane(plane, neighborhood, window, self.class_count)
        return labels[get_relative_window(window, neighborhood)]

    def _compute_statistics(self, points: Points, labels: Array) -> ErrorStatistics:
        if self.palette.preprocessing.min_bands:
            sums, errors = compute_valid_band_sums(points.values, labels, self.output_values)
            return ErrorStatistics(sums, errors if self.options.class_table else None)
        arguments = points.values, points.weights, labels, self.output_values.astype(np.float64)
        squared_errors = (
            compute_cluster_squared_errors(*arguments) if self.options.class_table else None
        )
        visible_error, pixel_format = None, self.palette.format
        if pixel_format.has_opacity and (
            self.command != "quantize" or _has_translucency(points.values, self.output_values)
        ):
            visible_error = compute_visible_error(*arguments)
        return ErrorStatistics(compute_partial_sums(*arguments), squared_errors, visible_error)
