"""The permission of a run's tasks to publish results, which ends with the run."""

import dataclasses
import socket
from collections.abc import Iterable

from kmeans_dask.errors import JobStopped
from kmeans_dask.io import storage


@dataclasses.dataclass(frozen=True)
class Lease:
    """A file with a unique name. Its run deletes it on exit, and so does any later run."""

    path: str
    host: str
    """The host of the driver."""

    def check_is_held(self) -> None:
        """Raise `JobStopped` if the run has ended."""
        try:
            storage.read_bytes(self.path)  # NFS revalidates a file on `open`, but caches `stat`.
        except FileNotFoundError:
            raise JobStopped from None

    def sync_if_remote(self, outputs: Iterable[str]) -> None:
        """Flush `outputs` on another host than the driver's, which cannot flush this page cache."""
        if socket.gethostname() != self.host:
            storage.sync_paths(outputs)
