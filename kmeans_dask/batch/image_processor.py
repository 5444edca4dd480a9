"""The processing of one image: check it, fit a palette if needed, and write the output."""

import contextlib
import dataclasses
import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.batch.state.lease import Lease
from kmeans_dask.batch.tables.image_statistics import find_time_axes
from kmeans_dask.batch.tables.measures import find_varying_areas
from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.labeling.chunk_labeler import ChunkLabeler, ErrorStatistics
from kmeans_dask.core.labeling.legend import Legend
from kmeans_dask.core.labeling.plane_labeler import PlaneLabeler
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import MaskedChunk, Window
from kmeans_dask.engine import axis_fit
from kmeans_dask.engine.chunking import fits_in_memory
from kmeans_dask.engine.fit import fit_sources
from kmeans_dask.engine.palette_matching import adapt_palette
from kmeans_dask.engine.passes.chunked_images import persist_pages
from kmeans_dask.engine.sources import Source, SourceReader, count_pixels
from kmeans_dask.engine.writing.output import WriterFactory, write_output
from kmeans_dask.errors import InputError, KMeansDaskError, OutputError
from kmeans_dask.execution.context import ExecutionContext, ProgressCallback
from kmeans_dask.io.bands.selection import check_stack_band_order
from kmeans_dask.io.conversion import InputFormat, is_display_format, resolve_shared_format
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.formats.base_writer import skip_lease_check
from kmeans_dask.io.formats.image.png.writer import check_png_support
from kmeans_dask.io.formats.null_writer import NullWriter
from kmeans_dask.io.geo.row_order import RowReversedRaster, orient_north_up
from kmeans_dask.io.palettes.json_file import palette_from_json, palette_to_json
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.readers import InMemoryRaster, load_raster
from kmeans_dask.io.writers import get_default_format, get_format_from_suffix, make_writer
from kmeans_dask.redaction import redact
from kmeans_dask.settings import Command, Settings


class ProcessedImage(NamedTuple):
    output: str
    labeler: ChunkLabeler
    statistics: ErrorStatistics
    reader: SourceReader
    """The reader that converts pages to the palette's pixel format."""


