"""The description of a Zarr array as a labelled array, as xarray, GDAL and GeoZarr store one."""

import base64
import contextlib
import posixpath
from xml.etree import ElementTree

import numpy as np

from kmeans_dask.core.pixels import make_full_window
from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.detection import JsonObject
from kmeans_dask.io.formats.zarr.nodes import ArrayNode, GroupNode, open_parent
from kmeans_dask.io.labeled.description import (
    AuxiliaryGrid,
    LabeledArray,
    get_auxiliary_names,
    get_declared_role,
    get_grid_mapping_names,
)
from kmeans_dask.io.metadata import Coordinate

_GDAL_ATTRIBUTES = {"_CRS", "AREA_OR_POINT", "COLOR_INTERPRETATION"}
_GRID_ATTRIBUTES = ("spatial:transform", "spatial:shape", "proj:transform", "proj:shape")
_PAM_ATTRIBUTES = {
    "SRS": "crs_wkt",
    "NoDataValue": "_FillValue",
    "Scale": "scale_factor",
    "Offset": "add_offset",
}


def describe_array(node: ArrayNode, group: GroupNode | None) -> LabeledArray:
    """Describe `node`, whose coordinates and grid mapping are its siblings in `group`."""
    group_attributes = _inherit_attributes(node, group) if group else {}
    attributes = _decode_attributes(node, group_attributes)
    siblings = map(group.open_child, get_grid_mapping_names(attributes)) if group else ()
    return LabeledArray(
        shape=node.shape,
        dtype=node.dtype,
        dimension_names=tuple(node.dimension_names),
        attributes=attributes,
        coordinates=_read_coordinates(node, group) if group else {},
        auxiliary_grids=_find_auxiliary_grids(node, group) if group else (),
        grid_mapping=next((sibling.attributes for sibling in siblings if sibling), None),
        group_attributes=group_attributes,
    )


def get_pyramid_layout(group: GroupNode) -> dict[str, JsonObject]:
    """Return the levels of a GeoZarr pyramid by path, finest first; none for another group."""
    multiscales = group.attributes.get("multiscales")
    levels = multiscales.get("layout", ()) if isinstance(multiscales, dict) else ()
    return {
        posixpath.join(group.path, level["asset"]): level for level in levels if "asset" in level
    }


def _inherit_attributes(node: ArrayNode, group: GroupNode) -> JsonObject:
    """Return the attributes of `group`, and those that a GeoZarr pyramid gives to this level."""
    for pyramid in filter(None, (group, open_parent(group))):
        levels = get_pyramid_layout(pyramid)
        if level := levels.get(node.path) or levels.get(group.path):
            is_finest = level is next(iter(levels.values()))
            shared = {
                key: value
                for key, value in pyramid.attributes.items()
                if is_finest or key not in _GRID_ATTRIBUTES
            }
            return shared | level | ({} if pyramid is group else group.attributes)
    return group.attributes


def _decode_attributes(node: ArrayNode, group_attributes: JsonObject) -> JsonObject:
    """Return the attributes of `node`, with a numeric `_FillValue` if it has a no-data value."""
    attributes = node.attributes
    is_from_gdal = bool(_GDAL_ATTRIBUTES & attributes.keys())
    if is_from_gdal and len(node.shape) == 3 and "_CRS" not in attributes:
        attributes = _read_pam_attributes(node) | attributes
    fill_value = attributes.pop("_FillValue", None)
    if isinstance(fill_value, str) and fill_value.endswith("="):  # xarray's form of a float.
        fill_value = np.frombuffer(base64.b64decode(fill_value), "<f8")[0]
    if fill_value is None and node.dtype.kind in "biuf":
        # Zarr 3 requires a fill value, by default 0, so only some writers mean no data by it.
        if node.zarr_format == 2:
            is_nodata = "_ARRAY_DIMENSIONS" in attributes
        elif node.metadata.fill_value:
            is_geozarr = any(key.startswith("proj:") for key in attributes | group_attributes)
            is_nodata = is_from_gdal or is_geozarr or node.dimension_names[-2:] == ["Y", "X"]
        else:
            is_nodata = is_from_gdal and _has_explicit_fill_value(node)
        fill_value = node.metadata.fill_value if is_nodata else None
    return attributes if fill_value is None else attributes | {"_FillValue": fill_value}


def _has_explicit_fill_value(node: ArrayNode) -> bool:
    """Return False for GDAL's `"fill_value": null`, which `open_node` reads as 0."""
    return node.store.read_json(posixpath.join(node.path, "zarr.json"))["fill_value"] is not None


def _read_pam_attributes(node: ArrayNode) -> JsonObject:
    """Return the CF attributes of a multiband array, which GDAL stores in pam.aux.xml."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        root = ElementTree.fromstring(storage.read_bytes(f"{node.store.location}/pam.aux.xml"))
        for band in root.iterfind("Array[@name]"):
            if f" /{node.path} " in band.attrib["name"]:
                texts = {name: band.findtext(tag) for tag, name in _PAM_ATTRIBUTES.items()}
                return {name: text for name, text in texts.items() if text}
    return {}


def _find_auxiliary_grids(node: ArrayNode, group: GroupNode) -> list[AuxiliaryGrid]:
    return [
        AuxiliaryGrid(
            tuple(sibling.dimension_names),
            sibling.attributes,
            sibling.open_array().get_orthogonal_selection,
        )
        for sibling in map(group.open_child, get_auxiliary_names(node.attributes))
        if isinstance(sibling, ArrayNode) and len(sibling.shape) == 2
    ]


def _read_coordinates(node: ArrayNode, group: GroupNode) -> dict[str, Coordinate]:
    lengths = {
        name: size for name, size in zip(node.dimension_names, node.shape, strict=True) if name
    }
    coordinates: dict[str, Coordinate] = {}
    for name in dict.fromkeys([*lengths, *get_auxiliary_names(node.attributes)]):
        if len(coordinates) == len(lengths):
            break
        sibling = group.open_child(name)
        if not (isinstance(sibling, ArrayNode) and len(sibling.shape) == 1):
            continue
        dimension = name if name in lengths else sibling.dimension_names[0] or ""
        if dimension not in coordinates and sibling.shape == (lengths.get(dimension),):
            values = sibling.read_window(sibling.open_array(), make_full_window(sibling.shape))
            coordinate = Coordinate(values, sibling.attributes)
            if name == dimension or get_declared_role(coordinate):
                coordinates[dimension] = coordinate
    return coordinates
