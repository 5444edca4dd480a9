"""The types of the journal's lines, and the state that they define for each input.

The tags and the encoded field names are stored in users' ledgers, and must not change.
"""

import functools
import re
import sys
from collections.abc import Sequence
from typing import Literal, get_args

import msgspec

from kmeans_dask.io.storage import compute_digest, is_url
from kmeans_dask.redaction import redact
from kmeans_dask.settings import Format

# Longest first, so that '.ome.zarr' matches before '.zarr'.
OUTPUT_SUFFIXES = tuple(sorted((f".{name}" for name in get_args(Format)), key=len, reverse=True))
# These parameters authorize a request. They change while the resource stays the same.
_CREDENTIAL_PARAMETER = re.compile(r"(x-amz-.*|x-goog-.*|access_token|api_?key)=", re.IGNORECASE)
_SIGNATURE_PARAMETER = re.compile(r"(signature|sig)=", re.IGNORECASE)
_SIGNATURE_SCOPE_PARAMETER = re.compile(
    r"(signature|sig|expires|policy|awsaccesskeyid|googleaccessid|key-pair-id"
    r"|s[eiprstv]|spr|srt|sip|sk\w+)=",
    re.IGNORECASE,
)


class SegmentHeader(msgspec.Struct, frozen=True, tag="Heading"):
    """The first line of each journal segment."""

    generation: int
    """The job owns the outputs of earlier generations, which are stale."""
    root: str
    root_id: int | None = None
    """`LedgerHeader.root_id`. It is None in version 1, where input names are absolute."""


class WriteIntent(msgspec.Struct, frozen=True, omit_defaults=True, tag="Claim", gc=False):
    """A write-ahead entry: a run is about to write the output of `input` at `stem` + `suffix`."""

    input: str
    stem: str
    suffix: str | None = msgspec.field(default=None, name="ending")
    """None if the format is chosen from the input's header."""


class Invalidation(msgspec.Struct, frozen=True, tag=True):
    """The result of `input` must be written again."""

    input: str


class Removal(msgspec.Struct, frozen=True, tag=True):
    """The job no longer has `input` or a result of it."""

    input: str


class ClassStatistics(msgspec.Struct, frozen=True):
    """One input's contribution to a class table, by class and band, in physical units."""

    means: list[list[float]]
    variances: list[list[float]]
    band_names: tuple[str, ...]
    pixel_area: tuple[float, str] | None = None
    """The area of one pixel and its unit, which release 0.1.0 stored instead of `measures`."""
    band_counts: list[list[int]] | None = None
    """Under `min_bands`, the number of valid values behind each mean."""
    measures: dict[str, list[float]] = {}
    """The area and the volume of each class, by column name."""


class ClassRows(msgspec.Struct, frozen=True):
    """The image table's rows for one time point. Each list has an item for each class."""

    indices: dict[str, int]
    """The index along each axis that has a column, such as 't'."""
    colors: list[str]
    """Empty if the bands are not colours."""
    counts: list[int]
    measures: dict[str, list[float]]
    means: list[list[float | None]]


class ImageStatistics(msgspec.Struct, frozen=True):
    """One input's contribution to an image table."""

    band_names: list[str]
    class_names: tuple[str, ...]
    groups: list[ClassRows]


class InputRecord(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag="Record", gc=False
):
    """The outcome of processing one input. Most fields are columns of the manifest.

    The statistics describe the output as written, and are None where they do not apply.
    """

    input: str
    status: Literal["done", "failed", "larger"]
    """'larger' means that `skip_if_larger` discarded the output."""
    fingerprint: int = 0
    """`InputFile.fingerprint` from before the input was read, or 0 in version 1."""
    mtime_fingerprint: int = msgspec.field(default=0, name="stamp")
    input_digest: int = 0
    """`compute_input_digest` from before the input was decoded, or 0 if it was not computed."""
    output: str | None = None
    """The output's location, if the status is 'done'."""
    cause: str | None = None
    """The error message, if the status is 'failed'."""
    pixels: int | None = None
    valid_pixels: int | None = None
    k: int | None = None
    n_iter: int | None = None
    sse: float | None = None
    mse: float | None = None
    psnr: float | None = None
    """Infinite if the output equals the input."""
    seconds: float | None = None
    bytes_in: int = 0
    bytes_out: int = 0
    """The output's stored size. A later run compares it to detect a modified output."""
    sha256: str | None = None
    counts: list[int] | None = None
    """The pixel count of each label, if all inputs share a palette."""
    classes: ClassStatistics | None = None
    image_statistics: ImageStatistics | None = None
    warnings: tuple[str, ...] = ()
    """The warnings about the input or its output, such as why it has no valid pixel."""
    mask_file: str | None = None
    """The input's own mask, relative to the input's parent directory."""
    stack_files: tuple[str, ...] = ()
    """The files of a stack in band order, relative to the directory of `input` where possible."""

    def supports_table(self, option: str) -> bool:
        """Return whether the record has the statistics for the table of `option`."""
        return bool(self.classes if option == "class_table" else self.image_statistics)


