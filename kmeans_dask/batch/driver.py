"""The driver, which runs a job to completion or resumes it from its ledger."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Iterator, Sequence

import msgspec

from kmeans_dask.batch.auxiliary_outputs import (
    enable_existing_outputs,
    find_report_paths,
    list_auxiliary_outputs,
    write_auxiliary_outputs,
)
from kmeans_dask.batch.freshness import compute_input_digests, confirm_unchanged_inputs
from kmeans_dask.batch.inputs.collection import InputFile, list_relative_names
from kmeans_dask.batch.inputs.content import compute_input_digest, should_hash
from kmeans_dask.batch.job import Job
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.output_paths import OutputPaths
from kmeans_dask.batch.pending import list_pending_indices
from kmeans_dask.batch.plan import JobPlan, ResolvedSettings
from kmeans_dask.batch.reports.dry_run_summary import DryRun
from kmeans_dask.batch.reports.manifest import compute_sha256
from kmeans_dask.batch.reports.statistics import RunStatistics
from kmeans_dask.batch.reports.summary import Summary
from kmeans_dask.batch.results.inventory import Inventory
from kmeans_dask.batch.results.plate_labels import consolidate_plate_labels
from kmeans_dask.batch.results.pruning import plan_pruning, prune_results
from kmeans_dask.batch.results.timestamps import copy_modification_times
from kmeans_dask.batch.shared_palette import SharedPalette, compute_fit_key
from kmeans_dask.batch.state.job_state import FINISHED_BLOB, remove_result
from kmeans_dask.batch.state.lock import RunLock
from kmeans_dask.batch.state.paths import AttachedOutput, FileOutput, wrap_delete_errors
from kmeans_dask.batch.state.records import InputRecord, get_input_key
from kmeans_dask.batch.state.stop_request import StopInterrupt, acquire_stoppable_lock
from kmeans_dask.batch.validation import make_input_predicate
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.errors import InputError, KMeansDaskError
from kmeans_dask.execution import open_runner, should_use_processes
from kmeans_dask.execution.base import Runner
from kmeans_dask.execution.context import ExecutionContext, ProgressCallback, ignore_progress
from kmeans_dask.formatting import escape_unprintable, format_count
from kmeans_dask.io import storage
from kmeans_dask.io.palettes.files import save_palette
from kmeans_dask.io.sources import list_source_files
from kmeans_dask.io.storage import cache_remote_files, compute_digest, stat_path
from kmeans_dask.redaction import redact

logger = logging.getLogger("kmeans_dask")


@cache_remote_files()
def run_job(
    job: Job,
    progress: ProgressCallback = ignore_progress,
    resolved_settings: ResolvedSettings | None = None,
) -> Summary | DryRun:
    """Plan `job` and run it in this process, or only estimate it if `dry_run` is set.

    If the job has a single input, its failure raises. Otherwise the summary lists the failures.
    """
    plan = JobPlan.from_job(job, resolved_settings)
    if plan.settings.dry_run:
        from kmeans_dask.batch.dry_run import perform_dry_run

        return perform_dry_run(plan, progress)
    with acquire_stoppable_lock(plan.output) as lock:
        return run_locked_job(plan, lock, progress)


def run_locked_job(
    plan: JobPlan, lock: RunLock, progress: ProgressCallback, runner: Runner | None = None
) -> Summary:
    """Run `plan` under `lock`. Without a `runner`, one is opened if there is pending work."""
    plan = enable_existing_outputs(plan)
    with plan.open_ledger() as ledger:
        return _JobDriver(plan, ledger, lock, progress, runner).run()


class _JobDriver:
    """The state of one run. It imports the engine lazily, so a finished job returns quickly."""

    def __init__(
        self,
        plan: JobPlan,
        ledger: Ledger,
        lock: RunLock,
        progress: ProgressCallback,
        runner: Runner | None,
    ) -> None:
        self._plan, self._ledger, self._lock, self._progress_callback = plan, ledger, lock, progress
        self._blob_store = ledger.blob_store
        self._output_paths = OutputPaths(ledger)
        self._summary = Summary(command=plan.command, output=plan.output.path)
        self._statistics = RunStatistics()
        self._shared_palette = SharedPalette(ledger)
        self._palette = plan.resolved_settings.palette
        self._runner, self._exit_stack = runner, contextlib.ExitStack()
        self._is_runner_checked, self._unfitted_count = False, 0
        self._is_input = make_input_predicate(plan.inputs, plan.settings)

    def run(self) -> Summary:
        start_time, plan, summary = time.monotonic(), self._plan, self._summary
        with self._exit_stack:
            confirm_unchanged_inputs(self._ledger, plan.settings, self._get_runner)
            self._ledger.save_relocated_root()
            if plan.saves_palette:
                self._palette = self._shared_palette.load_palette(overwrite=plan.settings.overwrite)
                self._discard_incomplete_palette()
            self._process_pending_inputs()
            if plan.saves_palette and self._discard_incomplete_palette():
                self._process_pending_inputs()
            if plan.settings.prune:
                pruning_plan = plan_pruning(self._ledger, self._get_runner)
                prune_results(self._ledger, pruning_plan)
                summary.pruned = pruning_plan.outputs
        self._lock.set_progress("Summarizing", 0)
        summary.notes += self._output_paths.get_notes()
        summary.notes += self._list_palette_notes()
        summary.palette = self._palette
        is_palette_given = bool(plan.resolved_settings.palette)
        summary.set_statistics(self._statistics, plan.settings, is_palette_given=is_palette_given)
        if legend := plan.resolved_settings.legend:
            summary.class_names = legend.names
            summary.centers = legend.merge_centers(self._palette) if self._palette else None
        elif self._palette:
            summary.centers = self._palette.get_output_values(plan.command, plan.settings.paint)
        summary.seconds = time.monotonic() - start_time
        self._finalize_job()
        self._lock.set_progress("Inputs", len(plan.inputs), len(plan.inputs))
        return summary

    def _process_pending_inputs(self) -> None:
        plan = self._plan
        indices = list_pending_indices(plan, self._ledger, self._output_paths)
        self._summary.done, self._summary.skipped = 0, len(plan.inputs) - len(indices)
        # New records are added as they arrive, so that little remains to do after the last task.
        finished_records = self._ledger.iter_records(excluded_indices=indices)
        self._statistics = RunStatistics(finished_records, plan.settings.target_psnr)
        if not indices:
            return
        context = ExecutionContext(self._get_runner(), self._report_progress, self._blob_store)
        if plan.writes_palette_file:
            self._write_palette_file(context)
        else:
            self._write_images(indices, context)
        self._ledger.end_writing()

    def _discard_incomplete_palette(self) -> bool:
        """Start again if a transient fault kept an input out of the fit. Return whether it did."""
        ledger = self._ledger
        if not self._shared_palette.has_recovered_input():
            return False
        if any(map(ledger.find_output, ledger.list_omitted_inputs())):
            return False  # Only a run on all inputs can replace the palette.
        logger.info("An input that the fit could not read is readable now. Fitting again.")
        ledger.start_generation()
        self._palette, self._unfitted_count = None, 0
        return True

    def _list_palette_notes(self) -> Iterator[str]:
        if self._plan.saves_palette and self._shared_palette.has_recovered_input():
            yield (
                "The saved shared palette lacks an input that could not be read during its fit. "
                "Run the job on all its inputs to fit the palette again."
            )
        elif self._unfitted_count:
            yield (
                f"{format_count(self._unfitted_count, 'file')} used the saved shared palette "
                "without being part of its fit. Run again with `overwrite=True` to fit a new "
                "palette."
            )

    @functools.cached_property
    def _isolate_decoding(self) -> bool:
        # A file that crashed the previous run or one of its workers would crash this run too.
        inputs = self._plan.inputs
        may_crash = self._lock.previous_run_crashed or any(map(self._ledger.has_failed, inputs))
        return may_crash and len(inputs) > 1

    def _get_runner(self) -> Runner:
        """Return the runner, which is opened only once there is work for it."""
        if not self._runner:
            self._runner = self._exit_stack.enter_context(self._open_runner())
        if not self._is_runner_checked:
            self._runner.check_paths_visible(self._plan.get_shared_paths())
            self._is_runner_checked = True
        return self._runner

    def _open_runner(self) -> contextlib.AbstractContextManager[Runner]:
        plan = self._plan
        use_processes = should_use_processes(plan.sources, self._isolate_decoding)
        is_local_output = not storage.is_url(plan.output.path)
        return open_runner(plan.settings, use_processes=use_processes and is_local_output)

    def _report_progress(self, stage: str, done: int, total: int | None, unit: str) -> None:
        # Python discards the asynchronous exception if it is raised inside a destructor.
        if self._lock.stop_event.is_set():
            raise StopInterrupt
        self._lock.set_progress(stage, done, total, unit)
        self._progress_callback(stage, done, total, unit)

    def _fit_shared_palette(self, context: ExecutionContext) -> dict[int, str]:
        """Fit and save the palette. Return the error message of each excluded input, by index."""
        from kmeans_dask.batch.image_processor import wrap_with_progress
        from kmeans_dask.engine.fit import fit_sources
        from kmeans_dask.engine.sources import Source, SourceReader

        plan = self._plan
        reader = SourceReader(plan.settings, plan.command)
        sources: Sequence[Source] = plan.sources
        if len(sources) == 1 and context.runner.is_local:
            sources = [wrap_with_progress(reader.open_pages(sources[0]), "Fitting", context)]
        initial_palette = plan.resolved_settings.initial_palette
        self._palette, failures = fit_sources(
            sources, reader, context, initial_palette, compute_fit_key(self._ledger)
        )
        if plan.saves_palette:
            self._shared_palette.save_palette(self._palette, failures)
        return failures

    def _write_palette_file(self, context: ExecutionContext) -> None:
        """Run the `fit` command. The first valid input's record owns the palette file."""
        inputs, output_path = self._plan.inputs, self._plan.output.path
        digests = compute_input_digests(inputs, context.runner)
        failures = self._fit_shared_palette(context)
        assert self._palette
        owner_index = next(index for index in range(len(inputs)) if index not in failures)
        self._ledger.record_write_intents([(inputs[owner_index], output_path)])
        self._lock.issue_lease().check_is_held()
        save_palette(self._palette, output_path)
        for index, input_file in enumerate(inputs):
            message = failures.get(index)
            record = input_file.make_record("done" if message is None else "failed", message)
            record = msgspec.structs.replace(record, input_digest=digests[index])
            if index == owner_index:
                record = _add_fit_statistics(record, self._palette, output_path)
            self._add_record(record)

    def _write_images(self, indices: list[int], context: ExecutionContext) -> None:
        """Label the inputs at `indices`, and write their results if the command has any."""
        from kmeans_dask.batch.batching import process_inputs
        from kmeans_dask.batch.image_processor import ImageProcessor
        from kmeans_dask.batch.worker import BatchWorker, WorkItem

        plan, ledger, inputs = self._plan, self._ledger, self._plan.inputs
        failures = {
            inputs.find_index(location) or 0: message
            for location, message in inputs.listing_errors.items()
        }
        is_palette_fitted = not plan.resolved_settings.palette
        reuses_saved_palette = is_palette_fitted and self._palette is not None
        processor = ImageProcessor(
            plan.command,
            plan.settings,
            self._palette,
            plan.resolved_settings.initial_palette,
            is_file_output=plan.is_file_output,
            is_palette_fitted=is_palette_fitted,
            lease=self._lock.issue_lease(),
            legend=plan.resolved_settings.legend,
        )
        if ledger.is_new_generation and not plan.is_file_output and ledger.has_outputs():
            # An option that fails for every input must not make the results stale.
            processor.check_any_source_supported(plan.sources)
        if not self._palette and plan.has_shared_palette and len(inputs) > 1:
            failures = self._fit_shared_palette(context) | failures
            processor = dataclasses.replace(processor, palette=self._palette)
        for index, message in failures.items():
            self._add_record(inputs[index].make_record("failed", message))
        indices = [index for index in indices if index not in failures]
        settings_digest = compute_digest(sorted(ledger.header.settings.items()))

        def record_write_intents(items: Sequence[WorkItem]) -> None:
            ledger.record_write_intents((item.input_file, item.target) for item in items)

        def make_item(index: int) -> WorkItem:
            file = inputs[index]
            max_bytes = self._get_size_limit(file) if plan.settings.skip_if_larger else None
            return WorkItem(
                file, plan.get_source(file), self._output_paths.get_stem(file), max_bytes
            )

        done_count = len(inputs) - len(indices)
        self._report_file_progress(done_count)
        for result in process_inputs(
            BatchWorker(processor, len(inputs), settings_digest),
            map(make_item, indices),
            len(indices),
            record_write_intents,
            context,
            isolate_decoding=self._isolate_decoding,
        ):
            if result.palette and not self._palette and plan.has_shared_palette:
                self._palette = result.palette
                if plan.saves_palette:
                    self._shared_palette.save_palette(result.palette)
            if result.traceback_text:
                logger.debug("%s", result.traceback_text)
            self._add_record(result.record, result.error_type)
            done_count += 1
            self._report_file_progress(done_count)
        if reuses_saved_palette:
            written_inputs = itertools.filterfalse(
                ledger.has_failed, map(inputs.__getitem__, indices)
            )
            self._unfitted_count = self._shared_palette.count_unfitted_inputs(written_inputs)

    def _get_size_limit(self, input_file: InputFile) -> int:
        """Return the limit of `skip_if_larger`. An unchanged input may reproduce its result."""
        ledger, key = self._ledger, get_input_key(input_file.location)
        result = ledger.read_result_record(key) if key in ledger.input_states else None
        if result and result.fingerprint == input_file.fingerprint and ledger.find_output(key):
            return max(input_file.size, result.bytes_out)
        return input_file.size

    def _report_file_progress(self, done_count: int) -> None:
        if (input_count := len(self._plan.inputs)) > 1:  # A single input reports its pixels.
            self._report_progress("Writing", done_count, input_count, "files")

    def _add_record(
        self, record: InputRecord, error_type: type[KMeansDaskError] = InputError
    ) -> None:
        """Add `record` to the ledger and the summary. The failure of a single input raises."""
        inputs, location = self._plan.inputs, record.input
        if stack := inputs.stacks.get(location):
            names = list_relative_names(list_source_files(stack), location)
            record = msgspec.structs.replace(record, stack_files=names)
        if mask := inputs.masks.get(location):
            (name,) = list_relative_names([mask], location)
            record = msgspec.structs.replace(record, mask_file=name)
        if record.output and self._ledger.may_have_superseded_files(record):
            self._remove_superseded_files(record, record.output)
        elif record.status != "done" and (stale_output := self._ledger.find_output(location)):
            # Exit status 0 promises that no result is stale, so an omitted output fails here.
            cause = record.cause or f"{location} gives a larger output, which is omitted."
            record = msgspec.structs.replace(
                record,
                status="failed",
                cause=f"{cause} The previous output is kept, and is stale: {redact(stale_output)}",
                input_digest=self._hash_failed_input(location),
            )
        self._ledger.add_record(record)
        self._statistics.add_record(record)
        self._summary.done += record.status == "done"
        self._summary.skipped += record.status == "larger"
        if record.status == "failed":
            message = record.cause or ""
            if self._plan.inputs.is_single_input:
                raise error_type(message)
            self._lock.record_failure(record.input, message)
            logger.warning("Failed: %s", escape_unprintable(redact(message)))

    def _hash_failed_input(self, location: str) -> int:
        """Return the digest by which a copy of the root is recognized despite a stale result."""
        inputs = self._plan.inputs
        input_file = inputs[inputs.find_index(location) or 0]
        is_needed = should_hash(input_file) and not self._plan.is_file_output
        return compute_input_digest(input_file) if is_needed else 0

    def _remove_superseded_files(self, record: InputRecord, output: str) -> None:
        """Delete the input's staged data and its results in other formats than `output`."""
        with wrap_delete_errors(f"the earlier versions of {output}"):
            self._ledger.remove_staged_data(record.input)
        for path in self._ledger.list_superseded_outputs(record):
            has_own_ledger = storage.exists(FileOutput(path).state_directory)
            if not (self._is_input(path) or has_own_ledger):
                storage.sync_paths([output])
                remove_result(path)

    def _finalize_job(self) -> None:
        """Account for the whole output, and write the auxiliary outputs if anything has changed."""
        plan, summary = self._plan, self._summary
        inventory = Inventory(plan, self._ledger)
        inventory.add_to_summary(summary)
        if plan.settings.keep_times and (undated := copy_modification_times(plan, self._ledger)):
            summary.notes.append(
                f"`keep_times` found no modification time for "
                f"{format_count(len(undated), 'input')}, such as {redact(undated[0])}."
            )
        if self._blob_store.load(FINISHED_BLOB) != _compute_completion_marker(plan, inventory):
            self._ledger.flush_journal()
            if isinstance(plan.output, AttachedOutput):
                consolidate_plate_labels(plan.inputs.plates, self._ledger.iter_records())
            write_auxiliary_outputs(plan, inventory, summary)
            self._blob_store.save(FINISHED_BLOB, _compute_completion_marker(plan, inventory))
        if plan.settings.report:
            summary.report, summary.manifest = find_report_paths(plan)


def _compute_completion_marker(plan: JobPlan, inventory: Inventory) -> bytes:
    """Return a digest of the current versions of the inputs and the auxiliary outputs."""
    auxiliary_files = map(stat_path, list_auxiliary_outputs(plan))
    return str(
        compute_digest(plan.inputs.fingerprint, inventory.fingerprint, *auxiliary_files)
    ).encode()


def _add_fit_statistics(record: InputRecord, palette: BasePalette, output: str) -> InputRecord:
    """Return `record` with the palette file as its output, and the statistics of the whole fit."""
    if palette.counts is None:
        return record
    pixel_count = int(palette.counts.sum())
    return msgspec.structs.replace(
        record,
        output=output,
        pixels=pixel_count,
        valid_pixels=pixel_count,
        k=palette.n_clusters,
        n_iter=palette.n_iter,
        sse=palette.sse,
        mse=palette.mse,
        psnr=palette.psnr,
        counts=palette.counts.tolist(),
        bytes_out=storage.get_total_size(output),
        sha256=compute_sha256(output),
    )
