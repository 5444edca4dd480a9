"""PNG's chunk structure (https://www.w3.org/TR/png-3/)."""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

import imagecodecs

SIGNATURE = b"\x89PNG\r\n\x1a\n"
GRAY, RGB, INDEXED, GRAY_ALPHA, RGBA = 0, 2, 3, 4, 6
SAMPLES_PER_PIXEL = {GRAY: 1, RGB: 3, INDEXED: 1, GRAY_ALPHA: 2, RGBA: 4}
MAX_DEFLATE_RATIO = 1032
METERS_PER_INCH = 0.0254
FRAME_CONTROL = struct.Struct(">5I2H2B")

type Buffer = bytes | bytearray | memoryview

_IHDR = struct.Struct(">2I2B2xB")
# For each pass: first column, first row, column step and row step.
_ADAM7_PASSES = (
    (0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)
)  # fmt: skip


class Ihdr(NamedTuple):
    """The fields of the IHDR chunk."""

    width: int
    height: int
    bit_depth: int
    color_type: int
    interlaced: int = 0

    @classmethod
    def parse(cls, body: Buffer) -> Self:
        return cls(*_IHDR.unpack(body))

    @property
    def inflated_size(self) -> int:
        """The byte count of the decompressed data: each row of each pass, with its filter byte."""
        bits_per_pixel, size = SAMPLES_PER_PIXEL[self.color_type] * self.bit_depth, 0
        for left, top, x_step, y_step in _ADAM7_PASSES if self.interlaced else [(0, 0, 1, 1)]:
            if column_count := len(range(left, self.width, x_step)):
                row_count = len(range(top, self.height, y_step))
                size += row_count * (1 + (column_count * bits_per_pixel + 7) // 8)
        return size

    def to_chunk(self) -> bytes:
        return make_chunk(b"IHDR", _IHDR.pack(*self))


def compute_crc(chunk_type: bytes, *parts: Buffer) -> bytes:
    """Compute the CRC field of a chunk whose body is the concatenation of `parts`."""
    crc = imagecodecs.deflate_crc32(chunk_type)
    for part in parts:
        if len(part):
            crc = imagecodecs.deflate_crc32(part, crc)
    return int(crc).to_bytes(4)


def make_chunk(chunk_type: bytes, *parts: Buffer) -> bytes:
    """Make a chunk whose body is the concatenation of `parts`."""
    length = sum(map(len, parts))
    return b"".join([length.to_bytes(4), chunk_type, *parts, compute_crc(chunk_type, *parts)])


def make_minimal_png(ihdr: Ihdr, table_chunks: bytes, zlib_stream: Buffer) -> bytes:
    """Make a PNG file without metadata. `zlib_stream` is copied only once."""
    idat = len(zlib_stream).to_bytes(4), b"IDAT", zlib_stream, compute_crc(b"IDAT", zlib_stream)
    return b"".join([SIGNATURE, ihdr.to_chunk(), table_chunks, *idat, make_chunk(b"IEND")])


def split_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and body of each chunk of the PNG file `data`."""
    view, start = memoryview(data), len(SIGNATURE)
    while start + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, start)
        if chunk_type == b"IEND":
            return
        end = start + 8 + length
        if end + 4 > len(data):
            raise EOFError(f"the file is truncated at byte {len(data):,}")
        body = view[start + 8 : end]
        # The zlib stream has its own checksum, and no other chunk affects the pixel values.
        affects_pixels = chunk_type in (b"IHDR", b"PLTE", b"tRNS")
        if affects_pixels and compute_crc(chunk_type, body) != data[end : end + 4]:
            raise ValueError(f"its {chunk_type.decode()} chunk fails its checksum")
        yield chunk_type, body
        start = end + 4
