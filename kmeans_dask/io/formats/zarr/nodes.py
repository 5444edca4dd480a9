"""Picklable handles to the groups and arrays of a store, opened with zarr-python."""

import atexit
import contextlib
import dataclasses
import functools
import json
import math
import os
import posixpath
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.buffer.cpu import NDBuffer
from zarr.codecs import ShardingCodec
from zarr.errors import NodeNotFoundError
from zarr.storage import FsspecStore, LocalStore, StorePath

from kmeans_dask.core.pixels import (
    Array,
    Shape,
    Window,
    get_relative_window,
    get_window_shape,
    split_window,
)
from kmeans_dask.errors import InputError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.compat import (
    is_unsupported_dtype_error,
    suppress_zarr_warnings,
    use_read_config,
)
from kmeans_dask.io.formats.zarr.detection import (
    JsonObject,
    ZarrFormat,
    find_zip_root,
    has_node_metadata,
    is_zip,
)


@dataclass(frozen=True)
class StoreAddress:
    """The location of a store. Unlike an open store, it can be sent to a worker."""

    location: str
    zip_root: str | None = None
    """The path of the store within the zip file at `location`."""

    @classmethod
    def from_location(cls, location: str) -> StoreAddress:
        location = storage.to_local_path(location).rstrip("/")
        if not is_zip(location):
            return cls(location)
        if (zip_root := find_zip_root(location)) is None:
            raise ValueError("the zip file does not contain exactly one Zarr store")
        return cls(location, zip_root)

    @property
    def is_local_directory(self) -> bool:
        return self.zip_root is None and not storage.is_url(self.location)

    def open_store(self) -> Store:
        """Open the store read-only."""
        if self.is_local_directory:
            return LocalStore(self.location, read_only=True)
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

        filesystem, root = self._get_filesystem()
        return FsspecStore(
            AsyncFileSystemWrapper(filesystem, asynchronous=True),
            read_only=True,
            path=root,
            allowed_exceptions=(FileNotFoundError, NotADirectoryError, KeyError),
        )

    def list_names(self, path: str) -> list[str]:
        """Return the names of the files and directories at `path`."""
        if self.is_local_directory:
            return os.listdir(os.path.join(self.location, path))
        # Few web servers provide directory listings.
        if self.location.startswith("http") and (members := self._list_consolidated_members()):
            return [name for parent, name in map(posixpath.split, members) if parent == path]
        filesystem, root = self._get_filesystem()
        directory = posixpath.join(root, path)
        entries = storage.call_with_retries(lambda: filesystem.ls(directory, detail=False))
        return [posixpath.basename(entry.rstrip("/")) for entry in entries]

    def read_json(self, key: str) -> Any:
        """Return the contents of the JSON file `key`."""
        if self.zip_root is None:
            return json.loads(storage.read_bytes(f"{self.location}/{key}"))
        filesystem, root = self._get_filesystem()
        return json.loads(filesystem.cat_file(posixpath.join(root, key)))

    def has_flat_chunk_keys(self, path: str, ndim: int) -> bool:
        """Return whether the array at `path` has a chunk with a key like `0.0`."""
        if self.location.startswith("http") and self.zip_root is None:
            return storage.exists(posixpath.join(self.location, path, ".".join("0" * ndim)))
        return any(name[0].isdigit() and "." in name for name in self.list_names(path))

    def _list_consolidated_members(self) -> list[str]:
        root = _open_zarr_node(self, "", None, use_consolidated=None)
        if not isinstance(root, zarr.Group) or root.metadata.consolidated_metadata is None:
            return []
        return list(root.metadata.consolidated_metadata.flattened_metadata)

    def _get_filesystem(self) -> tuple[Any, str]:
        if self.zip_root is None:
            return storage.get_filesystem(self.location)
        return _open_zip(self.location, _get_zip_version(self.location)), self.zip_root


