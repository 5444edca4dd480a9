"""The commands that run a job. They import lazily, so that help and usage errors are fast."""

import gc
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from kmeans_dask.cli.console import Console, print_json, print_result
from kmeans_dask.cli.options import add_setting_options, define_command, get_explicit_options
from kmeans_dask.settings import Command, Settings

if TYPE_CHECKING:
    from kmeans_dask.batch.detach import DetachedJob
    from kmeans_dask.batch.job import Job
    from kmeans_dask.batch.reports.dry_run_summary import DryRun
    from kmeans_dask.batch.reports.summary import Summary

_OUTPUT_HELP = "Output file (.png, .tif, .zarr or .ome.zarr) or output directory."
_INPUTS_ARGUMENT = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
_DETACH_OPTION = click.option(
    "--detach", is_flag=True, help="Run the job in the background and return immediately."
)


@add_setting_options("fit", "read", "write", "quantize", "run")
@define_command
@_INPUTS_ARGUMENT
@click.option("-o", "--output", required=True, metavar="PATH", help=_OUTPUT_HELP)
@_DETACH_OPTION
def quantize(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Reduce each image to k colours.

    \b
    Examples:
      kmeans-dask quantize photo.jpg -o photo.png -k 16
      kmeans-dask quantize photos/ -o quantized/ -k 64 --per-image --dither floyd-steinberg
      kmeans-dask quantize scans/ -o quantized/ --cluster slurm.yaml --detach
    """
    _run_command("quantize", inputs, output, **options)


@add_setting_options("fit", "read", "write", "segment", "run")
@define_command
@_INPUTS_ARGUMENT
@click.option("-o", "--output", default="", metavar="PATH", help=_OUTPUT_HELP)
@_DETACH_OPTION
def segment(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Label each pixel with a class from 1 to k (0: no data).

    \b
    Examples:
      kmeans-dask segment scene.tif -o classes.tif -k 8 --class-table classes.csv
      kmeans-dask segment B4.tif B3.tif B2.tif --stack -o classes.tif
      kmeans-dask segment cells.ome.zarr -k 3 --attach kmeans
    """
    _run_command("segment", inputs, output, **options)


@add_setting_options(
    "fit", "read", "write", "run",
    exclude=("palette", "image_table", "format", "strip", "keep_gps", "skip_if_larger",
             "keep_times", "prune", "per_axis"),
)  # fmt: skip
@define_command
@_INPUTS_ARGUMENT
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help="Palette file: .json, .gpl, .hex or a .png swatch. With --per-image, a .csv table.",
)
@_DETACH_OPTION
def fit(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Fit one palette to all inputs, or list the colours of each.

    \b
    Examples:
      kmeans-dask fit photos/ -o palette.json -k 32
      kmeans-dask fit scene.tif -o palette.json --bands 4,3,2 --standardize
      kmeans-dask fit photos/ --per-image -o colors.csv -k 5
    """
    _run_command("fit", inputs, output, **options)


@add_setting_options("fit", "read", "write", "quantize", "segment", "run")
@define_command
@click.argument("job_file", metavar="JOB.toml")
@click.option("-o", "--output", metavar="PATH", help="Override the output of the job file.")
@_DETACH_OPTION
def run(job_file: str, output: str | None, **options: Any) -> None:
    """Run a job file and write its report. Options override the file's settings.

    \b
    Examples:
      kmeans-dask run job.toml
      kmeans-dask run job.toml --cluster slurm.yaml --detach
    """

    def make_job(overrides: dict[str, Any]) -> Job:
        from kmeans_dask.batch.job import load_job

        return load_job(job_file, overrides, output)

    _execute_job(make_job, **options)


@click.command(hidden=True)
@click.option("--verbose", is_flag=True)
def drive(verbose: bool) -> None:
    """Run the job on stdin. This is the driver process that --detach starts."""
    console = Console(verbose=verbose)
    with console.handle_errors():
        from kmeans_dask.batch.detach import run_detached_job

        summary = run_detached_job(sys.stdin.buffer.read(), console.report_progress)
    console.print_message(str(summary))
    sys.exit(summary.exit_status)


def _run_command(command: Command, inputs: tuple[str, ...], output: str, **options: Any) -> None:
    def make_job(explicit_options: dict[str, Any]) -> Job:
        from kmeans_dask.batch.job import Job

        return Job(command, inputs, output, Settings.from_mapping(explicit_options))

    _execute_job(make_job, **options)


def _execute_job(
    make_job: Callable[[dict[str, Any]], Job],
    *,
    detach: bool,
    as_json: bool,
    quiet: bool,
    verbose: bool,
    **options: Any,
) -> None:
    """Run the job that `make_job` builds from `options`, print its result and exit."""
    _defer_garbage_collection()
    console = Console(quiet, verbose)
    with console.handle_errors():
        job = make_job(get_explicit_options(options))
        result: Summary | DryRun | DetachedJob
        if detach and not job.settings.dry_run:
            from kmeans_dask.batch.detach import detach_job

            result = detach_job(job)
        else:
            from kmeans_dask.batch.driver import run_job

            result = run_job(job, console.report_progress)
    if as_json:
        print_json(result.to_dict())
    elif job.settings.dry_run:
        print_result(str(result))
    if not (quiet or job.settings.dry_run):
        console.print_message(str(result))
    gc.freeze()  # Skips the collection at exit.
    sys.exit(result.exit_status)


def _defer_garbage_collection() -> None:
    """Raise the garbage collector's threshold for one second.

    Imports allocate many objects and no garbage, and scanning them takes a tenth of a short run.
    Image readers do create reference cycles, so a long run must restore the threshold.
    """
    timer = threading.Timer(1, gc.set_threshold, gc.get_threshold())
    timer.daemon = True
    timer.start()
    gc.set_threshold(100_000)
