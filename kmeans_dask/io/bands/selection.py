"""Apply the read options `bands`, `stack`, `nodata` and `mask` to rasters."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array, MaskedChunk, PixelFormat, Window
from kmeans_dask.errors import InputError
from kmeans_dask.io.bands.files import compute_band_ids, describe_band_mismatch
from kmeans_dask.io.bands.inspection import has_measurements_in_alpha
from kmeans_dask.io.bands.names import find_band_indices, get_identifying_names
from kmeans_dask.io.masks.base import Mask
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.io.nodata import (
    cast_nodata,
    find_valid_values,
    intersect_masks,
    stack_masks,
    union_masks,
)
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.resampling import ScaleFactors, compute_scale_factors, read_upsampled
from kmeans_dask.settings import Command, ReadOptions


class SourceRaster(NamedTuple):
    """One input of a `CompositeRaster`, with the factors that upsample it to the common grid."""

    raster: Raster
    scale_factors: ScaleFactors = (1, 1)


class SourceBand(NamedTuple):
    """The origin and the no-data values of one band of a `CompositeRaster`."""

    source_index: int
    band_index: int
    nodata_values: tuple[np.generic, ...]


@dataclass(frozen=True, kw_only=True)
class CompositeRaster(Raster):
    """Selected bands of one or more rasters, with no-data values and a mask file applied."""

    sources: tuple[SourceRaster, ...]
    bands: tuple[SourceBand, ...]
    mask: Mask | None = None
    requires_all_bands: bool = True
    """Whether a pixel is valid only if all of its bands are; otherwise one valid band suffices."""
    keeps_band_masks: bool = False
    """Whether `read` gives the validity of each band instead. It also does if a source does."""

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        windows = list(windows)
        source_indices = {band.source_index for band in self.bands}
        readers = {index: read_upsampled(*self.sources[index], windows) for index in source_indices}
        mask_reader = self.mask.read_valid(windows) if self.mask else None
        for _ in windows:
            chunks = {index: next(reader) for index, reader in readers.items()}
            valid = self._compute_valid_mask(chunks)
            values = self._gather_bands(chunks)
            if mask_reader:
                mask = next(mask_reader)
                if MaskedChunk(values, valid).has_band_masks:
                    mask = mask[..., None]
                valid = intersect_masks([valid, mask])
            yield MaskedChunk(values, valid)

    def _gather_bands(self, chunks: dict[int, MaskedChunk]) -> Array:
        first_values = chunks[self.bands[0].source_index].values
        band_indices = [band.band_index for band in self.bands]
        if len(chunks) == 1 and band_indices == [*range(first_values.shape[-1])]:
            return first_values.astype(self.format.dtype, copy=False)
        values = np.empty((*first_values.shape[:-1], len(self.bands)), self.format.dtype)
        for index, band in enumerate(self.bands):
            values[..., index] = chunks[band.source_index].values[..., band.band_index]
        return values

    def _compute_valid_mask(self, chunks: dict[int, MaskedChunk]) -> Array | None:
        band_masks = []
        for band in self.bands[: len(self.bands) - self.format.alpha]:
            values, valid = chunk = chunks[band.source_index]
            if valid is not None and chunk.has_band_masks:
                valid = valid[..., band.band_index]
            masks = [
                find_valid_values(values[..., band.band_index], nodata)
                for nodata in band.nodata_values
            ]
            band_masks.append(intersect_masks([valid, *masks]))
        if self.keeps_band_masks or any(chunk.has_band_masks for chunk in chunks.values()):
            return stack_masks(band_masks)
        return intersect_masks(band_masks) if self.requires_all_bands else union_masks(band_masks)


@dataclass(frozen=True, kw_only=True)
class _UnmaskedRaster(Raster):
    """The values of a picture, without the validity mask that its reader derives from alpha."""

    source: Raster

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        return (MaskedChunk(values) for values, _ in self.source.read(windows))


def apply_read_options(
    raster: Raster, options: ReadOptions, command: Command, mask: Mask | None = None
) -> Raster:
    """Return `raster` with `options.bands` selected, and no-data values and `mask` applied."""
    indices = find_band_indices(raster, options.bands) if options.bands else []
    raster = _resolve_alpha_band(raster, indices, command)
    has_nodata = any(raster.metadata.band_nodata) or any(
        cast_nodata(nodata, raster.format.dtype)
        for nodata in (raster.metadata.nodata, options.nodata)
    )
    has_selection = indices or raster.metadata.bad_bands
    if not (isinstance(raster, CompositeRaster) or has_selection or mask or has_nodata):
        return raster
    composite = raster if isinstance(raster, CompositeRaster) else _wrap_as_composite(raster)
    if has_selection:
        composite = _select_bands(composite, indices) if indices else _exclude_bad_bands(composite)
    if options.nodata is not None:
        composite = _add_nodata_value(composite, options.nodata)
    is_rgb_image = (
        raster.format.color == composite.format.color == "rgb"
        and raster.format.dtype in ("uint8", "uint16")
        and len(composite.sources) == 1
    )
    rasters = [composite.sources[band.source_index].raster for band in composite.bands]
    band_nodata = (tuple(value.item() for value in band.nodata_values) for band in composite.bands)
    return replace(
        composite,
        metadata=replace(composite.metadata, band_nodata=tuple(band_nodata)),
        mask=mask,
        # As in GDAL, pure blue is valid in an RGB image whose no-data value is 0.
        requires_all_bands=not (is_rgb_image and command == "quantize"),
        keeps_band_masks=bool(options.min_bands),
        random_access=all(source.random_access for source in (*rasters, mask) if source),
        maskable=bool(mask) or _is_maskable(composite.sources, composite.bands),
    )


def _resolve_alpha_band(raster: Raster, indices: Sequence[int], command: Command) -> Raster:
    """Return `raster` with its alpha band as a measurement if `indices` select it as one."""
    last_index = raster.format.bands - 1
    if indices:
        photometry = getattr(raster, "photometry", None)
        alpha_index = (
            last_index if raster.format.alpha else getattr(photometry, "alpha_index", None)
        )
        # The palette of a picture includes opacity, so there the band is used as what it is.
        is_picture = bool(raster.format.color) and not raster.metadata.is_quantitative
        is_opacity = is_picture and command != "segment" and indices[1:][-1:] == [last_index]
        return _untag_alpha(raster) if alpha_index in indices and not is_opacity else raster
    if command == "segment" and has_measurements_in_alpha(raster):
        raise InputError(
            f"{raster.name} tags band {last_index + 1} as alpha, but its values vary as those of a "
            f"measurement such as infrared do. To classify it, pass `bands=1-{last_index + 1}`; "
            f"to use it only as a mask, pass `bands=1-{last_index}`."
        )
    return raster


def _untag_alpha(raster: Raster) -> Raster:
    """Return `raster` with its alpha band as a measurement, which masks no pixel."""
    pixel_format = PixelFormat(raster.format.dtype, raster.format.bands)
    metadata = replace(raster.metadata, starts_with_rgb=raster.format.color == "rgb")
    changes: dict[str, Any] = {"format": pixel_format, "metadata": metadata}
    photometry = getattr(raster, "photometry", None)
    if photometry and photometry.alpha_index is not None:
        changes["photometry"] = replace(photometry, alpha_index=None, is_premultiplied=False)
        return replace(raster, **changes)
    return _UnmaskedRaster(**raster.get_base_fields(**changes, maskable=False), source=raster)


def open_stack(rasters: Sequence[Raster]) -> Raster:
    """Return one raster with the non-alpha bands of `rasters`, in order, on their finest grid."""
    # `bands` numbers the bands of the stack, so it could not select one that was dropped here.
    rasters = [_untag_alpha(item) if has_measurements_in_alpha(item) else item for item in rasters]
    finest = max(rasters, key=lambda raster: (raster.shape[-2] * raster.shape[-1], raster.shape))
    sources = tuple(
        SourceRaster(raster, compute_scale_factors(raster, finest)) for raster in rasters
    )
    bands = tuple(
        band
        for index, raster in enumerate(rasters)
        for band in _list_source_bands(raster, index)[: raster.format.bands - raster.format.alpha]
    )
    dtype = np.result_type(*(raster.format.dtype for raster in rasters)).name
    return CompositeRaster(
        name=rasters[0].name,
        shape=finest.shape,
        axes=finest.axes,
        format=_infer_pixel_format(dtype, len(bands)),
        chunks=finest.chunks,
        random_access=all(raster.random_access for raster in rasters),
        maskable=_is_maskable(sources, bands),
        metadata=_merge_stack_metadata(rasters, bands, finest),
        sources=sources,
        bands=bands,
    )


def check_stack_band_order(palette: BasePalette, raster: Raster, options: ReadOptions) -> None:
    """Raise `InputError` if `raster` and the palette's stack differ in band count or order."""
    fitted_names, input_names = palette.stack_names, raster.metadata.stack_names
    if not (fitted_names and input_names) or options.bands not in ((), palette.bands):
        return
    if palette.format.band_names and get_identifying_names(raster):
        return  # `convert_raster` matches these bands by name.
    if options.stack_pattern and (
        mismatch := describe_band_mismatch(input_names, fitted_names, "the palette")
    ):
        raise InputError(f"The scene {raster.name} {mismatch}")
    expected, actual = compute_band_ids(fitted_names), compute_band_ids(input_names)
    is_permutation = expected != actual and sorted(expected) == sorted(actual)
    if len(expected) != len(actual) or is_permutation:
        raise InputError(
            f"The palette was fitted on a stack of {', '.join(fitted_names)}, but the input has "
            f"{', '.join(input_names)}. Pass the same bands of one scene, in the same order."
        )


