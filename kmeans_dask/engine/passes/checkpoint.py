"""Checkpoints of a fit's data passes.

A fit is deterministic, so it resumes by running again and taking each pass's saved result.
"""

import time

from kmeans_dask.engine.passes.blocks import BlockResult
from kmeans_dask.engine.passes.serialization import deserialize, serialize
from kmeans_dask.execution.context import BlobStore

_MIN_SAVE_INTERVAL_SECONDS = 1.0
_MAX_SAVE_TIME_FRACTION = 0.03

type PassState = tuple[int, BlockResult]
"""The number of items (files or chunks) that a pass has reduced, and their sum."""


class Checkpoint:
    """The state of each pass so far, saved periodically in `blob_store` under `name`.

    A saved checkpoint is ignored unless it has an equal `key` and is from this package version.
    """

    def __init__(self, blob_store: BlobStore | None, name: str, key: object) -> None:
        self._blob_store, self._name, self._key = blob_store, name, key
        saved = deserialize((blob_store and blob_store.load(name)) or b"")
        self._passes: list[PassState] = saved[1] if saved and saved[0] == key else []
        self._pass_index = -1
        self._next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL_SECONDS

    def start_next_pass(self) -> PassState:
        """Advance to the next pass, and return the state in which an earlier run left it."""
        self._pass_index += 1
        if self._pass_index < len(self._passes):
            return self._passes[self._pass_index]
        return 0, BlockResult()

    def update_pass(self, item_count: int, result: BlockResult) -> None:
        """Record `result` as the sum of the current pass's first `item_count` items."""
        if not self._blob_store:
            return
        self._passes[self._pass_index :] = [(item_count, result)]
        if (start_time := time.monotonic()) >= self._next_save_time:
            self._blob_store.save(self._name, serialize((self._key, self._passes)))
            end_time = time.monotonic()
            interval = (end_time - start_time) / _MAX_SAVE_TIME_FRACTION
            self._next_save_time = end_time + max(interval, _MIN_SAVE_INTERVAL_SECONDS)
