"""Conversion of decoded samples to full-range grey or RGB with straight alpha."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from kmeans_dask.core.pixels import Array, PixelFormat, Shape
from kmeans_dask.io import storage

_BLOCK_SAMPLES = 1 << 16  # Small enough for the float32 products to stay in the CPU cache.


def make_pixel_format(shape: Shape, dtype: DTypeLike, profile: bytes | None = None) -> PixelFormat:
    """Make the format of an image of `shape`: grey or RGB, and alpha if the band count is even."""
    from kmeans_dask.io import icc

    band_count = (*shape, 1)[2]
    dtype_name = _get_supported_dtype(dtype)
    if band_count > 4:
        return PixelFormat(dtype_name, band_count)
    has_alpha = band_count % 2 == 0
    if band_count < 3:
        return PixelFormat(
            dtype_name, band_count, "grey", has_alpha, icc.get_valid_profile(profile, "grey")
        )
    return PixelFormat(
        dtype_name, band_count, "rgb", has_alpha, icc.get_valid_profile(profile, "rgb")
    )


def decode_with_codec(location: str, codec: str, is_sequence: bool = False) -> Iterator[Array]:
    """Yield each frame of the file at `location`, decoded by the imagecodecs codec `codec`."""
    import imagecodecs

    values = getattr(imagecodecs, f"{codec}_decode")(storage.read_bytes(location))
    for frame in values if is_sequence else [values]:
        frame = frame * np.uint8(255) if frame.dtype == bool else frame
        yield np.atleast_3d(frame).astype(_get_supported_dtype(frame.dtype), copy=False)


def scale_to_full_range(values: Array, max_value: int) -> Array:
    """Scale the unsigned `values` so that `max_value` becomes the maximum of their dtype."""
    white_level = np.iinfo(values.dtype).max
    if max_value == white_level:
        return values
    scaled = np.empty(values.shape, values.dtype)
    samples, scaled_samples = values.reshape(-1), scaled.reshape(-1)
    for start in range(0, samples.size, _BLOCK_SAMPLES):
        block = slice(start, start + _BLOCK_SAMPLES)
        products = samples[block] * np.float32(white_level / max_value)
        scaled_samples[block] = np.rint(products, out=products).clip(0, white_level, out=products)
    return scaled


def convert_cmyk(values: Array, bit_depth: int, profile: bytes | None) -> Array:
    """Convert CMYK, where 0 is no ink, to full-range sRGB. Further bands are only scaled."""
    from kmeans_dask.io import icc

    values = scale_to_full_range(values, (1 << bit_depth) - 1)
    rgb = icc.cmyk_to_srgb(values[..., :4], profile)
    return np.dstack([rgb, values[..., 4:]]) if values.shape[2] > 4 else rgb


def unpremultiply_alpha(values: Array, bit_depth: int) -> Array:
    """Divide the colours of `values` in place by their last band, and return `values`."""
    max_value = 1 if values.dtype.kind == "f" else (1 << bit_depth) - 1
    alpha = values[..., -1]
    is_translucent = (alpha > 0) & (alpha < max_value)
    colors = values[is_translucent, :-1] * (max_value / alpha[is_translucent, None].astype(float))
    is_float = values.dtype.kind == "f"
    values[is_translucent, :-1] = colors if is_float else np.rint(colors).clip(max=max_value)
    return values


def _get_supported_dtype(dtype: DTypeLike) -> str:
    name = np.dtype(dtype).name
    return {"bool": "uint8", "float16": "float32"}.get(name, name)
