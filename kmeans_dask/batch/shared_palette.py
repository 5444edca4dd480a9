"""The saved shared palette of a job, and the conditions under which it is valid."""

import contextlib
import json
import posixpath
from collections.abc import Collection, Iterable

import msgspec
import numpy as np

from kmeans_dask.batch.inputs.collection import InputFile
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.state.fingerprint import compute_content_digest
from kmeans_dask.batch.state.job_state import get_input_name, join_input_name
from kmeans_dask.batch.state.journal import encode_line
from kmeans_dask.batch.state.paths import FileOutput, make_damage_error
from kmeans_dask.batch.state.records import get_input_key
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array
from kmeans_dask.errors import KMeansDaskError
from kmeans_dask.io.palettes.json_file import palette_from_json, palette_to_json
from kmeans_dask.io.storage import compute_digest, is_relative_to

_PALETTE_BLOB = "palette"
_FIT_RECORD_BLOB = "palette-record"
_FITTED_INPUTS_BLOB = "fitted-on"
"""An int64 hash of each input that the palette was fitted on."""
_INPUT_HASH_DTYPE = "<i8"


class _FitRecord(msgspec.Struct, frozen=True):
    """What the saved palette depends on."""

    fit_key: int
    palette_digest: str
    excluded_files: dict[str, int]
    """The `mtime_fingerprint` of each file that the fit could not read, by journal name."""
    excluded_directories: list[str]
    """The directories that could not be listed."""


class SharedPalette:
    """The palette that all results of `ledger` share.

    It stays valid while any result that used it is current, so that added and changed inputs get
    the same colours or classes. Otherwise it is valid only for the inputs that it was fitted on.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._blob_store = ledger, ledger.blob_store

    def load_palette(self, *, overwrite: bool = False) -> BasePalette | None:
        """Return the saved palette if it is valid, and otherwise make its results stale.

        Raise `OutputError` if current results have lost their palette, unless `overwrite` is set.
        """
        content = self._blob_store.load(_PALETTE_BLOB)
        palette, record = self._parse_palette(content), self._load_fit_record()
        is_in_use = self._has_current_result()
        if palette and (is_in_use or (record and record.fit_key == compute_fit_key(self._ledger))):
            return palette
        if is_in_use:
            if not overwrite:
                raise make_damage_error(f"{self._blob_store.directory}/{_PALETTE_BLOB}")
            self._ledger.check_no_orphaned_outputs()
        if is_in_use or content is not None:
            self._ledger.start_generation()
        return None

    def save_palette(self, palette: BasePalette, failed_indices: Collection[int] = ()) -> None:
        """Save `palette`, which was fitted on the inputs except those at `failed_indices`."""
        inputs, content = self._ledger.inputs, palette_to_json(palette)
        failed_inputs = [inputs[index] for index in failed_indices]
        record = _FitRecord(
            fit_key=compute_fit_key(self._ledger),
            palette_digest=compute_content_digest(content),
            excluded_files={
                self._get_name(file.location): file.mtime_fingerprint for file in failed_inputs
            },
            excluded_directories=list(map(self._get_name, inputs.listing_errors)),
        )
        fitted_inputs = (file for index, file in enumerate(inputs) if index not in failed_indices)
        self._blob_store.save(_FITTED_INPUTS_BLOB, _hash_inputs(fitted_inputs).tobytes())
        self._blob_store.save(_PALETTE_BLOB, content)
        self._blob_store.save(_FIT_RECORD_BLOB, encode_line(record))

    def has_recovered_input(self) -> bool:
        """Return whether an input that the fit could not read has since been read, unchanged.

        The fault was then in the memory, the network or the permissions, and not in the file.
        """
        if not (record := self._load_fit_record()):
            return False
        ledger, root = self._ledger, self._ledger.header.root
        excluded_files = {
            join_input_name(root, name): value for name, value in record.excluded_files.items()
        }
        if any(
            latest.status != "failed"
            and excluded_files[latest.input] in (0, latest.mtime_fingerprint)
            for latest in ledger.iter_latest_records(excluded_files)
        ):
            return True
        directories = [join_input_name(root, name) for name in record.excluded_directories]
        return any(
            state.is_finished(ledger.header.generation) and is_relative_to(key, directory)
            for directory in directories
            for key, state in ledger.input_states.items()
        )

    def count_unfitted_inputs(self, input_files: Iterable[InputFile]) -> int:
        """Return how many of `input_files` were not part of the fit in their present version."""
        blob = self._blob_store.load(_FITTED_INPUTS_BLOB) or b""
        fitted_hashes = np.frombuffer(blob, _INPUT_HASH_DTYPE, len(blob) // 8)
        return int(np.isin(_hash_inputs(input_files), fitted_hashes, invert=True).sum())

    def _parse_palette(self, content: bytes | None) -> BasePalette | None:
        """Return the palette in `content`, or None if that is missing or damaged."""
        record = self._load_fit_record()
        if not content or (record and record.palette_digest != compute_content_digest(content)):
            return None
        with contextlib.suppress(KMeansDaskError):  # Version 1 has no digest.
            return palette_from_json(content, _PALETTE_BLOB)
        return None

    def _load_fit_record(self) -> _FitRecord | None:
        if (content := self._blob_store.load(_FIT_RECORD_BLOB)) is None:
            return None
        try:
            return msgspec.convert(json.loads(content), _FitRecord)
        except ValueError:
            return _FitRecord(0, "damaged", {}, [])

    def _has_current_result(self) -> bool:
        ledger = self._ledger
        generation = ledger.header.generation
        for input_file in ledger.inputs:
            state = ledger.get_input_state(input_file.location)
            if state and state.is_finished(generation) and ledger.is_current(state, input_file):
                return state.status == "done" or self._blob_store.has_blob(_PALETTE_BLOB)
        return not isinstance(ledger.output, FileOutput) and any(
            ledger.input_states[key].is_finished(generation) and ledger.find_output(key)
            for key in ledger.iter_former_inputs()
        )

    def _get_name(self, location: str) -> str:
        return get_input_name(get_input_key(location), self._ledger.header.root)


def compute_fit_key(ledger: Ledger) -> int:
    """Return a hash of all that a fit of the ledger's inputs depends on."""
    header = ledger.header
    settings = sorted(header.settings.items())
    return compute_digest(header.generation, settings, ledger.inputs.fingerprint)


def _hash_inputs(input_files: Iterable[InputFile]) -> Array:
    """Return an int64 hash of the basename, size and date of each input, which survives a move."""
    hashes = (
        compute_digest(posixpath.basename(file.location), file.mtime_fingerprint)
        for file in input_files
    )
    return np.fromiter(hashes, _INPUT_HASH_DTYPE)
