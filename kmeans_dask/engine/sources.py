"""Opening of sources, conversion of their pages to a palette's format, and windows of arrays."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from kmeans_dask.core.labeling.sieve import MAX_CHUNKED_MIN_SIZE, MAX_UNCHUNKED_PIXELS
from kmeans_dask.core.pixels import PixelFormat, Window, get_relative_window
from kmeans_dask.core.preprocessing.stage import NO_PREPROCESSING, Preprocessing
from kmeans_dask.errors import InputError
from kmeans_dask.execution.base import is_dask_collection
from kmeans_dask.io.conversion import convert_raster, get_described_format, is_display_format
from kmeans_dask.io.formats.arrays import ArrayRaster
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.readers import open_image
from kmeans_dask.io.sources import FileSource, Scene
from kmeans_dask.redaction import redact
from kmeans_dask.settings import Command, Settings

type Source = FileSource | list[Raster]
"""The files of an input, or pages that are already open."""


@dataclasses.dataclass(frozen=True)
class SourceReader:
    """Opens sources for `command`, and converts their pages to `pixel_format` if it is set."""

    settings: Settings
    command: Command
    pixel_format: PixelFormat | None = None
    palette_format: PixelFormat | None = None
    """The format of a given palette. If it needs bands that are marked as bad, they are read."""
    preprocessing: Preprocessing = NO_PREPROCESSING
    """The steps that a fit applies to the converted pixels."""

    def open_pages(self, source: Source) -> list[Raster]:
        """Read the headers of `source`. Pass each page to `convert_page` before reading it."""
        if isinstance(source, list):
            return source
        pages = open_image(source, self.settings, self.command)
        self.check_min_size(pages)
        if (target := self.palette_format) and (excluded := pages[0].metadata.excluded_bands):
            numbers = tuple(range(1, pages[0].format.bands + len(excluded) + 1))
            if len(numbers) == target.bands and not target.band_names:
                return open_image(source, self.settings.replace(bands=numbers), self.command)
        return pages

    def check_min_size(self, pages: Sequence[Raster]) -> None:
        """Raise `InputError` if the halo of `min_size` would not fit in memory for `pages`."""
        if (min_size := self.settings.min_size or 0) <= MAX_CHUNKED_MIN_SIZE:
            return
        for page in pages:
            height, width = page.shape[-2:]
            if height * width > MAX_UNCHUNKED_PIXELS:
                raise InputError(
                    f"{page.name} is {width:,} x {height:,} pixels. Above "
                    f"{MAX_UNCHUNKED_PIXELS:,} pixels, `min_size` can be at most "
                    f"{MAX_CHUNKED_MIN_SIZE} (now {min_size})."
                )

    def convert_page(self, page: Raster) -> Raster:
        """Return `page` in `pixel_format`, keeping an alpha band that the format lacks."""
        if isinstance(page, ArrayRaster):
            (page,) = open_image(page, self.settings, self.command)
        if not (target := self.pixel_format):
            return page
        return convert_raster(page, target.with_alpha() if page.format.alpha else target)

    def get_clustering_format(self, page: Raster) -> PixelFormat:
        """Return the format in which the pixels of `page` are clustered.

        Grey becomes RGB if a fixed colour is not grey. For `segment`, alpha only marks nodata.
        """
        pixel_format = get_described_format(self.convert_page(page))
        has_chromatic_color = any(len(set(color)) > 1 for color in self.settings.fixed_colors)
        if has_chromatic_color and pixel_format.color == "grey" and is_display_format(pixel_format):
            band_count = pixel_format.bands + 2
            pixel_format = PixelFormat(pixel_format.dtype, band_count, "rgb", pixel_format.alpha)
        settings = self.settings
        is_classified = self.command == "segment" or settings.normalize or settings.min_bands
        if is_classified and pixel_format.alpha:
            return dataclasses.replace(pixel_format, bands=pixel_format.bands - 1, alpha=False)
        return pixel_format

    def with_pixel_format(self, pixel_format: PixelFormat) -> SourceReader:
        """Return a copy of this reader that converts pages to `pixel_format`."""
        return dataclasses.replace(self, pixel_format=pixel_format)


def get_source_name(source: Source) -> str:
    """Return the name of `source` without URL credentials, since failures are stored with it."""
    if isinstance(source, Scene):
        return redact(source.directory)
    return redact(source if isinstance(source, str) else str(getattr(source[0], "name", source[0])))


def format_worker_crash(source: Source, chunk_size: int) -> str:
    """Return the error message for a `source` whose task returned `WorkerCrash`."""
    return (
        f"{get_source_name(source)} cannot be processed: the worker process crashed twice. "
        f"Check the file, raise the worker memory limit, or reduce `chunk_size` (now {chunk_size})."
    )


def count_pixels(pages: Sequence[Raster]) -> int:
    """Return the total pixel count of `pages`, including nodata."""
    return sum(math.prod(page.shape) for page in pages)


def is_lazy_page(page: Raster) -> TypeGuard[ArrayRaster]:
    """Return whether `page` wraps a Dask array."""
    return isinstance(page, ArrayRaster) and is_dask_collection(page.array)


def crop_page(page: ArrayRaster, window: Window) -> Raster:
    """Return a copy of `page` that contains only `window`, so that it is cheap to pickle."""
    return attach_window_values(page, window, page.array[window])


def strip_pixels(page: Raster) -> Raster:
    """Return `page` without the array that it may wrap, so that it is cheap to pickle."""
    return dataclasses.replace(page, array=None) if isinstance(page, ArrayRaster) else page


def attach_window_values(page: Raster, window: Window, values: Any) -> Raster:
    """Return a copy of the array-backed `page` that contains only the `values` of `window`."""
    assert isinstance(page, ArrayRaster)
    return dataclasses.replace(page, array=_ArrayWindow(values, window))


@dataclasses.dataclass(frozen=True)
class _ArrayWindow:
    """The `values` of one `window` of an array, indexed in the full array's coordinates."""

    values: Any
    window: Window

    def __getitem__(self, window: Window) -> Any:
        return self.values[get_relative_window(window, self.window)]
