"""Per-class statistics of one input, and their pooling over all inputs."""

from collections.abc import Iterable, Sequence

import numpy as np

from kmeans_dask.batch.state.records import ClassStatistics, InputRecord
from kmeans_dask.batch.tables.class_table import write_class_table
from kmeans_dask.batch.tables.measures import compute_measures
from kmeans_dask.core.labeling.chunk_labeler import ChunkLabeler, ErrorStatistics
from kmeans_dask.core.labeling.class_colors import format_hex_colors
from kmeans_dask.core.labeling.legend import Legend
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array
from kmeans_dask.engine.sources import SourceReader
from kmeans_dask.io.raster import Raster


def compute_class_statistics(
    labeler: ChunkLabeler,
    statistics: ErrorStatistics,
    reader: SourceReader,
    pages: Sequence[Raster],
) -> ClassStatistics:
    """Return the mean and variance of each class and band of `pages`, in physical units."""
    sums, centers = statistics.partial_sums, labeler.output_values
    band_names, scales, offsets = describe_bands(pages[0], reader, centers.shape[1])
    counts = np.maximum(sums.band_counts.astype(np.float64), 1)
    means = sums.compute_means(default=centers)
    variances = np.maximum(statistics.cluster_squared_errors / counts - (means - centers) ** 2, 0)
    return ClassStatistics(
        (means * scales + offsets).tolist(),
        (variances * scales**2).tolist(),
        band_names,
        band_counts=(
            sums.band_counts.astype(int).tolist()
            if labeler.palette.preprocessing.min_bands
            else None
        ),
        measures=compute_measures(pages, statistics, labeler.pixel_areas),
    )


def describe_bands(
    page: Raster, reader: SourceReader, band_count: int
) -> tuple[tuple[str, ...], Array, Array]:
    """Return the names of the clustered bands, and their scales and offsets to physical units."""
    # The sums are in the palette's units, which may differ from those of the file.
    metadata = reader.convert_page(page).metadata
    return (
        metadata.band_names or tuple(map(str, reader.settings.bands)),
        np.r_[metadata.scales, np.ones(band_count)][:band_count],
        np.r_[metadata.offsets, np.zeros(band_count)][:band_count],
    )


def write_pooled_class_table(
    path: str, records: Iterable[InputRecord], legend: Legend | None, palette: BasePalette | None
) -> None:
    """Pool the class statistics of `records` (Chan, Golub and LeVeque, 1979) and write them.

    The table has an area or a volume only if all records have it, in the same unit.
    """
    pixel_counts = counts = means = squared_deviations = np.zeros((1, 1))
    measures: dict[str, Array] | None = None
    band_names: tuple[str, ...] = ()
    for record in records:
        if not (classes := record.classes):
            continue
        new_pixel_counts, delta = np.array(record.counts)[:, None], classes.means - means
        new_counts = np.array(classes.band_counts or new_pixel_counts)
        pixel_counts = pixel_counts + new_pixel_counts
        weights = new_counts / np.maximum(counts + new_counts, 1)
        squared_deviations = (
            squared_deviations + new_counts * classes.variances + delta**2 * counts * weights
        )
        means, counts = means + delta * weights, counts + new_counts
        band_names, added = band_names or classes.band_names, _get_measures(classes, record.counts)
        if measures is not None:
            added = {name: measures[name] + added[name] for name in measures if name in added}
        measures = added
    if measures is None:
        return
    write_class_table(
        path,
        pixel_counts[:, 0].astype(np.int64),
        np.where(counts > 0, means, np.nan),
        np.sqrt(squared_deviations / np.where(counts > 0, counts, np.nan)),
        measures,
        band_names,
        _make_legend_columns(legend, palette) if legend else {},
    )


def _get_measures(classes: ClassStatistics, counts: list[int] | None) -> dict[str, Array]:
    if classes.pixel_area:
        area, unit = classes.pixel_area
        return {f"area_{unit}": np.array(counts) * area}
    return {name: np.array(values) for name, values in classes.measures.items()}


def _make_legend_columns(legend: Legend, palette: BasePalette | None) -> dict[str, Sequence[str]]:
    return {"name": legend.names, "color": format_hex_colors(legend.resolve_colors(palette)[:, :3])}
