"""All that an output holds, including the results of inputs that are not part of this run."""

import functools
import itertools
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.plan import JobPlan
from kmeans_dask.batch.reports.manifest import ManifestRow, OutputStatus, compute_sha256
from kmeans_dask.batch.reports.summary import Summary
from kmeans_dask.batch.state.job_state import JobState
from kmeans_dask.batch.state.paths import DirectoryOutput, FileOutput
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.io import storage
from kmeans_dask.io.output_signature import has_output_signature


class _Entry(NamedTuple):
    outputs: list[str]
    """The input's results that exist. An interrupted change of format can leave two."""
    is_stale: bool
    is_orphaned: bool

    @property
    def output_status(self) -> OutputStatus:
        if not self.outputs:
            return None
        return "orphaned" if self.is_orphaned else "stale" if self.is_stale else None


class Inventory:
    """The inputs and results of `ledger`, after a run has processed its own inputs.

    The run has just checked its finished inputs, so only the others are looked up in storage.
    """

    def __init__(self, plan: JobPlan, ledger: Ledger) -> None:
        self._ledger = ledger
        own_files = {*plan.list_report_candidates(), *plan.get_table_paths().values()}
        ignored = plan.inputs.ignored
        self._ignored = {path: ignored[path] for path in ignored if path not in own_files}
        self._entries: dict[str, _Entry] = {}
        self._former_keys = set(ledger.iter_former_inputs())
        is_gone = ledger.missing_inputs.is_gone
        is_directory = isinstance(ledger.output, DirectoryOutput)
        for key, state in ledger.input_states.items():
            is_stale = state.status != "done" or state.generation != ledger.header.generation
            if key not in self._former_keys:
                if is_stale:
                    self._entries[key] = _Entry(list_existing_results(ledger, key), True, False)
            elif ledger.is_table_job:
                if not (is_stale or is_gone(key)):
                    self._entries[key] = _Entry([], False, False)
            elif is_directory:
                outputs, is_orphaned = list_existing_results(ledger, key), is_gone(key)
                if outputs or not (is_orphaned or state.status == "done"):
                    self._entries[key] = _Entry(outputs, is_stale, is_orphaned)

    @functools.cached_property
    def fingerprint(self) -> int:
        """A hash of what can change in storage without a change to the ledger or the inputs."""
        items = itertools.chain(self._entries.items(), self._ignored.items())
        return storage.compute_digest(sum(map(storage.compute_digest, items)))

    def add_to_summary(self, summary: Summary) -> None:
        """Set the ignored paths and the stale and orphaned results, and add earlier warnings."""
        summary.ignored = self._ignored
        summary.stale, summary.orphaned = (
            self._list_outputs("stale"),
            self._list_outputs("orphaned"),
        )
        for record in self._ledger.iter_latest_records(sorted(self._entries)):
            if record.warnings:
                summary.warnings[record.input] = list(record.warnings)

    def iter_records(self) -> Iterator[InputRecord]:
        """Yield the latest record of each input that exists or has a result, sorted by input."""
        return self._ledger.iter_latest_records(self._list_keys())

    def iter_manifest_rows(self) -> Iterator[ManifestRow]:
        """Yield a row for each result, and for each failed or omitted input without one."""
        for key in self._list_keys():
            record = next(self._ledger.iter_latest_records([key]), None)
            entry = self._entries.get(key)
            if entry and entry.outputs:
                for output in entry.outputs:
                    yield ManifestRow(
                        self._describe_result(key, output, record), entry.output_status
                    )
            elif record and record.output and not record.sha256:
                yield ManifestRow(self._describe_result(key, record.output, record))
            elif record:
                yield ManifestRow(record)

    def _list_outputs(self, status: OutputStatus) -> list[str]:
        entries = (entry for entry in self._entries.values() if entry.output_status == status)
        return sorted(output for entry in entries for output in entry.outputs)

    def _list_keys(self) -> list[str]:
        keys = self._ledger.input_states
        return sorted(key for key in keys if key not in self._former_keys or key in self._entries)

    def _describe_result(self, key: str, output: str, latest: InputRecord | None) -> InputRecord:
        """Return `latest`, or the record that wrote `output`, with that file's size and hash."""
        ledger = self._ledger
        result, state = ledger.read_result_record(key), ledger.input_states[key]
        record = latest or result or InputRecord(input=key, status="done")
        if result and result.sha256 and not (state.intents or state.is_invalidated):
            size, sha256 = result.bytes_out, result.sha256
        else:  # The file may be newer than its record, and version 1 has no checksum by default.
            size, sha256 = storage.get_total_size(output), compute_sha256(output)
        if not latest and sha256 != record.sha256:
            record = InputRecord(input=key, status="done")
        return msgspec.structs.replace(record, output=output, bytes_out=size, sha256=sha256)


def list_existing_results(state: JobState, key: str) -> list[str]:
    """Return the results of the input `key` that exist and that the job may replace."""
    input_state = state.input_states[key]
    path = state.get_output_path(input_state)
    is_marked = path and input_state.is_invalidated and storage.exists(path)
    recorded_output = path if is_marked else state.find_output(key)
    outputs = [recorded_output, *list_unrecorded_results(state, key)]
    return list(dict.fromkeys(filter(None, outputs)))


def list_unrecorded_results(state: JobState, key: str) -> list[str]:
    """Return the results that a run may have published for `key` just before it was killed."""
    return [
        path
        for path in list_intended_paths(state, key)
        if storage.exists(path)
        and has_output_signature(path)
        and (path == state.output.path or not storage.exists(FileOutput(path).state_directory))
    ]


def list_intended_paths(state: JobState, key: str) -> list[str]:
    """Return the paths at which runs have started to write a result of `key` since its last one."""
    input_state = state.input_states[key]
    stem = posixpath.join(state.output.base_directory, input_state.stem or "")
    return [stem + suffix for suffix in input_state.list_intended_suffixes()]
