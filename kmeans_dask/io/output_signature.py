"""Recognition of this package's outputs by their content, for paths that no ledger records."""

import contextlib

from kmeans_dask.io import storage
from kmeans_dask.io.formats.base_writer import OUTPUT_SIGNATURE

_SEARCH_BYTES = 48


def has_output_signature(location: str) -> bool:
    """Return whether kmeans-dask wrote the file or Zarr store at `location`."""
    with contextlib.suppress(OSError), storage.open_binary(location) as file:
        if prefix := file.read(_SEARCH_BYTES):
            return OUTPUT_SIGNATURE in prefix
    from kmeans_dask.io.formats.zarr.writing import publish

    return storage.exists(location) and publish.is_managed_store(location)


def is_unwritten(location: str) -> bool:
    """Return whether a file is empty or starts with zeros, as a power failure can leave it."""
    with contextlib.suppress(OSError), storage.open_binary(location) as file:
        return not any(file.read(_SEARCH_BYTES))
    return False
