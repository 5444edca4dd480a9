"""`KMeans`: a scikit-learn estimator for NumPy arrays, sparse matrices and Dask collections.

This is the only module that uses scikit-learn's private API: `Interval`, `StrOptions`,
`_parameter_constraints` and `_validate_params`. Parameter validation has no public equivalent, so
pyproject.toml bounds scikit-learn's version and tests/test_estimator.py checks each parameter.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from kmeans_dask.core.convergence import IterationStats, StoppingCriteria, StopReason
from kmeans_dask.core.dataset import SAMPLE_SIZE, FitDataset
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.initialization import registry, sampled
from kmeans_dask.core.initialization.outliers import init_with_outliers
from kmeans_dask.core.lloyd import run_lloyd
from kmeans_dask.core.partial_sums import PartialSums
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.reductions import ComputePartialSums, ReductionGenerator
from kmeans_dask.core.sampling import PixelSample, SamplePixels
from kmeans_dask.core.search.nearest import NearestCenterSearch
from kmeans_dask.engine.passes.chunked_array import (
    ChunkedArray,
    map_row_blocks,
    open_chunked_array,
    resolve_row_counts,
    with_row_counts,
)
from kmeans_dask.execution.base import is_dask_collection
from kmeans_dask.settings import MAX_CLUSTERS, FitOptions

try:
    from scipy.spatial.distance import cdist
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        ClusterMixin,
        TransformerMixin,
    )
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils._param_validation import Interval, StrOptions
    from sklearn.utils.metadata_routing import AutoRequestMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "kmeans_dask.KMeans requires scikit-learn 1.10: pip install 'kmeans-dask[sklearn]'"
    ) from error

_CHECK_ARRAY_OPTIONS = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "order": "C"}
_RANDOM_N_INIT = 10  # The value of n_init="auto" for init="random" and for a callable.
_MAX_SAMPLE_BYTES = 2**26
_MIN_SAMPLES_PER_CLUSTER = 32


class _SingleRunResult(NamedTuple):
    """The result of fitting from one initialization."""

    inertia: float
    centers: Array
    n_iter: int
    n_distinct_clusters: int


class KMeans(
    AutoRequestMixin,  # type: ignore[misc]
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    ClusterMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    """K-means clustering of in-memory or Dask data, with scikit-learn's interface.

    The estimator accepts the parameters of `sklearn.cluster.KMeans` and `dask_ml.cluster.KMeans`.
    An xarray `DataArray` is treated as the array that it wraps.
    For a Dask array or data frame, the fit runs on the current Dask client if there is one, and
    labels and distances are returned as lazy Dask arrays.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    init : str, callable or array-like of shape (n_clusters, n_features), default="k-means++"
        The initialization method, or the initial centres.

        - "k-means++": greedy k-means++, as in scikit-learn.
        - "random": rows of `X` drawn in proportion to their weights, as in scikit-learn.
        - "k-means||": scalable k-means++, as in dask-ml.
        - Any other method name that `kmeans_dask.fit` accepts as `init`.
        - A callable ``init(X, n_clusters, random_state)`` that returns the centres.
    n_init : "auto" or int, default="auto"
        The number of initializations. The result with the lowest inertia is kept. "auto" is 10
        if `init` is "random" or a callable, and 1 otherwise.
    max_iter : int, default=300
        The maximum number of iterations per initialization.
    tol : float, default=1e-4
        The fit has converged when the sum of the squared centre shifts is at most `tol` times the
        mean variance of the features.
    verbose : int, default=0
        If non-zero, print the inertia of each iteration.
    random_state : int, RandomState instance or None, default=None
        The source of randomness for the initialization. Pass an int for reproducible results.
    copy_x : bool, default=True
        Has no effect, because `X` is never modified.
    algorithm : {"lloyd", "elkan", "full"}, default="lloyd"
        Has no effect. These algorithms give the same result, so one implementation serves all.
    oversampling_factor : float, default=2
        Each round of "k-means||" draws about `oversampling_factor * n_clusters` candidates.
    init_max_iter : int or None, default=None
        The number of rounds of "k-means||". None means 5.
    n_jobs : int or None, default=None
        Accepted for compatibility with dask-ml. It has no effect, as in dask-ml.
    precompute_distances : "auto" or bool, default="auto"
        Accepted for compatibility with dask-ml. It has no effect, as in dask-ml.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The cluster centres: float32 if `X` is float32, and float64 otherwise.
    labels_ : ndarray or Dask array of shape (n_samples,)
        The cluster index of each sample. Lazy labels are not pickled, because their task graph
        contains the training data.
    inertia_ : float
        The weighted sum of the squared distances from the samples to their nearest centres.
    n_iter_ : int
        The number of iterations of the best initialization.
    n_features_in_ : int
        The number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen during `fit`. Defined only if all of them are strings.

    See Also
    --------
    kmeans_dask.fit : Fit a palette to images.

    Examples
    --------
    >>> import kmeans_dask as kd
    >>> X = [[0, 0], [0, 2], [10, 0], [10, 2]]
    >>> model = kd.KMeans(n_clusters=2, init=[[0, 0], [10, 0]]).fit(X)
    >>> model.cluster_centers_.tolist()
    [[0.0, 1.0], [10.0, 1.0]]
    >>> model.predict([[1, 1], [9, 3]]).tolist()
    [0, 1]
    """

    _parameter_constraints: ClassVar = {
        "n_clusters": [Interval(Integral, 1, MAX_CLUSTERS, closed="both")],
        "init": [
            StrOptions({"k-means++", "k-means||", *registry.INIT_METHODS}),
            callable,
            "array-like",
        ],
        "n_init": [StrOptions({"auto"}), Interval(Integral, 1, None, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
        "copy_x": ["boolean"],
        "algorithm": [StrOptions({"lloyd", "elkan", "full"})],
        "oversampling_factor": [Interval(Real, 0, None, closed="neither")],
        "init_max_iter": [Interval(Integral, 1, None, closed="left"), None],
        "n_jobs": [Integral, None],
        "precompute_distances": [StrOptions({"auto"}), "boolean"],
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        oversampling_factor: float = 2,
        init_max_iter: int | None = None,
        n_jobs: int | None = None,
        precompute_distances: str | bool = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.oversampling_factor = oversampling_factor
        self.init_max_iter = init_max_iter
        self.n_jobs = n_jobs
        self.precompute_distances = precompute_distances

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Compute the cluster centres.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
            The training samples. Dask chunks may have unknown sizes.
        y : object, default=None
            Ignored. Present for compatibility with scikit-learn's interface.
        sample_weight : float, array-like or Dask collection of shape (n_samples,), default=None
            The non-negative weight of each sample. None gives every sample a weight of 1.

        Returns
        -------
        self : KMeans
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is invalid, `X` contains NaN or infinity, `X` has fewer than
            `n_clusters` samples, a weight is negative, or every weight is zero.

        Warns
        -----
        ConvergenceWarning
            If fewer than `n_clusters` clusters have samples.
        """
        self._validate_params()
        samples = self._validate_samples(X, reset=True)
        X, weights = _align_sample_weight(samples, sample_weight)
        if X.shape[0] < self.n_clusters:
            raise ValueError(f"n_samples={X.shape[0]} should be >= n_clusters={self.n_clusters}.")
        with open_chunked_array(X, weights) as array:
            criteria = self._make_stopping_criteria(array)
            options = FitOptions(n_clusters=int(self.n_clusters), strategy="blockwise")
            dataset = _TabularDataset(array, options)
            initializations = self._init_centers(X, dataset)
            results = dataset.run_generators(
                [_run_single_fit(centers, criteria, X.dtype) for centers in initializations]
            )
        best = min(results, key=lambda result: result.inertia)
        self.inertia_, self.cluster_centers_, self.n_iter_ = best.inertia, best.centers, best.n_iter
        if is_dask_collection(X):  # The labels must not keep the cached blocks in memory.
            X = with_row_counts(samples, X.chunks[0])
        self.labels_ = map_row_blocks(functools.partial(_assign_labels, self.cluster_centers_), X)
        if best.n_distinct_clusters < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({best.n_distinct_clusters}) found smaller than "
                f"n_clusters ({self.n_clusters}). Possibly due to duplicate points in X.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: Any, y: object = None, sample_weight: Any = None) -> Any:
        """Compute the cluster centres, and return the cluster index of each sample.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
            The training samples.
        y : object, default=None
            Ignored. Present for compatibility with scikit-learn's interface.
        sample_weight : float, array-like or Dask collection of shape (n_samples,), default=None
            The non-negative weight of each sample. None gives every sample a weight of 1.

        Returns
        -------
        labels : ndarray or Dask array of shape (n_samples,)
            The value of `labels_`. Lazy if `X` is a Dask collection.
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: object = None, sample_weight: Any = None) -> Any:
        """Compute the cluster centres, and return the distance from each sample to each centre.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
            The training samples.
        y : object, default=None
            Ignored. Present for compatibility with scikit-learn's interface.
        sample_weight : float, array-like or Dask collection of shape (n_samples,), default=None
            The non-negative weight of each sample. None gives every sample a weight of 1.

        Returns
        -------
        distances : ndarray or Dask array of shape (n_samples, n_clusters)
            Euclidean distances. Lazy if `X` is a Dask collection.
        """
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> Any:
        """Return the index of the nearest centre for each sample.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
            The samples to label.

        Returns
        -------
        labels : ndarray or Dask array of shape (n_samples,)
            int32 indices into `cluster_centers_`; ties go to the lowest index. Lazy if `X` is a
            Dask collection.
        """
        X = self._validate_samples(X)
        return map_row_blocks(functools.partial(_assign_labels, self.cluster_centers_), X)

    def transform(self, X: Any) -> Any:
        """Return the distance from each sample to each centre.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
            The samples to transform.

        Returns
        -------
        distances : ndarray or Dask array of shape (n_samples, n_clusters)
            Euclidean distances. Lazy if `X` is a Dask collection.
        """
        X = self._validate_samples(X)
        return map_row_blocks(functools.partial(_compute_distances, self.cluster_centers_), X)

    def score(self, X: Any, y: object = None, sample_weight: Any = None) -> float:
        """Return the negative inertia of `X` with respect to the fitted centres.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
            The samples to score.
        y : object, default=None
            Ignored. Present for compatibility with scikit-learn's interface.
        sample_weight : float, array-like or Dask collection of shape (n_samples,), default=None
            The non-negative weight of each sample. None gives every sample a weight of 1.

        Returns
        -------
        score : float
            Minus the weighted sum of the squared distances to the nearest centres.
        """
        X, weights = _align_sample_weight(self._validate_samples(X), sample_weight)
        if not X.shape[0]:
            raise ValueError(f"X has shape {X.shape}, but at least 1 sample is required.")
        centers = self.cluster_centers_.astype(np.float64)
        with open_chunked_array(X, weights) as array:
            return -array.reduce(ComputePartialSums(centers, Distance())).compute_inertia(centers)

    def __getstate__(self) -> dict[str, Any]:
        # The task graph of lazy labels contains the training data.
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name != "labels_" or not is_dask_collection(value)
        }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        """The column count of `transform`, which `ClassNamePrefixFeaturesOutMixin` requires."""
        return len(self.cluster_centers_)

    def _validate_samples(self, X: Any, reset: bool = False) -> Any:
        """Return `X` as floats. A Dask collection becomes an array that validates each block."""
        if not reset:
            check_is_fitted(self)
        X = _unwrap_data_array(X)
        if not is_dask_collection(X):
            return validate_data(self, X, reset=reset, **_CHECK_ARRAY_OPTIONS)
        if X.ndim != 2:
            raise ValueError(
                f"Expected a 2D array, got {X.ndim}D. Reshape X to (n_samples, n_features)."
            )
        # `validate_data` reads the feature count and names from an in-memory placeholder.
        if hasattr(X, "columns"):
            placeholder, X = X.columns.to_frame().T, X.to_dask_array()
        else:
            X = X.copy().compute_chunk_sizes() if math.isnan(X.shape[1]) else X
            placeholder = np.empty((1, X.shape[1]))
        validate_data(self, placeholder, reset=reset, skip_check_array=True)
        dtype = np.float32 if X.dtype == np.float32 else np.float64
        options = _CHECK_ARRAY_OPTIONS | {"dtype": dtype, "ensure_min_samples": 0}
        check_block = functools.partial(check_array, input_name="X", **options)
        return X.rechunk({1: -1}).map_blocks(check_block, meta=np.empty((0, 0), dtype))

    def _make_stopping_criteria(self, array: ChunkedArray) -> StoppingCriteria:
        moments = array.compute_moments()
        if not moments.total_weight:
            raise ValueError("sample_weight is zero for every sample. At least one must be > 0.")
        if not math.isfinite(moments.mean_variance):
            raise ValueError("X contains values too large to square without overflow. Rescale X.")
        criteria_class = _VerboseStoppingCriteria if self.verbose else StoppingCriteria
        return criteria_class(self.max_iter, min_squared_shift=self.tol * moments.mean_variance)

    def _init_centers(self, X: Any, dataset: FitDataset) -> list[Array]:
        """Return one array of initial centres per initialization."""
        init, n_clusters = self.init, int(self.n_clusters)
        random_state = check_random_state(self.random_state)
        default_n_init = _RANDOM_N_INIT if callable(init) or str(init) == "random" else 1
        n_init = default_n_init if self.n_init == "auto" else int(self.n_init)
        if callable(init):
            return [
                _validate_centers(init(X, n_clusters, random_state=random_state), n_clusters, X)
                for _ in range(n_init)
            ]
        if not isinstance(init, str):
            if n_init > 1:
                message = f"init is an array of centers, so n_init={n_init} is treated as 1."
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return [_validate_centers(init, n_clusters, X)]
        seed = int(random_state.randint(2**31 - 1))
        dataset.options = options = dataset.options.replace(init=init, n_init=n_init, seed=seed)
        if method := self._get_compatible_init_methods().get(init):
            init_from_points = functools.partial(
                method, n_clusters=n_clusters, distance=Distance(), rng=np.random.default_rng(seed)
            )
            center_sets = (
                init_from_points(dataset.sample_points)
                if init == "random"
                else init_with_outliers(dataset, Distance(), init_from_points)
                for _ in range(n_init)
            )
            shape = n_clusters, X.shape[1]
            return [np.resize(centers, shape).astype(np.float64) for centers in center_sets]
        dataset.prefetch_reductions(registry.list_required_reductions(dataset, options, n_clusters))
        return registry.compute_initial_centers(dataset, options, n_clusters, Distance())

    def _get_compatible_init_methods(self) -> dict[str, Callable[..., Array]]:
        """Return the methods whose names follow scikit-learn and dask-ml, not the registry."""
        return {
            "k-means++": functools.partial(
                sampled.init_kmeans_plus_plus, n_local_trials=2 + int(math.log(self.n_clusters))
            ),
            "random": sampled.init_macqueen,
            "k-means||": functools.partial(
                sampled.init_kmeans_parallel,
                oversampling_factor=self.oversampling_factor,
                round_count=self.init_max_iter or sampled.DEFAULT_ROUND_COUNT,
            ),
        }


class _TabularDataset(FitDataset):
    """A dataset that limits its sample in bytes, because the sample is held in this process."""

    def make_sampler(self, size: int = SAMPLE_SIZE) -> SamplePixels:
        return super().make_sampler(self._limit_sample_size(size))

    def get_sample(self, size: int = SAMPLE_SIZE) -> PixelSample:
        return super().get_sample(self._limit_sample_size(size))

    def _limit_sample_size(self, size: int) -> int:
        max_row_count = _MAX_SAMPLE_BYTES // self.pixels.format.bytes_per_pixel
        return min(size, max(max_row_count, _MIN_SAMPLES_PER_CLUSTER * self.options.max_clusters))


class _VerboseStoppingCriteria(StoppingCriteria):
    """Stopping criteria that print the inertia of each iteration."""

    def get_stop_reason(self, history: Sequence[IterationStats]) -> StopReason | None:
        if history:
            print(f"Iteration {len(history) - 1}, inertia {history[-1].inertia}.")
        return super().get_stop_reason(history)


def _run_single_fit(
    initial_centers: Array, criteria: StoppingCriteria, dtype: np.dtype[np.floating]
) -> ReductionGenerator[_SingleRunResult]:
    """Run Lloyd's algorithm, then compute the inertia of its centres after rounding to `dtype`."""
    result = yield from run_lloyd(initial_centers, Distance(), criteria)
    centers = result.centers.astype(dtype)
    float64_centers = centers.astype(np.float64)
    sums: PartialSums = yield ComputePartialSums(float64_centers, Distance())
    inertia = sums.compute_inertia(float64_centers)
    n_distinct_clusters = int(np.count_nonzero(sums.counts))
    return _SingleRunResult(inertia, centers, len(result.history), n_distinct_clusters)


