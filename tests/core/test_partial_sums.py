"""Histograms and partial sums are exact for any chunking and any pixel count."""

import functools
import operator

import dask.array as da
import numpy as np
import pytest

import kmeans_dask as kd
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.histogram import ComputeHistogram, HistogramOverflow
from kmeans_dask.core.in_memory_points import InMemoryPoints
from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.core.points import Points
from kmeans_dask.core.reductions import ComputePartialSums, FindFarthestPoints
from tests import oracles
from tests.core.samples import STRATEGIES, make_blob_image


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def reduce_random_chunks(block_function, values, rng):
    """Reduce `block_function` over a random partition of `values`, with some empty chunks."""
    chunks = np.split(rng.permutation(values), np.sort([0, *rng.integers(len(values), size=6)]))
    return functools.reduce(
        operator.add, (block_function(Points.from_values(chunk)) for chunk in chunks)
    )


@pytest.mark.parametrize(
    "pixel_format",
    [
        PixelFormat("uint8", 3),
        PixelFormat("uint8", 4, "rgb", alpha=True),
        PixelFormat("uint16", 1),
        PixelFormat("float64", 2),
        *map(
            mark_slow, [PixelFormat("int8", 2), PixelFormat("int16", 1), PixelFormat("uint16", 3)]
        ),
    ],
    ids=str,
)
def test_histogram_matches_numpy_unique(pixel_format):
    rng = np.random.default_rng(0)
    values = rng.choice(
        make_blob_image(rng, (900,), pixel_format.bands, pixel_format.dtype, cluster_std=0.4), 5000
    )
    colors, counts = np.unique(values, axis=0, return_counts=True)
    points = reduce_random_chunks(
        ComputeHistogram(pixel_format, len(colors)), values, rng
    ).to_points()
    order = np.lexsort(points.values.T[::-1])
    np.testing.assert_array_equal(points.values[order], colors)
    np.testing.assert_array_equal(points.weights[order], counts)
    assert isinstance(
        reduce_random_chunks(ComputeHistogram(pixel_format, len(colors) - 1), values, rng),
        HistogramOverflow,
    )


def test_negative_zero_is_counted_as_zero():
    assert kd.fit(np.array([[[0.0, 1], [-0.0, 1]]]), 2, channel_axis=-1).counts.tolist() == [2]


def test_histogram_counts_exceed_32_bits():
    histogram = ComputeHistogram(PixelFormat("uint8", 3), 9)(
        Points.from_values(np.eye(3, dtype=np.uint8)[[0, 0, 1]])
    )
    for _ in range(34):
        histogram += histogram
    assert sorted(histogram.to_points().weights) == [2**34, 2**35]


@pytest.mark.parametrize(
    ("dtype", "band_count"),
    [("uint8", 3), ("uint16", 1), mark_slow("int16", 3), mark_slow("uint32", 2)],
)
def test_partial_sums_are_exact_with_weights_above_32_bits(dtype, band_count):
    rng = np.random.default_rng(0)
    values, weights = (
        make_blob_image(rng, (300,), band_count, dtype),
        rng.integers(2**32, 2**34, 300),
    )
    in_memory_points = InMemoryPoints(Points.from_values(values, weights))
    for _ in range(2):
        centers = rng.choice(np.unique(values, axis=0), 4, replace=False)
        labels = oracles.assign_labels(values, centers)
        block_function = ComputePartialSums(centers * 1.0, Distance())
        weighted = np.column_stack([values, [1] * 300]).astype(object) * weights[:, None]
        expected_deviations = (
            weights.astype(object) @ (values.astype(object) - centers[labels]) ** 2
        )
        for partial_sums in (
            block_function(in_memory_points.points),
            in_memory_points.compute_partial_sums(block_function),
        ):
            assert partial_sums.cluster_sums.tolist() == [
                list(weighted[labels == i].sum(0)) for i in range(4)
            ]
            assert partial_sums.squared_deviations.tolist() == expected_deviations.tolist()


@pytest.mark.parametrize("distance", [Distance(), Distance(l1=True, scale=(1, 0.3, 2))])
def test_incremental_sums_of_a_histogram_equal_direct_sums_of_the_pixels(distance):
    rng = np.random.default_rng(1)
    pixels = make_blob_image(rng, (9000,)) // 8 * 8
    in_memory_points = InMemoryPoints(
        ComputeHistogram(PixelFormat("uint8", 3), 9000)(Points.from_values(pixels)).to_points()
    )
    centers = rng.uniform(0, 255, (40, 3))
    for n_clusters, noise_scale in [
        (20, 0),
        (20, 0.1),
        (20, 3),
        (20, 0),
        (20, 90),
        (40, 1),
        (40, 1),
        (1, 1),
    ]:
        centers += rng.normal(0, noise_scale, centers.shape)
        block_function = ComputePartialSums(centers[:n_clusters].copy(), distance)
        incremental, expected = (
            in_memory_points.compute_partial_sums(block_function),
            reduce_random_chunks(block_function, pixels, rng),
        )
        np.testing.assert_array_equal(incremental.cluster_sums, expected.cluster_sums)
        assert incremental.compute_inertia(centers[:n_clusters]) == expected.compute_inertia(
            centers[:n_clusters]
        )


def test_farthest_point_tie_goes_to_the_smallest_value_in_any_chunk_order():
    equidistant_points = np.array(
        [[5, 5, 0], [5, 0, 5], [0, 5, 5], [5, 10, 5], [5, 5, 6]] * 4, np.uint8
    )
    block_function = FindFarthestPoints(np.full((1, 3), 5.0), Distance())
    for seed in range(9):
        assert reduce_random_chunks(
            block_function, equidistant_points, np.random.default_rng(seed)
        ).values.tolist() == [[0, 5, 5]]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fit_is_exact_on_a_dask_array_of_more_than_2_to_the_32_pixels(strategy):
    image_width, chunk_size = 2**16, 2**11
    white_rows = da.full(
        (image_width + chunk_size, image_width), 65535, dtype=np.uint16, chunks=chunk_size
    )
    last_row = np.array([[0, 2]], np.uint16).repeat(image_width // 2, axis=1)
    image = da.concatenate([white_rows, da.from_array(last_row, chunks=chunk_size)])
    palette = kd.fit(image, init=[0, 60000], max_iter=1, strategy=strategy, cache=0)
    assert palette.centers.ravel().tolist() == [1, 65535]
    assert palette.counts.tolist() == [image_width, (image_width + chunk_size) * image_width]
    assert palette.sse == image_width
