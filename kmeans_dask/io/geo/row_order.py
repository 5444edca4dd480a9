"""Row order for outputs that have no georeference to say which way is north."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kmeans_dask.core.pixels import MaskedChunk, Window
from kmeans_dask.io.raster import Raster


@dataclass(frozen=True, kw_only=True)
class RowReversedRaster(Raster):
    """The rows of `source`, last row first."""

    source: Raster

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        height = self.shape[-2]
        source_windows = [
            (*leading, slice(height - rows.stop, height - rows.start), columns)
            for *leading, rows, columns in windows
        ]
        for values, valid in self.source.read(source_windows):
            yield MaskedChunk(
                values[..., ::-1, :, :].copy(),
                None if valid is None else np.flip(valid, len(self.shape) - 2).copy(),
            )


def orient_north_up(page: Raster) -> Raster:
    """Reverse the rows of a labelled map whose y coordinate ascends, as is common in NetCDF."""
    geo = page.metadata.geo
    if not (geo and geo.transform and (geo.epsg or geo.wkt) and page.metadata.coordinates):
        return page
    _, b, _, d, e, _ = geo.transform
    return page if b or d or e < 0 else RowReversedRaster(**page.get_base_fields(), source=page)
