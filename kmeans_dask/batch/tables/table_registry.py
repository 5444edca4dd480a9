"""`tables.json` in the state directory: the tables that a job has written."""

import contextlib
import json
import posixpath

import msgspec

from kmeans_dask.batch.reports.manifest import compute_sha256
from kmeans_dask.batch.state.journal import encode_line
from kmeans_dask.batch.state.paths import Output, wrap_state_errors
from kmeans_dask.io import storage
from kmeans_dask.redaction import redact


class _Table(msgspec.Struct, frozen=True):
    name: str
    """The path, which is relative if the table is in the output's base directory."""
    sha256: str | None
    """None while the table is being written."""


class TableRegistry:
    """The latest table of each option. A table's content does not tell which job wrote it."""

    def __init__(self, output: Output) -> None:
        self._output, self._path = output, f"{output.state_directory}/tables.json"
        self._tables: dict[str, _Table] = {}
        # Without the registry, the job only loses its permission to replace the tables.
        with contextlib.suppress(OSError, ValueError):
            fields = json.loads(storage.read_bytes(self._path))
            self._tables = msgspec.convert(fields, dict[str, _Table])

    def has_table(self, option: str) -> bool:
        return option in self._tables

    def owns_table(self, option: str, location: str) -> bool:
        """Return whether the existing file at `location` is as the job last wrote it."""
        if not (table := self._tables.get(option)):
            return False
        if table.sha256 is None:
            return table.name == self._get_name(location)
        return table.sha256 == compute_sha256(location)

    def find_contained_table(self, option: str) -> str | None:
        """Return the job's unmodified table of `option`, if it is inside the output."""
        if not (table := self._tables.get(option)) or storage.is_url(table.name):
            return None
        location = posixpath.join(self._output.base_directory, table.name)
        is_contained = storage.is_relative_to(location, self._output.path)
        is_owned = is_contained and storage.exists(location) and self.owns_table(option, location)
        return location if is_owned else None

    def record_table(self, option: str, location: str, *, is_written: bool) -> None:
        """Record that the table at `location` is about to be written, or has been."""
        sha256 = compute_sha256(location) if is_written and storage.exists(location) else None
        self._tables[option] = _Table(self._get_name(location), sha256)
        with wrap_state_errors(self._output.state_directory):
            storage.write_bytes(self._path, encode_line(self._tables), durable=True)

    def _get_name(self, location: str) -> str:
        directory = self._output.base_directory
        is_inside = storage.is_relative_to(location, directory)
        return storage.get_relative_path(directory, location) if is_inside else redact(location)
