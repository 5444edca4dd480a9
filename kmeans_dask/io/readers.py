"""The table of input formats, and the dispatch of an input to the reader of its format.

To add a format, write its reader in `io/formats` and add a row to `FILE_FORMATS`. Input discovery
imports this module, so each reader is imported only when a file needs it.
"""

import functools
import importlib
import importlib.util
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array, MaskedChunk, Window, make_full_window, split_window
from kmeans_dask.errors import InputError, UsageError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.image.reader import ImageRaster, open_image_raster
from kmeans_dask.io.geo.sidecar_search import find_sidecars
from kmeans_dask.io.masks.base import Mask
from kmeans_dask.io.masks.template import expand_mask_path, is_mask_template
from kmeans_dask.io.raster import Raster, make_camera_raw_error, wrap_read_errors
from kmeans_dask.io.sources import FileSource, Scene, list_source_files
from kmeans_dask.settings import Command, ReadOptions

type FormatReader = Callable[[str, IO[bytes], ReadOptions], list[Raster]]
"""Takes a path or URL, the open file and the options, and returns one raster per page."""

SIGNATURE_LENGTH = 64
"""The number of leading bytes that `detect_format` needs."""


class FileFormat(NamedTuple):
    """One row of `FILE_FORMATS`."""

    name: str
    suffixes: str
    """Space-separated, in lower case. They select files in a directory, not the reader."""
    signature: bytes | None = None
    """A regular expression that matches the first `SIGNATURE_LENGTH` bytes."""
    reader: FormatReader | None = None
    """None for a format that is left to GDAL."""
    is_signature_weak: bool = False
    """Whether headerless samples can match `signature`, so that the suffix must confirm it."""


def _make_image_reader(module_name: str, *arguments: object) -> FormatReader:
    """Make the reader that calls `read_header(file, *arguments)` of a module of `formats/image`."""

    def open_file(location: str, file: IO[bytes], options: ReadOptions) -> list[Raster]:
        module = importlib.import_module(f"kmeans_dask.io.formats.image.{module_name}")
        file_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if (header := module.read_header(file, *arguments)) is None:
            return _open_gdal(location, options)
        _check_base_level(location, options)
        raster = open_image_raster(location, header, file_size, options)
        if not (raster or _has_gdal()):
            raise InputError(
                f"{location} has a no-data mask in a format of GDAL. "
                "To read it, install kmeans-dask[gdal]."
            )
        return [raster] if raster else _open_gdal(location, options)

    return open_file


def _make_pillow_format(
    format_id: str, suffixes: str, signature: bytes, *, is_weak: bool = False
) -> FileFormat:
    reader = _make_image_reader("pillow_formats", format_id)
    return FileFormat(format_id, suffixes, signature, reader, is_weak)


def _make_imagecodecs_format(name: str, codec: str, suffixes: str, signature: bytes) -> FileFormat:
    return FileFormat(name, suffixes, signature, _make_image_reader("imagecodecs_formats", codec))


def _open_jpeg_2000(location: str, file: IO[bytes], options: ReadOptions) -> list[Raster]:
    if _has_gdal() and (options.level or any(find_sidecars(location, is_tiff=False))):
        return _open_gdal(location, options)
    decode_strips = _decode_strips_with_gdal if _has_gdal() else None
    return _make_image_reader("isobmff.jpeg2000", decode_strips)(location, file, options)


def _decode_strips_with_gdal(location: str) -> Iterator[Array]:
    (raster,) = _open_gdal(location, ReadOptions())
    windows = split_window(make_full_window(raster.shape), (raster.chunks[0], raster.shape[1]))
    return (chunk.values for chunk in raster.read(windows))


def _open_heic(location: str, file: IO[bytes], options: ReadOptions) -> list[Raster]:
    if not importlib.util.find_spec("pillow_heif"):
        raise InputError(f"{location} is a HEIC image. To read it, install kmeans-dask[heif].")
    return _make_image_reader("isobmff.heic")(location, file, options)


def _reject_camera_raw(location: str, file: IO[bytes], options: ReadOptions) -> list[Raster]:
    raise make_camera_raw_error(location)


