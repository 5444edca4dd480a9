"""Open a TIFF file, and detect truncation, which tifffile only logs."""

import contextlib
import contextvars
import logging
import operator
import struct
from collections.abc import Iterator
from typing import Any

import tifffile

from kmeans_dask.io import storage

_is_logging_suppressed = contextvars.ContextVar("is_logging_suppressed", default=False)
logging.getLogger("tifffile").addFilter(lambda record: not _is_logging_suppressed.get())


@contextlib.contextmanager
def suppress_tifffile_logging() -> Iterator[None]:
    """Drop tifffile's log records in the current context only.

    They do not name the file, and most concern tags that this package parses itself.
    """
    token = _is_logging_suppressed.set(True)
    try:
        yield
    finally:
        _is_logging_suppressed.reset(token)


@contextlib.contextmanager
def open_tiff_file(location: str) -> Iterator[tifffile.TiffFile]:
    """Open the TIFF at a path or URL."""
    with contextlib.ExitStack() as stack:
        # tifffile needs a path, not a file object, to find the other files of an OME-TIFF set.
        is_remote = storage.is_url(location)
        source = stack.enter_context(storage.open_binary(location)) if is_remote else location
        with suppress_tifffile_logging():
            file = stack.enter_context(tifffile.TiffFile(source))
        yield file


def read_page_at(file: tifffile.TiffFile, ifd_offset: int) -> tifffile.TiffPage:
    """Return the page whose IFD is at `ifd_offset`, without traversing the IFD chain."""
    if file.pages.first.offset == ifd_offset:
        return file.pages.first
    file.filehandle.seek(ifd_offset)
    with suppress_tifffile_logging():
        return tifffile.TiffPage(file, index=1)


def check_ifd_chain(file: tifffile.TiffFile) -> None:
    """Raise `EOFError` if `file` has no page, or its last page links to one past the end."""
    if not len(file.pages):
        raise EOFError("the file has no image")
    tiff_format = file.tiff
    last_offset = file.pages[-1].offset
    link_offset = _get_entry_offset(file, last_offset, _read_tag_count(file, last_offset))
    next_offset = _read_integer(file, link_offset, tiff_format.offsetformat)
    if next_offset >= file.filehandle.size - tiff_format.tagnosize:
        raise EOFError(f"the file is truncated after page {len(file.pages)}")


def check_tag_offsets(page: tifffile.TiffPage) -> None:
    """Raise `EOFError` if a tag's value, such as a colour table, extends past the file's end."""
    file = page.parent
    if (tag_count := _read_tag_count(file, page.offset)) == len(page.tags):
        return  # tifffile dropped no tag.
    for index in range(tag_count):
        entry_offset = _get_entry_offset(file, page.offset, index)
        # The specification tells readers to skip tags of an unknown field type.
        with contextlib.suppress(tifffile.TiffFileError):
            tag = tifffile.TiffTag.fromfile(file, offset=entry_offset, validate=False)
            is_known_type = tag.dtype in tifffile.TIFF.DATA_FORMATS
            if is_known_type and tag.valueoffset + tag.valuebytecount > file.filehandle.size:
                raise EOFError(f"the file is truncated before the end of its {tag.name} tag")


def check_data_offsets(page: Any) -> None:
    """Raise `EOFError` if the pixel data of a page or frame extends past the file's end."""
    offsets, byte_counts = page.dataoffsets, page.databytecounts
    # Uncompressed strips often overstate their byte count, so they are checked when they are read.
    has_raw_strips = page.keyframe.compression == 1 and not page.keyframe.is_tiled
    ends = offsets if has_raw_strips else map(operator.add, offsets, byte_counts, strict=False)
    if not offsets or max(ends) > page.parent.filehandle.size:
        raise EOFError("the file is truncated before the end of its pixel data")


def _get_entry_offset(file: tifffile.TiffFile, ifd_offset: int, index: int) -> int:
    return ifd_offset + file.tiff.tagnosize + index * file.tiff.tagsize


def _read_tag_count(file: tifffile.TiffFile, ifd_offset: int) -> int:
    return _read_integer(file, ifd_offset, file.tiff.tagnoformat)


def _read_integer(file: tifffile.TiffFile, offset: int, struct_format: str) -> int:
    """Read the integer at `offset`. Bytes past the end of the file count as zero."""
    file.filehandle.seek(offset)
    size = struct.calcsize(struct_format)
    return int(struct.unpack(struct_format, file.filehandle.read(size).ljust(size, b"\0"))[0])
