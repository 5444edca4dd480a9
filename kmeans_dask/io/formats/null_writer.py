"""The writer of a pass that labels an image only for its statistics."""

from collections.abc import Sequence

from kmeans_dask.core.pixels import Array, Shape
from kmeans_dask.io.formats.base_writer import Region, Writer


class NullWriter(Writer):
    """Discards the labels. `output` only locates the checkpoints of a large image."""

    def get_region_shape(self, page_index: int) -> Shape:
        return self.chunk_shapes[page_index]

    def encode_region(self, region: Region, labels: Array, alpha: Array | None = None) -> bytes:
        return b""

    def commit_output(self, encoded_regions: Sequence[bytes]) -> None:
        """Publish nothing."""
