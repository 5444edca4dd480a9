"""Fit and measure all trials on inputs that share a palette, with a minimum of reads."""

import dataclasses
import functools
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numba.core.event import install_recorder

from kmeans_dask.batch.image_processor import ImageProcessor
from kmeans_dask.batch.plan import ResolvedSettings
from kmeans_dask.batch.state.paths import wrap_write_errors
from kmeans_dask.compare.results import TrialMetrics
from kmeans_dask.compare.validity import compute_validity_indices
from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.fit import PaletteFitter
from kmeans_dask.core.labeling.visible_error import VISIBLE_ERROR_SCALE, ComputeVisibleError
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.partial_sums import PartialSums
from kmeans_dask.core.pixels import make_full_window
from kmeans_dask.core.reductions import ComputePartialSums
from kmeans_dask.engine.fit import apply_to_dataset, convert_initial_centers
from kmeans_dask.engine.header_scan import HeaderScan
from kmeans_dask.engine.sources import Source, SourceReader, format_worker_crash
from kmeans_dask.errors import InputError, OutputError
from kmeans_dask.execution.base import Task, WorkerCrash
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io import storage
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.readers import ErrorWrappingRaster, InMemoryRaster, open_image
from kmeans_dask.settings import Command, ReadOptions, Settings

if TYPE_CHECKING:
    from kmeans_dask.batch.reports.thumbnail import ThumbnailPair


class TrialResults(NamedTuple):
    metrics: list[TrialMetrics]
    """One entry per trial."""
    failures: dict[int, str]
    """The error message of each failed input, by index."""


class _FittedTrial(NamedTuple):
    settings: Settings
    palette: BasePalette
    metrics: TrialMetrics


