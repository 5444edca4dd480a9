"""Expansion of paths, globs, list files and URLs to the sorted inputs of a job."""

import fnmatch
import functools
import glob
import itertools
import os
import posixpath
import struct
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, MutableSequence, Sequence

from kmeans_dask.batch.inputs.collection import InputCollection, InputFile
from kmeans_dask.batch.inputs.dependencies import (
    OBJECT_STORE_SCHEMES,
    describe_file,
    describe_store,
    make_unknown_fingerprint,
    may_contain_sidecars,
)
from kmeans_dask.batch.inputs.exclusion import ExclusionFilter
from kmeans_dask.batch.inputs.filters import (
    is_always_ignored,
    is_ignored_directory,
    is_image,
    is_job_artifact,
)
from kmeans_dask.batch.inputs.list_file import read_list_file
from kmeans_dask.batch.inputs.other_jobs import find_derived_outputs, list_written_outputs
from kmeans_dask.batch.inputs.plates import list_plate_fields
from kmeans_dask.batch.state.paths import STATE_DIRECTORY_NAME, DirectoryOutput
from kmeans_dask.batch.state.records import get_input_key
from kmeans_dask.errors import InputError, OutputError, UsageError
from kmeans_dask.io.formats.zarr.detection import is_zarr
from kmeans_dask.io.storage import (
    FileInfo,
    is_http_url,
    is_relative_to,
    is_url,
    list_directory,
    normalize_path,
    resolve_path,
    stat_path,
)
from kmeans_dask.redaction import redact

_PACKED_INPUT = struct.Struct("3q")
_NOT_AN_IMAGE = "not a supported image"
_HIDDEN_DIRECTORY = "a hidden or system directory"
_EXCLUDED = "excluded by a glob"
_DERIVED = "another job's result for one of these inputs"


def find_inputs(
    patterns: Iterable[str],
    exclude: str | None = None,
    *,
    exclude_globs: Sequence[str] = (),
    ignore_labels: bool = False,
    expand_plates: bool = False,
) -> InputCollection:
    """Find the images in files, Zarr stores, directories, globs, `@list.txt` files and URLs.

    The search skips `exclude`, the job's output, and what `exclude_globs` match. With
    `ignore_labels`, a store's fingerprint does not cover its `labels/` group or its consolidated
    metadata, which `attach` writes.
    With `expand_plates`, each field of an OME-Zarr plate is an input.
    """
    if not (patterns := list(patterns)):
        raise UsageError("No input was given. Specify a file, a directory, a glob or @list.txt.")
    output = exclude and resolve_path(normalize_path(exclude))
    finder = _InputFinder(output, ExclusionFilter(exclude_globs), ignore_labels, expand_plates)
    is_single_input, is_only_pattern = False, len(set(patterns)) == 1
    for pattern in patterns:
        try:
            is_single_input = finder.add_pattern(pattern, is_only_pattern)
        except OSError as error:
            raise InputError(f"Cannot read {pattern}: {error.strerror or error}.") from error
    if not (inputs := finder.build_collection(is_single_input)):
        listed_patterns = ", ".join(patterns[:3]) + (", ..." if len(patterns) > 3 else "")
        advice = "the path and `exclude`" if _EXCLUDED in inputs.ignored.values() else "the path"
        raise InputError(f"No images were found in {listed_patterns}. Check {advice}.")
    return inputs


