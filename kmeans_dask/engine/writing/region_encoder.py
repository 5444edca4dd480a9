"""Reading, labelling and encoding of an output's regions on a worker."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.core.labeling.chunk_labeler import ChunkLabeler, ErrorStatistics
from kmeans_dask.core.pixels import (
    Window,
    get_relative_window,
    get_window_shape,
    make_full_window,
    split_window,
)
from kmeans_dask.core.reductions import PartialResults
from kmeans_dask.engine.chunking import (
    list_chunk_windows,
)
from kmeans_dask.engine.halo_reads import read_halo_windows
from kmeans_dask.engine.passes.blocks import BlockResult, sum_pairwise
from kmeans_dask.engine.sources import (
    SourceReader,
    attach_window_values,
)
from kmeans_dask.engine.writing.staged_regions import StagedRegions
from kmeans_dask.io.formats.base_writer import Region, Writer
from kmeans_dask.io.raster import Raster

type _IndexedRegion = tuple[int, Region]


class RegionRun(NamedTuple):
    """The consecutive `regions` of one page, whose first region has the index `page_start`."""

    page_index: int
    page: Raster
    page_start: int
    regions: slice
    staged_indices: frozenset[int]


@dataclasses.dataclass(frozen=True)
class RegionEncoder:
    """Reads, labels and encodes regions on a worker.

    A result is a `BlockResult` of (statistics, the encoded regions that were not staged).
    """

    writer: Writer
    labeler: ChunkLabeler
    reader: SourceReader
    staged: StagedRegions | None

    def encode_runs(self, runs: Sequence[RegionRun]) -> BlockResult:
        """Encode the regions of `runs`, except those that an earlier run staged."""
        results = []
        for run in runs:
            pending = []
            windows = self.list_windows(run.page_index, run.regions)
            for index, window in enumerate(windows, run.page_start + run.regions.start):
                region, statistics = Region(run.page_index, window), None
                if self.staged is not None and index in run.staged_indices:
                    statistics = self.staged.read_statistics(index)
                # A power failure can damage any of the files that a region was staged in.
                if statistics is not None and self.writer.is_region_intact(region):
                    results.append(_make_result(statistics, []))
                else:
                    pending.append((index, region))
            if pending:
                results.append(sum_pairwise(self.encode_regions(pending, run.page)))
        return sum_pairwise(results)

    def encode_block(self, page: Raster, window: Window, values: Any) -> BlockResult:
        """Encode the regions in `window` of an array, given the `values` of its halo window."""
        region_shape = self.writer.get_region_shape(0)
        grid_shape = [
            math.ceil(size / step) for size, step in zip(page.shape, region_shape, strict=True)
        ]
        regions = []
        for region_window in split_window(window, region_shape):
            position = [
                axis.start // step for axis, step in zip(region_window, region_shape, strict=True)
            ]
            index = int(np.ravel_multi_index(position, grid_shape))
            regions.append((index, Region(0, region_window)))
        page = attach_window_values(page, self.labeler.get_halo_window(window, page.shape), values)
        return sum_pairwise(self.encode_regions(regions, page))

    def list_windows(self, page_index: int, regions: slice) -> list[Window]:
        """Return the windows of the `regions` of one page."""
        page_window = make_full_window(self.writer.pages[page_index].shape)
        return list_chunk_windows(page_window, self.writer.get_region_shape(page_index), regions)

    def encode_regions(
        self, regions: Sequence[_IndexedRegion], page: Raster
    ) -> Iterator[BlockResult]:
        """Encode `regions` in one sequential read of `page`."""
        page = self.reader.convert_page(page)
        region_windows = [self._split_region(region, page) for _, region in regions]
        halo_windows = (
            self.labeler.get_halo_window(window, page.shape)
            for window in itertools.chain.from_iterable(region_windows)
        )
        chunks = read_halo_windows(page, halo_windows)
        labeler = self.labeler.select_page(regions[0][1].page_index)
        encoding = self.writer.label_encoding
        max_label = encoding.n_clusters - (not encoding.has_nodata)
        for (index, region), windows in zip(regions, region_windows, strict=True):
            shape = get_window_shape(region.window)
            labels = np.empty(shape, np.min_scalar_type(max_label))
            alpha = np.empty(shape, encoding.format.dtype) if encoding.preserves_alpha else None
            chunk_statistics = []
            for window, chunk in zip(windows, chunks, strict=False):
                halo_window = self.labeler.get_halo_window(window, page.shape)
                target = get_relative_window(window, region.window)
                labels[target], statistics = labeler.label_chunk(chunk, halo_window, window)
                chunk_statistics.append(statistics)
                if alpha is not None:
                    last_band = chunk.values[get_relative_window(window, halo_window)][..., -1]
                    alpha[target] = last_band if page.format.alpha else page.format.white_level
            encoded_region = self.writer.encode_region(region, labels, alpha)
            statistics = functools.reduce(operator.add, chunk_statistics)
            if self.staged is not None:
                self.staged.write_region(index, encoded_region, statistics)
            yield _make_result(statistics, [encoded_region] if self.staged is None else [])

    def _split_region(self, region: Region, page: Raster) -> list[Window]:
        """Split `region` along x, so that a wide strip is in memory only as labels."""
        if not page.random_access:
            return [region.window]
        chunk_width = self.writer.chunk_shapes[region.page_index][-1]
        return list(split_window(region.window, (*page.shape[:-1], chunk_width)))


def _make_result(statistics: ErrorStatistics, encoded_regions: list[bytes]) -> BlockResult:
    return BlockResult(PartialResults((statistics, encoded_regions)))
