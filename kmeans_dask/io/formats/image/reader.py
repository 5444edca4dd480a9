"""The `Raster` of a picture file, such as a PNG or a JPEG, built from its `ImageHeader`."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kmeans_dask.core.pixels import Array, MaskedChunk, Shape, Window
from kmeans_dask.errors import InputError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.image.header import Decoder, ImageHeader
from kmeans_dask.io.formats.image.samples import scale_to_full_range
from kmeans_dask.io.formats.image.sequential import (
    extract_windows,
    make_contiguous,
    reorient_via_temporary_file,
)
from kmeans_dask.io.formats.image.tags import read_tags
from kmeans_dask.io.formats.orientation import (
    apply_orientation,
    get_oriented_shape,
    is_identity_orientation,
)
from kmeans_dask.io.geo.sidecar_search import SidecarPaths, find_sidecars
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.io.raster import Raster, wrap_read_errors
from kmeans_dask.settings import ReadOptions

if TYPE_CHECKING:
    from kmeans_dask.io.geo.band_metadata import BandMetadata

logger = logging.getLogger("kmeans_dask")

STREAMING_THRESHOLD_PIXELS = 1 << 25
"""An image up to this size is decoded in one call, which is faster than streaming."""
MAX_IN_MEMORY_PIXELS = 250 * 10**6
MAX_STREAMED_PIXELS = 10 * 10**9

_JPEG_END_OF_IMAGE = b"\xff\xd9"
_STREAMED_CHUNK_HEIGHT = 16
_REORIENTED_STRIP_HEIGHT = 256
_OVERLAP_ROWS = 130  # The largest halo of a window, for the majority filter or for dithering.


@dataclass(frozen=True, kw_only=True)
class ImageRaster(Raster):
    """A static image that is decoded in one call, or an animation decoded frame by frame."""

    decoder: Decoder
    orientation: int
    max_value: int | None = None
    """The decoded value that is scaled to the white level; None to keep the values."""

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        overlap = _OVERLAP_ROWS if len(self.shape) == 2 else 0
        with wrap_read_errors(self.name):
            for values in extract_windows(self._decode_blocks, windows, overlap):
                if self.max_value:
                    values = scale_to_full_range(values, self.max_value)
                all_valid = not self.format.alpha or values[..., -1].all()
                yield MaskedChunk(values, None if all_valid else values[..., -1] != 0)

    def _decode_blocks(self) -> Iterator[Array]:
        for stored_frame in self.decoder(self.name):
            frame = make_contiguous(apply_orientation(stored_frame, self.orientation))
            self._check_block(frame, self.shape[-2:])
            yield frame if len(self.shape) == 2 else frame[None]

    def _check_block(self, values: Array, shape: Shape) -> None:
        expected_shape = (*shape, self.format.bands)
        if (values.shape, values.dtype.name) != (expected_shape, self.format.dtype):
            raise ValueError(
                f"it decodes to {values.dtype} {values.shape}, but its header gave "
                f"{self.format.dtype} {expected_shape}; it may have changed during the run"
            )


@dataclass(frozen=True, kw_only=True)
class StreamedImageRaster(ImageRaster):
    """A static image that is decoded one horizontal strip at a time."""

    def _decode_blocks(self) -> Iterator[Array]:
        strips = self.decoder(self.name)
        if not is_identity_orientation(self.orientation):
            stored_shape = get_oriented_shape(self.shape, self.orientation)
            strips = reorient_via_temporary_file(
                strips, stored_shape, self.format, self.orientation, _REORIENTED_STRIP_HEIGHT
            )
        for strip in strips:
            self._check_block(strip, (len(strip), self.shape[1]))
            yield strip


def open_image_raster(
    location: str, header: ImageHeader, file_size: int, options: ReadOptions
) -> Raster | None:
    """Build the raster of the file at `location` from its `header` and its sidecar files.

    Return None for a map whose no-data mask only GDAL can read.
    """
    _check_size(location, header, file_size)
    orientation, metadata, display_format = read_tags(header, options)
    if any(sidecars := find_sidecars(location, is_tiff=False)):
        if not (extended_metadata := _add_sidecar_metadata(location, metadata, sidecars, header)):
            return None
        metadata = extended_metadata
        orientation = 1 if metadata.geo else orientation  # GIS software ignores the tag.
    height, width = get_oriented_shape(header.shape, orientation)
    is_large = height * width > STREAMING_THRESHOLD_PIXELS
    decode_strips = header.decode_strips if is_large else None
    chunks = (min(_STREAMED_CHUNK_HEIGHT, height) if decode_strips else height, width)
    is_measurement = (
        options.stack
        or metadata.is_scaled
        or metadata.has_nodata
        or (header.pixel_format.color != "rgb" and metadata.geo)
    )
    is_animated = len(header.durations) > 1
    if header.is_timing_unknown:
        logger.warning(
            "The frame timing of %s cannot be read, so each frame is given %g ms.",
            location,
            header.durations[0],
        )
    return (StreamedImageRaster if decode_strips else ImageRaster)(
        name=location,
        shape=(len(header.durations), height, width) if is_animated else (height, width),
        axes=("frame", "y", "x") if is_animated else ("y", "x"),
        # A shared palette would convert the values of a measurement that had a profile.
        format=header.pixel_format
        if metadata.is_scaled or (metadata.geo and display_format.color != "rgb")
        else display_format,
        chunks=(1, *chunks) if is_animated else chunks,
        random_access=False,
        maskable=header.pixel_format.alpha,
        metadata=metadata,
        decoder=decode_strips or header.decode_frames,
        orientation=orientation,
        max_value=None if is_measurement else header.max_value,
    )


def _add_sidecar_metadata(
    location: str, metadata: Metadata, sidecars: SidecarPaths, header: ImageHeader
) -> Metadata | None:
    from kmeans_dask.io.geo.band_metadata import BandMetadata
    from kmeans_dask.io.geo.sidecars import apply_sidecars

    band_metadata = BandMetadata()
    metadata = replace(metadata, geo=apply_sidecars(location, sidecars, None, band_metadata))
    if sidecars.aux_xml and _needs_gdal_mask(location, sidecars, header, band_metadata):
        return None
    if header.may_be_indexed:  # No-data values and scales would then refer to the indices.
        return metadata
    return replace(metadata, **band_metadata.get_metadata_fields(header.pixel_format))


def _needs_gdal_mask(
    location: str, sidecars: SidecarPaths, header: ImageHeader, band_metadata: BandMetadata
) -> bool:
    """Return whether no data is an index, a colour, a .msk file or a mask appended to a JPEG."""
    if header.durations:  # GDAL reads only the first frame.
        return False
    has_key = band_metadata.nodata_color or (header.may_be_indexed and band_metadata.band_nodata)
    # GDAL also writes a no-data index or colour as the picture's own transparency.
    if sidecars.mask or (has_key and not header.pixel_format.alpha):
        return True
    if not header.format_name.endswith("JPEG"):
        return False
    with storage.open_binary(location) as file:  # GDAL ends the mask with the image's byte count.
        mask_end = file.seek(-4, os.SEEK_END)
        if not 2 <= (image_size := int.from_bytes(file.read(4), "little")) < mask_end:
            return False
        file.seek(image_size - 2)
        return file.read(2) == _JPEG_END_OF_IMAGE


def _check_size(location: str, header: ImageHeader, file_size: int) -> None:
    height, width = header.shape
    pixel_count, frame_count = math.prod(header.shape), len(header.durations)
    if not pixel_count:
        raise ValueError(f"its header gives a size of {width} x {height}")
    limit = MAX_STREAMED_PIXELS if header.decode_strips else MAX_IN_MEMORY_PIXELS
    if pixel_count > limit:
        raise InputError(
            f"{location} is {width:,} x {height:,} pixels, which exceeds the limit of "
            f"{limit // 10**6:,} megapixels for {header.format_name}. "
            "Convert it to tiled TIFF or Zarr, which have no limit."
        )
    if header.max_pixels_per_byte and pixel_count > header.max_pixels_per_byte * file_size:
        raise EOFError(
            f"the file is truncated or damaged: {file_size:,} bytes of {header.format_name} "
            f"cannot hold {width:,} x {height:,} pixels"
        )
    if pixel_count * frame_count > MAX_STREAMED_PIXELS:
        raise InputError(
            f"{location} has {frame_count:,} frames of {width:,} x {height:,} pixels, which "
            f"exceeds the total limit of {MAX_STREAMED_PIXELS // 10**6:,} megapixels. "
            "Split the animation."
        )
