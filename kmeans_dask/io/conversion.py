"""Conversion of images with different dtypes, colour models, profiles and scales to one format."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from kmeans_dask.core.pixels import Array, MaskedChunk, PixelFormat, Window
from kmeans_dask.errors import InputError
from kmeans_dask.io import icc
from kmeans_dask.io.bands.names import find_palette_bands, get_identifying_names, match_band_names
from kmeans_dask.io.bands.selection import select_bands
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.io.raster import Raster, wrap_read_errors

_UINT8_TO_UINT16_FACTOR = 257


class InputFormat(NamedTuple):
    """An input's pixel format, and how its values are interpreted."""

    format: PixelFormat
    is_display_referred: bool
    """Whether the values are fractions of the dtype's white level instead of measurements."""

    @classmethod
    def from_metadata(cls, format: PixelFormat, metadata: Metadata) -> Self:
        return cls(format, is_display_format(format) and not _has_measurements(metadata, format))


def resolve_shared_format(input_formats: Sequence[InputFormat]) -> PixelFormat:
    """Return the format in which several inputs share a palette, or raise `InputError`."""
    try:
        _check_white_levels(input_formats)
        return promote_formats(input_format.format for input_format in input_formats)
    except InputError as error:
        raise InputError(f"{error} To fit one palette per input, pass `per_image=True`.") from None


def promote_formats(formats: Iterable[PixelFormat]) -> PixelFormat:
    """Return the narrowest format that represents all `formats`.

    It has the band names of the first format that has any. Nothing else depends on their order.
    """
    formats = list(dict.fromkeys(formats))
    if len(formats) == 1 and not formats[0].band_names:
        return formats[0]
    names = next((format.band_names for format in formats if format.band_names), ())
    promoted = _promote_unnamed_formats(_remove_names(format, names) for format in formats)
    has_names = len(names) == promoted.bands - promoted.alpha
    return dataclasses.replace(promoted, band_names=names) if has_names else promoted


def _remove_names(format: PixelFormat, names: Sequence[str]) -> PixelFormat:
    """Return `format` without band names, and with its scaling in the order of `names`."""
    scaling = format.scaling
    if len(scaling) == len(names) and (indices := match_band_names(format.band_names, names)):
        scaling = tuple(scaling[index] for index in indices)
    return dataclasses.replace(format, scaling=scaling, band_names=())


def _promote_unnamed_formats(formats: Iterable[PixelFormat]) -> PixelFormat:
    unique_formats = list(dict.fromkeys(formats))
    if len(unique_formats) == 1:
        return unique_formats[0]
    dtype = np.result_type(*{format.dtype for format in unique_formats}).name
    scaling = unique_formats[0].scaling
    if any(format.scaling != scaling for format in unique_formats):
        if unscaled := [format for format in unique_formats if not _has_known_scale(format)]:
            raise InputError(
                f"Images with a scale and offset can't share a palette with {unscaled[0]} without "
                "one. Add the missing scale and offset."
            )
        dtype, scaling = np.result_type(dtype, np.float32).name, ()  # Convert to physical values.
    elif all(map(is_display_format, unique_formats)):
        return _promote_display_formats(unique_formats, dtype)
    # Prefer measurements as the reference: display formats may differ in band count.
    reference = min(unique_formats, key=is_display_format)
    for format in unique_formats:
        if format.bands != reference.bands:
            raise InputError(
                f"Images with {reference} and with {format} can't share a palette. "
                "Select the same number of bands from each with `bands`."
            )
    color_models = {(format.color, format.alpha) for format in unique_formats}
    color, has_alpha = color_models.pop() if len(color_models) == 1 else (None, False)
    return PixelFormat(dtype, reference.bands, color, has_alpha, scaling=scaling)


def get_described_format(raster: Raster) -> PixelFormat:
    """Return the format of `raster` with its band names and scaling, as a palette records it."""
    format, metadata = raster.format, raster.metadata
    if not (metadata.is_scaled or metadata.band_names or format.scaling or format.band_names):
        return format
    scaling: tuple[tuple[float, float], ...] = ()
    if metadata.is_scaled:
        scales, offsets = dict(enumerate(metadata.scales)), dict(enumerate(metadata.offsets))
        bands = range(format.bands - format.alpha)
        scaling = tuple((scales.get(band, 1.0), offsets.get(band, 0.0)) for band in bands)
    return dataclasses.replace(format, scaling=scaling, band_names=get_identifying_names(raster))


