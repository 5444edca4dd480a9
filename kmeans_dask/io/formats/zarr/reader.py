"""Rasters for Zarr arrays, xarray datasets and OME-Zarr images."""

import base64
import contextlib
import dataclasses
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kmeans_dask.core.pixels import MaskedChunk, PixelFormat, Window
from kmeans_dask.errors import InputError, KMeansDaskError
from kmeans_dask.io.axes import AxisLayout, infer_axis_layout
from kmeans_dask.io.formats.embedded.exif import parse_exif
from kmeans_dask.io.formats.embedded.selection import add_embedded_metadata
from kmeans_dask.io.formats.zarr.detection import SIGNATURE_ATTRIBUTE, JsonObject
from kmeans_dask.io.formats.zarr.images import select_arrays
from kmeans_dask.io.formats.zarr.nodes import ArrayNode, open_parent, open_root
from kmeans_dask.io.formats.zarr.ome import Multiscale
from kmeans_dask.io.formats.zarr.variables import describe_array
from kmeans_dask.io.labeled.interpretation import (
    Interpretation,
    infer_pixel_format,
    interpret_array,
    make_contiguous,
)
from kmeans_dask.io.labeled.values import MissingValues
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import ReadOptions


@dataclass(frozen=True, kw_only=True)
class ZarrRaster(Raster):
    node: ArrayNode
    layout: AxisLayout
    missing_values: MissingValues

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        with wrap_zarr_errors(self.name):
            array = self.node.open_array()
        for window in windows:
            selection = self.layout.get_selection(window, self.format.bands)
            with wrap_zarr_errors(self.name):
                values = self.layout.to_bands_last(self.node.read_window(array, selection))
            values = make_contiguous(values, self.format.dtype)  # Frees the planar copy.
            yield MaskedChunk(self.missing_values.replace_with_nodata(values))


def open_zarr(location: str, options: ReadOptions) -> list[Raster]:
    """Open the image in the store at `location`, or each page of an output of this package."""
    with wrap_zarr_errors(location):
        return [
            _make_raster(location, node, multiscale, options)
            for node, multiscale in select_arrays(open_root(location), options)
        ]


@contextlib.contextmanager
def wrap_zarr_errors(location: str) -> Iterator[None]:
    """Convert errors of codecs, metadata and storage to an `InputError` that names `location`."""
    try:
        yield
    except KMeansDaskError, MemoryError:
        raise
    except Exception as error:
        reason = f"its metadata lacks {error}" if isinstance(error, KeyError) else str(error)
        reason = (reason or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(
            f"{location} can't be read as Zarr: {reason}. Check that the store is complete."
        ) from error


def _make_raster(
    location: str, node: ArrayNode, multiscale: Multiscale | None, options: ReadOptions
) -> Raster:
    group = multiscale.group if multiscale else open_parent(node)
    if multiscale:
        node = multiscale.resolve_chunk_keys(node)
        interpretation = _interpret_ome_image(location, node, multiscale, options)
    else:
        interpretation = interpret_array(
            location, describe_array(node, group), options.channel_axis
        )
    layout, format, metadata, missing_values = interpretation
    metadata = dataclasses.replace(metadata, container="ome.zarr" if multiscale else "zarr")
    signature = group.attributes.get(SIGNATURE_ATTRIBUTE) if group else None
    if signature and "palette" not in posixpath.basename(node.path):
        format, metadata = _apply_signature(signature, format, metadata, options)
    shape = layout.reorder_shape(node.shape)
    return ZarrRaster(
        name=location,
        shape=shape,
        axes=layout.names,
        format=format,
        chunks=tuple(map(min, layout.reorder_shape(node.chunk_shape), shape, strict=True)),
        metadata=metadata,
        node=node,
        layout=layout,
        missing_values=missing_values,
    )


def _interpret_ome_image(
    location: str, node: ArrayNode, multiscale: Multiscale, options: ReadOptions
) -> Interpretation:
    names, roles = multiscale.axis_names, multiscale.axis_roles
    if len(names) != len(node.shape):
        raise ValueError(f"it names {len(names)} axes for an array of shape {node.shape}")
    layout = infer_axis_layout(location, node.shape, options.channel_axis, names, roles)
    spacing = multiscale.compute_spacing(node.path)
    band_count = layout.get_band_count(node.shape)
    band_names = multiscale.get_band_names(band_count)
    format = infer_pixel_format(
        location, node.dtype, band_count, () if multiscale.is_rgb else band_names
    )
    metadata = Metadata(
        band_names=band_names,
        spacing={name: spacing[name] for name in layout.names if name in spacing},
    )
    return Interpretation(layout, format, metadata, MissingValues())


def _apply_signature(
    signature: JsonObject, format: PixelFormat, metadata: Metadata, options: ReadOptions
) -> tuple[PixelFormat, Metadata]:
    """Restore the fields that an output stores in `signature` for lack of a Zarr convention."""
    if signature.get("bands") == format.bands:
        format = dataclasses.replace(
            format,
            color=signature["color"],
            alpha=signature["alpha"],
            icc=base64.b64decode(signature["icc"]) if signature.get("icc") else None,
        )
    exif, xmp, iptc = (base64.b64decode(signature.get(key, "")) for key in ("exif", "xmp", "iptc"))
    metadata = add_embedded_metadata(
        dataclasses.replace(metadata, text=signature.get("text", {})),
        options,
        exif=parse_exif(exif),
        xmp_packets=[xmp],
        iptc=iptc,
    )
    return format, dataclasses.replace(
        metadata,
        nodata=signature.get("nodata"),
        dpi=tuple(signature["dpi"]) if signature.get("dpi") else None,
        durations=tuple(signature.get("durations", ())),
        loop_count=signature.get("loops", 0),
        scales=tuple(signature.get("scales", ())),
        offsets=tuple(signature.get("offsets", ())),
    )