class _InputFinder:
    """Accumulates the inputs that patterns match. `exclude` is the real path of the output."""

    def __init__(
        self,
        exclude: str | None,
        exclusion_filter: ExclusionFilter,
        ignore_labels: bool,
        expand_plates: bool,
    ) -> None:
        self._exclude, self._exclusion_filter = exclude, exclusion_filter
        self._ignored: dict[str, str] = {}
        self._ignore_labels, self._expand_plates = ignore_labels, expand_plates
        self._plates: dict[str, list[str]] = {}
        self._packed_inputs: dict[str, bytes] = {}
        """The size and fingerprints by location. They take less memory packed than in a tuple."""
        self._urls_by_key: dict[str, str] = {}
        self._list_files: list[str] = []
        self._stores: set[str] = set()
        self._listing_errors: dict[str, str] = {}
        self._dependencies: dict[str, tuple[str, ...]] = {}
        self._visited_directories: set[str] = set()
        self._searched_directories: set[str] = set()
        self._root: str | None = None
        self._is_store = functools.lru_cache(maxsize=64)(_is_store)
        self._resolve_output_directory = functools.lru_cache(maxsize=64)(
            functools.partial(_resolve_if_inside, exclude)
        )
        self._may_contain_sidecars = functools.lru_cache(maxsize=1024)(may_contain_sidecars)

    def add_pattern(self, pattern: str, is_only_pattern: bool) -> bool:
        """Add the inputs of `pattern`. Return whether it names the job's single file or store."""
        if not pattern:
            raise UsageError("An input path is empty. Specify a file, a directory or a glob.")
        if pattern.startswith("@") and not os.path.lexists(pattern):
            self._add_list_file(normalize_path(pattern[1:]))
        elif self._add_literal_path(location := normalize_path(pattern), is_only_pattern):
            is_input = location in self._packed_inputs and location not in self._listing_errors
            return is_only_pattern and is_input
        elif not self._add_glob_matches(location):
            problem = "matches nothing" if glob.has_magic(pattern) else "does not exist"
            raise InputError(f"{pattern} {problem}. Check the path.")
        return False

    def build_collection(self, is_single_input: bool) -> InputCollection:
        packed_inputs, derived_outputs = self._packed_inputs, []
        if len(packed_inputs) > 1:
            versions = (_PACKED_INPUT.unpack(packed)[2] for packed in packed_inputs.values())
            derived_outputs = find_derived_outputs(packed_inputs, versions, self._exclude)
        for location in derived_outputs:
            del packed_inputs[location]
            self._ignored[location] = _DERIVED
        if not is_single_input:
            self._remove_excluded_inputs()
        ignored = self._list_ignored_paths()
        locations = sorted(packed_inputs)
        values = array("q", b"".join(map(packed_inputs.pop, locations)))
        sizes, fingerprints, mtime_fingerprints = values[::3], values[1::3], values[2::3]
        _discard_ambiguous_fingerprints(locations, fingerprints)
        return InputCollection(
            locations,
            sizes,
            fingerprints,
            mtime_fingerprints,
            root=self._root or "",
            is_single_input=is_single_input,
            stores=frozenset(self._stores.difference(ignored)),
            listing_errors=self._listing_errors,
            dependencies=self._dependencies,
            list_files=tuple(self._list_files),
            searched_directories=frozenset(self._searched_directories),
            ignored=ignored,
            plates=self._plates,
        )

    def _remove_excluded_inputs(self) -> None:
        """Apply the globs after the search, so that they change neither the root nor the layout."""
        for location in list(self._packed_inputs) if self._exclusion_filter else ():
            key = get_input_key(location)
            if path := self._exclusion_filter.find_excluded_path(key, self._root or ""):
                del self._packed_inputs[location]
                self._listing_errors.pop(location, None)
                self._ignored[path] = _EXCLUDED

    def _list_ignored_paths(self) -> dict[str, str]:
        """Return the ignored paths, except those that are read as an input or as part of one."""
        if not self._ignored:
            return {}
        inputs = self._packed_inputs
        dependencies = set(itertools.chain(self._list_files, *self._dependencies.values()))
        return {
            location: reason
            for location, reason in sorted(self._ignored.items())
            if location not in inputs and (location not in dependencies or reason == _EXCLUDED)
        }

    def _add_ignored_entry(self, entry: FileInfo) -> None:
        if not is_job_artifact(entry.name):
            reason = _HIDDEN_DIRECTORY if entry.is_directory else _NOT_AN_IMAGE
            self._ignored[get_input_key(entry.location)] = reason

    def _add_list_file(self, location: str) -> None:
        self._list_files.append(location)
        for line_number, candidates in read_list_file(location):
            if not (
                any(map(self._add_literal_path, candidates))
                or any(map(self._add_glob_matches, candidates))
            ):
                raise InputError(
                    f"{location}, line {line_number}: {candidates[0]} does not exist. "
                    "Correct or remove that line. The list is read as UTF-8."
                )

    def _add_literal_path(self, location: str, is_only_pattern: bool = False) -> bool:
        """Add the file or directory at `location`, and return whether it exists.

        One of several paths is filtered like a directory entry, because it may come from the
        shell's expansion of `*`.
        """
        if _is_special_file(location):
            if is_only_pattern:
                raise InputError(
                    f"{location} is a pipe, a device or a broken link. Specify a regular file."
                )
            if not os.path.exists(location) and is_image(FileInfo(location)):
                self._add_file(FileInfo(location))
        elif not (entry := stat_path(location)):
            return False
        elif is_only_pattern or not (is_always_ignored(entry) or self._is_own_output(location)):
            self._add_entry(entry, is_only_pattern)
        elif not self._is_own_output(location):
            self._add_ignored_entry(entry)
        return True

    def _add_entry(self, entry: FileInfo, is_only_pattern: bool) -> None:
        if not entry.is_directory:
            is_unlisted_store = is_http_url(entry.location) and entry == FileInfo(entry.location)
            if not (is_unlisted_store and self._add_plate(entry.location)):
                self._add_file(entry, is_only_input=is_only_pattern)
        elif resolve_path(entry.location) != self._exclude:
            self._add_directory_tree(entry.location)
        elif is_only_pattern or not _is_output_directory(entry.location):
            raise OutputError(
                f"{entry.location} is both an input and the output. Choose another output."
            )

    def _add_glob_matches(self, pattern: str) -> bool:
        """Add the inputs that the glob `pattern` matches. Return whether it matched any path."""
        if not glob.has_magic(pattern):
            return False
        parts = pattern.split("/")
        # An existing directory such as 'scans [1998]' is a literal part, despite its brackets.
        literal_count = next(
            (
                index
                for index, part in enumerate(parts)
                if glob.has_magic(part) and not stat_path("/".join(parts[: index + 1]))
            ),
            len(parts) - 1,
        )
        base_directory, has_match = "/".join(parts[:literal_count]) or "/", False
        for entry in self._match_glob(base_directory, parts[literal_count:]):
            if not has_match:
                self._update_root(key := get_input_key(base_directory))
                self._searched_directories.add(key)
            has_match = True
            if self._is_own_output(entry.location):
                continue
            if entry.is_directory:
                self._add_directory_tree(entry.location)
            elif is_image(entry) or _is_selected_by_suffix(parts[-1], entry):
                self._add_file(entry)
            else:
                self._add_ignored_entry(entry)
        return has_match

    def _match_glob(self, directory: str, parts: list[str]) -> Iterator[FileInfo]:
        """Match `parts` as the shell does, without entering stores, link cycles or the output."""
        part, *remaining_parts = parts
        if part == "**":
            for entry in self._walk_tree(directory, set()):
                if entry.is_directory and not self._is_store(entry.location):
                    yield from self._match_glob(entry.location, remaining_parts or ["*"])
            return
        for entry in self._list_entries(directory):
            if entry.is_directory and self._should_skip_directory(entry, directory):
                continue
            if entry.name == part or fnmatch.fnmatchcase(entry.name, part):
                if not remaining_parts:
                    yield entry
                elif entry.is_directory:
                    yield from self._match_glob(entry.location, remaining_parts)

    def _add_directory_tree(self, root: str) -> None:
        self._searched_directories.add(get_input_key(root))
        for entry in self._walk_tree(root, self._visited_directories):
            if self._is_own_output(entry.location):
                continue
            if not entry.is_directory:
                if is_image(entry):
                    self._add_file(entry)
                else:
                    self._add_ignored_entry(entry)
            elif self._is_store(entry.location):
                if not self._add_plate(entry.location):
                    self._add_store(entry.location)
            else:
                self._update_root(get_input_key(root))

    def _walk_tree(self, root: str, visited: set[str]) -> Iterator[FileInfo]:
        """Yield each directory once, followed by its files.

        Symbolic links are followed last, so a directory is found under its real name if possible.
        """
        directories, links = [root], deque[str]()
        while directories or links:
            directory = directories.pop() if directories else links.popleft()
            if (real_path := resolve_path(directory)) in visited:
                continue
            visited.add(real_path)
            yield FileInfo(directory, is_directory=True)
            for entry in () if self._is_store(directory) else self._list_entries(directory):
                if not entry.is_directory:
                    yield entry
                elif is_ignored_directory(entry.name):
                    self._add_ignored_entry(entry)
                elif self._exclusion_filter.matches_path(entry.location):
                    self._ignored[get_input_key(entry.location)] = _EXCLUDED
                elif not self._should_skip_directory(entry, directory, root):
                    queue = links if os.path.islink(entry.location) else directories
                    queue.append(entry.location)

    def _list_entries(self, directory: str) -> Iterator[FileInfo]:
        """Yield the files of `directory` in listing order, and then its sorted subdirectories."""
        subdirectories = []
        try:
            for entry in list_directory(directory):
                if entry.is_directory:
                    subdirectories.append(entry)
                elif entry.location != self._exclude:
                    yield entry
        except OSError as error:
            message = f"Cannot list the directory {directory}: {error.strerror or error}."
            self._listing_errors[directory] = redact(message)
            self._add_input(InputFile(directory, 0, 0))
        yield from sorted(subdirectories)

    def _should_skip_directory(self, entry: FileInfo, *ancestors: str) -> bool:
        """Return whether `entry` is ignored, is the output, or links to it or to an ancestor."""
        if is_ignored_directory(entry.name):
            return True
        real_path = resolve_path(entry.location)
        if not os.path.islink(entry.location):
            return real_path == self._exclude
        if self._exclude is not None and is_relative_to(real_path, self._exclude):
            return True
        return any(is_relative_to(resolve_path(ancestor), real_path) for ancestor in ancestors)

    def _is_own_output(self, location: str) -> bool:
        """Return whether an earlier run wrote `location`. `scans/**` and `find` list such files."""
        directory, _, name = location.rpartition("/")
        real_directory = self._resolve_output_directory(directory or "/")
        return bool(real_directory and posixpath.join(real_directory, name) in self._own_outputs)

    @functools.cached_property
    def _own_outputs(self) -> set[str]:
        return list_written_outputs(DirectoryOutput(self._exclude)) if self._exclude else set()

    def _add_file(self, file: FileInfo, *, is_only_input: bool = False) -> None:
        directory = file.location.rpartition("/")[0] or "/"
        search_sidecars = is_only_input or self._may_contain_sidecars(directory)
        self._add_input(describe_file(file, search_sidecars=search_sidecars))

    def _add_plate(self, store: str) -> bool:
        """Add the fields of `store` if it is a plate with several. Return whether it is."""
        if len(fields := list_plate_fields(store) if self._expand_plates else []) < 2:
            return False
        self._plates[store] = fields
        self._update_root(get_input_key(store))
        for location in fields:
            if is_http_url(location) and (entry := stat_path(location)) and not entry.is_directory:
                self._add_file(entry)
            else:
                self._add_store(location)
        return True

    def _add_store(self, store: str) -> None:
        self._stores.add(store)
        self._add_input(describe_store(store, ignore_labels=self._ignore_labels))

    def _add_input(self, input_file: InputFile) -> None:
        location, size, fingerprint, mtime_fingerprint, dependencies = input_file
        key = get_input_key(location)
        if key != location and self._urls_by_key.setdefault(key, location) != location:
            return  # The same resource, with another signature.
        self._packed_inputs[location] = _PACKED_INPUT.pack(size, fingerprint, mtime_fingerprint)
        if dependencies:
            self._dependencies[location] = dependencies
        if not (self._root and key.startswith(self._root + "/")):
            self._update_root(posixpath.dirname(key))

    def _update_root(self, directory: str) -> None:
        """Set the root to the common ancestor of itself and `directory`, or '' if there is none."""
        root = directory if self._root is None else self._root
        while root and not is_relative_to(directory, root):
            root = "" if root.endswith((":", "/")) else posixpath.dirname(root)
        self._root = "" if root.endswith(":") or (root == "/" and is_url(directory)) else root


