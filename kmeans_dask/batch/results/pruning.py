"""Removal of the results whose input is gone."""

import contextlib
import os
import posixpath
from collections.abc import Callable
from typing import NamedTuple

from kmeans_dask.batch.inputs.collection import InputFile
from kmeans_dask.batch.inputs.parallel import map_input_files
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.reports.manifest import compute_sha256
from kmeans_dask.batch.results.inventory import list_intended_paths, list_unrecorded_results
from kmeans_dask.batch.state.job_state import remove_result
from kmeans_dask.batch.state.paths import DirectoryOutput, wrap_delete_errors
from kmeans_dask.execution.base import Runner
from kmeans_dask.io import storage


class PruningPlan(NamedTuple):
    """What `prune` does with the inputs that are gone."""

    outputs_by_key: dict[str, list[str]]
    """The inputs to forget, with their results to delete."""
    modified_outputs: list[str]
    """The results that are kept, because they differ from what the job wrote."""

    @property
    def outputs(self) -> list[str]:
        return sorted(output for outputs in self.outputs_by_key.values() for output in outputs)


def plan_pruning(ledger: Ledger, get_runner: Callable[[], Runner]) -> PruningPlan:
    """Find the results without an input, and compare them with their recorded hashes."""
    former_keys = ledger.iter_former_inputs() if isinstance(ledger.output, DirectoryOutput) else ()
    outputs_by_key: dict[str, list[str]] = {}
    candidates: dict[str, tuple[str, InputFile, str | None]] = {}
    modified_outputs = []
    for key in filter(ledger.will_prune, former_keys):
        outputs_by_key[key] = list_unrecorded_results(ledger, key)
        record = ledger.read_result_record(key)
        if not (record and record.output) or record.output in outputs_by_key[key]:
            continue
        if ledger.find_output(key):
            file = InputFile(record.output, record.bytes_out, 0)
            candidates[record.output] = key, file, record.sha256
        elif storage.exists(record.output):
            modified_outputs.append(record.output)
            del outputs_by_key[key]
    items = [(file, sha256) for _, file, sha256 in candidates.values()]
    for file, is_intact in map_input_files(_has_hash, items, get_runner()) if items else ():
        key = candidates[file.location][0]
        if is_intact:
            outputs_by_key[key].append(file.location)
        else:
            modified_outputs.append(file.location)
            del outputs_by_key[key]
    return PruningPlan(outputs_by_key, sorted(modified_outputs))


def prune_results(ledger: Ledger, plan: PruningPlan) -> None:
    """Delete the results of `plan` with their staged data, and the directories that they leave."""
    for key, outputs in plan.outputs_by_key.items():
        for path in list_intended_paths(ledger, key):
            with wrap_delete_errors(path):
                storage.remove_path(storage.get_staging_directory(path))
            if path in outputs:
                remove_result(path)
        ledger.remove_results([key])
    ledger.flush_journal()
    for directory in set(map(posixpath.dirname, plan.outputs)):
        with contextlib.suppress(OSError):  # The first non-empty directory ends the loop.
            while directory != ledger.output.path and not storage.is_url(directory):
                os.rmdir(directory)
                directory = posixpath.dirname(directory)


def _has_hash(file: InputFile, sha256: str | None, parallel_map: storage.ParallelMap) -> bool:
    """Return whether `file` has `sha256`. Version 1 may have recorded only the size."""
    return sha256 is None or compute_sha256(file.location, parallel_map) == sha256
