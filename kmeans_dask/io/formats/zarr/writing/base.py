"""The base class of the Zarr writers, which stage chunks and then publish them with metadata."""

import base64
import functools
import hashlib
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from kmeans_dask.core.pixels import Array, Shape
from kmeans_dask.errors import OutputError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.base_writer import OutputTooLargeError, Region, Writer
from kmeans_dask.io.formats.zarr.detection import JsonObject, ZarrFormat
from kmeans_dask.io.formats.zarr.writing.publish import (
    check_output_is_managed,
    publish_store,
    read_signature,
)
from kmeans_dask.io.formats.zarr.writing.pyramid import Pyramid
from kmeans_dask.io.formats.zarr.writing.staged import StagedArray
from kmeans_dask.io.nodata import choose_nodata_value
from kmeans_dask.io.raster import Raster
from kmeans_dask.redaction import redact

if TYPE_CHECKING:
    from kmeans_dask.io.formats.zarr.writing.builder import HierarchyBuilder


class StoreWriter(Writer):
    """Writes a Zarr store. Pages with the same grid are stacked in one array."""

    @property
    @abstractmethod
    def zarr_format(self) -> ZarrFormat: ...

    @abstractmethod
    def get_pyramid(self, page_index: int) -> Pyramid:
        """Return the arrays that store the page at `page_index`."""

    @abstractmethod
    def build_hierarchy(self, builder: HierarchyBuilder) -> None:
        """Add the root attributes and all arrays to `builder`."""

    def get_region_shape(self, page_index: int) -> Shape:
        return tuple(self.chunk_shapes[0 if self.is_stacked else page_index])

    def prepare_output(self) -> None:
        check_output_is_managed(self.output)

    def encode_region(self, region: Region, labels: Array, alpha: Array | None = None) -> bytes:
        if self.is_segmentation:
            values = self.label_encoding.encode_indices(labels)[..., None]
        else:
            values = self._render_values(labels, alpha)
        stack_index = region.page_index if self.is_stacked else 0
        self.get_pyramid(region.page_index).write_region(stack_index, region.window, values)
        return b""

    def is_region_intact(self, region: Region) -> bool:
        stack_index = region.page_index if self.is_stacked else 0
        return self.get_pyramid(region.page_index).is_region_intact(
            stack_index, region.window, self.band_count
        )

    def commit_output(self, encoded_regions: Sequence[bytes]) -> None:
        self.distribute_commit(encoded_regions, storage.SERIAL_MAP)

    def distribute_commit(
        self, encoded_regions: Sequence[bytes], parallel_map: storage.ParallelMap
    ) -> None:
        # Imported here, so that workers that only encode regions do not import zarr.
        from kmeans_dask.io.formats.zarr.writing.builder import HierarchyBuilder

        pyramids = [self.get_pyramid(index) for index in range(self.pyramid_count)]
        levels = {level.path: level for pyramid in pyramids for level in pyramid.direct_levels}
        count_chunks = functools.partial(_keep_only_chunks, self.staged_store, levels)
        chunk_count = sum(storage.map_files(count_chunks, self.staged_store, parallel_map))
        if not chunk_count and read_signature(self.output).get("digest") == self._digest:
            return  # An interrupted run has already published this output.
        expected_count = sum(math.prod(level.grid_shape) for level in levels.values())
        if missing_count := expected_count - chunk_count:
            storage.remove_path(storage.get_staging_directory(self.output))
            raise OutputError(
                f"{self.output} lacks {missing_count} of its {expected_count} chunks. "
                "Check that all workers share the output directory, and run the command again."
            )
        for pyramid in pyramids:
            pyramid.resample_remaining_levels(parallel_map)
        builder = HierarchyBuilder(self.staged_store, self.zarr_format)
        self.build_hierarchy(builder)
        metadata_files = builder.export_files()
        if self.max_bytes is not None:
            chunk_bytes = storage.get_total_size(self.staged_store, parallel_map)
            if chunk_bytes + sum(map(len, metadata_files.values())) > self.max_bytes:
                raise OutputTooLargeError
        self.check_lease()
        publish_store(self.staged_store, self.output, metadata_files, parallel_map)

    @property
    def staged_store(self) -> str:
        return f"{storage.get_staging_directory(self.output)}/store{self.source_key}"

    @property
    def is_segmentation(self) -> bool:
        return self.label_encoding.command == "segment"

    @property
    def band_count(self) -> int:
        return 1 if self.is_segmentation else self.label_encoding.format.bands

    @property
    def pyramid_count(self) -> int:
        return 1 if self.is_stacked else len(self.pages)

    @cached_property
    def is_stacked(self) -> bool:
        """Whether all pages have the same grid, and so share one array."""

        def get_grid(page: Raster) -> tuple[object, ...]:
            spacings = page.metadata.spacing.items()
            steps = {axis: (spacing.step, spacing.unit) for axis, spacing in spacings}
            return page.shape, page.axes, page.metadata.geo, steps

        first_grid = get_grid(self.pages[0])
        return all(get_grid(page) == first_grid for page in self.pages[1:])

    @cached_property
    def nodata(self) -> float | None:
        """A value that is in no band of the palette, because xarray masks each band separately."""
        encoding, dtype = self.label_encoding, np.dtype(self.label_encoding.format.dtype)
        if self.is_segmentation:
            return 0
        if not encoding.has_nodata or encoding.format.alpha:
            return None
        if dtype.kind == "f":
            return math.nan
        value = choose_nodata_value(encoding.values.astype(dtype), self.pages[0].metadata.nodata)
        return np.iinfo(dtype).max + 1 if value is None else value

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.is_segmentation:
            return self.label_encoding.index_dtype
        dtype = np.dtype(self.label_encoding.format.dtype)
        if dtype.kind != "f" and (self.nodata or 0) > np.iinfo(dtype).max:
            return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")  # The palette uses every value.
        return dtype

    def _render_values(self, labels: Array, alpha: Array | None) -> Array:
        if self.dtype == self.label_encoding.format.dtype:
            return self.label_encoding.render_values(labels, alpha, self.nodata or 0)
        values = self.label_encoding.render_values(labels, alpha).astype(self.dtype)
        values[labels == self.label_encoding.n_clusters] = self.nodata
        return values

    def add_palette_array(
        self, builder: HierarchyBuilder, band_dimension: str, attributes: JsonObject
    ) -> None:
        """Add `palette`. That of a segmentation has a leading axis if it varies along one."""
        values, dimensions = self.label_encoding.values, ["cluster", band_dimension]
        if self.is_segmentation and self.label_encoding.axis_centers:
            axis, values = self.label_encoding.axis_centers
            # The axis of unstacked pages has another length in each.
            dimensions.insert(0, axis if self.is_stacked else f"palette_{axis}")
        builder.add_small_array("palette", values, dimensions, attributes)

    def make_level(self, path: str, shape: Shape, dimension_names: Sequence[str]) -> StagedArray:
        """Return one level of an image. `Pyramid.from_levels` sets its chunk shape."""
        return StagedArray(
            store_directory=self.staged_store,
            path=path,
            shape=shape,
            chunk_shape=shape,
            dtype=self.dtype,
            dimension_names=tuple(dimension_names),
            zarr_format=self.zarr_format,
            fill_value=self.nodata,
        )

    @property
    def _digest(self) -> str:
        """A hash that distinguishes this output from an earlier one at the same location."""
        pages = [(redact(page.name), page.shape) for page in self.pages]
        identity = (self.label_encoding.command, self.label_encoding.values.tolist(), pages)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    @property
    def signature(self) -> JsonObject:
        """The value of `SIGNATURE_ATTRIBUTE`, with the metadata that has no Zarr convention."""
        format, metadata = self.label_encoding.format, self.pages[0].metadata
        signature: JsonObject = {
            "command": self.label_encoding.command,
            "digest": self._digest,
            "nodata": self.nodata if self.dtype.kind != "f" else None,
            "dpi": metadata.dpi,
            "text": dict(metadata.text),
            "durations": metadata.durations,
            "loops": metadata.loop_count,
        }
        for name, block in (
            ("exif", metadata.exif),
            ("xmp", metadata.xmp),
            ("iptc", metadata.iptc),
        ):
            if block:
                signature[name] = base64.b64encode(block).decode()
        if not self.is_segmentation:
            icc = base64.b64encode(format.icc).decode() if format.icc else None
            signature |= {"bands": format.bands, "color": format.color, "alpha": format.alpha}
            signature |= {"icc": icc, "scales": metadata.scales, "offsets": metadata.offsets}
        return signature


def _keep_only_chunks(
    store: str, levels: Mapping[str, StagedArray], files: storage.FileSizes
) -> int:
    """Count the `files` that are chunks of `levels`. Delete the others, left by killed workers."""
    chunk_count = 0
    for key in files:
        if (level := levels.get(key.partition("/")[0])) and level.is_chunk_key(key):
            chunk_count += 1
        else:
            storage.remove_path(f"{store}/{key}")
    return chunk_count
