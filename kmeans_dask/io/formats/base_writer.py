"""`Writer`, the interface of every output format, and the encoding of labels as stored values."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Literal, NamedTuple

import numpy as np

from kmeans_dask.core.pixels import (
    Array,
    PixelFormat,
    Shape,
    Window,
    make_full_window,
    split_window,
)
from kmeans_dask.io import storage
from kmeans_dask.io.geo.class_names import encode_gdal_sidecar
from kmeans_dask.io.raster import Raster

OUTPUT_SIGNATURE = b"kmDA"
"""Written near the start of a PNG or TIFF. Its PNG chunk is unsafe to copy, so editors drop it."""


@dataclass(frozen=True, kw_only=True)
class LabelEncoding:
    """The mapping from labels to stored values. The label `n_clusters` means no data."""

    command: Literal["quantize", "segment"]
    values: Array
    """(n_clusters, bands): the output values in `format` (quantize), or the centres (segment)."""
    format: PixelFormat
    colors: Array
    """(n_clusters, 4) uint8 RGBA: the display colour of each class of a segmentation."""
    names: tuple[str, ...] = ()
    """The name of each class of a segmentation that has a legend."""
    has_nodata: bool
    """Whether the no-data label can occur."""
    preserves_alpha: bool = False
    """Quantize only: `values` omit the alpha band of `format`, and each pixel keeps its alpha."""
    has_translucency: bool = True
    """False if every pixel is known to be either opaque or transparent, which is no data."""
    is_normalized: bool = False
    """Segment only: `values` are unit vectors, to which the input's scales do not apply."""
    axis_centers: tuple[str, Array] | None = None
    """With `per_axis`, the axis name and the centres, of shape (indices, n_clusters, bands)."""

    @property
    def n_clusters(self) -> int:
        return len(self.values)

    @property
    def entry_count(self) -> int:
        """The length of a colour table for the results of `encode_indices`."""
        return self.n_clusters + (self.has_nodata or self.command == "segment")

    @property
    def index_bits(self) -> int:
        """The smallest bit depth that can represent every index."""
        return next(bits for bits in (1, 2, 4, 8, 16) if self.entry_count <= 1 << bits)

    @property
    def index_dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(np.uint8 if self.entry_count <= 256 else np.uint16)

    def with_alpha(self) -> LabelEncoding:
        """Return this encoding with an alpha band for no data. An added band is opaque."""
        if self.format.alpha:
            return self
        values = np.pad(self.values, ((0, 0), (0, 1)), constant_values=self.format.white_level)
        return replace(self, values=values, format=self.format.with_alpha())

    def encode_indices(self, labels: Array) -> Array:
        """Return `labels` unchanged (quantize), or counted from 1 with 0 for no data (segment)."""
        indices = labels.astype(self.index_dtype, copy=self.command == "segment")
        if self.command == "segment":
            indices += 1
            if self.has_nodata:
                indices[labels == self.n_clusters] = 0
        return indices

    def render_values(self, labels: Array, alpha: Array | None = None, fill: float = 0) -> Array:
        """Return the value of each label in `format`. No-data pixels are `fill` and transparent."""
        nodata_label = self.n_clusters
        table = np.zeros((nodata_label + 1, self.format.bands), self.format.dtype)
        table[:nodata_label, : self.values.shape[1]] = self.values
        table[nodata_label, : self.format.bands - self.format.alpha] = fill
        values = table.take(labels, axis=0)
        if alpha is not None and self.has_nodata:
            alpha = np.where(labels == nodata_label, 0, alpha)
        if alpha is not None:
            values[..., -1] = alpha
        return values


class OutputTooLargeError(Exception):
    """The output would exceed `Writer.max_bytes`."""


class Region(NamedTuple):
    """The part of an output that one call of `Writer.encode_region` processes."""

    page_index: int
    window: Window


def skip_lease_check() -> None:
    """Permit publication. A job on an array has no lock, and so no lease."""


def remove_gdal_sidecars(output: str) -> None:
    """Delete the overviews and statistics that GDAL stored for an earlier `output`."""
    # On an object store each check is a request, and GIS software builds overviews for TIFFs.
    if output.lower().endswith((".tif", ".tiff")) or not storage.is_url(output):
        for suffix in (".ovr", ".aux.xml"):
            storage.remove_path(output + suffix)


@dataclass(frozen=True, kw_only=True)
class Writer(ABC):
    """A picklable writer of one output, which workers encode in independent regions.

    Call `prepare_output`, then `encode_region` for each region (in any order, on any worker,
    possibly more than once), then `commit_output`. Until that returns, `output` does not open as
    a new output, and a previous output there stays intact. The constructor raises `OutputError`
    if the format cannot store the output.
    """

    output: str
    pages: Sequence[Raster]
    label_encoding: LabelEncoding
    chunk_shapes: Sequence[Shape]
    """For each page, the window shape that is most efficient to read."""
    row_alignment: int = 1
    """A region is cheapest to label if its height is a multiple of this, as a chunk's is."""
    max_bytes: int | None = None
    """A larger output raises `OutputTooLargeError` before it replaces anything."""
    source_key: str = ""
    """A hash of the input, the settings and the palette. Staged data is reused only under it."""
    check_lease: Callable[[], object] = skip_lease_check
    """Raises if the run has ended. It is called before anything at `output` changes."""

    @abstractmethod
    def get_region_shape(self, page_index: int) -> Shape:
        """Return a page's region shape: as close to its chunk shape as the format allows."""

    def iter_regions(self) -> Iterator[Region]:
        """Yield the regions of each page in row-major order."""
        for page_index, page in enumerate(self.pages):
            region_shape = self.get_region_shape(page_index)
            for window in split_window(make_full_window(page.shape), region_shape):
                yield Region(page_index, window)

    def prepare_output(self) -> None:  # noqa: B027 - most formats have nothing to prepare
        """Prepare to write, keeping the regions that an interrupted run stored."""

    @abstractmethod
    def encode_region(self, region: Region, labels: Array, alpha: Array | None = None) -> bytes:
        """Compress or store one region, and return the bytes that `commit_output` needs for it.

        `labels` is unsigned and has the window's shape. So has `alpha`, which is passed only if
        `label_encoding.preserves_alpha` is true.
        """

    def is_region_intact(self, region: Region) -> bool:
        """Return whether the files that `encode_region` stored in an earlier run are complete."""
        return True

    @abstractmethod
    def commit_output(self, encoded_regions: Sequence[bytes]) -> None:
        """Publish the output. `encoded_regions` is in `iter_regions` order, and may load lazily."""

    def distribute_commit(
        self, encoded_regions: Sequence[bytes], parallel_map: storage.ParallelMap
    ) -> None:
        """Do the work of `commit_output` on workers. A single file is assembled by one task."""
        parallel_map(self.commit_output, [encoded_regions])

    @contextlib.contextmanager
    def _open_atomic(self) -> Iterator[IO[bytes]]:
        def before_publish() -> None:
            # The temporary file exists by now. A later run deletes it before it writes, so a task
            # that is suspended after this check cannot rename it.
            self.check_lease()
            remove_gdal_sidecars(self.output)

        with storage.open_atomic(self.output, before_publish=before_publish) as file:
            yield file
            if self.max_bytes is not None and file.seek(0, os.SEEK_END) > self.max_bytes:
                raise OutputTooLargeError
        if names := self.label_encoding.names:  # GDAL keeps category names only in this file.
            sidecar = encode_gdal_sidecar(names, self.label_encoding.colors)
            storage.write_bytes(f"{self.output}.aux.xml", sidecar, durable=True)
