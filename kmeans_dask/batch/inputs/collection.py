"""The inputs of a job, stored by column in about 170 bytes a file."""

import bisect
import functools
import itertools
import posixpath
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import xxhash

from kmeans_dask.batch.state.records import InputRecord, get_input_key
from kmeans_dask.io.sources import FileSource, Scene
from kmeans_dask.io.storage import compute_digest, get_relative_path, is_url, normalize_path


class InputFile(NamedTuple):
    """One input file, Zarr store or scene."""

    location: str
    """An absolute path or a URL."""
    size: int
    """The size in bytes."""
    fingerprint: int
    """A hash of the metadata of its files. If that is unchanged, so is their content."""
    mtime_fingerprint: int = 0
    """A hash of only their sizes and modification times or ETags, or 0 if those are unknown."""
    dependencies: tuple[str, ...] = ()
    """The other files that are read for it: sidecars, a VRT's sources, bands and its mask."""

    @property
    def has_version(self) -> bool:
        """Whether the metadata identifies the content. Otherwise `fingerprint` is random."""
        return self.fingerprint >= 0

    def make_record(
        self, status: Literal["done", "failed", "larger"], error_message: str | None = None
    ) -> InputRecord:
        """Return a record of this input that has no output and no statistics."""
        return InputRecord(
            input=self.location,
            status=status,
            fingerprint=self.fingerprint,
            mtime_fingerprint=self.mtime_fingerprint,
            cause=error_message,
            bytes_in=self.size,
        )


@dataclass(frozen=True)
class InputCollection:
    """A sequence of `InputFile`, sorted by the code points of the locations."""

    locations: list[str]
    sizes: Sequence[int]
    fingerprints: Sequence[int]
    mtime_fingerprints: Sequence[int]
    root: str
    """The directory that the patterns name, without credentials. Empty for several file systems."""
    is_single_input: bool
    """Whether the user specified exactly one file or store, and not a directory, glob or list."""
    stores: frozenset[str]
    """The locations that are Zarr stores."""
    listing_errors: dict[str, str]
    """The error message for each directory that cannot be listed. Each is a failed input."""
    dependencies: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """`InputFile.dependencies` by location, for the inputs that have any."""
    list_files: tuple[str, ...] = ()
    searched_directories: frozenset[str] = frozenset()
    """The keys of the directories that the patterns name or match, and of globs' fixed prefixes."""
    ignored: Mapping[str, str] = field(default_factory=dict)
    """The reason for each file or directory that the search passed over, sorted by location."""
    stacks: Mapping[str, tuple[str, ...] | Scene] = field(default_factory=dict)
    """The band files by location, for a stack and for scenes."""
    masks: Mapping[str, str] = field(default_factory=dict)
    """The existing mask by location, if `mask` is a template."""
    plates: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The fields of each plate. They are the inputs, and the plate is not."""

    @property
    def sources(self) -> Sequence[FileSource]:
        """What to open for each input."""
        return list(map(self.get_source, self.locations)) if self.stacks else self.locations

    def get_source(self, location: str) -> FileSource:
        return self.stacks.get(location, location)

    def replace_inputs(self, files: Iterable[InputFile]) -> InputCollection:
        """Return a copy of this collection whose inputs are `files`."""
        files = sorted(files)
        return replace(
            self,
            locations=[file.location for file in files],
            sizes=array("q", (file.size for file in files)),
            fingerprints=array("q", (file.fingerprint for file in files)),
            mtime_fingerprints=array("q", (file.mtime_fingerprint for file in files)),
            dependencies={file.location: file.dependencies for file in files if file.dependencies},
        )

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, index: int) -> InputFile:
        location = self.locations[index]
        return InputFile(
            location,
            self.sizes[index],
            self.fingerprints[index],
            self.mtime_fingerprints[index],
            self.dependencies.get(location, ()),
        )

    def __iter__(self) -> Iterator[InputFile]:
        columns = (self.locations, self.sizes, self.fingerprints, self.mtime_fingerprints)
        dependencies = map(self.dependencies.get, self.locations, itertools.repeat(()))
        return map(InputFile._make, zip(*columns, dependencies, strict=True))

    def iter_keys(self) -> Iterator[str]:
        """Yield `get_input_key` of each location."""
        if self.root.startswith("/"):  # All inputs are local.
            return iter(self.locations)
        return map(get_input_key, self.locations)

    def find_index(self, location: str) -> int | None:
        """Return the index of `location`, or None if it is not an input."""
        index = bisect.bisect_left(self.locations, location)
        return index if index < len(self.locations) and self.locations[index] == location else None

    def get_relative_path(self, location: str) -> str:
        """Return the key of `location` relative to `root`."""
        return get_relative_name(get_input_key(location), self.root)

    @functools.cached_property
    def fingerprint(self) -> int:
        """A hash that changes when an input is modified, added or removed. It keys checkpoints."""
        start = len(self.root.rstrip("/"))
        names = (key[start:].encode(errors="surrogatepass") for key in self.iter_keys())
        seeds = map(abs, self.fingerprints)
        return compute_digest(sum(map(xxhash.xxh3_64_intdigest, names, seeds, strict=True)))


def list_relative_names(locations: Iterable[str], origin: str) -> tuple[str, ...]:
    """Return `locations` relative to the directory of `origin`. A URL is returned as its key."""
    return tuple(
        get_input_key(location)
        if is_url(location) or is_url(origin)
        else posixpath.relpath(location, posixpath.dirname(origin))
        for location in locations
    )


def resolve_relative_names(names: Iterable[str], origin: str) -> tuple[str, ...]:
    """Return the locations for which `list_relative_names` gave `names`."""
    directory = posixpath.dirname(origin)
    return tuple(
        normalize_path(name if is_url(name) else posixpath.join(directory, name)) for name in names
    )


def get_relative_name(key: str, root: str) -> str:
    """Return `key` relative to `root`, or without its scheme if `root` is empty."""
    return get_relative_path(root, key) if root else key.split("://")[-1].lstrip("/")
