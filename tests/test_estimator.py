"""`kd.KMeans` follows scikit-learn's interface and matches its results, also on Dask input."""

import doctest
import pickle
import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.cluster
from distributed import Client, get_task_stream
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import kmeans_dask as kd
from kmeans_dask import estimator
from kmeans_dask.core.initialization.registry import INIT_METHODS
from kmeans_dask.engine.passes import chunked_array
from kmeans_dask.execution.base import Runner

X = make_blobs(3000, 5, centers=9, cluster_std=3, random_state=0)[0]
WEIGHTS = np.random.default_rng(0).random(len(X)) * (np.arange(len(X)) % 7 > 0)
INITIAL_CENTERS = X[:6]
ESTIMATOR_CLASSES = kd.KMeans, sklearn.cluster.KMeans


def assert_matches_sklearn(model, data=X, weights=None, rtol=1e-9):
    """Fit scikit-learn's estimator with the parameters of `model`, compare them, and return it."""
    options = {name: getattr(model, name) for name in ("n_clusters", "init", "tol", "max_iter")}
    reference = sklearn.cluster.KMeans(**options).fit(data, sample_weight=weights)
    np.testing.assert_allclose(model.cluster_centers_, reference.cluster_centers_, rtol, rtol)
    np.testing.assert_array_equal(model.labels_, reference.labels_)
    assert model.inertia_ == pytest.approx(reference.inertia_, rel=rtol)
    assert model.n_iter_ == reference.n_iter_
    return reference


def make_unknown_chunks(array):
    """Return `array` as a Dask array whose chunks have unknown sizes, some of them zero."""
    padded = np.insert(array, [0] * 500 + [1700] * 900, np.nan, axis=0)
    dask_array = da.from_array(padded, chunks=(400, 2)[: array.ndim])
    return dask_array[~da.isnan(dask_array if array.ndim == 1 else dask_array[:, 0])]


@pytest.mark.filterwarnings("ignore")
def test_check_estimator_passes_with_no_expected_failures():
    results = check_estimator(kd.KMeans(), on_fail=None)
    assert len(results) > 50
    assert [result["check_name"] for result in results if result["status"] == "failed"] == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, object()) for name in kd.KMeans().get_params()),
        *[("n_clusters", 0), ("tol", -1.0), ("init", "unknown"), ("algorithm", "unknown")],
    ],
)
def test_invalid_parameter_raises_error_that_names_it(name, value):
    """This fails if scikit-learn's private parameter validation stops working."""
    with pytest.raises(ValueError, match=f"The '{name}' parameter of KMeans must be"):
        kd.KMeans(**{name: value}).fit(X)


def test_docstring_example_gives_documented_output():
    results = doctest.testmod(estimator)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("criteria", [{}, {"tol": 0}, {"tol": 0.02}, {"max_iter": 3}])
def test_fit_from_given_centers_matches_sklearn(criteria, weights, monkeypatch):
    monkeypatch.setattr(chunked_array, "_MAX_BLOCK_BYTES", 1)
    model = kd.KMeans(6, init=INITIAL_CENTERS, **criteria).fit(X, sample_weight=weights)
    reference = assert_matches_sklearn(model, weights=weights)
    np.testing.assert_allclose(model.transform(X), reference.transform(X))
    expected_score = reference.score(X + 1, sample_weight=weights)
    assert model.score(X + 1, sample_weight=weights) == pytest.approx(expected_score)


def test_float32_dtype_is_preserved():
    data = X.astype(np.float32)
    model = kd.KMeans(6, init=INITIAL_CENTERS).fit(data)
    assert model.cluster_centers_.dtype == model.transform(data).dtype == np.float32
    assert_matches_sklearn(model, data, rtol=1e-4)


def test_centers_of_integer_input_are_not_rounded():
    model = kd.KMeans(2, init=[[10], [0]]).fit(np.array([[0], [1], [10], [11]], np.uint8))
    assert model.cluster_centers_.tolist() == [[10.5], [0.5]]


def test_sparse_input_matches_sklearn():
    data = scipy.sparse.csr_array(X * (abs(X) > 2))
    assert_matches_sklearn(kd.KMeans(6, init=INITIAL_CENTERS).fit(data), data)


