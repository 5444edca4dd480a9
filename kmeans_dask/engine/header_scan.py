"""The pixel count and format of every input, read from the headers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.engine.chunking import should_split_image
from kmeans_dask.engine.sources import (
    Source,
    SourceReader,
    count_pixels,
    format_worker_crash,
    get_source_name,
)
from kmeans_dask.errors import InputError
from kmeans_dask.execution.base import Task, WorkerCrash
from kmeans_dask.execution.batches import map_batches, split_work
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io.conversion import InputFormat, promote_formats, resolve_shared_format
from kmeans_dask.io.raster import Raster

_WORK_PER_HEADER = 1 / 8  # In chunks: mostly the latency of a network file system.
_MAX_INCOMPATIBLE_FRACTION = 0.1


class _HeaderBatch(NamedTuple):
    """The headers of consecutive inputs, in the form of `HeaderScan`, by position in the batch."""

    pixel_counts: list[int]
    format_ids: list[int]
    id_by_format: dict[InputFormat, int]
    split_pages: dict[int, list[Raster]]
    failures: dict[int, str]


class HeaderScan:
    """The headers of `sources`, in a few bytes per input. Everything is keyed by input index."""

    def __init__(
        self, sources: Sequence[Source], reader: SourceReader, context: ExecutionContext
    ) -> None:
        self.sources = sources
        self.pixel_counts = np.zeros(len(sources), np.int64)
        self.split_pages: dict[int, list[Raster]] = {}
        """The open pages of each image that is split among tasks."""
        self.failures: dict[int, str] = {}
        """The error message of each failed input."""
        self._chunk_size = reader.settings.chunk_size
        self._id_by_format: dict[InputFormat, int] = {}
        self._format_ids = np.zeros(len(sources), np.int32)
        self._read_headers = functools.partial(_read_headers, reader, len(sources))
        if isinstance(sources[0], list):
            self._record_headers(range(len(sources)), self._read_headers(sources))
        else:
            self._scan_on_workers(context)

    def get_valid_indices(self) -> Array:
        """Return the indices of the inputs that have not failed."""
        indices = np.arange(len(self.sources))
        return np.delete(indices, list(self.failures)) if self.failures else indices

    def check_any_valid(self) -> None:
        """Raise `InputError` with the first input's error message if every input has failed."""
        if len(self.failures) == len(self.sources):
            prefix = "No input can be read. " if len(self.sources) > 1 else ""
            raise InputError(prefix + self.failures[0])

    def resolve_common_format(self) -> PixelFormat:
        """Return the pixel format to which the valid inputs are converted.

        Inputs that are incompatible with the more frequent formats are added to `failures`. If they
        exceed `_MAX_INCOMPATIBLE_FRACTION` of the valid inputs, raise `InputError` instead.
        """
        self.check_any_valid()
        if len(input_formats := list(self._id_by_format)) == 1:
            return resolve_shared_format(input_formats)
        valid_indices = self.get_valid_indices()
        format_ids = self._format_ids[valid_indices]
        format_counts = np.bincount(format_ids)
        compatible_formats: list[InputFormat] = []
        format_errors = {}
        for format_id in sorted(
            format_counts.nonzero()[0].tolist(), key=lambda i: -format_counts[i]
        ):
            try:
                pixel_format = resolve_shared_format(
                    [*compatible_formats, input_formats[format_id]]
                )
                compatible_formats.append(input_formats[format_id])
            except InputError as error:
                format_errors[format_id] = error
        if not format_errors:
            return pixel_format
        incompatible_inputs = {
            index: f"{get_source_name(self.sources[index])} is incompatible with most inputs. "
            f"{format_errors[self._format_ids[index]]}"
            for index in valid_indices[np.isin(format_ids, list(format_errors))].tolist()
        }
        if len(incompatible_inputs) > _MAX_INCOMPATIBLE_FRACTION * len(valid_indices):
            raise InputError(next(iter(incompatible_inputs.values())))
        self.failures |= incompatible_inputs
        return pixel_format

    def _scan_on_workers(self, context: ExecutionContext) -> None:
        def make_task(batch: range) -> Task:
            return functools.partial(self._read_headers, list(map(self.sources.__getitem__, batch)))

        runner, input_count = context.runner.file_runner, len(self.sources)
        batches = split_work(np.full(input_count, _WORK_PER_HEADER), runner)
        for batch, headers in map_batches(
            runner, make_task, batches, name="read-headers", ordered=True
        ):
            if isinstance(headers, WorkerCrash):
                source = self.sources[batch.start]
                self.failures[batch.start] = format_worker_crash(source, self._chunk_size)
            else:
                self._record_headers(batch, headers)
            context.report_progress("Reading headers", batch.stop, input_count, "files")

    def _record_headers(self, indices: range, headers: _HeaderBatch) -> None:
        span, known_ids = slice(indices.start, indices.stop), self._id_by_format
        self.pixel_counts[span] = headers.pixel_counts
        if ids := [known_ids.setdefault(key, len(known_ids)) for key in headers.id_by_format]:
            self._format_ids[span] = np.take(ids, headers.format_ids)
        self.split_pages |= {indices[i]: pages for i, pages in headers.split_pages.items()}
        self.failures |= {indices[i]: message for i, message in headers.failures.items()}


def _read_headers(
    reader: SourceReader, input_count: int, sources: Sequence[Source]
) -> _HeaderBatch:
    """Read the headers of `sources`, which belong to a job of `input_count` inputs."""
    headers = _HeaderBatch([0] * len(sources), [0] * len(sources), {}, {}, {})
    known_ids = headers.id_by_format
    for position, source in enumerate(sources):
        try:
            pages = reader.open_pages(source)
            pixel_format = promote_formats(map(reader.get_clustering_format, pages))
        except InputError as error:
            headers.failures[position] = str(error)
            continue
        input_format = InputFormat.from_metadata(pixel_format, pages[0].metadata)
        headers.format_ids[position] = known_ids.setdefault(input_format, len(known_ids))
        headers.pixel_counts[position] = count_pixels(pages)
        if pages is source or should_split_image(pages, reader.settings.chunk_size, input_count):
            headers.split_pages[position] = pages
    return headers
