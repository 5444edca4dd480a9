"""Every use of undocumented tifffile behaviour.

tests/io/tiff/test_tifffile_internals.py checks each one. Run it before raising the upper bound on
tifffile's version in pyproject.toml.
"""

from typing import Any

import tifffile


class _RaisingFillValue:
    def __bool__(self) -> bool:
        raise EOFError("a strip or tile decodes to too few pixels")


def disable_segment_padding(page: Any) -> None:
    """Make `page.decode` raise `EOFError` for a short strip or tile. Call before its first use.

    tifffile has no option for this: it logs an error, tests the truth of `page.fillvalue`, and
    pads the segment with it. The log record is not reliable, because the user can disable it.
    """
    page.fillvalue = _RaisingFillValue()


def release_page_tables(*pages: Any) -> None:
    """Free the tags and segment tables of `pages`, which are unusable afterwards.

    Pages are part of reference cycles, so their tables would stay in memory until the next
    garbage collection.
    """
    for page in pages:
        page.dataoffsets = page.databytecounts = ()
        page.tags = tifffile.TiffTags()