@pytest.mark.parametrize(
    "weights", [None, WEIGHTS, make_unknown_chunks(WEIGHTS), da.from_array(WEIGHTS, 777)]
)
def test_unknown_and_empty_chunks_match_sklearn(weights):
    data = make_unknown_chunks(X)
    model = kd.KMeans(6, init=INITIAL_CENTERS).fit(data, sample_weight=weights)
    reference = assert_matches_sklearn(model, weights=None if weights is None else WEIGHTS)
    assert np.isnan(data.shape[0])
    assert isinstance(model.labels_, da.Array)
    np.testing.assert_array_equal(model.predict(data).compute(), reference.predict(X))
    np.testing.assert_allclose(model.transform(data).compute(), reference.transform(X))
    assert model.score(data) == pytest.approx(reference.score(X))


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_blocks_are_persisted_if_they_fit_and_outputs_are_lazy(fits_in_memory, monkeypatch):
    monkeypatch.setattr(Runner, "memory_bytes", 2 * X.nbytes - (not fits_in_memory))
    calls = []
    data = da.from_array(X, (1000, 5)).map_blocks(
        lambda block: calls.append(1) or block, meta=X[:0]
    )
    model = kd.KMeans(6, init=INITIAL_CENTERS).fit(data)
    assert len(calls) == 3 if fits_in_memory else len(calls) > 3 * model.n_iter_
    calls.clear()
    assert model.predict(data).shape == (3000,)
    assert model.transform(data).shape == (3000, 6)
    assert not calls
    assert_matches_sklearn(model)


@pytest.mark.slow
def test_fit_runs_on_the_current_client(dask_cluster):
    with Client(dask_cluster.address):
        with get_task_stream() as stream:
            model = kd.KMeans(6, init=INITIAL_CENTERS)
            model.fit(make_unknown_chunks(X), sample_weight=WEIGHTS)
        assert len(stream.data) > 8 * model.n_iter_
        assert_matches_sklearn(model, weights=WEIGHTS)


@pytest.mark.parametrize("init", ["k-means++", "k-means||", *INIT_METHODS])
def test_every_init_recovers_separated_clusters_for_any_chunking(init):
    true_centers = [[0, 0], [9, 9], [18, 20]]
    data, true_labels = make_blobs(600, centers=true_centers, shuffle=False, random_state=0)
    options = {"n_clusters": np.int64(3), "init": init, "n_init": np.int64(4), "random_state": 1}
    models = [
        kd.KMeans(**options).fit(array, sample_weight=WEIGHTS[:600])
        for array in (data, da.from_array(data, 250))
    ]
    scores = [adjusted_rand_score(true_labels, np.asarray(model.labels_)) for model in models]
    assert scores == [1, 1]
    if init != "bradley-fayyad":
        np.testing.assert_allclose(models[0].cluster_centers_, models[1].cluster_centers_)


def test_random_init_samples_rows_in_proportion_to_weight():
    data, weights = np.array([[0.0], [1], [10]]), [1, 1e9, 1e9]
    for seed in range(5):
        model = kd.KMeans(2, init="random", n_init=1, max_iter=1, random_state=seed)
        centers = model.fit(data, sample_weight=weights).cluster_centers_
        np.testing.assert_allclose(np.sort(centers.ravel()), [1, 10])


def test_default_init_has_the_same_mean_inertia_as_sklearn():
    actual, expected = (
        np.mean([cls(9, max_iter=1, random_state=seed).fit(X).inertia_ for seed in range(30)])
        for cls in ESTIMATOR_CLASSES
    )
    assert actual == pytest.approx(expected, rel=0.05)


def test_callable_init_runs_ten_times_and_best_result_is_kept():
    def sample_rows(data, n_clusters, random_state):
        calls.append(n_clusters)
        return data[random_state.choice(len(data), n_clusters, replace=False)]

    calls, options = [], {"init": sample_rows, "random_state": 3}
    model = kd.KMeans(7, **options).fit(X)
    assert calls == [7] * 10
    assert model.inertia_ == pytest.approx(sklearn.cluster.KMeans(7, **options).fit(X).inertia_)


def test_random_state_and_init_parameters_determine_centers():
    def fit_centers(**options):
        return kd.KMeans(6, max_iter=1, **options).fit(X).cluster_centers_.tobytes()

    assert fit_centers(random_state=4) == fit_centers(random_state=np.random.RandomState(4))
    parallel = {"init": "k-means||", "random_state": 4}
    variants = [{}, {}, {"random_state": 4}, {"random_state": 5}, parallel]
    variants += [parallel | {"oversampling_factor": 9}, parallel | {"init_max_iter": 1}]
    assert len({fit_centers(**options) for options in variants}) == len(variants)


