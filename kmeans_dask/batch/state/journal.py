"""An append-only log of JSON lines that survives a kill or a power failure, on any storage."""

import contextlib
import itertools
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from kmeans_dask.batch.state.paths import make_damage_error, wrap_state_errors
from kmeans_dask.batch.state.records import (
    InputRecord,
    Invalidation,
    JournalEntry,
    Removal,
    SegmentHeader,
    WriteIntent,
)
from kmeans_dask.errors import OutputError
from kmeans_dask.io.storage import (
    is_url,
    list_directory,
    open_binary,
    sync_descriptor,
    sync_path,
    sync_paths,
    write_bytes,
)

FLUSH_INTERVAL_SECONDS = 0.5
# Object stores cannot append, so each flush uploads the segment again until it has this size.
MAX_OBJECT_BYTES = 256 * 1024
_SEGMENT_NAME = re.compile(r"\d{8}\.jsonl")
_LINE_TYPE = SegmentHeader | WriteIntent | InputRecord | Invalidation | Removal
_ENCODER = msgspec.json.Encoder()
_DECODER: msgspec.json.Decoder[SegmentHeader | JournalEntry] = msgspec.json.Decoder(_LINE_TYPE)


def encode_line(value: Any) -> bytes:
    """Encode `value`, which may contain structs and dataclasses, as one line of JSON."""
    try:
        if b"null" not in (line := _ENCODER.encode(value)):
            return line + b"\n"
    except UnicodeEncodeError:
        pass
    # `json` is ten times slower, but preserves infinity and file names that are not UTF-8.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode() + b"\n"


def list_segments(directory: str) -> list[str]:
    """Return the locations of the journal's segment files, oldest first."""
    return sorted(
        file.location for file in list_directory(directory) if _SEGMENT_NAME.fullmatch(file.name)
    )


def decode_line(line: bytes) -> SegmentHeader | JournalEntry:
    """Return the value of a journal line, or raise `ValueError`."""
    try:
        return _DECODER.decode(line)
    except msgspec.DecodeError:  # Standard JSON has no infinity and no lone surrogates.
        value: SegmentHeader | JournalEntry = msgspec.convert(json.loads(line), _LINE_TYPE)
        return value


def read_entries(directory: str) -> Iterator[tuple[SegmentHeader, JournalEntry, bytes]]:
    """Yield each entry of the journal with its segment's header and its line, oldest first.

    Raise `OutputError` for an invalid line. Only a segment's last line may be incomplete, after a
    kill, a full disk or a power failure, because no run appends to another run's segment.
    """
    for segment in list_segments(directory):
        header = None
        for line, value in _read_lines(segment):
            if isinstance(value, SegmentHeader):
                header = value
            elif header:
                yield header, value, line
            else:
                raise make_damage_error(segment)


def read_segment_roots(directory: str) -> list[str]:
    """Return the root in the header of each segment, oldest first."""
    first_lines = (itertools.islice(_read_lines(path), 1) for path in list_segments(directory))
    values = (value for _, value in itertools.chain.from_iterable(first_lines))
    return [value.root for value in values if isinstance(value, SegmentHeader)]


def _read_lines(segment: str) -> Iterator[tuple[bytes, SegmentHeader | JournalEntry]]:
    with open_binary(segment) as file:
        for line in file:
            if line.endswith(b"\n"):
                try:
                    yield line, decode_line(line)
                except ValueError as error:
                    raise make_damage_error(segment) from error


class JournalWriter:
    """A thread-safe writer of new segments in `directory`, each of which starts with `header`."""

    def __init__(self, directory: str, header: Any) -> None:
        self._directory = directory
        self._encoded_header = encode_line(header)
        segment_numbers = (int(location[-14:-6]) for location in list_segments(directory))
        self._segment_number = max(segment_numbers, default=0)
        self._segment: str | None = None
        self._uploaded_bytes = b""
        self._pending_lines: list[bytes] = []
        self._unsynced_paths: list[str] = []
        self._last_flush_failed = False
        # The slow flush of results blocks neither `append` nor `write_ahead`.
        self._buffer_mutex, self._flush_mutex = threading.Lock(), threading.Lock()
        self._segment_mutex = threading.Lock()
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._run_flush_loop, name="journal", daemon=True)
        self._thread.start()

    def append(self, lines: Iterable[bytes], paths: Iterable[str] = ()) -> None:
        """Buffer `lines`, which the next flush writes once the files at `paths` are on the disk.

        Raise `OutputError` if flushing keeps failing.
        """
        with self._buffer_mutex:
            self._pending_lines += lines
            self._unsynced_paths += paths
        if self._last_flush_failed:
            self.flush()

    def write_ahead(self, lines: Iterable[bytes]) -> None:
        """Write `lines` to the disk now. They must not be about the inputs of buffered lines."""
        with self._segment_mutex, wrap_state_errors(self._directory):
            try:
                if data := b"".join(lines):
                    self._write_data(data)
            except BaseException:
                self._segment = None  # It may end in a partial line, so a retry starts a new one.
                raise

    def flush(self) -> None:
        """Write the buffered lines to the disk, after the files that they describe."""
        with self._flush_mutex:
            with self._buffer_mutex:
                lines, paths = self._pending_lines.copy(), self._unsynced_paths.copy()
            try:
                with wrap_state_errors(self._directory):
                    sync_paths(paths)
                self.write_ahead(lines)
            except BaseException:
                self._last_flush_failed = True
                raise
            self._last_flush_failed = False
            with self._buffer_mutex:
                del self._pending_lines[: len(lines)], self._unsynced_paths[: len(paths)]

    def close(self) -> None:
        self._close_event.set()
        self._thread.join()
        self.flush()

    def _run_flush_loop(self) -> None:
        while not self._close_event.wait(FLUSH_INTERVAL_SECONDS):
            with contextlib.suppress(OutputError):  # The next `append` or `close` raises it.
                self.flush()

    def _write_data(self, data: bytes) -> None:
        is_new_segment = self._segment is None or len(self._uploaded_bytes) > MAX_OBJECT_BYTES
        if self._segment is None or is_new_segment:
            self._segment_number += 1
            self._segment = f"{self._directory}/{self._segment_number:08}.jsonl"
            self._uploaded_bytes = b""
            data = self._encoded_header + data
        if is_url(self._segment):
            write_bytes(self._segment, self._uploaded_bytes + data)
            self._uploaded_bytes += data
        else:
            os.makedirs(self._directory, exist_ok=True)
            with open(self._segment, "ab") as file:
                file.write(data)
                file.flush()
                sync_descriptor(file.fileno())
            if is_new_segment:
                sync_path(self._directory)
                sync_path(os.path.dirname(self._directory))
