"""ICC profiles for the colour spaces that files state without one: cICP, gAMA, cHRM and Exif.

With a profile, every colour space takes the same path through conversion and into each output.
"""

import functools
import struct
from typing import Any

import imagecodecs
import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.io import icc

type _Chromaticities = tuple[float, ...]
"""CIE x and y of white, red, green and blue, in the order of cHRM."""

_D65, _ILLUMINANT_C = (0.3127, 0.3290), (0.310, 0.316)
_SRGB = (*_D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_SMPTE_170 = (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)
_P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
# The code points of ITU-T H.273.
_CICP_PRIMARIES = {
    1: _SRGB,
    4: (*_ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),
    6: _SMPTE_170,
    7: _SMPTE_170,
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3_PRIMARIES),
    12: (*_D65, *_P3_PRIMARIES),
    22: (*_D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}
_CICP_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
_BT709_TRANSFERS, _SRGB_TRANSFER, _PQ_TRANSFER, _HLG_TRANSFER = (
    (1, 6, 7, 11, 12, 14, 15),
    13,
    16,
    18,
)
_SRGB_CICP = bytes([1, _SRGB_TRANSFER, 0, 1])
_HDR_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_TONE_MAPPING_KNEE = 0.5
_CURVE_LENGTH = 1024
_PNG_FIXED_POINT_SCALE = 100_000
_CREATION_DATE = struct.pack(">6H", 2000, 1, 1, 0, 0, 0)


@functools.lru_cache(maxsize=16)
def resolve_png_profile(
    chunks: tuple[tuple[bytes, bytes], ...], profile: bytes | None, is_gray: bool
) -> bytes | None:
    """Return the profile of an image with the colour `chunks` and the embedded `profile`.

    PNG's order of precedence is cICP, iCCP, sRGB, then gAMA with cHRM. None means sRGB.
    """
    bodies = dict(chunks)
    cicp = bodies.get(b"cICP", b"")
    if cicp_profile := _make_cicp_profile(cicp, is_gray):
        # An embedded profile beside HDR is the author's rendering for other displays.
        is_hdr = cicp[1] in (_PQ_TRANSFER, _HLG_TRANSFER)
        if profile and (is_hdr or icc.are_equivalent(profile, cicp_profile)):
            return profile
        return None if cicp == _SRGB_CICP else cicp_profile
    if profile or b"sRGB" in bodies:
        return profile
    return _make_gamma_profile(bodies.get(b"gAMA", b""), bodies.get(b"cHRM", b""), is_gray)


@functools.cache
def get_adobe_rgb_profile() -> bytes:
    return _set_creation_date(imagecodecs.cms_profile("adobergb"))


def _make_gamma_profile(gama: bytes, chrm: bytes, is_gray: bool) -> bytes | None:
    exponent = int.from_bytes(gama) / _PNG_FIXED_POINT_SCALE if len(gama) == 4 else 0
    # Encoders write 1 / 2.2 for sRGB data, as the PNG specification recommends.
    has_srgb_curve = not 0.01 <= exponent <= 100 or abs(exponent * 2.2 - 1) < 0.01
    chromaticities: _Chromaticities = _SRGB
    if len(chrm) == 32 and not is_gray:
        values = np.frombuffer(chrm, ">u4") / _PNG_FIXED_POINT_SCALE
        if values[:2].all() and values.max() <= 1 and not np.allclose(values, _SRGB, atol=0.002):
            chromaticities = tuple(values.tolist())
    if has_srgb_curve and chromaticities == _SRGB:
        return None
    if has_srgb_curve and not 0.01 <= exponent <= 100:
        return _make_profile(chromaticities, is_gray, transferfunction="srgb")
    return _make_profile(chromaticities, is_gray, gamma=1 / exponent)


def _make_cicp_profile(cicp: bytes, is_gray: bool) -> bytes | None:
    """Return the profile for `cicp`, or None if it is invalid or has an unknown code point."""
    if len(cicp) != 4 or cicp[0] not in _CICP_PRIMARIES:
        return None
    primaries, transfer, _, is_full_range = cicp
    chromaticities = _CICP_PRIMARIES[primaries]
    if is_full_range and transfer == _SRGB_TRANSFER:  # A parametric curve is smaller than a table.
        return _make_profile(chromaticities, is_gray, transferfunction="srgb")
    signal = np.linspace(0, 1, _CURVE_LENGTH)
    if not is_full_range:
        signal = ((signal * 255 - 16) / 219).clip(0, 1)
    if (linear := _decode_transfer(signal, transfer)) is None:
        return None
    curve = np.rint(linear.clip(0, 1) * 65535).astype(np.uint16)
    return _make_profile(chromaticities, is_gray, transferfunction=curve)


def _decode_transfer(signal: Array, transfer: int) -> Array | None:
    """Return the linear light of `signal`, where 1 is the display's white."""
    if transfer in _CICP_GAMMAS:
        return np.asarray(signal ** _CICP_GAMMAS[transfer])
    if transfer == _SRGB_TRANSFER:
        return icc.decode_srgb_curve(signal)
    if transfer in _BT709_TRANSFERS:
        return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))
    # The constants of both HDR curves are those of ITU-R BT.2100.
    if transfer == _PQ_TRANSFER:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    elif transfer == _HLG_TRANSFER:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    else:
        return None
    # A profile cannot exceed white, so highlights are compressed instead of clipped.
    linear, headroom = nits / _HDR_REFERENCE_WHITE_NITS, 1 - _TONE_MAPPING_KNEE
    excess = (linear - _TONE_MAPPING_KNEE).clip(0)
    return np.asarray(linear - excess + headroom * excess / (excess + headroom))


def _make_profile(chromaticities: _Chromaticities, is_gray: bool, **curve: Any) -> bytes | None:
    """Return a matrix profile with `curve`, or None if the `chromaticities` are degenerate."""
    white, primaries = chromaticities[:2], None if is_gray else chromaticities[2:]
    try:
        profile = imagecodecs.cms_profile(
            "gray" if is_gray else "rgb", whitepoint=white, primaries=primaries, **curve
        )
    except imagecodecs.CmsError:
        return None
    return _set_creation_date(profile)


def _set_creation_date(profile: bytes) -> bytes:
    """Replace the current time in the header, so that equal colour spaces have equal profiles."""
    return bytes(profile[:24] + _CREATION_DATE + profile[36:])
