"""`Mask`, the interface of raster masks and areas of interest."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from kmeans_dask.core.pixels import Array, Window


class Mask(ABC):
    """A picklable mask on the grid of one image."""

    @property
    def random_access(self) -> bool:
        """See `Raster.random_access`."""
        return True

    @abstractmethod
    def read_valid(self, windows: Sequence[Window]) -> Iterator[Array]:
        """Yield a boolean array for each window of the image, true where a pixel is valid."""
