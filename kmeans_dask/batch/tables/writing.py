"""The choice between the two tables, for jobs on files and on arrays."""

from collections.abc import Callable, Iterable

from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.batch.tables.class_statistics import write_pooled_class_table
from kmeans_dask.batch.tables.image_table import write_image_table
from kmeans_dask.core.labeling.legend import Legend
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.settings import JobOptions


def write_table(
    option: str,
    path: str,
    iter_records: Callable[[], Iterable[InputRecord]],
    settings: JobOptions,
    legend: Legend | None,
    palette: BasePalette | None,
) -> None:
    """Write the table of `option`. `palette` is that of all records, if they share one."""
    if option == "class_table":
        write_pooled_class_table(path, iter_records(), legend, palette)
    else:
        write_image_table(path, iter_records, has_shared_bands=not settings.per_image)
