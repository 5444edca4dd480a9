"""The box structure of ISO/IEC 14496-12, for the metadata that the codecs do not report."""

import os
import struct
from collections.abc import Iterator
from typing import IO

_BOX_HEADER = struct.Struct(">I4s")
_EXTENDS_TO_END, _HAS_64_BIT_SIZE = 0, 1


def iter_boxes(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield the type and payload size of each top-level box, with `file` at its payload."""
    file_size, start = file.seek(0, os.SEEK_END), 0
    while start + _BOX_HEADER.size <= file_size:
        file.seek(start)
        size, box_type = _BOX_HEADER.unpack(file.read(_BOX_HEADER.size))
        if size == _HAS_64_BIT_SIZE:
            size = int.from_bytes(file.read(8))
        end = file_size if size == _EXTENDS_TO_END else min(start + size, file_size)
        if end < file.tell():
            return
        yield box_type, end - file.tell()
        start = end
