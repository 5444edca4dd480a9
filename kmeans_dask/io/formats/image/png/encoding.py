"""Encoding of pixels as PNG's zlib stream, in strips that are compressed independently."""

import struct
from collections.abc import Iterable, Iterator

import imagecodecs
import numpy as np

from kmeans_dask.core.pixels import Array

# On photos, level 5 saves 1% for a quarter more time, and level 6 saves 2% for two thirds more.
_COMPRESSION_LEVEL = 4
# Drawings and screenshots have long runs of equal bytes, for which a higher level costs little.
_MIN_REPEAT_FRACTION, _REPETITIVE_COMPRESSION_LEVEL = 0.9, 7
_MAX_SAMPLED_ROWS = 64

_ZLIB_HEADER = b"\x78\x9c"
_FINAL_BLOCK = b"\x03\x00"
_ADLER_MODULUS = 65521
_STRIP_TRAILER = struct.Struct(">IQ")  # The Adler-32 and the length of the uncompressed strip.


def make_scanlines(rows: Array, bit_depth: int) -> Array:
    """Pack `rows` into scanlines with filter type 0: filters enlarge images of few colours."""
    if bit_depth == 16:
        rows = rows.astype(">u2", order="C").view(np.uint8)
    elif bit_depth < 8:
        rows = _pack_samples(rows, bit_depth)
    scanlines = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    scanlines[:, 0], scanlines[:, 1:] = 0, rows
    return scanlines


def _pack_samples(rows: Array, bit_depth: int) -> Array:
    if bit_depth == 1:
        return np.packbits(rows, axis=1)
    if padding := -rows.shape[1] % (8 // bit_depth):
        rows = np.pad(rows, ((0, 0), (0, padding)))
    while bit_depth < 8:
        # Viewed as one little-endian uint16, a pair of bytes merges without strided access.
        pairs = np.ascontiguousarray(rows).view("<u2")
        rows = (pairs << bit_depth | pairs >> 8).astype(np.uint8)
        bit_depth *= 2
    return rows


def deflate_frame(scanlines: Array) -> bytes:
    """Compress all `scanlines` of a frame into a complete zlib stream."""
    sample = scanlines[:: len(scanlines) // _MAX_SAMPLED_ROWS + 1]
    repeat_count = np.count_nonzero(sample[:, 1:] == sample[:, :-1])
    is_repetitive = repeat_count > _MIN_REPEAT_FRACTION * sample.size
    level = _REPETITIVE_COMPRESSION_LEVEL if is_repetitive else _COMPRESSION_LEVEL
    return bytes(imagecodecs.deflate_encode(scanlines.tobytes(), level))


def deflate_strip(scanlines: Array) -> bytes:
    """Compress one strip for `join_strips`. libdeflate is faster, but has no sync flush."""
    from zlib_ng import zlib_ng

    compressor = zlib_ng.compressobj(_COMPRESSION_LEVEL, wbits=-15)
    blocks = compressor.compress(scanlines.data), compressor.flush(zlib_ng.Z_SYNC_FLUSH)
    return b"".join([*blocks, _STRIP_TRAILER.pack(zlib_ng.adler32(scanlines.data), scanlines.size)])


def join_strips(strips: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the parts of one zlib stream that contains all the compressed `strips`."""
    yield _ZLIB_HEADER
    low_sum, high_sum = 1, 0
    for strip in strips:
        yield strip[: -_STRIP_TRAILER.size]
        adler, length = _STRIP_TRAILER.unpack(strip[-_STRIP_TRAILER.size :])
        # Adler-32 is two running sums. The strip's low sum started at 1 instead of `low_sum`.
        high_sum = (high_sum + (adler >> 16) + length * (low_sum - 1)) % _ADLER_MODULUS
        low_sum = (low_sum + (adler & 0xFFFF) - 1) % _ADLER_MODULUS
    yield _FINAL_BLOCK + struct.pack(">2H", high_sum, low_sum)
