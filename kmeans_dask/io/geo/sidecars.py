"""Read georeferencing and band metadata from .aux.xml, world and .RPB sidecar files."""

import contextlib
import importlib.util
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from xml.etree import ElementTree

from kmeans_dask.errors import InputError
from kmeans_dask.io import storage
from kmeans_dask.io.geo.band_metadata import BandMetadata, parse_nodata
from kmeans_dask.io.geo.crs import parse_crs
from kmeans_dask.io.geo.geotiff import (
    replace_control_points,
    replace_rpc,
    replace_transform,
)
from kmeans_dask.io.geo.sidecar_search import SidecarPaths
from kmeans_dask.io.metadata import Georeference, Transform
from kmeans_dask.io.raster import wrap_read_errors

_RPB_FIELD_PATTERN = re.compile(r"(\w+)\s*=\s*\(?([^;()=]*)\)?\s*;")
_RPB_FIELD_NAMES = (
    "errbias", "errrand", "lineoffset", "sampoffset", "latoffset", "longoffset", "heightoffset",
    "linescale", "sampscale", "latscale", "longscale", "heightscale",
    "linenumcoef", "linedencoef", "sampnumcoef", "sampdencoef",
)  # fmt: skip
_RPC_VALUE_COUNT = 92
_GDAL_SIDECAR_SIGNATURE = re.compile(rb'(?i)type\s+"raster"|line_off')


def apply_sidecars(
    location: str, paths: SidecarPaths, geo: Georeference | None, band_metadata: BandMetadata
) -> Georeference | None:
    """Update `band_metadata` in place from the sidecars, and return the updated `geo`.

    As in GDAL, an .aux.xml overrides the image's tags, and a world file applies only if neither
    has a transform. Raise `InputError` if a sidecar that applies is malformed.
    """
    if path := paths.aux_xml:
        with _wrap_parse_errors(path):
            root = ElementTree.fromstring(storage.read_bytes(path).strip() or "<PAMDataset/>")
            _apply_aux_band_metadata(root, band_metadata)
            geo = _apply_aux_georeference(root, geo)
        if root.find(".//GeodataXform") is not None:  # ArcGIS's control points or CRS.
            has_points = root.find(".//SourceGCPs") is not None
            geo = _read_with_gdal(location, path, is_required=has_points) or geo
    if (path := paths.world_file) and not (geo and geo.transform):
        with _wrap_parse_errors(path):
            transform = _parse_world_file(storage.read_bytes(path).decode("utf-8-sig"))
            geo = replace_transform(geo or Georeference(), transform)
    if (path := paths.gdal_georeference) and not (geo and geo.transform):
        # Tab-separated text has the same suffix as a MapInfo table.
        is_required = _GDAL_SIDECAR_SIGNATURE.search(storage.read_bytes(path)) is not None
        geo = _read_with_gdal(location, path, is_required=is_required) or geo
    if path := paths.rpc:
        with _wrap_parse_errors(path):
            coefficients = _parse_rpb(storage.read_bytes(path).decode("latin-1"))
            geo = replace_rpc(geo or Georeference(), coefficients)
    return geo


def _read_with_gdal(location: str, sidecar_path: str, *, is_required: bool) -> Georeference | None:
    """Return GDAL's georeference of `location`. If `is_required`, raise instead of giving None."""
    path = storage.to_local_path(location)
    if not importlib.util.find_spec("rasterio"):
        problem = "To read it, install kmeans-dask[gdal]."
    elif storage.is_url(path):
        problem = "It is read only from a file system, so copy both files to one."
    else:
        from kmeans_dask.io.geo.gdal_datasets import read_file_georeference

        if geo := read_file_georeference(path):
            return geo
        problem = "GDAL cannot interpret it. Correct or remove it."
    if is_required:
        raise InputError(f"{location} has a georeference in {sidecar_path}. {problem}")
    return None


@contextlib.contextmanager
def _wrap_parse_errors(path: str) -> Iterator[None]:
    """Convert a parse error to `InputError`: the output would otherwise be misplaced."""
    with wrap_read_errors(path):
        try:
            yield
        except (ElementTree.ParseError, ValueError) as error:
            raise InputError(
                f"The sidecar file {path} is malformed: {error}. Correct or remove it."
            ) from error


def _parse_six_numbers(items: list[str]) -> list[float]:
    numbers = [float(item) for item in items[:6]]
    if (count := sum(map(math.isfinite, numbers))) < 6:
        raise ValueError(f"a transform has 6 finite numbers, but it has {count}")
    return numbers


def _parse_world_file(text: str) -> Transform:
    a, d, b, e, x, y = _parse_six_numbers(text.replace(",", ".").split())
    if a * e == b * d:
        raise ValueError("its pixels have no area")
    # A world file locates the centre of the first pixel, and a transform its corner.
    return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2


def _parse_rpb(text: str) -> list[float]:
    """Return the values of an .RPB file, in the order of the RPCCoefficient tag."""
    fields = {"errbias": "-1", "errrand": "-1"} | dict(_RPB_FIELD_PATTERN.findall(text.lower()))
    values = [
        float(value)
        for name in _RPB_FIELD_NAMES
        for value in fields.get(name, "").split(",")
        if value
    ]
    if len(values) != _RPC_VALUE_COUNT:
        raise ValueError(f"expected {_RPC_VALUE_COUNT} RPC values, found {len(values)}")
    return values


def _apply_aux_band_metadata(root: ElementTree.Element, band_metadata: BandMetadata) -> None:
    for band in root.iterfind("PAMRasterBand[@band]"):
        index = int(band.attrib["band"]) - 1
        for role in ("Description", "ColorInterp", "Scale", "Offset"):
            band_metadata.set_item(role, index, band.findtext(role))
        if text := band.findtext("NoDataValue"):
            band_metadata.band_nodata[index] = parse_nodata(text)
    if color := root.findtext("Metadata/MDI[@key='NODATA_VALUES']"):
        band_metadata.nodata_color = tuple(map(float, color.split()))


def _apply_aux_georeference(
    root: ElementTree.Element, geo: Georeference | None
) -> Georeference | None:
    gcp_list = root.find("GCPList")
    definition = (root.findtext("SRS") or "").strip()
    if gcp_list is not None and len(gcp_list) and not root.findtext("GeoTransform"):
        definition = gcp_list.get("Projection") or definition  # Control points have their own CRS.
    if definition:
        geo = replace(parse_crs(definition), transform=geo.transform if geo else None)
    if text := root.findtext("GeoTransform"):
        c, a, b, f, d, e = _parse_six_numbers(text.split(","))
        return replace_transform(geo or Georeference(), (a, b, c, d, e, f))
    if gcp_list is not None and len(gcp_list):
        attributes = ("Pixel", "Line", "X", "Y", "Z")
        points = [[float(gcp.get(name, 0)) for name in attributes] for gcp in gcp_list]
        return replace_control_points(geo or Georeference(), points)
    return geo
