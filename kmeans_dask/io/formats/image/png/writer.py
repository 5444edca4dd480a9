"""PNG and APNG writer. Each region is a horizontal strip of one frame."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kmeans_dask.core.pixels import Array, PixelFormat, Shape
from kmeans_dask.errors import OutputError
from kmeans_dask.io import icc
from kmeans_dask.io.formats.base_writer import OUTPUT_SIGNATURE, LabelEncoding, Region, Writer
from kmeans_dask.io.formats.image.png import chunks, encoding, metadata_chunks
from kmeans_dask.io.formats.image.png.chunks import Ihdr, make_chunk
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import Command

_COLOR_TYPES = {1: chunks.GRAY, 2: chunks.GRAY_ALPHA, 3: chunks.RGB, 4: chunks.RGBA}
_MAX_CHUNKS_PER_STRIP = 4


def find_unsupported_png_feature(
    pages: Sequence[Raster], command: Command, pixel_format: PixelFormat
) -> str | None:
    """Describe the first feature of the output that PNG cannot store, or return None."""
    if len(pages) > 1:
        return f"{len(pages)} pages"
    page = pages[0]
    for axis, length in zip(page.axes[:-2], page.shape, strict=False):
        if length > 1 and axis != "frame":
            return f"the {axis!r} axis (length {length})"
    if max(page.shape) >= 2**31:
        return f"{max(page.shape):,} pixels on a side"
    color_band_count = pixel_format.bands - pixel_format.alpha
    is_supported = pixel_format.dtype in ("uint8", "uint16") and color_band_count in (1, 3)
    return str(pixel_format) if command == "quantize" and not is_supported else None


def check_png_support(
    output: str, pages: Sequence[Raster], command: Command, pixel_format: PixelFormat
) -> None:
    """Raise `OutputError` if PNG cannot store the output of `command` for `pages`."""
    if feature := find_unsupported_png_feature(pages, command, pixel_format):
        can_select_rgb = feature == str(pixel_format) and pages[0].metadata.starts_with_rgb
        alternative = ", or select the colours with `bands=1,2,3`" if can_select_rgb else ""
        raise OutputError(
            f"{output}: PNG cannot store {feature}, which {pages[0].name} has. "
            f"Write .tif or .zarr instead{alternative}."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PngWriter(Writer):
    """Writes an indexed PNG if 256 8-bit entries suffice, and otherwise values or class numbers."""

    def __post_init__(self) -> None:
        label_encoding = self.label_encoding
        check_png_support(self.output, self.pages, label_encoding.command, label_encoding.format)

    def get_region_shape(self, page_index: int) -> Shape:
        *leading_shape, height, width = self.pages[page_index].shape
        return (*(1 for _ in leading_shape), min(self._strip_height, height), width)

    def encode_region(self, region: Region, labels: Array, alpha: Array | None = None) -> bytes:
        if self.label_encoding.command == "segment" or self._ihdr.color_type == chunks.INDEXED:
            samples = self.label_encoding.encode_indices(labels)
        else:
            samples = self._value_encoding.render_values(labels, alpha)
        rows = samples.reshape(labels.shape[-2], -1)
        scanlines = encoding.make_scanlines(rows, self._ihdr.bit_depth)
        if self._strips_per_frame == 1:
            return encoding.deflate_frame(scanlines)
        return encoding.deflate_strip(scanlines)

    def commit_output(self, encoded_regions: Sequence[bytes]) -> None:
        with self._open_atomic() as file:
            file.write(chunks.SIGNATURE + self._ihdr.to_chunk() + make_chunk(OUTPUT_SIGNATURE))
            file.writelines(self._make_header_chunks())
            file.writelines(self._make_data_chunks(encoded_regions))
            file.write(make_chunk(b"IEND"))

    @functools.cached_property
    def _value_encoding(self) -> LabelEncoding:
        """The label encoding, with an alpha band if no-data pixels need one."""
        label_encoding = self.label_encoding
        return label_encoding.with_alpha() if label_encoding.has_nodata else label_encoding

    @functools.cached_property
    def _ihdr(self) -> Ihdr:
        label_encoding, (height, width) = self.label_encoding, self.pages[0].shape[-2:]
        is_segmentation = label_encoding.command == "segment"
        has_per_pixel_alpha = label_encoding.preserves_alpha and label_encoding.has_translucency
        is_indexable = label_encoding.format.dtype == "uint8" and not has_per_pixel_alpha
        if label_encoding.entry_count <= 256 and (is_segmentation or is_indexable):
            return Ihdr(width, height, label_encoding.index_bits, chunks.INDEXED)
        if is_segmentation:
            return Ihdr(width, height, 16, chunks.GRAY)
        pixel_format = self._value_encoding.format
        bit_depth = 8 * np.dtype(pixel_format.dtype).itemsize
        return Ihdr(width, height, bit_depth, _COLOR_TYPES[pixel_format.bands])

    @functools.cached_property
    def _strip_height(self) -> int:
        """The rows that have one chunk's pixel count, or more if that avoids repeated decoding."""
        page, chunk_pixel_count = self.pages[0], math.prod(self.chunk_shapes[0][-2:])
        (height, width), stored_chunk_height = page.shape[-2:], page.chunks[-2]
        row_count = max(1, chunk_pixel_count // width)
        if row_count >= height:
            return height
        if self.row_alignment > 1:
            return max(row_count // self.row_alignment, 1) * self.row_alignment
        if row_count >= stored_chunk_height:
            return row_count - row_count % stored_chunk_height
        strip_count = math.ceil(stored_chunk_height / (row_count * _MAX_CHUNKS_PER_STRIP))
        return math.ceil(stored_chunk_height / strip_count)

    @property
    def _frame_count(self) -> int:
        return math.prod(self.pages[0].shape[:-2])

    @property
    def _strips_per_frame(self) -> int:
        return math.ceil(self._ihdr.height / self._strip_height)

    def _make_header_chunks(self) -> Iterator[bytes]:
        label_encoding, metadata = self.label_encoding, self.pages[0].metadata
        is_indexed = self._ihdr.color_type == chunks.INDEXED
        if label_encoding.command == "quantize":
            profile = label_encoding.format.icc
            if profile and is_indexed and label_encoding.format.color == "grey":
                profile = icc.gray_to_rgb_profile(profile)  # A colour table is always RGB.
            yield from metadata_chunks.make_color_chunks(profile, metadata)
        if is_indexed:
            table = self._make_color_table()
            yield make_chunk(b"PLTE", table[:, :3].tobytes())
            if alpha_values := table[:, 3].tobytes().rstrip(b"\xff"):
                yield make_chunk(b"tRNS", alpha_values)
        elif label_encoding.command == "segment":
            yield make_chunk(b"tRNS", bytes(2))
        yield from metadata_chunks.make_metadata_chunks(metadata)
        if self._frame_count > 1:
            yield metadata_chunks.make_animation_control_chunk(self._frame_count, metadata)

    def _make_color_table(self) -> Array:
        """Make the RGBA colour of each stored index."""
        label_encoding = self.label_encoding
        table = np.zeros((label_encoding.entry_count, 4), np.uint8)
        if label_encoding.command == "segment":
            table[1:] = label_encoding.colors
            return table
        values, pixel_format = label_encoding.values, label_encoding.format
        has_alpha_values = pixel_format.alpha and not label_encoding.preserves_alpha
        table[: len(values), :3] = values[:, : pixel_format.bands - pixel_format.alpha]
        table[: len(values), 3] = values[:, -1] if has_alpha_values else 255
        return table

    def _make_data_chunks(self, strips: Sequence[bytes]) -> Iterator[bytes]:
        metadata, sequence_numbers = self.pages[0].metadata, itertools.count()
        strip_count = self._strips_per_frame
        for frame_index, start in enumerate(range(0, len(strips), strip_count)):
            if self._frame_count > 1:
                yield metadata_chunks.make_frame_control_chunk(
                    next(sequence_numbers), frame_index, self._ihdr, metadata
                )
            parts: Iterable[bytes] = (strips[start + index] for index in range(strip_count))
            for part in encoding.join_strips(parts) if strip_count > 1 else parts:
                if frame_index:
                    yield make_chunk(b"fdAT", next(sequence_numbers).to_bytes(4), part)
                else:
                    yield make_chunk(b"IDAT", part)
