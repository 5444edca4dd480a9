"""Trees of small files, and a stub job that uses the ledger and the checks without clustering."""

import io
from pathlib import Path

from PIL import Image

from kmeans_dask.batch.freshness import confirm_unchanged_inputs
from kmeans_dask.batch.inputs.content import compute_input_digest
from kmeans_dask.batch.inputs.discovery import find_inputs
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.output_paths import OutputPaths
from kmeans_dask.batch.state.lock import RunLock
from kmeans_dask.batch.state.paths import DirectoryOutput, FileOutput
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.batch.validation import (
    check_output,
    check_output_conflicts,
)
from kmeans_dask.execution.base import InlineRunner
from kmeans_dask.io import storage
from kmeans_dask.io.output_signature import OUTPUT_SIGNATURE
from kmeans_dask.settings import Settings

Image.new("RGB", (2, 2)).save(_buffer := io.BytesIO(), "PNG")
PNG_BYTES = _buffer.getvalue()
OUTPUT_BYTES = OUTPUT_SIGNATURE + b"stub output"


def create_files(directory, *names, content=PNG_BYTES):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def create_store(path):
    create_files(path, "zarr.json", content=b'{"zarr_format": 3, "node_type": "group"}')
    return create_files(path, "c/0/0")


def find_input_names(*patterns, exclude=None):
    inputs = find_inputs(map(str, patterns), exclude and str(exclude))
    return [inputs.get_relative_path(location) for location in inputs.locations]


def list_files(directory):
    """Return the sorted relative paths of all files except job state."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    names = (path.relative_to(directory).as_posix() for path in paths)
    return sorted(name for name in names if ".kmeans-dask" not in name)


def open_ledger(sources, output_path, *, is_file_output=False, **options):
    patterns = map(str, sources if isinstance(sources, list) else [sources])
    output = (FileOutput if is_file_output else DirectoryOutput)(str(output_path))
    inputs = find_inputs(patterns, output.path)
    return Ledger(output, inputs, "quantize", Settings.from_mapping(options))


def run_stub_job(sources, output_path, *, is_file_output=False, **options):
    """Write `OUTPUT_BYTES` for each pending input, and return the names of those inputs."""
    settings = Settings.from_mapping(options)
    ledger = open_ledger(sources, output_path, is_file_output=is_file_output, **options)
    check_output(ledger.output, ledger.inputs, settings)
    with RunLock(ledger.output), ledger:
        confirm_unchanged_inputs(ledger, settings, InlineRunner)
        output_paths = OutputPaths(ledger)
        pending_inputs = [file for file in ledger.inputs if not ledger.is_finished(file)]
        check_output_conflicts(ledger, output_paths, pending_inputs, settings)
        for input_file in pending_inputs:
            ledger.record_write_intents([(input_file, stem := output_paths.get_stem(input_file))])
            path = stem if is_file_output else f"{stem}.{settings.format or 'png'}"
            storage.write_bytes(path, OUTPUT_BYTES)
            ledger.add_record(make_done_record(input_file, path))
    return [ledger.inputs.get_relative_path(file.location) for file in pending_inputs]


def make_done_record(input_file, output, **statistics):
    return InputRecord(
        input=input_file.location,
        status="done",
        fingerprint=input_file.fingerprint,
        mtime_fingerprint=input_file.mtime_fingerprint,
        input_digest=compute_input_digest(input_file),
        output=output,
        bytes_in=input_file.size,
        bytes_out=len(OUTPUT_BYTES),
        **statistics,
    )
