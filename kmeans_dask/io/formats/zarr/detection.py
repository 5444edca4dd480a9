"""Recognition of Zarr stores. Input discovery uses this module, so it must not import zarr."""

import os
import posixpath
import zipfile
from typing import Any, Literal

from kmeans_dask.io import storage
from kmeans_dask.io.storage import ZARR_NODE_METADATA_NAMES

type JsonObject = dict[str, Any]
type ZarrFormat = Literal[2, 3]

SIGNATURE_ATTRIBUTE = "kmeans_dask"
"""The root attribute that identifies a store as an output of this package."""

_ZIP_SUFFIXES = (".zip", ".ozx")
# Probing an object store for the metadata of each image file would take three requests per file.
_FILE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".gif", ".bmp", ".svs", ".jp2")


def is_zarr(location: str) -> bool:
    """Return whether the directory, URL or zip file at `location` is a Zarr group or array."""
    location = storage.to_local_path(location).rstrip("/")
    if is_zip(location):
        try:
            return find_zip_root(location) is not None
        except OSError, zipfile.BadZipFile:
            return False
    if storage.is_url(location):
        is_signed = storage.is_http_url(location) and "?" in location
        if is_signed or location.lower().endswith(_FILE_SUFFIXES):
            return False
    elif not os.path.isdir(location):
        return False
    return has_node_metadata(location)


def has_node_metadata(directory: str) -> bool:
    return any(storage.exists(f"{directory}/{name}") for name in ZARR_NODE_METADATA_NAMES)


def is_zip(location: str) -> bool:
    path = location.partition("?")[0]
    return path.lower().endswith(_ZIP_SUFFIXES) and not os.path.isdir(location)


def find_zip_root(location: str) -> str | None:
    """Return the path of the only store in the zip file at `location`, or None.

    An archive may contain the store's contents, its directory, or a parent of that directory.
    """
    with storage.open_binary(location) as file, zipfile.ZipFile(file) as archive:
        members = [posixpath.split(name) for name in archive.namelist()]
    node_paths = {
        path
        for path, name in members
        if name in ZARR_NODE_METADATA_NAMES and "__MACOSX" not in path
    }
    return root if node_paths and (root := posixpath.commonpath(node_paths)) in node_paths else None
