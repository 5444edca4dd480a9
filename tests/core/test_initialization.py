"""Each initialization method matches its definition. With `max_iter=0`, a fit returns it."""

import collections
import itertools
import math

import numpy as np
import pytest
from scipy import stats

import kmeans_dask as kd
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.initialization import sampled
from kmeans_dask.core.initialization.registry import INIT_METHODS
from kmeans_dask.core.points import Points
from tests import oracles
from tests.core.samples import STRATEGIES, flatten_pixels, get_initial_centers, make_blob_image
from tests.oracles import sort_rows

VALUES, COUNTS = np.array([0.0, 10, 25, 70]), np.array([1, 4, 2, 1])
PIXEL_COUNT = COUNTS.sum()
TRIAL_COUNT = 2000


@pytest.fixture(scope="module")
def image():
    return make_blob_image(np.random.default_rng(4), (37, 53))


@pytest.fixture(scope="module")
def noise_image():
    return np.random.default_rng(4).integers(0, 256, (37, 53, 3), np.uint8)


@pytest.fixture(scope="module")
def unequal_range_image(noise_image):
    return noise_image // np.array([1, 2, 4], np.uint8) + np.array([0, 9, 70], np.uint8)


def assert_same_centers(actual, expected):
    np.testing.assert_allclose(sort_rows(actual), sort_rows(expected), rtol=1e-11)


def assert_pair_distribution(init_centers, compute_probability):
    """Assert that `VALUES[i]` and then `VALUES[j]` are drawn with `compute_probability(i, j)`."""
    points, rng = Points.from_values(VALUES[:, None], COUNTS * 1.0), np.random.default_rng(0)
    pair_counts = collections.Counter(
        tuple(init_centers(points, 2, Distance(), rng).ravel()) for _ in range(TRIAL_COUNT)
    )
    pairs = list(itertools.permutations(range(len(VALUES)), 2))
    observed = [pair_counts[VALUES[i], VALUES[j]] for i, j in pairs]
    probabilities = [compute_probability(i, j) for i, j in pairs]
    assert stats.binom.cdf(observed, TRIAL_COUNT, probabilities).min() > 1e-4
    assert stats.binom.sf(np.subtract(observed, 1), TRIAL_COUNT, probabilities).min() > 1e-4


def compute_second_center_probabilities(first_index):
    costs = COUNTS * (VALUES - VALUES[first_index]) ** 2
    return costs / costs.sum()


def test_macqueen_samples_distinct_values_by_pixel_count():
    assert_pair_distribution(
        sampled.init_macqueen,
        lambda i, j: COUNTS[i] / PIXEL_COUNT * COUNTS[j] / (PIXEL_COUNT - COUNTS[i]),
    )


def test_kmeans_plus_plus_samples_by_squared_distance():
    assert_pair_distribution(
        sampled.init_kmeans_plus_plus,
        lambda i, j: COUNTS[i] / PIXEL_COUNT * compute_second_center_probabilities(i)[j],
    )


def test_greedy_kmeans_plus_plus_keeps_best_of_three_candidates_for_two_clusters():
    def compute_probability(i, j):
        distances = oracles.compute_distances(VALUES[:, None], VALUES[:, None])
        inertias = np.minimum(distances, distances[i]) @ COUNTS
        probabilities = compute_second_center_probabilities(i)
        p_not_better = probabilities[inertias >= inertias[j]].sum()
        p_worse = probabilities[inertias > inertias[j]].sum()
        return COUNTS[i] / PIXEL_COUNT * (p_not_better**3 - p_worse**3)

    assert_pair_distribution(sampled.init_greedy_kmeans_plus_plus, compute_probability)