@dataclass(frozen=True)
class Node:
    """A group or an array."""

    store: StoreAddress
    path: str
    metadata: Any
    """zarr-python's metadata object."""

    @property
    def zarr_format(self) -> ZarrFormat:
        zarr_format: ZarrFormat = self.metadata.zarr_format
        return zarr_format

    @property
    def attributes(self) -> JsonObject:
        return dict(self.metadata.attributes)


@dataclass(frozen=True)
class GroupNode(Node):
    def open_child(self, relative_path: str) -> Node | None:
        """Return the descendant at `relative_path`; None if absent or of an unsupported dtype."""
        path = posixpath.join(self.path, relative_path.strip("/"))
        try:
            return open_node(self.store, path, self.zarr_format)
        except ValueError as error:
            if is_unsupported_dtype_error(error):
                return None
            raise

    def open_children(self) -> dict[str, Node]:
        """Return the children by name, with numeric names in numeric order."""
        # `zarr.Group.members` fails on a child of an unsupported dtype, such as a pickled table.
        names = {name for name in self.store.list_names(self.path) if name != "zarr.json"}
        children = {}
        for name in sorted(names, key=lambda name: (len(name) if name.isdigit() else 0, name)):
            try:
                if not name.startswith(".") and (child := self.open_child(name)):
                    children[name] = child
            except ValueError as error:  # It may be an image, so skipping it could pick another.
                raise InputError(
                    f"{self.store.location} has a member {posixpath.join(self.path, name)!r} "
                    f"that can't be read as Zarr: {str(error).rstrip('.')}. "
                    "To read a different member, set `variable` to its path."
                ) from error
        return children


