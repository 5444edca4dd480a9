"""Build a `TiffRaster` for each image in a TIFF file, without reading pixel data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile

from kmeans_dask.errors import InputError
from kmeans_dask.io.color_descriptions import get_adobe_rgb_profile
from kmeans_dask.io.formats.image.reader import MAX_IN_MEMORY_PIXELS
from kmeans_dask.io.formats.orientation import get_oriented_shape, swaps_axes
from kmeans_dask.io.formats.tiff.descriptive_tags import add_page_metadata, read_dpi, read_page_exif
from kmeans_dask.io.formats.tiff.file import open_tiff_file, suppress_tifffile_logging
from kmeans_dask.io.formats.tiff.images import PlaneLocation, TiffImage, find_images
from kmeans_dask.io.formats.tiff.microscopy import Calibration, read_calibrations
from kmeans_dask.io.formats.tiff.photometry import Photometry, has_gradient_colormap
from kmeans_dask.io.formats.tiff.raster import TiffRaster
from kmeans_dask.io.formats.tiff.segments import check_declared_size, get_decode_block_shape
from kmeans_dask.io.geo.band_metadata import BandMetadata, read_band_metadata
from kmeans_dask.io.geo.geotiff import read_georeference, scale_georeference
from kmeans_dask.io.geo.sidecar_search import find_sidecars
from kmeans_dask.io.geo.sidecars import apply_sidecars
from kmeans_dask.io.metadata import Georeference, Metadata, Spacing
from kmeans_dask.io.nodata import cast_nodata
from kmeans_dask.io.raster import Raster, wrap_read_errors
from kmeans_dask.settings import ReadOptions


def open_tiff(location: str, options: ReadOptions) -> list[Raster]:
    """Return one raster for each page, stack or slide in the file at `location`."""
    with wrap_read_errors(location), suppress_tifffile_logging(), open_tiff_file(location) as file:
        images = find_images(file, location, options)
        calibrations = read_calibrations(file, images[-1].series_index + 1)
        return [
            _make_raster(
                image, calibrations[image.series_index], location, options, is_first=index == 0
            )
            for index, image in enumerate(images)
        ]


def _make_raster(
    image: TiffImage,
    calibration: Calibration,
    location: str,
    options: ReadOptions,
    *,
    is_first: bool,
) -> TiffRaster:
    _check_decodable(image.page, location)
    band_metadata, geo = read_band_metadata(image.base_page), read_georeference(image.base_page)
    if is_first:  # Sidecar files describe only the first image.
        sidecars = find_sidecars(location, is_tiff=True)
        geo = apply_sidecars(location, sidecars, geo, band_metadata)
        if sidecars.mask and not image.mask:
            image.mask = _find_sidecar_mask(sidecars.mask, image)
    (fill_nodata,) = band_metadata.list_nodata(1)
    if image.mask or band_metadata.nodata_color:  # In GDAL, these replace the no-data value.
        band_metadata.nodata, band_metadata.band_nodata = None, {}
    # GIS software ignores the Orientation tag, because the transform defines the orientation.
    orientation = 1 if geo else int(image.base_page.tags.valueof("Orientation", 1))

    photometry = _read_photometry(image, band_metadata, location)
    is_inverted = photometry.color_model == "miniswhite"
    if calibration.value_table is not None or (calibration.scaling and is_inverted):
        # A calibration refers to the stored values, whichever way a viewer displays them.
        photometry = replace(
            photometry,
            color_model="minisblack",
            conversion_table=None,
            value_table=calibration.value_table,
        )
    pixel_format = photometry.get_pixel_format(as_rgb=band_metadata.is_rgb)
    exif = read_page_exif(image.base_page)
    if photometry.color_model in ("rgb", "ycbcr") and exif.is_adobe_rgb and not pixel_format.icc:
        pixel_format = replace(pixel_format, icc=get_adobe_rgb_profile())
    metadata = _read_metadata(image, calibration, geo, orientation)
    metadata = add_page_metadata(metadata, image.base_page, exif, calibration.description, options)
    stored_metadata = replace(metadata, **band_metadata.get_metadata_fields(pixel_format))
    if calibration.scaling:
        scales, offsets = ((term,) * pixel_format.bands for term in calibration.scaling)
        stored_metadata = replace(stored_metadata, scales=scales, offsets=offsets)
    if photometry.color_model == "minisblack" and not pixel_format.alpha:
        is_measurement = stored_metadata.is_quantitative or not pixel_format.color
        photometry = replace(photometry, scales_to_8_bits=not is_measurement)
    is_rgb16 = pixel_format.color == "rgb" and pixel_format.dtype == "uint16"
    if is_rgb16 and not stored_metadata.is_quantitative:
        needs_scaling = photometry.color_model == "rgb" and photometry.bit_depth < 16
        photometry = replace(photometry, scales_to_16_bits=needs_scaling)

    # The file's no-data value, scales and offsets refer to the stored values.
    if photometry.preserves_values:
        metadata = stored_metadata
    else:
        nodata_values = cast_nodata(band_metadata.list_nodata(1)[0], photometry.dtype)
        if photometry.color_model == "palette":
            nodata_values += cast_nodata(options.nodata, photometry.dtype)
        photometry = replace(photometry, nodata_values=nodata_values)

    if len(band_metadata.nodata_color) == photometry.samples_per_pixel and not image.mask:
        nodata_color = np.array(band_metadata.nodata_color)
        photometry = replace(photometry, nodata_values=(nodata_color,))
    # A slide scanner omits the tiles that it did not scan. To GDAL, they hold the fill value.
    masks_omitted_tiles = (
        image.has_omitted_segments and image.page.is_tiled and not (geo or image.base_page.is_gdal)
    )

    has_rgb_bands = band_metadata.is_rgb and pixel_format.bands - pixel_format.alpha >= 3
    metadata = replace(metadata, starts_with_rgb=photometry.is_color or has_rgb_bands)
    if len(calibration.channel_names) == pixel_format.bands and any(calibration.channel_names):
        metadata = replace(metadata, band_names=calibration.channel_names)

    block_shape = get_decode_block_shape(image.page)
    return TiffRaster(
        name=location,
        shape=(*image.leading_axes.values(), *get_oriented_shape(image.shape, orientation)),
        axes=(*image.leading_axes, "y", "x"),
        format=pixel_format,
        chunks=(*(1 for _ in image.leading_axes), *get_oriented_shape(block_shape, orientation)),
        random_access=bool(image.leading_axes) or block_shape != image.shape,
        maskable=bool(image.mask) or masks_omitted_tiles or photometry.is_maskable,
        metadata=metadata,
        planes=image.planes,
        photometry=photometry,
        mask=image.mask,
        orientation=orientation,
        fill_value=_get_fill_value(fill_nodata, photometry.dtype),
        masks_omitted_tiles=masks_omitted_tiles,
    )


def _check_decodable(page: Any, location: str) -> None:
    if page.imagedepth > 1:
        raise InputError(
            f"{location} uses 3-D tiles (ImageDepth {page.imagedepth}), which are not supported. "
            "Save it with one page per plane."
        )
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise InputError(
            f"{location} uses the unsupported compression {name}. Save it with Deflate."
        )
    height, width = get_decode_block_shape(page)
    if height * width > MAX_IN_MEMORY_PIXELS:
        raise InputError(
            f"{location} is compressed in blocks of {width:,} x {height:,} pixels, above the limit "
            f"of {MAX_IN_MEMORY_PIXELS // 10**6:,} megapixels. Save it in tiles."
        )
    check_declared_size(page)


def _read_photometry(image: TiffImage, band_metadata: BandMetadata, location: str) -> Photometry:
    photometry = Photometry.from_page(image.page, location)
    has_display_lut = (
        image.base_page.is_imagej
        and photometry.color_model == "palette"
        and has_gradient_colormap(image.page)
    )
    if image.channel_count > 1 or has_display_lut:
        # Channels are measurements; their look-up table affects only how a viewer displays them.
        return Photometry(
            color_model="minisblack",
            samples_per_pixel=photometry.samples_per_pixel * image.channel_count,
            dtype=photometry.dtype,
            bit_depth=photometry.bit_depth,
        )
    alpha_index = band_metadata.alpha_index
    if photometry.alpha_index is None and alpha_index in range(photometry.samples_per_pixel):
        photometry = replace(photometry, alpha_index=alpha_index)
    return replace(photometry, icc_profile=photometry.icc_profile or image.base_page.iccprofile)


def _get_fill_value(nodata: float | None, dtype: str) -> np.generic | float:
    """Return the value of the tiles that a sparse file omits."""
    if nodata_values := cast_nodata(nodata, dtype):
        return nodata_values[0]
    return math.nan if nodata is not None and dtype.startswith("float") else 0


def _find_sidecar_mask(mask_path: str, image: TiffImage) -> PlaneLocation:
    """Return the page of a .msk file that has the shape of `image`."""
    with wrap_read_errors(mask_path), open_tiff_file(mask_path) as file:
        for page in file.pages:
            if page.aspage().shaped[2:4] == image.shape:
                return PlaneLocation(mask_path, page.offset)
    raise InputError(
        f"{mask_path} has no mask of {image.shape[1]} x {image.shape[0]} pixels. "
        "Change `level`, or remove the mask file."
    )


def _read_metadata(
    image: TiffImage,
    calibration: Calibration,
    geo: Georeference | None,
    orientation: int,
) -> Metadata:
    """Return the metadata that do not depend on the bands, scaled to the level of `image`."""
    y_factor, x_factor = image.downsampling_factors
    if geo and (y_factor, x_factor) != (1, 1):
        geo = scale_georeference(geo, y_factor, x_factor)
    if dpi := read_dpi(image.base_page):
        dpi = (dpi[0] / x_factor, dpi[1] / y_factor)
    factors = dict.fromkeys(image.leading_axes, 1.0) | {"y": y_factor, "x": x_factor}
    return Metadata(
        container="tif",
        dpi=dpi[::-1] if dpi and swaps_axes(orientation) else dpi,
        geo=geo,
        spacing={
            axis: Spacing(spacing.step * factors[axis], spacing.unit)
            for axis, spacing in calibration.spacing.items()
            if axis in factors
        },
    )
