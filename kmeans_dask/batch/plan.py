"""Job planning: load the palettes, find the inputs, and run the checks that need no lock."""

import dataclasses
import json
import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kmeans_dask.batch.inputs.collection import InputCollection, InputFile
from kmeans_dask.batch.inputs.sources import find_sources, merge_stack_options
from kmeans_dask.batch.job import Job
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.reports.locations import list_report_candidates
from kmeans_dask.batch.state.fingerprint import compute_content_digest
from kmeans_dask.batch.state.paths import AttachedOutput, DirectoryOutput, FileOutput, Output
from kmeans_dask.batch.validation import (
    check_archive_options,
    check_color_table_path,
    check_directory_name,
    check_output,
    check_table_paths,
)
from kmeans_dask.core.labeling.legend import Legend
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.engine.palette_matching import merge_band_selection, merge_preprocessing
from kmeans_dask.errors import UsageError
from kmeans_dask.formatting import format_count
from kmeans_dask.io import storage
from kmeans_dask.io.masks.template import is_mask_template, normalize_mask_path
from kmeans_dask.io.palettes.files import check_palette_output, load_palette
from kmeans_dask.io.palettes.json_file import palette_to_json
from kmeans_dask.io.palettes.legend_file import load_legend
from kmeans_dask.io.sources import FileSource, list_source_files
from kmeans_dask.io.storage import normalize_path
from kmeans_dask.io.writers import get_format_from_suffix
from kmeans_dask.settings import OPTIONS_EXCLUDED_BY_PALETTE, Command, Settings, format_suggestion

_COMMAND_BY_OPTION = {
    "dither": "quantize",
    "majority": "segment",
    "min_size": "segment",
    "class_table": "segment",
    "legend": "segment",
    "attach": "segment",
}
_OPTIONS_EXCLUDED_BY_QUANTIZE = {
    "normalize": "normalized centres are not pixel values",
    "min_bands": "a quantized image would have invented values in the missing bands",
}


class ResolvedSettings(NamedTuple):
    """Settings together with the palettes that they refer to."""

    settings: Settings
    """The settings, with the values that a palette determines, such as `n_clusters`."""
    palette: BasePalette | None
    """The palette to apply instead of fitting one."""
    initial_palette: BasePalette | None
    """The initial centres of the fit."""
    palette_digests: Mapping[str, str]
    """The fingerprint of each in-memory palette and of the legend, by option name."""
    legend: Legend | None = None


@dataclasses.dataclass(frozen=True)
class JobPlan:
    """A job with resolved settings, inputs and output."""

    command: Command
    resolved_settings: ResolvedSettings
    inputs: InputCollection
    """A stack is one input, with the location of its first file."""
    output: Output

    @classmethod
    def from_job(cls, job: Job, resolved_settings: ResolvedSettings | None = None) -> JobPlan:
        """Find the inputs of `job` and validate its output paths. Nothing is written."""
        resolved_settings = resolved_settings or resolve_settings(job.command, job.settings)
        settings = merge_stack_options(
            job.inputs, resolved_settings.settings, resolved_settings.palette
        )
        if is_table_job := job.command == "fit" and settings.per_image:
            settings = settings.replace(image_table=job.output)
        resolved_settings = resolved_settings._replace(settings=settings)
        if not (job.output or settings.attach):
            raise UsageError("No output was given. Specify an output file or directory.")
        exclude = None if settings.attach else job.output
        inputs = find_sources(job.inputs, settings, exclude, resolved_settings.palette)
        output: Output
        if settings.attach:
            output = _resolve_attached_output(job, inputs)
        else:
            output = _resolve_output(job, inputs)
            check_output(output, inputs, settings)
        plan = cls(job.command, resolved_settings, inputs, output)
        if settings.class_table and not plan.has_shared_palette:
            raise UsageError(
                "`class_table` needs one palette for all inputs. Remove `per_image`, or write a "
                "row for each input and class with `image_table`."
            )
        check_archive_options(output, inputs, settings)
        report_paths = plan.list_report_candidates() if settings.report else []
        for location in (*report_paths, *plan.get_table_paths().values()):
            check_output(FileOutput(location), inputs, settings)
        check_table_paths(settings, *([] if is_table_job else [output.path]), *report_paths)
        return plan

    @property
    def settings(self) -> Settings:
        return self.resolved_settings.settings

    @property
    def sources(self) -> Sequence[FileSource]:
        return self.inputs.sources

    @property
    def is_file_output(self) -> bool:
        return isinstance(self.output, FileOutput)

    @property
    def writes_palette_file(self) -> bool:
        """Whether the output is a palette. With `per_image`, that of `fit` is an image table."""
        return self.command == "fit" and not self.settings.per_image

    @property
    def has_shared_palette(self) -> bool:
        settings = self.settings
        return not settings.per_axis and (not settings.per_image or self.inputs.is_single_input)

    @property
    def saves_palette(self) -> bool:
        """Whether the ledger keeps a fitted palette for the inputs of later runs."""
        is_fitted = self.command != "fit" and not self.resolved_settings.palette
        is_shared = self.is_file_output or not self.settings.per_image
        return is_fitted and is_shared and not self.settings.per_axis

    @property
    def report_directory(self) -> str:
        """The directory of the report. For attached labels it is outside the input store."""
        if isinstance(self.output, AttachedOutput):
            root = self.output.base_directory
            return posixpath.dirname(root) if root in self.inputs.plates else root
        if self.settings.attach:
            return posixpath.dirname(self.inputs.locations[0])
        return self.output.base_directory

    def get_source(self, input_file: InputFile) -> FileSource:
        return self.inputs.get_source(input_file.location)

    def list_report_candidates(self) -> list[str]:
        """Return each path that the report or the manifest may have."""
        candidates = list_report_candidates(self.output, self.report_directory)
        return [path for paths in candidates for path in paths]

    def get_table_paths(self) -> dict[str, str]:
        """Return the location of each requested table, by option name."""
        return {option: normalize_path(path) for option, path in self.settings.table_paths.items()}

    def get_shared_paths(self) -> list[str]:
        """Return the paths that must be visible to every worker."""
        output_paths = [] if self.writes_palette_file else [self.output.state_directory]
        inputs, mask = self.inputs, self.settings.mask
        if is_mask_template(mask):
            mask = next(iter(inputs.masks.values()), None)
        input_paths = list_source_files(inputs.get_source(inputs.locations[0]))
        return [*input_paths, *([mask] if mask else []), *output_paths]

    def open_ledger(self) -> Ledger:
        palette_digests = self.resolved_settings.palette_digests
        return Ledger(self.output, self.inputs, self.command, self.settings, palette_digests)


