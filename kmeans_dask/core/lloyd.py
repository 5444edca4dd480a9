"""Lloyd's algorithm ("Least squares quantization in PCM", 1982), which every fit runs."""

import math
from typing import NamedTuple

import numpy as np

from kmeans_dask.core.convergence import IterationStats, StoppingCriteria, StopReason
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.partial_sums import PartialSums
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.reductions import (
    ComputePartialSums,
    FarthestPoints,
    FindFarthestPoints,
    ReductionGenerator,
)


class LloydResult(NamedTuple):
    """The final centres, the statistics of each iteration, and the criterion that was met."""

    centers: Array
    history: tuple[IterationStats, ...]
    stop_reason: StopReason


def run_lloyd(
    centers: Array,
    distance: Distance,
    criteria: StoppingCriteria,
    *,
    n_fixed_centers: int = 0,
    relaxation: float = 1.0,
    prior_history: tuple[IterationStats, ...] = (),
) -> ReductionGenerator[LloydResult]:
    """Alternate assignment and mean update until one of `criteria` is met.

    This generator yields each reduction that it needs and is sent the result, so the same loop
    runs on a histogram, on chunks and on a cluster.

    Parameters
    ----------
    centers : ndarray of shape (n_clusters, n_features)
        The initial centres.
    distance : Distance
        The metric of the assignment step.
    criteria : StoppingCriteria
        Checked before each iteration.
    n_fixed_centers : int
        The number of leading centres that are never updated.
    relaxation : float
        The over-relaxation factor (Jancey, 1966). Above 1, each centre moves past its mean, until
        the first iteration that does not lower the inertia.
    prior_history : tuple of IterationStats
        Iterations that already ran on a sample. They count towards `criteria.max_iter`.

    Returns
    -------
    LloydResult
        Its centres are the last iteration's means, without over-relaxation.
    """
    criteria = criteria._replace(max_iter=criteria.max_iter - len(prior_history))
    history: list[IterationStats] = []
    means, previous_centers = centers, None
    while not (stop_reason := criteria.get_stop_reason(history)):
        # Assignment step.
        partial_sums: PartialSums = yield ComputePartialSums(centers, distance, previous_centers)
        while not partial_sums.counts[n_fixed_centers:].all():
            relocated_centers = yield from _relocate_empty_clusters(
                centers, partial_sums.counts, distance, n_fixed_centers
            )
            if relocated_centers is None:
                break
            centers = relocated_centers
            partial_sums = yield ComputePartialSums(centers, distance, previous_centers)

        # Update step.
        means = partial_sums.compute_means(default=centers)
        means[:n_fixed_centers] = centers[:n_fixed_centers]
        inertia = partial_sums.compute_inertia(means, distance.scale)
        if history and inertia >= history[-1].inertia:
            relaxation = 1.0
        next_centers = means if relaxation == 1 else centers + relaxation * (means - centers)

        squared_shifts = np.square(distance.apply_scale(means - centers)).sum(axis=1)
        history.append(
            IterationStats(
                inertia=inertia,
                reassigned_weight=(
                    None if previous_centers is None else partial_sums.reassigned_weight
                ),
                max_shift=math.sqrt(squared_shifts.max()),
                total_squared_shift=squared_shifts.sum(),
                centers_hash=hash(next_centers.tobytes()),
                update_gain=float((partial_sums.counts * squared_shifts).sum()),
            )
        )
        # Counting reassignments labels every point twice, so it is done only for `min_moved`.
        previous_centers = centers if criteria.min_moved else None
        centers = next_centers
    return LloydResult(means, (*prior_history, *history), stop_reason)


def _relocate_empty_clusters(
    centers: Array, counts: Array, distance: Distance, n_fixed_centers: int
) -> ReductionGenerator[Array | None]:
    """Move the centres whose `counts` are 0 to the points farthest from their own centres.

    Return a new array of centres, or None if every point already coincides with a centre.
    """
    empty_clusters = n_fixed_centers + np.flatnonzero(counts[n_fixed_centers:] == 0)
    farthest_points: FarthestPoints = yield FindFarthestPoints(centers, distance)
    indices = farthest_points.select_farthest(len(empty_clusters))
    if not len(indices):
        return None
    centers = centers.copy()
    centers[empty_clusters[: len(indices)]] = farthest_points.features[indices]
    return centers
