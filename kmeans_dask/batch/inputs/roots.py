"""Recognition of a ledger's input root after it was moved, copied or restored elsewhere."""

import os
import posixpath
from collections.abc import Iterator

import msgspec

from kmeans_dask.batch.inputs.collection import InputCollection, InputFile
from kmeans_dask.batch.inputs.content import is_input_unchanged
from kmeans_dask.batch.state.header import LedgerHeader, compute_root_id
from kmeans_dask.batch.state.job_state import JobState, get_input_name, join_input_name
from kmeans_dask.batch.state.records import InputRecord, get_input_key
from kmeans_dask.io import storage


def find_relocated_root(
    state: JobState, inputs: InputCollection, *, ignore_labels: bool = False
) -> LedgerHeader | None:
    """Return the header of `state` with the root under which `inputs` are its own, if any.

    That root contains `inputs`, and one of them has the recorded name and content. It keeps its
    `root_id` if it is the same directory, or if it was copied together with the output.
    """
    header = state.header
    for root in _iter_ancestors(inputs.root) if header.root else ():
        if storage.resolve_path(root) == storage.resolve_path(header.root):
            return msgspec.structs.replace(header, root=root)
        pairs = _iter_recorded_inputs(state, inputs, root)
        if any(is_input_unchanged(*pair, ignore_labels=ignore_labels) for pair in pairs):
            is_same = root == get_root_next_to_output(state) or _is_renamed(state, inputs, root)
            root_id = header.root_id if is_same else compute_root_id(root)
            return msgspec.structs.replace(header, root=root, root_id=root_id)
    return None


def get_root_next_to_output(state: JobState) -> str:
    """Return where the root is if it has moved together with the output."""
    header, directory = state.header, state.output.base_directory
    paths = (header.root, header.base_directory, directory)
    if not all(map(posixpath.isabs, paths)):
        return header.root
    relative_root = posixpath.relpath(header.root, header.base_directory)
    return posixpath.normpath(posixpath.join(directory, relative_root))


def _is_renamed(state: JobState, inputs: InputCollection, root: str) -> bool:
    """Return whether the files under `root` are the recorded ones, and not copies or links."""
    return any(
        not storage.is_url(file.location)
        and not os.path.lexists(record.input)
        and (
            record.fingerprint == file.fingerprint
            if record.fingerprint
            else record.mtime_fingerprint == file.mtime_fingerprint
        )
        for record, file in _iter_recorded_inputs(state, inputs, root)
    )


def _iter_recorded_inputs(
    state: JobState, inputs: InputCollection, root: str
) -> Iterator[tuple[InputRecord, InputFile]]:
    """Yield each input whose name relative to `root` has a result, with that result's record."""
    for input_file in inputs:
        name = get_input_name(get_input_key(input_file.location), root)
        key = join_input_name(state.header.root, name)
        if key in state.input_states and (record := state.read_result_record(key)):
            yield record, input_file


def _iter_ancestors(directory: str) -> Iterator[str]:
    while directory and not directory.endswith(":"):
        yield directory
        directory = "" if directory == "/" else posixpath.dirname(directory)
