"""The runner, progress callback and checkpoint storage that a computation uses."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

from kmeans_dask.execution.base import InlineRunner, Runner

type ProgressCallback = Callable[[str, int, int | None, str], None]
"""Called with `(stage, completed, total, unit)`. It may raise to cancel the computation."""


class BlobStore(Protocol):
    """Persistent byte strings by name, which survive the termination of a run."""

    def load(self, name: str) -> bytes | None:
        """Return the blob `name`, or None if it does not exist."""

    def save(self, name: str, data: bytes) -> None:
        """Create or replace the blob `name`."""

    def drop(self, name: str) -> None:
        """Delete the blob `name` if it exists."""


def ignore_progress(stage: str, completed: int, total: int | None, unit: str) -> None:
    """Discard a progress report."""


@dataclasses.dataclass(frozen=True)
class ExecutionContext:
    """By default, tasks run in the calling thread, with no progress reports or checkpoints."""

    runner: Runner = dataclasses.field(default_factory=InlineRunner)
    report_progress: ProgressCallback = ignore_progress
    blob_store: BlobStore | None = None