def order_bands(raster: Raster, format: PixelFormat) -> Raster:
    """Return the bands of `raster` that `format` names, in its order, then any alpha band."""
    indices = find_palette_bands(raster, format.band_names)
    color_band_count = raster.format.bands - raster.format.alpha
    if indices is None or indices == [*range(color_band_count)]:
        return raster
    return select_bands(raster, indices + [color_band_count] * raster.format.alpha)


def widen_format(format: PixelFormat, raster: Raster) -> PixelFormat:
    """Return `format`, in floats if its dtype cannot hold the physical values of `raster`."""
    source = get_described_format(order_bands(raster, format))
    is_float = all(np.dtype(item.dtype).kind == "f" for item in (source, format))
    if not (is_float or has_different_scaling(source, format)):
        return format
    dtype = np.result_type(source.dtype, format.dtype, np.float32).name
    return dataclasses.replace(format, dtype=dtype)


def convert_raster(raster: Raster, format: PixelFormat) -> Raster:
    """Return a view of `raster` in `format`. Raise `InputError` if that changes its meaning."""
    if not format.band_names and get_described_format(raster) == format:
        return raster
    raster, format = order_bands(raster, format), dataclasses.replace(format, band_names=())
    source = dataclasses.replace(get_described_format(raster), band_names=())
    metadata = raster.metadata
    if source == format:
        return raster
    is_safe_cast = np.can_cast(source.dtype, format.dtype)
    convert_values: Callable[[Array], Array]
    if is_display_format(source) and is_display_format(format):
        rescales_range = not _has_measurements(metadata, format)
        keeps_color = source.color == "grey" or format.color == "rgb"
        is_convertible = keeps_color and (rescales_range or is_safe_cast)
        convert_values = functools.partial(
            _convert_display_values, source=source, target=format, rescales_range=rescales_range
        )
        metadata = _convert_display_metadata(metadata, source, format, rescales_range)
    else:
        is_convertible = source.bands == format.bands and is_safe_cast
        convert_values = functools.partial(np.asarray, dtype=format.dtype)
    if not is_convertible:
        advice = "Select bands with `bands`" if source.bands > format.bands else "Convert the image"
        raise InputError(
            f"{raster.name} has {source}, but the palette is for {format}. "
            f"{advice}, or fit a separate palette to it."
        )
    if has_different_scaling(source, format):
        if np.dtype(format.dtype).kind != "f":
            raise InputError(
                f"{raster.name} has another scale or offset ({_format_scaling(source)}) than the "
                f"palette was fitted on ({_format_scaling(format)}). Fit one palette on images "
                "with both, or a separate palette to this image."
            )
        convert_values = functools.partial(_convert_scaling, source=source, target=format)
        scales, offsets = zip(*format.scaling, strict=True) if format.scaling else ((), ())
        metadata = dataclasses.replace(metadata, scales=scales, offsets=offsets, nodata=None)
    fields = raster.get_base_fields(format=format, metadata=metadata)
    return ConvertedRaster(**fields, source=raster, convert_values=convert_values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertedRaster(Raster):
    """A raster that applies `convert_values` to each window of `source`."""

    source: Raster
    convert_values: Callable[[Array], Array]

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        with wrap_read_errors(self.name):
            for values, valid in self.source.read(windows):
                yield MaskedChunk(self.convert_values(values), valid)


def is_display_format(format: PixelFormat) -> bool:
    """Return whether `format` is 8-bit or 16-bit grey or RGB, with or without alpha."""
    return format.color is not None and format.dtype in ("uint8", "uint16")


def _check_white_levels(input_formats: Sequence[InputFormat]) -> None:
    """Reject a promotion that would change the white level of a display-referred input."""
    for first, second in itertools.permutations(input_formats, 2):
        is_mixed = first.is_display_referred and not second.is_display_referred
        if is_mixed and first.format.dtype != second.format.dtype:
            raise InputError(
                f"Grey or RGB images with {first.format} can't share a palette with measurements "
                f"with {second.format}. Convert them to one data type."
            )


def _promote_display_formats(formats: Sequence[PixelFormat], dtype: str) -> PixelFormat:
    has_alpha = any(format.alpha for format in formats)
    is_gray = all(format.color == "grey" for format in formats)
    profiles = {format.icc for format in formats}
    return PixelFormat(
        dtype=dtype,
        bands=(1 if is_gray else 3) + has_alpha,
        color="grey" if is_gray else "rgb",
        alpha=has_alpha,
        icc=profiles.pop() if len(profiles) == 1 else None,
        scaling=formats[0].scaling,
    )


def _has_measurements(metadata: Metadata, format: PixelFormat) -> bool:
    """Return whether the values are measurements. Georeferenced RGB is not, but grey is."""
    if format.color == "rgb":
        return metadata.is_scaled or metadata.is_composite
    return metadata.is_quantitative


def _has_known_scale(format: PixelFormat) -> bool:
    """Return false for unscaled integers, which may have lost their scale. Floats are physical."""
    return bool(format.scaling) or np.dtype(format.dtype).kind == "f"


def has_different_scaling(source: PixelFormat, target: PixelFormat) -> bool:
    """Return whether equal stored values are known to be different physical values."""
    if source.scaling == target.scaling or not all(map(_has_known_scale, (source, target))):
        return False
    if len(source.scaling) != len(target.scaling):
        return True
    # Some files store their scale in single precision.
    return not np.allclose(source.scaling, target.scaling, rtol=1e-6, atol=0)


def _format_scaling(format: PixelFormat) -> str:
    pairs = dict.fromkeys(format.scaling or [(1.0, 0.0)])
    return "; ".join(f"scale {scale:.7g}, offset {offset:.7g}" for scale, offset in pairs)


def _get_scales_and_offsets(format: PixelFormat) -> Array:
    """Return a (2, bands) array of scales and offsets. Alpha is scaled to the range 0 to 1."""
    color_scaling = format.scaling or [(1.0, 0.0)] * (format.bands - format.alpha)
    return np.transpose([*color_scaling, *[(1 / format.white_level, 0.0)] * format.alpha])


def _convert_scaling(values: Array, source: PixelFormat, target: PixelFormat) -> Array:
    source_scales, source_offsets = _get_scales_and_offsets(source)
    target_scales, target_offsets = _get_scales_and_offsets(target)
    converted = values * (source_scales / target_scales)
    converted += (source_offsets - target_offsets) / target_scales
    return np.asarray(converted, target.dtype)


def _convert_display_metadata(
    metadata: Metadata, source: PixelFormat, target: PixelFormat, rescales_range: bool
) -> Metadata:
    """Update or remove the fields of `metadata` that are valid only in the `source` format."""
    if source.icc != target.icc:
        metadata = dataclasses.replace(metadata, png_chunks=())
    if source.dtype != target.dtype and metadata.nodata and rescales_range:
        nodata = float(np.rint(metadata.nodata * target.white_level / source.white_level))
        metadata = dataclasses.replace(metadata, nodata=nodata)
    if source.bands - source.alpha != target.bands - target.alpha:
        metadata = dataclasses.replace(metadata, band_names=(), scales=(), offsets=())
    elif source.alpha != target.alpha:
        metadata = dataclasses.replace(metadata, band_names=())
    return metadata


def _convert_display_values(
    values: Array, source: PixelFormat, target: PixelFormat, rescales_range: bool
) -> Array:
    """Convert `values`. Without `rescales_range`, a wider dtype rescales only the alpha band."""
    dtype = np.result_type(source.dtype, target.dtype)
    factor = np.uint16(_UINT8_TO_UINT16_FACTOR)
    color, alpha = np.split(values, [source.bands - source.alpha], axis=-1)
    if dtype != source.dtype:
        alpha = alpha * factor
        color = color * factor if rescales_range else color
    converted = np.empty((*values.shape[:-1], target.bands), dtype)
    color_band_count = target.bands - target.alpha
    converted[..., :color_band_count] = icc.convert_profile(color, source.icc, target.icc)
    if target.alpha:
        converted[..., -1:] = alpha if source.alpha else np.iinfo(dtype).max
    if dtype != target.dtype:
        return ((converted + np.uint32(factor // 2)) // factor).astype(np.uint8)
    return converted