@pytest.mark.parametrize("init", ["macqueen", "maximin", "kmeans++", "greedy-kmeans++"])
def test_sampled_centers_are_pixels_and_depend_on_seed(image, init):
    first, second = (get_initial_centers(image, 10, init, seed=seed) for seed in (0, 1))
    assert (oracles.compute_distances(first, flatten_pixels(image)).min(axis=1) == 0).all()
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("metric", ["l2", "l1"])
def test_maximin_always_adds_the_farthest_pixel(metric):
    image = make_blob_image(np.random.default_rng(0), (20, 20), 2, "float64")
    points, actual = flatten_pixels(image), get_initial_centers(image, 7, "maximin", metric=metric)

    def run_reference_maximin(first_center):
        centers = [first_center]
        while len(centers) < 7:
            min_distances = oracles.compute_distances(points, centers, metric).min(axis=1)
            centers.append(points[min_distances.argmax()])
        return sort_rows(centers)

    assert any(
        np.array_equal(run_reference_maximin(center), sort_rows(actual)) for center in actual
    )


@pytest.mark.parametrize("init", ["var-part", "pca-part"])
@pytest.mark.parametrize("n_clusters", [2, 5, 23])
def test_partition_methods_split_cluster_of_largest_inertia_at_its_mean(image, init, n_clusters):
    clusters = [flatten_pixels(image).astype(np.float64)]
    while len(clusters) < n_clusters:
        inertias = [len(cluster) * cluster.var(axis=0).sum() for cluster in clusters]
        points = clusters.pop(np.argmax(inertias))
        deviations = points - points.mean(axis=0)
        if init == "var-part":
            axis = np.eye(3)[points.var(axis=0).argmax()]
        else:
            axis = np.linalg.svd(deviations, full_matrices=False).Vh[0]
        clusters += [points[deviations @ axis <= 0], points[deviations @ axis > 0]]
    expected = [cluster.mean(axis=0) for cluster in clusters]
    assert_same_centers(get_initial_centers(image, n_clusters, init), expected)


