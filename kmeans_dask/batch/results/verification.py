"""The `verify` command, which compares the results of a job with its ledger and its inputs."""

import functools
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from kmeans_dask.batch.inputs.collection import InputFile, resolve_relative_names
from kmeans_dask.batch.inputs.content import is_input_unchanged
from kmeans_dask.batch.inputs.dependencies import describe_file, describe_store
from kmeans_dask.batch.inputs.discovery import find_inputs
from kmeans_dask.batch.inputs.masks import add_mask_dependency
from kmeans_dask.batch.inputs.missing import is_input_missing
from kmeans_dask.batch.inputs.parallel import map_input_files
from kmeans_dask.batch.inputs.roots import get_root_next_to_output
from kmeans_dask.batch.inputs.scenes import describe_scene
from kmeans_dask.batch.inputs.sources import merge_stack_inputs
from kmeans_dask.batch.reports.manifest import compute_sha256
from kmeans_dask.batch.reports.verification_summary import Verification
from kmeans_dask.batch.results.inventory import list_unrecorded_results
from kmeans_dask.batch.state.job_state import JobState, get_input_name, join_input_name
from kmeans_dask.batch.state.lock import RunLock
from kmeans_dask.batch.state.paths import FileOutput, list_output_candidates
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.batch.state.status import is_job_running
from kmeans_dask.batch.tables.table_registry import TableRegistry
from kmeans_dask.errors import InputError, OutputError
from kmeans_dask.execution import open_runner
from kmeans_dask.execution.context import ProgressCallback, ignore_progress
from kmeans_dask.formatting import format_count
from kmeans_dask.io import storage
from kmeans_dask.settings import ExecutionOptions

logger = logging.getLogger("kmeans_dask")

type _Problem = Literal["changed", "missing", "stale", "orphaned", "unreadable", "unchecked"]


class _Check(NamedTuple):
    """One input and its result."""

    output: str
    source: str
    """The present location of the input."""
    record: InputRecord | None
    """The record that wrote `output`, or None if a killed run may have written it since."""
    is_stale: bool


def verify_output(
    output: str, options: ExecutionOptions, progress: ProgressCallback = ignore_progress
) -> Verification:
    """Check each result of the job that writes `output`, and mark changed ones in its ledger."""
    start_time, state = time.monotonic(), _load_state(output)
    check_result = functools.partial(
        _check_result,
        is_stack="stack" in state.header.settings,
        ignore_labels="attach" in state.header.settings,
    )
    outputs_by_problem = defaultdict[_Problem, set[str]](set)
    result_count = 0

    def iter_items() -> Iterator[tuple[InputFile, _Check]]:
        nonlocal result_count
        for check in _iter_checks(state):
            result_count += 1
            byte_count = check.record.bytes_in + check.record.bytes_out if check.record else 0
            yield InputFile(check.output, byte_count, 0), check

    with open_runner(options) as runner:
        runner.check_paths_visible([state.output.state_directory])
        outcomes = map_input_files(check_result, iter_items(), runner, name="verify")
        for done_count, (file, problems) in enumerate(outcomes, 1):
            for problem in problems:
                outputs_by_problem[problem].add(file.location)
            progress("Verifying", done_count, max(len(state.input_states), done_count), "files")
    notes = list(_iter_notes(state, len(outputs_by_problem["unchecked"])))
    if changed_outputs := outputs_by_problem["changed"]:
        try:
            _invalidate_outputs(state, changed_outputs)
        except OutputError as error:  # An archive may be read-only.
            notes.append(f"The changed results are not marked for the next run. {error}")
    if table_problem := _check_table_output(state):
        outputs_by_problem[table_problem].add(state.output.path)
    return Verification(
        output=state.output.path,
        results=min(result_count, 1) if isinstance(state.output, FileOutput) else result_count,
        changed=sorted(outputs_by_problem["changed"]),
        missing=sorted(outputs_by_problem["missing"]),
        stale=sorted(outputs_by_problem["stale"]),
        orphaned=sorted(outputs_by_problem["orphaned"]),
        unreadable=sorted(outputs_by_problem["unreadable"]),
        seconds=time.monotonic() - start_time,
        notes=notes,
    )


def _check_table_output(state: JobState) -> _Problem | None:
    """Return the problem of the table that `fit` writes with `per_image`, which has no record."""
    settings, path = state.header.settings, state.output.path
    if settings["command"] != "fit" or "per_image" not in settings:
        return None
    if not storage.exists(path):
        return "missing"
    return None if TableRegistry(state.output).owns_table("image_table", path) else "changed"


def _load_state(output: str) -> JobState:
    states = map(JobState.load, list_output_candidates(output))
    if not (state := next(filter(None, states), None)):
        raise OutputError(f"{output} has no ledger. Specify the output path of a job.")
    if is_job_running(output):
        raise OutputError(f"{output} is being written by a run. Verify it when that has ended.")
    return state


