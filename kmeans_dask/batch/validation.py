"""The checks that prevent data loss, before a job writes or deletes anything."""

import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator

from kmeans_dask.batch.inputs.collection import InputCollection, InputFile
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.output_paths import OutputPaths
from kmeans_dask.batch.state.paths import AttachedOutput, FileOutput, Output
from kmeans_dask.batch.state.records import OUTPUT_SUFFIXES
from kmeans_dask.errors import InputError, OutputError, UsageError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.detection import is_zarr
from kmeans_dask.io.output_signature import has_output_signature
from kmeans_dask.io.readers import has_gdal_suffix, has_image_suffix
from kmeans_dask.io.storage import (
    is_relative_to,
    list_directory,
    normalize_path,
    resolve_path,
    stat_path,
)
from kmeans_dask.io.writers import get_format_from_suffix
from kmeans_dask.settings import JobOptions, RenderOptions, Settings

# Vector data, tables, documents, videos and archives. Other names, such as run.v2, are directories.
_DATA_SUFFIX = re.compile(
    r".\.(geojson|geotiff?|gtiff?|cog|shp|kml|kmz|gml|fgb|dxf|(geo)?parquet|pmtiles|sqlite|hdf5|n5"
    r"|nii|nrrd|mha|mrc|ims|mat|npz|pkl|csv|tsv|xlsx?|json|xml|txt|html?|pdf|svgz?|eps|gpl|hex"
    r"|mp4|mov|avi|webm|zip|tar|tgz|gz|bz2|xz|7z)\Z"
)


def check_output(output: Output, inputs: InputCollection, settings: Settings) -> None:
    """Raise `OutputError` if `output` is an input, overlaps an input store or has the wrong type.

    Call this before acquiring the lock, which writes at `output`. It also applies to palette
    files and auxiliary outputs.
    """
    path, real_path = output.path, resolve_path(output.path)
    for store in _list_input_stores(inputs, settings):
        is_inside_store = is_relative_to(real_path, store)
        if is_inside_store or is_relative_to(store, real_path):
            relation = (
                "is" if real_path == store else "is inside" if is_inside_store else "contains"
            )
            raise OutputError(f"{path} {relation} the input {store}. Choose another output.")
    if not (file := stat_path(path)):
        return
    is_file_output = isinstance(output, FileOutput)
    if is_file_output or not file.is_directory:
        _check_not_input(path, make_input_predicate(inputs, settings))
    if is_file_output and file.is_directory:
        _check_directory_replaceable(path)
    if not is_file_output and not file.is_directory:
        raise OutputError(
            f"{path} is a file, but this job needs an output directory. Choose another output."
        )


def check_directory_name(output: str) -> None:
    """Raise `UsageError` if the new directory `output` is named like a file that is not written."""
    path = normalize_path(output)
    name = posixpath.basename(path).lower()
    is_file_name = has_image_suffix(name) or has_gdal_suffix(name) or _DATA_SUFFIX.search(name)
    if output.endswith("/") or get_format_from_suffix(name) or not (is_file_name or name == "-"):
        return
    if (file := stat_path(path)) and file.is_directory:
        return
    problem = f"{output} has the suffix of a format that cannot be written"
    if name == "-":
        problem = "The output is -, but results cannot be written to stdout"
    raise UsageError(
        f"{problem}. Use .png, .tif or .zarr, or end the path in a slash to create a directory."
    )


def check_archive_options(output: Output, inputs: InputCollection, options: JobOptions) -> None:
    """Raise if `keep_times` or `prune` cannot apply to `output` and `inputs`."""
    if options.keep_times and storage.is_url(output.path):
        raise UsageError(
            f"`keep_times` needs an output on a file system, but the output is {output.path}."
        )
    if options.prune and len(inputs.listing_errors) == len(inputs):
        message = next(iter(inputs.listing_errors.values()))
        raise InputError(f"{message} `prune` removes nothing while no input is found.")


def check_table_paths(options: RenderOptions, *output_paths: str) -> None:
    """Raise `OutputError` if a table could collide with another output of the job.

    Any name with an image suffix could, because it may become the output of an input.
    """
    for option, path in options.table_paths.items():
        real_path = resolve_path(path := normalize_path(path))
        if (
            get_format_from_suffix(real_path)
            or any(part.lower().endswith(".zarr") for part in real_path.split("/"))
            or any(is_relative_to(resolve_path(output), real_path) for output in output_paths)
        ):
            raise OutputError(
                f"The {option.replace('_', ' ')} {path} could collide with an output of the job. "
                f"Choose another path for `{option}`."
            )
        output_paths += (path,)


def check_color_table_path(path: str) -> None:
    """Raise `UsageError` unless `path` suits the table that `fit` writes with `per_image`."""
    if not path.lower().endswith(".csv"):
        raise UsageError(
            f"With `per_image`, fit writes a table of each image's colours, but the output is "
            f"{path}. Choose an output that ends in .csv."
        )


