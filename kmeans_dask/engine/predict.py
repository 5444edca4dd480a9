"""Prediction of labels for an array or a file, with -1 for nodata."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from kmeans_dask.core.labeling.distances import compute_center_distances
from kmeans_dask.core.labeling.pixel_labels import label_window
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import (
    Array,
    MaskedChunk,
    Window,
    get_relative_window,
    get_window_shape,
    make_full_window,
    split_window,
)
from kmeans_dask.engine.chunking import compute_chunk_shape
from kmeans_dask.engine.palette_matching import (
    adapt_units,
    choose_channel_axis,
    merge_band_selection,
    merge_preprocessing,
    select_stack_bands,
)
from kmeans_dask.engine.sources import Source, SourceReader, is_lazy_page
from kmeans_dask.errors import InputError
from kmeans_dask.execution import open_thread_runner
from kmeans_dask.io.bands.selection import check_stack_band_order
from kmeans_dask.io.conversion import (
    get_described_format,
    has_different_scaling,
    is_display_format,
    order_bands,
)
from kmeans_dask.io.formats.arrays import (
    ArrayRaster,
    is_pillow_image,
    make_array_raster,
    wrap_labeled_array,
)
from kmeans_dask.io.labeled.band_stacking import is_xarray_object, select_data_array
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.storage import cache_remote_files
from kmeans_dask.kernels.jit import MAX_COLOR_BAND_COUNT
from kmeans_dask.settings import Settings

_SLICE_BYTES = 2**23  # Small enough to stay in the CPU's cache, and for copies to reuse memory.


def predict_array(
    palette: BasePalette, image: Any, settings: Settings, *, return_distance: bool = False
) -> list[Any]:
    """Return the labels, and then any distances, in the shape of `image` minus its band axis.

    They are lazy if `image` is, and are DataArrays if it is an xarray object.
    """
    palette, settings = merge_preprocessing(palette, settings)
    if is_pillow_image(image):
        source: Source = [make_array_raster(image, settings)]
        return predict_pages(palette, source, settings, return_distance=return_distance)
    if is_xarray_object(image):
        return _predict_data_array(palette, image, settings, return_distance)
    image = image if hasattr(image, "shape") else np.asarray(image)
    if image.ndim == 2 and image.shape[1] == palette.format.bands > 1:  # (pixels, bands)
        settings = settings.replace(channel_axis=-1)
        results = predict_array(palette, image[None], settings, return_distance=return_distance)
        return [result[0] for result in results]
    open_page = functools.partial(make_array_raster, image)
    settings = choose_channel_axis(palette, settings, open_page, -1 if image.ndim > 2 else None)
    return _predict_array_page(palette, open_page(settings), settings, return_distance)


@cache_remote_files()
def predict_pages(
    palette: BasePalette, source: Source, settings: Settings, *, return_distance: bool = False
) -> list[Any]:
    """Return the labels, and then any distances. Pages are stacked, or listed if shapes differ."""
    palette, settings = merge_preprocessing(*merge_band_selection(palette, settings))

    def open_first_page(options: Settings) -> Raster:
        return SourceReader(options.replace(bands=(), mask=None), "fit").open_pages(source)[0]

    settings = choose_channel_axis(palette, settings, open_first_page)
    reader = SourceReader(settings, "segment", palette_format=palette.format)
    pages = reader.open_pages(source)
    check_stack_band_order(palette, pages[0], settings)
    palette = adapt_units(palette, reader.convert_page(pages[0]))
    predictor = _Predictor(palette, reader.with_pixel_format(palette.format), return_distance)
    page_results = zip(*map(predictor.predict_page, pages), strict=True)
    if len(pages) == 1:
        return [result for (result,) in page_results]
    is_stackable = len({page.shape for page in pages}) == 1
    return [np.stack(results) if is_stackable else list(results) for results in page_results]


def _predict_data_array(
    palette: BasePalette, image: Any, settings: Settings, return_distance: bool
) -> list[Any]:
    from kmeans_dask.io.formats.data_arrays import make_pixel_array

    # A Dataset may have further variables, which need not be on the same grid.
    variables = tuple(map(str, getattr(image, "data_vars", ())))
    settings = select_stack_bands(palette, variables, settings)
    names = settings.bands or palette.format.band_names or palette.bands
    has_variables = names and set(names) <= set(variables)
    options = settings.replace(bands=names) if has_variables else settings
    array, description = select_data_array(image, options)
    open_page = functools.partial(wrap_labeled_array, array.data, description)
    settings = choose_channel_axis(palette, settings, open_page)
    page = open_page(settings)
    results = _predict_array_page(palette, page, settings, return_distance)
    return [
        make_pixel_array(array, page, result, name)
        for result, name in zip(results, ("labels", "distance"), strict=False)
    ]


def _predict_array_page(
    palette: BasePalette, page: ArrayRaster, settings: Settings, return_distance: bool
) -> list[Any]:
    palette, settings = _merge_array_band_selection(palette, page, settings)
    predictor = _Predictor(*_make_array_reader(palette, page, settings), return_distance)
    return predictor.predict_lazily(page) if is_lazy_page(page) else predictor.predict_page(page)


def _merge_array_band_selection(
    palette: BasePalette, page: ArrayRaster, settings: Settings
) -> tuple[BasePalette, Settings]:
    """Apply the palette's band selection, unless the array can only be its result."""
    band_count, has_names = page.format.bands, bool(page.metadata.band_names)
    settings = select_stack_bands(palette, page.metadata.band_names, settings)
    if settings.bands:
        return merge_band_selection(palette, settings)
    if has_names and page.metadata.band_names == tuple(map(str, palette.bands)):
        return palette, settings
    if palette.format.band_names and {*palette.format.band_names} <= {*page.metadata.band_names}:
        return palette, settings  # The bands are matched by name.
    if palette.excluded_bands and band_count == palette.format.bands + len(palette.excluded_bands):
        numbers = (n for n in range(1, band_count + 1) if n not in palette.excluded_bands)
        return palette, settings.replace(bands=tuple(numbers))
    if all(band <= band_count if isinstance(band, int) else has_names for band in palette.bands):
        return merge_band_selection(palette, settings)
    return palette, settings