def test_pipeline_preserves_column_names():
    frame = pd.DataFrame(X, columns=list("abcde"))
    pipeline = make_pipeline(StandardScaler(), kd.KMeans(6, init=INITIAL_CENTERS / 10))
    distances = pipeline.set_output(transform="pandas").fit_transform(frame)
    assert list(distances) == [f"kmeans{index}" for index in range(6)]
    assert list(pipeline[-1].feature_names_in_) == list("abcde")
    assert_matches_sklearn(pipeline[-1], StandardScaler().fit_transform(X))


def test_dask_dataframe_gives_feature_names_and_lazy_labels():
    frame = dd.from_array(X, 1000, columns=list("abcde"))
    model = kd.KMeans(6, init=INITIAL_CENTERS).fit(frame, sample_weight=frame.a.abs())
    assert list(model.feature_names_in_) == list("abcde")
    assert model.n_features_in_ == 5
    assert isinstance(model.labels_, da.Array)
    assert_matches_sklearn(model, weights=abs(X[:, 0]))


def test_pickle_contains_no_training_data():
    model = kd.KMeans(6, random_state=0).fit(da.from_array(X, 1000))
    pickled = pickle.dumps(model)
    assert len(pickled) < 2000
    np.testing.assert_array_equal(pickle.loads(pickled).predict(X), model.labels_)


def test_verbose_prints_each_iteration(capsys):
    model = kd.KMeans(6, init=INITIAL_CENTERS, verbose=1).fit(X)
    assert capsys.readouterr().out.count("inertia") == model.n_iter_


def test_fewer_distinct_rows_than_clusters_warns():
    with pytest.warns(ConvergenceWarning, match=r"clusters \(2\)"):
        model = kd.KMeans(4, random_state=0).fit(np.repeat([[0.5], [2.0]], 9, axis=0))
    assert (model.cluster_centers_.shape, model.inertia_) == ((4, 1), 0)


@pytest.mark.parametrize(
    ("data", "weights", "message"),
    [
        (da.from_array(np.where(X > 15, np.nan, X), 1000), None, "NaN"),
        (da.from_array(X[:, 0]), None, "2D"),
        (make_unknown_chunks(X[:1700]), WEIGHTS, "1700 rows"),
        (da.from_array(X), da.from_array(-WEIGHTS), "Negative"),
        (X, WEIGHTS * 0, "zero"),
        (X * 1e200, None, "too large"),
        (X[:5], None, "n_samples=5"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_invalid_input_raises_value_error(data, weights, message):
    with pytest.raises(ValueError, match=message):
        kd.KMeans().fit(data, sample_weight=weights)


def test_import_error_without_sklearn_names_the_extra():
    code = "import sys; sys.modules['sklearn'] = None; import kmeans_dask as kd; kd.KMeans"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "kmeans-dask[sklearn]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("init", ["k-means++", "k-means||"])
def test_outliers_outside_the_sample_get_their_own_clusters(init):
    data = np.random.default_rng(0).normal(size=(3_000_000, 2))
    data[[1000, 1_500_000, 2_900_000]] = [[1e5, 0], [0, 1e5], [-1e5, -1e5]]
    model = kd.KMeans(4, init=init, random_state=0).fit(data)
    assert sorted(np.bincount(model.labels_))[:3] == [1, 1, 1]


def test_transform_is_accurate_far_from_the_origin():
    data = X + 1.7e9
    model = kd.KMeans(6, random_state=0, n_jobs=2, init_max_iter=None).fit(data)
    expected = np.linalg.norm(data[:, None] - model.cluster_centers_, axis=2)
    np.testing.assert_allclose(model.transform(data), expected)


def test_sample_weight_is_routed_without_an_explicit_request():
    with sklearn.config_context(enable_metadata_routing=True):
        model, reference = (
            make_pipeline(cls(9, init=X[:9])).fit(X, sample_weight=WEIGHTS)[-1]
            for cls in ESTIMATOR_CLASSES
        )
    np.testing.assert_allclose(model.cluster_centers_, reference.cluster_centers_)
