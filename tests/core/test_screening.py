"""Screens and incremental assignment give the labels and sums of the exact formula."""

import itertools

import numpy as np
import pytest

import kmeans_dask as kd
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.partial_sums import compute_partial_sums
from kmeans_dask.core.pixels import MaskedChunk, PixelFormat, make_full_window
from kmeans_dask.core.points import UNWEIGHTED, Points
from kmeans_dask.core.preprocessing.stage import Preprocessing
from kmeans_dask.core.reductions import ComputePartialSums, compute_feature_range
from kmeans_dask.core.search import nearest, screening
from kmeans_dask.core.search.nearest import NearestCenterSearch, round_up_to_multiple
from tests import oracles

DTYPES = [
    "uint16",
    "float32",
    *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in ("int8", "int32", "float64")),
]


@pytest.fixture(autouse=True)
def screen_small_inputs(monkeypatch):
    monkeypatch.setattr(nearest, "_MIN_SCREENING_WORK", 1)
    monkeypatch.setattr(screening, "_MIN_APPROXIMATION_WORK", 1)


def make_points(rng, point_count, band_count, dtype, rank=3, noise=0.01):
    """Return shuffled points near a subspace of `rank` dimensions, over the range of `dtype`."""
    points = rng.normal(size=(point_count, rank)) @ rng.normal(size=(rank, band_count)) / rank**0.5
    points += noise * rng.normal(size=points.shape)
    if np.dtype(dtype).kind == "f":
        return (points + 100).astype(dtype)
    limits = np.iinfo(dtype)
    points = (points / 6 + 0.5).clip(0, 1) * (limits.max - limits.min) + limits.min
    return points.astype(dtype)


def label_exactly(search, points):
    points = points.astype(search.scale.dtype)
    return search.label_by_batches(points, search.allocate_bounding_boxes(points))[: len(points)]


