"""Convert an image's resolution and descriptive metadata to and from TIFF tags."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from kmeans_dask.io.formats.embedded.exif import (
    SOFTWARE_TAG,
    TEXT_TAGS,
    Exif,
    parse_exif,
    read_exif,
)
from kmeans_dask.io.formats.embedded.ifd import IfdReader
from kmeans_dask.io.formats.embedded.iptc import extract_iptc
from kmeans_dask.io.formats.embedded.selection import add_embedded_metadata
from kmeans_dask.io.geo.tiff_tags import ASCII, BYTE, LONG, RATIONAL, SHORT, Tag, make_tag
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.settings import ReadOptions

DESCRIPTION_TAG = TEXT_TAGS["Description"]
_RESOLUTION_TAGS = (282, 283)  # XResolution, YResolution
_RESOLUTION_UNIT_TAG, _XMP_TAG, _IPTC_TAG, _PHOTOSHOP_TAG = 296, 700, 33723, 34377
_LAYOUT_FLAGS = ("ome", "imagej", "shaped", "svs", "qpi", "scanimage", "philips", "indica")
_INCH, _CENTIMETER = 2, 3
_UNITS_PER_INCH = {_INCH: 1.0, _CENTIMETER: 2.54}


def read_dpi(page: Any) -> tuple[float, float] | None:
    """Return the (x, y) resolution of `page`; None if it is missing, zero or without a unit."""
    units_per_inch = _UNITS_PER_INCH.get(page.tags.valueof(_RESOLUTION_UNIT_TAG, _INCH))
    x, y = (page.tags.valueof(code) for code in _RESOLUTION_TAGS)
    if units_per_inch and all(isinstance(ratio, tuple) and all(ratio) for ratio in (x, y)):
        return x[0] / x[1] * units_per_inch, y[0] / y[1] * units_per_inch
    return None


def read_page_exif(page: Any) -> Exif:
    """Read the descriptive tags of `page`, and its Exif and GPS directories."""
    file = page.parent
    reader = IfdReader(file.filehandle, file.filehandle.size, file.byteorder, file.is_bigtiff)
    return read_exif(reader, page.offset)


def add_page_metadata(
    metadata: Metadata, page: Any, exif: Exif, ome_description: str | None, options: ReadOptions
) -> Metadata:
    """Return `metadata` with the text, `exif`, XMP and IPTC of `page` that an output keeps."""
    text = {keyword: page.tags.valueof(code) for keyword, code in TEXT_TAGS.items()}
    if ome_description or any(getattr(page, f"is_{flag}") for flag in _LAYOUT_FLAGS):
        # These tags state this file's layout, which would be wrong in the output.
        text["Description"], layout_tags = ome_description, (DESCRIPTION_TAG, SOFTWARE_TAG)
        tags = {code: tag for code, tag in exif.image.items() if code not in layout_tags}
        exif = replace(exif, image=tags)
    text = {keyword: value for keyword, value in text.items() if isinstance(value, str)}
    return add_embedded_metadata(
        replace(metadata, text=text),
        options,
        exif=exif,
        xmp_packets=[_read_tag_bytes(page, _XMP_TAG)],
        iptc=_read_tag_bytes(page, _IPTC_TAG)
        or extract_iptc(_read_tag_bytes(page, _PHOTOSHOP_TAG)),
    )


def _read_tag_bytes(page: Any, code: int) -> bytes:
    value = page.tags.valueof(code)
    if isinstance(value, str):
        return value.encode()
    return value if isinstance(value, bytes) else b""


def make_descriptive_tags(metadata: Metadata) -> Iterator[Tag]:
    """Yield the tags for the text, Exif, XMP and IPTC in `metadata`."""
    exif_tags = parse_exif(metadata.exif).select_tags(ReadOptions(keep_gps=True))
    yield from exif_tags
    for keyword, code in TEXT_TAGS.items():
        if (text := metadata.text.get(keyword)) and all(tag[0] != code for tag in exif_tags):
            yield make_tag(code, ASCII, text)
    xmp = metadata.xmp
    if other_text := {key: text for key, text in metadata.text.items() if key not in TEXT_TAGS}:
        from kmeans_dask.io.formats.embedded.xmp import add_png_text

        xmp = add_png_text(xmp, other_text)
    if xmp:
        yield _XMP_TAG, BYTE, len(xmp), xmp
    if metadata.iptc:
        # Photoshop established LONG as this tag's type, although its value is a byte stream.
        padded_iptc = metadata.iptc + bytes(-len(metadata.iptc) % 4)
        yield _IPTC_TAG, LONG, len(padded_iptc) // 4, padded_iptc


def make_resolution_tags(metadata: Metadata) -> Iterator[Tag]:
    """Yield the tags for `metadata.dpi`."""
    if metadata.dpi and all(0 < dpi < 2**31 for dpi in metadata.dpi):
        yield make_tag(_RESOLUTION_UNIT_TAG, SHORT, _INCH)
        for code, dpi in zip(_RESOLUTION_TAGS, metadata.dpi, strict=True):
            # The numerator and the denominator must each fit in 32 bits.
            ratio = Fraction(dpi).limit_denominator(int(2**31 / max(dpi, 2**14)))
            yield make_tag(code, RATIONAL, ratio.as_integer_ratio())
