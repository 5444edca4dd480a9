"""PNG text chunks, including the Exif, XMP and IPTC blocks that programs store in them."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from kmeans_dask.io.formats.embedded.exif import KEPT_TAG_NAMES, TEXT_TAGS
from kmeans_dask.io.formats.embedded.iptc import extract_iptc
from kmeans_dask.io.formats.embedded.privacy import (
    contains_coordinates,
    is_excluded_name,
    is_location_name,
)

TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")
XMP_KEYWORD = "XML:com.adobe.xmp"
_RAW_PROFILE_PREFIX = "Raw profile type "
"""ImageMagick's convention for a binary block: its name, its size, then hexadecimal digits."""

_MAX_INFLATED_BYTES = 1 << 24
_XMP_SEGMENT_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"


class TextChunk(NamedTuple):
    """A text chunk as stored, and its decoded content."""

    chunk_type: bytes
    body: bytes
    keyword: str
    text: str

    @classmethod
    def parse(cls, chunk_type: bytes, body: bytes) -> TextChunk:
        keyword, _, data = body.partition(b"\0")
        if chunk_type == b"iTXt":
            is_compressed, data = data[:1] == b"\1", data[2:].split(b"\0", 2)[-1]
            text = (inflate_metadata(data) if is_compressed else data).decode(errors="replace")
        else:
            text = (inflate_metadata(data[1:]) if chunk_type == b"zTXt" else data).decode("latin-1")
        return cls(chunk_type, body, keyword.decode("latin-1"), text)


def is_allowed_text(keyword: str, text: str, keep_gps: bool) -> bool:
    """Return whether an output keeps `text` under the PNG `keyword` as it is."""
    if keyword in TEXT_TAGS:
        return True
    is_block = keyword.lower().startswith((_RAW_PROFILE_PREFIX.lower(), XMP_KEYWORD.lower()))
    if is_block or "rdf:RDF" in text or is_excluded_name(keyword):
        return False
    if is_location_name(keyword) or contains_coordinates(text):
        return keep_gps
    # ImageMagick writes each Exif tag as a keyword such as "exif:Make".
    prefix, _, name = keyword.partition(":")
    return prefix.lower() not in ("exif", "tiff") or name in KEPT_TAG_NAMES


def extract_blocks(chunks: Iterable[TextChunk]) -> dict[str, bytes]:
    """Return the blocks that `chunks` contain, under the keys 'exif', 'xmp' and 'iptc'."""
    blocks = {}
    for chunk in chunks:
        if chunk.keyword == XMP_KEYWORD:
            blocks["xmp"] = chunk.text.encode("utf-8" if chunk.chunk_type == b"iTXt" else "latin-1")
        elif chunk.keyword.startswith(_RAW_PROFILE_PREFIX):
            name = chunk.keyword.removeprefix(_RAW_PROFILE_PREFIX).lower()
            data = _decode_raw_profile(chunk.text)
            if name == "xmp" or data.startswith(_XMP_SEGMENT_PREFIX):
                blocks.setdefault("xmp", data)
            elif name in ("exif", "app1"):
                blocks["exif"] = data
            elif name in ("iptc", "8bim"):
                blocks.setdefault("iptc", data if data[:1] == b"\x1c" else extract_iptc(data))
    return blocks


def encode_raw_profile(name: str, data: bytes) -> bytes:
    """Return the body of the zTXt chunk that stores the binary block `data`."""
    text = f"\n{name}\n{len(data):8}\n{data.hex('\n', -36)}\n"
    return f"{_RAW_PROFILE_PREFIX}{name}\0\0".encode() + zlib.compress(text.encode())


def inflate_metadata(data: bytes) -> bytes:
    """Decompress a chunk's zlib stream up to a size limit; empty if the stream is invalid."""
    try:
        return zlib.decompressobj().decompress(data, _MAX_INFLATED_BYTES)
    except zlib.error:
        return b""


def _decode_raw_profile(text: str) -> bytes:
    try:
        return bytes.fromhex(text.split("\n", 3)[-1])
    except ValueError:
        return b""
