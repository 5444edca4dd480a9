"""All uses of zarr-python that are outside its stable API, and its process-wide configuration.

`pyproject.toml` has an upper bound on zarr's version for this module.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import zarr
from zarr.errors import ZarrUserWarning

_READ_CONFIG = {
    "array.rectilinear_chunks": True,
    # The default pipeline copies each chunk on zarr's single event loop, for which all the threads
    # of a worker would queue. With it, a job on a sharded array takes a quarter longer.
    "codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline",
    "codec_pipeline.max_workers": 1,  # Tasks already run in parallel.
}


class _SharedContext:
    """A reference-counted context manager, for process-wide state that several threads need.

    If each thread saved and restored the state itself, overlapping blocks would corrupt it.
    """

    def __init__(self, create_context: Callable[[], contextlib.AbstractContextManager[Any]]):
        self._create_context = create_context
        self._lock = threading.Lock()
        self._exit_stack = contextlib.ExitStack()
        self._reference_count = 0

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with self._lock:
            if self._reference_count == 0:
                self._exit_stack.enter_context(self._create_context())
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if self._reference_count == 0:
                    self._exit_stack.close()


use_read_config = _SharedContext(lambda: zarr.config.set(_READ_CONFIG)).activate
"""Apply the configuration for opening and reading arrays, and then restore the caller's."""

suppress_zarr_warnings = _SharedContext(
    lambda: warnings.catch_warnings(action="ignore", category=ZarrUserWarning)
).activate
"""Ignore zarr's advice on codecs and consolidated metadata, on which a user cannot act."""


def is_unsupported_dtype_error(error: ValueError) -> bool:
    """Return whether zarr rejected an array's data type. It has no exception class for that."""
    return str(error).startswith("No Zarr data type found")
