"""Compiler flags and the disk cache of the kernels.

Kernels release the GIL and never use `parallel=True`, which aborts the process when two Dask
threads call it. They do not allocate, so they are compiled without reference counting.

This is the only module that uses numba's private API: the `_nrt` flag, `FunctionCache`, and the
dispatcher's `_cache` and `_compilation_chain_init_hook`. None has a public equivalent, so
pyproject.toml bounds numba's version and tests/kernels/test_jit.py checks each use.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

type StaticLength = tuple[int, ...]
"""A tuple that is passed for its length, which numba treats as a compile-time constant."""

_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_MAX_STATIC_LENGTH = 16
MAX_COLOR_BAND_COUNT = 4


def jit_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call, and cache the machine code on disk."""
    dispatcher = numba.njit(**_JIT_OPTIONS)(function)
    # The default hook imports other packages' numba extensions, even on a cache hit.
    dispatcher._compilation_chain_init_hook = lambda: None
    # RuntimeError means that no cache directory is writable. Each process then compiles.
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _KernelCache(function)
    return dispatcher  # type: ignore[no-any-return]


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` into the kernels that call it. It must not be called from Python."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS)(function)  # type: ignore[no-any-return]


def make_static_length(length: int) -> StaticLength:
    """Return a tuple of `length` items, or an empty tuple if that is too many to unroll."""
    return (0,) * length if length <= _MAX_STATIC_LENGTH else ()


def make_static_band_count(band_count: int) -> StaticLength:
    """Return a static length for grey or colour bands. Larger counts share one compilation."""
    return make_static_length(band_count) if band_count <= MAX_COLOR_BAND_COUNT else ()


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """A cache with one file per signature, keyed by a hash of every source file in this package.

    numba's default cache numbers its files, so concurrent workers can overwrite each other's
    entries. It also ignores edits to a callee in another file, and imports the whole compiler on
    a cache hit.
    """

    def _get_entry_path(self, signature: Any, codegen: Any) -> Path:
        key = (numba.__version__, _hash_kernel_sources(), str(signature), codegen.magic_tuple())
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:20]
        return Path(self.cache_path, f"{self._impl.filename_base}.{digest}.nbc")

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            entry = pickle.loads(self._get_entry_path(signature, context.codegen()).read_bytes())
            return self._impl.rebuild(context, entry)
        except OSError, EOFError, pickle.UnpicklingError:
            _log_compilation_once()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        path = self._get_entry_path(signature, compile_result.codegen)
        temporary_path = path.with_suffix(f".{os.urandom(6).hex()}")
        with contextlib.suppress(OSError):  # After a failed write, the next process recompiles.
            self._impl.locator.ensure_cache_path()
            temporary_path.write_bytes(pickle.dumps(self._impl.reduce(compile_result)))
            temporary_path.replace(path)


@functools.cache
def _hash_kernel_sources() -> str:
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@functools.cache
def _log_compilation_once() -> None:
    logging.getLogger("kmeans_dask").info(
        "Compiling kernels for this CPU and pixel format. "
        "This takes several seconds, and the result is cached."
    )
