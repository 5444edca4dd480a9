"""The locations that make up one input: a file, a stack of band files, or a scene."""

import re
from dataclasses import dataclass

# A suffix starts with a letter, so 'page.001' and 'page.002' keep different stems.
_IMAGE_SUFFIX = re.compile(r"(?<=[^/])(\.ome)?(\.zarr\.zip|\.[a-z][a-z0-9]{1,4})\Z", re.IGNORECASE)
_MAX_SUFFIX_LENGTH = len(".ome.zarr.zip")


@dataclass(frozen=True)
class Scene:
    """A directory whose files that match `stack_pattern` are the bands of one image."""

    directory: str
    band_files: tuple[str, ...]
    error_message: str | None = None
    """How its bands differ from those of the other scenes. Opening it raises this error."""


type FileSource = str | tuple[str, ...] | Scene
"""The location of an image, the locations of the bands of a stack, or a scene."""


def list_source_files(source: FileSource) -> tuple[str, ...]:
    """Return the files or stores that hold the pixels of `source`."""
    if isinstance(source, Scene):
        return source.band_files
    return (source,) if isinstance(source, str) else source


def remove_image_suffix(name: str) -> str:
    """Return `name` without a suffix such as '.tif' or '.ome.zarr'."""
    match = _IMAGE_SUFFIX.search(name, max(len(name) - _MAX_SUFFIX_LENGTH, 0))
    return name[: match.start()] if match else name