def _wrap_as_composite(raster: Raster) -> CompositeRaster:
    sources, bands = (SourceRaster(raster),), _list_source_bands(raster, 0)
    return CompositeRaster(**raster.get_base_fields(), sources=sources, bands=bands)


def _list_source_bands(raster: Raster, source_index: int) -> tuple[SourceBand, ...]:
    def make_band(index: int) -> SourceBand:
        declared_values = raster.metadata.get_nodata_values(index)
        values = (cast_nodata(nodata, raster.format.dtype) for nodata in declared_values)
        return SourceBand(source_index, index, sum(values, ()))

    return tuple(map(make_band, range(raster.format.bands)))


def _is_maskable(sources: Sequence[SourceRaster], bands: Sequence[SourceBand]) -> bool:
    return any(band.nodata_values or sources[band.source_index].raster.maskable for band in bands)


def _add_nodata_value(composite: CompositeRaster, nodata: float) -> CompositeRaster:
    # The reader of an indexed image has already applied `nodata` to the indices, as a GIS does.
    values_by_source = [
        () if getattr(raster, "is_indexed", False) else cast_nodata(nodata, raster.format.dtype)
        for raster, _ in composite.sources
    ]
    bands = tuple(
        band._replace(nodata_values=band.nodata_values + values_by_source[band.source_index])
        for band in composite.bands
    )
    return replace(composite, bands=bands, metadata=replace(composite.metadata, nodata=nodata))


