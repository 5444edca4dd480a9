"""The mask of each input, as a dependency of that input's result."""

import dataclasses
import functools
import posixpath

from kmeans_dask.batch.inputs.collection import InputCollection, InputFile
from kmeans_dask.batch.inputs.dependencies import (
    describe_file,
    describe_store,
    make_unknown_fingerprint,
    may_contain_sidecars,
)
from kmeans_dask.batch.state.records import get_input_key
from kmeans_dask.errors import InputError
from kmeans_dask.io.masks.template import expand_mask_path
from kmeans_dask.io.storage import compute_digest, stat_path


def add_input_masks(inputs: InputCollection, template: str) -> InputCollection:
    """Return `inputs` with their masks as dependencies. The mask of another input is no input."""
    masks = {
        location: expand_mask_path(template, inputs.get_source(location))
        for location in inputs.locations
        if location not in inputs.listing_errors
    }
    mask_locations = {mask for location, mask in masks.items() if mask != location}
    has_sidecars = functools.lru_cache(maxsize=1024)(may_contain_sidecars)
    files, existing_masks, stores = [], {}, set(inputs.stores)
    for file in inputs:
        if file.location in mask_locations:
            continue
        if mask := masks.get(file.location):
            search_sidecars = has_sidecars(posixpath.dirname(mask))
            file, is_store = add_mask_dependency(file, mask, search_sidecars=search_sidecars)
            if mask in file.dependencies:
                existing_masks[file.location] = mask
            if is_store:
                stores.add(mask)
        files.append(file)
    if not files:
        raise InputError(f"Every input is the mask of another, because `mask` is {template!r}.")
    mask_keys = set(map(get_input_key, mask_locations))
    return dataclasses.replace(
        inputs.replace_inputs(files),
        masks=existing_masks,
        stores=frozenset(stores),
        ignored={path: reason for path, reason in inputs.ignored.items() if path not in mask_keys},
    )


def add_mask_dependency(
    input_file: InputFile, mask: str, *, search_sidecars: bool = True
) -> tuple[InputFile, bool]:
    """Return `input_file` with fingerprints that cover `mask`, and whether `mask` is a store."""
    try:
        if not (entry := stat_path(mask)):
            return input_file, False  # The reader reports it.
        if entry.is_directory:
            file = describe_store(mask)
        else:
            file = describe_file(entry, search_sidecars=search_sidecars)
    except OSError:  # The reader repeats the request, and reports its error.
        return input_file._replace(fingerprint=make_unknown_fingerprint()), False
    fingerprint = compute_digest(input_file.fingerprint, file.fingerprint)
    has_version = input_file.has_version and file.has_version
    return input_file._replace(
        fingerprint=fingerprint if has_version else make_unknown_fingerprint(),
        mtime_fingerprint=compute_digest(input_file.mtime_fingerprint, file.mtime_fingerprint),
        dependencies=(*input_file.dependencies, mask, *file.dependencies),
    ), entry.is_directory
