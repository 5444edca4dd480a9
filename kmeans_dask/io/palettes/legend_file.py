"""The legend file: a CSV table with the columns class, name and color."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator

from kmeans_dask.core.labeling.legend import Legend
from kmeans_dask.errors import UsageError
from kmeans_dask.formatting import escape_unprintable
from kmeans_dask.io import storage
from kmeans_dask.io.bands.names import format_band_list

_DELIMITERS = ",;\t"
_CLASS_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0*)?")
_BARE_HEX_COLOR = re.compile(r"[0-9a-f]{6}", re.IGNORECASE)


def load_legend(location: str, n_clusters: int) -> Legend:
    """Read the legend of the classes 1 to `n_clusters`. Raise `UsageError` if it is invalid."""
    try:
        return _parse_legend(storage.read_bytes(location).decode("utf-8-sig"), n_clusters)
    except OSError as error:
        problem = f"cannot be read: {error.strerror or error}. Check the path of `legend`"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text. Save it as CSV in UTF-8"
    except csv.Error as error:
        problem = f"is not valid CSV: {error}"
    except ValueError as error:
        problem = str(error)
    raise UsageError(f"The legend {location} {problem}.")


def _parse_legend(text: str, n_clusters: int) -> Legend:
    names_by_number: dict[int, str] = {}
    colors_by_name: dict[str, tuple[int, ...] | None] = {}
    for line_number, row in _iter_rows(text):
        try:
            number, name = _parse_class_number(row["class"], n_clusters), _parse_name(row["name"])
            color = _parse_color(row.get("color", ""))
            if names_by_number.setdefault(number, name) != name:
                raise ValueError(
                    f"class {number} is named {name!r}, but an earlier line names it "
                    f"{names_by_number[number]!r}"
                )
        except ValueError as error:
            raise ValueError(f"is invalid in line {line_number}: {error}") from None
        colors_by_name[name] = colors_by_name.get(name) or color
    numbers = range(1, n_clusters + 1)
    if missing_numbers := tuple(number for number in numbers if number not in names_by_number):
        raise ValueError(
            f"must name all {n_clusters} classes, but has no row for "
            f"{format_band_list(missing_numbers)}. Add those rows, or check the number of classes"
        )
    indices = {name: index for index, name in enumerate(colors_by_name)}
    class_indices = tuple(indices[names_by_number[number]] for number in numbers)
    return Legend(class_indices, tuple(colors_by_name), tuple(colors_by_name.values()))


def _iter_rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the cells, by column, of each non-empty row below the header."""
    for delimiter in _DELIMITERS:
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        headers = ([cell.lower().replace("colour", "color") for cell in row] for row in rows)
        if header := next((row for row in headers if "class" in row and "name" in row), None):
            break
    else:
        raise ValueError("has no header with the columns class and name. Add class,name,color")
    for column in ("class", "name", "color"):
        if header.count(column) > 1:
            raise ValueError(f"has {header.count(column)} columns named {column}. Keep one")
    for row in filter(any, rows):
        if any(row[len(header) :]):
            raise ValueError(
                f"has {len(row)} cells in line {reader.line_num}, but {len(header)} columns. "
                f"Put quotes around a value that contains {delimiter!r}"
            )
        yield reader.line_num, dict.fromkeys(header, "") | dict(zip(header, row, strict=False))


def _parse_class_number(text: str, n_clusters: int) -> int:
    if not ((match := _CLASS_NUMBER.fullmatch(text)) and 1 <= int(match[1]) <= n_clusters):
        raise ValueError(f"the class is {text[:40]!r}: expected a number from 1 to {n_clusters}")
    return int(match[1])


def _parse_name(text: str) -> str:
    """Return `text` in a form in which names that look the same are equal."""
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    if not name:
        raise ValueError("the name is empty")
    if escape_unprintable(name) != name:
        raise ValueError(f"the name {name[:40]!r} contains a control character")
    return name


def _parse_color(text: str) -> tuple[int, ...] | None:
    from PIL import ImageColor

    if not text:
        return None
    try:
        color = ImageColor.getrgb(f"#{text}" if _BARE_HEX_COLOR.fullmatch(text) else text)
    except ValueError:
        color = None
    if not color or max(color) > 255 or color[3:] not in ((), (255,)):
        raise ValueError(f"the color is {text[:40]!r}: expected an opaque colour such as #ff8800")
    return color[:3]
