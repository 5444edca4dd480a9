"""Write a TIFF in the order of a Cloud-Optimized GeoTIFF (COG).

All image file directories (IFDs) come first. The tiles follow from the coarsest level to the full
resolution, each level in row-major order.

tifffile needs the choice of BigTIFF in advance, writes one image at a time, and cannot compress
samples of fewer than 8 bits. Writing the IFDs here avoids all three limits.
"""

import io
import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.io.formats.base_writer import OUTPUT_SIGNATURE
from kmeans_dask.io.formats.embedded.ifd import append_ifd
from kmeans_dask.io.geo.tiff_tags import LONG, LONG8, Tag, make_tag

MAX_CLASSIC_TIFF_BYTES = 1 << 32

_HEADER_BYTES = 16
_TILE_OFFSETS_TAG, _TILE_BYTE_COUNTS_TAG, _SUB_IFDS_TAG = 324, 325, 330


@dataclass(eq=False)
class ImageFileDirectory:
    """The IFD of one tiled image."""

    tags: Sequence[Tag]
    tile_table: np.ndarray[Any, np.dtype[np.uint64]]
    """Shape (tile rows, tile columns, 2): each tile's offset in `tile_file`, and byte count."""
    level_index: int = 0
    sub_ifds: list[ImageFileDirectory] = field(default_factory=list)

    @property
    def byte_counts(self) -> Array:
        return self.tile_table[..., 1].ravel()


def write_tiff(file: IO[bytes], ifds: Sequence[ImageFileDirectory], tile_file: IO[bytes]) -> None:
    """Write the chain `ifds` to `file`, followed by their tiles from `tile_file`."""
    file_order = [ifd for parent in ifds for ifd in (parent, *parent.sub_ifds)]
    data_order = sorted(file_order, key=lambda ifd: -ifd.level_index)
    data_sizes = [int(ifd.byte_counts.sum()) for ifd in data_order]
    # The size of an IFD does not depend on the offsets in it, so a pass with zeros locates all.
    ifd_offsets: dict[ImageFileDirectory, int] = defaultdict(int)
    for is_bigtiff in (False, True):
        header_size = len(_encode_header(ifds, ifd_offsets, defaultdict(int), is_bigtiff))
        if header_size + sum(data_sizes) < MAX_CLASSIC_TIFF_BYTES:
            break
    data_starts = itertools.accumulate(data_sizes, initial=header_size)
    data_offsets = dict(zip(data_order, data_starts, strict=False))
    file.write(_encode_header(ifds, ifd_offsets, data_offsets, is_bigtiff))
    for tile_row in itertools.chain.from_iterable(ifd.tile_table for ifd in data_order):
        for offset, byte_count in tile_row.tolist():
            tile_file.seek(offset)
            file.write(tile_file.read(byte_count))


def _encode_header(
    ifds: Sequence[ImageFileDirectory],
    ifd_offsets: dict[ImageFileDirectory, int],
    data_offsets: dict[ImageFileDirectory, int],
    is_bigtiff: bool,
) -> bytes:
    """Return all that precedes the tiles, and update `ifd_offsets`, from which links are taken."""
    offset_type = LONG8 if is_bigtiff else LONG
    buffer = io.BytesIO()

    def append_chain(chain: Sequence[ImageFileDirectory]) -> None:
        for ifd, next_ifd in itertools.zip_longest(chain, chain[1:]):
            byte_counts = ifd.byte_counts
            tile_offsets = data_offsets[ifd] + byte_counts.cumsum() - byte_counts
            tags = [
                *ifd.tags,
                (_TILE_OFFSETS_TAG, offset_type, len(byte_counts), tile_offsets),
                (_TILE_BYTE_COUNTS_TAG, LONG, len(byte_counts), byte_counts),
            ]
            if sub_ifd_offsets := [ifd_offsets[sub_ifd] for sub_ifd in ifd.sub_ifds]:
                tags.append(make_tag(_SUB_IFDS_TAG, offset_type, sub_ifd_offsets))
            next_offset = ifd_offsets[next_ifd] if next_ifd else 0
            ifd_offsets[ifd] = append_ifd(buffer, tags, is_bigtiff, next_offset)
            append_chain(ifd.sub_ifds)

    if is_bigtiff:
        header = struct.pack("<2sHHHQ", b"II", 43, 8, 0, ifd_offsets[ifds[0]])
    else:
        header = struct.pack("<2sHI", b"II", 42, ifd_offsets[ifds[0]])
    buffer.write(header.ljust(_HEADER_BYTES, b"\0") + OUTPUT_SIGNATURE)
    append_chain(ifds)
    return buffer.getvalue()