@pytest.mark.parametrize("chunk_size", [7, 2048])
def test_diagonal_selects_evenly_spaced_pixels(image, chunk_size):
    expected = [image[i * 37 // 6, i * 53 // 6] for i in range(6)]
    assert_same_centers(get_initial_centers(image, 6, "diagonal", chunk_size=chunk_size), expected)


def test_diagonal_distributes_centers_over_all_images(image, noise_image):
    images = [image, noise_image]
    expected = [pixels[i * 37 // 3, i * 53 // 3] for pixels in images for i in range(3)]
    assert_same_centers(get_initial_centers(images, 6, "diagonal"), expected)


@pytest.mark.parametrize("chunk_size", [7, 2048])
def test_modulo_indexes_pixels_across_images_including_nodata(chunk_size):
    rng = np.random.default_rng(0)
    images = [rng.normal(size=(*shape, 2)) for shape in [(9, 11), (14, 5)]]
    images[0][2:4] = np.nan
    points = np.concatenate([flatten_pixels(image) for image in images])
    expected = [np.nanmean(points[i::4], axis=0) for i in range(4)]
    assert_same_centers(get_initial_centers(images, 4, "modulo", chunk_size=chunk_size), expected)


def test_forgy_returns_means_of_a_random_partition():
    """The means are those of random halves, even if the values correlate with position."""
    ramp = np.arange(2000.0).reshape(40, 50) + 500 * (np.arange(50) % 2)
    image = np.dstack([ramp, ramp])
    centers = np.array(
        [get_initial_centers(image, 2, "forgy", seed=seed)[:, 0] for seed in range(100)]
    )
    assert (centers[:, 0] < ramp.mean()).all()
    assert (centers[:, 1] > ramp.mean()).all()
    z_scores = np.diff(centers).ravel() / (2 * ramp.std() / math.sqrt(ramp.size))
    assert stats.kstest(z_scores, "halfnorm").pvalue > 1e-3


def test_spread_interpolates_from_band_minimum_to_maximum(unequal_range_image):
    points = flatten_pixels(unequal_range_image)
    expected = np.linspace(points.min(axis=0), points.max(axis=0), 5)
    assert_same_centers(get_initial_centers(unequal_range_image, 5, "spread"), expected)


def test_random_is_uniform_and_independent_in_each_band(unequal_range_image):
    points = flatten_pixels(unequal_range_image)
    centers = np.concatenate(
        [get_initial_centers(unequal_range_image, 5, "random", seed=seed) for seed in range(40)]
    )
    normalized = (centers - points.min(axis=0)) / np.ptp(points, axis=0)
    assert stats.kstest(normalized, "uniform").pvalue.min() > 1e-3
    assert np.abs(np.corrcoef(normalized.T) - np.eye(3)).max() < 0.25


def test_kmeans_parallel_finds_every_separated_cluster_and_weights_its_candidates():
    rng = np.random.default_rng(0)
    true_centers = np.array([(x, y) for x in range(3) for y in range(3)]) * 1000.0
    true_labels = rng.choice(9, (50, 60), p=np.arange(1, 10) / 45)
    image = true_centers[true_labels] + rng.normal(size=(50, 60, 2))
    mse_by_init = {
        init: [kd.fit(image, 9, init=init, seed=seed, max_iter=0).mse for seed in range(5)]
        for init in ("k-means||", "k-means++")
    }
    # A cluster has an MSE of 2 about its mean, and of 4 about one of its pixels.
    assert max(mse_by_init["k-means||"]) < 2.4 < min(mse_by_init["k-means++"])


def test_bradley_fayyad_weights_subset_centers_by_pixel_count(image):
    """The subsets of one small chunk partition its pixels, so a single centre is their mean."""
    actual = get_initial_centers(image, 1, "bradley-fayyad", subsets=7)
    assert_same_centers(actual, [flatten_pixels(image).mean(axis=0)])


def test_bradley_fayyad_combines_chunks_with_fewer_colors_than_clusters():
    values = np.array([10, 11, 100, 101, 200, 201], np.uint8)
    images = [np.full((8, 8), value) for value in values]
    centers = get_initial_centers(images, 3, "bradley-fayyad", subsets=6 * 64)
    assert centers.ravel().tolist() == [10.5, 100.5, 200.5]


def test_bradley_fayyad_has_lower_inertia_than_macqueen_or_one_subset(image):
    def compute_mean_inertia(init, **settings):
        palettes = (kd.fit(image, 7, init=init, seed=seed, **settings) for seed in range(4))
        return np.mean([palette.sse for palette in palettes])

    inertia = compute_mean_inertia("bradley-fayyad", max_iter=0)
    assert inertia < compute_mean_inertia("macqueen", max_iter=3)
    assert inertia < compute_mean_inertia("bradley-fayyad", max_iter=0, subsets=1)


@pytest.mark.parametrize("init", [name for name in INIT_METHODS if name != "auto"])
def test_explicit_init_is_followed_by_standard_lloyd_in_both_strategies(init):
    image = np.random.default_rng(8).random((30, 40, 2))
    expected = oracles.run_lloyd(flatten_pixels(image), get_initial_centers(image, 3, init), 4)
    for strategy in STRATEGIES:
        palette = kd.fit(image, 3, init=init, max_iter=4, tol=0, strategy=strategy)
        assert_same_centers(palette.centers, expected)


def test_scikit_learn_and_dask_ml_names_are_aliases(image):
    for alias, name in [("k-means++", "kmeans++"), ("k-means||", "kmeans-parallel")]:
        assert_same_centers(
            get_initial_centers(image, 5, alias), get_initial_centers(image, 5, name)
        )


def test_merging_by_region_matches_merging_at_once(monkeypatch):
    image = make_blob_image(np.random.default_rng(0), (200, 200))
    expected_sse = kd.fit(image, 300).sse
    monkeypatch.setattr("kmeans_dask.core.initialization.auto._CLUSTERS_PER_REGION", 70)
    palette = kd.fit(image, 300)
    assert palette.n_clusters == 300
    assert palette.sse != expected_sse
    assert palette.sse == pytest.approx(expected_sse, rel=0.01)
