"""Classification of directory entries as images or as files to ignore."""

import posixpath
import re

from kmeans_dask.batch.state.paths import STATE_DIRECTORY_NAME
from kmeans_dask.io.readers import SIGNATURE_LENGTH, detect_format, has_image_suffix, is_gdal_raster
from kmeans_dask.io.storage import FileInfo, exists, open_binary

# Overviews, masks and camera thumbnails have image content, so only their names identify them.
_SIDECAR_SUFFIXES = (".ovr", ".msk", ".rrd", ".thm", ".aux", ".xmp")
_TEXT_NAME = re.compile(
    r"\.(txt|md|csv|tsv|json|xml|html?|toml|ya?ml|ini|log|prj|wld|[tjpgb][fgp]w|aae|md5|sha\d+)\Z"
    r"|\A(readme|license)\Z",
    re.IGNORECASE,
)
_RAW_SUFFIXES = ("", ".dat", ".raw", ".bin")
_SYSTEM_DIRECTORIES = {
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}


def is_ignored_directory(name: str) -> bool:
    """Return whether `name` is a system or hidden directory, such as `.git` or the job state."""
    return name.startswith(".") or name.lower() in _SYSTEM_DIRECTORIES


def is_job_artifact(name: str) -> bool:
    """Return whether `name` is that of a job's state, staged data or temporary file."""
    return name.startswith(".") and name.endswith((STATE_DIRECTORY_NAME, ".partial", ".tmp"))


def is_image(file: FileInfo) -> bool:
    """Return whether `file` is an image, by its name or else by its first bytes."""
    if _is_sidecar_name(name := file.name):
        return False
    return has_image_suffix(name) or _has_image_signature(file) or is_gdal_raster(file.location)


def is_always_ignored(entry: FileInfo) -> bool:
    """Return whether to ignore `entry` even as an argument, which `scans/*` may have made it."""
    if entry.is_directory:
        return entry.name.lower() in _SYSTEM_DIRECTORIES
    has_ignored_name = _is_sidecar_name(entry.name) or _TEXT_NAME.search(entry.name)
    return bool(has_ignored_name) and not is_image(entry)


def _is_sidecar_name(name: str) -> bool:
    name = name.lower()
    if name.startswith(".") and (name.startswith("._") or name.endswith((".tmp", ".partial"))):
        return True
    return name in ("thumbs.db", ".ds_store") or name.endswith(_SIDECAR_SUFFIXES)


def _has_image_signature(file: FileInfo) -> bool:
    if not file.size:
        return False
    try:
        with open_binary(file.location) as stream:
            prefix = stream.read(SIGNATURE_LENGTH)
            return bool(detect_format(prefix)) or _has_envi_header(file.location)
    except OSError:
        return not _TEXT_NAME.search(file.name)


def _has_envi_header(location: str) -> bool:
    """Return whether `location` has an ENVI header. Raw samples have no signature themselves."""
    stem, suffix = posixpath.splitext(location)
    return suffix.lower() in _RAW_SUFFIXES and any(
        exists(f"{base}.hdr") for base in {stem, location}
    )
