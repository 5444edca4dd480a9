"""The package's exceptions. Each message names the cause, the values and the fix."""

import re

from kmeans_dask.redaction import redact

# What the dynamic loader, the threading module and the system report when an allocation fails.
_ALLOCATION_FAILURE = re.compile(
    r"failed to map segment|cannot map zero-fill|cannot allocate memory|can't start new thread",
    re.IGNORECASE,
)


class KMeansDaskError(Exception):
    """Base class of failures with a known cause.

    The command line prints the message without a traceback, and exits with `exit_status`.
    Credentials in URLs are removed from the message.
    """

    exit_status = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class UsageError(KMeansDaskError, ValueError):
    """An option has an invalid value, or two options conflict."""

    exit_status = 2


class InputError(KMeansDaskError):
    """An input cannot be read or used. The other inputs of an archive are still processed."""


class NoValidPixelsError(InputError):
    """Every pixel of a fit is no data."""


class OutputError(KMeansDaskError):
    """An output cannot be written, or writing it would destroy data."""


class JobStopped(KMeansDaskError):
    """The job received a stop request."""

    def __str__(self) -> str:
        return "Stopped. Run the same command again to continue."


class ClusterError(KMeansDaskError):
    """The cluster is unreachable or cannot run the tasks."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes is a failed allocation, as under `ulimit -v`."""
    while error is not None:
        is_system_error = isinstance(error, ImportError | OSError | RuntimeError)
        if isinstance(error, MemoryError) or (
            is_system_error and _ALLOCATION_FAILURE.search(str(error))
        ):
            return True
        error = error.__cause__ or error.__context__
    return False
