"""Validate the arguments of `compare`, run its trials and write its files."""

import dataclasses
import functools
import importlib.util
import json
import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kmeans_dask.batch.inputs.collection import InputCollection
from kmeans_dask.batch.inputs.sources import find_sources
from kmeans_dask.batch.plan import ResolvedSettings, resolve_settings
from kmeans_dask.batch.state.paths import FileOutput, open_auxiliary_output
from kmeans_dask.batch.validation import check_output
from kmeans_dask.compare.results import Comparison, Trial, TrialMetrics
from kmeans_dask.compare.trials import (
    TrialResults,
    TrialSet,
    check_any_succeeded,
    get_trial_command,
)
from kmeans_dask.core.initialization.registry import INIT_METHODS
from kmeans_dask.engine.sources import Source
from kmeans_dask.errors import InputError, OutputError, UsageError
from kmeans_dask.execution import open_runner
from kmeans_dask.execution.context import ExecutionContext, ProgressCallback, ignore_progress
from kmeans_dask.formatting import escape_unprintable
from kmeans_dask.io import storage
from kmeans_dask.io.storage import normalize_path
from kmeans_dask.redaction import redact
from kmeans_dask.settings import Settings

logger = logging.getLogger("kmeans_dask")

_TABLE_FORMATS, _PLOT_FORMATS = ("csv", "json"), ("png", "svg", "pdf")


def run_comparison(
    patterns: Sequence[str],
    options: Mapping[str, Any],
    *,
    cluster_counts: Sequence[int] = (),
    inits: Sequence[str] = (),
    repeat_count: int = 1,
    table_paths: Sequence[str] = (),
    plot_path: str | None = None,
    measure_sizes: bool = True,
    progress: ProgressCallback = ignore_progress,
) -> Comparison:
    """Measure what `quantize` would write for each cluster count, initialization and seed.

    `options` apply to all trials. If `inits` is empty, every initialization method is compared.
    """
    trial_settings = list(_iter_trial_settings(options, cluster_counts, inits, repeat_count))
    settings = trial_settings[0].settings
    measure_sizes = measure_sizes and get_trial_command(settings) == "quantize"
    if not measure_sizes and (settings.dither or settings.paint == "even"):
        option = f"`dither={settings.dither!r}`" if settings.dither else "`paint='even'`"
        raise UsageError(f"The error with {option} is measured on the outputs. Omit --no-sizes.")
    _check_file_formats(table_paths, plot_path)
    inputs = find_sources(patterns, settings)
    _check_output_paths([*table_paths, *([plot_path] if plot_path else [])], inputs, trial_settings)
    sources, input_sizes = inputs.sources, inputs.sizes

    with open_runner(settings) as runner:
        runner.check_paths_visible(inputs.locations[:1])
        cache_bytes = settings.cache_bytes
        if cache_bytes is None:
            cache_bytes = runner.memory_bytes // 2
        # A blockwise fit caches its own chunks in the other half.
        trial_set = TrialSet(trial_settings, cache_bytes // 2, measure_sizes, bool(plot_path))
        run_trials = trial_set.run_trials
        if settings.per_image:
            run_trials = functools.partial(_run_trials_per_image, trial_set)
        results = run_trials(sources, input_sizes, ExecutionContext(runner, progress))

    failures = {}
    for index, message in sorted(results.failures.items()):
        path = inputs.locations[index]
        failures[redact(path)] = message = redact(inputs.listing_errors.get(path, message))
        logger.warning("Failed: %s", escape_unprintable(message))
    trials = [
        Trial(redact(settings.init), settings.max_clusters, settings.seed, metrics)
        for (settings, *_), metrics in zip(trial_settings, results.metrics, strict=True)
    ]
    comparison = Comparison(trials, len(sources) - len(results.failures), failures)
    _write_files(comparison, table_paths, plot_path)
    return comparison


def _iter_trial_settings(
    options: Mapping[str, Any],
    cluster_counts: Sequence[int],
    inits: Sequence[str],
    repeat_count: int,
) -> Iterator[ResolvedSettings]:
    max_clusters = max(cluster_counts, default=None)
    first_seed = Settings.from_mapping({**options, "n_clusters": max_clusters}).seed
    distinct_counts: Sequence[int | None] = sorted(set(cluster_counts))
    for n_clusters in distinct_counts or [None]:
        for init in dict.fromkeys(inits or INIT_METHODS):
            for seed in range(first_seed, first_seed + repeat_count):
                overrides = {"n_clusters": n_clusters, "init": init, "seed": seed}
                settings = Settings.from_mapping({**options, **overrides})
                yield resolve_settings(get_trial_command(settings), settings)


def _run_trials_per_image(
    trial_set: TrialSet,
    sources: Sequence[Source],
    input_sizes: Sequence[int],
    context: ExecutionContext,
) -> TrialResults:
    """Fit separate palettes to each source, and pool each trial's metrics over the sources."""
    pooled: list[TrialMetrics] = []
    failures = {}
    for index, (source, size) in enumerate(zip(sources, input_sizes, strict=True)):
        try:
            metrics, _ = trial_set.run_trials([source], [size], ExecutionContext(context.runner))
        except InputError as error:
            failures[index] = str(error)
        else:
            pooled = list(map(operator.add, pooled, metrics, strict=True)) if pooled else metrics
            trial_set = dataclasses.replace(trial_set, make_thumbnails=False)
        context.report_progress("Comparing", index + 1, len(sources), "files")
    check_any_succeeded(failures, len(sources))
    return TrialResults(pooled, failures)


def _get_extension(path: str) -> str:
    return path.rpartition(".")[2].lower()


def _check_file_formats(table_paths: Sequence[str], plot_path: str | None) -> None:
    for path in table_paths:
        if _get_extension(path) not in _TABLE_FORMATS:
            hint = "" if plot_path else " For an image, pass --plot."
            raise UsageError(f"Output {path} must end in .csv or .json.{hint}")
    if plot_path and _get_extension(plot_path) not in _PLOT_FORMATS:
        raise UsageError(f"Plot {plot_path} must end in .png, .svg or .pdf.")
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot requires matplotlib: pip install 'kmeans-dask[plot]'")


def _check_output_paths(
    paths: Sequence[str], inputs: InputCollection, trial_settings: Sequence[ResolvedSettings]
) -> None:
    """Raise `OutputError` if one of `paths` is an input, an initial palette or an existing file."""
    settings = trial_settings[0].settings
    palette_paths = {trial.settings.init for trial in trial_settings if trial.initial_palette}
    for path in map(normalize_path, paths):
        for palette_path in palette_paths or [None]:
            check_output(FileOutput(path), inputs, settings.replace(palette=palette_path))
        if storage.exists(path) and not settings.overwrite:
            raise OutputError(
                f"Output {path} exists. Choose another path, or pass `overwrite=True`."
            )


def _write_files(comparison: Comparison, table_paths: Sequence[str], plot_path: str | None) -> None:
    for path in table_paths:
        is_csv = _get_extension(path) == "csv"
        text = comparison.to_csv() if is_csv else json.dumps(comparison.to_dict(), indent=1) + "\n"
        with open_auxiliary_output(normalize_path(path)) as file:
            file.write(text.encode())
    if plot_path:
        from kmeans_dask.compare.plot import save_plot

        with open_auxiliary_output(normalize_path(plot_path)) as file:
            save_plot(comparison, file, _get_extension(plot_path))
