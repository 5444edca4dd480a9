"""Pruning and the colour-cube lookup table give the same labels as an exhaustive search."""

import numpy as np
import pytest

from kmeans_dask.core.distance import Distance
from kmeans_dask.core.search.nearest import NearestCenterSearch
from tests import oracles
from tests.core.samples import make_blob_image

parametrize_metric = pytest.mark.parametrize("metric", ["l2", "l1"])


def make_search(centers, metric, dtype, scale=None):
    return NearestCenterSearch(centers * 1.0, Distance(metric == "l1", scale), np.dtype(dtype))


def label_without_pruning(search, points):
    """Interleave `points` with extreme values, so that no bounding box excludes any centre."""
    limits = np.iinfo(points.dtype) if points.dtype.kind != "f" else np.finfo(np.float16)
    interleaved = np.repeat(points, 3, axis=0)
    interleaved[1::3], interleaved[2::3] = limits.min, limits.max
    return search(interleaved)[::3]


@parametrize_metric
@pytest.mark.parametrize(
    ("dtype", "band_count"),
    [
        *[("uint8", 3), ("uint16", 1), ("float64", 2)],
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("uint16", 3), ("int16", 20), ("int32", 1), ("float32", 3)]
        ),
    ],
)
def test_ties_go_to_the_lowest_index(dtype, band_count, metric):
    """Small integers make every distance exact, and many distances equal."""
    rng = np.random.default_rng(0)
    cases = [(1, 1), (1, 40), (255, 2), (257, 15), (700, 16), (700, 17), (3000, 4096)]
    for point_count, n_clusters in cases:
        points = rng.integers(0, 24, (point_count, band_count)).astype(dtype)
        centers = rng.integers(0, 24, (n_clusters, band_count)).astype(dtype)
        points = points[np.lexsort(points.T)]
        expected = oracles.assign_labels(points, centers, metric)
        np.testing.assert_array_equal(make_search(centers, metric, dtype)(points), expected)


@parametrize_metric
@pytest.mark.parametrize(
    ("dtype", "band_count"),
    [
        ("uint8", 3),
        *(pytest.param(dtype, 3, marks=pytest.mark.slow) for dtype in ("uint16", "float32")),
    ],
)
def test_pruning_preserves_labels_of_near_ties(dtype, band_count, metric):
    rng = np.random.default_rng(1)
    points = make_blob_image(rng, (300,), band_count, dtype)
    offsets = rng.normal(size=points.shape) * points.std() / 50
    centers = rng.permutation(np.concatenate([points + offsets, points - offsets]))
    for scale in (None, tuple(rng.uniform(0.1, 3, band_count))):
        search = make_search(centers, metric, dtype, scale)
        # The bounding box of a single point prunes the most centres.
        labels = np.array([search(point[None])[0] for point in points])
        np.testing.assert_array_equal(labels, label_without_pruning(search, points))
        oracles.assert_nearest(labels, points, centers, metric, np.array(scale or 1))


@parametrize_metric
@pytest.mark.parametrize("scale", [None, (0.3, 1.7, 0.01)])
@pytest.mark.parametrize("n_clusters", [1, 7, 256])
def test_cube_lookup_matches_exhaustive_search(metric, scale, n_clusters):
    rng = np.random.default_rng(n_clusters)
    pixels = rng.integers(0, 256, (2**17, 3), np.uint8)
    centers = rng.integers(0, 511, (n_clusters, 3)) / 2
    search = make_search(centers, metric, "uint8", scale)
    labels = search.label_by_cubes(pixels)
    np.testing.assert_array_equal(labels, label_without_pruning(search, pixels))
    if scale is None:
        expected = oracles.assign_labels(pixels[:9000], centers, metric)
        np.testing.assert_array_equal(labels[:9000], expected)


@parametrize_metric
def test_cube_lookup_matches_pruned_search_for_every_rgb_color(metric):
    colors = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    search = make_search(np.random.default_rng(0).integers(0, 256, (64, 3)), metric, "uint8")
    assert np.array_equal(search.label_by_cubes(colors), search(colors))


@pytest.mark.parametrize(
    "dtype",
    [
        *["uint8", "uint16"],
        *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in ("int8", "int16")),
    ],
)
def test_single_band_labels_match_oracle(dtype):
    rng, limits = np.random.default_rng(2), np.iinfo(dtype)
    pixels = rng.integers(limits.min, limits.max, (2**19, 1), dtype, endpoint=True)
    centers = rng.integers(limits.min, limits.max, (9, 1))
    labels = make_search(centers, "l2", dtype)(pixels)
    np.testing.assert_array_equal(labels, oracles.assign_labels(pixels, centers))


@pytest.mark.slow
def test_uint16_centers_that_differ_by_one_are_distinguished():
    centers = np.array([[65535, 65535, 65533], [65535, 65535, 65534]])
    assert make_search(centers, "l2", "uint16")(np.full((1, 3), 65535, np.uint16)).tolist() == [1]
