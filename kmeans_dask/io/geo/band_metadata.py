"""GDAL's band metadata: the no-data value, and each band's name, colour, scale and offset."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape, unescape
from typing import Any
from xml.etree import ElementTree

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.io.geo.class_names import format_flag_meanings, make_attribute_table
from kmeans_dask.io.geo.tiff_tags import ASCII, Tag, make_tag
from kmeans_dask.io.metadata import Metadata

_GDAL_METADATA_TAG, _GDAL_NODATA_TAG = 42112, 42113
_FALSE_FLAG = re.compile(r"0(\.0*)?(e[+-]?\d+)?", re.IGNORECASE)
_RGB_NAMES = ["red", "green", "blue"]


@dataclass
class BandMetadata:
    """Band metadata as collected from TIFF tags, a sidecar file or a GDAL dataset."""

    nodata: float | None = None
    items: dict[str, dict[int, str]] = field(default_factory=dict)
    """Text by role (description, colorinterp, scale, offset or bbl) and 0-based band index."""
    nodata_color: tuple[float, ...] = ()
    """GDAL's NODATA_VALUES: a pixel has no data if every band equals its element."""
    band_nodata: dict[int, float | None] = field(default_factory=dict)
    """By 0-based band index, the values that override `nodata`. Only a sidecar has them."""

    def list_nodata(self, band_count: int) -> list[float | None]:
        """Return the no-data value of each of the first `band_count` bands."""
        return [self.band_nodata.get(index, self.nodata) for index in range(band_count)]

    def set_item(self, role: str, band_index: int, text: str | None) -> None:
        """Store `text` for one band, unless it is blank."""
        if text and text.strip():
            self.items.setdefault(role.lower(), {})[band_index] = text.strip()

    @property
    def is_rgb(self) -> bool:
        """Whether the first three bands are red, green and blue."""
        return [color.lower() for color in self._list_items("colorinterp", 3, "")] == _RGB_NAMES

    @property
    def alpha_index(self) -> int | None:
        colors = self.items.get("colorinterp", {})
        return next((index for index in colors if index and colors[index].lower() == "alpha"), None)

    def get_metadata_fields(self, pixel_format: PixelFormat) -> dict[str, Any]:
        """Return keywords for `Metadata`. They are valid only for unconverted, stored values."""
        band_count = pixel_format.bands
        names = self._list_items("description", band_count, "")
        if not (names or pixel_format.color):
            # Only the names can record that bands are stored as, for example, blue, green, red.
            colors = self._list_items("colorinterp", band_count, "")
            names = [color if color.lower() in _RGB_NAMES else "" for color in colors]
        scales = tuple(map(float, self._list_items("scale", band_count, "1")))
        offsets = tuple(map(float, self._list_items("offset", band_count, "0")))
        is_scaled = any(scale != 1 for scale in scales) or any(offsets)
        nodata_values = self.list_nodata(band_count)
        color_values = nodata_values[: band_count - pixel_format.alpha]
        is_uniform = len(set(map(repr, color_values))) == 1  # NaN differs from itself.
        band_nodata = tuple(() if value is None else (value,) for value in nodata_values)
        return {
            "nodata": nodata_values[0] if is_uniform else None,
            "band_nodata": () if is_uniform else band_nodata,
            "bad_bands": tuple(
                number
                for number, flag in enumerate(self._list_items("bbl", band_count, "1"), 1)
                if _FALSE_FLAG.fullmatch(flag)
            ),
            "band_names": tuple(names) if any(names) else (),
            "scales": (scales or (1.0,) * band_count) if is_scaled else (),
            "offsets": (offsets or (0.0,) * band_count) if is_scaled else (),
        }

    def _list_items(self, role: str, band_count: int, default: str) -> list[str]:
        """Return the text of `role` for each band; an empty list if no band has it."""
        texts = self.items.get(role)
        return [texts.get(index, default) for index in range(band_count)] if texts else []


def read_band_metadata(page: Any) -> BandMetadata:
    """Read the GDAL_NODATA and GDAL_METADATA tags of a tifffile page."""
    band_metadata = BandMetadata()
    if text := page.tags.valueof(_GDAL_NODATA_TAG):
        band_metadata.nodata = parse_nodata(text)
    if xml := page.tags.valueof(_GDAL_METADATA_TAG):
        with contextlib.suppress(ElementTree.ParseError):  # GDAL also ignores malformed XML.
            root = ElementTree.fromstring(xml)
            color = root.findtext("Item[@name='NODATA_VALUES']", "")
            band_metadata.nodata_color = tuple(map(float, color.split()))
            for item in root.iterfind("Item[@sample]"):
                text = unescape(item.text or "")  # GDAL escapes the text twice.
                # ENVI's bad band list has no role: converters store it as a plain item.
                if role := item.get("role") or ("bbl" if item.get("name") == "bbl" else None):
                    band_metadata.set_item(role, int(item.attrib["sample"]), text)
    return band_metadata


def parse_nodata(text: str) -> float | None:
    """Parse a no-data value, as an `int` if possible: `float` would round a 64-bit integer."""
    try:
        return int(text)
    except ValueError:
        # Some writers use a decimal comma, and old Windows ones print NaN as 1.#QNAN.
        return None if "#" in text or not text.strip() else float(text.replace(",", "."))


def make_nodata_tag(nodata: float) -> Tag:
    return make_tag(_GDAL_NODATA_TAG, ASCII, repr(nodata))


def make_class_name_tag(names: Sequence[str], colors: Array) -> Tag:
    """Return the GDAL_METADATA tag with an attribute table and the CF flags of the classes."""
    values = ",".join(map(str, range(1, len(names) + 1)))
    meanings = escape(escape(format_flag_meanings(names), quote=False))
    xml = (
        f'<Item name="flag_values" sample="0">{{{values}}}</Item>'
        f'<Item name="flag_meanings" sample="0">{meanings}</Item>'
        '<Item name="DEFAULT_RASTER_ATTRIBUTE_TABLE" sample="0" role="rat">'
        f"{make_attribute_table(names, colors)}</Item>"
    )
    return make_tag(_GDAL_METADATA_TAG, ASCII, f"<GDALMetadata>{xml}</GDALMetadata>")


def make_band_tags(metadata: Metadata, band_count: int, *, has_color_model: bool) -> Iterator[Tag]:
    """Yield the GDAL_METADATA tag, if the first `band_count` bands have names, scales or offsets.

    Unless `has_color_model`, a band named red, green or blue gets that colour interpretation.
    """
    names = dict(enumerate(metadata.band_names))
    colors = {index: name for index, name in names.items() if name.lower() in _RGB_NAMES}
    items: Mapping[str, Mapping[int, Any]] = {
        "description": names,
        "colorinterp": {} if has_color_model else colors,
        "scale": dict(enumerate(metadata.scales)),
        "offset": dict(enumerate(metadata.offsets)),
    }
    xml = "".join(
        f'<Item name="{role.upper()}" sample="{index}" role="{role}">'
        f"{escape(escape(str(value), quote=False))}</Item>"
        for role, values in items.items()
        for index, value in values.items()
        if index < band_count and value != ""
    )
    if xml:
        yield make_tag(_GDAL_METADATA_TAG, ASCII, f"<GDALMetadata>{xml}</GDALMetadata>")
