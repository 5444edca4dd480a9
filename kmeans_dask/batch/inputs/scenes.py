"""The `stack_pattern` option, which makes one input of the band files of each directory."""

import dataclasses
import fnmatch
import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence

from kmeans_dask.batch.inputs.collection import InputCollection, InputFile
from kmeans_dask.batch.inputs.dependencies import make_unknown_fingerprint
from kmeans_dask.batch.state.records import get_input_key
from kmeans_dask.errors import InputError
from kmeans_dask.io.bands.files import compute_band_ids, describe_band_mismatch
from kmeans_dask.io.masks.template import expand_mask_path
from kmeans_dask.io.sources import Scene
from kmeans_dask.io.storage import compute_digest, is_http_url, is_relative_to
from kmeans_dask.settings import ReadOptions

_UNMATCHED = "not a band of a scene"


def group_into_scenes(
    files: InputCollection, options: ReadOptions, *, compare_bands: bool = True
) -> InputCollection:
    """Return one input for each directory in which `options.stack_pattern` matches any of `files`.

    With `compare_bands`, a scene whose bands differ from those of most scenes gets an error.
    """
    files_by_directory, ignored = defaultdict[str, list[InputFile]](list), dict(files.ignored)
    unlisted_directories = [file for file in files if file.location in files.listing_errors]
    for file in files:
        if file.location in files.listing_errors:
            continue
        directory = _match_scene_directory(file.location, options.stack_pattern or "")
        mask = directory and options.mask and expand_mask_path(options.mask, Scene(directory, ()))
        if directory and file.location != mask:
            files_by_directory[directory].append(file)
        else:
            ignored[get_input_key(file.location)] = _UNMATCHED
    if not files_by_directory:
        raise InputError(
            f"`stack_pattern` is {options.stack_pattern!r}, which matches none of the images, "
            f"such as {files.locations[0]}. The match is case-sensitive."
        )
    scenes = [
        Scene(directory, tuple(file.location for file in band_files))
        for directory, band_files in sorted(files_by_directory.items())
    ]
    # A scene's result is named after its directory, which must therefore be below the root.
    root, keys = files.root, [get_input_key(scene.directory) for scene in scenes]
    enclosing_keys = [key for key in keys if root and is_relative_to(root, key)]
    inputs = [describe_scene(*item) for item in files_by_directory.items()] + unlisted_directories
    return dataclasses.replace(
        files.replace_inputs(inputs),
        root=posixpath.dirname(enclosing_keys[0]) if enclosing_keys else root,
        is_single_input=len(inputs) == 1 and bool(enclosing_keys),
        stacks={
            scene.directory: scene
            for scene in (_compare_bands(scenes) if compare_bands else scenes)
        },
        ignored=dict(sorted(ignored.items())),
    )


def describe_scene(directory: str, band_files: Sequence[InputFile]) -> InputFile:
    """Return the scene in `directory` as an input that depends on all of its `band_files`."""
    names = [_get_file_name(file.location) for file in band_files]
    fingerprint = compute_digest(names, [file.fingerprint for file in band_files])
    return InputFile(
        directory,
        sum(file.size for file in band_files),
        fingerprint if all(file.has_version for file in band_files) else make_unknown_fingerprint(),
        compute_digest(names, [file.mtime_fingerprint for file in band_files]),
        tuple(path for file in band_files for path in (file.location, *file.dependencies)),
    )


def _match_scene_directory(location: str, pattern: str) -> str | None:
    """Return the directory relative to which `location` matches `pattern`, if there is one."""
    patterns = pattern.split("/")
    directory, *names = _remove_query(location).rsplit("/", len(patterns))
    is_match = len(names) == len(patterns) and all(
        map(fnmatch.fnmatchcase, names, patterns, strict=True)
    )
    return directory if is_match and directory else None


def _compare_bands(scenes: Sequence[Scene]) -> list[Scene]:
    """Add an error to each scene that lacks the most frequent set of bands. A tie favours more."""
    names = [list(map(_get_file_name, scene.band_files)) for scene in scenes]
    band_sets = [tuple(compute_band_ids(scene_names)) for scene_names in names]
    counts = Counter(band_sets)
    index = band_sets.index(max(counts, key=lambda band_set: (counts[band_set], len(band_set))))
    compared_scenes = []
    for scene, scene_names in zip(scenes, names, strict=True):
        mismatch = describe_band_mismatch(scene_names, names[index], scenes[index].directory)
        message = mismatch and f"The scene {scene.directory} {mismatch}"
        compared_scenes.append(dataclasses.replace(scene, error_message=message))
    return compared_scenes


def _get_file_name(location: str) -> str:
    return posixpath.basename(_remove_query(location))


def _remove_query(location: str) -> str:
    return location.partition("?")[0] if is_http_url(location) else location
