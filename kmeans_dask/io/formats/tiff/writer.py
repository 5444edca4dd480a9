"""Write a tiled TIFF with overviews. Workers compress tiles, and `commit_output` joins them."""

import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, NamedTuple

import imagecodecs
import msgspec
import numpy as np
from tifffile import TIFF

from kmeans_dask.core.pixels import (
    Array,
    Shape,
    Window,
    get_relative_window,
    get_window_shape,
    split_window,
)
from kmeans_dask.errors import OutputError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.base_writer import Region, Writer
from kmeans_dask.io.formats.tiff.descriptive_tags import (
    DESCRIPTION_TAG,
    make_descriptive_tags,
    make_resolution_tags,
)
from kmeans_dask.io.formats.tiff.directory import ImageFileDirectory, write_tiff
from kmeans_dask.io.formats.tiff.microscopy import build_ome_xml, get_ome_axes
from kmeans_dask.io.formats.tiff.samples import SampleEncoding
from kmeans_dask.io.formats.tiff.tiling import (
    Level,
    choose_tile_shape,
    downscale_length,
    list_levels,
)
from kmeans_dask.io.geo.geotiff import get_geotiff_tags
from kmeans_dask.io.geo.tiff_tags import ASCII, LONG, Tag, make_tag
from kmeans_dask.io.raster import Raster

_MAX_IN_MEMORY_TILE_BYTES = 8 << 20


