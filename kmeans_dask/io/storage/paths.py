"""Normalization and comparison of local paths and URLs."""

import hashlib
import os
import posixpath

_MAX_NAME_BYTES = 255


def is_url(location: str) -> bool:
    return "://" in location


def is_http_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def to_local_path(location: str) -> str:
    """Convert a file:// URL to a local path, and return any other `location` unchanged."""
    if not location.startswith("file://"):
        return location
    path = location.removeprefix("file://").removeprefix("localhost")
    if os.path.lexists(path):  # fsspec does not percent-encode paths; browsers and pathlib do.
        return path
    from urllib.parse import unquote

    return unquote(path)


def normalize_path(location: str) -> str:
    """Return the canonical absolute form of `location`, without resolving symbolic links."""
    location = to_local_path(location)
    if is_url(location):
        return location.rstrip("/")
    path = os.path.expanduser(location)
    # Collapsing 'link/..' textually would give a different directory than the operating system.
    if ".." in path.split(os.sep):
        head, _, tail = path.rpartition(".." + os.sep)
        path = os.path.join(os.path.realpath(head + ".."), tail) if head else path
    return os.path.abspath(path).replace(os.sep, "/")


def resolve_path(location: str) -> str:
    """Resolve the symbolic links in `location`."""
    return location if is_url(location) else os.path.realpath(location).replace(os.sep, "/")


def is_relative_to(location: str, directory: str) -> bool:
    """Return whether `location` is `directory` or a descendant of it."""
    return location == directory or location.startswith(directory.rstrip("/") + "/")


def get_relative_path(directory: str, location: str) -> str:
    """Remove the prefix `directory` from `location`."""
    return location[len(directory) :].lstrip("/")


def get_staging_directory(output: str) -> str:
    """Return the hidden sibling directory of `output` that holds its uncommitted data."""
    directory, name = posixpath.split(output.rstrip("/"))
    if len(encoded_name := os.fsencode(name)) > _MAX_NAME_BYTES - len("..partial"):
        name = hashlib.sha256(encoded_name).hexdigest()
    return posixpath.join(directory, f".{name}.partial")
