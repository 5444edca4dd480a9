"""The `keep_times` option, which gives each result the modification time of its input."""

import contextlib
import datetime
import os
from collections.abc import Sequence

from kmeans_dask.batch.plan import JobPlan
from kmeans_dask.batch.state.job_state import JobState
from kmeans_dask.batch.state.paths import wrap_write_errors
from kmeans_dask.io import storage
from kmeans_dask.io.sources import list_source_files

_REMOTE_TIME_KEYS = ("LastModified", "last_modified", "Last-Modified", "mtime", "created")


def copy_modification_times(plan: JobPlan, state: JobState) -> list[str]:
    """Set the time of the result of each finished input. Return the inputs that have no time."""
    undated_inputs = []
    for input_file in plan.inputs:
        input_state = state.get_input_state(input_file.location)
        if not (input_state and input_state.status == "done"):
            continue
        source, output = plan.get_source(input_file), state.get_output_path(input_state)
        time_ns = _read_latest_time(list_source_files(source))
        if time_ns is None:
            undated_inputs.append(input_file.location)
        elif output:
            with wrap_write_errors(output):
                if (status := os.stat(output)).st_mtime_ns != time_ns:
                    os.utime(output, ns=(status.st_atime_ns, time_ns))
    return undated_inputs


def _read_latest_time(locations: Sequence[str]) -> int | None:
    """Return the latest modification time, in nanoseconds, of the files at or below `locations`."""
    times: list[int | None] = []
    with contextlib.suppress(OSError, ValueError):
        for entry in filter(None, map(storage.stat_path, locations)):
            files = storage.walk_files(entry.location) if entry.is_directory else [entry]
            times += map(_read_time, files)
    return max((time_ns for time_ns in times if time_ns is not None), default=None)


def _read_time(file: storage.FileInfo) -> int | None:
    if isinstance(file.version, int):
        return file.version
    filesystem, path = storage.get_filesystem(file.location)
    details = storage.call_with_retries(lambda: filesystem.info(path))
    value = next(filter(None, map(details.get, _REMOTE_TIME_KEYS)), None)
    if isinstance(value, str):
        from email.utils import parsedate_to_datetime

        value = parsedate_to_datetime(value)
    seconds = value.timestamp() if isinstance(value, datetime.datetime) else value
    return None if seconds is None else round(seconds * 1e6) * 1000
