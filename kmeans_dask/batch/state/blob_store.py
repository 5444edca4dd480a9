"""Named binary files in a job's state directory, such as the shared palette and checkpoints."""

import dataclasses
from collections.abc import Callable

from kmeans_dask.batch.state.journal import JournalWriter
from kmeans_dask.batch.state.paths import wrap_state_errors
from kmeans_dask.io import storage
from kmeans_dask.io.storage import list_directory


@dataclasses.dataclass(frozen=True)
class JobBlobStore:
    """The `BlobStore` of a job. A blob is valid only for the settings that it was saved with."""

    state_directory: str
    is_current: Callable[[], bool]
    """Returns whether the stored blobs belong to this run's settings and generation."""
    open_journal: Callable[[], JournalWriter]
    """Called before each write. It must make `is_current` true, by deleting stale blobs."""

    @property
    def directory(self) -> str:
        return f"{self.state_directory}/blobs"

    def load(self, name: str) -> bytes | None:
        """Return the blob's content, or None if it is missing or stale."""
        if not self.is_current():
            return None
        try:
            return storage.read_bytes(f"{self.directory}/{name}")
        except FileNotFoundError:
            return None

    def save(self, name: str, data: bytes) -> None:
        """Write a blob atomically. It reaches the disk before any record that is added later."""
        journal, path = self.open_journal(), f"{self.directory}/{name}"
        with wrap_state_errors(self.state_directory):
            storage.write_bytes(path, data)
        journal.append([], [path])

    def drop(self, name: str) -> None:
        """Delete a blob, if it exists and is current."""
        if self.is_current():
            with wrap_state_errors(self.state_directory):
                storage.remove_path(f"{self.directory}/{name}")

    def has_blob(self, name: str) -> bool:
        """Return whether a blob exists, even a stale one."""
        return storage.exists(f"{self.directory}/{name}")

    def is_empty(self) -> bool:
        return not any(list_directory(self.directory))
