"""Lloyd's algorithm and online k-means, with both metrics and every stopping criterion."""

import itertools

import numpy as np
import pytest
from sklearn.cluster import KMeans

import kmeans_dask as kd
from kmeans_dask.errors import InputError
from tests import oracles
from tests.core.samples import (
    STRATEGIES,
    count_data_passes,
    flatten_pixels,
    make_blob_image,
    sample_initial_centers,
)
from tests.oracles import sort_rows

parametrize_strategies = pytest.mark.parametrize("strategy", STRATEGIES)


@pytest.fixture(scope="module")
def image():
    return make_blob_image(np.random.default_rng(1), (50, 60))


@pytest.fixture(scope="module")
def initial_centers(image):
    return sample_initial_centers(np.random.default_rng(2), image, 9)


@pytest.fixture(scope="module")
def reference_iterations(image, initial_centers):
    """The inertia, reassigned pixel count and maximum shift of each reference Lloyd iteration."""
    points, iterations, previous = flatten_pixels(image), [], (-1, initial_centers)
    for labels, centers in oracles.iterate_lloyd(points, initial_centers):
        shift = np.linalg.norm(centers - previous[1], axis=1).max()
        reassigned = np.count_nonzero(labels != previous[0])
        iterations.append((oracles.compute_inertia(points, labels, centers), reassigned, shift))
        if not shift:
            break
        previous = labels, centers
    return np.array(iterations).T


@parametrize_strategies
@pytest.mark.parametrize(("dtype", "band_count"), [("uint8", 3), ("uint16", 1), ("float64", 2)])
def test_fit_matches_the_reference_lloyd_and_scikit_learn(strategy, dtype, band_count):
    rng = np.random.default_rng(3)
    image = make_blob_image(rng, (40, 50), band_count, dtype)
    initial_centers, points = sample_initial_centers(rng, image, 6), flatten_pixels(image)
    palette = kd.fit(image, init=initial_centers, tol=0, strategy=strategy, chunk_size=30)

    sklearn_model = KMeans(6, init=initial_centers, n_init=1, tol=0).fit(points.astype(np.float64))
    for expected in (oracles.run_lloyd(points, initial_centers), sklearn_model.cluster_centers_):
        np.testing.assert_allclose(sort_rows(palette.centers), sort_rows(expected), rtol=1e-11)
    assert (palette.strategy, palette.stop_reason) == (strategy, "converged")
    assert palette.n_iter == sklearn_model.n_iter_
    assert palette.sse == pytest.approx(sklearn_model.inertia_, rel=1e-10)
    assert sorted(palette.counts) == sorted(np.bincount(sklearn_model.labels_))


@parametrize_strategies
def test_errors_equal_the_inertia_of_each_iteration(
    image, initial_centers, reference_iterations, strategy
):
    palette = kd.fit(image, init=initial_centers, tol=0, strategy=strategy)
    np.testing.assert_allclose(palette.errors, reference_iterations[0], rtol=1e-12)


@parametrize_strategies
@pytest.mark.parametrize("max_iter", [0, 1, 4])
def test_fit_stops_after_max_iter_iterations(image, initial_centers, strategy, max_iter):
    palette = kd.fit(image, init=initial_centers, max_iter=max_iter, strategy=strategy)
    assert (palette.n_iter, palette.stop_reason) == (max_iter, "max_iter")
    expected = oracles.run_lloyd(flatten_pixels(image), initial_centers, max_iter)
    np.testing.assert_allclose(sort_rows(palette.centers), sort_rows(expected))


