"""The class table: a CSV file with one row of statistics per class."""

import _csv
import codecs
import csv
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

import numpy as np

from kmeans_dask.batch.reports.manifest import escape_csv_cell
from kmeans_dask.batch.state.paths import open_auxiliary_output
from kmeans_dask.core.pixels import Array

_CELL_SEPARATORS = re.compile(r"[,;\s]+")


def write_class_table(
    path: str,
    counts: Array,
    means: Array,
    deviations: Array,
    measures: Mapping[str, Array],
    band_names: Sequence[str],
    labels: Mapping[str, Sequence[str]],
) -> None:
    """Write the table. `means` and `deviations` have shape (classes, bands), in physical units.

    They are left blank for an empty class. `labels` and `measures` are columns, by name.
    """
    columns: dict[str, Iterable[object]] = {
        "class": range(1, len(counts) + 1),
        **{name: map(escape_csv_cell, cells) for name, cells in labels.items()},
        "pixels": counts.tolist(),
    }
    numbers = {"share": counts / max(counts.sum(), 1), **measures}
    for band, name in enumerate(make_column_suffixes(band_names, means.shape[1])):
        # The prefix keeps a spreadsheet from evaluating a band name as a formula.
        numbers[f"mean_{name}"] = np.where(counts > 0, means[:, band], math.nan)
        numbers[f"std_{name}"] = np.where(counts > 0, deviations[:, band], math.nan)
    columns |= {name: map(round_number, values.tolist()) for name, values in numbers.items()}
    with open_auxiliary_output(path) as file:
        make_table_writer(file, columns).writerows(zip(*columns.values(), strict=True))


def make_table_writer(file: IO[bytes], columns: Iterable[str]) -> _csv.Writer:
    """Write the header of a table, and return the writer of its rows, which quotes all text."""
    text_file = codecs.getwriter("utf-8")(file, "replace")
    csv.writer(text_file, lineterminator="\n").writerow(columns)
    return csv.writer(text_file, lineterminator="\n", quoting=csv.QUOTE_STRINGS)


def make_column_suffixes(band_names: Sequence[str], band_count: int) -> list[str]:
    """Return distinct band names without the characters that separate cells in any locale."""
    stored_names = dict(enumerate(band_names))
    names = [
        replace_separators(stored_names.get(band) or str(band + 1)) for band in range(band_count)
    ]
    if len(set(names)) < band_count:
        return [f"{band_number}_{name}" for band_number, name in enumerate(names, 1)]
    return names


def replace_separators(name: str) -> str:
    """Return `name` in a form that is one cell of a header in any locale."""
    return _CELL_SEPARATORS.sub("_", name)


def round_number(value: float | None) -> float | None:
    """Round `value` to 12 digits, which hides the order of summation. NaN becomes None."""
    if value is None or math.isnan(value):
        return None
    rounded = float(f"{value:.12g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e12 else rounded
