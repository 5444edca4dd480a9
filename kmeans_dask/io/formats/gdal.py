"""Read the other formats that GDAL supports, such as JPEG 2000 and VRT, through rasterio."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags

from kmeans_dask.core.pixels import MaskedChunk, Window, get_window_shape
from kmeans_dask.errors import InputError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.gdal_opener import RemoteContainer
from kmeans_dask.io.formats.tiff.photometry import ColorModel, PhotometricRaster, Photometry
from kmeans_dask.io.geo.band_metadata import BandMetadata
from kmeans_dask.io.geo.gdal_datasets import convert_georeference, ignore_missing_georeference
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.io.nodata import cast_nodata, intersect_masks, stack_masks
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import ReadOptions


@dataclass(frozen=True, kw_only=True)
class GdalRaster(PhotometricRaster):
    subdataset: str | None
    level: int
    masked_bands: tuple[int, ...]
    """The 1-based bands whose GDAL mask does not follow from `metadata.nodata` or alpha."""
    keeps_band_masks: bool = False
    """Whether each of `masked_bands` masks only its own values."""

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        with _open_dataset(self.name, self.subdataset, self.level) as dataset:
            for window in windows:
                try:
                    chunk = self._read_chunk(dataset, window)
                except rasterio.errors.RasterioIOError as error:
                    # The cause holds GDAL's message; rasterio's own is generic.
                    raise OSError(str(error.__cause__ or error)) from error
                dataset.check_requests()
                yield chunk

    def _read_chunk(self, dataset: Any, window: Window) -> MaskedChunk:
        bounds = tuple((axis.start, axis.stop) for axis in window)
        stored = np.empty((*get_window_shape(window), dataset.count), self.photometry.dtype)
        with _make_environment():
            if len(set(dataset.dtypes)) == 1:
                dataset.read(window=bounds, out=np.moveaxis(stored, -1, 0))
            else:
                for band in dataset.indexes:
                    stored[..., band - 1] = dataset.read(band, window=bounds)
            masks = [dataset.read_masks(band, window=bounds) > 0 for band in self.masked_bands]
        if not self.keeps_band_masks:
            return self.photometry.convert_samples(stored, masks)
        values, valid = self.photometry.convert_samples(stored)
        mask_by_band = dict(zip(self.masked_bands, masks, strict=True))
        band_masks = [intersect_masks([valid, mask_by_band.get(band)]) for band in dataset.indexes]
        return MaskedChunk(values, stack_masks(band_masks))


def open_gdal(location: str, options: ReadOptions) -> list[Raster]:
    """Return the raster at `location`, or its subdataset named `options.variable`."""
    subdataset = _select_subdataset(location, options.variable)
    with _open_dataset(location, subdataset, options.level) as dataset, _make_environment():
        _check_envi_size(dataset, location)
        photometry = _read_photometry(dataset, location, options.nodata)
        pixel_format = photometry.get_pixel_format()
        # A palette's no-data value is an index, and each band of a VRT can have its own.
        has_common_nodata = (
            photometry.preserves_values and len(set(map(repr, dataset.nodatavals))) == 1
        )
        masked_bands = _find_masked_bands(dataset, has_common_nodata)
        metadata = Metadata(
            container="tif", geo=convert_georeference(dataset), starts_with_rgb=photometry.is_color
        )
        if photometry.preserves_values:
            nodata = dataset.nodata if has_common_nodata and not masked_bands else None
            band_metadata = _read_band_metadata(dataset, nodata)
            metadata = replace(metadata, **band_metadata.get_metadata_fields(pixel_format))
        return [
            GdalRaster(
                name=location,
                shape=dataset.shape,
                format=pixel_format,
                chunks=tuple(map(min, dataset.block_shapes[0], dataset.shape, strict=True)),
                maskable=bool(masked_bands) or photometry.is_maskable,
                metadata=metadata,
                keeps_band_masks=bool(options.min_bands)
                and photometry.preserves_values
                and MaskFlags.per_dataset not in dataset.mask_flag_enums[0],
                subdataset=subdataset,
                level=options.level,
                photometry=photometry,
                masked_bands=masked_bands,
            )
        ]


def contains_raster(location: str) -> bool:
    """Return whether GDAL opens the file at `location`, and finds bands or subdatasets in it."""
    try:
        with _open_dataset(location) as dataset:
            return bool(dataset.count or dataset.subdatasets)
    except InputError, rasterio.errors.RasterioError, OSError:
        return False


def list_vrt_dependencies(location: str) -> set[str]:
    """Return the other files and URLs that the VRT at `location` reads, through nested VRTs too."""
    visited, pending = {storage.resolve_path(location)}, [location]
    while pending:
        with _open_dataset(vrt := pending.pop()) as dataset:
            paths = set(filter(None, (_locate_file(path, vrt) for path in dataset.files)))
        pending += (path for path in paths - visited if path.lower().endswith(".vrt"))
        visited |= paths
    return visited - {storage.resolve_path(location)}


def _locate_file(path: str, vrt: str) -> str | None:
    """Return the location of a file that GDAL lists as `path` for the dataset `vrt`."""
    if match := re.fullmatch(r"/vsiriopener_\w+/(.*)", path):
        origin = "/".join(vrt.split("/")[:3])
        return f"{origin}/{posixpath.normpath(match[1])}"
    if match := re.fullmatch(r"/vsi(s3|gs)/(.*)", path):
        return f"{match[1]}://{match[2]}"
    if storage.is_http_url(url := path.removeprefix("/vsicurl/")):
        return url
    return os.path.realpath(path) if os.path.isfile(path) else None


def _make_environment() -> Any:
    """Return a GDAL environment. Exit it before a `yield`: environments must be strictly nested."""
    # A worker has one core, but the JPEG 2000 driver uses all cores by default.
    return rasterio.Env(GDAL_NUM_THREADS="1")


@contextlib.contextmanager
def _open_dataset(location: str, subdataset: str | None = None, level: int = 0) -> Iterator[Any]:
    """Yield the rasterio dataset. Its `check_requests` raises any failure of a remote read."""
    keywords: dict[str, Any] = {"overview_level": level - 1} if level else {}
    container = None
    if storage.is_url(path := storage.to_local_path(location)):
        keywords["opener"] = container = RemoteContainer(location, needs_overviews=level > 0)
    path = subdataset or (container.path if container else os.path.abspath(path))
    check_requests = container.check_requests if container else lambda: None
    try:
        with contextlib.closing(_call_rasterio_open(location, path, level, keywords)) as dataset:
            dataset.check_requests = check_requests
            yield dataset
    except Exception:
        check_requests()  # A failed request is the cause of GDAL's error.
        raise
    check_requests()


def _call_rasterio_open(location: str, path: str, level: int, keywords: dict[str, Any]) -> Any:
    with ignore_missing_georeference(), _make_environment():
        try:
            return rasterio.open(path, **keywords)
        except rasterio.errors.RasterioIOError as error:
            if level:
                problem = f"has no pyramid level {level}. Reduce `level`."
            elif "not recognized" in str(error):
                problem = "is not an image in a supported format. Remove it from the inputs."
            else:
                raise
            raise InputError(f"{location} {problem}") from error


def _select_subdataset(location: str, variable: str | None) -> str | None:
    """Return GDAL's identifier of the subdataset `variable`; None if the file has its own bands."""
    with _open_dataset(location) as dataset:
        if dataset.count:
            return None
        tags = dataset.tags(ns="SUBDATASETS")
    identifiers = [value for key, value in tags.items() if "NAME" in key]
    if not identifiers:
        raise InputError(f"{location} contains no image. Remove it from the inputs.")
    if storage.is_url(storage.to_local_path(location)):
        raise InputError(
            f"{location} contains {len(identifiers)} images, which cannot be selected through a "
            "URL. Copy it to a local file."
        )
    by_name = {identifier.rpartition('":')[2].lstrip("/"): identifier for identifier in identifiers}
    if variable in by_name:
        return str(by_name[variable])
    problem = f"has no image named {variable!r}" if variable else f"contains {len(by_name)} images"
    raise InputError(
        f"{location} {problem}. Set `variable` to one of {', '.join(map(repr, by_name))}."
    )