def resolve_settings(
    command: Command,
    settings: Settings,
    palette: BasePalette | None = None,
    initial_palette: BasePalette | None = None,
) -> ResolvedSettings:
    """Check `settings` against `command`, and load the palettes and the legend that they name.

    `palette` and `initial_palette` are in-memory alternatives to the files `settings.palette`
    and `settings.init`.
    """
    resolved = _resolve_palettes(command, settings, palette, initial_palette)
    if not settings.legend:
        return resolved
    legend = load_legend(normalize_path(settings.legend), resolved.settings.max_clusters)
    digest = compute_content_digest(json.dumps(dataclasses.astuple(legend)).encode())
    digests = {**resolved.palette_digests, "legend": f"legend {digest}"}
    return resolved._replace(legend=legend, palette_digests=digests)


def _resolve_palettes(
    command: Command,
    settings: Settings,
    palette: BasePalette | None,
    initial_palette: BasePalette | None,
) -> ResolvedSettings:
    settings = resolve_worker_paths(settings)
    _check_command_options(command, settings, has_palette=bool(palette or settings.palette))
    if (palette or settings.palette) and (initial_palette or settings.init != "auto"):
        raise UsageError(
            "`init` has no effect with `palette`, which is applied without a fit. "
            "Pass only one of them."
        )
    if settings.per_axis:
        settings = settings.replace(per_image=True)
    digests = {
        name: f"{name} {compute_content_digest(palette_to_json(value))}"
        for name, value in {"palette": palette, "init": initial_palette}.items()
        if value
    }
    if palette := palette or (load_palette(settings.palette) if settings.palette else None):
        settings = _apply_cluster_count(settings, palette, settings.palette or "`palette`")
        palette, settings = merge_band_selection(palette, settings)
        palette, settings = merge_preprocessing(palette, settings)
        _check_fitted_preprocessing(command, settings, palette)
        if settings.standardize and not palette.band_weights:
            raise UsageError(
                "`standardize` applies to a fit, and the palette was fitted without it."
            )
        # A colour list has no space or metric of its own, so non-default options override them.
        is_overridden = {"space": settings.space != "rgb", "metric": settings.metric != "l2"}
        overrides = {name: getattr(settings, name) for name in is_overridden if is_overridden[name]}
        return ResolvedSettings(settings, dataclasses.replace(palette, **overrides), None, digests)
    name = "`init`" if initial_palette else settings.init
    if initial_palette := initial_palette or _load_initial_palette(settings.init):
        if settings.target_psnr or len(settings.fixed_colors) > initial_palette.n_clusters:
            raise UsageError(
                f"{name} fixes the number of colours at {initial_palette.n_clusters}. "
                f"Remove `{'target_psnr' if settings.target_psnr else 'keep'}`."
            )
        settings = _apply_cluster_count(settings, initial_palette, name)
    return ResolvedSettings(settings, None, initial_palette, digests)


def resolve_worker_paths(settings: Settings) -> Settings:
    """Make the paths that tasks open absolute, because workers have other working directories.

    Only `mask` is one. The driver opens the paths of all other options.
    """
    return settings.replace(mask=normalize_mask_path(settings.mask)) if settings.mask else settings


