"""Writing of one output: its label encoding, the staging of its regions, and its publication."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from kmeans_dask._version import __version__
from kmeans_dask.core.labeling.chunk_labeler import ChunkLabeler, ErrorStatistics
from kmeans_dask.core.labeling.plane_labeler import PlaneLabeler
from kmeans_dask.core.pixels import (
    Array,
)
from kmeans_dask.engine.chunking import (
    align_chunk_shape,
    compute_chunk_shape,
    compute_chunk_sizes,
)
from kmeans_dask.engine.sources import (
    SourceReader,
    count_pixels,
    is_lazy_page,
    strip_pixels,
)
from kmeans_dask.engine.writing.region_encoder import RegionEncoder
from kmeans_dask.engine.writing.staged_regions import StagedRegions
from kmeans_dask.engine.writing.tasks import iter_region_tasks, make_array_task, run_region_tasks
from kmeans_dask.errors import InputError
from kmeans_dask.execution.batches import RunnerMap
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.formats.base_writer import LabelEncoding, OutputTooLargeError, Writer
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.readers import InMemoryRaster

type WriterFactory = Callable[..., Writer]
"""Called with the keywords `pages`, `label_encoding`, `chunk_shapes` and `row_alignment`."""


def write_output(
    pages: Sequence[Raster],
    labeler: ChunkLabeler,
    reader: SourceReader,
    make_writer: WriterFactory,
    context: ExecutionContext,
    *,
    all_valid: bool = False,
) -> ErrorStatistics:
    """Label `pages`, write them as one output, and return the error statistics.

    Pass `all_valid=True` if the pages are known to contain no nodata. Unless the pages are in
    memory, encoded regions are staged on storage, and a later run on the same file reuses them.
    """
    cell_size = labeler.sieve.cell_size if labeler.sieve else 1
    chunk_shapes = [
        align_chunk_shape(page, compute_chunk_shape(page, reader.settings.chunk_size), cell_size)
        for page in pages
    ]
    writer = make_writer(
        pages=[reader.convert_page(strip_pixels(page)) for page in pages],
        label_encoding=_make_label_encoding(pages, labeler, reader, all_valid),
        chunk_shapes=chunk_shapes,
        row_alignment=cell_size,
    )
    region_sizes = [
        compute_chunk_sizes(page.shape, writer.get_region_shape(index))
        for index, page in enumerate(pages)
    ]
    staged = StagedRegions(writer.output, sum(map(len, region_sizes)))
    is_in_memory = all(isinstance(page, InMemoryRaster) for page in pages)
    is_resumable = not any(isinstance(page, ArrayRaster) for page in pages)
    staged_indices: set[int] = set()
    if not is_in_memory:
        writer.check_lease()  # `resume` may delete what a later run has staged.
        key = _compute_staging_key(writer, labeler) if is_resumable else None
        staged_indices = staged.resume(key)
    encoder = RegionEncoder(writer, labeler, reader, None if is_in_memory else staged)
    try:
        writer.prepare_output()
        if is_lazy_page(pages[0]):
            tasks = iter([(make_array_task(encoder, pages[0]), count_pixels(pages))])
        else:
            tasks = iter_region_tasks(encoder, pages, region_sizes, staged_indices, context.runner)
        statistics, encoded_regions = run_region_tasks(tasks, encoder, pages, context)
        if is_in_memory:
            writer.commit_output(encoded_regions)
        else:
            parallel_map = RunnerMap(context.runner, "publish")
            writer.distribute_commit(staged, parallel_map)
            staged.discard(parallel_map)
    except BaseException as error:
        if is_in_memory or not is_resumable or isinstance(error, InputError | OutputTooLargeError):
            staged.discard()
        raise
    return statistics


def _make_label_encoding(
    pages: Sequence[Raster], labeler: ChunkLabeler, reader: SourceReader, all_valid: bool
) -> LabelEncoding:
    pixel_format = labeler.palette.format
    has_alpha = any(page.format.alpha for page in pages)
    preserves_alpha = labeler.command == "quantize" and has_alpha and not pixel_format.alpha
    may_have_nodata = bool(labeler.palette.preprocessing.background) or any(
        reader.convert_page(page).maskable
        or (np.dtype(page.format.dtype).kind == "f" and not isinstance(page, InMemoryRaster))
        for page in pages
    )
    return LabelEncoding(
        command="quantize" if labeler.command == "quantize" else "segment",
        values=labeler.output_values,
        format=pixel_format.with_alpha() if preserves_alpha else pixel_format,
        colors=labeler.class_colors,
        names=labeler.legend.names if labeler.legend else (),
        has_nodata=may_have_nodata and not all_valid,
        is_normalized=bool(labeler.palette.preprocessing.normalize),
        preserves_alpha=preserves_alpha,
        has_translucency=preserves_alpha and any(map(_may_be_translucent, pages)),
        axis_centers=_get_axis_centers(pages[0], labeler),
    )


def _get_axis_centers(page: Raster, labeler: ChunkLabeler) -> tuple[str, Array] | None:
    if not isinstance(labeler, PlaneLabeler) or labeler.axis is None:
        return None
    return ("page", *page.axes)[labeler.axis], labeler.index_centers


def _may_be_translucent(page: Raster) -> bool:
    """Return whether a pixel of `page` may be neither fully transparent nor fully opaque."""
    if not page.format.alpha or not isinstance(page, InMemoryRaster):
        return page.format.alpha
    alpha = page.pixels.values[..., -1]
    return bool(((alpha != 0) & (alpha != page.format.white_level)).any())


def _compute_staging_key(writer: Writer, labeler: ChunkLabeler) -> str:
    """Hash the parameters that must be equal for a later run to reuse the staged regions."""
    region_shapes = [writer.get_region_shape(index) for index in range(len(writer.pages))]
    tables = list(labeler.options.table_paths)
    has_nodata = writer.label_encoding.has_nodata
    parameters = (__version__, writer.source_key, region_shapes, has_nodata, tables)
    description = repr((*parameters, labeler.palette.preprocessing))
    digest = hashlib.sha256(description.encode() + labeler.palette.centers.tobytes())
    return digest.hexdigest()[:16]
