"""The errors of remote storage, and retries of the transient ones."""

import errno
import time
from collections.abc import Callable

from kmeans_dask.errors import InputError, KMeansDaskError
from kmeans_dask.redaction import redact

RETRY_DELAYS_SECONDS = (0.2, 1.0, 4.0)
# Matched by class name: each client library defines its own, and none is imported here.
_TRANSIENT_ERROR_NAMES = {
    "ConnectionError",
    "TimeoutError",
    "IncompleteRead",
    "IncompleteReadError",
    "ClientPayloadError",
    "ClientConnectionError",
    "HTTPClientError",
}
_UNREACHABLE_ERROR_NAMES = {
    "ConnectionRefusedError",
    "ClientConnectorError",
    "EndpointConnectionError",
}


class HttpStatusError(InputError, OSError):
    """A server answered with an error status that does not mean that the file is absent."""


class HttpPermissionError(HttpStatusError, PermissionError):
    """A server answered with status 401 or 403."""


def make_status_error(url: str, status: int) -> OSError:
    """Return the exception for the HTTP error `status` of a request for `url`."""
    from http.client import responses

    reason = f"HTTP {status} {responses.get(status, '')}".strip()
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, reason, redact(url))
    message = f"{url} can't be read: the server answered {reason}."
    if status in (401, 403):
        return HttpPermissionError(f"{message} Check the URL, and its credentials or signature.")
    return HttpStatusError(f"{message} Run the command again when the server is available.")


def call_with_retries[T](request: Callable[[], T]) -> T:
    """Call the idempotent `request`, and retry it with backoff if its connection is dropped."""
    delays_seconds = list(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return request()
        except Exception as error:
            causes = (error, error.__cause__)
            names = {base.__name__ for cause in causes for base in type(cause).mro()}
            if "NoCredentialsError" in names:
                raise KMeansDaskError(
                    "No S3 credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
                    "or AWS_PROFILE, or set AWS_NO_SIGN_REQUEST=YES for a public bucket."
                ) from None
            is_transient = names & _TRANSIENT_ERROR_NAMES and not names & _UNREACHABLE_ERROR_NAMES
            if not (is_transient and delays_seconds):
                raise
        time.sleep(delays_seconds.pop(0))