class _TileFragment(NamedTuple):
    """The intersection of a region and a tile. A tile of an overview can span several regions."""

    level: int
    plane_index: Shape
    """The indices along the leading axes and the channel axis."""
    window: Window
    """The fragment's rows and columns, in pixels of `level`."""
    tile_window: Window
    """The tile's rows and columns, clipped to the image."""
    tile_shape: Shape

    @property
    def tile_index(self) -> Shape:
        axes = zip(self.tile_window, self.tile_shape, strict=True)
        return (*self.plane_index, *(axis.start // length for axis, length in axes))

    @property
    def is_whole_tile(self) -> bool:
        return self.window == self.tile_window

    @property
    def is_last_in_tile(self) -> bool:
        return [axis.stop for axis in self.window] == [axis.stop for axis in self.tile_window]


@dataclass(frozen=True, kw_only=True)
class TiffWriter(Writer):
    """Writes one IFD per plane of each page, as OME-TIFF if there are named axes or spacings."""

    def __post_init__(self) -> None:
        for page in self.pages:
            get_ome_axes(page)  # Raises `OutputError` if the page has too many axes.
            _check_regular_grid(page)

    def get_region_shape(self, page_index: int) -> Shape:
        chunk_shape, image_shape = self.chunk_shapes[page_index], self.pages[page_index].shape
        tile_shape = choose_tile_shape(image_shape[-2:])
        sides = map(_round_to_tiles, chunk_shape[-2:], tile_shape, image_shape[-2:], strict=True)
        return (*chunk_shape[:-2], *sides)

    def encode_region(self, region: Region, labels: Array, alpha: Array | None = None) -> bytes:
        samples = self._sample_encoding.encode_labels(labels, alpha)
        samples = samples.reshape(*labels.shape, self._channel_count, self._samples_per_pixel)
        samples = np.moveaxis(samples, -2, -4)  # (*leading axes, channel, y, x, sample)
        region_window = self._insert_channel_axis(region.window)
        encoded_fragments = []
        for fragment in self._iter_fragments(region):
            step = 1 << fragment.level
            base_window = (
                *(slice(index, index + 1) for index in fragment.plane_index),
                *(slice(axis.start * step, axis.stop * step) for axis in fragment.window),
            )
            block = samples[get_relative_window(base_window, region_window)]
            # Labels cannot be averaged, so an overview takes the first pixel of each square.
            block = block.reshape(block.shape[-3:])[::step, ::step]
            if fragment.is_whole_tile:
                encoded_fragments.append(self._encode_tile(block, fragment.tile_shape))
            else:  # `_write_tiles` assembles the tile and compresses it.
                encoded_fragments.append(bytes(imagecodecs.zstd_encode(block.tobytes(), 1)))
        return msgspec.msgpack.encode(encoded_fragments)

    def commit_output(self, encoded_regions: Sequence[bytes]) -> None:
        # A Cloud-Optimized GeoTIFF starts with its coarsest overview, which is the last to be
        # completed, so the tiles pass through a temporary file. It is beside a local output,
        # because the system's temporary directory may be small, or in memory.
        path = storage.to_local_path(self.output)
        directory = None if storage.is_url(path) else os.path.dirname(os.path.abspath(path))
        with (
            self._open_atomic() as file,
            tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_TILE_BYTES, dir=directory) as tile_file,
        ):
            tile_tables = self._write_tiles(tile_file, encoded_regions)
            write_tiff(file, list(self._iter_ifds(tile_tables)), tile_file)

    @cached_property
    def _is_ome(self) -> bool:
        return any(map(_needs_ome_xml, self.pages))

    @cached_property
    def _sample_encoding(self) -> SampleEncoding:
        # OME has no pixel type of 2 or 4 bits.
        return SampleEncoding.from_label_encoding(
            self.label_encoding, self.pages[0].metadata, byte_aligned=self._is_ome
        )

    @cached_property
    def _channel_count(self) -> int:
        """IFDs per plane: microscopy channels have one each, and georeferenced bands share one."""
        encoding = self._sample_encoding
        is_planar = self._is_ome and encoding.is_measurement and not self.pages[0].metadata.geo
        return encoding.band_count if is_planar else 1

    @property
    def _samples_per_pixel(self) -> int:
        return self._sample_encoding.band_count // self._channel_count

    def _insert_channel_axis(self, window: Window) -> Window:
        return (*window[:-2], slice(0, self._channel_count), *window[-2:])

    def _iter_fragments(self, region: Region) -> Iterator[_TileFragment]:
        *plane_axes, rows, columns = self._insert_channel_axis(region.window)
        plane_ranges = [range(axis.start, axis.stop) for axis in plane_axes]
        for level, (shape, tile_shape) in enumerate(list_levels(self.pages[region.page_index])):
            level_window = tuple(
                slice(downscale_length(axis.start, level), downscale_length(axis.stop, level))
                for axis in (rows, columns)
            )
            if not all(get_window_shape(level_window)):
                continue
            for window in split_window(level_window, tile_shape):
                tile_window = tuple(
                    map(_get_enclosing_tile, window, tile_shape, shape, strict=True)
                )
                for plane_index in itertools.product(*plane_ranges):
                    yield _TileFragment(level, plane_index, window, tile_window, tile_shape)

    def _encode_tile(self, block: Array, tile_shape: Shape) -> bytes:
        """Pad `block` to `tile_shape` and compress it."""
        tile = np.zeros((len(block), tile_shape[1], self._samples_per_pixel), block.dtype)
        tile[:, : block.shape[1]] = block
        return self._sample_encoding.compress_tile(tile, tile_shape[0] - len(block))

    def _write_tiles(self, file: IO[bytes], encoded_regions: Sequence[bytes]) -> list[list[Array]]:
        """Write every tile, and return a table of (offset, byte count) for each page and level."""
        tile_tables = [
            [
                np.zeros((*page.shape[:-2], self._channel_count, *level.grid_shape, 2), np.uint64)
                for level in list_levels(page)
            ]
            for page in self.pages
        ]
        partial_tiles: dict[tuple[int, Shape], Array] = {}  # At most one row of tiles per level.
        for region, encoded_region in zip(self.iter_regions(), encoded_regions, strict=True):
            encoded_fragments = msgspec.msgpack.decode(encoded_region, type=list[bytes])
            for fragment, data in zip(self._iter_fragments(region), encoded_fragments, strict=True):
                if not fragment.is_whole_tile:
                    if (key := (fragment.level, fragment.tile_index)) not in partial_tiles:
                        shape = (*get_window_shape(fragment.tile_window), self._samples_per_pixel)
                        partial_tiles[key] = np.empty(shape, self._sample_encoding.dtype)
                    window = get_relative_window(fragment.window, fragment.tile_window)
                    target = partial_tiles[key][window]
                    block = np.frombuffer(imagecodecs.zstd_decode(data), target.dtype)
                    target[...] = block.reshape(target.shape)
                    if not fragment.is_last_in_tile:
                        continue
                    data = self._encode_tile(partial_tiles.pop(key), fragment.tile_shape)
                tile_table = tile_tables[region.page_index][fragment.level]
                tile_table[fragment.tile_index] = file.tell(), len(data)
                file.write(data)
        return tile_tables

    def _iter_ifds(self, tile_tables: list[list[Array]]) -> Iterator[ImageFileDirectory]:
        layout_tags = list(self._sample_encoding.make_layout_tags(self._samples_per_pixel))
        first_ifd_tags = []
        if self._is_ome:
            dtype = self._sample_encoding.dtype.name
            xml = build_ome_xml(self.pages, dtype, self._channel_count, self._samples_per_pixel)
            first_ifd_tags = [make_tag(DESCRIPTION_TAG, ASCII, xml)]
        for page, level_tables in zip(self.pages, tile_tables, strict=True):
            level_tags = list(itertools.starmap(_make_level_tags, enumerate(list_levels(page))))
            page_tags = self._make_page_tags(page)
            # In OME-TIFF, ImageDescription holds the XML, which includes the description.
            first_ifd_tags += [
                tag
                for tag in make_descriptive_tags(page.metadata)
                if not (self._is_ome and tag[0] == DESCRIPTION_TAG)
            ]
            for plane_index in np.ndindex(level_tables[0].shape[:-3]):
                base_ifd, *overviews = (
                    ImageFileDirectory(
                        [*layout_tags, *tags], level_tables[level][plane_index], level
                    )
                    for level, tags in enumerate(level_tags)
                )
                base_ifd.tags = [*base_ifd.tags, *page_tags, *first_ifd_tags]
                first_ifd_tags = []
                # Every GIS finds overviews in the main IFD chain, but other viewers show them
                # as pages, so only a single georeferenced image has them there.
                if page.metadata.geo and len(self.pages) == 1 and not self._is_ome:
                    yield from (base_ifd, *overviews)
                else:
                    yield ImageFileDirectory(base_ifd.tags, base_ifd.tile_table, sub_ifds=overviews)

    def _make_page_tags(self, page: Raster) -> list[Tag]:
        metadata = page.metadata
        return [
            *make_resolution_tags(metadata),
            *self._sample_encoding.make_metadata_tags(metadata),
            *(get_geotiff_tags(metadata.geo) if metadata.geo else ()),
        ]


def _check_regular_grid(page: Raster) -> None:
    """Raise `OutputError` if only coordinates locate `page`: a GIS would assume the identity."""
    geo, (y, x) = page.metadata.geo, page.axes[-2:]
    if geo and not (geo.transform or geo.tiff_tags) and {y, x} <= page.metadata.coordinates.keys():
        raise OutputError(
            f"The coordinates {y} and {x} of {page.name} are not evenly spaced, so a TIFF cannot "
            "store its georeference. Write it as .zarr."
        )


def _needs_ome_xml(page: Raster) -> bool:
    if page.metadata.geo:
        return math.prod(page.shape[:-2]) > 1
    return bool(page.metadata.spacing or set(page.axes[:-2]) - {"frame", "page"})


def _round_to_tiles(length: int, tile_length: int, image_length: int) -> int:
    """Return the multiple of `tile_length` nearest to `length`, unless that spans the image."""
    if length >= image_length:
        return image_length
    return max(1, round(length / tile_length)) * tile_length


def _get_enclosing_tile(axis: slice, tile_length: int, image_length: int) -> slice:
    start = axis.start - axis.start % tile_length
    return slice(start, min(start + tile_length, image_length))


def _make_level_tags(level_index: int, level: Level) -> list[Tag]:
    tag_values = {
        "NewSubfileType": int(level_index > 0),
        "ImageLength": level.shape[0],
        "ImageWidth": level.shape[1],
        "TileLength": level.tile_shape[0],
        "TileWidth": level.tile_shape[1],
    }
    return [make_tag(TIFF.TAGS[name], LONG, value) for name, value in tag_values.items()]