@dataclasses.dataclass(frozen=True)
class TrialSet:
    """Trials that differ only in `init`, `n_clusters` and `seed`."""

    trial_settings: Sequence[ResolvedSettings]
    capacity_bytes: int
    """The limit on decoded pixels in memory, summed over the workers."""
    measure_sizes: bool
    make_thumbnails: bool

    @property
    def reader(self) -> SourceReader:
        candidates = (trial.settings for trial in self.trial_settings)
        settings = max(candidates, key=lambda trial: trial.max_clusters)
        return SourceReader(settings, get_trial_command(settings))

    def run_trials(
        self, sources: Sequence[Source], input_sizes: Sequence[int], context: ExecutionContext
    ) -> TrialResults:
        """Run all trials on `sources`, whose stored sizes in bytes are `input_sizes`.

        Raise `InputError` if every source fails.
        """
        runner, scan = context.runner, HeaderScan(sources, self.reader, context)
        decoded_bytes = scan.resolve_common_format().bytes_per_pixel * int(scan.pixel_counts.sum())
        if len(sources) == 1 and not scan.split_pages and not runner.is_local:
            # One task runs all trials, so that the input is read once.
            capacity_bytes = self.capacity_bytes // runner.core_count
            trial_set = dataclasses.replace(self, capacity_bytes=capacity_bytes)
            results: TrialResults = runner.run_task(
                functools.partial(trial_set.run_trials, sources, input_sizes, ExecutionContext())
            )
            return results
        preload = decoded_bytes <= self.capacity_bytes and runner.is_local
        valid_sources, failures = self._open_sources(scan, preload, context)
        fit_trials = functools.partial(self._fit_trials, context)
        fitted_trials, fit_failures = apply_to_dataset(
            fit_trials, list(valid_sources.values()), self.reader, context
        )
        for position, index in enumerate(list(valid_sources)):
            if position in fit_failures:
                failures[index] = fit_failures[position]
                del valid_sources[index]
        totals = [trial.metrics for trial in fitted_trials]
        if not self.measure_sizes:
            return TrialResults(totals, failures)
        for index, result in self._measure_sources(fitted_trials, valid_sources, scan, context):
            if isinstance(result, str):
                failures[index] = result
            else:
                size = TrialMetrics(bytes_in=input_sizes[index])
                totals = [total + added + size for total, added in zip(totals, result, strict=True)]
        check_any_succeeded(failures, len(sources))
        return TrialResults(totals, failures)

    def _open_sources(
        self, scan: HeaderScan, preload: bool, context: ExecutionContext
    ) -> tuple[dict[int, Source], dict[int, str]]:
        """Return the valid sources, decoded if `preload`, and the others' errors, by index."""
        sources = {index: scan.sources[index] for index in scan.get_valid_indices().tolist()}
        failures = dict(scan.failures)
        if preload:
            indices = list(sources)
            tasks = [functools.partial(self._load_source, source) for source in sources.values()]
            for position, result in context.runner.map_tasks(tasks, ordered=True):
                if isinstance(result, str):
                    failures[indices[position]] = result
                    del sources[indices[position]]
                else:
                    sources[indices[position]] = result
                context.report_progress("Reading", position + 1, len(indices), "files")
            check_any_succeeded(failures, len(scan.sources))
        if len(scan.sources) == 1:  # Bradley-Fayyad depends on the chunks, so match `quantize`.
            processor = ImageProcessor(self.reader.command, self.reader.settings)
            sources[0] = processor.load_if_small(self.reader.open_pages(sources[0]))
        return sources, failures

    def _load_source(self, source: Source) -> list[Raster] | str:
        """Return the decoded pages of `source`, or the error message."""
        try:
            return list(map(_load_page, self.reader.open_pages(source)))
        except InputError as error:
            return str(error)

    def _fit_trials(self, context: ExecutionContext, dataset: FitDataset) -> list[_FittedTrial]:
        fitters = (_make_fitter(dataset, trial) for trial in self.trial_settings)
        dataset.prefetch_reductions(
            [reduction for fitter in fitters for reduction in fitter.get_first_pass_reductions()]
        )
        if not dataset.in_memory_points and not context.runner.is_local:
            # `_time_fit` cannot detect compilation on workers, so warm up each method first.
            for trial in {trial.settings.init: trial for trial in self.trial_settings}.values():
                warm_up = trial._replace(settings=trial.settings.replace(max_iter=2))
                _make_fitter(dataset, warm_up).fit_palette(self.reader.command)
        fitted_trials = []
        for done, trial in enumerate(self.trial_settings, start=1):
            palette, seconds = _time_fit(dataset, trial)
            metrics = TrialMetrics(
                fit_count=1,
                iteration_count=palette.n_iter,
                color_count=palette.n_clusters,
                seconds=seconds,
                errors=palette.errors,
            )
            if indices := compute_validity_indices(dataset, palette):
                metrics += TrialMetrics(
                    scored_fit_count=1,
                    calinski_harabasz_sum=indices.calinski_harabasz,
                    davies_bouldin_sum=indices.davies_bouldin,
                )
            if not self.measure_sizes:
                metrics += _measure_dataset_error(dataset, palette)
            fitted_trials.append(_FittedTrial(trial.settings, palette, metrics))
            context.report_progress("Comparing", done, len(self.trial_settings), "fits")
        return fitted_trials

    def _measure_sources(
        self,
        trials: list[_FittedTrial],
        sources: dict[int, Source],
        scan: HeaderScan,
        context: ExecutionContext,
    ) -> Iterator[tuple[int, list[TrialMetrics] | str]]:
        """Yield the index of each source with its metrics per trial, or with its error message."""
        bytes_per_core = self.capacity_bytes // context.runner.core_count
        max_pixels = bytes_per_core // scan.resolve_common_format().bytes_per_pixel
        thumbnail_seed = self.trial_settings[0].settings.seed if self.make_thumbnails else None
        source_index_by_task: list[int] = []

        def iter_tasks() -> Iterator[Task]:
            for position, (index, source) in enumerate(sources.items()):
                # A small file is decoded once, by one task for all trials. A source that is
                # already in memory, or must be streamed, gets one task per trial.
                preload = not isinstance(source, list) and scan.pixel_counts[index] <= max_pixels
                evaluator = _OutputEvaluator(
                    self.reader,
                    source,
                    preload=preload,
                    has_shared_palette=len(scan.sources) > 1,
                    thumbnail_seed=thumbnail_seed if position == 0 else None,
                )
                for batch in [trials] if preload else ([trial] for trial in trials):
                    source_index_by_task.append(index)
                    yield functools.partial(evaluator.measure_outputs, batch)

        results = context.runner.map_tasks(iter_tasks(), ordered=True)
        groups = itertools.groupby(results, lambda result: source_index_by_task[result[0]])
        for position, (index, group) in enumerate(groups):
            metrics: list[TrialMetrics] = []
            error_message = None
            for _, result in group:
                if isinstance(result, list):
                    metrics += result
                elif isinstance(result, WorkerCrash):
                    error_message = format_worker_crash(
                        sources[index], self.reader.settings.chunk_size
                    )
                else:
                    error_message = result
                done = position * len(trials) + len(metrics)
                context.report_progress("Measuring", done, len(sources) * len(trials), "outputs")
            yield index, error_message or metrics


