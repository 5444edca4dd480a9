"""Adaptation of a given palette to the bands and units of an input."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from kmeans_dask.core.palette import BasePalette
from kmeans_dask.engine.sources import SourceReader
from kmeans_dask.errors import InputError, UsageError
from kmeans_dask.io.axes import AxisError
from kmeans_dask.io.bands.files import compute_band_ids
from kmeans_dask.io.conversion import widen_format
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import Settings


def merge_band_selection(palette: BasePalette, settings: Settings) -> tuple[BasePalette, Settings]:
    """Return `settings` with the palette's `bands`, unless they have a selection of their own.

    Another selection states which bands correspond to the palette's, so it replaces their names.
    """
    if settings.bands not in ((), palette.bands):
        pixel_format = dataclasses.replace(palette.format, band_names=())
        return dataclasses.replace(palette, format=pixel_format), settings
    # In a version 1 palette from `segment`, the last of `bands` can be an ignored alpha band.
    has_ignored_alpha = len(palette.bands) == palette.format.bands + 1
    return palette, settings.replace(bands=palette.bands[: -1 if has_ignored_alpha else None])


def select_stack_bands(palette: BasePalette, names: Sequence[str], settings: Settings) -> Settings:
    """Return `settings` that select the band files of `palette` from an array's band `names`.

    They are unchanged if they have a selection of their own, or if `names` are other names.
    """
    fitted_names = palette.stack_names
    if not (fitted_names and names) or settings.bands not in ((), palette.bands):
        return settings
    name_by_id = dict(zip(compute_band_ids(names), names, strict=True))
    fitted_ids = compute_band_ids(fitted_names)
    selected: Sequence[str] = fitted_names
    if sorted(fitted_ids) == sorted(name_by_id):  # The same bands, perhaps of another date.
        selected = [name_by_id[band_id] for band_id in fitted_ids]
    if palette.bands:
        name_by_band = dict(zip(fitted_names, selected, strict=True)) | dict(enumerate(selected, 1))
        selected = [name_by_band.get(band, str(band)) for band in palette.bands]
    is_match = len(set(selected) & set(names)) == len(selected) == palette.format.bands
    return settings.replace(bands=tuple(selected)) if is_match else settings


def merge_preprocessing(palette: BasePalette, settings: Settings) -> tuple[BasePalette, Settings]:
    """Return `palette` and `settings` with the same `min_bands`, that of `settings` if it has one.

    Raise `UsageError` if `settings` name another step that the palette was not fitted with.
    """
    preprocessing = palette.preprocessing
    for name in ("normalize", "smooth", "background"):
        given, fitted = getattr(settings, name), getattr(preprocessing, name)
        if given and given != fitted:
            raise UsageError(
                f"`{name}` is {given!r}, but the palette was fitted "
                f"{f'with {fitted!r}' if fitted else 'without it'}. Remove `{name}`, or fit again."
            )
    if not (min_bands := settings.min_bands or preprocessing.min_bands):
        return palette, settings
    if palette.space != "rgb" or palette.format.alpha:
        feature = "alpha" if palette.format.alpha else f"the colour space {palette.space}"
        raise UsageError(f"`min_bands` cannot be used with a palette that has {feature}.")
    preprocessing = preprocessing.replace(min_bands=min_bands)
    preprocessing.check_format(palette.format)
    palette = dataclasses.replace(palette, preprocessing=preprocessing)
    return palette, settings.replace(min_bands=min_bands)


def choose_channel_axis(
    palette: BasePalette,
    settings: Settings,
    open_page: Callable[[Settings], Raster],
    default_axis: int | None = None,
) -> Settings:
    """Return `settings` with the fit's `channel_axis`, unless the input suits the default better.

    The better axis is the one with the fewest bands that are enough for the palette.
    """
    if settings.channel_axis is not None:
        return settings
    if palette.channel_axis in (None, default_axis):
        return settings.replace(channel_axis=default_axis)

    def count_extra_bands(options: Settings) -> float:
        try:
            extra_count = open_page(options).format.bands - palette.format.bands
        except AxisError:
            return math.inf
        return extra_count if extra_count >= 0 else math.inf

    candidates = (settings.replace(channel_axis=a) for a in (palette.channel_axis, default_axis))
    return min(candidates, key=count_extra_bands)


def adapt_units(palette: BasePalette, page: Raster) -> BasePalette:
    """Return `palette` with a dtype to which `page` can be converted if their units differ."""
    # The white level follows from the dtype, and alpha and the perceptual spaces depend on it.
    if palette.format.alpha or palette.space != "rgb":
        return palette
    pixel_format = widen_format(palette.format, page)
    if pixel_format == palette.format:
        return palette
    return dataclasses.replace(palette, format=pixel_format)


def adapt_palette(palette: BasePalette, page: Raster, reader: SourceReader) -> BasePalette:
    """Return the form of `palette` with which `reader.command` labels `page`."""
    page = reader.convert_page(page)
    has_measurement_for_alpha = page.format.bands == palette.format.bands and not (
        page.format.alpha or page.format.color
    )
    if reader.command == "segment" and palette.format.alpha and not has_measurement_for_alpha:
        palette = _remove_alpha(palette)
    return adapt_units(palette, page)


def _remove_alpha(palette: BasePalette) -> BasePalette:
    """Return `palette` without alpha, or raise `InputError` if that could change its classes."""
    band_count = palette.format.bands - 1
    if np.ptp(np.rint(palette.centers[:, -1])):
        raise InputError(
            "The centres of the palette differ in opacity (alpha), but segment classifies only "
            f"colour. Fit the palette with `bands=1-{band_count}`, or segment without a palette."
        )
    return dataclasses.replace(
        palette,
        centers=np.ascontiguousarray(palette.centers[:, :-1]),
        format=dataclasses.replace(palette.format, bands=band_count, alpha=False),
        band_weights=palette.band_weights and palette.band_weights[:-1],
    )
