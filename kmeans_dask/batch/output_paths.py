"""The output path of each input, in an output directory that mirrors the input tree."""

import itertools
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from kmeans_dask.batch.inputs.collection import InputFile, get_relative_name
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.state.header import is_below_root
from kmeans_dask.batch.state.paths import AttachedOutput, DirectoryOutput, FileOutput
from kmeans_dask.batch.state.records import get_input_key, split_suffix
from kmeans_dask.formatting import format_count
from kmeans_dask.io.sources import Scene, remove_image_suffix
from kmeans_dask.io.storage import compute_digest, is_url

_STORE_SUFFIX = re.compile(r"(?<=[^/])(\.ome)?\.zarr(?=/)", re.IGNORECASE)
_QUERY_HASH = re.compile(r"~[0-9a-f]{16}\Z")


class OutputPaths:
    """The stem of each input of `ledger`: the location of its output without the suffix.

    The stem of `a/b.jpg` is `a/b`. Inputs whose stems collide, ignoring case, keep their own
    suffixes (`b.jpg.png`, `b.png.png`), and are numbered if they still collide (`b.jpg~2.png`).
    An input keeps the stem that the ledger has recorded for it.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._disambiguated_stems: dict[str, str] = {}
        self._output_prefix = posixpath.join(ledger.output.path, "")
        root = ledger.header.root
        self._local_prefix = posixpath.join(root, "") if root.startswith("/") else None
        if type(ledger.output) is DirectoryOutput:
            self._resolve_collisions()

    def get_stem(self, input_file: InputFile) -> str:
        """Return the stem of `input_file`. A file output and labels have a complete path."""
        output, location = self._ledger.output, input_file.location
        if self._ledger.is_table_job:  # The checkpoints of a large image are staged next to it.
            return f"{output.state_directory}/{compute_digest(get_input_key(location)):x}"
        if isinstance(output, FileOutput):
            return output.path
        if isinstance(output, AttachedOutput):
            return f"{location}/labels/{output.label_name}"
        stem = self._get_recorded_stem(location) or self._disambiguated_stems.get(location)
        return self._output_prefix + (stem or self._get_default_stem(location))

    def get_notes(self) -> list[str]:
        """Return the summary's note about name collisions, if there were any."""
        if not (stems := self._disambiguated_stems):
            return []
        return [
            f"Renamed {format_count(len(stems), 'output')} to avoid name collisions, "
            f"such as {next(iter(stems.values()))}."
        ]

    def _resolve_collisions(self) -> None:
        locations = self._ledger.inputs.locations
        new_locations = list(itertools.filterfalse(self._get_recorded_stem, locations))
        if not new_locations:
            return
        default_stems = map(self._get_default_stem, new_locations)
        stem_counts = Counter(
            map(_normalize_stem, itertools.chain(default_stems, self._iter_reserved_stems()))
        )
        for location in new_locations if max(stem_counts.values()) > 1 else ():
            if stem_counts[_normalize_stem(self._get_default_stem(location))] > 1:
                name = self._get_relative_name(location)
                candidates = itertools.chain([name], (f"{name}~{n}" for n in itertools.count(2)))
                stem = next(stem for stem in candidates if _normalize_stem(stem) not in stem_counts)
                self._disambiguated_stems[location] = stem
                stem_counts[_normalize_stem(stem)] = 1

    def _iter_reserved_stems(self) -> Iterator[str]:
        """Yield the stems of earlier runs, and those of directories with names like 'b.png/'."""
        yield from (state.stem for state in self._ledger.input_states.values() if state.stem)
        names = map(self._get_relative_name, self._ledger.inputs.locations)
        for directory in {name.rpartition("/")[0] for name in names}:
            while directory:
                stem, suffix = split_suffix(directory.lower())
                if suffix:
                    yield stem
                directory = posixpath.dirname(directory)

    def _get_recorded_stem(self, location: str) -> str | None:
        state = self._ledger.get_input_state(location)
        return state.stem if state else None

    def _get_default_stem(self, location: str) -> str:
        name = self._get_relative_name(location)
        inputs = self._ledger.inputs
        if inputs.stacks and isinstance(inputs.get_source(location), Scene):
            return name
        if inputs.plates:  # A directory of results with the suffix of a store would pass for one.
            name = _STORE_SUFFIX.sub("", name)
        # A query is part of the name only where the path does not name a file, as in /image?id=7.
        path = _QUERY_HASH.sub("", name) if is_url(location) else name
        return stem if (stem := remove_image_suffix(path)) != path else name

    def _get_relative_name(self, location: str) -> str:
        if self._local_prefix and location.startswith(self._local_prefix):
            return location[len(self._local_prefix) :]
        key, root = get_input_key(location), self._ledger.header.root
        name = get_relative_name(
            key, root if is_below_root(key, root) else self._ledger.inputs.root
        )
        if not is_url(location):
            return name
        if location.startswith(("http://", "https://")):
            name = name.partition("?")[0].replace("#", "~")
        # An object key may contain '..', which would escape the output directory.
        return "/".join("_" if part in ("", ".", "..") else part for part in name.split("/"))


def _normalize_stem(stem: str) -> str:
    """Return a key that is equal for stems that can name one file: 'B', 'b' and 'b.ome'."""
    return unicodedata.normalize("NFC", stem).casefold().removesuffix(".ome")