def select_bands(raster: Raster, indices: Sequence[int]) -> Raster:
    """Return the bands at the 0-based `indices` of a raster whose read options are applied."""
    bands = tuple(SourceBand(0, index, ()) for index in range(raster.format.bands))
    sources = (SourceRaster(raster),)
    composite = CompositeRaster(**raster.get_base_fields(), sources=sources, bands=bands)
    return _select_bands(composite, indices)


def _exclude_bad_bands(composite: CompositeRaster) -> CompositeRaster:
    """Return `composite` without its bad bands, and with names that identify the others."""
    metadata, numbers = composite.metadata, range(1, len(composite.bands) + 1)
    if not (indices := [number - 1 for number in numbers if number not in metadata.bad_bands]):
        raise InputError(
            f"{composite.name} marks all of its {len(numbers)} bands as bad. "
            "Select the bands to use with `bands`."
        )
    names = metadata.band_names or tuple(f"Band {number}" for number in numbers)
    metadata = replace(metadata, band_names=names, excluded_bands=metadata.bad_bands)
    return _select_bands(replace(composite, metadata=metadata), indices)


def _select_bands(composite: CompositeRaster, indices: Sequence[int]) -> CompositeRaster:
    """Return `composite` with only the bands at the 0-based `indices`, in that order."""
    metadata = composite.metadata
    starts_with_rgb = metadata.starts_with_rgb and [*indices[:3]] == [0, 1, 2]
    metadata = replace(
        metadata,
        band_names=_select_items(metadata.band_names, indices, ""),
        unselected_names=metadata.band_names,
        bad_bands=(),
        starts_with_rgb=starts_with_rgb,
        is_composite=metadata.is_composite or not (composite.format.color or starts_with_rgb),
        band_nodata=_select_items(metadata.band_nodata, indices, ()),
        scales=_select_items(metadata.scales, indices, 1.0),
        offsets=_select_items(metadata.offsets, indices, 0.0),
    )
    return replace(
        composite,
        bands=tuple(composite.bands[index] for index in indices),
        format=_get_selected_format(composite.format, indices),
        metadata=metadata,
    )


