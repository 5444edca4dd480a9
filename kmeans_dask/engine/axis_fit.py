"""Fitting of a separate palette to each index of one axis of an image, for `per_axis`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import MaskedChunk, Window, get_window_shape, make_full_window
from kmeans_dask.engine.chunking import compute_chunk_area
from kmeans_dask.engine.fit import fit_sources
from kmeans_dask.engine.passes.blocks import BlockResult
from kmeans_dask.engine.passes.checkpoint import Checkpoint
from kmeans_dask.engine.sources import (
    SourceReader,
    attach_window_values,
    crop_page,
    format_worker_crash,
    is_lazy_page,
    strip_pixels,
)
from kmeans_dask.errors import InputError, NoValidPixelsError
from kmeans_dask.execution.base import Task, WorkerCrash
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io.axes import get_axis_role
from kmeans_dask.io.conversion import promote_formats
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.palettes.json_file import palette_from_json, palette_to_json
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.readers import InMemoryRaster

CHECKPOINT_NAME = "fit-per-axis"
_PAGE_AXIS = "page"


def find_fit_axis(pages: Sequence[Raster], name: str) -> int:
    """Return the position of the axis `name` in (page, *leading axes), or raise `InputError`.

    't' also finds an axis called 'time', or the only axis if that has no name of its own.
    """
    has_same_axes = len({page.axes for page in pages}) == 1
    names = dict(enumerate(pages[0].axes[:-2] if has_same_axes else (), 1))
    names = {0: _PAGE_AXIS, **names} if len(pages) > 1 else names
    role, spellings = get_axis_role(name), (name.casefold(), f"axis_{name}")
    unnamed = {i for i, axis in names.items() if axis == _PAGE_AXIS or axis.startswith("axis_")}
    matches = [i for i, axis in names.items() if axis.casefold() in spellings]
    if not matches and role in ("time", "depth"):
        matches = [i for i in names.keys() - unnamed if get_axis_role(names[i]) == role]
        matches = matches or list(unnamed if len(names) == 1 else ())
    if len(matches) == 1:
        return matches[0]
    advice = f"Set it to one of: {', '.join(names.values())}." if names else "Remove it."
    raise InputError(
        f"{pages[0].name} has no axis {name!r} besides its rows, columns and bands, "
        f"as `per_axis` requires. {advice}"
    )


def fit_per_axis(
    pages: Sequence[Raster],
    axis: int,
    reader: SourceReader,
    context: ExecutionContext,
    initial_palette: BasePalette | None,
    fingerprint: object,
) -> list[BasePalette | None]:
    """Return the palette of each index of `axis`, or None for one without a valid pixel.

    Each is the palette of that index as an image of its own. An interrupted run resumes from the
    blob `CHECKPOINT_NAME`, which the caller drops once the output is written.
    """
    pixel_format = promote_formats(map(reader.get_clustering_format, pages))
    fitter = _IndexFitter(axis, reader.with_pixel_format(pixel_format), initial_palette)
    checkpoint = Checkpoint(context.blob_store, CHECKPOINT_NAME, fingerprint)
    documents: list[bytes] = checkpoint.start_next_pass()[1].partial_result or []
    index_count = max(page.shape[axis - 1] for page in pages) if axis else len(pages)
    indices = range(len(documents), index_count)
    for new_documents in fitter.fit_indices(pages, indices, context, fingerprint):
        documents += new_documents
        checkpoint.update_pass(len(documents), BlockResult(documents))
        context.report_progress("Fitting", len(documents), index_count, "palettes")
    if not any(documents):  # This raises the usual error, or accepts a transparent picture.
        return [fit_sources([list(pages)], reader, context).palette] * index_count
    return [palette_from_json(text, CHECKPOINT_NAME) if text else None for text in documents]


@dataclasses.dataclass(frozen=True)
class _IndexFitter:
    """Fits indices of `axis`. A result is the JSON of a palette, or empty without valid pixels."""

    axis: int
    reader: SourceReader
    initial_palette: BasePalette | None

    def fit_indices(
        self, pages: Sequence[Raster], indices: range, context: ExecutionContext, key: object
    ) -> Iterator[list[bytes]]:
        """Yield the results in order. Small indices share a task, and a large one has all cores."""
        index_size = max(map(self._count_pixels, [pages] if self.axis else [[p] for p in pages]))
        chunk_size, runner = self.reader.settings.chunk_size, context.runner
        group_size = compute_chunk_area(pages[0].format, chunk_size) // index_size
        if not group_size:
            context = ExecutionContext(runner, blob_store=context.blob_store)
            for index in indices:
                windows = self._list_windows(pages, range(index, index + 1))
                index_pages = list(itertools.starmap(self._crop_page, windows))
                yield [self._fit_pages(index_pages, context, (key, index))]
            return
        group_size = min(group_size, math.ceil(len(indices) / runner.core_count)) or 1
        groups = [indices[i : i + group_size] for i in range(0, len(indices), group_size)]
        tasks = self._iter_tasks(pages, groups, runner.shares_memory)
        for _, result in runner.map_tasks(tasks, name="fit", ordered=True):
            if isinstance(result, WorkerCrash):
                raise InputError(format_worker_crash(pages[0].name, chunk_size))
            yield [document for _, document in sorted(result.partial_result)]

    def _iter_tasks(
        self, pages: Sequence[Raster], groups: list[range], shares_memory: bool
    ) -> Iterator[Task]:
        if not groups:
            return
        page = pages[0]
        if is_lazy_page(page):
            yield self._make_array_task(page, groups)
        elif len(pages) == 1 and not page.random_access:
            yield functools.partial(self._fit_sequential_page, page, groups)
        else:
            for group in groups:
                windows = self._list_windows(pages, group)
                if isinstance(page, ArrayRaster) and not shares_memory:
                    windows = [(crop_page(page, window), window) for _, window in windows]
                yield functools.partial(self._fit_windows, group, windows)

    def _make_array_task(self, page: ArrayRaster, groups: list[range]) -> Task:
        """Return one graph for all `groups`, so that a Dask array is computed once."""
        from kmeans_dask.engine.passes.graphs import map_windows, select_windows, sum_blocks

        slices = [[axis] for axis in make_full_window(page.array.shape)]
        slices[self.axis - 1] = [slice(group.start, group.stop) for group in groups]
        fit_block = functools.partial(self._fit_block, strip_pixels(page))
        blocks = select_windows(page.array, slices)
        return sum_blocks(map_windows(fit_block, [blocks], "fit", slices[:-1]), "fit")

    def _fit_block(self, page: Raster, window: Window, values: Any) -> BlockResult:
        span = window[self.axis - 1]
        page = attach_window_values(page, window, values)
        return self._fit_windows(range(span.start, span.stop), [(page, window)])

    def _fit_sequential_page(self, page: Raster, groups: list[range]) -> BlockResult:
        indices = [index for group in groups for index in group]
        windows = [self._list_windows([page], range(i, i + 1))[0][1] for i in indices]
        chunks = zip(indices, page.read(windows), strict=True)
        return _make_result((i, self._fit_pages([_wrap_chunk(page, chunk)])) for i, chunk in chunks)

    def _fit_windows(self, indices: range, windows: list[tuple[Raster, Window]]) -> BlockResult:
        """Read the `windows` that hold `indices` once, and fit each index in memory."""
        pages = []
        for source_page, window in windows:
            page = self.reader.convert_page(source_page)
            pages.append(_wrap_chunk(page, *page.read([window])))
        results = []
        for offset, index in enumerate(indices):
            index_pages = [
                _wrap_chunk(page, *page.read([window]))
                for page, window in self._list_windows(pages, range(offset, offset + 1))
            ]
            results.append((index, self._fit_pages(index_pages)))
        return _make_result(results)

    def _fit_pages(
        self, pages: list[Raster], context: ExecutionContext | None = None, key: object = None
    ) -> bytes:
        context = context or ExecutionContext()
        try:
            palette, _ = fit_sources([pages], self.reader, context, self.initial_palette, key)
        except NoValidPixelsError:
            return b""
        return palette_to_json(palette)

    def _list_windows(self, pages: Sequence[Raster], indices: range) -> list[tuple[Raster, Window]]:
        """Return each page that has some of `indices`, with the window that holds them."""
        if not self.axis:
            return [(pages[index], make_full_window(pages[index].shape)) for index in indices]
        windows = []
        for page in pages:
            window, length = list(make_full_window(page.shape)), page.shape[self.axis - 1]
            window[self.axis - 1] = slice(indices.start, min(indices.stop, length))
            if indices.start < length:
                windows.append((page, tuple(window)))
        return windows

    def _count_pixels(self, pages: Sequence[Raster]) -> int:
        """Return the pixel count of the first index of `pages`."""
        return sum(math.prod(get_window_shape(w)) for _, w in self._list_windows(pages, range(1)))

    def _crop_page(self, page: Raster, window: Window) -> Raster:
        shape = get_window_shape(window)
        fields: dict[str, Any] = {
            "shape": shape,
            "chunks": tuple(map(min, page.chunks, shape, strict=True)),
        }
        # A mask is matched with the whole array, so it must be applied before the crop.
        if isinstance(page, ArrayRaster) and not self.reader.settings.mask:
            return dataclasses.replace(page, array=page.array[window], **fields)
        page = self.reader.convert_page(page)
        return _CroppedRaster(**page.get_base_fields(**fields), source=page, window=window)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CroppedRaster(Raster):
    source: Raster
    window: Window

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        return self.source.read(
            tuple(
                slice(axis.start + outer.start, axis.stop + outer.start)
                for axis, outer in zip(window, self.window, strict=True)
            )
            for window in windows
        )


def _wrap_chunk(page: Raster, chunk: MaskedChunk) -> Raster:
    shape = chunk.values.shape[:-1]
    fields = page.get_base_fields(shape=shape, chunks=(1,) * len(shape), random_access=True)
    return InMemoryRaster(**fields, pixels=chunk)


def _make_result(indexed_documents: Iterable[tuple[int, bytes]]) -> BlockResult:
    return BlockResult(list(indexed_documents))
