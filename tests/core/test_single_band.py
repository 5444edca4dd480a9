"""The fit of a single band of 8 or 16 bits is the global optimum."""

import kmeans1d
import numpy as np
import pytest
from skimage import data, filters

import kmeans_dask as kd
from kmeans_dask.errors import InputError
from tests import oracles
from tests.core.samples import flatten_pixels, make_blob_image, write_and_read_output


def assert_optimal(image, n_clusters):
    labels, centers = kmeans1d.cluster(image.ravel().tolist(), n_clusters)
    min_inertia = oracles.compute_inertia(flatten_pixels(image), labels, np.array(centers)[:, None])
    assert kd.fit(image, n_clusters).sse == pytest.approx(min_inertia, rel=1e-9)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("n_clusters", [1, 2, 3, 17, 100])
def test_inertia_matches_kmeans1d(dtype, n_clusters):
    assert_optimal(
        make_blob_image(np.random.default_rng(n_clusters), (40, 50), 1, dtype)[..., 0], n_clusters
    )


def test_inertia_matches_kmeans1d_on_skewed_histograms():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        levels = rng.choice(40, rng.integers(3, 30), replace=False).astype(np.uint8)
        image = np.repeat(levels, rng.geometric(rng.choice([0.9, 0.1], len(levels))))[None]
        assert_optimal(image, int(rng.integers(2, len(levels))))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "n_clusters"), [("int8", 9), ("int16", 9), ("uint16", 256)])
def test_inertia_matches_kmeans1d_when_every_level_occurs(dtype, n_clusters):
    levels = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=dtype)
    blob_values = make_blob_image(np.random.default_rng(0), (9000,), 1, dtype).ravel()
    assert_optimal(np.concatenate([levels, blob_values])[None], n_clusters)


@pytest.mark.parametrize("n_clusters", [2, 3, 4])
def test_labels_match_multi_otsu(n_clusters):
    image = data.camera()
    expected = np.digitize(image, filters.threshold_multiotsu(image, n_clusters), right=True)
    np.testing.assert_array_equal(kd.fit(image, n_clusters).predict(image), expected)


def test_classes_agree_with_the_reported_bounds(tmp_path):
    image = make_blob_image(np.random.default_rng(0), (40, 50), 1, "uint16")[..., 0]
    summary, classes = write_and_read_output(kd.segment, image, tmp_path, 5)
    means, (lower, upper) = summary.palette.centers[:, 0], np.array(summary.to_dict()["bounds"]).T
    np.testing.assert_allclose(means, [image[classes == label].mean() for label in range(1, 6)])
    np.testing.assert_array_equal(upper, [*(means[:-1] + means[1:]) / 2, 65535])
    np.testing.assert_array_equal(lower, [0, *upper[:-1]])
    np.testing.assert_array_equal(classes, np.searchsorted(upper, image) + 1)


def test_level_on_a_bound_belongs_to_the_lower_class():
    palette = kd.fit(np.array([[10, 20]], np.uint8), 2)
    assert palette.predict(np.array([[14, 15, 16]], np.uint8)).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(("dtype", "step"), [("uint8", 85), ("uint16", 21845)])
def test_paint_even_writes_evenly_spaced_levels(tmp_path, dtype, step):
    image = make_blob_image(np.random.default_rng(0), (40, 50), 1, dtype)[..., 0]
    summary, quantized = write_and_read_output(kd.quantize, image, tmp_path, 4, paint="even")
    np.testing.assert_array_equal(quantized, kd.fit(image, 4).predict(image).astype(int) * step)
    assert summary.sse == np.square(quantized - image.astype(float)).sum()


def test_paint_even_raises_for_color_input(tmp_path):
    with pytest.raises(InputError, match="for grey images"):
        kd.quantize(
            make_blob_image(np.random.default_rng(0), (9, 9)), tmp_path / "a.png", 4, paint="even"
        )
    assert not list(tmp_path.iterdir())
