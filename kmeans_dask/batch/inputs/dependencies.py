"""The files that an input depends on, and the fingerprints that cover them."""

import contextlib
import importlib.util
import posixpath
import re
import secrets
from collections.abc import Iterator

import xxhash

from kmeans_dask.batch.inputs.collection import InputFile
from kmeans_dask.errors import InputError
from kmeans_dask.io.geo.sidecar_search import find_sidecars
from kmeans_dask.io.storage import (
    FileInfo,
    compute_digest,
    get_relative_path,
    is_http_url,
    is_readable,
    is_url,
    list_names,
    stat_path,
    walk_files,
)

_SIDECAR_SUFFIX = re.compile(r"(\.(aux\.xml|msk|rpb|tab|wld|\w+w)|_rpc\.txt)\Z", re.IGNORECASE)
_ATTACHED_PATH = re.compile(r"(^|/)(\.?labels|\.zmetadata$)")
_SELF_CONTAINED_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".gif"),
    *(".webp", ".bmp", ".avif", ".jp2", ".npy", ".nc"),
)
# The header, projection or data file of ENVI, ESRI, SAGA, Idrisi, R and ER Mapper rasters.
_COMPANION_SUFFIXES = (".hdr", ".HDR", ".prj", ".PRJ", ".sgrd", ".rdc", ".ref", ".gri", "")
# Their ETags derive from the content. Those of web servers derive from the size and the date.
OBJECT_STORE_SCHEMES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://")


def may_contain_sidecars(directory: str) -> bool:
    """Return whether `directory` may have sidecars. One listing saves a search for each file."""
    if is_http_url(directory):
        return True
    try:
        return any(map(_SIDECAR_SUFFIX.search, list_names(directory)))
    except OSError:
        return True


def describe_file(file: FileInfo, *, search_sidecars: bool = True) -> InputFile:
    """Return `file` as an input, with its sidecars, its companion files and a VRT's sources."""
    mtime_fingerprint = file.fingerprint
    fingerprint = _add_change_id(mtime_fingerprint, file)
    if not search_sidecars and file.version and _is_self_contained(file.location):
        return InputFile(file.location, file.size, fingerprint, mtime_fingerprint)
    try:
        locations = _list_vrt_sources(file.location)
        if search_sidecars:
            is_tiff = file.location.lower().endswith((".tif", ".tiff"))
            locations += filter(None, find_sidecars(file.location, is_tiff=is_tiff))
        sidecars = list(filter(None, map(stat_path, locations)))
        dependencies = sidecars + _list_companion_files(file.location)
    except InputError, OSError:  # The reader repeats the request, and reports its error.
        return InputFile(file.location, file.size, make_unknown_fingerprint())
    if dependencies:
        versions = [(get_suffix(f.location), f.fingerprint, f.change_id) for f in dependencies]
        fingerprint = compute_digest(fingerprint, versions)
    if sidecars:  # This is the formula of version 1 ledgers.
        mtime_fingerprint = compute_digest(
            mtime_fingerprint, sorted(entry.fingerprint for entry in sidecars)
        )
    if any(entry.version is None and is_url(entry.location) for entry in (file, *dependencies)):
        fingerprint = make_unknown_fingerprint()
    locations = [entry.location for entry in dependencies]
    return InputFile(file.location, file.size, fingerprint, mtime_fingerprint, tuple(locations))


def describe_store(store: str, *, ignore_labels: bool = False) -> InputFile:
    """Return the Zarr store at `store` as an input."""
    size = fingerprint = mtime_fingerprint = 0
    has_version = True
    for name, file in iter_store_files(store, ignore_labels=ignore_labels):
        if isinstance(file, FileInfo):
            size += file.size
            has_version &= file.version is not None or not is_url(store)
            mtime_fingerprint ^= (digest := compute_digest(name, file.size, file.version))
            fingerprint ^= compute_digest(digest, file.change_id)
        else:
            mtime_fingerprint ^= file
            fingerprint ^= file
    if not has_version:
        fingerprint = make_unknown_fingerprint()
    return InputFile(store, size, fingerprint, mtime_fingerprint)


def iter_store_files(store: str, *, ignore_labels: bool) -> Iterator[tuple[str, FileInfo | int]]:
    """Yield each key of a store with its file.

    `ignore_labels` omits what `attach` writes. A group whose file it rewrites is then given as
    a digest of its other metadata.
    """
    from kmeans_dask.io.formats.zarr.writing.consolidated import read_consolidating_group

    for file in walk_files(store):
        name = get_relative_path(store, file.location)
        if ignore_labels and _ATTACHED_PATH.search(name):
            continue
        is_metadata = ignore_labels and posixpath.basename(name) == "zarr.json"
        group = is_metadata and read_consolidating_group(file.location)
        yield name, compute_digest(name, group) if group else file


def make_unknown_fingerprint() -> int:
    """Return a fingerprint that matches no earlier one. See `InputFile.has_version`."""
    return -1 - secrets.randbits(62)


def get_suffix(location: str) -> str:
    """Return the suffix of a dependency, which tells its role and survives a move."""
    return posixpath.splitext(location)[1]


def _add_change_id(mtime_fingerprint: int, file: FileInfo) -> int:
    return xxhash.xxh3_64_intdigest(b"%d %d" % (file.change_id or (0, 0)), mtime_fingerprint) >> 1


def _is_self_contained(location: str) -> bool:
    return location.lower().endswith(_SELF_CONTAINED_SUFFIXES)


def _list_companion_files(location: str) -> list[FileInfo]:
    """Return the other files of a raster whose format has several."""
    if _is_self_contained(location) or (is_http_url(location) and "?" in location):
        return []
    stem = posixpath.splitext(location)[0]
    candidates = {f"{location}.hdr", *(stem + suffix for suffix in _COMPANION_SUFFIXES)}
    files = map(stat_path, filter(is_readable, sorted(candidates - {location})))
    return [file for file in files if file and not file.is_directory]


def _list_vrt_sources(location: str) -> list[str]:
    """Return the sources of a VRT. An unreadable VRT has none, and fails when opened."""
    if location[-4:].lower() != ".vrt":
        return []
    if importlib.util.find_spec("rasterio"):
        from kmeans_dask.io.formats.gdal import list_vrt_dependencies

        with contextlib.suppress(InputError, OSError):
            return sorted(list_vrt_dependencies(location))
    return []
