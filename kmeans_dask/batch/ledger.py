"""The state of an output as one run sees it, with that run's inputs and settings."""

import contextlib
import functools
import itertools
import logging
import posixpath
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from kmeans_dask.batch.inputs.collection import InputCollection, InputFile
from kmeans_dask.batch.inputs.content import compute_input_digest, should_hash
from kmeans_dask.batch.inputs.dependencies import describe_file, describe_store
from kmeans_dask.batch.inputs.missing import MissingInputFinder
from kmeans_dask.batch.inputs.roots import find_relocated_root
from kmeans_dask.batch.state.blob_store import JobBlobStore
from kmeans_dask.batch.state.fingerprint import compute_settings_fingerprint, describe_changes
from kmeans_dask.batch.state.header import LedgerHeader, compute_root_id, is_below_root, read_header
from kmeans_dask.batch.state.job_state import FINISHED_BLOB, JobState
from kmeans_dask.batch.state.journal import JournalWriter, list_segments
from kmeans_dask.batch.state.paths import AttachedOutput, Output, make_damage_error
from kmeans_dask.batch.state.records import (
    OUTPUT_SUFFIXES,
    InputRecord,
    InputState,
    Invalidation,
    WriteIntent,
    get_input_key,
    split_suffix,
)
from kmeans_dask.errors import InputError, OutputError, UsageError
from kmeans_dask.formatting import escape_unprintable, format_count
from kmeans_dask.io import storage
from kmeans_dask.io.masks.template import get_variable_part, is_mask_template
from kmeans_dask.io.output_signature import has_output_signature, is_unwritten
from kmeans_dask.redaction import redact
from kmeans_dask.settings import Command, JobOptions, Settings

logger = logging.getLogger("kmeans_dask")


