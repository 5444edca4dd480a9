"""The metrics of the trials, their CSV and JSON forms, and the suggested number of clusters."""

import csv
import dataclasses
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kmeans_dask.batch.reports.manifest import escape_csv_cell
from kmeans_dask.core.palette import compute_pooled_psnr

if TYPE_CHECKING:
    from kmeans_dask.batch.reports.thumbnail import ThumbnailPair

_ELBOW_RULE = "elbow: the best PSNR at this k is farthest above the line between the end points"
_LOSSLESS_RULE = "lossless: the smallest k that changes no pixel"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialMetrics:
    """Sums over the fits and outputs of a trial. `+` pools two instances."""

    fit_count: int = 0
    iteration_count: int = 0
    color_count: int = 0
    seconds: float = 0.0
    pixel_count: int = 0
    sse: float = 0.0
    normalized_sse: float = 0.0
    """`sse` divided by bands x peak², so that 8-bit and 16-bit inputs can be pooled."""
    peak: int | None = None
    """The range of the integer dtype in whose units `sse` and `errors` are: the narrowest."""
    scored_fit_count: int = 0
    """The number of fits whose validity indices are defined."""
    calinski_harabasz_sum: float = 0.0
    davies_bouldin_sum: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0
    errors: tuple[float, ...] = ()
    """The squared error after each iteration. A shorter fit is padded with its final error."""
    thumbnails: ThumbnailPair | None = None

    def __add__(self, other: TrialMetrics) -> TrialMetrics:
        if self.peak and other.peak and self.peak != other.peak:
            peak = min(self.peak, other.peak)
            return self._rescale_errors(peak) + other._rescale_errors(peak)
        sums = {
            name: value + getattr(other, name)
            for name, value in vars(self).items()
            if isinstance(value, int | float) and name != "peak"
        }
        shorter, longer = sorted((self.errors, other.errors), key=len)
        padding = (0, len(longer) - len(shorter))
        errors = np.add(longer, np.pad(shorter, padding, "edge")) if shorter else longer
        return TrialMetrics(
            **sums,
            errors=tuple(map(float, errors)),
            thumbnails=self.thumbnails or other.thumbnails,
            peak=self.peak or other.peak,
        )

    def _rescale_errors(self, peak: int) -> TrialMetrics:
        factor = (peak / (self.peak or peak)) ** 2
        errors = tuple(error * factor for error in self.errors)
        return dataclasses.replace(self, sse=self.sse * factor, errors=errors, peak=peak)

    @property
    def mean_color_count(self) -> float:
        return self._average_over_fits(self.color_count)

    @property
    def mean_iteration_count(self) -> float:
        return self._average_over_fits(self.iteration_count)

    @property
    def mse(self) -> float:
        return self.sse / self.pixel_count

    @property
    def psnr(self) -> float:
        return compute_pooled_psnr(self.pixel_count, self.normalized_sse)

    @property
    def calinski_harabasz(self) -> float | None:
        return self.calinski_harabasz_sum / self.scored_fit_count if self.scored_fit_count else None

    @property
    def davies_bouldin(self) -> float | None:
        return self.davies_bouldin_sum / self.scored_fit_count if self.scored_fit_count else None

    @property
    def saving(self) -> float | None:
        """The relative size reduction from the inputs to the outputs, if it was measured."""
        return 1 - self.bytes_out / self.bytes_in if self.bytes_in else None

    def _average_over_fits(self, total: int) -> float:
        # The value of a single fit stays an int in CSV and JSON.
        return total / self.fit_count if self.fit_count > 1 else total


class Trial(NamedTuple):
    """One combination of initialization, number of clusters and seed, with its metrics."""

    init: str
    n_clusters: int
    seed: int
    metrics: TrialMetrics

    def to_dict(self) -> dict[str, Any]:
        """Return the CSV columns. None stands for an unmeasured, undefined or infinite value."""
        metrics = self.metrics
        return {
            "init": self.init,
            "k": self.n_clusters,
            "seed": self.seed,
            "n_colors": metrics.mean_color_count,
            "n_iter": metrics.mean_iteration_count,
            "seconds": metrics.seconds,
            "sse": metrics.sse,
            "mse": metrics.mse,
            "psnr": metrics.psnr if math.isfinite(metrics.psnr) else None,
            "bytes_in": metrics.bytes_in or None,
            "bytes_out": metrics.bytes_out or None,
            "saving": metrics.saving,
            "calinski_harabasz": metrics.calinski_harabasz,
            "davies_bouldin": metrics.davies_bouldin,
        }


class Suggestion(NamedTuple):
    """A suggested number of clusters, and the rule that selected it."""

    n_clusters: int
    rule: str


def suggest_n_clusters(mse_by_count: dict[int, float]) -> Suggestion | None:
    """Select a key of `mse_by_count`: the smallest lossless one, or else the elbow.

    The elbow is found as in Kneedle (Satopää et al., 2011), and requires three cluster counts.
    """
    counts = sorted(mse_by_count)
    if len(counts) > 1 and (lossless := [count for count in counts if mse_by_count[count] == 0]):
        return Suggestion(lossless[0], _LOSSLESS_RULE)
    if len(counts) < 3:
        return None
    # On a linear scale the first decrease dominates, and the elbow is found at too small a k.
    gains = -np.log([mse_by_count[count] for count in counts])
    chord = np.interp(counts, [counts[0], counts[-1]], gains[[0, -1]])
    return Suggestion(counts[1 + int((gains - chord)[1:].argmax())], _ELBOW_RULE)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of the `compare` command."""

    trials: Sequence[Trial]
    done_count: int
    failures: dict[str, str]
    """The error message of each failed input, by path."""

    @property
    def exit_status(self) -> int:
        return 3 if self.failures else 0

    @property
    def suggestion(self) -> Suggestion | None:
        min_mse: dict[int, float] = {}
        for _, n_clusters, _, metrics in self.trials:
            min_mse[n_clusters] = min(metrics.mse, min_mse.get(n_clusters, math.inf))
        return suggest_n_clusters(min_mse)

    def group_metrics(self) -> dict[tuple[str, int], list[TrialMetrics]]:
        """Return the metrics of all seeds, grouped by (init, n_clusters)."""
        groups: dict[tuple[str, int], list[TrialMetrics]] = {}
        for trial in self.trials:
            groups.setdefault((trial.init, trial.n_clusters), []).append(trial.metrics)
        return groups

    def to_dict(self) -> dict[str, Any]:
        n_clusters, rule = self.suggestion or (None, None)
        return {
            "command": "compare",
            "done": self.done_count,
            "skipped": 0,
            "failed": len(self.failures),
            "results": [
                trial.to_dict() | {"errors": trial.metrics.errors} for trial in self.trials
            ],
            "suggested_k": n_clusters,
            "suggestion_rule": rule,
            "failures": [{"input": path, "cause": cause} for path, cause in self.failures.items()],
        }

    def to_csv(self) -> str:
        buffer, rows = io.StringIO(), [trial.to_dict() for trial in self.trials]
        writer = csv.writer(buffer)
        writer.writerow(rows[0])
        writer.writerows(map(escape_csv_cell, row.values()) for row in rows)
        return buffer.getvalue()
