"""Updates of consolidated metadata, the copy of a hierarchy's metadata in an ancestor group.

The JSON is edited directly: `zarr.consolidate_metadata` lists the whole store, and fails on a
member that zarr-python cannot open.
"""

import contextlib
import functools
import json
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.detection import JsonObject, ZarrFormat

_NODE_FILES: dict[ZarrFormat, tuple[str, ...]] = {
    2: (".zgroup", ".zarray", ".zattrs"),
    3: ("zarr.json",),
}


def update_image_metadata(label_group: str, zarr_format: ZarrFormat) -> None:
    """Record a label image in the consolidated metadata of `labels` and of its image."""
    label_group = _make_absolute(label_group)
    labels = posixpath.dirname(label_group)
    for ancestor in (labels, posixpath.dirname(labels)):
        _update_ancestor(ancestor, [label_group], zarr_format)


def update_enclosing_metadata(label_groups: Iterable[str], zarr_format: ZarrFormat) -> None:
    """Record label images in the groups above their images, such as a plate, in one write each."""
    list_ancestors = functools.cache(lambda parent: list(_iter_groups_upwards(parent, zarr_format)))
    groups_by_ancestor = defaultdict(list)
    for group in map(_make_absolute, label_groups):
        image = posixpath.dirname(posixpath.dirname(group))
        for ancestor in list_ancestors(posixpath.dirname(image)):
            groups_by_ancestor[ancestor].append(group)
    for ancestor, groups in groups_by_ancestor.items():
        _update_ancestor(ancestor, groups, zarr_format)


def read_consolidating_group(location: str) -> JsonObject | None:
    """Return the `zarr.json` at `location` without its consolidated metadata, if it has any."""
    with contextlib.suppress(ValueError, TypeError):  # The reader reports invalid JSON.
        document = _read_json(location) or {}
        if document.pop("consolidated_metadata", None):
            return document
    return None


def _make_absolute(location: str) -> str:
    location = storage.to_local_path(location)
    return location if storage.is_url(location) else os.path.abspath(location)


def _iter_groups_upwards(node: str, zarr_format: ZarrFormat) -> Iterator[str]:
    """Yield `node` and its ancestors, up to the first that is not a group."""
    while not node.endswith(":") and _read_json(f"{node}/{_NODE_FILES[zarr_format][0]}"):
        yield node
        if node == (node := posixpath.dirname(node)):
            return


def _update_ancestor(ancestor: str, label_groups: Sequence[str], zarr_format: ZarrFormat) -> None:
    path = f"{ancestor}/{'zarr.json' if zarr_format == 3 else '.zmetadata'}"
    with _lock_directory(ancestor):
        document = _read_json(path) or {}
        consolidated = document.get("consolidated_metadata") if zarr_format == 3 else document
        if not consolidated:
            return
        prefixes = tuple(group.removeprefix(f"{ancestor}/") + "/" for group in label_groups)
        nodes = [node for group in label_groups for node in _list_label_nodes(group, zarr_format)]
        consolidated["metadata"] = {
            key: entry
            for key, entry in consolidated["metadata"].items()
            if not key.startswith(prefixes)
        } | _read_entries(ancestor, nodes, zarr_format)
        storage.write_bytes(path, json.dumps(document, indent=2).encode())


def _list_label_nodes(group: str, zarr_format: ZarrFormat) -> list[str]:
    """Return the label image `group`, its parent and its arrays."""
    if not (document := _read_json(f"{group}/{_NODE_FILES[zarr_format][-1]}")):
        return []
    attributes = document["attributes"]["ome"] if zarr_format == 3 else document
    names = ["palette", *(level["path"] for level in attributes["multiscales"][0]["datasets"])]
    return [posixpath.dirname(group), group, *(f"{group}/{name}" for name in names)]


def _read_entries(ancestor: str, nodes: Sequence[str], zarr_format: ZarrFormat) -> JsonObject:
    """Return the metadata of the `nodes` below `ancestor`, under their keys in it."""
    entries = {}
    for node in nodes:
        for name in _NODE_FILES[zarr_format] if node != ancestor else ():
            if (document := _read_json(f"{node}/{name}")) is not None:
                document.pop("consolidated_metadata", None)
                key = node.removeprefix(f"{ancestor}/")
                entries[key if zarr_format == 3 else f"{key}/{name}"] = document
    return entries


def _read_json(location: str) -> JsonObject | None:
    try:
        return dict(json.loads(storage.read_bytes(location)))
    except FileNotFoundError, PermissionError:  # Access may be limited to the store's prefix.
        return None


@contextlib.contextmanager
def _lock_directory(directory: str) -> Iterator[None]:
    """Exclude other local jobs, which may attach labels to other images of the same plate."""
    with contextlib.ExitStack() as stack:
        if not storage.is_url(directory):
            with contextlib.suppress(ImportError, OSError):  # Not every file system has locks.
                import fcntl

                stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
