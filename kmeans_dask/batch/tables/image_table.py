"""The image table: a CSV file with one row for each input, time point and class."""

from collections.abc import Callable, Iterable, Iterator

from kmeans_dask.batch.reports.manifest import escape_csv_cell
from kmeans_dask.batch.state.paths import open_auxiliary_output
from kmeans_dask.batch.state.records import ImageStatistics, InputRecord
from kmeans_dask.batch.tables.class_table import make_table_writer, round_number

_CLASS_COLUMNS = ("class", "name", "color", "pixels", "share")


def write_image_table(
    path: str, iter_records: Callable[[], Iterable[InputRecord]], *, has_shared_bands: bool
) -> None:
    """Write the rows of all records, without holding them in memory.

    A column that applies only to some inputs is blank for the others. With `has_shared_bands`,
    bands correspond by position, although the files of each stack may give them other names.
    """
    index_columns, measure_columns, band_names = (dict[str, None]() for _ in range(3))
    for record in iter_records():
        if not (statistics := record.image_statistics):
            continue
        if not (has_shared_bands and band_names):
            band_names |= dict.fromkeys(statistics.band_names)
        for rows in statistics.groups:
            index_columns |= dict.fromkeys(rows.indices)
            measure_columns |= dict.fromkeys(rows.measures)
    if not band_names:
        return
    mean_columns = [f"mean_{name}" for name in band_names]
    columns = ["input", *index_columns, *_CLASS_COLUMNS, *measure_columns, *mean_columns]
    with open_auxiliary_output(path) as file:
        writer = make_table_writer(file, columns)
        for record in iter_records():
            if statistics := record.image_statistics:
                names = band_names if has_shared_bands else statistics.band_names
                input_rows = _iter_rows(record.input, statistics, names)
                writer.writerows(map(row.get, columns) for row in input_rows)


def _iter_rows(
    location: str, statistics: ImageStatistics, band_names: Iterable[str]
) -> Iterator[dict[str, object]]:
    """Yield the cells of each row of one input, by column."""
    input_cell, names = (
        escape_csv_cell(location),
        list(map(escape_csv_cell, statistics.class_names)),
    )
    mean_columns = [f"mean_{name}" for name in band_names]
    for rows in statistics.groups:
        total = sum(rows.counts)
        for index, count in enumerate(rows.counts):
            numbers = {
                "share": count / total if total else None,
                **{column: values[index] for column, values in rows.measures.items()},
                **dict(zip(mean_columns, rows.means[index], strict=False)),
            }
            yield {
                "input": input_cell,
                **rows.indices,
                "class": index + 1,
                "name": names[index] if names else None,
                "color": rows.colors[index] if rows.colors else None,
                "pixels": count,
                **{column: round_number(number) for column, number in numbers.items()},
            }
