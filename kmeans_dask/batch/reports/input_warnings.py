"""Collection of the warnings that readers and writers log while one input is processed."""

import contextlib
import contextvars
import logging
import os
from collections.abc import Iterator

from kmeans_dask import execution

_EXECUTION_DIRECTORY = os.path.join(os.path.dirname(execution.__file__), "")
_messages = contextvars.ContextVar[list[str] | None]("input_warnings", default=None)


@contextlib.contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives each distinct warning that this thread logs."""
    messages: list[str] = []
    with _messages.set(messages):
        yield messages


def _store_warning(record: logging.LogRecord) -> bool:
    messages = _messages.get()
    # The execution layer warns about the cluster, and not about the input.
    if (
        messages is not None
        and record.levelno == logging.WARNING
        and not record.pathname.startswith(_EXECUTION_DIRECTORY)
        and (message := record.getMessage()) not in messages
    ):
        messages.append(message)
    return True


logging.getLogger("kmeans_dask").addFilter(_store_warning)