def _open_tiff(location: str, file: IO[bytes], options: ReadOptions) -> list[Raster]:
    from kmeans_dask.io.formats.tiff.reader import open_tiff

    if location.lower().endswith(tuple(_CAMERA_RAW.suffixes.split())):
        raise make_camera_raw_error(location)  # Its only readable page is a preview.
    return open_tiff(location, options)


def _open_npy(location: str, file: IO[bytes], options: ReadOptions) -> list[Raster]:
    from kmeans_dask.io.formats.arrays import open_npy

    _check_base_level(location, options)
    return open_npy(location, options)


def _open_netcdf(location: str, file: IO[bytes], options: ReadOptions) -> list[Raster]:
    """Open NetCDF through xarray, and leave other HDF5 files, such as KEA and BAG, to GDAL."""
    file.seek(0)
    is_hdf5 = file.read(3) != b"CDF"
    find_spec = importlib.util.find_spec
    engines = ("h5netcdf", "netCDF4") if is_hdf5 else ("scipy",)
    if not (find_spec("xarray") and any(map(find_spec, engines))):
        raise InputError(f"{location} is NetCDF or HDF5. To read it, install kmeans-dask[netcdf].")
    from kmeans_dask.io.formats.netcdf import open_netcdf

    if not (pages := open_netcdf(location, options, is_hdf5=is_hdf5)):
        return _open_gdal(location, options)
    _check_base_level(location, options)
    return pages


