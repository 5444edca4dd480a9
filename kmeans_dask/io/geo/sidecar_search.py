"""Find the GIS sidecar files of an image with as few storage requests as possible."""

import contextlib
import posixpath
from collections.abc import Callable
from typing import NamedTuple

from kmeans_dask.io import storage

_PREFIX_LISTING_SCHEMES = ("s3://", "s3a://", "gs://", "gcs://")
_GDAL_GEOREFERENCE_SUFFIXES = (".tab", ".TAB", "_RPC.TXT", "_rpc.txt")


class SidecarPaths(NamedTuple):
    """The path or URL of each sidecar file that exists."""

    aux_xml: str | None = None
    world_file: str | None = None
    rpc: str | None = None
    mask: str | None = None
    gdal_georeference: str | None = None
    """A MapInfo table or an RPC text file, which GDAL interprets."""


def find_sidecars(location: str, *, is_tiff: bool) -> SidecarPaths:
    """Return the sidecars of the image at `location`. Only a TIFF has RPC and MapInfo ones."""
    if storage.is_http_url(location) and "?" in location:
        return SidecarPaths()  # A signed URL grants access to one object only.
    stem, image_suffix = posixpath.splitext(location)
    exists = _make_existence_check(stem)

    def find_first(*suffixes: str) -> str | None:
        return next(filter(exists, (stem + suffix for suffix in suffixes)), None)

    world_suffix = ".tfw" if is_tiff else f".{image_suffix[1:2]}{image_suffix[-1:]}w".lower()
    world_suffixes = [world_suffix, world_suffix.upper(), image_suffix + "w", ".wld"]
    if image_suffix.isupper():
        world_suffixes += [image_suffix + "W", image_suffix.lower() + "w", ".WLD"]
    aux_xml = find_first(image_suffix + ".aux.xml")
    is_local_tiff = is_tiff and not storage.is_url(location)
    return SidecarPaths(
        aux_xml=aux_xml,
        world_file=find_first(*world_suffixes),
        rpc=find_first(".RPB", ".rpb") if is_tiff else None,
        # GDAL writes a picture's georeference to .aux.xml, so other pictures need no request.
        mask=find_first(image_suffix + ".msk") if is_tiff or aux_xml else None,
        gdal_georeference=find_first(*_GDAL_GEOREFERENCE_SUFFIXES) if is_local_tiff else None,
    )


def _make_existence_check(stem: str) -> Callable[[str], bool]:
    """Return a predicate for whether `stem` plus a suffix exists. A bucket is listed only once."""
    if stem.startswith(_PREFIX_LISTING_SCHEMES):
        directory, name = posixpath.split(stem)
        filesystem, path = storage.get_filesystem(directory)
        with contextlib.suppress(PermissionError):
            keys = storage.call_with_retries(lambda: filesystem.find(path, prefix=name + "."))
            return {directory + key.removeprefix(path) for key in keys}.__contains__
    return storage.is_readable
