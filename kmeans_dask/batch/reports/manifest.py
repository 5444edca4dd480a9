"""`manifest.csv`: one row per result or failed input, with its statistics and its SHA-256."""

import codecs
import csv
import functools
import hashlib
import itertools
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from kmeans_dask.batch.state.paths import open_auxiliary_output
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.formatting import escape_unprintable
from kmeans_dask.io import storage
from kmeans_dask.io.storage import normalize_path, stat_path
from kmeans_dask.redaction import redact

COLUMNS = (
    *("input", "status", "output", "pixels", "valid_pixels", "k", "n_iter", "sse", "mse", "psnr"),
    *("seconds", "bytes_in", "bytes_out", "sha256", "cause", "output_status", "warnings"),
)
_READ_BYTES = 8 << 20  # Each read is a request on an object store.


type OutputStatus = Literal["stale", "orphaned"] | None


class ManifestRow(NamedTuple):
    record: InputRecord
    output_status: OutputStatus = None

    def list_cells(self) -> list[object]:
        """Return the value of each of `COLUMNS`."""
        values = [getattr(self.record, column) for column in COLUMNS[:-2]]
        return [*values, self.output_status, " ".join(self.record.warnings) or None]


def write_manifest(path: str, rows: Iterable[ManifestRow]) -> None:
    """Write `rows`, without holding them in memory."""
    with open_auxiliary_output(path) as file:
        # Excel needs the byte order mark to read UTF-8.
        text_file = codecs.getwriter("utf-8-sig")(file)
        csv.writer(text_file).writerow(COLUMNS)
        csv.writer(text_file, quoting=csv.QUOTE_NONNUMERIC).writerows(
            map(escape_csv_cell, row.list_cells()) for row in rows
        )


def compute_sha256(path: str, parallel_map: storage.ParallelMap = storage.SERIAL_MAP) -> str:
    """Return the digest of a file. For a Zarr store, return what this command prints in it:

    `find . -type f | LC_ALL=C sort | xargs -d '\\n' sha256sum | sha256sum`
    """
    path = normalize_path(path)
    if not ((entry := stat_path(path)) and entry.is_directory):
        return parallel_map(_compute_file_sha256, [path])[0]
    batches = storage.map_files(functools.partial(_hash_files, path), path, parallel_map)
    digest = hashlib.sha256()
    for name, file_digest in sorted(itertools.chain(*batches)):
        digest.update(b"%b  ./%b\n" % (file_digest.encode(), name))
    return digest.hexdigest()


def _hash_files(directory: str, files: storage.FileSizes) -> list[tuple[bytes, str]]:
    return [(os.fsencode(name), _compute_file_sha256(f"{directory}/{name}")) for name in files]


def _compute_file_sha256(path: str) -> str:
    digest = hashlib.sha256()
    with storage.open_binary(path) as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
    return digest.hexdigest()


def escape_csv_cell(value: object) -> object:
    """Make a string `value` safe for a spreadsheet: no credentials, controls or formula."""
    if not isinstance(value, str):
        return value
    text = escape_unprintable(redact(value))
    # A spreadsheet evaluates these prefixes as formulas, even in a quoted cell.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
