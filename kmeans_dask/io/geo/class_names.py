"""The names of a segmentation's classes, in the forms that GDAL and the CF conventions define."""

import re
from collections.abc import Sequence
from html import escape

from kmeans_dask.core.pixels import Array

# The name, and the values of GDALRATFieldType and GDALRATFieldUsage.
_TABLE_FIELDS = (
    ("Value", 0, 5), ("Name", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8),
)  # fmt: skip


def make_attribute_table(names: Sequence[str], colors: Array) -> str:
    """Return the XML of a raster attribute table for the classes from 1."""
    fields = "".join(
        f'<FieldDefn index="{index}"><Name>{name}</Name><Type>{field_type}</Type>'
        f"<Usage>{usage}</Usage></FieldDefn>"
        for index, (name, field_type, usage) in enumerate(_TABLE_FIELDS)
    )
    rows = "".join(
        f'<Row index="{index}">'
        + "".join(f"<F>{value}</F>" for value in (index + 1, escape(name), *color[:3]))
        + "</Row>"
        for index, (name, color) in enumerate(zip(names, colors.tolist(), strict=True))
    )
    return (
        f'<GDALRasterAttributeTable tableType="thematic">{fields}{rows}</GDALRasterAttributeTable>'
    )


def encode_gdal_sidecar(names: Sequence[str], colors: Array) -> bytes:
    """Return an .aux.xml file with the category names, by which QGIS labels a colour table."""
    categories = "".join(f"<Category>{escape(name)}</Category>" for name in ("", *names))
    return (
        f'<PAMDataset><PAMRasterBand band="1"><CategoryNames>{categories}</CategoryNames>'
        f"{make_attribute_table(names, colors)}</PAMRasterBand></PAMDataset>\n"
    ).encode()


def format_flag_meanings(names: Sequence[str]) -> str:
    """Return CF's `flag_meanings`, in which spaces separate the classes."""
    return " ".join(re.sub(r"\s", "_", name) for name in names)