class Ledger(JobState):
    """The persistent state of the job that writes `output`.

    For each input, call `record_write_intents`, write the output, and call `add_record`. The
    constructor only reads, which is enough for a dry run. Writing requires the `RunLock`.

    The constructor raises `OutputError` if the results have another root or, unless
    `settings.overwrite` is set, other settings. With `overwrite`, a finished job restarts and an
    interrupted job resumes. `palette_digests` identifies in-memory palettes.
    """

    def __init__(
        self,
        output: Output,
        inputs: InputCollection,
        command: Command,
        settings: Settings,
        palette_digests: Mapping[str, str] | None = None,
    ) -> None:
        mask_fingerprint, version_1_mask_fingerprint = _compute_mask_fingerprints(settings)
        fingerprint = compute_settings_fingerprint(command, settings) | mask_fingerprint
        header = LedgerHeader(
            generation=1,
            settings={**fingerprint, **(palette_digests or {})},
            root=inputs.root,
            root_id=compute_root_id(inputs.root),
            base_directory=output.base_directory,
        )
        super().__init__(output, header)
        self.inputs = inputs
        self.missing_inputs = MissingInputFinder(self, inputs)
        self.blob_store = JobBlobStore(
            output.state_directory, lambda: not self.is_new_generation, self._open_journal
        )
        self._has_complete_targets = self._is_file_output or isinstance(output, AttachedOutput)
        """Whether `OutputPaths.get_stem` gives paths to which no suffix is added."""
        self._is_fit_command = command == "fit"
        self.is_table_job = self._is_fit_command and settings.per_image
        """Whether an input's result is its record, from which the output is written at the end."""
        self._output_suffix = f".{settings.format}" if settings.format else None
        self._redoes_inputs, self._prunes = False, settings.prune
        self._written_directories: set[str] = set()
        self._is_writing = False
        self._list_file_sizes = functools.lru_cache(maxsize=8)(_list_file_sizes)
        self._load_stored_state(settings.overwrite)
        if stored_header := self._stored_header:
            self._resolve_root(ignore_labels=bool(settings.attach))
            if settings.prune:
                self.missing_inputs.check_prunable(self.iter_former_inputs())
            stored_settings = stored_header.settings
            if version_1_mask_fingerprint.items() <= stored_settings.items():
                stored_settings = stored_settings | mask_fingerprint
            self.header = msgspec.structs.replace(
                self.header, settings=header.settings, base_directory=header.base_directory
            )
            self._resolve_generation(describe_changes(stored_settings, header.settings), settings)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Flush the journal, and remove the state if there is nothing to resume."""
        if not self._journal:
            return
        super().__exit__(error_type, error, traceback)
        is_complete_directory = not (error or self._is_file_output)
        if is_complete_directory:  # A worker that was killed in this run leaves temporary files.
            self._remove_temporary_files(self._written_directories)
            return
        if self.is_table_job and any(s.status == "done" for s in self.input_states.values()):
            return
        is_permanent_error = isinstance(error, InputError | UsageError)
        if (is_permanent_error or self.blob_store.is_empty()) and not self.has_outputs():
            with contextlib.suppress(OSError):
                self._remove_state_files("journal", "blobs", "state.json")

    @property
    def is_new_generation(self) -> bool:
        """Whether nothing has been stored for the generation of this run."""
        return not self._stored_header or self._stored_header.generation != self.header.generation

    def save_relocated_root(self) -> None:
        """Store the root if it has moved, so that `verify` finds the inputs."""
        stored_header = self._stored_header
        # A run that replaces the results must pass its checks before it makes them stale.
        replaces_results = self.is_new_generation or self._redoes_inputs
        if stored_header and stored_header.root != self.header.root and not replaces_results:
            self._open_journal()

    def start_generation(self) -> None:
        """Make every result stale, and discard the blobs. It is stored by the next write."""
        self._close_journal()
        self.header = msgspec.structs.replace(self.header, generation=self.header.generation + 1)

    def is_current(self, state: InputState, input_file: InputFile) -> bool:
        """Return whether `state` is of this version of the input, and of this generation."""
        return (
            state.fingerprint == input_file.fingerprint
            and state.generation == self.header.generation
        )

    def is_finished(self, input_file: InputFile) -> bool:
        """Return whether this version of the input has an unmodified output, or was skipped."""
        state = self.get_input_state(input_file.location)
        if not state or not self.is_current(state, input_file):
            return False
        return state.status == "larger" or (
            state.status == "done"
            and (self.is_table_job or bool(self._find_unmodified_output(state)))
        )

    def has_failed(self, input_file: InputFile) -> bool:
        state = self.get_input_state(input_file.location)
        return bool(state and state.status == "failed")

    def has_outputs(self) -> bool:
        """Return whether any output, or staged data of one, exists."""
        return any(
            storage.exists(path) or storage.exists(storage.get_staging_directory(path))
            for path in self._iter_all_candidate_paths()
        )

    def owns_output(self, input_file: InputFile, location: str) -> bool:
        """Return whether the job wrote, or started to write, `location` for `input_file`.

        The job no longer owns an output whose size has changed, unless it is now empty, as it
        can be after a power failure, or was marked by `invalidate_results`.
        """
        state = self.get_input_state(input_file.location)
        stem, suffix = split_suffix(storage.get_relative_path(self._base_directory, location))
        if not state or state.stem != stem:
            return False
        size = self._get_stored_size(location)
        if state.suffix == suffix and (size in (state.size, 0) or state.is_invalidated):
            return True
        # A write intent is no proof: the user may have created the file before or after it.
        return suffix in state.list_intended_suffixes() and (
            self._is_fit_command or has_output_signature(location) or is_unwritten(location)
        )

    def record_write_intents(self, targets: Iterable[tuple[InputFile, str]]) -> None:
        """Persist, before returning, that an output will be written for each (input, stem).

        The stems come from `OutputPaths.get_stem`. Call this for one batch at a time, just before
        it is processed.
        """
        journal, intents, self._is_writing = self._open_journal(), [], True
        if self.is_table_job:
            return
        for input_file, target in targets:
            name = self._get_output_name(target)
            self._written_directories.add((self._path_prefix + name).rpartition("/")[0] or "/")
            stem, suffix = (
                split_suffix(name) if self._has_complete_targets else (name, self._output_suffix)
            )
            intents.append(WriteIntent(get_input_key(input_file.location), stem, suffix))
        journal.write_ahead(self._apply_new_entries(intents))

    def add_record(self, record: InputRecord) -> None:
        """Append `record`. It is persisted within a second, after its output is on the disk."""
        self._append_entries([self._to_entry(record)], [record.output] if record.output else [])

    def end_writing(self) -> None:
        """Allow listings of the output to stand in for `stat` calls again."""
        self._is_writing = False
        self._list_file_sizes.cache_clear()

    def flush_journal(self) -> None:
        """Persist the buffered records, so that a write intent for the same input follows them."""
        if self._journal:
            self._journal.flush()

    def confirm_record(self, record: InputRecord, *, persist: bool) -> None:
        """Replace the record of a finished input, in memory only unless `persist` is set."""
        (self._append_entries if persist else self._apply_new_entries)([self._to_entry(record)])

    def iter_records(self, excluded_indices: Iterable[int] = ()) -> Iterator[InputRecord]:
        """Yield the current record, from any run, of each input that has one, in input order."""
        is_included = bytearray([True]) * len(self.inputs)
        for index in excluded_indices:
            is_included[index] = False
        keys = self.inputs.iter_keys()
        pairs = itertools.compress(zip(keys, self.inputs.fingerprints, strict=True), is_included)
        states = self.input_states
        return self.iter_latest_records(
            key
            for key, fingerprint in pairs
            if (state := states.get(key)) and state.fingerprint == fingerprint
        )

    def iter_former_inputs(self) -> Iterator[str]:
        """Yield the keys in the journal that are not inputs of this run."""
        states = self.input_states
        input_count = sum(map(states.__contains__, self.inputs.iter_keys()))
        if input_count == len(states):
            return iter(())
        keys = set(self.inputs.iter_keys())
        return (key for key in states if key not in keys)

    def list_omitted_inputs(self) -> Iterator[str]:
        """Yield the former inputs that still exist."""
        return itertools.filterfalse(self.missing_inputs.is_gone, self.iter_former_inputs())

    def will_prune(self, key: str) -> bool:
        """Return whether this run removes the result of the former input `key`."""
        return self._prunes and self.missing_inputs.is_prunable(key)

    def may_have_superseded_files(self, record: InputRecord) -> bool:
        """Return whether an earlier run may have left other files for the input of `record`."""
        state = self.get_input_state(record.input)
        if not state or self._is_file_output or len(state.intents) > 1:
            return True
        return self.get_output_path(state) not in (None, record.output)

    def list_superseded_outputs(self, record: InputRecord) -> list[str]:
        """Return the earlier results of an input, in other formats than the output of `record`."""
        state = self.get_input_state(record.input)
        if not state or self._is_file_output:
            return []
        stem = f"{self._path_prefix}{state.stem}"
        unrecorded_paths = (stem + suffix for suffix in state.list_abandoned_suffixes())
        paths = {self.find_output(record.input), *filter(has_output_signature, unrecorded_paths)}
        return [path for path in paths if path and path != record.output]

    def remove_staged_data(self, input_location: str) -> None:
        """Delete what an interrupted run staged for an input whose result is now complete."""
        state = self.get_input_state(input_location)
        if self._is_file_output:
            storage.remove_path(storage.get_staging_directory(self.output.path))
        elif state and len(state.intents) > 1:
            for path in self._list_candidate_paths(state):
                storage.remove_path(storage.get_staging_directory(path))

    def _load_stored_state(self, overwrite: bool) -> None:
        new_header = self.header
        try:
            if header := read_header(self.output):
                self.header = self._add_version_1_aliases(header)
                self._replay_journal()
                self._stored_header = header
            elif list_segments(self._journal_directory):
                raise make_damage_error(f"{self.output.state_directory}/state.json")
        except OutputError:
            if not overwrite:
                raise
            self.header, self.input_states = new_header, {}

    def _add_version_1_aliases(self, header: LedgerHeader) -> LedgerHeader:
        if header.version != 1:
            return header
        url_keys = _map_url_keys(self.inputs)
        aliases = {redact(url): key for key, url in url_keys.items() if key != redact(url)}
        return msgspec.structs.replace(header, version_1_aliases=aliases)

    def _resolve_root(self, *, ignore_labels: bool) -> None:
        """Keep the root, follow it to where `inputs` are, or raise `OutputError`."""
        inputs, root = self.inputs, self.header.root
        if is_below_root(inputs.root, root) or (
            inputs.root and all(is_below_root(get_input_key(key), root) for key in inputs.locations)
        ):
            return
        if header := find_relocated_root(self, inputs, ignore_labels=ignore_labels):
            self.header = header
            self._replay_journal()
        elif self._is_file_output or self._has_version_1_inputs():
            return
        elif not self.has_outputs():
            self._stored_header, self.input_states = None, {}
            self.header = LedgerHeader(
                generation=1, settings={}, root=inputs.root, root_id=compute_root_id(inputs.root)
            )
        else:
            raise OutputError(
                f"{self.output.path} mirrors {root}, but the inputs are in "
                f"{inputs.root or 'several file systems'}, which is neither inside it nor a copy "
                "of it. Choose another output directory."
            )

    def _has_version_1_inputs(self) -> bool:
        """Return whether an input outside the root has a result, which version 1 allowed."""
        keys = self.inputs.iter_keys()
        return any(
            key in self.input_states and not is_below_root(key, self.header.root) for key in keys
        )

    def _resolve_generation(self, changes: str, options: JobOptions) -> None:
        """Continue the stored generation, start the next one, or raise `OutputError`."""
        if changes and not options.overwrite and self.has_outputs():
            raise OutputError(
                f"{self.output.path} was written with other settings: {changes}.\n"
                "Pass `overwrite=True` to replace it, or choose another output."
            )
        restarts = options.overwrite and self.blob_store.has_blob(FINISHED_BLOB)
        fits_shared_palette = not (options.per_image or "palette" in self.header.settings)
        if changes or (restarts and (fits_shared_palette or self._is_file_output)):
            self.check_no_orphaned_outputs()
            self.start_generation()
        elif restarts:  # The results of other inputs stay valid.
            self._redoes_inputs = True
            self._apply_new_entries(self._iter_invalidations())

    def _iter_invalidations(self) -> Iterator[Invalidation]:
        keys = self.inputs.iter_keys()
        return (Invalidation(key) for key in keys if key in self.input_states)

    def check_no_orphaned_outputs(self) -> None:
        """Raise `OutputError` if a result in an output directory has no input in this run.

        It would be inconsistent with the new results, and may be the only copy of its image.
        """
        former_inputs = () if self._is_file_output else self.iter_former_inputs()
        kept_inputs = list(itertools.filterfalse(self.will_prune, former_inputs))
        if orphans := list(filter(None, map(self.find_output, kept_inputs))):
            for orphan in orphans:
                logger.debug("No input for %s", escape_unprintable(orphan))
            advice = "Add their inputs"
            if all(map(self.missing_inputs.is_prunable, filter(self.find_output, kept_inputs))):
                advice = "Pass `prune=True` to remove them"
            raise OutputError(
                f"{self.output.path} contains {format_count(len(orphans), 'output')} without an "
                f"input in this job, such as {orphans[0]}.\n"
                f"{advice}, move them (--verbose lists them), or choose another output directory."
            )

    def _open_journal(self) -> JournalWriter:
        """Return the journal. The first call also deletes the temporary files of earlier runs."""
        if self._journal:
            return self._journal
        self._remove_temporary_files(
            {
                posixpath.dirname(f"{self._path_prefix}{state.stem}")
                for state in self.input_states.values()
                if state.intents
            }
        )
        journal = super()._open_journal()
        if self._redoes_inputs:
            self._redoes_inputs = False
            journal.write_ahead(self._apply_new_entries(self._iter_invalidations()))
        return journal

    def _intern_key(self, key: str) -> str:
        index = self.inputs.find_index(key)
        return key if index is None else self.inputs.locations[index]

    def _to_entry(self, record: InputRecord) -> InputRecord:
        return msgspec.structs.replace(
            record,
            input=get_input_key(record.input),
            output=record.output and self._get_output_name(record.output),
            cause=record.cause and redact(record.cause),
        )

    def _get_output_name(self, location: str) -> str:
        """Return `location` relative to the base directory, as the journal stores it."""
        if not location.startswith(self._path_prefix):
            location = storage.normalize_path(location)
        return location[len(self._path_prefix) :]

    def _list_candidate_paths(self, state: InputState) -> list[str]:
        """Return the path that an input's output has in each format."""
        if not state.stem:
            return []
        is_attached = isinstance(self.output, AttachedOutput)
        suffixes = split_suffix(self.output.path)[1:] if is_attached else OUTPUT_SUFFIXES
        return [f"{self._path_prefix}{state.stem}{suffix}" for suffix in suffixes]

    def _iter_all_candidate_paths(self) -> Iterable[str]:
        if self._is_file_output:
            return [self.output.path]
        states = self.input_states.values()
        return (path for state in states for path in self._list_candidate_paths(state))

    def _get_stored_size(self, location: str) -> int | None:
        if storage.is_url(location) and not (
            self._has_complete_targets or self._is_writing or location.endswith(".zarr")
        ):
            # One request lists a thousand objects. The listing is invalid while tasks write.
            directory, name = posixpath.split(location)
            return self._list_file_sizes(directory).get(name)
        return super()._get_stored_size(location)

    def _remove_temporary_files(self, directories: set[str]) -> None:
        # Temporary names hold a prefix of the output's name. Next to a file output, a truncated
        # prefix could also match the temporary file of another job.
        name = posixpath.basename(self.output.path)
        if not self._is_file_output or len(name) < storage.TEMPORARY_PREFIX_LENGTH:
            storage.remove_temporary_files(directories, self._iter_all_candidate_paths())


def _compute_mask_fingerprints(settings: Settings) -> tuple[dict[str, str], dict[str, str]]:
    """Return the entry of the mask in a settings fingerprint, and its entry in version 1."""
    if settings.mask and is_mask_template(settings.mask):  # Each input's fingerprint has its mask.
        entry = {"mask": redact(get_variable_part(settings.mask))}
        return entry, entry
    if not (file := settings.mask and storage.stat_path(storage.normalize_path(settings.mask))):
        return {}, {}
    mask = describe_store(file.location) if file.is_directory else describe_file(file)
    digest = compute_input_digest(mask) if should_hash(mask) else mask.fingerprint
    version_1_digest = storage.compute_digest(mask.size, file.version)
    return {"mask": f"file {digest:016x}"}, {"mask": f"file {version_1_digest:016x}"}


def _map_url_keys(inputs: InputCollection) -> dict[str, str]:
    """Map the key of each URL with credentials or a query to that URL."""
    return {
        key: location
        for location in inputs.locations
        if (key := get_input_key(location)) != location
    }


def _list_file_sizes(directory: str) -> dict[str, int]:
    return {file.name: file.size for file in storage.list_directory(directory)}
