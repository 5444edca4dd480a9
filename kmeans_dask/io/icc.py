"""ICC colour conversion with Little CMS. Pixels are uint8 or uint16, bands last, without alpha."""

import functools
from typing import Literal

import imagecodecs
import numpy as np

from kmeans_dask.core.pixels import Array

type ColorModel = Literal["grey", "rgb", "cmyk"]

_COLOR_SPACE_SIGNATURES = {"grey": b"GRAY", "rgb": b"RGB ", "cmyk": b"CMYK"}
_COLOR_SPACES = {1: "gray", 3: "rgb", 4: "cmyk"}
_D65 = (0.3127, 0.3290, 1.0)
_SRGB_PRIMARIES = (0.64, 0.33, 1.0, 0.30, 0.60, 1.0, 0.15, 0.06, 1.0)


def get_valid_profile(profile: bytes | None, model: ColorModel) -> bytes | None:
    """Return `profile`, or None if it is invalid or not for `model`: viewers ignore those too."""
    if not profile or profile[16:20] != _COLOR_SPACE_SIGNATURES[model]:
        return None
    return _validate_profile(bytes(profile))


@functools.lru_cache(maxsize=16)
def _validate_profile(profile: bytes) -> bytes | None:
    # The cache also makes the files of an archive share one copy of their profile.
    size = int.from_bytes(profile[:4])
    if not 128 < size <= len(profile):
        return None
    try:
        imagecodecs.cms_profile_validate(profile)
    except imagecodecs.CmsError:
        return None
    return profile[:size]


def to_srgb(values: Array, profile: bytes | None) -> Array:
    """Convert grey or RGB `values` from `profile` to sRGB, keeping the band count and dtype."""
    if profile is None or _is_srgb(profile):
        return values
    if values.shape[-1] == 1:
        return _make_gray_to_srgb_table(profile, values.dtype.name).take(values)
    return _transform_pixels(values, profile)


def convert_profile(values: Array, profile: bytes | None, target: bytes | None) -> Array:
    """Convert `values` from `profile` to `target`. Grey becomes RGB if `target` is RGB."""
    if profile == target:
        return values
    if target is None or _is_srgb(target):
        return to_srgb(values, profile)
    if values.shape[-1] == 1 and profile is None:
        values = values.repeat(3, axis=-1)
    return _transform_pixels(values, profile or _get_srgb_profile(), target=target)


def cmyk_to_srgb(cmyk: Array, profile: bytes | None) -> Array:
    """Convert `cmyk`, where 0 is no ink, to sRGB. Without a `profile`, assume ideal inks."""
    if profile := get_valid_profile(profile, "cmyk"):
        return _transform_pixels(cmyk, profile)
    max_value = np.iinfo(cmyk.dtype).max
    reflectance = (max_value - cmyk).astype(f"u{2 * cmyk.itemsize}")
    rgb: Array = (reflectance[..., :3] * reflectance[..., 3:] + max_value // 2) // max_value
    return rgb.astype(cmyk.dtype)


def lab_to_srgb(lab: Array, *, signed: bool = True) -> Array:
    """Convert TIFF's Lab to sRGB. a and b are two's complement if `signed`, else offset."""
    unsigned_dtype = np.dtype(f"u{lab.itemsize}")
    sign_bit = np.iinfo(unsigned_dtype).max // 2 + 1
    encoded = lab.view(unsigned_dtype) ^ np.array(
        [0, sign_bit * signed, sign_bit * signed], unsigned_dtype
    )
    if lab.itemsize == 2:  # TIFF's neutral a and b are 0x8000, and Little CMS's are 0x8080.
        encoded[..., 1:] += encoded[..., 1:] >> 8
    return _transform_pixels(encoded, imagecodecs.cms_profile("lab4"), "lab")


@functools.lru_cache(maxsize=16)
def gray_to_rgb_profile(profile: bytes) -> bytes:
    """Build an RGB profile that displays (v, v, v) as the grey `profile` displays v."""
    ramp = np.arange(256, dtype=np.uint16)[:, None] * 257
    srgb_ramp = _transform_pixels(ramp, profile)[:, 1] / 65535
    rgb_profile = imagecodecs.cms_profile(
        "rgb",
        whitepoint=_D65,
        primaries=_SRGB_PRIMARIES,
        transferfunction=np.rint(decode_srgb_curve(srgb_ramp) * 65535).astype(np.uint16),
    )
    # Copy the grey profile's creation date, so that the output is deterministic.
    return bytes(rgb_profile[:24] + profile[24:36] + rgb_profile[36:])


def decode_srgb_curve(values: Array) -> Array:
    """Return the linear light of the sRGB `values`. Both range from 0 to 1."""
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def are_equivalent(profile: bytes, other: bytes) -> bool:
    """Return whether two profiles of one colour model display values alike."""
    colors = _make_test_colors(profile)
    return _are_close(_transform_pixels(colors, profile), _transform_pixels(colors, other))


@functools.lru_cache(maxsize=16)
def _is_srgb(profile: bytes) -> bool:
    """Return whether `profile` is equivalent to sRGB, so that converting only adds rounding."""
    colors = _make_test_colors(profile)
    return _are_close(_transform_pixels(colors, profile), colors)


def _make_test_colors(profile: bytes) -> Array:
    band_count = 1 if profile[16:20] == _COLOR_SPACE_SIGNATURES["grey"] else 3
    return (np.indices((18,) * band_count).reshape(band_count, -1).T * 15).astype(np.uint8)


def _are_close(colors: Array, other: Array) -> bool:
    return bool(np.abs(colors.astype(int) - other).max() <= 1)


@functools.lru_cache(maxsize=16)
def _make_gray_to_srgb_table(profile: bytes, dtype: str) -> Array:
    ramp = np.arange(np.iinfo(dtype).max + 1, dtype=dtype)[:, None]
    return _transform_pixels(ramp, profile)[:, 1].copy()


@functools.cache
def _get_srgb_profile() -> bytes:
    return bytes(imagecodecs.cms_profile("srgb"))


def _transform_pixels(
    values: Array, profile: bytes, color_space: str | None = None, target: bytes | None = None
) -> Array:
    band_count = values.shape[-1]
    row = np.ascontiguousarray(values).reshape((1, -1) if band_count == 1 else (1, -1, band_count))
    converted: Array = imagecodecs.cms_transform(
        row,
        profile,
        target or _get_srgb_profile(),
        colorspace=color_space or _COLOR_SPACES[band_count],
        outcolorspace="gray"
        if target and target[16:20] == _COLOR_SPACE_SIGNATURES["grey"]
        else "rgb",
        # From Lab, the optimiser's coarse lookup table shifts white and tints the greys.
        flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE if color_space == "lab" else None,
    )
    return converted.reshape(*values.shape[:-1], -1)