@dataclasses.dataclass(frozen=True)
class ImageProcessor:
    """The picklable parameters and steps that turn one image into one output."""

    command: Command
    settings: Settings
    palette: BasePalette | None = None
    """The palette to apply, or None to fit one to each image."""
    initial_palette: BasePalette | None = None
    is_file_output: bool = True
    """Whether a `target` argument is a complete output path, and not a stem."""
    is_palette_fitted: bool = False
    """Whether `palette` comes from the job's shared fit, and not from the user."""
    max_bytes: int | None = None
    """The size limit of an output."""
    lease: Lease | None = None
    source_key: int = 0
    """A hash of the input and the settings, which keys checkpoints and staged data."""
    legend: Legend | None = None

    @property
    def reader(self) -> SourceReader:
        palette_format = self.palette.format if self.palette else None
        return SourceReader(self.settings, self.command, palette_format=palette_format)

    @property
    def _palette_blob_name(self) -> str:
        return f"palette-{self.source_key}"

    def process_image(
        self, pages: list[Raster], target: str, context: ExecutionContext
    ) -> ProcessedImage:
        """Fit a palette if there is none, and write the output."""
        self.reader.check_min_size(pages)
        if not self.palette:
            self._check_output_format(pages, target)  # Fail before a fit that may take hours.
        else:
            check_stack_band_order(self.palette, pages[0], self.settings)
            if self.is_palette_fitted:
                self._check_palette_compatible(pages[0], self.palette)
        pages = self.load_if_small(pages)
        if isinstance(pages[0], InMemoryRaster):  # It is too fast to need checkpoints or progress.
            context = ExecutionContext(context.runner)
        if not self.palette:  # The fit and the output share one computation of a Dask array.
            pages = persist_pages(pages, self.settings, context.runner)
        if self.settings.per_axis:
            return self._process_per_axis(pages, self.settings.per_axis, target, context)
        palette = self.palette or self._load_or_fit_palette(pages, context)
        image = self.write_output(pages, palette, target, context)
        if context.blob_store:
            context.blob_store.drop(self._palette_blob_name)
        return image

    def write_output(
        self, pages: list[Raster], palette: BasePalette, target: str, context: ExecutionContext
    ) -> ProcessedImage:
        """Label `pages` and write them. `palette` is `self.palette`, or was fitted to `pages`."""
        if self.palette:
            palette = adapt_palette(palette, pages[0], self.reader)
        has_time_rows = self.settings.image_table and find_time_axes(pages)
        labeler_class = PlaneLabeler if has_time_rows else ChunkLabeler
        labeler = labeler_class(palette, self.command, self.settings)
        return self._write_labels(
            pages, labeler, [] if self.palette else [palette], target, context
        )

    def _process_per_axis(
        self, pages: list[Raster], axis_name: str, target: str, context: ExecutionContext
    ) -> ProcessedImage:
        axis = axis_fit.find_fit_axis(pages, axis_name)
        palettes = axis_fit.fit_per_axis(
            pages, axis, self.reader, context, self.initial_palette, self.source_key
        )
        labeler = PlaneLabeler.from_palettes(palettes, axis, self.command, self.settings)
        image = self._write_labels(pages, labeler, list(filter(None, palettes)), target, context)
        if context.blob_store:
            context.blob_store.drop(axis_fit.CHECKPOINT_NAME)
        return image

    def _write_labels(
        self,
        pages: list[Raster],
        labeler: ChunkLabeler,
        fitted_palettes: Sequence[BasePalette],
        target: str,
        context: ExecutionContext,
    ) -> ProcessedImage:
        """Write the output. The counts of `fitted_palettes` tell whether all pixels are valid."""
        labeler = dataclasses.replace(labeler, legend=self.legend)
        reader = self.reader.with_pixel_format(labeler.palette.format)
        output, writer_factory = self._make_writer_factory(pages, labeler.palette, target)
        valid_count = sum(item.counts.sum() for item in fitted_palettes if item.counts is not None)
        all_valid = valid_count == count_pixels(pages)
        if not self.is_file_output and isinstance(pages[0], InMemoryRaster):
            # Other files occupy the other cores, and one chunk compresses faster and smaller.
            pages = [dataclasses.replace(page, chunks=page.shape) for page in pages]
        if get_format_from_suffix(output) == "png" and not isinstance(pages[0], ArrayRaster):
            pages = [orient_north_up(page) for page in pages]
        if self.settings.table_paths and (pixel_areas := find_varying_areas(pages)):
            if isinstance(pages[0], RowReversedRaster):
                pixel_areas = pixel_areas.reverse_rows(pages[0].shape[-2])
            labeler = dataclasses.replace(labeler, pixel_areas=pixel_areas)
        pages = wrap_with_progress(pages, "Writing", context)
        statistics = write_output(
            pages, labeler, reader, writer_factory, context, all_valid=all_valid
        )
        return ProcessedImage(output, labeler, statistics, reader)

    def load_if_small(self, pages: list[Raster]) -> list[Raster]:
        """Decode a small file into memory, so that the fit and the output share one read."""
        if isinstance(pages[0], ArrayRaster) or not fits_in_memory(pages, self.settings.chunk_size):
            return pages
        return [load_raster(page) for page in pages]

    def get_output_path(self, pages: Sequence[Raster], target: str) -> str:
        if self.is_file_output or self.settings.attach:
            return target
        return f"{target}.{self.settings.format or get_default_format(pages, self.command)}"

    def check_any_source_supported(self, sources: Sequence[Source]) -> None:
        """Raise the first source's error if the headers show that the settings fail for all."""
        first_error = None
        for source in sources:
            try:
                return self._check_pages_supported(self.reader.open_pages(source))
            except (InputError, OutputError) as error:
                first_error = first_error or error
        raise first_error or InputError("The job has no inputs.")

    def _check_pages_supported(self, pages: list[Raster]) -> None:
        page = pages[0]
        if self.settings.per_axis:
            axis_fit.find_fit_axis(pages, self.settings.per_axis)
        palette = self.palette and adapt_palette(self.palette, page, self.reader)
        self._check_output_format(pages, "output")
        pixel_format = palette.format if palette else self.reader.get_clustering_format(page)
        # Each of these calls raises if an option does not support `pixel_format`.
        self.reader.with_pixel_format(pixel_format).convert_page(page)
        FeatureSpace(pixel_format, self.settings.space)
        placeholder = BasePalette(centers=np.zeros((1, pixel_format.bands)), format=pixel_format)
        placeholder.get_output_values(self.command, self.settings.paint)

    def _check_output_format(self, pages: list[Raster], target: str) -> None:
        if get_format_from_suffix(output := self.get_output_path(pages, target)) == "png":
            pixel_format = self.reader.get_clustering_format(pages[0])
            check_png_support(output, pages, self.command, pixel_format)

    def _check_palette_compatible(self, page: Raster, palette: BasePalette) -> None:
        """Raise `InputError` if the shared fit would have excluded `page` for its pixel format."""
        pixel_format = self.reader.get_clustering_format(page)
        page_format = InputFormat.from_metadata(pixel_format, page.metadata)
        # A palette does not record whether its 8 or 16 bit values were display-referred.
        is_display_referred = is_display_format(palette.format) and page_format.is_display_referred
        try:
            resolve_shared_format([InputFormat(palette.format, is_display_referred), page_format])
        except InputError as error:
            raise InputError(f"{page.name} is incompatible with most inputs. {error}") from None
        try:
            pixel_format = adapt_palette(palette, page, self.reader).format
            self.reader.with_pixel_format(pixel_format).convert_page(page)
        except InputError as error:
            if self.settings.overwrite:
                raise
            raise InputError(f"{error} Pass `overwrite=True` to fit a new palette.") from None

    def _load_or_fit_palette(self, pages: list[Raster], context: ExecutionContext) -> BasePalette:
        """Return the palette that an interrupted run saved, or fit and save one."""
        blob_name = self._palette_blob_name
        if context.blob_store and (palette_json := context.blob_store.load(blob_name)):
            with contextlib.suppress(KMeansDaskError):  # A power failure can truncate it.
                return palette_from_json(palette_json, blob_name)
        sources = [wrap_with_progress(pages, "Fitting", context)]
        try:
            palette, _ = fit_sources(
                sources, self.reader, context, self.initial_palette, self.source_key
            )
        except InputError as error:
            name = redact(pages[0].name)
            raise type(error)(str(error) if name in str(error) else f"{name}: {error}") from error
        if context.blob_store:
            context.blob_store.save(blob_name, palette_to_json(palette))
        return palette

    def _make_writer_factory(
        self, pages: list[Raster], palette: BasePalette, target: str
    ) -> tuple[str, WriterFactory]:
        """Return the output path and a factory of its writer."""
        centers_digest = zlib.crc32(palette.centers.tobytes())
        fields: dict[str, Any] = {
            "max_bytes": self.max_bytes,
            "source_key": f"-{self.source_key:x}-{centers_digest:x}-{self.settings.chunk_size}",
            "check_lease": self.lease.check_is_held if self.lease else skip_lease_check,
        }
        if self.command == "fit":
            return target, functools.partial(NullWriter, output=target, **fields)
        if self.settings.attach:
            from kmeans_dask.io.formats.zarr.writing.attach import AttachedLabelsWriter

            fields["is_plate_field"] = not self.is_file_output
            return target, functools.partial(AttachedLabelsWriter, output=target, **fields)
        output = self.get_output_path(pages, target)
        file_format = get_format_from_suffix(output)
        assert file_format
        return output, functools.partial(make_writer, file_format, output, **fields)


def wrap_with_progress(pages: list[Raster], stage: str, context: ExecutionContext) -> list[Raster]:
    """Report progress from inside the one task that reads a sequential image, such as a PNG.

    A task in another process cannot call the callback, so `pages` is then returned unchanged.
    """
    page = pages[0]
    if len(pages) > 1 or page.random_access or not context.runner.shares_memory:
        return pages
    fields = page.get_base_fields()
    return [_ProgressRaster(**fields, page=page, stage=stage, callback=context.report_progress)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ProgressRaster(Raster):
    page: Raster
    stage: str
    callback: ProgressCallback

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        windows, pixel_count = list(windows), math.prod(self.shape)
        for window, chunk in zip(windows, self.page.read(windows), strict=True):
            last_index = np.ravel_multi_index([axis.stop - 1 for axis in window], self.shape)
            self.callback(self.stage, int(last_index) + 1, pixel_count, "pixels")
            yield chunk
