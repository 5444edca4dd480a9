"""The kinds of output, and the location of their state directory.

The state directory is hidden. It is inside an output directory, or next to an output file:

```
state.json   the format version, the input root, and the settings that produced the outputs
journal/     JSON lines: the write intents, and a record for each processed input
blobs/       the shared palette, and checkpoints of the fit
runs/        the lock file, which also holds the heartbeat, the lease, and stop requests
```
"""

import contextlib
import errno
import posixpath
from collections.abc import Iterator
from typing import IO

import msgspec

from kmeans_dask.errors import OutputError
from kmeans_dask.io.storage import compute_digest, normalize_path, open_atomic

STATE_DIRECTORY_NAME = ".kmeans-dask"
# File systems limit a name to 255 bytes, and the state directory's name extends the output's.
_MAX_OUTPUT_NAME_BYTES = 200


class _BaseOutput(msgspec.Struct, frozen=True, tag=True):
    path: str
    """An absolute path or a URL. The constructor normalizes it."""

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "path", normalize_path(self.path))


class FileOutput(_BaseOutput, frozen=True):
    """An output that is one file or one Zarr store."""

    @property
    def base_directory(self) -> str:
        """The directory to which the journal's output names are relative."""
        return posixpath.dirname(self.path)

    @property
    def state_directory(self) -> str:
        name = posixpath.basename(self.path)
        if len(name.encode(errors="replace")) > _MAX_OUTPUT_NAME_BYTES:
            name = f"{compute_digest(name):x}"
        return posixpath.join(self.base_directory, f".{name}{STATE_DIRECTORY_NAME}")


class DirectoryOutput(_BaseOutput, frozen=True):
    """A directory that receives one output for each input."""

    @property
    def base_directory(self) -> str:
        """The directory to which the journal's output names are relative."""
        return self.path

    @property
    def state_directory(self) -> str:
        return posixpath.join(self.path, STATE_DIRECTORY_NAME)


class AttachedOutput(DirectoryOutput, frozen=True):
    """The label image NAME of each field below ROOT. `path` is ROOT/labels/NAME, only a name."""

    @property
    def label_name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def base_directory(self) -> str:
        """The directory to which the journal's output names are relative."""
        return posixpath.dirname(posixpath.dirname(self.path))

    @property
    def state_directory(self) -> str:
        return FileOutput(f"{self.base_directory}/labels-{self.label_name}").state_directory


type Output = FileOutput | DirectoryOutput | AttachedOutput


def list_output_candidates(path: str) -> list[Output]:
    """Return each kind of output that `path` may name."""
    candidates: list[Output] = [DirectoryOutput(path), FileOutput(path)]
    is_label_path = posixpath.basename(candidates[1].base_directory) == "labels"
    return [*candidates, AttachedOutput(path)] if is_label_path else candidates


@contextlib.contextmanager
def wrap_state_errors(directory: str) -> Iterator[None]:
    """Convert an `OSError` from writing job state in `directory` to an `OutputError`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write the job state to {directory}: {error.strerror or error}. "
            f"{_suggest_fix(error)} or choose another output, then run the command again."
        ) from error


def make_damage_error(location: str) -> OutputError:
    """Return the error for the state file `location`, whose content is invalid or missing."""
    return OutputError(
        f"The job state {location} is damaged. "
        "Pass `overwrite=True` to restart the job, or choose another output."
    )


@contextlib.contextmanager
def wrap_delete_errors(location: str) -> Iterator[None]:
    """Convert an `OSError` from deleting `location` to an `OutputError`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot delete {location}: {error.strerror or error}. "
            "Grant the permission to delete it, then run the command again."
        ) from error


@contextlib.contextmanager
def wrap_write_errors(location: str) -> Iterator[None]:
    """Convert an `OSError` from writing `location` to an `OutputError`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write {location}: {error.strerror or error}. "
            f"{_suggest_fix(error)}, then run the command again."
        ) from error


@contextlib.contextmanager
def open_auxiliary_output(location: str) -> Iterator[IO[bytes]]:
    """Open a report, a manifest or a table for an atomic write."""
    with wrap_write_errors(location), open_atomic(location, durable=True) as file:
        yield file


def _suggest_fix(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free disk space"
    return "Grant the permission" if isinstance(error, PermissionError) else "Remove the cause"
