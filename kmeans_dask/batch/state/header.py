"""`state.json`: the format version, the settings and the input root of a ledger."""

import json

import msgspec

from kmeans_dask.batch.state.fingerprint import SettingsFingerprint
from kmeans_dask.batch.state.journal import encode_line, read_segment_roots
from kmeans_dask.batch.state.paths import Output, make_damage_error
from kmeans_dask.errors import OutputError
from kmeans_dask.io import storage

STATE_VERSION = 2


class LedgerHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `state.json`."""

    version: int = STATE_VERSION
    generation: int
    """Incremented when the settings or the shared palette change, which makes all results stale."""
    settings: SettingsFingerprint
    root: str = ""
    """The directory to which the journal's input names are relative. A move changes only this."""
    root_id: int = 0
    """Distinguishes `root` from its copies. A rename keeps it."""
    base_directory: str = ""
    """`Output.base_directory` at the last write, to follow a root that moves with the output."""
    version_1_root: str = ""
    """The value of `root` in version 1 segments, whose input names are absolute."""
    version_1_root_id: int = 0
    version_1_aliases: dict[str, str] = {}
    """The present key of each URL that version 1 segments name without its query."""


def read_header(output: Output) -> LedgerHeader | None:
    """Return the header of the ledger of `output`, or None if there is no ledger."""
    path = f"{output.state_directory}/state.json"
    try:
        fields = json.loads(storage.read_bytes(path))
        if (version := fields["version"]) in (1, STATE_VERSION):
            header = msgspec.convert(fields, LedgerHeader)
            return _add_version_1_root(header, output) if version == 1 else header
    except FileNotFoundError, NotADirectoryError:
        return None
    except (ValueError, LookupError, TypeError) as error:
        raise make_damage_error(path) from error
    raise OutputError(
        f"The job state in {output.state_directory} has format version {version}, but this "
        f"release reads versions 1 to {STATE_VERSION}. "
        "Pass `overwrite=True` to restart the job, or choose another output."
    )


def write_header(output: Output, header: LedgerHeader) -> None:
    """Replace `state.json` durably."""
    storage.write_bytes(f"{output.state_directory}/state.json", encode_line(header), durable=True)


def compute_root_id(root: str) -> int:
    return storage.compute_digest(root)


def _add_version_1_root(header: LedgerHeader, output: Output) -> LedgerHeader:
    """Set the root to the widest one that contains the root of the last run."""
    roots = read_segment_roots(f"{output.state_directory}/journal") or [""]
    root = min((root for root in roots if is_below_root(roots[-1], root)), key=len)
    root_id = compute_root_id(root)
    return msgspec.structs.replace(
        header, root=root, root_id=root_id, version_1_root=root, version_1_root_id=root_id
    )


def is_below_root(location: str, root: str) -> bool:
    """Return whether `root` contains `location`. The empty root contains every file system."""
    return not root or storage.is_relative_to(location, root)