@dataclasses.dataclass(frozen=True)
class _OutputEvaluator:
    """Writes the outputs of one source to a temporary directory, with the code of `quantize`."""

    reader: SourceReader
    source: Source
    preload: bool
    has_shared_palette: bool
    thumbnail_seed: int | None
    """The seed of the trials for which to make thumbnails."""

    def measure_outputs(self, trials: Sequence[_FittedTrial]) -> list[TrialMetrics] | str:
        """Return the size and error of each trial's output, or the error message."""
        try:
            pages = self.reader.open_pages(self.source)
            pages = list(map(_load_page, pages)) if self.preload else pages
            return [self._measure_output(pages, trial) for trial in trials]
        except (InputError, OutputError) as error:
            return str(error)

    def _measure_output(self, pages: list[Raster], trial: _FittedTrial) -> TrialMetrics:
        shared_palette = trial.palette if self.has_shared_palette else None
        processor = ImageProcessor("quantize", trial.settings, shared_palette, is_file_output=False)
        pages = processor.load_if_small(pages)
        with (
            tempfile.TemporaryDirectory(prefix="kmeans-dask-") as directory,
            wrap_write_errors(directory),
        ):
            stem = os.path.join(directory, "output")
            image = processor.write_output(pages, trial.palette, stem, ExecutionContext())
            needs_thumbnails = trial.settings.seed == self.thumbnail_seed
            metrics = TrialMetrics(
                bytes_out=storage.get_total_size(image.output),
                thumbnails=_make_thumbnails(pages[0], image.output) if needs_thumbnails else None,
            )
        sse = image.statistics.compute_sse(image.labeler.output_values)
        return metrics + _make_error_metrics(image.statistics.partial_sums, sse, trial.palette)


def get_trial_command(settings: Settings) -> Command:
    """Return the command that a trial imitates: `quantize`, unless it cannot use `settings`."""
    return "segment" if settings.normalize or settings.min_bands else "quantize"


def check_any_succeeded(failures: dict[int, str], input_count: int) -> None:
    """Raise `InputError` with the first message of `failures` if all inputs failed."""
    if len(failures) == input_count:
        prefix = f"All {input_count:,} inputs failed. " if input_count > 1 else ""
        raise InputError(prefix + failures[0])


def _load_page(page: Raster) -> Raster:
    """Decode `page`. Unlike `load_raster`, keep its chunks, which affect the output's size."""
    (pixels,) = page.read([make_full_window(page.shape)])
    fields = page.get_base_fields()
    return ErrorWrappingRaster(**fields, source=InMemoryRaster(**fields, pixels=pixels))


def _make_fitter(dataset: FitDataset, trial: ResolvedSettings) -> PaletteFitter:
    settings, centers = trial.settings, None
    if palette := trial.initial_palette:
        centers = convert_initial_centers(palette, dataset, settings.init)
    dither_strength = settings.dither_strength if settings.dither else 0.0
    return PaletteFitter(dataset.with_options(settings), centers, dither_strength=dither_strength)


def _time_fit(dataset: FitDataset, trial: ResolvedSettings) -> tuple[BasePalette, float]:
    """Return the palette and the fit's seconds. Repeat a fit that compiled or imported code."""
    while True:
        module_count, start_time = len(sys.modules), time.perf_counter()
        with install_recorder("numba:compiler_lock") as compiler_events:
            palette = _make_fitter(dataset, trial).fit_palette(get_trial_command(trial.settings))
        if not compiler_events.buffer and len(sys.modules) == module_count:
            return palette, time.perf_counter() - start_time


def _measure_dataset_error(dataset: FitDataset, palette: BasePalette) -> TrialMetrics:
    """Measure the error of the rounded colours of `palette` without writing an output."""
    has_gaps = bool(palette.preprocessing.min_bands)  # Such pixels are their own features.
    colors = palette.centers if has_gaps else palette.colors.astype(np.float64)
    centers = dataset.space.transform(colors)
    center_values = None if has_gaps else colors
    reduction = ComputePartialSums(centers, palette.distance, center_values=center_values)
    sums = dataset.compute_reduction(reduction)
    sse = sums.compute_inertia(colors)
    if palette.format.has_opacity:
        visible_error = ComputeVisibleError(centers, colors, palette.distance)
        sse = dataset.compute_reduction(visible_error) / VISIBLE_ERROR_SCALE
    return _make_error_metrics(sums, sse, palette)


def _make_error_metrics(sums: PartialSums, sse: float, palette: BasePalette) -> TrialMetrics:
    band_count = palette.format.error_band_count
    peak = 1.0 if palette.preprocessing.normalize else palette.peak
    normalized_sse = sse / (band_count * peak**2) if peak else 0.0
    return TrialMetrics(
        pixel_count=int(sums.counts.sum()),
        sse=sse,
        normalized_sse=normalized_sse,
        peak=FeatureSpace(palette.center_format).peak,
    )


def _make_thumbnails(source: Raster, output_path: str) -> ThumbnailPair:
    from kmeans_dask.batch.reports.thumbnail import make_thumbnail_pair

    return make_thumbnail_pair(source, open_image(output_path, ReadOptions(), "quantize")[0])
