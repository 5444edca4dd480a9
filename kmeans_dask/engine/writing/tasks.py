"""The tasks that encode the regions of one output."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from kmeans_dask.core.labeling.chunk_labeler import ErrorStatistics
from kmeans_dask.core.pixels import (
    Array,
    make_full_window,
)
from kmeans_dask.engine.chunking import (
    compute_chunk_area,
    split_range,
)
from kmeans_dask.engine.passes.blocks import sum_pairwise
from kmeans_dask.engine.passes.chunked_images import PersistedRaster
from kmeans_dask.engine.sources import (
    count_pixels,
    crop_page,
    format_worker_crash,
    strip_pixels,
)
from kmeans_dask.engine.writing.region_encoder import RegionEncoder, RegionRun
from kmeans_dask.errors import InputError
from kmeans_dask.execution.base import Runner, Task, WorkerCrash
from kmeans_dask.execution.batches import split_work
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.raster import Raster

_WORK_PER_REGION = 1 / 64  # In chunks: storing a region, or reading the statistics of a staged one.


def iter_region_tasks(
    encoder: RegionEncoder,
    pages: Sequence[Raster],
    region_sizes: Sequence[Array],
    staged_indices: set[int],
    runner: Runner,
) -> Iterator[tuple[Task, int]]:
    """Yield tasks of equal work that cover all regions, each with its pixel count."""
    page_starts = list(itertools.accumulate(map(len, region_sizes), initial=0))
    pixel_counts = np.concatenate(region_sizes)
    pending_counts = pixel_counts.copy()
    pending_counts[list(staged_indices)] = 0
    # A page without random access is decoded from its start, so it belongs to one task.
    item_starts = [
        index
        for page, (start, stop) in zip(pages, itertools.pairwise(page_starts), strict=True)
        for index in (range(start, stop) if page.random_access else [start])
    ]
    chunk_area = compute_chunk_area(pages[0].format, encoder.reader.settings.chunk_size)
    item_work = np.add.reduceat(pending_counts / chunk_area + _WORK_PER_REGION, item_starts)
    item_starts.append(page_starts[-1])
    for items in split_work(item_work, runner):
        indices = range(item_starts[items.start], item_starts[items.stop])
        staged_in_task = frozenset(staged_indices.intersection(indices))
        runs = [
            RegionRun(index, pages[index], page_starts[index], regions, staged_in_task)
            for index, regions in split_range(indices, page_starts)
        ]
        if not runner.shares_memory:
            runs = [cropped_run for run in runs for cropped_run in _crop_run(run, encoder)]
        pixel_count = int(pixel_counts[indices.start : indices.stop].sum())
        yield functools.partial(encoder.encode_runs, runs), pixel_count


def _crop_run(run: RegionRun, encoder: RegionEncoder) -> Iterator[RegionRun]:
    """Split the run of an in-memory array into runs that carry only the pixels that they read."""
    if not isinstance(page := run.page, ArrayRaster):
        yield run
        return
    for index, window in enumerate(
        encoder.list_windows(run.page_index, run.regions), run.regions.start
    ):
        cropped_page = crop_page(page, encoder.labeler.get_halo_window(window, page.shape))
        yield run._replace(page=cropped_page, regions=slice(index, index + 1))


def make_array_task(encoder: RegionEncoder, page: ArrayRaster) -> Task:
    """Return one graph that encodes all regions of a Dask array, so that it is computed once."""
    from kmeans_dask.engine.passes.graphs import map_windows, select_windows, sum_blocks

    full_window = make_full_window(page.shape)
    axis_slices, halo_slices = [], []
    for axis, region_length in enumerate(encoder.writer.get_region_shape(0)):
        # A block is one region, or whole regions if the persisted blocks are larger.
        block_lengths = page.array.chunks[axis] if isinstance(page, PersistedRaster) else ()
        ends = (end - end % region_length for end in itertools.accumulate(block_lengths[:-1]))
        starts = dict.fromkeys(
            [0, *ends] if block_lengths else range(0, page.shape[axis], region_length)
        )
        slices = list(itertools.starmap(slice, itertools.pairwise([*starts, page.shape[axis]])))
        windows = ((*full_window[:axis], span, *full_window[axis + 1 :]) for span in slices)
        axis_slices.append(slices)
        halo_slices.append([encoder.labeler.get_halo_window(w, page.shape)[axis] for w in windows])
    blocks = select_windows(page.array, [*halo_slices, [slice(0, page.format.bands)]])
    encode_block = functools.partial(encoder.encode_block, strip_pixels(page))
    return sum_blocks(map_windows(encode_block, [blocks], "write", axis_slices), "write")


def run_region_tasks(
    tasks: Iterator[tuple[Task, int]],
    encoder: RegionEncoder,
    pages: Sequence[Raster],
    context: ExecutionContext,
) -> tuple[ErrorStatistics, list[bytes]]:
    """Run `tasks`, and return the statistics of all regions and those that were not staged."""
    pixel_counts, results = [], {}
    total_pixels, completed_pixels = count_pixels(pages), 0

    def iter_tasks() -> Iterator[Task]:
        for task, pixel_count in tasks:
            pixel_counts.append(pixel_count)
            yield task

    for index, result in context.runner.map_tasks(iter_tasks(), name="write"):
        if isinstance(result, WorkerCrash):
            raise InputError(format_worker_crash(pages[0].name, encoder.reader.settings.chunk_size))
        results[index] = result
        completed_pixels += pixel_counts[index]
        context.report_progress("Writing", completed_pixels, total_pixels, "pixels")
    statistics, encoded_regions = sum_pairwise(map(results.pop, sorted(results))).partial_result
    return statistics, encoded_regions