def _make_array_reader(
    palette: BasePalette, page: ArrayRaster, settings: Settings
) -> tuple[BasePalette, SourceReader]:
    """Return the palette to apply, and a reader that converts `page` to its bands and units.

    Unlike a file, an array in the palette's units keeps its values, whatever its dtype.
    """
    reader = SourceReader(settings, "segment")
    selection = order_bands(reader.convert_page(page), palette.format)
    pixel_format = get_described_format(selection)
    is_convertible_picture = (
        is_display_format(pixel_format)
        and is_display_format(palette.format)
        and pixel_format.dtype == palette.format.dtype
    )
    if not is_convertible_picture and pixel_format.bands != palette.format.bands:
        raise InputError(f"The array has {pixel_format}, but the palette is for {palette.format}.")
    if has_different_scaling(pixel_format, palette.format):
        palette = adapt_units(palette, selection)
    elif not is_convertible_picture:
        named_format = dataclasses.replace(pixel_format, band_names=palette.format.band_names)
        return palette, reader.with_pixel_format(named_format)
    return palette, reader.with_pixel_format(palette.format)


@dataclasses.dataclass(frozen=True)
class _Predictor:
    """Computes a list of the labels of a page and, with `return_distance`, their distances."""

    palette: BasePalette
    reader: SourceReader
    return_distance: bool

    @property
    def _dtypes(self) -> list[np.dtype[Any]]:
        label_dtype = np.dtype(np.int16 if self.palette.n_clusters < 2**15 else np.int32)
        distance_dtype = np.result_type(self.palette.format.dtype, np.float32)
        return [label_dtype, distance_dtype] if self.return_distance else [label_dtype]

    def predict_page(self, page: Raster) -> list[Array]:
        chunk_shape = compute_chunk_shape(page, self.reader.settings.chunk_size)
        windows = list(split_window(make_full_window(page.shape), chunk_shape))
        page = self.reader.convert_page(page)
        if len(windows) == 1:
            return next(self._predict_windows(page, windows))
        results = [np.empty(page.shape, dtype) for dtype in self._dtypes]

        def predict_windows(windows: list[Window]) -> None:
            for window, parts in zip(windows, self._predict_windows(page, windows), strict=True):
                for result, values in zip(results, parts, strict=True):
                    result[window] = values

        groups = [[window] for window in windows] if page.random_access else [windows]
        with open_thread_runner(self.reader.settings.workers) as runner:
            list(runner.map_tasks(functools.partial(predict_windows, group) for group in groups))
        return results

    def predict_lazily(self, page: ArrayRaster) -> list[Any]:
        """Return Dask arrays that share one task for each block of `page`."""
        from kmeans_dask.engine.passes.graphs import map_page_windows

        self.reader.convert_page(page)  # Raise now, and not when the result is computed.
        dtypes = self._dtypes  # The last can represent the labels too.
        halo_depth = self.palette.preprocessing.radius
        stacked = map_page_windows(
            self._predict_block, page, None, len(dtypes), dtypes[-1], "predict", halo_depth
        )
        return [stacked[..., index].astype(dtype) for index, dtype in enumerate(dtypes)]

    def _predict_block(self, page: Raster, window: Window) -> Array:
        [results] = self._predict_windows(self.reader.convert_page(page), [window])
        return np.moveaxis(np.array(results, self._dtypes[-1]), 0, -1)

    def _predict_windows(self, page: Raster, windows: list[Window]) -> Iterator[list[Array]]:
        halos = [self.palette.preprocessing.get_halo_window(w, page.shape) for w in windows]
        for window, halo, chunk in zip(windows, halos, page.read(halos), strict=True):
            yield self._predict_chunk(chunk, get_relative_window(window, halo))

    def _predict_chunk(self, chunk: MaskedChunk, crop: Window) -> list[Array]:
        """Predict `crop` of `chunk`, in slices if its many bands must be checked or copied."""
        values, valid = chunk
        slice_count = min(values.nbytes // _SLICE_BYTES, len(values))
        may_have_nodata = valid is not None or values.dtype.kind == "f"
        is_sliced = slice_count > 1 and may_have_nodata and values.shape[-1] > MAX_COLOR_BAND_COUNT
        if not is_sliced or self.palette.preprocessing.radius:
            return self._predict_slice(chunk, crop)
        masks = [None] * slice_count if valid is None else np.array_split(valid, slice_count)
        results = (
            self._predict_slice(MaskedChunk(rows, mask), make_full_window(rows.shape[:-1]))
            for rows, mask in zip(np.array_split(values, slice_count), masks, strict=True)
        )
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def _predict_slice(self, chunk: MaskedChunk, crop: Window) -> list[Array]:
        palette, (label_dtype, *distance_dtypes) = self.palette, self._dtypes
        if palette.format.alpha and chunk.valid is None:  # An array has no alpha metadata.
            chunk = MaskedChunk(chunk.values, chunk.values[..., -1] != 0)
        points = palette.preprocessing.prepare_points(chunk, palette.format, crop)
        labels = label_window(palette, points, get_window_shape(crop)).pixel_labels
        distances = [
            compute_center_distances(palette, points, labels, dtype) for dtype in distance_dtypes
        ]
        labels = labels.view(label_dtype) if label_dtype == np.int16 else labels.astype(label_dtype)
        if points.valid is not None:
            labels[labels == palette.n_clusters] = -1
        return [labels, *distances]
