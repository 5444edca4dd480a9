"""The `status` and `stop` commands."""

import time
from typing import TYPE_CHECKING

import click
import msgspec

from kmeans_dask.cli.console import Console, print_json, print_result
from kmeans_dask.cli.options import define_command
from kmeans_dask.errors import KMeansDaskError
from kmeans_dask.formatting import escape_unprintable, format_duration

if TYPE_CHECKING:
    from kmeans_dask.batch.state.heartbeat import Heartbeat


@define_command
@click.argument("output")
def status(output: str, as_json: bool, quiet: bool, verbose: bool) -> None:
    """Show the state and progress of the job that writes OUTPUT.

    \b
    Examples:
      kmeans-dask status quantized/
      kmeans-dask status s3://bucket/classes.zarr --json
    """
    from kmeans_dask.batch.state.status import read_status

    with Console(quiet, verbose).handle_errors():
        heartbeat = read_status(output)
    if as_json:
        fields = msgspec.to_builtins(heartbeat) | {"seconds_left": heartbeat.remaining_seconds}
        del fields["token"], fields["pid_space"]
        print_json(fields)
    else:
        print_result(format_status(heartbeat))


@click.command()
@click.argument("output")
def stop(output: str) -> None:
    """Stop the job that writes OUTPUT. Running the job again resumes it.

    \b
    Examples:
      kmeans-dask stop quantized/
    """
    from kmeans_dask.batch.state.status import request_stop, wait_for_stop

    with Console().handle_errors():
        if not request_stop(output):
            print_result("No job is running.")
        elif wait_for_stop(output):
            print_result("Stopped. Run the job's command again to continue.")
        else:
            raise KMeansDaskError(
                f"The job that writes {output} is still running a minute after the stop request. "
                "Check it with kmeans-dask status."
            )


def format_status(status: Heartbeat) -> str:
    """Format the state, the progress and the failures of a run for a terminal."""
    lines = [_format_state(status), _format_progress(status)]
    if status.error:
        lines += status.error.splitlines()
    if status.failed:
        lines.append(f"{status.failed:,} failed:")
        lines += [
            f"  {message}" if location in message else f"  {location}: {message}"
            for location, message in status.failures
        ]
        if unlisted_count := status.failed - len(status.failures):
            lines.append(f"  and {unlisted_count:,} more")
    if status.state in ("dead", "stopped"):
        lines.append("Run the same command again to finish the job.")
    return "\n".join(map(escape_unprintable, lines))


def _format_state(status: Heartbeat) -> str:
    if not status.pid:
        return "dead: the run was killed before its first heartbeat"
    duration = format_duration(status.updated - status.started)
    age = format_duration(max(time.time() - status.updated, 0))
    if status.state == "running":
        return f"running for {duration}, as process {status.pid} on {status.host}"
    if status.state == "queued":
        return f"queued {age} ago: the job starts when the scheduler has a free worker"
    if status.state == "dead":
        return f"dead: the last heartbeat of process {status.pid} on {status.host} was {age} ago"
    return f"{status.state} {age} ago, after {duration}"


def _format_progress(status: Heartbeat) -> str:
    if not status.total:
        return f"{status.stage}: {status.done:,} {status.unit}" if status.done else status.stage
    percent = 100 * status.done // status.total
    text = f"{status.stage}: {status.done:,} of {status.total:,} {status.unit} ({percent}%)"
    if status.rate and (remaining_seconds := status.remaining_seconds) is not None:
        rate = f"{status.rate:,.0f}" if status.rate >= 10 else f"{status.rate:.2g}"
        text += f", {rate} {status.unit}/s, about {format_duration(remaining_seconds)} left"
    return text
