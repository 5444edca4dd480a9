"""`report.html`: a self-contained page with the results of a job."""

import base64
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kmeans_dask._version import __version__
from kmeans_dask.batch.inputs.collection import resolve_relative_names
from kmeans_dask.batch.reports.file_lists import FileList
from kmeans_dask.batch.reports.statistics import RecordStatistics, format_failure_message
from kmeans_dask.batch.state.fingerprint import get_nondefault_settings
from kmeans_dask.batch.state.paths import open_auxiliary_output
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.core.pixels import Array
from kmeans_dask.errors import KMeansDaskError
from kmeans_dask.formatting import escape_unprintable, format_bytes, format_count, format_duration
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.sources import FileSource, Scene
from kmeans_dask.redaction import redact
from kmeans_dask.settings import Command, ReadOptions, Settings

if TYPE_CHECKING:
    from jinja2 import Template

    from kmeans_dask.batch.reports.thumbnail import ThumbnailPair

_MAX_SWATCHES = 256
_MAX_OVERVIEW_PIXELS = 1 << 22
_MAX_LEVEL_COUNT = 16


class _Swatch(NamedTuple):
    class_number: int
    """Numbered from 1."""
    css_color: str
    pixel_fraction: float | None
    pixel_count: int


def write_report(
    path: str,
    iter_records: Callable[[], Iterable[InputRecord]],
    *,
    command: Command,
    settings: Settings,
    colors: Array | None,
    seconds: float,
    class_names: Sequence[str] = (),
    file_lists: Sequence[FileList] = (),
    palette_digests: Mapping[str, str] | None = None,
) -> None:
    """Write the report to `path`. `iter_records` is called once, or twice if an input failed.

    If all inputs share a palette, `colors` holds it as (n_clusters, 4) uint8 RGBA.
    `palette_digests` identifies in-memory palettes.
    """
    statistics = RecordStatistics(iter_records())
    failures = (
        (record.input.removeprefix(statistics.common_directory), format_failure_message(record))
        for record in (iter_records() if statistics.status_counts["failed"] else ())
        if record.status == "failed"
    )
    preview_records = statistics.first_records if command == "segment" else statistics.worst_records
    previews = (
        (record, *_make_preview(record, command, settings, colors)) for record in preview_records
    )
    nondefault_settings = {**get_nondefault_settings(settings), **(palette_digests or {})}
    if settings.legend:
        nondefault_settings["legend"] = settings.legend
    fragments = _load_template().generate(
        command=command,
        settings=settings,
        nondefault_settings=nondefault_settings,
        statistics=statistics,
        n_clusters=None if colors is None else len(colors),
        make_swatches=lambda counts: [] if colors is None else _make_swatches(colors, counts),
        class_names=class_names,
        preview_count=len(preview_records),
        previews=previews,
        failures=failures,
        file_lists=file_lists,
        seconds=seconds,
        end_time=time.strftime("%A %Y-%m-%d, %H:%M %Z"),
        version=__version__,
    )
    with open_auxiliary_output(path) as file:
        file.writelines(fragment.encode() for fragment in fragments)


def _make_swatches(colors: Array, counts: Array | None) -> list[_Swatch]:
    """Return the `_MAX_SWATCHES` most frequent colours, in palette order."""
    weights = np.zeros(len(colors)) if counts is None else np.asarray(counts, float)
    total = weights.sum()
    return [
        _Swatch(
            int(index) + 1,
            f"#{colors[index].tobytes().hex().removesuffix('ff')}",
            weights[index] / total if total else None,
            int(weights[index]),
        )
        for index in np.sort(np.argsort(-weights, kind="stable")[:_MAX_SWATCHES])
    ]


def _make_preview(
    record: InputRecord, command: Command, options: ReadOptions, colors: Array | None
) -> tuple[ThumbnailPair | None, str | None]:
    """Return (thumbnails, None) or (None, error message): a missing file must not fail the job."""
    from kmeans_dask.batch.reports.thumbnail import make_thumbnail_pair
    from kmeans_dask.io.readers import open_image

    band_files = resolve_relative_names(record.stack_files, record.input)
    if options.stack and not band_files:  # A version 1 record names only one of the stack's files.
        options = options.replace(bands=(), mask=None)
    files = Scene(record.input, band_files) if options.stack_pattern else band_files or record.input
    try:
        source = open_image(files, options, command)[0]
        output = open_image(str(record.output), ReadOptions(), command)[0]
        is_segmentation = command == "segment"
        if is_segmentation and math.prod(output.shape[-2:]) > _MAX_OVERVIEW_PIXELS:
            overview = _open_overview(str(record.output), ReadOptions())
            if overview and (source_overview := _open_overview(files, options)):
                source, output = source_overview, overview
        pair = make_thumbnail_pair(source, output, is_segmentation=is_segmentation, colors=colors)
    except (KMeansDaskError, MemoryError) as error:
        return None, str(error) or "Out of memory."
    return pair, None


def _open_overview(source: FileSource, options: ReadOptions) -> Raster | None:
    """Return the first coarser level that has at most `_MAX_OVERVIEW_PIXELS`, if any."""
    from kmeans_dask.io.readers import open_image

    with contextlib.suppress(KMeansDaskError):  # The level does not exist.
        for level in range(options.level + 1, _MAX_LEVEL_COUNT):
            overview = open_image(source, options.replace(level=level), "segment")[0]
            if math.prod(overview.shape[-2:]) <= _MAX_OVERVIEW_PIXELS:
                return overview
    return None


def _load_template() -> Template:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "sanitize": lambda text: escape_unprintable(redact(text)),
        "format_integer": "{:,}".format,
        "format_float": lambda value: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}",
        "format_percent": lambda value: "<0.1%" if 0 < value < 0.001 else f"{value:.1%}",
        "format_bytes": format_bytes,
        "format_duration": format_duration,
        "to_data_url": lambda webp: f"data:image/webp;base64,{base64.b64encode(webp).decode()}",
    }
    environment.globals["format_count"] = format_count
    return environment.get_template("report.html.jinja")