def _select_items[T](items: tuple[T, ...], indices: Sequence[int], default: T) -> tuple[T, ...]:
    if not items:
        return ()
    return tuple(items[index] if index < len(items) else default for index in indices)


def _get_selected_format(pixel_format: PixelFormat, indices: Sequence[int]) -> PixelFormat:
    """Return the format of the bands at `indices`. Only unchanged colours keep their profile."""
    has_alpha = pixel_format.alpha and len(indices) > 1 and indices[-1] == pixel_format.bands - 1
    color_indices = list(indices[: len(indices) - has_alpha])
    if not pixel_format.color or color_indices != [*range(pixel_format.bands - pixel_format.alpha)]:
        pixel_format = _infer_pixel_format(pixel_format.dtype, len(color_indices))
    return replace(pixel_format, bands=len(indices), alpha=has_alpha)


def _infer_pixel_format(dtype: str, band_count: int) -> PixelFormat:
    if dtype in {"uint8", "uint16"} and band_count in {1, 3}:
        return PixelFormat(dtype, band_count, "grey" if band_count == 1 else "rgb")
    return PixelFormat(dtype, band_count)


def _merge_stack_metadata(
    rasters: Sequence[Raster], bands: Sequence[SourceBand], finest: Raster
) -> Metadata:
    """Return the metadata of `finest`, with the name, scale and offset of each of `bands`."""
    names: list[str] = []
    scales: list[float] = []
    offsets: list[float] = []
    for source_index, index, _ in bands:
        raster, metadata = rasters[source_index], rasters[source_index].metadata
        stem = posixpath.splitext(posixpath.basename(raster.name.partition("?")[0]))[0]
        default_name = stem if raster.format.bands == 1 else f"{stem}_{index + 1}"
        names.append("".join(metadata.band_names[index : index + 1]) or default_name)
        scales.extend(metadata.scales[index : index + 1] or [1.0])
        offsets.extend(metadata.offsets[index : index + 1] or [0.0])
    is_scaled = any(raster.metadata.scales or raster.metadata.offsets for raster in rasters)
    return replace(
        finest.metadata,
        band_names=tuple(names),
        stack_names=tuple(names),
        is_named_after_files=not all(any(raster.metadata.band_names) for raster in rasters),
        unselected_names=tuple(names),
        bad_bands=tuple(
            number
            for number, (source_index, index, _) in enumerate(bands, 1)
            if index + 1 in rasters[source_index].metadata.bad_bands
        ),
        is_composite=True,
        starts_with_rgb=rasters[0].metadata.starts_with_rgb,
        scales=tuple(scales) if is_scaled else (),
        offsets=tuple(offsets) if is_scaled else (),
        png_chunks=(),
        band_nodata=(),
    )
