"""The names of a job's report and manifest, in a directory that several jobs may share."""

import csv
import itertools
import posixpath
import secrets
from typing import NamedTuple

from kmeans_dask.batch.reports.manifest import COLUMNS, escape_csv_cell
from kmeans_dask.batch.state.lock import create_lock_file
from kmeans_dask.batch.state.paths import (
    AttachedOutput,
    DirectoryOutput,
    FileOutput,
    Output,
    wrap_write_errors,
)
from kmeans_dask.io import storage

REPORT_SIGNATURE = b'content="kmeans-dask'
MANIFEST_SIGNATURE = ",".join(COLUMNS[:4]).encode()
_RESERVATION = b" reserves this name for kmeans-dask.\n"
_SIGNATURE_SEARCH_BYTES = 512
_MAX_PREFIX_BYTES = 200  # File systems limit a name to 255 bytes.


class ReportPaths(NamedTuple):
    report: str
    manifest: str


def list_report_candidates(output: Output, directory: str) -> tuple[ReportPaths, ReportPaths]:
    """Return the plain names in `directory`, and the names that start with that of `output`."""
    name = storage.get_relative_path(directory, output.path) or posixpath.basename(output.path)
    if len(name.encode(errors="replace")) > _MAX_PREFIX_BYTES:
        name = f"{storage.compute_digest(name):x}"
    plain, prefixed = (
        ReportPaths(
            *(posixpath.join(directory, prefix + end) for end in ("report.html", "manifest.csv"))
        )
        for prefix in ("", name.replace("/", ".") + ".")
    )
    return plain, prefixed


def choose_report_paths(
    output: Output, directory: str, input_location: str, *, reserve: bool = False
) -> ReportPaths:
    """Return the plain names, unless another job has them or this job has prefixed ones already.

    With `reserve`, free plain names are taken atomically, so that concurrent jobs get their own.
    """
    plain, prefixed = list_report_candidates(output, directory)
    if isinstance(output, AttachedOutput) or has_signature(prefixed.manifest, MANIFEST_SIGNATURE):
        return prefixed
    if storage.exists(plain.manifest):
        is_foreign = has_signature(plain.manifest, _RESERVATION) or _belongs_to_other_job(
            plain.manifest, output, input_location
        )
        return prefixed if is_foreign else plain
    if isinstance(output, DirectoryOutput):
        return plain
    if storage.exists(DirectoryOutput(directory).state_directory):
        return prefixed
    if reserve:
        with wrap_write_errors(plain.manifest):
            try:
                create_lock_file(plain.manifest, secrets.token_hex().encode() + _RESERVATION)
            except FileExistsError:
                return prefixed
    return plain


def has_signature(location: str, signature: bytes) -> bool:
    """Return whether the file at `location` exists and has `signature` near its start."""
    if not (file := storage.stat_path(location)) or file.is_directory:
        return False
    with storage.open_binary(location) as stream:
        return signature in stream.read(_SIGNATURE_SEARCH_BYTES)


def _belongs_to_other_job(manifest: str, output: Output, input_location: str) -> bool:
    """Return whether the rows of `manifest` are those of another job than that of `output`."""
    if not has_signature(manifest, MANIFEST_SIGNATURE):
        return False
    directory = posixpath.dirname(manifest)
    with storage.open_binary(manifest) as file:
        rows = csv.DictReader(line.decode("utf-8-sig", "replace") for line in file)
        first_row = next(rows, {})
        cells = (row.get("output") for row in itertools.chain([first_row], rows))
        results = list(itertools.islice(filter(None, cells), 2))
    if isinstance(output, DirectoryOutput):
        paths = [posixpath.join(directory, posixpath.basename(result)) for result in results]
        return len(paths) == 1 and storage.exists(FileOutput(paths[0]).state_directory)
    # The cells hold absolute paths, of which only the ends survive a move.
    if not results:
        name, cell = posixpath.basename(input_location), first_row.get("input") or ""
    else:
        name, cell = storage.get_relative_path(directory, output.path), results[0]
    return len(results) > 1 or not cell.endswith(str(escape_csv_cell(f"/{name}")))