def _iter_checks(state: JobState) -> Iterator[_Check]:
    root = _find_present_root(state)
    for key, input_state in state.input_states.items():
        source = _relocate_input(state, key, root)
        if (original := state.get_original_location(key)) != key and is_input_missing(source):
            source = original  # The root is a partial copy.
        record = state.read_result_record(key)
        unrecorded_outputs = list_unrecorded_results(state, key)
        yield from (_Check(output, source, None, True) for output in unrecorded_outputs)
        if not record or record.output in unrecorded_outputs:
            continue
        is_current = input_state.generation == state.header.generation
        is_stale = not (is_current and input_state.status == "done")
        if record.output:
            yield _Check(record.output, source, record, is_stale)
        elif is_current:  # The palette file of `fit` belongs to one input, and depends on all.
            yield _Check(state.output.path, source, record, is_stale)


def _find_present_root(state: JobState) -> str:
    """Return the input root, which may have been moved or copied together with the output."""
    root = get_root_next_to_output(state)
    sources = (_relocate_input(state, key, root) for key in state.input_states)
    is_moved = root != state.header.root and not all(map(is_input_missing, sources))
    return root if is_moved else state.header.root


def _relocate_input(state: JobState, key: str, root: str) -> str:
    return join_input_name(root, get_input_name(key, state.header.root))


def _check_result(
    file: InputFile,
    check: _Check,
    parallel_map: storage.ParallelMap,
    *,
    is_stack: bool,
    ignore_labels: bool,
) -> list[_Problem]:
    """Return the problems of one result. This runs on a worker."""
    try:
        problems = _check_output(check.record, parallel_map) if check.record else []
        if "missing" in problems:
            return problems
        if is_input_missing(check.source):
            return [*problems, "orphaned"]
        if "changed" in problems:
            return problems
        if check.is_stale or not check.record:
            return [*problems, "stale"]
        input_file = _describe_input(check.source, check.record, is_stack, ignore_labels)
        if not input_file:
            return [*problems, "unchecked"]
        if check.record.mask_file:
            (mask,) = resolve_relative_names([check.record.mask_file], check.source)
            input_file, _ = add_mask_dependency(input_file, mask)
        if is_input_unchanged(check.record, input_file, parallel_map, ignore_labels=ignore_labels):
            return problems
    except InputError:  # A band of a stack is gone.
        return ["orphaned"]
    except OSError as error:
        logger.debug("Cannot verify %s: %s", file.location, error)
        return ["unreadable"]
    return [*problems, "stale"]


def _check_output(record: InputRecord, parallel_map: storage.ParallelMap) -> list[_Problem]:
    if not record.output:
        return []
    if not storage.stat_path(record.output):
        return ["missing"]
    if record.sha256:
        return [] if compute_sha256(record.output, parallel_map) == record.sha256 else ["changed"]
    has_size = storage.get_total_size(record.output, parallel_map) == record.bytes_out
    return ["unchecked" if has_size else "changed"]


def _describe_input(
    location: str, record: InputRecord, is_stack: bool, ignore_labels: bool
) -> InputFile | None:
    """Return the input as it is now, or None if the ledger does not suffice to access it."""
    if paths := resolve_relative_names(record.stack_files, location):
        files = find_inputs(paths)
        if is_stack:
            return merge_stack_inputs(files, paths)[0]
        return describe_scene(location, list(files))
    if is_stack:
        return None
    is_http = storage.is_http_url(location)
    try:
        entry = None if is_http and "#" in location else storage.stat_path(location)
    except OSError:
        if is_http:  # The ledger stores a URL without its credentials.
            return None
        raise
    if entry and entry.is_directory:
        return describe_store(location, ignore_labels=ignore_labels)
    return entry and describe_file(entry)


def _iter_notes(state: JobState, unchecked_count: int) -> Iterator[str]:
    if unchecked_count:
        yield (
            f"{format_count(unchecked_count, 'result was', 'results were')} checked only in part, "
            "because the ledger has no hash or cannot locate the input."
        )
    unfinished_count = sum(
        input_state.status in ("pending", "failed") and input_state.result_offset < 0
        for input_state in state.input_states.values()
    )
    if unfinished_count:
        inputs = format_count(unfinished_count, "input has", "inputs have")
        yield f"{inputs} no recorded result, after a failure or an interruption."


def _invalidate_outputs(verified_state: JobState, outputs: set[str]) -> None:
    """Mark `outputs` for the next run, unless a run has replaced them during the verification."""
    records = {
        result.input: result.record
        for result in verified_state.iter_results()
        if result.output in outputs and not verified_state.input_states[result.input].is_invalidated
    }
    if not records:
        return
    with RunLock(verified_state.output) as lock:
        lock.stop_event.set()  # `status` must not show the job as finished.
        if state := JobState.load(verified_state.output):
            with state:
                state.invalidate_results(
                    [
                        key
                        for key, record in records.items()
                        if key in state.input_states and state.read_result_record(key) == record
                    ]
                )
            input_states = state.input_states.values()
            done_count = sum(entry.is_finished(state.header.generation) for entry in input_states)
            lock.set_progress("Inputs", done_count, len(input_states))
