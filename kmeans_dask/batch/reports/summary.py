"""The result of a job."""

import dataclasses
import math
from typing import Any

from kmeans_dask.batch.reports.file_lists import FileList, make_file_lists
from kmeans_dask.batch.reports.statistics import RecordStatistics, RunStatistics
from kmeans_dask.core.convergence import StopReason
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array
from kmeans_dask.formatting import format_bytes, format_count, format_duration
from kmeans_dask.io.bands.names import format_band_list
from kmeans_dask.redaction import redact
from kmeans_dask.settings import Command, FitOptions, Settings


@dataclasses.dataclass(kw_only=True)
class Summary[PaletteT: BasePalette = Any]:
    """The result of `quantize` or `segment`.

    The statistics cover all current outputs of the job, including those of earlier runs.
    `str(summary)` is the text that the command line prints.

    Attributes
    ----------
    command : str
        'quantize', 'segment' or 'fit'.
    output : str
        The output file or directory.
    done : int
        The number of inputs that this run processed.
    skipped : int
        The number of inputs that an earlier run finished, or that `skip_if_larger` omitted.
    failed : int
        The number of inputs that failed.
    failures : dict[str, str]
        The error message of each failed input, by path.
    warnings : dict[str, list[str]]
        The warnings of each input that has any, such as an empty band, by path.
    ignored : dict[str, str]
        The reason for each file or directory that the search passed over, by path.
    stale : list[str]
        The results that are kept although they are out of date, as when their input now fails.
    orphaned : list[str]
        The results whose input is gone.
    pruned : list[str]
        The results that `prune` removed in this run.
    report : str | None
        The path of the HTML report, if there is one.
    manifest : str | None
        The path of the manifest, if there is one.
    exit_status : int
        0 if no input failed, 3 if some did, and 1 if all did.
    palette : Palette | None
        The palette of all inputs. It is None with `per_axis`, or with `per_image` on several
        inputs, and so are the attributes from `centers` to `strategy`.
    centers : ndarray | None
        The centres as written, with shape (n_clusters, bands). `quantize` rounds them.
    class_names : tuple[str, ...]
        The names that `legend` gives the classes. `centers` and `counts` are then those of the
        merged classes, whereas the attributes from `bounds` on describe the palette.
    counts : ndarray | None
        The number of output pixels per centre.
    bounds : ndarray | None
        For one band, the lower and upper bound of each class.
    n_clusters : int | None
        The number of centres.
    n_iter : int | None
        The number of iterations of the fit.
    errors : tuple[float, ...] | None
        The squared error after each iteration.
    stop_reason : str | None
        The criterion that ended the fit; see `Palette`.
    strategy : str | None
        'histogram' or 'blockwise'.
    pixels : int
        The number of output pixels.
    valid_pixels : int
        The number of output pixels that have data.
    sse : float | None
        The squared error of the outputs, summed over bands and valid pixels. It is None if the
        inputs' units differ, as those of 8 and 16 bits do.
    mse : float | None
        `sse` divided by `valid_pixels`.
    psnr : float | None
        The peak signal-to-noise ratio in decibels. It is infinite if no pixel changed.
    bytes_in : int
        The stored size of the inputs that have an output.
    bytes_out : int
        The stored size of the outputs.
    seconds : float
        The duration of this run.
    notes : list[str]
        Messages about the job that are not errors.
    """

    command: Command
    output: str
    done: int = 0
    skipped: int = 0
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    warnings: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)
    stale: list[str] = dataclasses.field(default_factory=list)
    orphaned: list[str] = dataclasses.field(default_factory=list)
    pruned: list[str] = dataclasses.field(default_factory=list)
    report: str | None = None
    manifest: str | None = None
    palette: PaletteT | None = None
    centers: Array | None = None
    class_names: tuple[str, ...] = ()
    counts: Array | None = None
    pixels: int = 0
    valid_pixels: int = 0
    sse: float | None = 0.0
    psnr: float | None = None
    bytes_in: int = 0
    bytes_out: int = 0
    seconds: float = 0.0
    notes: list[str] = dataclasses.field(default_factory=list)
    _omitted_count: int = dataclasses.field(default=0, init=False, repr=False)
    """The part of `skipped` that `skip_if_larger` omitted."""
    _can_prune: bool = dataclasses.field(default=True, init=False, repr=False)
    _palette_scope: str = dataclasses.field(default="per image", init=False, repr=False)
    _fit_description: str = dataclasses.field(default="", init=False, repr=False)

    @property
    def failed(self) -> int:
        return len(self.failures)

    @property
    def exit_status(self) -> int:
        return 0 if not self.failures else 3 if self.done or self.skipped else 1

    @property
    def mse(self) -> float | None:
        return self.sse / self.valid_pixels if self.valid_pixels and self.sse is not None else None

    @property
    def bounds(self) -> Array | None:
        return self.palette.bounds if self.palette else None

    @property
    def n_clusters(self) -> int | None:
        return self.palette.n_clusters if self.palette else None

    @property
    def n_iter(self) -> int | None:
        return self.palette.n_iter if self.palette else None

    @property
    def errors(self) -> tuple[float, ...] | None:
        return self.palette.errors if self.palette else None

    @property
    def stop_reason(self) -> StopReason | None:
        return self.palette.stop_reason if self.palette else None

    @property
    def strategy(self) -> str | None:
        return self.palette.strategy if self.palette else None

    def set_statistics(
        self, statistics: RunStatistics, settings: Settings, *, is_palette_given: bool = False
    ) -> None:
        """Set the totals, failures and notes from `statistics`. `palette` must be set first."""
        self.failures = dict(sorted(statistics.failures.items()))
        self.warnings = dict(sorted(statistics.warnings.items()))
        self._can_prune = not settings.prune
        self.pixels, self.valid_pixels = statistics.pixel_count, statistics.valid_pixel_count
        self.sse, self.psnr, self.counts = statistics.sse, statistics.psnr, statistics.label_counts
        self.bytes_in, self.bytes_out = statistics.bytes_in, statistics.bytes_out
        self._omitted_count = statistics.status_counts["larger"]
        if settings.per_axis:
            self._palette_scope = f"per index of {settings.per_axis}"
        if self.palette and not is_palette_given:  # A given palette was fitted with other options.
            self._fit_description = _describe_fit(self.palette, settings)
        if self.palette and self.palette.excluded_bands:
            numbers = format_band_list(self.palette.excluded_bands)
            self.notes.append(f"Left out the bands that the header marks as bad: {numbers}.")
        if statistics.enlarged_count and self.command != "fit":
            self.notes.append(_describe_enlarged_outputs(statistics.enlarged_count, settings))
        if self._omitted_count:
            outputs = format_count(self._omitted_count, "output that was", "outputs that were")
            self.notes.append(f"Omitted {outputs} larger than the input.")
        self._add_target_note(statistics, settings)

    def list_findings(self) -> list[FileList]:
        """Return the warnings and the stale, orphaned, pruned and ignored files, for display."""
        return make_file_lists(
            warnings=self.warnings,
            stale=self.stale,
            orphaned=self.orphaned,
            pruned=self.pruned,
            ignored=self.ignored,
            can_prune=self._can_prune,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the object that the command line prints as JSON.

        Returns
        -------
        dict
            The attributes as built-in types. An infinite `psnr` is None, as JSON has no infinity.
        """
        names = ["command", "done", "skipped", "failed", "pixels", "valid_pixels", "sse", "mse"]
        names += ["bytes_in", "bytes_out", "seconds"]
        fields = {name: getattr(self, name) for name in names}
        for name in ("output", "report", "manifest"):
            fields[name] = getattr(self, name) and redact(getattr(self, name))
        for name in ("stale", "orphaned", "pruned"):
            fields[name] = list(map(redact, getattr(self, name)))
        fields |= {"warnings": self.warnings, "ignored": self.ignored}
        fields["psnr"] = self.psnr if self.psnr != math.inf else None
        if self.palette:
            arrays = {"centers": self.centers, "counts": self.counts, "bounds": self.bounds}
            fields |= {name: array.tolist() for name, array in arrays.items() if array is not None}
            fit_names = ("n_clusters", "n_iter", "stop_reason", "errors", "strategy")
            fields |= {name: getattr(self, name) for name in fit_names}
        fields["class_names"] = list(self.class_names)
        failures = [{"input": path, "cause": cause} for path, cause in self.failures.items()]
        return fields | {"failures": failures, "notes": self.notes}

    def __str__(self) -> str:
        input_counts = {
            "done": self.done,
            "already done": self.skipped - self._omitted_count,
            f"larger than {'its' if self._omitted_count == 1 else 'their'} input": (
                self._omitted_count
            ),
            "failed": self.failed,
        }
        states = ", ".join(f"{count:,} {state}" for state, count in input_counts.items() if count)
        lines = [f"{redact(self.output)}: {states} in {format_duration(self.seconds)}"]
        if self.pixels:
            lines += self._format_statistics()
        for file_list in self.list_findings():
            lines += file_list.format_lines()
        report_lines = [f"Report: {redact(self.report)}"] if self.report else []
        return "\n".join([*lines, *self.notes, *report_lines])

    def _format_statistics(self) -> list[str]:
        nouns = ("class", "classes") if self.command == "segment" else ("colour", "colours")
        palette = format_count(self.n_clusters, *nouns) if self.n_clusters else self._palette_scope
        if self.class_names and self.n_clusters not in (None, len(self.class_names)):
            palette += f", merged into {format_count(len(self.class_names), *nouns)}"
        errors = [format_count(self.pixels, "pixel")]
        if self.valid_pixels < self.pixels:
            errors.append(f"{_format_share(1 - self.valid_pixels / self.pixels)} without data")
        if self.mse is not None:
            errors.append(f"MSE {self.mse:.5g}")
        if self.psnr is not None:
            errors.append(f"PSNR {self.psnr:.2f} dB")
        input_size = f"{format_bytes(self.bytes_in)} input, " if self.bytes_in else ""
        return [
            f"Palette: {palette}",
            *filter(None, [self._fit_description]),
            ", ".join(errors),
            *(
                [f"Size: {input_size}{format_bytes(self.bytes_out)} output"]
                if self.bytes_out
                else []
            ),
        ]

    def _add_target_note(self, statistics: RecordStatistics, settings: Settings) -> None:
        """Add a note if outputs are below `settings.target_psnr`."""
        if not (target := settings.target_psnr):
            return
        if self.palette:
            is_below, subject = self.psnr is not None and self.psnr < target, "The output is"
        else:
            is_below = statistics.below_target_count > 0
            subject = format_count(statistics.below_target_count, "output is", "outputs are")
        if not is_below:
            return
        is_filtered = (
            settings.dither or settings.majority or settings.min_size or settings.paint == "even"
        )
        if is_filtered and statistics.below_target_max_clusters < settings.max_clusters:
            reason = "the palette reached it before dithering, filtering or painting"
        else:
            reason = (
                f"the search stopped at the limit of {settings.max_clusters} colours. "
                "Increase `n_clusters`"
            )
        self.notes.append(f"{subject} below the target of {target:g} dB: {reason}.")


def _format_share(share: float) -> str:
    """Return `share` as a percentage, which is 0% or 100% only if it is exactly that."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _describe_fit(palette: BasePalette, options: FitOptions) -> str:
    """Return a sentence on why the fit of `palette` ended."""
    iterations = format_count(palette.n_iter, "iteration")
    match palette.stop_reason:
        case None:
            return ""
        case "exact":
            return "Exact: each distinct value has its own centre"
        case "max_iter":
            return f"Stopped after {iterations} (`max_iter` reached)"
        case "cycle":
            return f"Stopped after {iterations} (the centres repeat an earlier iteration)"
        case "converged":
            criterion = "no centre moved"
        case "tol":
            criterion = f"relative error change below {options.tol:g}"
        case "min_moved":
            criterion = f"fewer than {format_count(options.min_moved, 'pixel')} changed cluster"
        case "min_shift":
            criterion = f"no centre moved further than {options.min_shift:g}"
    return f"Converged after {iterations} ({criterion})"


def _describe_enlarged_outputs(count: int, settings: Settings) -> str:
    note = f"{format_count(count, 'output is', 'outputs are')} larger than the input."
    if settings.skip_if_larger:
        return note
    return f"{note} To omit such outputs in a new job, add `skip_if_larger=True`."
