"""Publication of a staged store at its output location, and recognition of published stores."""

import contextlib
import functools
import itertools
import os
import posixpath
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from kmeans_dask.errors import OutputError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.detection import (
    SIGNATURE_ATTRIBUTE,
    JsonObject,
    has_node_metadata,
)

_IN_PROGRESS_MARKER = ".kmeans-dask-unfinished"
"""A file that identifies a prefix on an object store as an output while it has no metadata."""
_COPY_THREAD_COUNT = 10  # The size of an S3 client's connection pool.


def is_managed_store(location: str) -> bool:
    """Return whether this package wrote, or began to publish, the store at `location`."""
    marker = f"{location.rstrip('/')}/{_IN_PROGRESS_MARKER}"
    return bool(read_signature(location)) or storage.exists(marker)


def read_signature(location: str) -> JsonObject:
    """Return the signature of the published output at `location`; empty for anything else."""
    location = storage.to_local_path(location).rstrip("/")
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        if has_node_metadata(location):  # Otherwise, avoid importing zarr.
            from kmeans_dask.io.formats.zarr.nodes import StoreAddress, open_node

            if root := open_node(StoreAddress(location)):
                return dict(root.attributes.get(SIGNATURE_ATTRIBUTE, {}))
    return {}


def check_output_is_managed(output: str) -> None:
    """Raise `OutputError` if replacing `output` would delete files of another program."""
    if not is_managed_store(output) and storage.list_files(output):
        raise OutputError(
            f"{output} is a directory that kmeans-dask did not write. Choose another output."
        )


def publish_store(
    staged_store: str,
    output: str,
    metadata_files: Mapping[str, bytes],
    parallel_map: storage.ParallelMap,
) -> None:
    """Replace `output` with the chunks in `staged_store`, then `metadata_files` in their order."""
    output = storage.to_local_path(output).rstrip("/")
    check_output_is_managed(output)
    if storage.is_url(output):
        _publish_by_copy(staged_store, output, metadata_files, parallel_map)
    else:
        _publish_by_rename(
            storage.to_local_path(staged_store), output, metadata_files, parallel_map
        )


def write_files(directory: str, files: Mapping[str, bytes]) -> None:
    """Write `files`, which maps keys to contents, to `directory` in order."""
    for key, content in files.items():
        storage.write_bytes(f"{directory}/{key}", content)


def _publish_by_rename(
    staged_store: str,
    output: str,
    metadata_files: Mapping[str, bytes],
    parallel_map: storage.ParallelMap,
) -> None:
    write_files(staged_store, metadata_files)
    backup = f"{staged_store}.replaced"
    if os.path.lexists(output):
        storage.sync_paths([staged_store])  # A power failure must leave one of the two stores.
        storage.remove_path(backup)
        os.rename(output, backup)
    try:
        os.rename(staged_store, output)
    except BaseException:
        if os.path.lexists(backup) and not os.path.lexists(output):
            os.rename(backup, output)
        raise
    storage.remove_tree(backup, parallel_map)
    with contextlib.suppress(OSError):  # The staging directory may hold other files of the job.
        os.rmdir(os.path.dirname(staged_store))


def _publish_by_copy(
    staged_store: str,
    output: str,
    metadata_files: Mapping[str, bytes],
    parallel_map: storage.ParallelMap,
) -> None:
    """Publish on an object store, which cannot rename.

    The old metadata is deleted first, root first, so that a partial store never opens.
    """
    storage.write_bytes(f"{output}/{_IN_PROGRESS_MARKER}", b"")
    key_batches = storage.map_files(_select_metadata_keys, output, parallel_map)
    for key in sorted(itertools.chain(*key_batches), key=lambda key: key.count("/")):
        storage.remove_files(output, [key])
    storage.map_files(functools.partial(_remove_chunks, output), output, parallel_map)
    copy_chunks = functools.partial(_copy_chunks, staged_store, output)
    storage.map_files(copy_chunks, staged_store, parallel_map)
    write_files(output, metadata_files)
    storage.remove_files(output, [_IN_PROGRESS_MARKER])
    storage.remove_tree(staged_store, parallel_map)


def _select_metadata_keys(files: storage.FileSizes) -> list[str]:
    names = (*storage.ZARR_NODE_METADATA_NAMES, ".zmetadata")
    return [key for key in files if posixpath.basename(key) in names]


def _remove_chunks(store: str, files: storage.FileSizes) -> None:
    storage.remove_files(store, sorted(files.keys() - {_IN_PROGRESS_MARKER}))


def _copy_chunks(source: str, target: str, files: storage.FileSizes) -> None:
    with ThreadPoolExecutor(_COPY_THREAD_COUNT) as pool:
        list(pool.map(lambda key: storage.copy_file(f"{source}/{key}", f"{target}/{key}"), files))