def check_output_conflicts(
    ledger: Ledger,
    output_paths: OutputPaths,
    pending_inputs: Iterable[InputFile],
    settings: Settings,
    is_output_path: Callable[[InputFile, str], bool] = lambda input_file, path: True,
) -> None:
    """Raise `OutputError` if an output would replace an input, or a file the job does not own.

    `settings.overwrite` permits replacing an unmanaged file, but never an unmanaged directory.
    `is_output_path` decides whether an input's output gets the suffix of an existing path.
    """
    is_input = make_input_predicate(ledger.inputs, settings)
    for input_file, path in _find_existing_paths(ledger, output_paths, pending_inputs, settings):
        is_owned = ledger.owns_output(input_file, path)
        if not (
            is_owned
            or isinstance(ledger.output, FileOutput | AttachedOutput)
            or is_output_path(input_file, path)
        ):
            continue
        _check_not_input(path, is_input)
        if (file := stat_path(path)) and file.is_directory:
            _check_directory_replaceable(path)
            if not any(list_directory(path)):
                continue
        if not (settings.overwrite or is_owned):
            raise OutputError(
                f"{path} exists, and either this job did not write it or it was modified since. "
                "Move it, pass `overwrite=True` to replace it, or choose another output."
            )


def _find_existing_paths(
    ledger: Ledger,
    output_paths: OutputPaths,
    pending_inputs: Iterable[InputFile],
    settings: Settings,
) -> Iterator[tuple[InputFile, str]]:
    """Yield each (input, existing path) that could become its output in any permitted format."""
    output = ledger.output
    if isinstance(output, FileOutput):
        if storage.exists(output.path):
            yield from ((input_file, output.path) for input_file in pending_inputs)
        return
    if isinstance(output, AttachedOutput):
        targets = ((input_file, output_paths.get_stem(input_file)) for input_file in pending_inputs)
        yield from (target for target in targets if storage.exists(target[1]))
        return
    if not stat_path(output.path):
        return
    suffixes = [f".{settings.format}"] if settings.format else OUTPUT_SUFFIXES
    stores = _list_input_stores(ledger.inputs, settings)

    @functools.lru_cache(maxsize=16)
    def list_folded_names(directory: str) -> set[str]:
        real_path = resolve_path(directory)
        if store := next((store for store in stores if is_relative_to(real_path, store)), None):
            raise OutputError(
                f"{directory} resolves to a path inside the input {store}. Choose another output."
            )
        # The file system may ignore case, so this only preselects and `exists` decides.
        return set(map(str.casefold, storage.list_names(directory)))

    for input_file in pending_inputs:
        directory, _, name = (stem := output_paths.get_stem(input_file)).rpartition("/")
        if names := list_folded_names(directory or "/"):
            for suffix in suffixes:
                if name.casefold() + suffix in names and storage.exists(stem + suffix):
                    yield input_file, stem + suffix


def _list_auxiliary_inputs(settings: Settings) -> list[str]:
    """Return the files that options refer to, such as the mask and the palette."""
    init_path = settings.init if "." in settings.init else None
    paths = [settings.mask, settings.palette, init_path, settings.legend]
    paths += [settings.cluster, settings.scheduler_file]
    return [normalize_path(path) for path in paths if path]


def _list_input_stores(inputs: InputCollection, settings: Settings) -> list[str]:
    """Return the real path of the root of each Zarr store that contains an input or the mask."""
    mask_stores = [
        path
        for path in _list_auxiliary_inputs(settings)
        if (file := stat_path(path)) and file.is_directory
    ]
    roots = set()
    for store in map(resolve_path, (*inputs.stores, *mask_stores)):
        while (
            (parent := posixpath.dirname(store)) != store and parent[-1] != ":" and is_zarr(parent)
        ):
            store = parent
        roots.add(store)
    return sorted(roots)


def make_input_predicate(inputs: InputCollection, settings: Settings) -> Callable[[str], bool]:
    """Return a test of whether a path is an input, also through links, mounts or other case."""

    @functools.cache
    def get_input_identities() -> set[object]:
        dependencies = itertools.chain(inputs.list_files, *inputs.dependencies.values())
        locations = (*inputs.locations, *dependencies, *_list_auxiliary_inputs(settings))
        return set(map(_get_file_identity, locations))

    return lambda location: _get_file_identity(location) in get_input_identities()


def _get_file_identity(location: str) -> object:
    """Return the device and inode of a file as one integer, or its path if it has no inode."""
    if storage.is_url(location):
        return location
    try:
        stat = os.stat(location)
    except OSError:
        return location
    return stat.st_dev << 128 | stat.st_ino if stat.st_ino else resolve_path(location)


def _check_not_input(path: str, is_input: Callable[[str], bool]) -> None:
    if is_input(path):
        raise OutputError(
            f"{path} is an input, and an output would replace it. Choose another output."
        )


def _check_directory_replaceable(path: str) -> None:
    is_empty_store = path.lower().endswith(".zarr") and not any(list_directory(path))
    if not (is_empty_store or has_output_signature(path)):
        raise OutputError(
            f"{path} is a directory that kmeans-dask did not write, so it is never replaced. "
            "Move it, or choose another output."
        )
