"""Reader for PGM, PPM, PAM and PFM, whose samples are a plain array after a text header.

Pillow reduces 16-bit colour to 8 bits, and reads neither PAM nor colour PFM.
"""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import numpy as np

from kmeans_dask.core.pixels import Array, Shape
from kmeans_dask.io import storage
from kmeans_dask.io.formats.image.header import ImageHeader
from kmeans_dask.io.formats.image.samples import make_pixel_format

_MAX_HEADER_BYTES = 1 << 16
_STRIP_SAMPLES = 1 << 20
_FIELD = rb"(?:\s|#[^\r\n]*+)++([^\s#]++)"
_HEADER = re.compile(rb"P[2356Ff]" + 3 * _FIELD + rb"(?:#[^\r\n]*+)?\s")
_PAM_HEADER = re.compile(rb"P7\n.*?^ENDHDR\n", re.DOTALL | re.MULTILINE)
_PAM_FIELDS = (b"WIDTH", b"HEIGHT", b"MAXVAL", b"DEPTH")
_BOTTOM_UP_ORIENTATION = 4


def read_header(file: IO[bytes]) -> ImageHeader:
    """Read the text header of `file`."""
    prefix = file.read(_MAX_HEADER_BYTES)
    variant = prefix[1:2]
    if not (match := (_PAM_HEADER if variant == b"7" else _HEADER).match(prefix)):
        raise ValueError("its Netpbm header is incomplete")
    if variant == b"7":
        fields = dict(re.findall(rb"^(\w+)[ \t]+(\S+)", match[0], re.MULTILINE))
        width, height, max_value, depth = (fields.get(name, b"0") for name in _PAM_FIELDS)
    else:
        (width, height, max_value), depth = match.groups(), 3 if variant in b"36F" else 1
    shape, is_float = (int(height), int(width), int(depth)), variant in b"Ff"
    if is_float:  # The sign of the scale gives the byte order.
        dtype = "<f4" if float(max_value) < 0 else ">f4"
    elif 0 < int(max_value) < 1 << 16 and shape[2] > 0:
        dtype = "u1" if int(max_value) < 1 << 8 else ">u2"
    else:
        raise ValueError(f"its header gives {shape[2]} bands with a maximum of {int(max_value)}")
    decode_binary = functools.partial(_decode_binary, offset=match.end(), shape=shape, dtype=dtype)
    header = ImageHeader(
        format_name="Netpbm",
        shape=shape[:2],
        pixel_format=make_pixel_format(shape, dtype),
        decode_frames=functools.partial(decode_binary, strip_height=shape[0]),
        decode_strips=functools.partial(
            decode_binary, strip_height=math.ceil(_STRIP_SAMPLES / max(shape[1] * shape[2], 1))
        ),
        max_value=None if is_float else int(max_value),
        max_pixels_per_byte=1 / shape[2],
        orientation=_BOTTOM_UP_ORIENTATION if is_float else 1,
        may_be_indexed=False,
    )
    if variant in b"23":
        decode_text = functools.partial(_decode_text, offset=match.end(), shape=shape, dtype=dtype)
        return replace(header, decode_frames=decode_text, decode_strips=None)
    return header


def _decode_binary(
    location: str, offset: int, shape: Shape, dtype: str, strip_height: int
) -> Iterator[Array]:
    with storage.open_binary(location) as file:
        file.seek(offset)
        for top in range(0, shape[0], strip_height):
            strip_shape = (min(strip_height, shape[0] - top), *shape[1:])
            byte_count = math.prod(strip_shape) * np.dtype(dtype).itemsize
            if len(data := file.read(byte_count)) < byte_count:
                raise EOFError("the file is truncated before the end of its pixel data")
            strip = np.frombuffer(data, dtype).reshape(strip_shape)
            yield strip.astype(strip.dtype.name, copy=False)


def _decode_text(location: str, offset: int, shape: Shape, dtype: str) -> Iterator[Array]:
    text = re.sub(rb"#[^\r\n]*", b"", storage.read_bytes(location)[offset:])
    values, sample_count = np.fromstring(text, np.int64, sep=" "), math.prod(shape)
    if values.size < sample_count:
        raise EOFError(f"the file is truncated after {values.size:,} of {sample_count:,} samples")
    values = values[:sample_count].clip(0, np.iinfo(dtype).max)
    yield values.astype(np.dtype(dtype).name).reshape(shape)
