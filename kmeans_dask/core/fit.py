"""The fit of a palette: initialize the centres, run Lloyd's algorithm, and finalize them."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.convergence import IterationStats, StoppingCriteria
from kmeans_dask.core.dataset import FitDataset
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.finalization import FinalCenters, finalize_centers
from kmeans_dask.core.initialization.imputation import (
    get_imputation_sample_size,
    init_from_imputed_sample,
)
from kmeans_dask.core.initialization.refinement import RELAXATION_FACTOR
from kmeans_dask.core.initialization.registry import (
    compute_initial_centers,
    list_required_reductions,
)
from kmeans_dask.core.labeling.visible_error import VISIBLE_ERROR_SCALE, ComputeVisibleError
from kmeans_dask.core.lloyd import LloydResult, run_lloyd
from kmeans_dask.core.online import OnlinePoints
from kmeans_dask.core.palette import BasePalette, compute_psnr
from kmeans_dask.core.partial_sums import PartialSums
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.reductions import (
    BlockFunction,
    ComputePartialSums,
    ReductionGenerator,
    compute_feature_range,
)
from kmeans_dask.core.search.nearest import NearestCenterSearch, supports_screening
from kmeans_dask.errors import InputError, NoValidPixelsError
from kmeans_dask.settings import Command

_MAX_MAGNITUDE = 1e140  # The sum of the squares of 10^27 such values still fits in float64.
_COLOR_TABLE_SIZE = 256
_UPDATE_TOL_FACTOR = 5


class PaletteFitter:
    """Fits a palette to the pixels of a dataset.

    Parameters
    ----------
    dataset : FitDataset
        The pixels, and the options of the fit.
    initial_centers : ndarray of shape (n_clusters, n_bands), optional
        Pixel values that replace the method `dataset.options.init`.
    dither_strength : float
        The strength with which the palette will be dithered, or 0. Above 0, its gamut is expanded.
    """

    def __init__(
        self,
        dataset: FitDataset,
        initial_centers: Array | None = None,
        *,
        dither_strength: float = 0.0,
    ) -> None:
        self.dataset, self.options = dataset, dataset.options
        self.initial_centers, self.dither_strength = initial_centers, dither_strength
        self.criteria = StoppingCriteria.from_options(self.options)
        self.fixed_centers = _get_fixed_centers(dataset)
        self.n_fixed_centers = len(self.fixed_centers)

    def fit_palette(self, command: Command = "fit") -> BasePalette:
        """Return the fitted palette for `command`, with the statistics of the fit."""
        try:
            return self._fit_valid_pixels(command)
        except NoValidPixelsError:
            pixel_format = self.dataset.pixels.format
            if command != "quantize" or not (pixel_format.alpha and pixel_format.color):
                raise
        # A fully transparent picture needs no colour, but a palette has at least one.
        centers, counts = np.zeros((1, pixel_format.bands)), np.zeros(1, np.int64)
        return BasePalette(centers=centers, format=pixel_format, counts=counts, sse=0.0)

    def _fit_valid_pixels(self, command: Command) -> BasePalette:
        dataset, options = self.dataset, self.options
        dataset.prefetch_reductions(self.get_first_pass_reductions())
        n_clusters = options.max_clusters
        if command == "quantize":
            n_clusters = self._reserve_nodata_entry(n_clusters)
        if options.target_psnr:
            result, final = self._search_cluster_count(n_clusters, options.target_psnr, command)
        else:
            result, final = self._fit_and_finalize(n_clusters)
        return BasePalette(
            centers=final.centers,
            format=dataset.input_format,
            preprocessing=dataset.preprocessing,
            space=options.space,
            metric=options.metric,
            band_weights=self.distance.scale,
            counts=final.counts.astype(np.int64),
            sse=self._measure_sse(final, is_rounded=False),
            errors=tuple(stats.inertia for stats in result.history),
            stop_reason=result.stop_reason,
            strategy=dataset.strategy,
            peak=None if dataset.preprocessing.normalize else self._data_range,
        )

    def fit_centers(self, n_clusters: int) -> LloydResult:
        """Run k-means from each distinct initialization, and return the run of lowest inertia.

        The result's centres are in feature space, and begin with the fixed centres.
        """
        unique_inits = {centers.tobytes(): centers for centers in self._init_centers(n_clusters)}
        results = self.dataset.run_generators(
            [self._run_kmeans(centers, i) for i, centers in enumerate(unique_inits.values())]
        )
        if len(results) == 1:
            return results[0]
        inertias = self.dataset.run_generators(
            [self._compute_inertia(result.centers) for result in results]
        )
        return results[int(np.argmin(inertias))]

    def get_first_pass_reductions(self) -> list[BlockFunction]:
        """Return the block functions to compute in the same data pass as the histogram."""
        needs_range = self.options.standardize or not self.dataset.space.peak
        block_functions: list[BlockFunction] = [compute_feature_range] if needs_range else []
        if self.initial_centers is None and self.dataset.preprocessing.min_bands:
            sample_size = get_imputation_sample_size(self.options.max_clusters)
            block_functions.append(self.dataset.make_sampler(sample_size))
        elif self.initial_centers is None:
            n_free_centers = self.options.max_clusters - self.n_fixed_centers
            block_functions += list_required_reductions(self.dataset, self.options, n_free_centers)
        return block_functions

    @functools.cached_property
    def distance(self) -> Distance:
        """The metric, with band weights under `standardize` or if the bands differ in scale."""
        if self.options.standardize:
            scale: tuple[float, ...] | None = _compute_band_weights(self.dataset)
        else:
            scale = self.dataset.pixels.format.unit_weights if self.options.space == "rgb" else None
        skips_nan = bool(self.dataset.preprocessing.min_bands)
        return Distance(self.options.metric == "l1", scale, skips_nan)

    def _fit_and_finalize(self, n_clusters: int) -> tuple[LloydResult, FinalCenters]:
        centers = self._get_exact_centers(n_clusters)
        _check_magnitude(self.dataset)
        if centers is not None:
            result = LloydResult(centers, (IterationStats(0.0, 0, 0.0, 0.0, 0),), "exact")
        else:
            result = self.fit_centers(n_clusters)
            centers = self.dataset.space.inverse_transform(result.centers)
            centers[: self.n_fixed_centers] = self.fixed_centers
            if self.dither_strength:
                centers = self._expand_gamut(centers)
        final = finalize_centers(self.dataset, centers, self.distance, self.n_fixed_centers)
        self._check_cluster_count(len(final.centers), n_clusters)
        return result, final

    def _get_exact_centers(self, n_clusters: int) -> Array | None:
        """Return the fixed centres and all distinct values, or None if they exceed `n_clusters`."""
        histogram = self.dataset.histogram
        if histogram is None or len(histogram) > n_clusters:
            return None
        values = histogram.to_points().values
        if np.isnan(values).any():
            return None
        is_fixed = (values[:, None] == self.fixed_centers).all(axis=2).any(axis=1)
        centers = np.concatenate([self.fixed_centers, values[~is_fixed]])
        return centers if len(centers) <= n_clusters else None

    def _init_centers(self, n_clusters: int) -> list[Array]:
        """Return the initializations to try, in feature space, with the fixed centres first."""
        space, distance = self.dataset.space, self.distance
        fixed_centers = space.transform(self.fixed_centers) * 1.0
        if self.n_fixed_centers == n_clusters:
            return [fixed_centers]
        if self.initial_centers is not None:
            centers = space.transform(self.initial_centers) * 1.0
            return [_replace_nearest_centers(centers, fixed_centers, distance)]
        if distance.skips_nan:
            return init_from_imputed_sample(self.dataset, n_clusters, distance)

        def run_init_method(center_count: int) -> Sequence[Array]:
            return compute_initial_centers(self.dataset, self.options, center_count, distance)

        # A fixed centre may be able to replace its nearest centre, or may be far from all pixels.
        # Each case gets its own initializations.
        inits = [
            _replace_nearest_centers(centers, fixed_centers, distance)
            for centers in run_init_method(n_clusters)
        ]
        if self.n_fixed_centers:
            inits += [
                np.concatenate([fixed_centers, centers])
                for centers in run_init_method(n_clusters - self.n_fixed_centers)
            ]
        return inits

    def _run_kmeans(self, centers: Array, init_index: int) -> ReductionGenerator[LloydResult]:
        """Run `options.algorithm` from one initialization."""
        dataset, options, criteria = self.dataset, self.options, self.criteria
        run_from = functools.partial(
            run_lloyd, distance=self.distance, n_fixed_centers=self.n_fixed_centers
        )
        if options.algorithm == "lloyd":
            is_auto = self.initial_centers is None and options.init == "auto"
            relaxation = RELAXATION_FACTOR if is_auto and not self.distance.l1 else 1.0
            is_converged_on_sample = (
                is_auto and not init_index and not dataset.in_memory_points
            ) and (supports_screening(centers, self.distance) or self.distance.skips_nan)
            if is_converged_on_sample:
                # What remains is sampling noise, which over-relaxation would overshoot.
                criteria = criteria._replace(update_tol=_UPDATE_TOL_FACTOR * criteria.tol)
                relaxation = 1.0
            return (yield from run_from(centers, criteria=criteria, relaxation=relaxation))

        rng = np.random.default_rng([options.seed, init_index])
        online_points = OnlinePoints(dataset.local_points, rng, self.n_fixed_centers)
        if dataset.in_memory_points:
            return online_points.run_generator(run_from(centers, criteria=criteria))
        # These points are only a sample, so reserve at least one iteration for all pixels.
        sample_criteria = criteria._replace(max_iter=criteria.max_iter - 1)
        result = online_points.run_generator(run_from(centers, criteria=sample_criteria))
        return (
            yield from run_from(result.centers, criteria=criteria, prior_history=result.history)
        )

    def _compute_inertia(self, centers: Array) -> ReductionGenerator[float]:
        partial_sums: PartialSums = yield ComputePartialSums(centers, self.distance)
        return partial_sums.compute_inertia(centers, self.distance.scale)

    def _expand_gamut(self, centers: Array) -> Array:
        from kmeans_dask.core.labeling.gamut import expand_gamut

        space, points = self.dataset.space, self.dataset.local_points
        search = NearestCenterSearch(space.transform(centers), self.distance, points.features.dtype)
        return expand_gamut(
            centers,
            points,
            labels=search(points.features),
            has_alpha=space.format.alpha,
            n_fixed_centers=self.n_fixed_centers,
            strength=self.dither_strength,
        )

    def _check_cluster_count(self, n_found: int, n_clusters: int) -> None:
        """Raise if clusters were lost because differences of 64-bit values vanish in float64."""
        if self.distance.skips_nan:  # Distinct pixels that agree in their valid bands also merge.
            return
        histogram = self.dataset.histogram
        n_expected = min(len(histogram), n_clusters) if histogram else n_clusters
        if n_found < n_expected and np.dtype(self.dataset.pixels.format.dtype).itemsize == 8:
            raise InputError(
                f"The input's values differ too little for float64 to separate {n_clusters} "
                f"clusters; only {n_found} can be separated. Rescale the values, or reduce "
                "`n_clusters`."
            )

    def _search_cluster_count(
        self, max_clusters: int, target_psnr: float, command: Command
    ) -> tuple[LloydResult, FinalCenters]:
        """Bisect for a cluster count that reaches `target_psnr` while one fewer does not.

        Return the fit with that count, or with `max_clusters` if no smaller count is found.
        """
        fit_with_count = functools.cache(self._fit_and_finalize)
        band_count = self.dataset.pixels.format.error_band_count

        def reaches_target(n_clusters: int) -> bool:
            _, final = fit_with_count(n_clusters)
            mse = self._measure_sse(final, is_rounded=command != "segment") / int(
                final.counts.sum()
            )
            return (compute_psnr(mse, band_count, self._data_range) or 0) >= target_psnr

        candidates = range(max(self.n_fixed_centers, 1), max_clusters)
        index = bisect.bisect_left(candidates, True, key=reaches_target)
        return fit_with_count(candidates.start + index)

    def _measure_sse(self, final: FinalCenters, *, is_rounded: bool) -> float:
        """Return the squared error of the centres. With alpha, that is the visible error."""
        dataset, space = self.dataset, self.dataset.space
        inertia = final.rounded_inertia if is_rounded else final.inertia
        if not space.format.has_opacity:
            return inertia
        centers = space.round_centers(final.centers) * 1.0 if is_rounded else final.centers
        min_features = dataset.compute_reduction(compute_feature_range).low
        if space.inverse_transform(min_features[None])[0, -1] == centers[:, -1].min() == space.peak:
            return inertia
        reduction = ComputeVisibleError(space.transform(centers), centers, self.distance)
        return dataset.compute_reduction(reduction) / VISIBLE_ERROR_SCALE

    def _reserve_nodata_entry(self, n_clusters: int) -> int:
        """Return `n_clusters`, less 1 if a full colour table needs an entry for invalid pixels."""
        pixels, histogram = self.dataset.pixels, self.dataset.histogram
        has_color_table = pixels.format.dtype == "uint8" and pixels.format.color
        if n_clusters != _COLOR_TABLE_SIZE or not has_color_table:
            return n_clusters
        if self.initial_centers is not None or self.n_fixed_centers == n_clusters:
            return n_clusters
        if histogram and len(histogram) <= n_clusters:
            return n_clusters
        valid_count = histogram.counts.sum() if histogram else self.dataset.compute_reduction(len)
        return n_clusters - int(valid_count < pixels.pixel_count)

    @functools.cached_property
    def _data_range(self) -> float:
        """The peak signal for PSNR: the range of an integer dtype, or of the float values."""
        if peak := FeatureSpace(self.dataset.input_format).peak:
            return peak
        feature_range = self.dataset.compute_reduction(compute_feature_range)
        return float(feature_range.high.max()) - float(feature_range.low.min())


def _get_fixed_centers(dataset: FitDataset) -> Array:
    """Return the colours of the `keep` option as values in the dataset's pixel format."""
    pixel_format = dataset.pixels.format
    colors = np.array(dataset.options.fixed_colors, np.float64).reshape(-1, 3)
    if not len(colors):
        return np.empty((0, pixel_format.bands))
    if pixel_format.dtype not in ("uint8", "uint16") or not pixel_format.color:
        raise InputError(
            "`keep` requires a grey or RGB image of 8 or 16 bits, "
            f"but the input has {pixel_format}."
        )
    if pixel_format.color == "grey":
        if len(non_grey_colors := colors[np.ptp(colors, axis=1) > 0]):
            hex_color = non_grey_colors[0].astype(np.uint8).tobytes().hex()
            raise InputError(
                f"`keep` has the colour #{hex_color}, but the input is grey. Use only colours with "
                "equal red, green and blue values."
            )
        colors = colors[:, :1]
    if pixel_format.alpha:
        colors = np.column_stack([colors, np.full(len(colors), 255)])
    return colors * ((dataset.space.peak or 255) // 255)


def _replace_nearest_centers(centers: Array, fixed_centers: Array, distance: Distance) -> Array:
    """Return `fixed_centers`, then `centers` without the one nearest to each fixed centre."""
    for fixed_center in fixed_centers:
        search = NearestCenterSearch(centers, distance, fixed_center.dtype)
        centers = np.delete(centers, search(fixed_center[None])[0], axis=0)
    return np.concatenate([fixed_centers, centers])


def _check_magnitude(dataset: FitDataset) -> None:
    """Raise if the sum of the pixels' squares could overflow float64."""
    if dataset.pixels.format.dtype == "float64":
        feature_range = dataset.compute_reduction(compute_feature_range)
        value = max(feature_range.low.min(), feature_range.high.max(), key=abs)
        if abs(value) > _MAX_MAGNITUDE:
            raise InputError(
                f"The input value {value} is too large to square in float64 (the limit is "
                f"{_MAX_MAGNITUDE}). Rescale the input, or set `nodata` if it marks missing pixels."
            )


def _compute_band_weights(dataset: FitDataset) -> tuple[float, ...]:
    """Return the reciprocal of each band's standard deviation, or 1 for a constant band."""
    _check_magnitude(dataset)
    mean = np.zeros((1, dataset.pixels.format.bands))
    distance = Distance(skips_nan=bool(dataset.preprocessing.min_bands))
    # Floats take two passes: about zero, a large mean would cancel the variance's digits.
    for _ in range(1 if dataset.space.peak else 2):
        partial_sums = dataset.compute_reduction(ComputePartialSums(mean, distance))
        mean = partial_sums.compute_means(default=mean)
    counts = np.maximum(partial_sums.band_counts[0].astype(np.float64), 1)
    deviations = np.sqrt(partial_sums.compute_band_inertia(mean) / counts)
    # Rounding gives a constant float band a tiny deviation, whose weight would dominate.
    feature_range = dataset.compute_reduction(compute_feature_range)
    is_variable = (deviations > 0) & (feature_range.low < feature_range.high)
    weights = 1 / np.where(is_variable, deviations, 1)
    if dataset.pixels.format.alpha:
        weights[-1] = weights[:-1].max()
    return tuple(weights.tolist())
