"""An estimate of a job's work and outputs, from the headers of its inputs."""

import math

from kmeans_dask.batch.freshness import confirm_unchanged_inputs
from kmeans_dask.batch.image_processor import ImageProcessor
from kmeans_dask.batch.output_paths import OutputPaths
from kmeans_dask.batch.pending import list_pending_indices
from kmeans_dask.batch.plan import JobPlan
from kmeans_dask.batch.reports.dry_run_summary import DryRun
from kmeans_dask.batch.results.pruning import plan_pruning
from kmeans_dask.batch.shared_palette import SharedPalette
from kmeans_dask.core.dataset import get_histogram_limit
from kmeans_dask.core.histogram import supports_packed_keys
from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.engine.chunking import compute_chunk_shape, fits_in_memory
from kmeans_dask.engine.header_scan import HeaderScan
from kmeans_dask.engine.preprocessing import make_preprocessing
from kmeans_dask.execution import open_local_runner
from kmeans_dask.execution.context import ExecutionContext, ProgressCallback
from kmeans_dask.formatting import format_count
from kmeans_dask.io.raster import Raster
from kmeans_dask.redaction import redact

_MAX_LISTED_OUTPUTS = 5
_IDLE_WORKER_BYTES = 170_000_000
# The encoded chunk, the decoded chunk, its valid pixels, and about one for labels and a histogram.
_CHUNK_COPY_COUNT = 4


def perform_dry_run(plan: JobPlan, progress: ProgressCallback) -> DryRun:
    """Run the checks of a real run and read the headers. Write nothing, and start no cluster."""
    settings, inputs, sources = plan.settings, plan.inputs, plan.sources
    ledger = plan.open_ledger()
    output_paths = OutputPaths(ledger)
    with open_local_runner(settings.workers) as runner:
        confirm_unchanged_inputs(ledger, settings, lambda: runner, persist=False)
        pruned = plan_pruning(ledger, lambda: runner).outputs if settings.prune else []
    saved_palette = plan.saves_palette and SharedPalette(ledger).load_palette(
        overwrite=settings.overwrite
    )
    pending_indices = list_pending_indices(plan, ledger, output_paths)
    processor = ImageProcessor(plan.command, settings, is_file_output=plan.is_file_output)
    reader = processor.reader
    with open_local_runner(settings.workers) as runner:
        scan = HeaderScan(sources, reader, ExecutionContext(runner, progress))
    scan.check_any_valid()
    largest_index = int(max(scan.get_valid_indices(), key=scan.pixel_counts.__getitem__))
    largest_pages = reader.open_pages(sources[largest_index])
    if settings.per_axis:
        processor.check_any_source_supported(sources)
    pixel_format = (
        scan.resolve_common_format() if plan.has_shared_palette else largest_pages[0].format
    )
    valid_indices = [index for index in pending_indices if index not in scan.failures]
    listed_outputs = [
        processor.get_output_path(
            reader.open_pages(sources[index]), output_paths.get_stem(inputs[index])
        )
        for index in valid_indices[: 1 if plan.is_file_output else _MAX_LISTED_OUTPUTS]
    ]
    if ledger.is_table_job and listed_outputs:
        listed_outputs = [plan.output.path]
    preprocessing = make_preprocessing(settings, plan.command, pixel_format)
    if palette := plan.resolved_settings.palette:
        preprocessing = palette.preprocessing
    clustered_format = preprocessing.get_clustered_format(pixel_format)
    strategy, passes = _describe_strategy_and_passes(plan, pixel_format)
    if not pending_indices:
        passes = "none: the job is finished"
    elif saved_palette:
        passes = "1 to write: the palette is saved"
    return DryRun(
        files=len(inputs),
        skipped=len(inputs) - len(pending_indices),
        failures={
            redact(inputs.locations[index]): message for index, message in scan.failures.items()
        },
        pixels=int(scan.pixel_counts.sum()),
        bytes_in=sum(inputs.sizes),
        strategy=strategy,
        passes=passes,
        worker_memory=_estimate_worker_memory(largest_pages, clustered_format, settings.chunk_size),
        output=redact(plan.output.path),
        outputs=list(map(redact, listed_outputs)),
        ignored=dict(inputs.ignored),
        pruned=list(map(redact, pruned)),
    )


def _estimate_worker_memory(pages: list[Raster], pixel_format: PixelFormat, chunk_size: int) -> int:
    page = pages[0]
    is_small = fits_in_memory(pages, chunk_size)
    pixel_count = math.prod(page.shape if is_small else compute_chunk_shape(page, chunk_size))
    return _IDLE_WORKER_BYTES + _CHUNK_COPY_COUNT * pixel_count * pixel_format.bytes_per_pixel


def _describe_strategy_and_passes(plan: JobPlan, pixel_format: PixelFormat) -> tuple[str, str]:
    if plan.resolved_settings.palette:
        return "none: the palette is given", "1 to write"
    write_pass = "" if plan.writes_palette_file else ", 1 to write"
    preprocessing = make_preprocessing(plan.settings, plan.command, pixel_format)
    preprocessing.check_format(pixel_format)
    has_color_histogram = supports_packed_keys(pixel_format) and not preprocessing.min_bands
    shares_histogram = (
        has_color_histogram and not preprocessing.smooth and plan.settings.strategy != "blockwise"
    )
    if not shares_histogram:
        pixel_format = preprocessing.get_clustered_format(pixel_format)
        if preprocessing.background:
            write_pass = f", {1 if has_color_histogram else 2} for the background{write_pass}"
    limit = 0 if preprocessing.min_bands else get_histogram_limit(pixel_format, plan.settings)
    if limit and (supports_packed_keys(pixel_format) or plan.settings.strategy == "histogram"):
        return "histogram", f"1 to fit{write_pass}"
    strategy = "blockwise"
    if limit:
        strategy += f" (histogram if there are at most {format_count(limit, 'distinct value')})"
    return strategy, f"2, and 1 for each iteration, to fit{write_pass}"
