"""Mask paths with the placeholders `{dir}` and `{stem}`, which differ from input to input."""

import posixpath
import re

from kmeans_dask.errors import UsageError
from kmeans_dask.io import storage
from kmeans_dask.io.sources import FileSource, Scene, remove_image_suffix

_PLACEHOLDER = re.compile(r"\{(dir|stem)\}")
_UNKNOWN_PLACEHOLDER = re.compile(r"\{(?!(?:dir|stem)\})\w*\}")


def is_mask_template(mask: str | None) -> bool:
    return bool(mask and _PLACEHOLDER.search(mask))


def starts_with_input_directory(mask: str) -> bool:
    """Return whether `mask` is relative to each input, and not to the working directory."""
    return mask.startswith("{dir}")


def normalize_mask_path(mask: str) -> str:
    """Return `mask` as an absolute path or template. Raise `UsageError` for a bad placeholder."""
    unknown = _UNKNOWN_PLACEHOLDER.search(mask)
    if unknown and not storage.exists(storage.normalize_path(_get_prefix(mask, unknown.end()))):
        raise UsageError(
            f"`mask` has the unknown placeholder {unknown[0]}. "
            "Use {dir} for the input's directory and {stem} for its name without the suffix."
        )
    if "{dir}" in mask[1:]:
        raise UsageError(
            f"`mask` is {mask!r}, but {{dir}} is an absolute path, so it must come first."
        )
    return mask if starts_with_input_directory(mask) else storage.normalize_path(mask)


def get_variable_part(template: str) -> str:
    """Return `template` from its first component with a placeholder, which survives a move."""
    match = _PLACEHOLDER.search(template)
    return template[template.rfind("/", 0, match.start() if match else 0) + 1 :]


def expand_mask_path(mask: str, source: FileSource) -> str:
    """Return the location of the mask of `source`. A stack is named after its first file."""
    if not is_mask_template(mask):
        return mask
    if isinstance(source, Scene):
        directory, stem = source.directory, posixpath.basename(source.directory)
    else:
        location = source if isinstance(source, str) else source[0]
        if storage.is_http_url(location):
            location = location.partition("?")[0]
        directory, name = posixpath.split(storage.normalize_path(location))
        stem = remove_image_suffix(name)
    path = _PLACEHOLDER.sub(lambda match: directory if match[1] == "dir" else stem, mask)
    if not storage.is_url(path):
        return storage.normalize_path(path)
    scheme, _, remainder = path.partition("://")  # An object store does not resolve '..'.
    return f"{scheme}://{posixpath.normpath(remainder)}" if "/../" in remainder else path


def _get_prefix(path: str, position: int) -> str:
    """Return `path` up to the end of the component that contains `position`."""
    return path[:position] + path[position:].partition("/")[0]
