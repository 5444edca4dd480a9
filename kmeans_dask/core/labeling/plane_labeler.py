"""Labelling of each two-dimensional plane separately, with one palette or with one per index."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Self

import numpy as np

from kmeans_dask.core.labeling.chunk_labeler import ChunkLabeler, ErrorStatistics, LabeledChunk
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.partial_sums import PartialSums
from kmeans_dask.core.pixels import Array, MaskedChunk, Window, get_window_shape
from kmeans_dask.settings import Command, RenderOptions

type PlaneKey = tuple[int, ...]
"""The index of a page, then the index along each of its leading axes."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PlaneStatistics(ErrorStatistics):
    """The statistics of each plane. With several palettes, the totals have counts but no bands."""

    planes: dict[PlaneKey, ErrorStatistics]

    def __add__(self, other: ErrorStatistics) -> PlaneStatistics:
        assert isinstance(other, PlaneStatistics)
        planes = self.planes | other.planes
        for key in self.planes.keys() & other.planes.keys():
            planes[key] = self.planes[key] + other.planes[key]
        return PlaneStatistics(**vars(super().__add__(other)), planes=planes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlaneLabeler(ChunkLabeler):
    """Labels chunks plane by plane, and returns `PlaneStatistics`.

    With `axis`, each index of that axis has its own palette, and `palette` is the largest. A
    segmentation numbers the classes of each from the start. A quantized image has the distinct
    values of all palettes as its `output_values`.
    """

    axis: int | None = None
    """A position in `PlaneKey`."""
    index_palettes: Sequence[BasePalette | None] = ()
    """The palette of each index of `axis`, or None if that index has no valid pixel."""
    page_index: int = 0

    @classmethod
    def from_palettes(
        cls,
        palettes: Sequence[BasePalette | None],
        axis: int,
        command: Command,
        options: RenderOptions,
    ) -> Self:
        """Return the labeler that applies `palettes` along `axis`."""
        fitted = list(filter(None, palettes))
        largest = max(fitted, key=lambda palette: (palette.n_clusters, palette.n_iter))
        peak = max(palette.peak or 0 for palette in fitted) or None
        palette = dataclasses.replace(largest, peak=peak)
        return cls(palette, command, options, axis=axis, index_palettes=palettes)

    @functools.cached_property
    def output_values(self) -> Array:
        if self.axis is None or self.command != "quantize":
            return super().output_values
        return self._merged_values[0]

    @property
    def index_centers(self) -> Array:
        """The centres, with shape (indices, n_clusters, bands), and NaN where there are fewer."""
        shape = (len(self.index_palettes), self._max_class_count, self.palette.centers.shape[1])
        centers = np.full(shape, np.nan)
        for index, palette in enumerate(self.index_palettes):
            if palette:
                values = self.legend.merge_centers(palette) if self.legend else palette.centers
                centers[index, : len(values)] = values
        return centers

    def get_plane_labeler(self, key: PlaneKey) -> ChunkLabeler:
        """Return the labeler to whose palette the statistics of the plane `key` refer."""
        return self._index_labelers[0 if self.axis is None else key[self.axis]]

    def compute_sse(self, statistics: ErrorStatistics) -> float:
        if self.axis is None:
            return super().compute_sse(statistics)
        assert isinstance(statistics, PlaneStatistics)
        planes_by_index: dict[int, list[ErrorStatistics]] = {}
        for key in sorted(statistics.planes):
            planes_by_index.setdefault(key[self.axis], []).append(statistics.planes[key])
        return sum(
            self._index_labelers[index].compute_sse(functools.reduce(operator.add, planes))
            for index, planes in planes_by_index.items()
        )

    def select_page(self, page_index: int) -> Self:
        return dataclasses.replace(self, page_index=page_index) if page_index else self

    def label_chunk(self, chunk: MaskedChunk, halo_window: Window, window: Window) -> LabeledChunk:
        shape, statistics = get_window_shape(window), []
        nodata_label = len(self.output_values)
        labels = np.empty(shape, np.promote_types(np.min_scalar_type(nodata_label), np.uint16))
        for offsets in np.ndindex(shape[:-2]):
            indices = [axis.start + offset for axis, offset in zip(window, offsets, strict=False)]
            key, plane, position = (
                (self.page_index, *indices),
                _to_slices(offsets),
                _to_slices(indices),
            )
            labeler = self.get_plane_labeler(key)
            valid = None if chunk.valid is None else chunk.valid[plane]
            plane_labels, plane_statistics = labeler.label_chunk(
                MaskedChunk(chunk.values[plane], valid),
                (*position, *halo_window[-2:]),
                (*position, *window[-2:]),
            )
            labels[plane] = self._convert_labels(plane_labels, key)
            statistics.append(self._wrap_statistics(plane_statistics, key))
        return LabeledChunk(labels, functools.reduce(operator.add, statistics))

    @functools.cached_property
    def _index_labelers(self) -> list[ChunkLabeler]:
        fields = {item.name: getattr(self, item.name) for item in dataclasses.fields(ChunkLabeler)}
        labeler = ChunkLabeler(**fields)
        return [
            dataclasses.replace(labeler, palette=palette or self.palette)
            for palette in self.index_palettes or [None]
        ]

    @functools.cached_property
    def _merged_values(self) -> tuple[Array, list[Array]]:
        """The distinct output values of all indices, and each index's positions among them."""
        index_values = [labeler.output_values for labeler in self._index_labelers]
        values, positions = np.unique(np.concatenate(index_values), axis=0, return_inverse=True)
        return values, np.split(positions, np.cumsum(list(map(len, index_values)))[:-1])

    def _convert_labels(self, labels: Array, key: PlaneKey) -> Array:
        """Convert the labels of one plane to indices into `output_values`."""
        if self.axis is None:
            return labels
        nodata_label, class_count = len(self.output_values), self._count_classes(key)
        if self.command == "quantize":
            positions = self._merged_values[1][key[self.axis]]
        elif class_count < nodata_label:
            positions = np.arange(class_count)
        else:
            return labels
        table = np.append(positions, nodata_label).astype(np.min_scalar_type(nodata_label))
        return table.take(labels)

    @property
    def _max_class_count(self) -> int:
        return len(self.legend.names) if self.legend else self.palette.n_clusters

    def _count_classes(self, key: PlaneKey) -> int:
        return len(self.get_plane_labeler(key).output_values)

    def _wrap_statistics(self, statistics: ErrorStatistics, key: PlaneKey) -> PlaneStatistics:
        if self.axis is None:
            return PlaneStatistics(**vars(statistics), planes={key: statistics})
        counts = np.zeros((self._max_class_count, 1), np.int64)
        counts[: self._count_classes(key), 0] = statistics.partial_sums.counts
        totals = PartialSums(counts, counts[:, :0], np.zeros(0))
        return PlaneStatistics(totals, None, planes={key: statistics})


def _to_slices(indices: Sequence[int]) -> Window:
    return tuple(slice(index, index + 1) for index in indices)
