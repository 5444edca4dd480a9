"""Recognition of inputs whose fingerprint has changed while their content has not."""

import functools
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence

import msgspec

from kmeans_dask.batch.inputs.collection import InputCollection, InputFile
from kmeans_dask.batch.inputs.content import compute_input_digest, is_input_unchanged, should_hash
from kmeans_dask.batch.inputs.parallel import map_input_files
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.reports.manifest import compute_sha256
from kmeans_dask.batch.state.paths import DirectoryOutput
from kmeans_dask.batch.state.records import InputRecord, get_input_key
from kmeans_dask.errors import OutputError
from kmeans_dask.execution.base import Runner
from kmeans_dask.io import storage
from kmeans_dask.settings import Settings


def confirm_unchanged_inputs(
    ledger: Ledger, settings: Settings, get_runner: Callable[[], Runner], *, persist: bool = True
) -> None:
    """Record the new fingerprint of each input that was only copied, restored or touched.

    Raise `OutputError` if different content from another root would replace a result. Nothing
    is read, and `get_runner` is not called, if all fingerprints are as recorded.
    """
    candidates = _iter_candidates(ledger)
    if not (first_candidates := list(itertools.islice(candidates, 1))):
        return
    update_record = functools.partial(_update_record, ignore_labels=bool(settings.attach))
    items = itertools.chain(first_candidates, candidates)
    for input_file, record in map_input_files(update_record, items, get_runner()):
        state = ledger.input_states[key := get_input_key(input_file.location)]
        if record and state.is_finished(ledger.header.generation):
            ledger.confirm_record(record, persist=persist)
        elif not record and state.root_id != ledger.header.root_id:
            _check_result_replaceable(ledger, key, settings)
    ledger.flush_journal()


def compute_input_digests(inputs: InputCollection, runner: Runner) -> Sequence[int]:
    """Return the value of `InputRecord.input_digest` for each of `inputs`."""
    digests = array("Q", [0]) * len(inputs)
    items = ((input_file, None) for input_file in inputs if should_hash(input_file))
    for input_file, digest in map_input_files(_compute_digest, items, runner):
        digests[inputs.find_index(input_file.location) or 0] = digest
    return digests


def _compute_digest(input_file: InputFile, _: None, parallel_map: storage.ParallelMap) -> int:
    return compute_input_digest(input_file, parallel_map)


def _iter_candidates(ledger: Ledger) -> Iterator[tuple[InputFile, InputRecord]]:
    """Yield each input that must be compared with a record, and that record."""
    generation, root_id = ledger.header.generation, ledger.header.root_id
    for input_file in ledger.inputs:
        if not (state := ledger.input_states.get(key := get_input_key(input_file.location))):
            continue
        if state.is_finished(generation):
            if state.fingerprint != input_file.fingerprint or state.root_id != root_id:
                yield input_file, next(ledger.iter_latest_records([key]))
        elif state.root_id != root_id and (record := ledger.read_result_record(key)):
            # An input that fails may differ from that of its stale result, in any root.
            failure = next(ledger.iter_latest_records([key]), record)
            is_comparable = failure.input_digest and failure.bytes_in == input_file.size
            yield input_file, failure if is_comparable else record


def _update_record(
    input_file: InputFile,
    record: InputRecord,
    parallel_map: storage.ParallelMap,
    *,
    ignore_labels: bool,
) -> InputRecord | None:
    """Return `record` with the present fingerprints, or None if the input has changed."""
    if not is_input_unchanged(record, input_file, parallel_map, ignore_labels=ignore_labels):
        return None
    digest, sha256 = record.input_digest, record.sha256
    if not record.fingerprint:  # Version 1 has no input digest, and a checksum only with `report`.
        if should_hash(input_file):
            digest = compute_input_digest(input_file, parallel_map, ignore_labels=ignore_labels)
        if record.output and not sha256 and _has_recorded_size(record.output, record):
            sha256 = compute_sha256(record.output, parallel_map)
    return msgspec.structs.replace(
        record,
        fingerprint=input_file.fingerprint,
        mtime_fingerprint=input_file.mtime_fingerprint,
        input_digest=digest,
        sha256=sha256,
    )


def _has_recorded_size(output: str, record: InputRecord) -> bool:
    return storage.exists(output) and storage.get_total_size(output) == record.bytes_out


def _check_result_replaceable(ledger: Ledger, key: str, settings: Settings) -> None:
    is_directory_output = isinstance(ledger.output, DirectoryOutput)
    if (output := ledger.find_output(key)) and (is_directory_output or not settings.overwrite):
        advice = "Move that result" if is_directory_output else "Pass `overwrite=True`"
        raise OutputError(
            f"{output} is the result of a file in another directory, whose content differs from "
            f"that of {key}. {advice}, or choose another output."
        )