_CAMERA_RAW = FileFormat(
    "Camera raw",
    ".3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .fff .iiq .kdc .mef .mos .mrw .nef .nrw .orf .pef "
    ".raf .rw2 .rwl .sr2 .srf .srw .x3f",
    rb"II\*\0.{4}(CR\x02|IIII)|.{4}ftypcrx |II.{4}HEAPCCDR|FUJIFILMCCD-RAW|(IIR[OS]|IIU\0).\0\0\0"
    rb"|MMOR\0|\0MRM|FOVb",
    _reject_camera_raw,
)
# The first match decides. EPS, PDF and WMF are absent: Pillow renders them with other programs.
FILE_FORMATS = (
    FileFormat("PNG", ".png .apng", rb"\x89PNG\r\n\x1a\n", _make_image_reader("png.header")),
    _make_imagecodecs_format(
        "JPEG-LS", "jpegls", ".jls", rb"\xff\xd8\xff(\xf7|\xe8\0\x20SPIFF\0.{14}\x06)"
    ),
    FileFormat("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8\xff", _make_image_reader("jpeg")),
    FileFormat("WebP", ".webp", rb"RIFF.{4}WEBP", _make_image_reader("webp")),
    FileFormat("GIF", ".gif", rb"GIF8[79]a", _make_image_reader("gif")),
    FileFormat("BMP", ".bmp", rb"BM.{12}[\x0c-\x7c]\0\0\0", _make_image_reader("bmp")),
    _CAMERA_RAW,
    FileFormat("TIFF", ".tif .tiff .btf .tf8 .svs .ndpi", rb"II[*+]\0|MM\0[*+]", _open_tiff),
    FileFormat("NPY", ".npy", rb"\x93NUMPY", _open_npy),
    FileFormat("NetCDF", ".nc .nc4 .cdf .h5", rb"CDF[\x01\x02]|\x89HDF\r\n", _open_netcdf),
    # A Zarr store has no signature: `_open_by_content` looks for its metadata.
    FileFormat("Zipped Zarr", ".zarr.zip .ozx"),
    FileFormat(
        "JPEG 2000",
        ".jp .jp2 .j2c .j2k .jpc .jpf .jph .jpx",
        rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
        _open_jpeg_2000,
    ),
    FileFormat(
        "AVIF", ".avif .avifs", rb".{4}ftyp(.{4})*?avi[fs]", _make_image_reader("isobmff.avif")
    ),
    FileFormat("HEIC", ".heic .heif .hif", rb".{4}ftyp(he[iv][cxms]|m[is]f1)", _open_heic),
    FileFormat("JPEG XL", "", rb"\0\0\0\x0cJXL ", _make_image_reader("isobmff.jpegxl")),
    FileFormat("JPEG XL", ".jxl", rb"\xff\x0a", _make_image_reader("isobmff.jpegxl"), True),
    FileFormat("Netpbm", ".pbm", rb"P[14]\s+[#\d]", _make_image_reader("pillow_formats", "PPM")),
    FileFormat(
        "Netpbm",
        ".pgm .ppm .pnm .pam .pfm",
        rb"P[2356Ff]\s+[#\d]|P7\n[#A-Z]",
        _make_image_reader("netpbm"),
    ),
    _make_imagecodecs_format("JPEG XR", "jpegxr", ".jxr .wdp .hdp", rb"II\xbc[\0\x01]"),
    _make_imagecodecs_format("OpenEXR", "exr", ".exr", rb"\x76\x2f\x31\x01"),
    _make_imagecodecs_format("QOI", "qoi", ".qoi", rb"qoif"),
    # .hdr is also the suffix of an ENVI header, so only the signature selects these files.
    _make_imagecodecs_format("Radiance HDR", "rgbe", "", rb"#\?(RADIANCE|RGBE)"),
    _make_pillow_format("PSD", ".psd", rb"8BPS"),
    _make_pillow_format("DDS", ".dds", rb"DDS \x7c\0\0\0"),
    _make_pillow_format("SGI", ".sgi", rb"\x01\xda[\0\x01][\x01\x02]\0[\x01-\x03]"),
    _make_pillow_format("SUN", "", rb"\x59\xa6\x6a\x95"),
    _make_pillow_format("DCX", ".dcx", rb"\xb1\x68\xde\x3a"),
    _make_pillow_format("ICNS", ".icns", rb"icns\0"),
    _make_pillow_format("BLP", "", rb"BLP[12][\0\x01]\0\0\0"),
    _make_pillow_format("FTEX", "", rb"FTEX.\0\0\0"),
    _make_pillow_format("GBR", "", rb".{4}\0\0\0\x02.{12}GIMP"),
    _make_pillow_format("MSP", "", rb"(DanM|LinS).{4}\x01\0"),
    _make_pillow_format("PIXAR", "", rb"\x80\xe8\0\0\x01\0"),
    _make_pillow_format("XPM", ".xpm", rb"/\* XPM \*/"),
    _make_pillow_format("XBM", ".xbm", rb"\s*#define \S*width", is_weak=True),
    _make_pillow_format("FLI", ".fli .flc", rb".{4}[\x11\x12]\xaf", is_weak=True),
    _make_pillow_format("ICO", ".ico", rb"\0\0\x01\0[^\0]\0", is_weak=True),
    _make_pillow_format("CUR", ".cur", rb"\0\0\x02\0[^\0]\0.{3}\0.{6}\0\0.\0\0\0", is_weak=True),
    _make_pillow_format(
        "PCX", ".pcx", rb"\x0a[\0\x02-\x05][\0\x01][\x01\x02\x04\x08]", is_weak=True
    ),
    _make_pillow_format("DIB", ".dib", rb"[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", is_weak=True),
    _make_pillow_format(
        "TGA",
        ".tga .icb .vda .vst",
        rb".[\0\x01][\x01-\x03\x09-\x0b].{13}[\x01\x08\x10\x18\x20]",
        is_weak=True,
    ),
    FileFormat("ERDAS Imagine", ".img", rb"EHFA_HEADER"),
    FileFormat("Esri ASCII grid", "", rb"(?i:ncols)\s+\d"),
    FileFormat("Geospatial", ".vrt .bil .bip .bsq .hgt .dt0 .dt1 .dt2 .ntf .nitf"),
    FileFormat("Scientific", ".hdf .he5 .grb .grb2 .grib .grib2 .fits"),
    # GDAL may lack a driver for these. They are listed so that they fail instead of being skipped.
    FileFormat("Microscopy and medical", ".czi .nd2 .lif .dcm"),
)