def _check_envi_size(dataset: Any, location: str) -> None:
    """Raise `EOFError` for a truncated ENVI file, whose missing samples GDAL reads as zeros."""
    if dataset.driver != "ENVI" or (tags := dataset.tags(ns="ENVI")).get("file_compression") == "1":
        return
    pixel_bytes = sum(np.dtype(dtype).itemsize for dtype in dataset.dtypes)
    declared_size = int(tags.get("header_offset", 0)) + dataset.width * dataset.height * pixel_bytes
    if (file := storage.stat_path(location)) and 0 < file.size < declared_size:
        raise EOFError(f"the file is truncated at {file.size:,} of {declared_size:,} bytes")


def _read_photometry(dataset: Any, location: str, nodata: float | None) -> Photometry:
    if any(dtype.startswith("complex") for dtype in dataset.dtypes):
        raise InputError(
            f"{location} has complex samples. Convert them to real values, such as amplitudes."
        )
    dtype, roles = np.result_type(*dataset.dtypes), dataset.colorinterp
    color_model: ColorModel = "minisblack"
    color_table = None
    if roles == (ColorInterp.palette,):
        color_model, colormap = "palette", dataset.colormap(1)
        color_table = np.array([colormap[index] for index in range(len(colormap))], np.uint8)
        # GDAL also reports the entry of the no-data value as transparent.
        if all(color[3] == 255 or index == dataset.nodata for index, color in colormap.items()):
            color_table = color_table[:, :3]
    elif roles[:3] == (ColorInterp.red, ColorInterp.green, ColorInterp.blue):
        color_model = "rgb"
    return Photometry(
        color_model=color_model,
        samples_per_pixel=dataset.count,
        dtype=dtype.name,
        bit_depth=8 * dtype.itemsize,
        alpha_index=roles.index(ColorInterp.alpha) if ColorInterp.alpha in roles else None,
        conversion_table=color_table,
        nodata_values=cast_nodata(nodata, dtype) if color_model == "palette" else (),
    )


