"""The results of jobs that wrote into the directories of an input search."""

import contextlib
import posixpath
from collections.abc import Collection, Iterable, Iterator

from kmeans_dask.batch.inputs.collection import resolve_relative_names
from kmeans_dask.batch.inputs.roots import get_root_next_to_output
from kmeans_dask.batch.state.job_state import JobState, get_input_name, join_input_name
from kmeans_dask.batch.state.paths import STATE_DIRECTORY_NAME, DirectoryOutput, FileOutput, Output
from kmeans_dask.errors import OutputError
from kmeans_dask.io import storage
from kmeans_dask.io.output_signature import has_output_signature


def list_written_outputs(output: Output) -> set[str]:
    """Return the results of the job that writes `output`, including those it did not record."""
    if not (state := _load_state(output)):
        return set()
    return {path for key in state.input_states for path in _iter_written_outputs(state, key)}


def find_derived_outputs(
    locations: Collection[str], mtime_fingerprints: Iterable[int], exclude: str | None
) -> list[str]:
    """Return those of `locations` that another job than `exclude` made from one of the others.

    Two jobs that write into their input directory would otherwise process each other's results
    without end. An input is recognized by its location, or after a move by its size and date.
    """
    outputs = [
        output
        for output in _iter_enclosing_outputs(locations)
        if storage.resolve_path(output.path) != exclude
    ]
    fingerprints = set(mtime_fingerprints if outputs else ())
    derived_outputs: set[str] = set()
    for state in filter(None, map(_load_state, outputs)):
        moved_root = get_root_next_to_output(state)
        for key in state.input_states:
            moved_key = join_input_name(moved_root, get_input_name(key, state.header.root))
            record = state.read_result_record(key)
            is_moved = moved_key in locations or (
                record and record.mtime_fingerprint in fingerprints
            )
            band_files = resolve_relative_names(record.stack_files[:1] if record else (), key)
            if is_moved or any(path in locations for path in (key, *band_files)):
                derived_outputs.update(_iter_written_outputs(state, key))
    return sorted(filter(locations.__contains__, derived_outputs))


def _load_state(output: Output) -> JobState | None:
    with contextlib.suppress(OutputError, OSError):  # The job that owns the ledger reports it.
        return JobState.load(output)
    return None


def _iter_written_outputs(state: JobState, key: str) -> Iterator[str]:
    input_state = state.input_states[key]
    if path := state.get_output_path(input_state):
        yield path
    stem = posixpath.join(state.output.base_directory, input_state.stem or "")
    paths = (stem + suffix for suffix in input_state.list_intended_suffixes())
    yield from filter(has_output_signature, paths)


def _iter_enclosing_outputs(locations: Iterable[str]) -> Iterator[Output]:
    """Yield each output with a state directory that may be, or contain, one of `locations`."""
    parents = {
        location.rpartition("/")[0] or "/"
        for location in locations
        if not storage.is_http_url(location)
    }
    visited: set[str] = set()
    for directory in parents:
        with contextlib.suppress(OSError):
            yield from _iter_file_outputs(directory)
        while directory and not directory.endswith(":") and directory not in visited:
            visited.add(directory)
            with contextlib.suppress(OSError):
                if storage.exists(f"{directory}/{STATE_DIRECTORY_NAME}/state.json"):
                    yield DirectoryOutput(directory)
            directory = posixpath.dirname(directory)


def _iter_file_outputs(directory: str) -> Iterator[FileOutput]:
    for name in storage.list_names(directory):
        if name.endswith(STATE_DIRECTORY_NAME) and name != STATE_DIRECTORY_NAME:
            yield FileOutput(posixpath.join(directory, name[1 : -len(STATE_DIRECTORY_NAME)]))