def _assign_labels(centers: Array, block: Array) -> Array:
    block = block.astype(np.result_type(block, centers), copy=False)
    search = NearestCenterSearch(centers.astype(np.float64), Distance(), block.dtype)
    return search(block).astype(np.int32)


def _compute_distances(centers: Array, block: Array) -> Array:
    # scikit-learn's dot-product expansion loses precision for data that is far from the origin.
    return np.asarray(cdist(block, centers), np.result_type(block, centers))


def _unwrap_data_array(values: Any) -> Any:
    """Return the NumPy or Dask array of an xarray `DataArray`, and any other `values` as is."""
    return values.data if hasattr(values, "dims") and hasattr(values, "data") else values


def _validate_centers(centers: Any, n_clusters: int, X: Any) -> Array:
    centers = centers.toarray() if hasattr(centers, "toarray") else centers
    validated: Array = check_array(centers, dtype=X.dtype, input_name="init")
    if validated.shape != (n_clusters, X.shape[1]):
        raise ValueError(
            f"The shape of the initial centers {validated.shape} does not match "
            f"n_clusters={n_clusters} and n_features={X.shape[1]}."
        )
    return validated.astype(np.float64)


def _align_sample_weight(X: Any, weights: Any) -> tuple[Any, Any]:
    """Return `X` with a known shape, and one float64 weight per row or None.

    Dask weights are validated lazily.
    """
    weights = _unwrap_data_array(weights)
    if is_dask_collection(weights):
        weights = weights.to_dask_array() if hasattr(weights, "index") else weights
        if weights.ndim != 1:
            raise ValueError(f"sample_weight has shape {weights.shape}, but must have one axis.")
        weights = weights.map_blocks(_validate_weight_block, dtype=np.float64)
    X, weights = resolve_row_counts(X, weights)
    if weights is None:
        return X, None
    if not is_dask_collection(weights):
        weights = np.full(X.shape[0], weights) if isinstance(weights, Real) else weights
        weights = _validate_weight_block(weights)
    if weights.shape != X.shape[:1]:
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {X.shape[0]} rows.")
    return X, weights


def _validate_weight_block(weights: Any) -> Array:
    options = {"ensure_2d": False, "ensure_min_samples": 0, "dtype": np.float64, "order": "C"}
    validated: Array = check_array(weights, input_name="sample_weight", **options)
    if (validated < 0).any():
        raise ValueError(f"Negative values in sample_weight: the minimum is {validated.min()}.")
    return validated