def _read_band_metadata(dataset: Any, nodata: float | None) -> BandMetadata:
    band_metadata = BandMetadata(nodata)
    for index in range(dataset.count):
        band_metadata.set_item("description", index, dataset.descriptions[index])
        band_metadata.set_item("colorinterp", index, dataset.colorinterp[index].name)
        band_metadata.set_item("scale", index, str(dataset.scales[index]))
        band_metadata.set_item("offset", index, str(dataset.offsets[index]))
        band_metadata.set_item("bbl", index, dataset.tags(index + 1).get("bbl"))
    for index, flag in enumerate(dataset.tags(ns="ENVI").get("bbl", "").strip("{ }").split(",")):
        band_metadata.set_item("bbl", index, flag)
    return band_metadata


def _find_masked_bands(dataset: Any, has_common_nodata: bool) -> tuple[int, ...]:
    """Return the value of `GdalRaster.masked_bands`."""
    band_flags = [set(flags) for flags in dataset.mask_flag_enums]
    if band_flags[0] - {MaskFlags.nodata} == {MaskFlags.per_dataset}:
        return (1,)
    redundant_flags = {MaskFlags.all_valid, MaskFlags.alpha}
    if has_common_nodata:
        redundant_flags.add(MaskFlags.nodata)
    return tuple(band for band, flags in enumerate(band_flags, 1) if not flags & redundant_flags)
