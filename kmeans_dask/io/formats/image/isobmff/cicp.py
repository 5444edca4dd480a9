"""The colour description of AVIF and HEIC: the code points of ITU-T H.273."""

_UNSPECIFIED, _BT709_PRIMARIES, _SRGB_TRANSFER = 2, 1, 13
# Browsers display a still image with an SDR camera curve as if it had the sRGB curve.
_SRGB_LIKE_TRANSFERS = (0, 1, _UNSPECIFIED, 6, 14, 15)


def make_cicp_chunks(primaries: int, transfer: int) -> tuple[tuple[bytes, bytes], ...]:
    """Make the PNG cICP chunk that describes the decoded RGB values; none if they are sRGB."""
    primaries = _BT709_PRIMARIES if primaries in (0, _UNSPECIFIED) else primaries
    transfer = _SRGB_TRANSFER if transfer in _SRGB_LIKE_TRANSFERS else transfer
    if (primaries, transfer) == (_BT709_PRIMARIES, _SRGB_TRANSFER):
        return ()
    return ((b"cICP", bytes([primaries, transfer, 0, 1])),)
