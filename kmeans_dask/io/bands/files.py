"""Comparison of the band files of two scenes, whose names may also contain a date or a tile."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Sequence

from kmeans_dask.io.bands.names import format_band_names

type BandId = tuple[str, ...]

_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_TIMESTAMP = re.compile(r"\d{6,}")


def compute_band_ids(names: Sequence[str]) -> list[BandId]:
    """Return the sorted tokens of each name, without those that all names have.

    For 'T32_0614_B04_10m' and 'T32_0614_B11_20m', these are (04, 10) and (11, 20).
    """
    token_counts = list(map(_count_tokens, names))
    common_counts = functools.reduce(operator.and_, token_counts)
    ids = [tuple(sorted((counts - common_counts).elements())) for counts in token_counts]
    # Some products add the time at which each band was processed.
    undated_ids = [tuple(t for t in tokens if not _TIMESTAMP.fullmatch(t)) for tokens in ids]
    return undated_ids if len(set(undated_ids)) == len(ids) else ids


def describe_band_mismatch(
    names: Sequence[str], expected_names: Sequence[str], reference: str
) -> str | None:
    """Return how `names` differ from the `expected_names` of `reference`, or None if they agree."""
    if compute_band_ids(names) == compute_band_ids(expected_names):
        return None
    actual = f"It has {format_band_names(names)}."
    if missing_names := _list_unmatched_names(expected_names, names):
        return f"lacks {format_band_names(missing_names)} of {reference}. {actual}"
    if extra_names := _list_unmatched_names(names, expected_names):
        return f"has {format_band_names(extra_names)} in addition to the bands of {reference}."
    return f"differs from {reference}, which has {format_band_names(expected_names)}. {actual}"


def _list_unmatched_names(names: Sequence[str], other_names: Sequence[str]) -> list[str]:
    ids, other_ids = compute_band_ids(names), compute_band_ids(other_names)
    if not set(ids).isdisjoint(other_ids):
        return [name for name, band_id in zip(names, ids, strict=True) if band_id not in other_ids]
    # Fewer files can have more in common, as when only the 10 m bands are left.
    other_counts = list(map(_count_tokens, other_names))
    return [
        name
        for name, band_id in zip(names, ids, strict=True)
        if not any(Counter(band_id) <= counts for counts in other_counts)
    ]


def _count_tokens(name: str) -> Counter[str]:
    return Counter(_TOKEN.findall(name.casefold()))
