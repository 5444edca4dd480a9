"""The stopping criteria of Lloyd's algorithm."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from kmeans_dask.settings import FitOptions

type StopReason = Literal[
    "converged", "cycle", "tol", "min_moved", "min_shift", "max_iter", "exact"
]


class IterationStats(NamedTuple):
    """The measurements of one iteration that the stopping criteria use."""

    inertia: float
    """The sum of squared distances from the points to their updated centres."""
    reassigned_weight: float | None
    """The total weight of the points that changed cluster, or None if it was not computed."""
    max_shift: float
    """The largest distance from a centre to its cluster's mean."""
    total_squared_shift: float
    """The sum of those distances' squares."""
    centers_hash: int
    """A hash of the next iteration's centres, for cycle detection."""
    update_gain: float = 0.0
    """The amount by which moving the centres to their means lowered the inertia."""


class StoppingCriteria(NamedTuple):
    """The iteration limit and the convergence thresholds. A threshold of 0 is disabled.

    Iteration always stops when no centre moves.
    """

    max_iter: int = 300
    tol: float = 0.0
    """The threshold on the relative change in inertia."""
    min_moved: int = 0
    """The threshold on `reassigned_weight`."""
    min_shift: float = 0.0
    """The threshold on `max_shift`."""
    min_squared_shift: float = 0.0
    """The threshold on `total_squared_shift`, which is scikit-learn's criterion."""
    update_tol: float = 0.0
    """The threshold on `update_gain` relative to the inertia. The first iteration can meet it."""

    @classmethod
    def from_options(cls, options: FitOptions) -> StoppingCriteria:
        return cls(options.max_iter, options.tol, options.min_moved, options.min_shift)

    def get_stop_reason(self, history: Sequence[IterationStats]) -> StopReason | None:
        """Return the first criterion that `history` meets, or None to continue."""
        if history:
            *previous, last = history
            if last.max_shift == 0:
                return "converged"
            # Under l1 the mean does not minimize the distance, so the centres can cycle.
            if any(stats.centers_hash == last.centers_hash for stats in previous):
                return "cycle"
            if previous:
                previous_inertia = previous[-1].inertia
                if abs(previous_inertia - last.inertia) < self.tol * previous_inertia:
                    return "tol"
            if self.update_tol and last.update_gain < self.update_tol * last.inertia:
                return "tol"
            if last.reassigned_weight is not None and last.reassigned_weight < self.min_moved:
                return "min_moved"
            if (
                last.max_shift <= self.min_shift
                or last.total_squared_shift <= self.min_squared_shift
            ):
                return "min_shift"
        return "max_iter" if len(history) >= self.max_iter else None
