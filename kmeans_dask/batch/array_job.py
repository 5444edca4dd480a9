"""Jobs on in-memory arrays. An array has no fingerprint, so these jobs have no ledger."""

import functools
import posixpath
import time
from typing import Any

from kmeans_dask.batch.image_processor import ImageProcessor
from kmeans_dask.batch.inputs.collection import InputCollection
from kmeans_dask.batch.plan import ResolvedSettings
from kmeans_dask.batch.reports.statistics import RunStatistics
from kmeans_dask.batch.reports.summary import Summary
from kmeans_dask.batch.state.paths import FileOutput, wrap_write_errors
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.batch.tables.writing import write_table
from kmeans_dask.batch.validation import check_color_table_path, check_output, check_table_paths
from kmeans_dask.batch.worker import add_statistics
from kmeans_dask.engine.palette_matching import choose_channel_axis, select_stack_bands
from kmeans_dask.errors import OutputError, UsageError
from kmeans_dask.execution import open_runner
from kmeans_dask.execution.batches import RunnerMap
from kmeans_dask.execution.context import ExecutionContext, ProgressCallback
from kmeans_dask.io import storage
from kmeans_dask.io.formats.arrays import ArrayRaster, make_array_raster
from kmeans_dask.io.formats.zarr.detection import is_zarr
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.storage import normalize_path, stat_path
from kmeans_dask.io.writers import get_format_from_suffix
from kmeans_dask.settings import Command, ReadOptions, Settings

_FILE_ONLY_OPTIONS = (
    "attach",
    "report",
    "dry_run",
    "skip_if_larger",
    "stack",
    "stack_pattern",
    "exclude",
    "keep_times",
    "prune",
)
# A last axis of up to this length is always taken as the channel axis.
_MAX_UNAMBIGUOUS_BAND_COUNT = 16
_EMPTY_INPUTS = InputCollection([], (), (), (), "", True, frozenset(), {})


def open_array(array: Any, options: ReadOptions) -> ArrayRaster:
    """Wrap `array` as a raster, with channels last unless it looks like a few large planes."""
    shape: tuple[int, ...] = () if hasattr(array, "dims") else getattr(array, "shape", ())
    if len(shape) == 2 and options.channel_axis in (-1, 1):  # The shape is (pixels, bands).
        return make_array_raster(array[None], options.replace(channel_axis=-1))
    if options.channel_axis is None and len(shape) > 2:
        is_planar = shape[-1] > _MAX_UNAMBIGUOUS_BAND_COUNT and 2 * shape[-3] <= min(shape[-2:])
        options = options.replace(channel_axis=None if is_planar else -1)
    return make_array_raster(array, options)


def run_array_job(
    command: Command,
    array: Any,
    output: str,
    resolved_settings: ResolvedSettings,
    progress: ProgressCallback,
) -> Summary:
    """Run `command` on `array`, and write `output`. That of `fit` is an image table."""
    if not output and not resolved_settings.settings.attach:
        raise UsageError("No output was given. Specify an output file.")
    start_time, output = time.monotonic(), normalize_path(output)
    settings, palette, initial_palette, _, legend = resolved_settings
    _check_array_job(command, output, settings)
    if command == "fit":
        settings = settings.replace(image_table=output)
    if palette:
        settings = choose_channel_axis(palette, settings, functools.partial(open_array, array))
        band_names = open_array(array, settings).metadata.band_names
        settings = select_stack_bands(palette, band_names, settings)
    pages: list[Raster] = [open_array(array, settings)]
    processor = ImageProcessor(command, settings, palette, initial_palette, legend=legend)
    with open_runner(settings) as runner, wrap_write_errors(output):
        image = processor.process_image(pages, output, ExecutionContext(runner, progress))
        output_size = (
            0 if command == "fit" else storage.get_total_size(output, RunnerMap(runner, "digest"))
        )
    record = InputRecord(input="", status="done", fingerprint=0, bytes_out=output_size)
    record = add_statistics(record, pages, image)
    for option, path in settings.table_paths.items():
        path = normalize_path(path)
        write_table(option, path, lambda: [record], settings, legend, image.labeler.palette)
    summary: Summary = Summary(command=command, output=output, done=1)
    if not settings.per_axis:
        summary.palette, summary.centers = image.labeler.palette, image.labeler.output_values
    summary.class_names = legend.names if legend else ()
    statistics = RunStatistics([record], settings.target_psnr)
    summary.set_statistics(statistics, settings, is_palette_given=bool(resolved_settings.palette))
    summary.seconds = time.monotonic() - start_time
    return summary


def _check_array_job(command: Command, output: str, settings: Settings) -> None:
    for name in _FILE_ONLY_OPTIONS:
        if getattr(settings, name):
            raise UsageError(f"`{name}` applies only to files, but the input is an array.")
    if command == "fit":
        check_color_table_path(output)
    elif not get_format_from_suffix(output):
        raise UsageError(f"An array's output must end in .png, .tif or .zarr, but is {output}.")
    check_table_paths(settings, output)
    for location in map(normalize_path, (output, *settings.table_paths.values())):
        check_output(FileOutput(location), _EMPTY_INPUTS, settings)
        if is_zarr(store := posixpath.dirname(location)):  # The array may be read from this store.
            raise OutputError(f"{location} is inside the store {store}. Choose another output.")
        if stat_path(location) and not settings.overwrite:
            raise OutputError(f"{location} exists. Pass `overwrite=True` to replace it.")
