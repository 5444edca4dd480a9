"""Recognition of the former inputs that are gone, and of those whose results may be pruned."""

import bisect
import functools
import os
import posixpath
from collections.abc import Iterable

from kmeans_dask.batch.inputs.collection import InputCollection
from kmeans_dask.batch.state.header import is_below_root
from kmeans_dask.batch.state.job_state import JobState
from kmeans_dask.batch.state.records import get_input_key
from kmeans_dask.errors import InputError
from kmeans_dask.io import storage


def is_input_missing(key: str) -> bool:
    """Return whether storage confirms that the input is gone. A denied request does not."""
    if storage.is_http_url(key):  # A key lacks the credentials of its URL.
        return False
    try:
        return not (storage.stat_path(key) or os.path.islink(key))
    except OSError:
        return False


class MissingInputFinder:
    """Looks up the keys of `state` that are not among `inputs`, with one listing a directory."""

    def __init__(self, state: JobState, inputs: InputCollection) -> None:
        self._state, self._inputs = state, inputs
        self._list_names = functools.lru_cache(maxsize=16)(_list_names)

    def is_gone(self, key: str) -> bool:
        """Return whether the input is neither in the root, nor in the root of its result."""
        return all(map(self._is_missing, {key, self._state.get_original_location(key)}))

    def is_prunable(self, key: str) -> bool:
        """Return whether the input is gone from the part of the tree that this run names."""
        if not (is_below_root(key, self._inputs.root) and self.is_gone(key)):
            return False
        return bool(self._find_searched_directory(key)) or not self._is_in_empty_directory(key)

    def check_prunable(self, keys: Iterable[str]) -> None:
        """Raise `InputError` if one of `keys` is gone from a named directory without any input."""
        for key in keys:
            directory = self._find_searched_directory(key)
            if directory and not self._has_input(directory) and self.is_gone(key):
                raise InputError(
                    f"No images were found in {directory}, so `prune` would remove all its "
                    "results. Mount it if it is a share, or else delete that directory."
                )

    def _find_searched_directory(self, key: str) -> str | None:
        while (key := key.rpartition("/")[0]) and key not in self._inputs.searched_directories:
            pass
        return key or None

    def _has_input(self, directory: str) -> bool:
        locations = self._inputs.locations
        index = bisect.bisect_left(locations, prefix := f"{directory}/", key=get_input_key)
        return index < len(locations) and get_input_key(locations[index]).startswith(prefix)

    def _is_in_empty_directory(self, key: str) -> bool:
        """Return whether the closest existing ancestor is empty, as an unused mount point is."""
        directory = posixpath.dirname(key)
        while not (storage.is_url(key) or os.path.isdir(directory)):
            directory = posixpath.dirname(directory)
        return not (storage.is_url(key) or self._list_names(directory))

    def _is_missing(self, location: str) -> bool:
        directory, _, name = location.rpartition("/")
        return name not in self._list_names(directory or "/") and is_input_missing(location)


def _list_names(directory: str) -> frozenset[str]:
    if storage.is_http_url(directory):
        return frozenset()
    try:
        return frozenset(storage.list_names(directory))
    except OSError:
        return frozenset()
