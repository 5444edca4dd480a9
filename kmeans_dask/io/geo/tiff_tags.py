"""The in-memory form of a TIFF tag, in which GeoTIFF and GDAL metadata pass between formats."""

from typing import Any

import numpy as np

type Tag = tuple[int, int, int, Any]
"""(code, field type, value count, value)."""

# Field types.
BYTE, ASCII, SHORT, LONG, RATIONAL, UNDEFINED, DOUBLE, LONG8 = 1, 2, 3, 4, 5, 7, 12, 16


def make_tag(code: int, field_type: int, value: Any) -> Tag:
    """Return a tag whose value is `str` (ASCII), `bytes` (UNDEFINED) or a tuple of numbers."""
    if field_type == ASCII:
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        return code, field_type, len(text.encode()) + 1, text
    if field_type == UNDEFINED:
        return code, field_type, len(value), value
    numbers = tuple(np.ravel(value).tolist())
    return code, field_type, len(numbers) // (2 if field_type == RATIONAL else 1), numbers
