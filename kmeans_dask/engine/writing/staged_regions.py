"""The encoded regions of an incomplete output, stored in its staging directory."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from kmeans_dask.core.labeling.chunk_labeler import ErrorStatistics
from kmeans_dask.engine.passes.serialization import deserialize, serialize
from kmeans_dask.errors import OutputError
from kmeans_dask.io import storage

_REGIONS_PER_DELETION = 2000


@dataclasses.dataclass
class StagedRegions(Sequence[bytes]):
    """The encoded regions of `output`, one file each, which are read on access."""

    output: str
    region_count: int
    _key: str | None = None

    def resume(self, key: str | None) -> set[int]:
        """Return the indices of the regions that an earlier run staged with the same `key`.

        If there are none, or `key` is None, delete the staging directory.
        """
        self._key = key
        file_names = storage.list_files(self._directory) if key else ()
        if not (staged_indices := {int(name) for name in file_names if name.isdecimal()}):
            self.discard()
        return staged_indices

    def write_region(self, index: int, encoded_region: bytes, statistics: ErrorStatistics) -> None:
        """Store the region `index` with its error statistics."""
        storage.write_bytes(f"{self._directory}/{index}", serialize((encoded_region, statistics)))

    def read_statistics(self, index: int) -> ErrorStatistics | None:
        """Return the error statistics of the region `index`, or None if it is damaged."""
        region = self._read_region(index)
        return region[1] if region else None

    def discard(self, parallel_map: storage.ParallelMap = storage.SERIAL_MAP) -> None:
        """Delete the staging directory."""
        if parallel_map.core_count > 1 and self.region_count > _REGIONS_PER_DELETION:
            starts = range(0, self.region_count, _REGIONS_PER_DELETION)
            parallel_map(self._remove_regions, starts)  # By name: listing them would be serial.
        storage.remove_path(storage.get_staging_directory(self.output))

    def _remove_regions(self, start: int) -> None:
        indices = range(start, min(start + _REGIONS_PER_DELETION, self.region_count))
        with contextlib.suppress(FileNotFoundError):  # The task may run twice.
            storage.remove_files(self._directory, list(map(str, indices)))

    def __len__(self) -> int:
        return self.region_count

    def __getitem__(self, index: Any) -> Any:
        if not (region := self._read_region(range(self.region_count)[index])):
            raise OutputError(
                f"Staged region {index} of {self.output} is missing or damaged. "
                "Check that all workers share the output directory, and run the command again."
            )
        return region[0]

    @property
    def _directory(self) -> str:
        # One per key, because the tasks of a killed driver may still be writing on a cluster.
        return f"{storage.get_staging_directory(self.output)}/pieces/{self._key}"

    def _read_region(self, index: int) -> tuple[bytes, ErrorStatistics] | None:
        try:
            content = storage.read_bytes(f"{self._directory}/{index}")
        except FileNotFoundError:
            return None
        region: tuple[bytes, ErrorStatistics] | None = deserialize(content)
        return region
