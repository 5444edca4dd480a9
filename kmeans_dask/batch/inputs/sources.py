"""The inputs of a command, as its options group them: files, fields, a stack or scenes."""

import dataclasses
from collections.abc import Sequence

from kmeans_dask.batch.inputs.collection import InputCollection
from kmeans_dask.batch.inputs.dependencies import make_unknown_fingerprint
from kmeans_dask.batch.inputs.discovery import find_inputs
from kmeans_dask.batch.inputs.masks import add_input_masks
from kmeans_dask.batch.inputs.scenes import group_into_scenes
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.io.formats.zarr.detection import is_zarr
from kmeans_dask.io.masks.template import is_mask_template
from kmeans_dask.io.output_signature import has_output_signature
from kmeans_dask.io.storage import compute_digest, normalize_path, stat_path
from kmeans_dask.settings import Settings


def find_sources(
    patterns: Sequence[str],
    settings: Settings,
    output: str | None = None,
    palette: BasePalette | None = None,
) -> InputCollection:
    """Find the inputs that `patterns` name outside `output`, each with its bands and its mask."""
    if (settings.stack or settings.stack_pattern) and output and _is_foreign_file(output):
        output = None  # If it is a band, the job must refuse to replace it, and not skip it.
    inputs = find_inputs(
        patterns,
        output,
        exclude_globs=settings.exclude,
        ignore_labels=bool(settings.attach),
        expand_plates=not (settings.variable or settings.stack or settings.stack_pattern),
    )
    if settings.stack_pattern:
        # A palette that names the bands is a better reference than the other scenes.
        names_bands = palette and palette.stack_names and settings.bands in ((), palette.bands)
        inputs = group_into_scenes(inputs, settings, compare_bands=not names_bands)
    elif settings.stack:
        inputs = merge_stack_inputs(inputs, list_stack_files(patterns, output, inputs=inputs))
    if settings.mask and is_mask_template(settings.mask):
        return add_input_masks(inputs, settings.mask)
    return inputs


def merge_stack_options(
    patterns: Sequence[str], settings: Settings, palette: BasePalette | None
) -> Settings:
    """Return `settings` with the `stack` or `stack_pattern` of `palette`, unless they have one.

    The stored pattern applies to directories. Files that `patterns` list are the bands themselves.
    """
    if not (palette and palette.stack) or settings.stack or settings.stack_pattern:
        return settings
    if palette.stack_pattern and any(map(_is_directory_of_files, patterns)):
        return settings.replace(stack_pattern=palette.stack_pattern)
    return settings.replace(stack=True)


def _is_directory_of_files(location: str) -> bool:
    file = stat_path(normalize_path(location))
    return bool(file and file.is_directory and not is_zarr(file.location))


def _is_foreign_file(location: str) -> bool:
    """Return whether `location` is a file with content that kmeans-dask did not write."""
    file = stat_path(normalize_path(location))
    return bool(
        file and file.size and not (file.is_directory or has_output_signature(file.location))
    )


def list_stack_files(
    patterns: Sequence[str], exclude: str | None = None, *, inputs: InputCollection | None = None
) -> tuple[str, ...]:
    """Return the band files in the order of `patterns`, sorted by name within each pattern.

    `inputs` is the result of one search for all `patterns`, which may have excluded files.
    """
    return tuple(
        location
        for pattern in patterns
        for location in find_inputs([pattern], exclude).locations
        if inputs is None or inputs.find_index(location) is not None
    )


def merge_stack_inputs(files: InputCollection, stack_files: tuple[str, ...]) -> InputCollection:
    """Return a collection of one input, whose fingerprint also covers the band order."""
    band_order = [files.get_relative_path(location) for location in stack_files]
    version_digests = (
        compute_digest(files.get_relative_path(file.location), file.mtime_fingerprint)
        for file in files
    )
    fingerprint = compute_digest(files.fingerprint, band_order)
    if not all(file.has_version for file in files):
        fingerprint = make_unknown_fingerprint()
    sidecars = [path for location in stack_files for path in files.dependencies.get(location, ())]
    return dataclasses.replace(
        files,
        locations=[stack_files[0]],
        sizes=[sum(files.sizes)],
        fingerprints=[fingerprint],
        mtime_fingerprints=[compute_digest(compute_digest(sum(version_digests)), band_order)],
        dependencies={stack_files[0]: (*stack_files[1:], *sidecars)},
        stacks={stack_files[0]: stack_files},
        is_single_input=True,
    )
