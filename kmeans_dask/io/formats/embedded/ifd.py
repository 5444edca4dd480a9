"""TIFF's image file directory (IFD), which is also the structure of Exif.

Values are copied as bytes with their field types. Pillow and tifffile convert them to Python
objects, which loses the field type and the encoding of text.
"""

import struct
from collections.abc import Container, Iterable
from typing import IO, Literal, NamedTuple

import numpy as np

from kmeans_dask.io.geo.tiff_tags import ASCII, DOUBLE, LONG, LONG8, RATIONAL, SHORT, Tag

_FIELD_DTYPES = {SHORT: "<u2", LONG: "<u4", RATIONAL: "<u4", DOUBLE: "<f8", LONG8: "<u8"}
# By field type: the size of a number in bytes, and the count of numbers in a value.
_FIELD_LAYOUTS = (
    dict.fromkeys((1, 2, 6, 7, 129), (1, 1))
    | dict.fromkeys((3, 8), (2, 1))
    | dict.fromkeys((4, 9, 11, 13), (4, 1))
    | dict.fromkeys((5, 10), (4, 2))
    | dict.fromkeys((12, 16, 18), (8, 1))
)
_UTF_8 = 129  # Exif 3.0's field type, which TIFF readers do not know.
_MAX_ENTRY_COUNT = 4096
_MAX_VALUE_BYTES = 1 << 20


class IfdReader(NamedTuple):
    """Reads IFDs from a TIFF structure, skipping whatever is out of bounds."""

    file: IO[bytes]
    size: int
    byte_order: str
    """'<' or '>'."""
    is_bigtiff: bool = False

    def read_tags(self, offset: int, codes: Container[int]) -> dict[int, Tag]:
        """Return the tags in `codes` of the IFD at `offset`. Values are little-endian bytes."""
        endianness: Literal["little", "big"] = "little" if self.byte_order == "<" else "big"
        count_size, entry_format = (8, "2HQ8s") if self.is_bigtiff else (2, "2HI4s")
        entry = struct.Struct(self.byte_order + entry_format)
        entry_count = int.from_bytes(self._read_bytes(offset, count_size), endianness)
        offset += count_size
        entry_count = min(entry_count, _MAX_ENTRY_COUNT, (self.size - offset) // entry.size)
        tags = {}
        for code, field_type, count, data in entry.iter_unpack(
            self._read_bytes(offset, entry_count * entry.size)
        ):
            if code not in codes or field_type not in _FIELD_LAYOUTS:
                continue
            item_size, item_count = _FIELD_LAYOUTS[field_type]
            if (size := count * item_size * item_count) > len(data):
                data = self._read_bytes(int.from_bytes(data, endianness), size)
            if data := data[:size]:
                data = swap_bytes(data, item_size) if self.byte_order == ">" else data
                tags[code] = (code, ASCII if field_type == _UTF_8 else field_type, count, data)
        return tags

    def _read_bytes(self, offset: int, size: int) -> bytes:
        if not (0 < size <= _MAX_VALUE_BYTES and 8 <= offset <= self.size - size):
            return b""
        self.file.seek(offset)
        return self.file.read(size)


def swap_bytes(data: bytes, item_size: int) -> bytes:
    """Reverse the byte order of each whole item of `item_size` bytes in `data`."""
    if item_size == 1:
        return data
    return np.frombuffer(data, f"u{item_size}", len(data) // item_size).byteswap().tobytes()


def append_ifd(
    file: IO[bytes], tags: Iterable[Tag], is_bigtiff: bool = False, next_offset: int = 0
) -> int:
    """Append a little-endian IFD that links to `next_offset`, then its values. Return its offset.

    A value that is a list of tags is written as a further IFD, to which its tag points.
    """
    tags = sorted(tags, key=lambda tag: tag[0])
    count_size, entry_size, link_size = (8, 20, 8) if is_bigtiff else (2, 12, 4)
    offset = _append_aligned(file, bytes(count_size + len(tags) * entry_size + link_size))
    entries = b"".join(_encode_entry(file, tag, is_bigtiff) for tag in tags)
    end_offset = file.tell()
    file.seek(offset)
    file.write(len(tags).to_bytes(count_size, "little"))
    file.write(entries + next_offset.to_bytes(link_size, "little"))
    file.seek(end_offset)
    return offset


def _is_ifd(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], tuple)


def _encode_entry(file: IO[bytes], tag: Tag, is_bigtiff: bool) -> bytes:
    """Return the IFD entry of `tag`. A value too long to store inline is appended to `file`."""
    code, field_type, count, value = tag
    offset_format, field_size = ("Q", 8) if is_bigtiff else ("I", 4)
    if isinstance(value, bytes):
        data = value
    elif _is_ifd(value):
        field_type = LONG8 if is_bigtiff else LONG
        data = append_ifd(file, value, is_bigtiff).to_bytes(field_size, "little")
    elif field_type == ASCII:
        data = value.encode() + b"\0"
    else:
        data = np.asarray(value, _FIELD_DTYPES[field_type]).tobytes()
    if len(data) > field_size:
        data = _append_aligned(file, data).to_bytes(field_size, "little")
    return struct.pack(f"<2H{offset_format}{field_size}s", code, field_type, count, data)


def _append_aligned(file: IO[bytes], data: bytes) -> int:
    """Append `data` at an even offset, as TIFF requires, and return that offset."""
    file.write(bytes(file.tell() % 2))
    offset = file.tell()
    file.write(data)
    return offset
