"""Fitting of one palette to any number of inputs, excluding those that cannot be read."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.fit import PaletteFitter
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.engine.header_scan import HeaderScan
from kmeans_dask.engine.passes.checkpoint import Checkpoint
from kmeans_dask.engine.passes.chunked_images import ChunkedImages, persist_pages
from kmeans_dask.engine.passes.data_pass import RestartFit
from kmeans_dask.engine.passes.file_collection import FileCollection
from kmeans_dask.engine.preprocessing import make_fit_dataset
from kmeans_dask.engine.sources import Source, SourceReader, get_source_name, is_lazy_page
from kmeans_dask.errors import InputError, NoValidPixelsError
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io.bands.inspection import find_empty_bands
from kmeans_dask.io.bands.names import format_band_list, format_band_names
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.storage import cache_remote_files

_CHECKPOINT_NAME = "fit"


class SourceFitResult(NamedTuple):
    palette: BasePalette
    failures: dict[int, str]
    """The error message of each failed input, by input index."""


@cache_remote_files()
def fit_sources(
    sources: Sequence[Source],
    reader: SourceReader,
    context: ExecutionContext,
    initial_palette: BasePalette | None = None,
    fingerprint: object = None,
) -> SourceFitResult:
    """Fit one palette to `sources`, starting from `initial_palette` if it is given.

    An interrupted fit resumes from `context.blob_store` if the inputs' `fingerprint` is unchanged.
    """

    def fit_dataset(dataset: FitDataset) -> BasePalette:
        settings = reader.settings
        init_name = "`init`" if settings.init == "auto" else settings.init  # In memory, or a file.
        centers = (
            convert_initial_centers(initial_palette, dataset, init_name)
            if initial_palette
            else None
        )
        dither_strength = settings.dither_strength if settings.dither else 0.0
        fitter = PaletteFitter(dataset, centers, dither_strength=dither_strength)
        return fitter.fit_palette(reader.command)

    try:
        palette, failures = apply_to_dataset(fit_dataset, sources, reader, context, fingerprint)
    except NoValidPixelsError:
        if message := describe_empty_bands(reader.open_pages(sources[0])[0], reader):
            raise NoValidPixelsError(message) from None
        raise
    settings = reader.settings
    is_stack = settings.stack or bool(settings.stack_pattern)
    palette = dataclasses.replace(
        palette,
        bands=settings.bands,
        stack=is_stack,
        stack_pattern=settings.stack_pattern,
        channel_axis=settings.channel_axis,
    )
    if is_stack or palette.format.band_names:
        source = next(source for index, source in enumerate(sources) if index not in failures)
        metadata = reader.open_pages(source)[0].metadata
        palette = dataclasses.replace(
            palette, stack_names=metadata.stack_names, excluded_bands=metadata.excluded_bands
        )
    return SourceFitResult(palette, failures)


def describe_empty_bands(page: Raster, reader: SourceReader) -> str | None:
    """Return a message that names any empty bands of a `page` that has no valid pixel."""
    page = SourceReader(reader.settings, reader.command).convert_page(page)
    if not (indices := find_empty_bands(page)):
        return None
    metadata = page.metadata
    all_numbers = range(1, page.format.bands - page.format.alpha + len(metadata.excluded_bands) + 1)
    bands = reader.settings.bands or [n for n in all_numbers if n not in metadata.excluded_bands]
    names = [name for index, name in enumerate(metadata.band_names) if index in indices and name]
    empty_bands = format_band_list(bands[index] for index in indices)
    other_bands = format_band_list(band for index, band in enumerate(bands) if index not in indices)
    is_named = names and all(isinstance(band, int) for band in bands)
    subject = empty_bands + (f" ({format_band_names(names)})" if is_named else "")
    problem = f"band {subject} is" if len(indices) == 1 else f"bands {subject} are"
    return (
        f"{get_source_name([page])} has no pixel with data in all bands, because {problem} empty. "
        f"To use the others, fit with `bands={other_bands}`."
    )


def apply_to_dataset[T](
    function: Callable[[FitDataset], T],
    sources: Sequence[Source],
    reader: SourceReader,
    context: ExecutionContext,
    fingerprint: object = None,
) -> tuple[T, dict[int, str]]:
    """Call `function` on the readable `sources`, and return its result and the failures.

    `function` is called again, without the input, if an input fails after affecting the result.
    """
    is_lazy = isinstance(sources[0], list) and any(
        isinstance(source, list) and is_lazy_page(source[0]) for source in sources
    )
    if is_lazy:
        pages = [page for source in sources for page in reader.open_pages(source)]
        sources = [[page] for page in persist_pages(pages, reader.settings, context.runner)]
    source_class = ChunkedImages if is_lazy else FileCollection
    scan = HeaderScan(sources, reader, context)
    key = (fingerprint, reader.settings.chunk_size, sorted(scan.failures))
    checkpoint = Checkpoint(context.blob_store, _CHECKPOINT_NAME, key)
    while True:
        with contextlib.suppress(RestartFit):
            pixel_source = source_class(scan, reader, context, checkpoint)
            result = function(make_fit_dataset(pixel_source, reader.settings, reader.command))
            if context.blob_store:
                context.blob_store.drop(_CHECKPOINT_NAME)
            return result, scan.failures


def convert_initial_centers(palette: BasePalette, dataset: FitDataset, palette_name: str) -> Array:
    """Convert the centres of `palette` to the format and the normalization of `dataset`."""
    preprocessing, norm = dataset.preprocessing, palette.preprocessing.normalize
    if not norm:
        centers = _convert_center_format(palette, dataset.input_format, palette_name)
        return preprocessing.normalize_values(centers, dataset.input_format).astype(np.float64)
    if norm != preprocessing.normalize:
        raise InputError(
            f"The centres of {palette_name} are normalized, so they can start only a fit with "
            f"`normalize='{norm}'`."
        )
    palette = dataclasses.replace(palette, format=palette.center_format)
    return _convert_center_format(palette, dataset.pixels.format, palette_name)


def _convert_center_format(palette: BasePalette, target: PixelFormat, palette_name: str) -> Array:
    """Convert the centres of `palette` to `target`: between grey and RGB, bit depths and alpha."""
    centers, source = palette.centers, palette.format
    if source.bands == target.bands and not source.color:
        return centers
    if (source.color, target.color) == ("rgb", "grey"):
        centers = np.column_stack([centers[:, :3].mean(axis=1), centers[:, 3:]])
    elif (source.color, target.color) == ("grey", "rgb"):
        centers = np.column_stack([centers[:, [0, 0]], centers])
    elif source.bands - source.alpha != target.bands - target.alpha:
        raise InputError(
            f"The input has {target}, but {palette_name} is for {source}. "
            "Select matching bands with `bands`."
        )
    if {source.dtype, target.dtype} == {"uint8", "uint16"} and source.color and target.color:
        centers = centers * target.white_level / source.white_level
    if target.alpha and not source.alpha:
        centers = np.column_stack([centers, np.full(len(centers), target.white_level)])
    return centers[:, : target.bands]
