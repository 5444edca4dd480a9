"""The `verify` command."""

import os
import sys
from typing import Any

import click

from kmeans_dask.cli.console import Console, print_json, print_result
from kmeans_dask.cli.options import add_setting_options, define_command, get_explicit_options
from kmeans_dask.settings import Settings


@add_setting_options("run", exclude=("overwrite", "dry_run", "chunk_size", "cache"))
@define_command
@click.argument("output")
def verify(output: str, as_json: bool, quiet: bool, verbose: bool, **options: Any) -> None:
    """Check the results in OUTPUT against their hashes and inputs.

    Results that are changed, missing, stale or without an input are listed, and give exit status 3.
    The next run of the job replaces the changed, missing and stale ones. OUTPUT may be a job file.

    \b
    Examples:
      kmeans-dask verify quantized/
      kmeans-dask verify job.toml --cluster slurm.yaml --json
    """
    console = Console(quiet, verbose)
    with console.handle_errors():
        from kmeans_dask.batch.job import load_job
        from kmeans_dask.batch.plan import JobPlan
        from kmeans_dask.batch.results.verification import verify_output

        overrides = get_explicit_options(options)
        if output.endswith(".toml") and not os.path.isdir(output):
            job = load_job(output, overrides)
            output, settings = job.output or JobPlan.from_job(job).output.path, job.settings
        else:
            settings = Settings.from_mapping(overrides)
        verification = verify_output(output, settings, console.report_progress)
    if as_json:
        print_json(verification.to_dict())
    elif verification.exit_status or not quiet:
        print_result(str(verification))
    sys.exit(verification.exit_status)
