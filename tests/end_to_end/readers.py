"""Readers for inputs and outputs that share no code with the package."""

import warnings

import numpy as np
import pyvips
import rasterio
import xarray as xr
import zarr
from ome_zarr_models.v05.image import Image as OmeImage
from ome_zarr_models.v05.image_label import ImageLabel
from PIL import Image, ImageSequence

OUTPUT_FORMATS = ("png", "tif", "zarr", "ome.zarr")


def open_gdal(path, *mode, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        return rasterio.open(path, *mode, **options)


def open_xarray(path, **options):
    return xr.open_zarr(path, consolidated=False, **options)


def read_frames(path):
    """Return each page or frame as libvips displays it: oriented, (y, x, bands), stored dtype."""
    first_page = pyvips.Image.new_from_file(str(path), revalidate=True)
    loader = first_page.get("vips-loader")
    if loader.startswith("png"):
        with Image.open(path) as image:
            if image.n_frames > 1:  # libvips doesn't read APNG.
                return [np.array(frame.convert("RGBA")) for frame in ImageSequence.Iterator(image)]
    page_count = first_page.get_n_pages() if loader[:3] in ("tif", "gif", "web") else 1
    images = [
        first_page,
        *(pyvips.Image.new_from_file(str(path), page=n) for n in range(1, page_count)),
    ]
    return [np.atleast_3d(_convert_to_display_colors(image.autorot()).numpy()) for image in images]


def _convert_to_display_colors(image):
    if image.interpretation != "cmyk":
        return image.colourspace("srgb") if image.interpretation.startswith("lab") else image
    if image.get_typeof("icc-profile-data"):
        return image.icc_transform("srgb", embedded=True, intent="perceptual")
    max_value = 255 if image.format == "uchar" else 65535  # Naive CMYK, as in browsers and Pillow.
    color = ((max_value - image[:3]) * (max_value - image[3]) / max_value).rint().cast(image.format)
    return color.bandjoin(image[4]) if image.bands > 4 else color


def convert_to_rgba(values):
    """Return `values` as premultiplied RGBA from 0 to 1."""
    values = values / (np.iinfo(values.dtype).max if values.dtype.kind != "f" else 1)
    band_count = values.shape[-1]
    alpha = values[..., -1:] if band_count in (2, 4) else np.ones_like(values[..., :1])
    color = np.broadcast_to(values[..., : 3 if band_count > 2 else 1], (*values.shape[:-1], 3))
    return np.concatenate([color * alpha, alpha], axis=-1)


def read_zarr_values(path):
    """Validate a Zarr output, and return its raw values with the band axis last."""
    if str(path).endswith(".ome.zarr"):
        group = zarr.open_group(path, mode="r")
        (ImageLabel if "image-label" in group.attrs["ome"] else OmeImage).from_zarr(group)
        level = group[group.attrs["ome"]["multiscales"][0]["datasets"][0]["path"]]
        array = xr.DataArray(level[:], dims=level.metadata.dimension_names)
    else:
        dataset = open_xarray(path, mask_and_scale=False)
        array = dataset["labels" if "labels" in dataset else "image"]
    band_dims = [name for name in array.dims if name in ("c", "band", "channel")]
    return array.transpose(..., *band_dims).values if band_dims else array.values[..., None]


def read_labels(path):
    """Return the labels of a segmentation, with shape (planes, y, x)."""
    if str(path).endswith(".zarr"):
        values = read_zarr_values(path)[..., 0]
        return values.reshape(-1, *values.shape[-2:])
    with Image.open(path) as image:
        pages = [np.array(frame) for frame in ImageSequence.Iterator(image)]
    return np.stack([page for page in pages if page.shape == pages[0].shape])  # Skip overviews.


def read_colors(path):
    """Return a quantized image as RGBA from 0 to 1, with shape (planes, y, x, 4)."""
    values = read_zarr_values(path) if str(path).endswith(".zarr") else np.stack(read_frames(path))
    return convert_to_rgba(values.reshape(-1, *values.shape[-3:]))


def find_nearest_centers(values, centers):
    """Return the index of each pixel's nearest centre."""
    min_distances, labels = np.full(values.shape[:-1], np.inf), np.zeros(values.shape[:-1], int)
    for index, center in enumerate(np.asarray(centers, float)):
        distance = ((values - center) ** 2).sum(axis=-1)
        labels[distance < min_distances] = index
        min_distances = np.minimum(min_distances, distance)
    return labels
