"""File access by local path or fsspec URL.

A location is a local path or a URL. Local paths never import fsspec, which keeps start-up short.
"""

from kmeans_dask.io.storage.atomic import (
    TEMPORARY_PREFIX_LENGTH,
    create_exclusive_file,
    open_atomic,
    remove_temporary_files,
    write_bytes,
)
from kmeans_dask.io.storage.cache import cache_remote_files
from kmeans_dask.io.storage.errors import call_with_retries
from kmeans_dask.io.storage.files import (
    copy_file,
    exists,
    is_readable,
    open_binary,
    read_bytes,
    remove_files,
    remove_path,
)
from kmeans_dask.io.storage.listing import (
    ZARR_NODE_METADATA_NAMES,
    FileInfo,
    compute_digest,
    compute_size,
    is_http_store,
    list_directory,
    list_files,
    list_names,
    stat_path,
    walk_files,
)
from kmeans_dask.io.storage.parallel import (
    SERIAL_MAP,
    FileSizes,
    ParallelMap,
    get_total_size,
    map_files,
    remove_tree,
)
from kmeans_dask.io.storage.paths import (
    get_relative_path,
    get_staging_directory,
    is_http_url,
    is_relative_to,
    is_url,
    normalize_path,
    resolve_path,
    to_local_path,
)
from kmeans_dask.io.storage.remote import (
    create_parent_directory,
    get_filesystem,
)
from kmeans_dask.io.storage.sync import sync_descriptor, sync_path, sync_paths

__all__ = [
    "SERIAL_MAP",
    "TEMPORARY_PREFIX_LENGTH",
    "ZARR_NODE_METADATA_NAMES",
    "FileInfo",
    "FileSizes",
    "ParallelMap",
    "cache_remote_files",
    "call_with_retries",
    "compute_digest",
    "compute_size",
    "copy_file",
    "create_exclusive_file",
    "create_parent_directory",
    "exists",
    "get_filesystem",
    "get_relative_path",
    "get_staging_directory",
    "get_total_size",
    "is_http_store",
    "is_http_url",
    "is_readable",
    "is_relative_to",
    "is_url",
    "list_directory",
    "list_files",
    "list_names",
    "map_files",
    "normalize_path",
    "open_atomic",
    "open_binary",
    "read_bytes",
    "remove_files",
    "remove_path",
    "remove_temporary_files",
    "remove_tree",
    "resolve_path",
    "stat_path",
    "sync_descriptor",
    "sync_path",
    "sync_paths",
    "to_local_path",
    "walk_files",
    "write_bytes",
]