@dataclass(frozen=True)
class ArrayNode(Node):
    shape: Shape
    dtype: np.dtype[Any]
    chunk_shape: Shape
    """The largest chunk along each axis. In a sharded array, these are the inner chunks."""

    @property
    def dimension_names(self) -> list[str | None]:
        """The name of each axis, from Zarr 3 metadata or xarray's Zarr 2 attribute; else None."""
        names = self.metadata.dimension_names if self.zarr_format == 3 else None
        names = names or self.attributes.get("_ARRAY_DIMENSIONS")
        return list(names) if names and len(names) == len(self.shape) else [None] * len(self.shape)

    @property
    def _is_sharded(self) -> bool:
        return self.zarr_format == 3 and isinstance(self.metadata.codecs[0], ShardingCodec)

    def open_array(self) -> zarr.Array[Any]:
        """Return a read-only array for `read_window`, without fetching its metadata again."""
        store_path = StorePath(self.store.open_store(), self.path)
        with use_read_config(), suppress_zarr_warnings():
            return zarr.Array(zarr.AsyncArray(self.metadata, store_path))

    def read_window(self, array: zarr.Array[Any], window: Window) -> Array:
        """Read `window` of `array`, which is the result of `open_array`."""
        values = np.empty(get_window_shape(window), self.dtype)
        with use_read_config():
            for subwindow in self._split_read(window):
                out = NDBuffer.from_numpy_array(values[get_relative_window(subwindow, window)])
                read = functools.partial(array.get_basic_selection, subwindow, out=out)
                storage.call_with_retries(read)
        if self.store.is_local_directory:
            # zarr reads a missing chunk as the fill value, so detect an array that was deleted.
            os.stat(os.path.join(self.store.location, self.path))
        return values

    def _split_read(self, window: Window) -> Iterable[Window]:
        """Split `window` into chunk-aligned quarters if it is read from local shards.

        zarr's temporary buffers for a shard are over twice the size of the selection. On an object
        store, each additional read would request the shard index again.
        """
        if not (self.store.is_local_directory and self._is_sharded):
            return [window]
        chunk_counts = -(-np.array(get_window_shape(window)) // self.chunk_shape)
        steps = list(self.shape)
        for axis in np.argsort(chunk_counts)[-2:]:
            steps[axis] = self.chunk_shape[axis] * math.ceil(chunk_counts[axis] / 2)
        return split_window(window, tuple(steps))


def open_node(
    store: StoreAddress, path: str = "", zarr_format: ZarrFormat | None = None
) -> Node | None:
    """Return the group or array at `path` in `store`, or None if there is neither."""
    # Consolidated metadata is not used, because it becomes stale when a store is modified.
    try:
        node = _open_zarr_node(store, path, zarr_format, use_consolidated=False)
    except TypeError:
        if (node := _open_array_without_fill_value(store, path)) is None:
            raise
    if isinstance(node, zarr.Array):
        return ArrayNode(store, path, node.metadata, node.shape, node.dtype, _get_chunk_shape(node))
    return None if node is None else GroupNode(store, path, node.metadata)


def open_parent(node: Node) -> GroupNode | None:
    parent = open_node(node.store, posixpath.dirname(node.path)) if node.path else None
    return parent if isinstance(parent, GroupNode) else None


def open_root(location: str) -> Node:
    """Open the node at `location`. An array is rooted at its group, which describes its axes."""
    if (root := open_node(StoreAddress.from_location(location))) is None:
        raise ValueError("it has no zarr.json, .zgroup or .zarray")
    if isinstance(root, ArrayNode) and root.store.zip_root is None:
        directory, name = posixpath.split(root.store.location)
        parent_store = StoreAddress(directory or ".")
        with contextlib.suppress(OSError, ValueError, TypeError):
            if has_node_metadata(parent_store.location) and open_node(parent_store):
                return dataclasses.replace(root, store=parent_store, path=name)
    return root


def _open_zarr_node(
    address: StoreAddress,
    path: str,
    zarr_format: ZarrFormat | None,
    *,
    use_consolidated: Literal[False] | None,
) -> zarr.Array[Any] | zarr.Group | None:
    open_in_format = functools.partial(
        zarr.open, address.open_store(), path=path, mode="r", use_consolidated=use_consolidated
    )
    # zarr's own format detection requests the files of both formats, which fails on a server that
    # answers 403 for a missing key.
    for candidate_format in [zarr_format] if zarr_format else (3, 2):
        with use_read_config(), suppress_zarr_warnings(), contextlib.suppress(NodeNotFoundError):
            return storage.call_with_retries(
                functools.partial(open_in_format, zarr_format=candidate_format)
            )
    return None


def _open_array_without_fill_value(address: StoreAddress, path: str) -> zarr.Array[Any] | None:
    """Open a Zarr 3 array with a null fill value, which GDAL writes and zarr-python rejects."""
    with contextlib.suppress(FileNotFoundError):
        metadata = address.read_json(posixpath.join(path, "zarr.json"))
        if isinstance(metadata, dict) and metadata.get("fill_value", 0) is None:
            store_path = StorePath(address.open_store(), path)
            return zarr.Array.from_dict(store_path, metadata | {"fill_value": 0})
    return None


def _get_chunk_shape(array: zarr.Array[Any]) -> Shape:
    try:
        return array.chunks
    except NotImplementedError:  # A rectilinear chunk grid.
        return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)


def _get_zip_version(location: str) -> Hashable:
    if storage.is_url(location):
        filesystem, path = storage.get_filesystem(location)
        return str(filesystem.ukey(path))
    status = os.stat(location)
    return status.st_mtime_ns, status.st_size, os.getpid()


@functools.lru_cache(maxsize=4)
def _open_zip(location: str, version: Hashable) -> Any:
    """Open a zip file once per `version`: a large index takes longer to read than a window."""
    from fsspec.implementations.zip import ZipFileSystem

    return ZipFileSystem(storage.open_binary(location), skip_instance_cache=True)


# The finalizer of `ZipFileSystem` prints an error if it runs after modules are torn down.
atexit.register(_open_zip.cache_clear)
