"""The `@list.txt` syntax: a text file with one input on each line."""

import codecs
import io
import os
import posixpath
import unicodedata
from collections.abc import Iterator

from kmeans_dask.errors import InputError
from kmeans_dask.io.storage import is_url, normalize_path, open_binary


def read_list_file(location: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and its candidate locations, the most literal first.

    A relative path is resolved against the list's directory, and then the working directory.
    Blank lines and comment lines that start with '# ' are skipped.
    """
    directory = posixpath.dirname(location)
    try:
        with open_binary(location) as stream:
            content = stream.read()
        # PowerShell's `>` operator writes UTF-16.
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = ("utf-16", "replace") if is_utf16 else ("utf-8-sig", "surrogateescape")
        with io.TextIOWrapper(io.BytesIO(content), *encoding) as file:
            for line_number, line in enumerate(file, start=1):
                if "\0" in line:
                    raise InputError(
                        f"{location} is not UTF-8 text. Save the list as UTF-8, "
                        "with one path on each line."
                    )
                if line.split()[:1] not in ([], ["#"]):
                    yield line_number, _list_candidate_locations(line.rstrip("\n"), directory)
    except OSError as error:
        raise InputError(f"Cannot read the list {location}: {error.strerror or error}.") from error


def _list_candidate_locations(line: str, directory: str) -> list[str]:
    """Return the locations that `line` may denote, allowing for quotes and Windows separators."""
    name = line.strip()
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        name = name[1:-1]
    if is_url(name):
        return [normalize_path(name)]
    posix_name = name.replace("\\", "/")
    # macOS stores accented names decomposed (NFD), and other systems composed (NFC).
    names = [
        name,
        line,
        posix_name,
        *(unicodedata.normalize(form, posix_name) for form in ("NFC", "NFD")),
    ]
    paths = [os.path.expanduser(name) for name in dict.fromkeys(names)]
    locations = (
        normalize_path(posixpath.join(base, path)) for base in (directory, "") for path in paths
    )
    return list(dict.fromkeys(locations))
