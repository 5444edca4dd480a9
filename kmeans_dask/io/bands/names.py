"""Selection of bands by number or name, and matching of an input's bands to a palette's."""

import re
from collections.abc import Iterable, Sequence

from kmeans_dask.errors import InputError
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import format_suggestion

_MAX_LISTED_NAMES = 12
# ENVI, ArcGIS, ERDAS and OME writers generate these names for bands that have none.
_DEFAULT_NAME = re.compile(r"(?:band|layer|channel)[ _:]*(?:\d+:)?(\d+)", re.IGNORECASE)


def find_band_indices(raster: Raster, bands: Iterable[int | str]) -> list[int]:
    """Return the 0-based index of each of `bands`, which are 1-based numbers or names."""
    indices = [
        band - 1 if isinstance(band, int) else _find_named_band(raster, band) for band in bands
    ]
    if max(indices) >= raster.format.bands:
        raise InputError(
            f"{raster.name} has {raster.format}, so there is no band {max(indices) + 1}. "
            f"The values of `bands` must be from 1 to {raster.format.bands}."
        )
    return indices


def _find_named_band(raster: Raster, name: str) -> int:
    names = raster.metadata.band_names
    indices = [index for index, other in enumerate(names) if other == name] or [
        index for index, other in enumerate(names) if other.casefold() == name.casefold()
    ]
    if len(indices) == 1:
        return indices[0]
    if indices:
        numbers = format_band_list(index + 1 for index in indices)
        problem = f"has several bands named {name!r}. Select one of the numbers {numbers}."
    elif any(names):
        problem = (
            f"has no band named {name!r}. Its bands are {format_band_names(names)}."
            f"{format_suggestion(name, names)}"
        )
    else:
        problem = (
            f"has no band names, so there is no band {name!r}. "
            f"Pass numbers or ascending ranges from 1 to {raster.format.bands} as `bands`."
        )
    raise InputError(f"{raster.name} {problem}")


def get_identifying_names(raster: Raster) -> tuple[str, ...]:
    """Return the names of the non-alpha bands, or () if they do not distinguish the bands."""
    metadata, band_count = raster.metadata, raster.format.bands - raster.format.alpha
    all_names = metadata.unselected_names or metadata.band_names
    names = (*metadata.band_names, *[""] * band_count)[:band_count]
    keys = [name.casefold() for name in names if name]
    if not keys or len(set(keys)) < len(keys) or metadata.is_named_after_files:
        return ()
    if metadata.excluded_bands:  # Even default names tell which bands remain.
        return names
    # The name of a file's only band is a title, and often has the date of the scene.
    return () if len(all_names) == 1 or _are_default_names(all_names) else names


def _are_default_names(names: Sequence[str]) -> bool:
    numbers = [int(match[1]) for name in names if (match := _DEFAULT_NAME.fullmatch(name))]
    return numbers in ([*range(len(names))], [*range(1, len(names) + 1)])


def match_band_names(names: Sequence[str], expected_names: Sequence[str]) -> list[int] | None:
    """Return the index in `names` of each of `expected_names`, or None if one is missing.

    Case is ignored. A band that has no name on either side is matched by position.
    """
    index_by_key = {name.casefold(): index for index, name in enumerate(names) if name}
    indices = []
    for position, name in enumerate(expected_names):
        if name.casefold() in index_by_key:
            indices.append(index_by_key[name.casefold()])
        elif len(names) == len(expected_names) and not (name and names[position]):
            indices.append(position)
        else:
            return None
    return indices if len(set(indices)) == len(indices) else None


def find_palette_bands(raster: Raster, expected_names: Sequence[str]) -> list[int] | None:
    """Return the index of each band in `expected_names`, or None to match them by position."""
    if not expected_names:
        return None
    if not (names := get_identifying_names(raster)):
        # File names need not be the palette's names, but they count if they are.
        is_named_after_files = raster.metadata.is_named_after_files and all(expected_names)
        file_names = raster.metadata.band_names if is_named_after_files else ()
        return match_band_names(file_names, expected_names)
    if indices := match_band_names(names, expected_names):
        return indices
    metadata = raster.metadata
    all_keys = {name.casefold() for name in metadata.unselected_names if name}
    is_misplaced = any(
        expected.casefold() in all_keys and expected.casefold() != name.casefold()
        for expected, name in zip(expected_names, names, strict=False)
    )
    # Bands that the user selected may have other names, such as the dates of another year.
    if all_keys and not metadata.excluded_bands and not is_misplaced:
        return None
    keys = {name.casefold() for name in names}
    missing_names = [name for name in expected_names if name.casefold() not in keys]
    raise InputError(
        f"{raster.name} has the bands {format_band_names(names)}, without the palette's "
        f"{format_band_names(missing_names or expected_names)}. "
        "Select the corresponding bands with `bands`, in the palette's order."
    )


def format_band_names(names: Sequence[str]) -> str:
    """Return the first of `names`, separated by commas."""
    text = ", ".join(name or "(unnamed)" for name in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def format_band_list(bands: Iterable[int | str]) -> str:
    """Return `bands` in the syntax of the option `bands`, such as '1-6,8,nir'."""
    runs: list[list[int | str]] = []
    for band in bands:
        if runs and isinstance(band, int) and runs[-1][-1] == band - 1:
            runs[-1].append(band)
        else:
            runs.append([band])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