_IMAGE_SUFFIXES = tuple(suffix for row in FILE_FORMATS for suffix in row.suffixes.split())
_NATIVE_SUFFIXES = tuple(
    suffix for row in FILE_FORMATS if row.reader for suffix in row.suffixes.split()
)
# GDAL's other rasters. Vector data and documents share these suffixes, so GDAL tests each file.
_GDAL_SUFFIX = re.compile(
    r"(\.(ace2|asc|bag|bt|byn|cal|ct1|cub|dem|doq|ecw|ers|flt|gen|gis|gpkg|gpkg\.zip|grc|grd|gsb"
    r"|gtx|gxf|hf2|hfz|isg|kap|kea|kro|lan|lbl|lcp|map|mbtiles|mem|mpl|mpr|mrf|mtw|n1|nat|pix|rik"
    r"|rst|rsw|sdat|sg-grd-z|sid|sigdem|ter|vic|xyz|zmap)|/hdr\.adf)\Z",
    re.IGNORECASE,
)


def has_image_suffix(name: str) -> bool:
    """Return whether the file name `name` ends in a suffix of `FILE_FORMATS`, in any case."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def has_gdal_suffix(name: str) -> bool:
    """Return whether `name` ends in a suffix that GDAL's other rasters may have."""
    return bool(_GDAL_SUFFIX.search(name))


def is_gdal_raster(location: str) -> bool:
    """Return whether `location` has a suffix that GDAL's rasters may have, and is such a raster."""
    if not (has_gdal_suffix(location) and _has_gdal()):
        return False
    from kmeans_dask.io.formats.gdal import contains_raster

    return contains_raster(location)


def detect_format(prefix: bytes, name: str = "") -> FileFormat | None:
    """Return the format of the file that starts with the bytes `prefix` and is called `name`."""
    accepts_weak_signature = name.lower().endswith(_NATIVE_SUFFIXES)
    for file_format, pattern in _compile_signatures():
        if pattern.match(prefix) and (accepts_weak_signature or not file_format.is_signature_weak):
            return file_format
    return None


@functools.cache
def _compile_signatures() -> list[tuple[FileFormat, re.Pattern[bytes]]]:
    return [(row, re.compile(row.signature, re.DOTALL)) for row in FILE_FORMATS if row.signature]


def _has_gdal() -> bool:
    return importlib.util.find_spec("rasterio") is not None


def open_image(source: FileSource | Raster, options: ReadOptions, command: Command) -> list[Raster]:
    """Read the headers of `source`, and return one raster per page with `options` applied.

    A tuple lists the files of a band stack.
    """
    if isinstance(source, Raster):
        pages = [source]
    elif isinstance(source, str):
        pages = _open_file(source, options)
    else:
        pages = [_open_band_files(source, options)]
    if _needs_read_options(pages, options):
        from kmeans_dask.io.bands.selection import apply_read_options

        masks = _open_masks(source, pages, options)
        pages = [
            apply_read_options(page, options, command, mask)
            for page, mask in zip(pages, masks, strict=True)
        ]
    return [
        page
        if isinstance(page, ImageRaster)
        else ErrorWrappingRaster(**page.get_base_fields(), source=page)
        for page in pages
    ]


def load_raster(raster: Raster) -> Raster:
    """Decode `raster` into memory. The result is `maskable` only if it has a no-data pixel."""
    if isinstance(raster, InMemoryRaster):
        return raster
    ((values, valid),) = raster.read([make_full_window(raster.shape)])
    if valid is not None and valid.all():
        valid = None
    has_nodata = valid is not None or (values.dtype.kind == "f" and not np.isfinite(values).all())
    fields = raster.get_base_fields(
        chunks=(1,) * len(raster.shape), random_access=True, maskable=has_nodata
    )
    return InMemoryRaster(**fields, pixels=MaskedChunk(values, valid))


@dataclass(frozen=True, kw_only=True)
class InMemoryRaster(Raster):
    """A raster whose pixels are already decoded."""

    pixels: MaskedChunk

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        values, valid = self.pixels
        for window in windows:
            yield MaskedChunk(values[window], None if valid is None else valid[window])