type JournalEntry = WriteIntent | InputRecord | Invalidation | Removal


class InputState(msgspec.Struct, gc=False):
    """The state of one input after its journal entries. The driver holds one for each input."""

    stem: str | None = None
    """The output's relative path without its suffix. It never changes once assigned."""
    suffix: str | None = None
    """The suffix of the last recorded output."""
    size: int = 0
    """The size in bytes of the last recorded output."""
    fingerprint: int = 0
    generation: int = 0
    """The generation of the last entry."""
    root_id: int = 0
    """The root whose file the output was written from, or was last compared with."""
    status: str = "pending"
    """The status of the last entry if that is a record, and otherwise 'pending'."""
    intents: tuple[str | None, ...] = ()
    """The suffixes of the write intents since the last recorded output, the latest one last."""
    is_invalidated: bool = False
    record_offset: int = -1
    """The position of the last entry in the record spool, if it is a record."""
    result_offset: int = -1
    """The position of the last 'done' record."""

    def is_finished(self, generation: int) -> bool:
        """Return whether the input was processed in `generation`, in whichever version."""
        return self.generation == generation and self.status in ("done", "larger")

    def list_intended_suffixes(self) -> list[str]:
        """Return the suffixes with which a run may have written an output without recording it."""
        return _expand_suffixes(self.intents)

    def list_abandoned_suffixes(self) -> list[str]:
        """Return those of `list_intended_suffixes` that belong to another `format` option."""
        return _expand_suffixes([suffix for suffix in self.intents if suffix != self.intents[-1]])

    def apply_entry(
        self,
        entry: WriteIntent | InputRecord | Invalidation,
        generation: int,
        root_id: int,
        offset: int,
    ) -> None:
        """Update the state. `offset` is the position that a record has in the spool."""
        self.generation = generation
        if isinstance(entry, InputRecord):
            self.status, self.fingerprint = sys.intern(entry.status), entry.fingerprint
            self.record_offset = offset
            if entry.status == "done" or entry.input_digest or self.result_offset < 0:
                self.root_id = root_id
            if entry.status == "done":
                self.result_offset, self.intents, self.is_invalidated = offset, (), False
                if entry.output is not None:
                    self.stem, self.suffix = split_suffix(entry.output)
                    self.size = entry.bytes_out
            return
        self.status, self.record_offset = "pending", -1
        if isinstance(entry, WriteIntent):
            self.stem, self.root_id = entry.stem, root_id
            self.intents = _add_intent(self.intents, entry.suffix)
        else:
            self.is_invalidated = True


@functools.cache  # All inputs share a few tuples.
def _add_intent(intents: tuple[str | None, ...], suffix: str | None) -> tuple[str | None, ...]:
    return (*dict.fromkeys(intents), suffix)


def _expand_suffixes(suffixes: Sequence[str | None]) -> list[str]:
    return list(OUTPUT_SUFFIXES) if None in suffixes else [s for s in suffixes if s is not None]


def split_suffix(name: str) -> tuple[str, str]:
    """Split 'a/b.ome.zarr' into 'a/b' and '.ome.zarr'. The suffix is '' unless it is a format's."""
    for suffix in OUTPUT_SUFFIXES:
        if name.endswith(suffix):
            return name[: -len(suffix)], suffix
    return name, ""


def get_input_key(location: str) -> str:
    """Return the journal's key for an input: its location without URL credentials.

    The query parameters that select a resource may be secret too, so the key has their hash.
    """
    if not is_url(location):
        return location
    if "=" not in (query := location.partition("?")[2]):
        return redact(location)
    parameters = query.split("&")
    is_signed = any(map(_SIGNATURE_PARAMETER.match, parameters))
    selectors = [
        parameter
        for parameter in parameters
        if not _CREDENTIAL_PARAMETER.match(parameter)
        and not (is_signed and _SIGNATURE_SCOPE_PARAMETER.match(parameter))
    ]
    key = redact(location.partition("?")[0])
    return f"{key}#{compute_digest(*selectors):016x}" if selectors else key
