"""The rows that one input contributes to the image table."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kmeans_dask.batch.state.records import ClassRows, ImageStatistics
from kmeans_dask.batch.tables.class_statistics import describe_bands
from kmeans_dask.batch.tables.class_table import make_column_suffixes, replace_separators
from kmeans_dask.batch.tables.measures import compute_measures
from kmeans_dask.core.labeling.chunk_labeler import ChunkLabeler, ErrorStatistics
from kmeans_dask.core.labeling.class_colors import format_hex_colors
from kmeans_dask.core.labeling.plane_labeler import PlaneKey, PlaneLabeler, PlaneStatistics
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.engine.sources import SourceReader
from kmeans_dask.io.axes import get_axis_role
from kmeans_dask.io.conversion import is_display_format
from kmeans_dask.io.palettes.image import get_display_colors
from kmeans_dask.io.raster import Raster


def find_time_axes(pages: Sequence[Raster]) -> list[str]:
    """Return the names of the axes of `pages` that have several time points."""
    names = (
        axis
        for page in pages
        for axis, length in zip(page.axes[:-2], page.shape, strict=False)
        if length > 1 and get_axis_role(axis) == "time"
    )
    return list(dict.fromkeys(names))


def compute_image_statistics(
    labeler: ChunkLabeler,
    statistics: ErrorStatistics,
    reader: SourceReader,
    pages: Sequence[Raster],
) -> ImageStatistics:
    """Return the statistics of each class, for each time point and each palette of `pages`."""
    band_names, scales, offsets = describe_bands(pages[0], reader, labeler.palette.format.bands)
    columns = _name_index_columns(pages, labeler)

    def make_rows(indices: dict[str, int], totals: ErrorStatistics, colors: list[str]) -> ClassRows:
        sums = totals.partial_sums
        means = sums.compute_means(np.full((len(sums.counts), len(scales)), np.nan))
        measures = compute_measures(pages, totals, labeler.pixel_areas, indices)
        volumes = {name: values for name, values in measures.items() if name.startswith("volume")}
        return ClassRows(
            {columns[axis]: index for axis, index in indices.items()},
            colors,
            list(map(int, sums.counts)),
            volumes or measures,
            [
                [None if math.isnan(mean) else mean for mean in row]
                for row in (means * scales + offsets).tolist()
            ],
        )

    if isinstance(labeler, PlaneLabeler) and isinstance(statistics, PlaneStatistics):
        list_colors = functools.cache(lambda index: _list_colors(labeler, index))
        groups = [
            make_rows(
                dict(indices),
                functools.reduce(operator.add, map(statistics.planes.__getitem__, keys)),
                list_colors(None if labeler.axis is None else keys[0]),
            )
            for indices, keys in _group_planes(sorted(statistics.planes), pages, list(columns))
        ]
    else:
        groups = [make_rows({}, statistics, _list_colors(labeler, None))]
    return ImageStatistics(
        make_column_suffixes(band_names, len(scales)),
        labeler.legend.names if labeler.legend else (),
        groups,
    )


def _name_index_columns(pages: Sequence[Raster], labeler: ChunkLabeler) -> dict[str, str]:
    """Return the column of each axis whose indices have separate rows."""
    time_axes = find_time_axes(pages)
    axes = list(time_axes)
    if isinstance(labeler, PlaneLabeler) and labeler.axis is not None:
        axes.append(("page", *pages[0].axes)[labeler.axis])
    # An arbitrary axis name could equal that of another column.
    columns = {
        axis: axis if get_axis_role(axis) else f"index_{replace_separators(axis)}" for axis in axes
    }
    return columns | dict.fromkeys(time_axes[:1], "t")


def _group_planes(
    keys: Sequence[PlaneKey], pages: Sequence[Raster], axes: Sequence[str]
) -> list[tuple[tuple[tuple[str, int], ...], list[PlaneKey]]]:
    """Group `keys` by their index along each of `axes`, in ascending order."""
    groups = defaultdict(list)
    for key in keys:
        indices = dict(zip(("page", *pages[key[0]].axes), key, strict=False))
        groups[tuple((axis, indices[axis]) for axis in axes if axis in indices)].append(key)
    return sorted(groups.items())


def _list_colors(labeler: ChunkLabeler, key: PlaneKey | None) -> list[str]:
    """Return the colour of each class in the output, or none if the bands are not colours."""
    if labeler.command == "segment":
        return format_hex_colors(labeler.class_colors[:, :3])
    if key and isinstance(labeler, PlaneLabeler):
        labeler = labeler.get_plane_labeler(key)
    pixel_format = labeler.palette.format
    if not is_display_format(pixel_format) or labeler.palette.preprocessing.normalize:
        return []
    palette = BasePalette(centers=labeler.output_values.astype(np.float64), format=pixel_format)
    return format_hex_colors(get_display_colors(palette))
