"""The stored state of an output: what each input's journal entries say about its result."""

import contextlib
import posixpath
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import msgspec

from kmeans_dask.batch.state.header import (
    STATE_VERSION,
    LedgerHeader,
    read_header,
    write_header,
)
from kmeans_dask.batch.state.journal import JournalWriter, decode_line, encode_line, read_entries
from kmeans_dask.batch.state.paths import FileOutput, Output, wrap_delete_errors, wrap_state_errors
from kmeans_dask.batch.state.records import (
    InputRecord,
    InputState,
    Invalidation,
    JournalEntry,
    Removal,
    SegmentHeader,
    WriteIntent,
    get_input_key,
)
from kmeans_dask.errors import OutputError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.base_writer import remove_gdal_sidecars

FINISHED_BLOB = "finished"
"""A marker that a run saves when it completes. Any later change to the ledger deletes it."""
_MAX_IN_MEMORY_SPOOL_BYTES = 1 << 20


class RecordedResult(NamedTuple):
    """A result that the job wrote."""

    input: str
    output: str
    record: InputRecord
    """The record of the run that wrote `output`."""
    is_stale: bool
    """Whether a later run found that `output` must be replaced, and has not replaced it."""


class JobState:
    """The replayed journal of `output`. Writing requires the `RunLock` and a `with` block.

    A key is an input's absolute location under the current root, without credentials. Records
    are spooled to a temporary file, so that memory holds only an `InputState` for each input.
    """

    def __init__(self, output: Output, header: LedgerHeader) -> None:
        self.output, self.header = output, header
        self.input_states: dict[str, InputState] = {}
        """The state by key, including the inputs of earlier runs."""
        self._stored_header: LedgerHeader | None = None
        self._roots_by_id: dict[int, str] = {}
        self._is_file_output = isinstance(output, FileOutput)
        self._base_directory = output.base_directory
        self._path_prefix = posixpath.join(output.base_directory, "")
        self._journal_directory = f"{output.state_directory}/journal"
        self._journal: JournalWriter | None = None
        self._spool = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_SPOOL_BYTES)  # noqa: SIM115
        self._spool_size, self._is_spool_at_end = 0, True
        weakref.finalize(self, self._spool.close)

    @staticmethod
    def load(output: Output) -> JobState | None:
        """Read the ledger of `output`, if it has one. Raise `OutputError` if it is damaged."""
        if not (header := read_header(output)):
            return None
        state = JobState(output, header)
        state._stored_header = header
        state._replay_journal()
        return state

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.suppress(*([OutputError] if error else [])):
            self._close_journal()

    def get_input_state(self, location: str) -> InputState | None:
        return self.input_states.get(get_input_key(location))

    def get_original_location(self, key: str) -> str:
        """Return `key` under the root in which its result was last known to have its input."""
        header, root_id = self.header, self.input_states[key].root_id
        root = header.root if root_id == header.root_id else self._roots_by_id.get(root_id)
        return join_input_name(root, get_input_name(key, header.root)) if root else key

    def get_output_path(self, state: InputState) -> str | None:
        """Return the location of the last recorded result, whether or not it exists."""
        return None if state.suffix is None else f"{self._path_prefix}{state.stem}{state.suffix}"

    def find_output(self, input_location: str) -> str | None:
        """Return the location of the input's last recorded result, if it has the recorded size."""
        state = self.get_input_state(input_location)
        return self._find_unmodified_output(state) if state else None

    def read_result_record(self, key: str) -> InputRecord | None:
        """Return the last 'done' record of an input, from any generation."""
        return self._read_record(key, self.input_states[key].result_offset)

    def iter_latest_records(self, keys: Iterable[str]) -> Iterator[InputRecord]:
        """Yield the record of each of `keys` whose last entry is a record of this generation."""
        for key in keys:
            state = self.input_states.get(key)
            if not state or state.generation != self.header.generation:
                continue
            if record := self._read_record(key, state.record_offset):
                yield record

    def iter_results(self) -> Iterator[RecordedResult]:
        """Yield every recorded result in the order of the inputs, without accessing it."""
        for key in sorted(self.input_states):
            state, record = self.input_states[key], self.read_result_record(key)
            if record and record.output:
                is_current = state.status == "done" and state.generation == self.header.generation
                yield RecordedResult(key, record.output, record, is_stale=not is_current)

    def invalidate_results(self, keys: Iterable[str]) -> None:
        """Make the next run process the inputs `keys` again, and replace their results."""
        self._append_entries(map(Invalidation, keys))

    def remove_results(self, keys: Iterable[str]) -> None:
        """Delete the unmodified results of the inputs `keys`, and forget those inputs."""
        self._open_journal()
        for key in list(keys):
            if output := self.find_output(key):
                remove_result(output)
            self._append_entries([Removal(key)], [output] if output else [])

    def _replay_journal(self) -> None:
        self.input_states = {}
        header, version_1_roots = self.header, set()
        for segment, entry, line in read_entries(self._journal_directory):
            name, root_id = entry.input, segment.root_id
            if root_id is None:
                version_1_roots.add(segment.root)
                name = header.version_1_aliases.get(name, name)
                name, root_id = (
                    get_input_name(name, header.version_1_root),
                    header.version_1_root_id,
                )
            self._roots_by_id[root_id] = segment.root if segment.root_id else header.version_1_root
            key = join_input_name(header.root, name)
            self._apply_entry(key, entry, line, segment.generation, root_id)
        if len(version_1_roots) > 1:
            self._drop_superseded_states()

    def _drop_superseded_states(self) -> None:
        """Keep the newest key of each stem. Version 1 recorded a moved input under a new key."""
        states = self.input_states
        keys = sorted(states, key=lambda key: states[key].result_offset)
        owners = {states[key].stem: key for key in keys}
        self.input_states = {
            key: state
            for key, state in states.items()
            if state.stem is None or owners[state.stem] == key
        }

    def _apply_entry(
        self, key: str, entry: JournalEntry, line: bytes, generation: int, root_id: int
    ) -> None:
        if isinstance(entry, Removal):
            self.input_states.pop(key, None)
            return
        state = self.input_states.get(key)
        if self._is_file_output and isinstance(entry, WriteIntent):
            self.input_states = {key: state} if state else {}  # Earlier inputs no longer count.
        if not state:
            state = self.input_states[self._intern_key(key)] = InputState()
        state.apply_entry(entry, generation, root_id, self._spool_size)
        if isinstance(entry, InputRecord):
            if not self._is_spool_at_end:
                self._spool.seek(self._spool_size)
            self._spool_size += self._spool.write(line)
            self._is_spool_at_end = True

    def _intern_key(self, key: str) -> str:
        """Return a string equal to `key` that is already in memory, if there is one."""
        return key

    def _read_record(self, key: str, offset: int) -> InputRecord | None:
        if offset < 0:
            return None
        self._is_spool_at_end = False
        self._spool.seek(offset)
        record = decode_line(self._spool.readline())
        assert isinstance(record, InputRecord)
        output = record.output and self._path_prefix + record.output
        return msgspec.structs.replace(record, input=key, output=output)

    def _append_entries(self, entries: Iterable[JournalEntry], outputs: Iterable[str] = ()) -> None:
        """Apply `entries`, which hold keys, and persist them once `outputs` are on the disk."""
        journal = self._open_journal()
        journal.append(self._apply_new_entries(entries), outputs)

    def _apply_new_entries(self, entries: Iterable[JournalEntry]) -> list[bytes]:
        """Apply `entries`, which hold keys, and return their lines for the journal."""
        header, lines = self.header, []
        for entry in entries:
            name = get_input_name(entry.input, header.root)
            lines.append(line := encode_line(msgspec.structs.replace(entry, input=name)))
            self._apply_entry(entry.input, entry, line, header.generation, header.root_id)
        return lines

    def _open_journal(self) -> JournalWriter:
        """Return the journal. The first call writes `state.json`."""
        if not self._journal:
            with wrap_state_errors(self.output.state_directory):
                self._write_header()
            header = self.header
            segment_header = SegmentHeader(header.generation, header.root, header.root_id)
            self._journal = JournalWriter(self._journal_directory, segment_header)
        return self._journal

    def _close_journal(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            journal.close()

    def _write_header(self) -> None:
        stored_header, directory = self._stored_header, self.output.state_directory
        header = self.header = msgspec.structs.replace(self.header, version=STATE_VERSION)
        if not stored_header:
            self._remove_state_files("journal", "blobs")
        if stored_header != header:
            write_header(self.output, header)
        if not stored_header:
            storage.sync_path(posixpath.dirname(directory))
        elif stored_header.generation != header.generation:
            self._remove_state_files("blobs")
        elif storage.exists(marker := f"{directory}/blobs/{FINISHED_BLOB}"):
            storage.remove_path(marker)
            storage.sync_path(f"{directory}/blobs")
        self._stored_header = header

    def _find_unmodified_output(self, state: InputState) -> str | None:
        path = self.get_output_path(state)
        return path if path and self._get_stored_size(path) == state.size else None

    def _get_stored_size(self, location: str) -> int | None:
        file = storage.stat_path(location)
        return file and storage.compute_size(file)

    def _remove_state_files(self, *names: str) -> None:
        for name in names:
            storage.remove_path(f"{self.output.state_directory}/{name}")


def remove_result(output: str) -> None:
    """Delete `output` and the files in which GDAL describes it."""
    with wrap_delete_errors(output):
        storage.remove_path(output)
        remove_gdal_sidecars(output)


def get_input_name(key: str, root: str) -> str:
    """Return `key` as the journal stores it: relative to `root`, or unchanged outside it."""
    if root and key.startswith(prefix := root.rstrip("/") + "/"):
        return key[len(prefix) :].lstrip("/")
    return "" if key == root else key


def join_input_name(root: str, name: str) -> str:
    """Return the key of the input that the journal calls `name`."""
    if name.startswith("/") or storage.is_url(name):
        return name
    return f"{root.rstrip('/')}/{name}" if name else root