@parametrize_strategies
@pytest.mark.parametrize(
    ("criterion", "threshold"),
    [("tol", 0.02), ("tol", 1e-3), ("min_moved", 100), ("min_moved", 20), ("min_shift", 1.5)],
)
def test_fit_stops_at_the_first_iteration_that_meets_a_criterion(
    image, initial_centers, reference_iterations, strategy, criterion, threshold
):
    errors, reassigned, shifts = reference_iterations
    is_met = {
        "tol": np.r_[False, 1 - errors[1:] / errors[:-1] < threshold],
        "min_moved": reassigned < threshold,
        "min_shift": shifts <= threshold,
    }[criterion]
    palette = kd.fit(
        image, init=initial_centers, strategy=strategy, **{"tol": 0, criterion: threshold}
    )
    assert (palette.n_iter, palette.stop_reason) == (is_met.argmax() + 1, criterion)


@parametrize_strategies
def test_min_moved_counts_pixels_not_distinct_colors(
    image, initial_centers, reference_iterations, strategy
):
    reassigned, tripled_image = int(reference_iterations[1][3]) * 3, np.tile(image, (3, 1, 1))
    n_iter_at_threshold, n_iter_above_threshold = (
        kd.fit(
            tripled_image, init=initial_centers, tol=0, min_moved=threshold, strategy=strategy
        ).n_iter
        for threshold in (reassigned, reassigned + 1)
    )
    assert n_iter_above_threshold == 4 < n_iter_at_threshold


def test_auto_init_converges_to_cluster_means_at_zero_tol(image):
    palette = kd.fit(image, 12, tol=0)
    assert palette.stop_reason == "converged"
    np.testing.assert_allclose(
        oracles.run_lloyd(flatten_pixels(image), palette.centers, 1), palette.centers
    )


@parametrize_strategies
def test_empty_clusters_are_relocated_to_the_farthest_pixels(strategy):
    levels = np.array([[0, 1, 2, 100, 101, 102, 250]], np.uint8)
    palette = kd.fit(levels, init=[1, 1, 900], strategy=strategy)
    assert palette.centers.ravel().tolist() == [1, 101, 250]


@parametrize_strategies
def test_l1_assigns_by_manhattan_distance_and_updates_to_means(image, initial_centers, strategy):
    palette = kd.fit(image, init=initial_centers, metric="l1", tol=0, max_iter=8, strategy=strategy)
    expected = oracles.run_lloyd(flatten_pixels(image), initial_centers, 8, metric="l1")
    np.testing.assert_allclose(sort_rows(palette.centers), sort_rows(expected))
    labels = palette.predict(image).ravel()
    oracles.assert_nearest(labels, flatten_pixels(image), palette.centers, "l1")
    assert (labels != oracles.assign_labels(flatten_pixels(image), palette.centers)).any()


@parametrize_strategies
def test_l1_fit_stops_when_the_centers_cycle(strategy):
    """Three points move the mean of their cluster away from each of them, so they alternate."""
    cycling_points = [[40, 0, 0, 10], [0, 40, 0, 10], [0, 0, 40, 10]]
    points = np.array(cycling_points + [[0, 0, 0, 0], [0, 0, 0, 20]] * 7, np.uint8)
    initial_centers = np.array([[0, 0, 0, 1], [0, 0, 0, 20]])
    iterations = oracles.iterate_lloyd(points, initial_centers, "l1")
    assert [next(iterations)[0][0] for _ in range(4)] == [0, 1, 0, 1]
    palette = kd.fit(
        points[None], init=initial_centers, metric="l1", strategy=strategy, channel_axis=-1, tol=0
    )
    assert (palette.n_iter, palette.stop_reason) == (3, "cycle")


def test_palette_file_stores_the_metric(image, tmp_path):
    palette = kd.fit(image, 9, metric="l1")
    palette.save(tmp_path / "l1.json")
    labels = kd.Palette.load(tmp_path / "l1.json").predict(image)
    oracles.assert_nearest(labels.ravel(), flatten_pixels(image), palette.centers, "l1")


def run_online_pass(points, labels, n_clusters, metric):
    for row, point in enumerate(points):
        if np.count_nonzero(labels == labels[row]) > 1:
            centers = [points[labels == label].mean(axis=0) for label in range(n_clusters)]
            labels[row] = oracles.assign_labels(point[None], centers, metric)[0]