@dataclass(frozen=True, kw_only=True)
class ErrorWrappingRaster(Raster):
    """A raster that reads `source` and converts the exceptions of its codecs to `InputError`."""

    source: Raster

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        with wrap_read_errors(self.name):
            yield from self.source.read(windows)


def _needs_read_options(pages: list[Raster], options: ReadOptions) -> bool:
    if options.bands or options.mask or options.nodata is not None:
        return True
    return any(page.metadata.has_nodata or not isinstance(page, ImageRaster) for page in pages)


def _open_band_files(source: tuple[str, ...] | Scene, options: ReadOptions) -> Raster:
    from kmeans_dask.io.bands.selection import open_stack

    if isinstance(source, Scene) and source.error_message:
        raise InputError(source.error_message)
    options = options.replace(stack=True)
    pages = [page for path in list_source_files(source) for page in _open_file(path, options)]
    stack = open_stack(pages)
    return replace(stack, name=source.directory) if isinstance(source, Scene) else stack


def _open_masks(
    source: FileSource | Raster, pages: list[Raster], options: ReadOptions
) -> list[Mask | None]:
    """Return the mask of `source` on the grid of each of its `pages`."""
    if not (location := options.mask):
        return [None] * len(pages)
    from kmeans_dask.io.masks.area import open_area_mask
    from kmeans_dask.io.masks.geojson import is_geojson
    from kmeans_dask.io.masks.raster_mask import make_raster_mask

    if is_mask_template(location):
        if isinstance(source, Raster):
            raise UsageError(f"`mask` is {location!r}, but an array has no directory or name.")
        location = expand_mask_path(location, source)
        with wrap_read_errors(location):
            if not storage.stat_path(location):
                raise InputError(f"{pages[0].name} has no mask: {location} doesn't exist.")
    if not is_geojson(location):
        # The other read options describe the input, not its mask.
        raster = _open_file(location, ReadOptions())[0]
        return [make_raster_mask(raster, page, options.mask_values) for page in pages]
    if options.mask_values:
        raise UsageError(f"`mask_values` needs a raster, but `mask` is the GeoJSON {location}.")
    return [open_area_mask(location, page) for page in pages]


def _open_file(location: str, options: ReadOptions) -> list[Raster]:
    with wrap_read_errors(location):
        pages = _open_by_content(location, options)
    for page in pages:
        if not math.prod(page.shape):
            raise InputError(
                f"{location} has no pixels (shape {page.shape}). Remove it from the inputs."
            )
    return pages


def _open_by_content(location: str, options: ReadOptions) -> list[Raster]:
    try:
        file = storage.open_binary(location)
    except OSError:  # Raised for a directory, and for a prefix on an object store.
        if pages := _open_zarr(location, options):
            return pages
        raise
    with file:
        prefix = file.read(SIGNATURE_LENGTH)
        if (
            file_format := detect_format(prefix, location.partition("?")[0])
        ) and file_format.reader:
            return file_format.reader(location, file, options)
    if not file_format and (pages := _open_zarr(location, options)):
        return pages
    if not prefix:
        raise InputError(f"{location} is empty (0 bytes). Replace it or remove it from the inputs.")
    return _open_gdal(location, options)


def _open_zarr(location: str, options: ReadOptions) -> list[Raster]:
    """Return the pages of the Zarr store at `location`, or an empty list if it is not one."""
    from kmeans_dask.io.formats.zarr.detection import is_zarr

    if not is_zarr(location):
        return []
    from kmeans_dask.io.formats.zarr.reader import open_zarr

    return open_zarr(location, options)


def _open_gdal(location: str, options: ReadOptions) -> list[Raster]:
    if not _has_gdal():
        raise InputError(
            f"{location} is not a picture, a TIFF, an NPY file or a Zarr store. "
            "To read the geospatial rasters that GDAL supports, install kmeans-dask[gdal]."
        )
    from kmeans_dask.io.formats.gdal import open_gdal

    return open_gdal(location, options)


def _check_base_level(location: str, options: ReadOptions) -> None:
    if options.level:
        raise InputError(f"{location} has only level 0, but `level` is {options.level}.")