def _check_command_options(command: Command, settings: Settings, *, has_palette: bool) -> None:
    for name, required_command in _COMMAND_BY_OPTION.items():
        if getattr(settings, name) and command != required_command:
            raise UsageError(f"`{name}` is an option of {required_command}, not of {command}.")
    for name, reason in _OPTIONS_EXCLUDED_BY_QUANTIZE.items():
        if getattr(settings, name) and command == "quantize":
            raise UsageError(f"`{name}` is an option of segment and fit only: {reason}.")
    if settings.per_axis and settings.class_table:
        raise UsageError(
            "`class_table` needs one palette, but `per_axis` fits one to each index. "
            "Write a row for each index and class with `image_table` instead."
        )
    if settings.paint == "even" and command != "quantize":
        raise UsageError(f"`paint` is an option of quantize, not of {command}.")
    for name in ("keep_times", "prune", "per_axis", "image_table"):
        if command == "fit" and getattr(settings, name):
            raise UsageError(f"`{name}` is an option of quantize and segment, not of fit.")
    if command == "fit" and has_palette:
        raise UsageError("fit creates a new palette. Use `palette` with quantize or segment.")
    # `Settings` checks these conflicts for a palette file, but not for an in-memory palette.
    for name in OPTIONS_EXCLUDED_BY_PALETTE:
        if has_palette and getattr(settings, name):
            raise UsageError(f"`palette` and `{name}` cannot be used together. Remove one.")


def _check_fitted_preprocessing(command: Command, settings: Settings, palette: BasePalette) -> None:
    """Raise `UsageError` if `command` or `space` cannot use the preprocessing of `palette`."""
    for name, reason in _OPTIONS_EXCLUDED_BY_QUANTIZE.items():
        if getattr(palette.preprocessing, name) and command == "quantize":
            raise UsageError(
                f"The palette was fitted with `{name}`. Use it with segment: {reason}."
            )
    is_converted = palette.preprocessing.get_clustered_format(palette.format) != palette.format
    if is_converted and settings.space != "rgb":
        raise UsageError(
            f"`space={settings.space!r}` cannot be applied to a palette that was fitted on "
            "preprocessed values in another space. Remove `space`."
        )


def _load_initial_palette(init: str) -> BasePalette | None:
    """Load the palette file `init`. Return None if `init` is an initialization method."""
    if init == "auto":
        return None
    from kmeans_dask.core.initialization.registry import INIT_METHODS, get_init_method

    if get_init_method(init):
        return None
    if "." in init or "/" in init or storage.exists(init):
        return load_palette(init)
    suggestion = format_suggestion(init.lower(), INIT_METHODS)
    raise UsageError(
        f"`init` is {init!r}, which is neither an initialization method nor a palette file."
        + (suggestion or f" Choose from {', '.join(INIT_METHODS)}.")
    )


def _apply_cluster_count(settings: Settings, palette: BasePalette, palette_name: str) -> Settings:
    if settings.n_clusters not in (None, palette.n_clusters):
        raise UsageError(
            f"`n_clusters` is {settings.n_clusters}, but {palette_name} has "
            f"{format_count(palette.n_clusters, 'centre')}. Remove `n_clusters`."
        )
    return settings.replace(n_clusters=palette.n_clusters)


def _resolve_attached_output(job: Job, inputs: InputCollection) -> Output:
    from kmeans_dask.io.formats.zarr.writing.attach import (
        check_label_name,
        get_attached_output_path,
    )

    label_name, variable = job.settings.attach or "", job.settings.variable
    fields = {field for fields in inputs.plates.values() for field in fields}
    has_only_fields = bool(inputs.root) and fields.issuperset(inputs.locations)
    if job.output or not (inputs.is_single_input or has_only_fields):
        raise UsageError(
            "`attach` writes into its input. Specify one OME-Zarr or only plates, and no output."
        )
    if has_only_fields:
        check_label_name(label_name)
        return AttachedOutput(f"{inputs.root}/labels/{label_name}")
    return FileOutput(get_attached_output_path(inputs.locations[0], label_name, variable))


def _resolve_output(job: Job, inputs: InputCollection) -> Output:
    """Return a file output for a palette, or for a single input and a path with a format suffix."""
    path = normalize_path(job.output)
    if job.command == "fit":
        (check_color_table_path if job.settings.per_image else check_palette_output)(path)
        return FileOutput(path)
    if inputs.plates and get_format_from_suffix(path) and not job.output.endswith("/"):
        raise UsageError(
            f"{next(iter(inputs.plates))} is a plate, but {path} names one image. Specify an "
            "output directory, or select one field with `variable`."
        )
    if not (inputs.is_single_input and (output_format := get_format_from_suffix(path))):
        check_directory_name(job.output)
        return DirectoryOutput(path)
    if job.settings.format not in (None, output_format):
        raise UsageError(f"`format` is {job.settings.format}, but the output is {path}.")
    return FileOutput(path)