def _discard_ambiguous_fingerprints(
    locations: list[str], fingerprints: MutableSequence[int]
) -> None:
    """Make the content decide for remote files whose size and date do not tell them apart."""
    indices = [
        index
        for index, location in enumerate(locations)
        if is_url(location) and not location.startswith(OBJECT_STORE_SCHEMES)
    ]
    counts = Counter(fingerprints[index] for index in indices)
    for index in indices:
        if counts[fingerprints[index]] > 1:
            fingerprints[index] = make_unknown_fingerprint()


def _resolve_if_inside(output: str | None, directory: str) -> str | None:
    """Return the real path of `directory` if that is inside `output`."""
    return path if output and is_relative_to(path := resolve_path(directory), output) else None


def _is_special_file(location: str) -> bool:
    """Return whether `location` is a pipe, a device or a broken symbolic link."""
    return not (os.path.isfile(location) or os.path.isdir(location)) and os.path.lexists(location)


def _is_store(directory: str) -> bool:
    # A store without metadata must be one failed input, and not a directory of chunk files.
    return directory.lower().endswith(".zarr") or is_zarr(directory)


def _is_output_directory(directory: str) -> bool:
    """Return whether `directory` is empty or has job state, so only `scans/*` made it an input."""
    has_state = stat_path(f"{directory}/{STATE_DIRECTORY_NAME}") is not None
    return has_state or not any(list_directory(directory))


def _is_selected_by_suffix(pattern: str, file: FileInfo) -> bool:
    """Return whether `pattern` has a literal suffix, which may be of a format only GDAL knows."""
    _, dot, suffix = pattern.rpartition(".")
    return bool(dot) and not glob.has_magic(suffix) and not is_always_ignored(file)
