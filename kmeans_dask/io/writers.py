"""Selection of the output format, and construction of its writer."""

from collections.abc import Sequence
from typing import Any

from kmeans_dask.core.pixels import Shape
from kmeans_dask.io.formats.base_writer import LabelEncoding, Writer
from kmeans_dask.io.formats.image.png.writer import PngWriter, find_unsupported_png_feature
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import Command, Format

_FORMATS_BY_SUFFIX: dict[str, Format] = {
    ".png": "png",
    ".tif": "tif",
    ".tiff": "tif",
    ".ome.zarr": "ome.zarr",
    ".zarr": "zarr",
}
_FALLBACK_FORMATS_BY_CONTAINER: dict[str, Format] = {
    "image": "tif",
    "tif": "tif",
    "zarr": "zarr",
    "ome.zarr": "ome.zarr",
    "array": "zarr",
}


def get_format_from_suffix(output: str) -> Format | None:
    """Return the format that the suffix of `output` selects, or None."""
    path = output.rstrip("/").lower()
    return next(
        (format for suffix, format in _FORMATS_BY_SUFFIX.items() if path.endswith(suffix)), None
    )


def get_default_format(pages: Sequence[Raster], command: Command) -> Format:
    """Return PNG if it stores the output and its metadata without loss, else the input's format.

    PNG supports every cluster count: above 256 entries it stores values or 16-bit class numbers.
    """
    if len(pages) > 1:
        return "tif"
    page = pages[0]
    is_unsupported = find_unsupported_png_feature(pages, command, page.format)
    if is_unsupported or _loses_metadata_in_png(page, command):
        return _FALLBACK_FORMATS_BY_CONTAINER[page.metadata.container]
    return "png"


def _loses_metadata_in_png(page: Raster, command: Command) -> bool:
    metadata, leading_axes = page.metadata, set(page.axes[:-2]) - {"frame"}
    has_coordinates = metadata.geo or metadata.spacing or metadata.coordinates or leading_axes
    # Quantized values need their scale and offset, whereas class numbers do not.
    needs_scale = command == "quantize" and metadata.is_scaled
    return bool(has_coordinates or needs_scale)


def make_writer(
    format: Format,
    output: str,
    pages: Sequence[Raster],
    label_encoding: LabelEncoding,
    chunk_shapes: Sequence[Shape],
    **writer_fields: Any,
) -> Writer:
    """Make the writer of `format`, or raise `OutputError` if it cannot store the output."""
    return _get_writer_class(format)(
        output=output,
        pages=pages,
        label_encoding=label_encoding,
        chunk_shapes=chunk_shapes,
        **writer_fields,
    )


def _get_writer_class(format: Format) -> type[Writer]:
    if format == "png":
        return PngWriter
    if format == "tif":
        from kmeans_dask.io.formats.tiff.writer import TiffWriter

        return TiffWriter
    from kmeans_dask.io.formats.zarr.writing.dataset import ZarrWriter
    from kmeans_dask.io.formats.zarr.writing.multiscale import OmeZarrWriter

    return ZarrWriter if format == "zarr" else OmeZarrWriter