@pytest.mark.parametrize("metric", ["l2", "l1"])
def test_online_updates_both_centers_after_each_reassignment(metric):
    rng = np.random.default_rng(5)
    image = make_blob_image(rng, (12, 15), 2, "float64", cluster_std=0.2)
    initial_centers = sample_initial_centers(rng, image, 5)
    points = sort_rows(flatten_pixels(image))[np.random.default_rng([7, 0]).permutation(180)]
    labels = oracles.assign_labels(points, initial_centers, metric)
    for max_iter in (2, 3):  # The first iteration only assigns the points.
        run_online_pass(points, labels, 5, metric)
        palette = kd.fit(
            image,
            init=initial_centers,
            algorithm="online",
            metric=metric,
            seed=7,
            max_iter=max_iter,
        )
        expected = sort_rows(oracles.compute_means(points, labels, initial_centers))
        np.testing.assert_allclose(sort_rows(palette.centers), expected)
        lloyd_centers = oracles.run_lloyd(points, initial_centers, max_iter, metric=metric)
        assert not np.allclose(expected, sort_rows(lloyd_centers))


@parametrize_strategies
def test_online_lowers_inertia_and_converges_to_a_lloyd_fixed_point(
    image, initial_centers, strategy
):
    palette = kd.fit(image, init=initial_centers, algorithm="online", tol=0, strategy=strategy)
    assert palette.stop_reason == "converged"
    assert (np.diff(palette.errors) <= 1e-6).all()
    np.testing.assert_allclose(
        oracles.run_lloyd(flatten_pixels(image), palette.centers, 1), palette.centers
    )


@pytest.mark.parametrize("max_iter", [1, 3])
def test_online_on_a_sample_ends_with_a_full_data_pass(max_iter):
    image = make_blob_image(np.random.default_rng(6), (1100, 1000), band_count=1)
    settings = {"algorithm": "online", "strategy": "blockwise", "init": "macqueen", "tol": 0}
    palette = kd.fit(image, 6, max_iter=max_iter, **settings)
    assert palette.n_iter == max_iter
    assert palette.errors[-1] >= palette.sse
    mean = kd.fit(image, 1, max_iter=max_iter, **settings).centers
    assert mean.item() == image.mean()


def test_online_needs_fewer_iterations_than_lloyd_on_a_photo():
    from skimage import data

    photo, iteration_counts = data.chelsea(), {"lloyd": 0, "online": 0}
    for algorithm, seed in itertools.product(iteration_counts, range(3)):
        palette = kd.fit(photo, 16, init="macqueen", algorithm=algorithm, tol=0, seed=seed)
        iteration_counts[algorithm] += palette.n_iter
    assert iteration_counts["online"] < iteration_counts["lloyd"]


def test_larger_n_init_never_increases_inertia(image):
    errors = [kd.fit(image, 12, init="macqueen", n_init=n_init).sse for n_init in range(1, 7)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < errors[0]


@pytest.mark.parametrize("init", ["macqueen", "forgy", "kmeans++"])
def test_initializations_share_data_passes(image, init):
    settings = {"init": init, "strategy": "blockwise", "max_iter": 5, "tol": 0}
    single_init_passes, six_init_passes = (
        count_data_passes(image, 3, n_init=n_init, **settings) for n_init in (1, 6)
    )
    assert single_init_passes >= 5
    assert six_init_passes <= single_init_passes + 1  # One more pass compares their inertias.


@pytest.mark.parametrize("init", ["auto", "forgy", "kmeans++", "diagonal", "spread"])
def test_histogram_strategy_makes_one_data_pass(image, init):
    assert count_data_passes(image, 8, init=init, n_init=3) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scale", "message"), [(1e200, "too large"), (1e-200, "too little")])
def test_values_whose_squares_overflow_or_underflow_float64_raise(scale, message):
    image = make_blob_image(np.random.default_rng(0), (9, 9), 2, "float64") * scale
    with pytest.raises(InputError, match=message):
        kd.fit(image, 3)