def make_screen_variants(search, points):
    """Return the float32, projected and quantized screens, then the same with pruning."""
    screen = screening.make_screens(search.scaled_centers, search.scale, points, 0)[-1]
    origin = screen.origin[: points.shape[1]]
    centers = search.scaled_centers.astype(float) - origin
    median_norm = np.median(np.linalg.norm(points * search.scale - origin, axis=1))
    axes = np.linalg.svd(centers, full_matrices=False).Vh[:3]
    screens = [
        screen,
        screening._project_screen(screen, centers, axes),
        screening._quantize_screen(screen, centers, median_norm),
    ]
    return [*screens, *map(screening._enable_pruning, screens)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("band_count", "n_clusters"), [(5, 2), (13, 33), (70, 7)])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_margins_are_lower_bounds(dtype, band_count, n_clusters, is_scaled):
    rng = np.random.default_rng(band_count)
    points = make_points(rng, 3001, band_count, dtype)
    centers = points[:n_clusters] + rng.normal(size=(n_clusters, band_count)) / 100
    # Points on and near the bisectors are where an error bound that is too small shows.
    pairs = centers[rng.integers(n_clusters, size=(2, 1000))]
    fractions = 0.5 + rng.normal(size=(1000, 1)) * 10 ** rng.uniform(-9, -2, (1000, 1))
    points[:1000] = pairs[0] * fractions + pairs[1] * (1 - fractions)
    # Tiles of similar points, as along an image's row, are those for which centres are pruned.
    path = np.linspace(centers[:-1], centers[1:], 1024 // (n_clusters - 1), axis=1)
    points[1000 : 1000 + path.size // band_count] = path.reshape(-1, band_count)
    scale = tuple(rng.uniform(0.5, 2, band_count)) if is_scaled else None
    search = NearestCenterSearch(centers, Distance(scale=scale), points.dtype)
    scaled_points = (points.astype(search.scale.dtype) * search.scale).astype(float)
    distances = np.linalg.norm(scaled_points[:, None] - search.scaled_centers, axis=2)
    true_margins = np.diff(np.sort(distances)[:, :2])[:, 0]
    expected = label_exactly(search, points)

    diameters = np.full(n_clusters, np.inf, np.float32)
    row_sets = screening.ALL_ROWS, np.arange(0, len(points), 3)
    for screen, rows in itertools.product(make_screen_variants(search, points), row_sets):
        selection = rows if len(rows) else np.arange(len(points))
        labels = np.empty(round_up_to_multiple(len(selection)), np.uint16)
        margins = np.empty(len(labels), np.float32)
        undecided = screen.label_rows(points, rows, diameters, labels, margins)
        labels, margins = labels[: len(selection)], margins[: len(selection)]
        np.testing.assert_array_equal(undecided, np.flatnonzero(margins == 0))
        assert (margins <= true_margins[selection]).all()
        np.testing.assert_array_equal(labels[margins > 0], expected[selection][margins > 0])
        assert len(undecided) < len(selection) / 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n_clusters", [31, 32, 65])
def test_pruning_keeps_labels_and_bounds_margins(dtype, n_clusters):
    rng = np.random.default_rng(n_clusters)
    centers = make_points(rng, n_clusters, 11, dtype) * 1.0
    # Each tile is a segment from near one centre towards another, of any length.
    starts, stops = centers[rng.integers(n_clusters, size=(2, 300, 1))]
    fractions = rng.random((300, 1, 1)) ** 2 * np.linspace(0, 1, 32)[:, None]
    points = (starts + fractions * (stops - starts)).reshape(-1, 11).astype(dtype)
    search = NearestCenterSearch(centers, Distance(), points.dtype)
    distances = np.linalg.norm(points[:, None].astype(float) - search.scaled_centers, axis=2)
    true_margins, expected = np.diff(np.sort(distances)[:, :2])[:, 0], label_exactly(search, points)

    diameters = np.full(n_clusters, np.inf, np.float32)
    screens = make_screen_variants(search, points)
    labels = np.empty((len(screens), len(points)), np.uint16)
    margins = np.empty(labels.shape, np.float32)
    for screen, *outputs in zip(screens, labels, margins, strict=True):
        screen.label_rows(points, screening.ALL_ROWS, diameters, *outputs)
        fast_labels, no_margins = np.empty(len(points), np.uint16), np.empty(0, np.float32)
        undecided = screen.label_rows(
            points, screening.ALL_ROWS, diameters, fast_labels, no_margins
        )
        assert set(np.flatnonzero(fast_labels != expected)) <= set(undecided)
    assert (margins <= true_margins).all()
    assert ((labels == expected) | (margins == 0)).all()
    unpruned_margins, pruned_margins = np.split(margins, 2)
    assert (pruned_margins < unpruned_margins).any(axis=1).all()  # Centres were pruned.
    assert (pruned_margins > 0).sum() > 0.99 * (unpruned_margins > 0).sum()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("point_count", "band_count"), [(1, 1), (31, 7), (128, 3), (333, 40)])
@pytest.mark.parametrize("value", [1e30, -1e30, np.nan, np.inf, -np.inf])
def test_finite_check_and_range_at_any_position(dtype, point_count, band_count, value):
    rng = np.random.default_rng(0)
    for index in [0, -1, *rng.integers(point_count * band_count, size=8)]:
        values = rng.normal(size=(point_count, band_count)).astype(dtype)
        values.flat[index] = value
        expected = values[np.isfinite(values).all(axis=1)]
        points = Points.from_chunk(MaskedChunk(values), band_count)
        np.testing.assert_array_equal(points.values, expected)
        feature_range = compute_feature_range(points)
        np.testing.assert_array_equal(feature_range.low, expected.min(axis=0, initial=np.inf))
        np.testing.assert_array_equal(feature_range.high, expected.max(axis=0, initial=-np.inf))


def test_range_of_normalized_points_is_that_of_the_normalized_values():
    chunk = MaskedChunk(np.random.default_rng(0).uniform(50, 99, (4, 5, 6)))
    points = Preprocessing(normalize="l2").extract_points(
        chunk, PixelFormat("float64", 6), make_full_window((4, 5)), None
    )
    np.testing.assert_array_equal(compute_feature_range(points).high, points.values.max(axis=0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_screened_ties_go_to_the_lowest_index(dtype):
    rng = np.random.default_rng(0)
    for point_count, band_count, n_clusters in [(0, 5, 3), (1, 6, 2), (33, 9, 1), (2000, 40, 65)]:
        points = rng.integers(0, 3, (point_count, band_count)).astype(dtype)
        centers = rng.integers(0, 3, (n_clusters, band_count)) * 1.0
        expected = np.square(points[:, None] - centers).sum(axis=2).argmin(axis=1)
        labels = NearestCenterSearch(centers, Distance(), points.dtype)(points)
        np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("magnitude", [1e-30, 1e-9, 1, 1e11, 1e30])
def test_screened_labels_of_extreme_values(dtype, magnitude):
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(2000, 24)) * magnitude).astype(dtype)
    search = NearestCenterSearch(points[:25].astype(float), Distance(), points.dtype)
    points[101:110] = 1e37 * np.sign(points[101:110])
    points[201:210] *= 1000
    np.testing.assert_array_equal(search(points), label_exactly(search, points))


def iter_center_sets(rng, points, n_clusters):
    """Yield Lloyd's iterates, with reorderings, jumps, duplicates and changes of count."""
    centers = points[:n_clusters].astype(float)
    for step in range(24):
        yield centers
        centers = oracles.compute_means(points, oracles.assign_labels(points, centers), centers)
        match step % 8:
            case 2:
                centers = rng.permutation(centers)
            case 4:
                centers[rng.integers(len(centers))] = points[rng.integers(len(points))]
            case 6:
                centers[-1] = centers[0]
        if step == 15:
            centers = centers[1:]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_incremental_sums_equal_direct_sums(dtype, is_weighted):
    rng = np.random.default_rng(1)
    values = make_points(rng, 5003, 9, dtype, rank=2)
    weights = rng.integers(1, 9, len(values)) if is_weighted else UNWEIGHTED
    points = Points.from_values(values, weights / 7 if dtype[0] == "f" else weights)
    for centers in iter_center_sets(rng, values, 24):
        sums = ComputePartialSums(centers, Distance())(points)
        labels = label_exactly(NearestCenterSearch(centers, Distance(), values.dtype), values)
        weighted_rows = (
            np.column_stack([values, np.ones(len(values))]) * points.dense_weights[:, None]
        )
        expected_sums = np.zeros(sums.cluster_sums.shape)
        np.add.at(expected_sums, labels, weighted_rows)
        tolerance = 1e-12 if dtype[0] == "f" else 0
        np.testing.assert_allclose(sums.cluster_sums.astype(float), expected_sums, tolerance)
        expected_inertia = points.dense_weights @ np.square(values - centers[labels]).sum(axis=1)
        assert sums.compute_inertia(centers) == pytest.approx(expected_inertia, rel=1e-9)


def test_incremental_sums_after_an_outlier_leaves():
    rng = np.random.default_rng(2)
    values = rng.normal(size=(500, 6))
    values[0] = 1e11
    points, centers = Points.from_values(values), np.stack([values[1], np.full(6, 3e11)])
    ComputePartialSums(centers, Distance())(points)
    centers = np.stack([values[1], values[0]])
    sums = ComputePartialSums(centers, Distance())(points)
    np.testing.assert_allclose(sums.compute_means(centers)[0], values[1:].mean(axis=0), 1e-10)
    assert sums.compute_inertia(centers) == pytest.approx(np.square(values[1:] - values[1]).sum())


@pytest.mark.parametrize("dtype", ["uint16", pytest.param("int16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("point_count", "band_count"), [(0, 5), (3, 5), (70_001, 5), (99, 64)])
def test_short_integer_sums_at_the_limits(dtype, point_count, band_count):
    limits = np.iinfo(dtype)
    values = np.full((point_count, band_count), limits.max, dtype)
    values[:, 1], values[::2, 2] = limits.min, 12345
    labels = (np.arange(point_count) % 1000 == 1).astype(np.uint16)
    sums = compute_partial_sums(values, UNWEIGHTED, labels, np.zeros((2, band_count)))
    expected = [[*values[labels == i].sum(axis=0, dtype=int), (labels == i).sum()] for i in (0, 1)]
    np.testing.assert_array_equal(sums.cluster_sums, expected)
    np.testing.assert_array_equal(sums.squared_deviations, np.square(values, dtype=int).sum(axis=0))


def test_many_band_fit_is_independent_of_chunks_and_cache():
    image = make_points(np.random.default_rng(3), 90_000, 20, "uint16").reshape(300, 300, 20)
    palette = kd.fit(image, 12)
    assert palette.strategy == "blockwise"
    labels = palette.predict(image).ravel()
    oracles.assert_nearest(labels, image.reshape(-1, 20), palette.centers)
    np.testing.assert_array_equal(palette.counts, np.bincount(labels))
    assert palette.sse < 1.01 * kd.fit(image, 12, init=palette.centers, tol=1e-6).sse
    for settings in ({"chunk_size": 128}, {"chunk_size": 200, "cache": 0}):
        other = kd.fit(image, 12, **settings)
        np.testing.assert_array_equal(other.centers, palette.centers)
        assert other.errors == palette.errors


def test_rare_class_outside_the_principal_axes_gets_a_center():
    rng = np.random.default_rng(4)
    points = make_points(rng, 90_000, 40, "float32")
    points[1000:1060] += 10 * rng.normal(size=40).astype("float32")
    labels = kd.fit(points.reshape(300, 300, 40), 8).predict(points)
    assert (labels == labels[1000]).nonzero()[0].tolist() == list(range(1000, 1060))


def test_prediction_in_slices_keeps_nodata(monkeypatch):
    image = make_points(np.random.default_rng(5), 6000, 7, "float32").reshape(100, 60, 7)
    image[:30], image[50, 3, 6], image[99, 59, 0] = np.nan, np.inf, np.nan
    palette = kd.fit(image, 5)
    monkeypatch.setattr("kmeans_dask.engine.predict._SLICE_BYTES", 20_000)
    labels, is_valid = palette.predict(image), np.isfinite(image).all(axis=2)
    np.testing.assert_array_equal(labels >= 0, is_valid)
    oracles.assert_nearest(labels[is_valid], image[is_valid], palette.centers)
    assert palette.peak == float(image[is_valid].max()) - float(image[is_valid].min())


@pytest.mark.parametrize("strategy", ["histogram", "blockwise"])
@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e25])
def test_many_band_fit_of_a_nearly_constant_image(strategy, magnitude):
    image = np.zeros((100, 100, 6), np.float32)
    image[0, 1:7] = np.repeat(np.eye(6)[:2], 3, axis=0) * np.arange(100, 106)[:, None] * magnitude
    palette = kd.fit(image, 3, strategy=strategy)
    assert sorted(palette.counts) == [3, 3, 9994]
