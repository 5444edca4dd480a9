"""The fields of an OME-Zarr plate, each of which is one input."""

import contextlib
import json
import posixpath
from typing import Any

from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.detection import is_zip


def list_plate_fields(store: str) -> list[str]:
    """Return the location of each field of a plate or a well; none for any other store.

    A well that lists no field is returned in place of its fields, so that it fails by name.
    """
    if is_zip(store):  # Its members have no location of their own.
        return []
    attributes = _read_ome_attributes(store)
    fields = _list_members(store, attributes, "well", "images")
    for well in _list_members(store, attributes, "plate", "wells"):
        fields += _list_members(well, _read_ome_attributes(well), "well", "images") or [well]
    return fields


def _read_ome_attributes(group: str) -> Any:
    """Read the JSON directly, because importing zarr takes longer than a finished job does."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # The reader reports it.
        if storage.exists(f"{group}/zarr.json"):
            attributes = json.loads(storage.read_bytes(f"{group}/zarr.json"))["attributes"]
            return attributes["ome"] if "ome" in attributes else attributes
        return json.loads(storage.read_bytes(f"{group}/.zattrs"))
    return {}


def _list_members(group: str, attributes: Any, key: str, list_key: str) -> list[str]:
    try:
        paths = [posixpath.normpath(str(item["path"])) for item in attributes[key][list_key]]
    except KeyError, TypeError:
        return []
    # `attach` writes into each field, so a path must not lead out of the store.
    if any(path.partition("/")[0] in ("", ".", "..") for path in paths):
        return []
    return [f"{group}/{path}" for path in paths]
