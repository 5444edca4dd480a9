import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist, pdist, squareform

import kmeans_dask as kd
from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.labeling.dither import CELL_SHAPE, dither_window, get_halo_window
from kmeans_dask.core.labeling.gamut import expand_gamut
from kmeans_dask.core.pixels import PixelFormat, make_full_window, split_window
from kmeans_dask.core.points import Points

FLOYD_STEINBERG = "floyd-steinberg"
EUCLIDEAN = Distance()
GREY_CENTERS = np.arange(0.0, 256, 51)[:, None].repeat(3, axis=1)
parametrize_methods = pytest.mark.parametrize("method", [FLOYD_STEINBERG, "ordered"])


def dither_image(
    image,
    centers,
    method=FLOYD_STEINBERG,
    *,
    valid=None,
    distance=EUCLIDEAN,
    strength=1,
    chunk_shape=None,
):
    shape = image.shape[:2]
    labels = np.empty(shape, np.uint16)
    for window in split_window(make_full_window(shape), chunk_shape or shape):
        halo_window = get_halo_window(window, shape, method)
        mask = None if valid is None else valid[halo_window]
        labels[window] = dither_window(
            image[halo_window],
            mask,
            halo_window,
            window,
            centers,
            distance,
            method,
            strength,
            np.ones(image.shape[2]),
        )
    return labels


def make_smooth_image(shape, band_count=3):
    """Return a uint8 image of sinusoidal gradients with Gaussian noise."""
    rng = np.random.default_rng(0)
    y, x = np.indices(shape)[..., None]
    waves = np.sin(
        y * rng.uniform(0.02, 0.1, band_count) + x * rng.uniform(-0.05, 0.05, band_count)
    )
    return (128 + 100 * waves + rng.normal(0, 3, waves.shape)).astype(np.uint8)


def sample_colors(image, n_clusters):
    colors = np.unique(image[:64, :256].reshape(-1, image.shape[2]), axis=0)
    return np.random.default_rng(0).permutation(colors)[:n_clusters].astype(float)


def compute_blurred_error(image, result):
    return (gaussian_filter(result - image.astype(float), (1.5, 1.5, 0)) ** 2).sum(axis=2)


def expand_gamut_for_image(image, centers, **options):
    values, counts = np.unique(image.reshape(-1, image.shape[2]), axis=0, return_counts=True)
    labels = cdist(values, centers).argmin(axis=1)
    return expand_gamut(centers, Points.from_values(values, counts), labels, strength=1, **options)


def quantize_via_png(image, directory, n_clusters, **settings):
    Image.fromarray(image).save(directory / "in.png")
    kd.quantize(directory / "in.png", directory / "out.png", n_clusters, **settings)
    return np.asarray(Image.open(directory / "out.png").convert("RGB"))


def dither_reference(image, valid, centers, metric, strength):
    error_limit = 1.5 * np.sort(squareform(pdist(centers)))[:, 1].max()
    errors = np.zeros((image.shape[0] + 1, image.shape[1] + 2, image.shape[2]))
    labels = np.zeros(valid.shape, int)
    for y, x in zip(*np.nonzero(valid), strict=True):
        target = image[y, x] + errors[y, x + 1]
        labels[y, x] = cdist([target], centers, metric).argmin()
        error = target - centers[labels[y, x]]
        error *= 0.97 * strength * min(1, error_limit / np.linalg.norm(error))
        errors[y, x + 2] += error * 7 / 16
        errors[y + 1, x : x + 3] += np.outer([3, 5, 1], error) / 16
    return labels


@pytest.mark.parametrize(
    ("n_clusters", "l1", "strength"), [(2, False, 1), (9, True, 1), (70, False, 0.6)]
)
def test_error_diffusion_matches_the_reference_implementation(n_clusters, l1, strength):
    rng = np.random.default_rng(n_clusters)
    image, valid = make_smooth_image((70, 45)).astype(float), rng.random((70, 45)) > 0.1
    image[~valid] = np.nan
    centers, scale = rng.uniform(60, 200, (n_clusters, 3)), (1, 2, 0.5)
    labels = dither_image(
        image, centers, valid=valid, distance=Distance(l1, scale), strength=strength
    )
    metric = "cityblock" if l1 else "euclidean"
    expected = dither_reference(image * scale, valid, centers * scale, metric, strength)
    np.testing.assert_array_equal(labels[valid], expected[valid])


@parametrize_methods
@pytest.mark.parametrize("n_clusters", [1, 7, 100])
@pytest.mark.parametrize(
    "chunk_shape", [(17, 5000), (113, 1023), (300, 333), (100, 1012), CELL_SHAPE]
)
def test_labels_are_independent_of_chunk_shape(method, n_clusters, chunk_shape):
    image = make_smooth_image((250, 2100))
    valid = np.random.default_rng(1).random(image.shape[:2]) > 0.05
    valid[40:150, 900:1100] = False
    centers = sample_colors(image, n_clusters)
    expected = dither_image(image, centers, method, valid=valid)
    image[~valid] = 0
    labels = dither_image(image, centers, method, valid=valid, chunk_shape=chunk_shape)
    np.testing.assert_array_equal(labels[valid], expected[valid])


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1)])
@parametrize_methods
def test_single_row_and_single_column_images_use_the_adjacent_centers(shape, method):
    labels = dither_image(np.full((*shape, 3), 70, np.uint8), GREY_CENTERS, method)
    assert set(labels.flat) <= {1, 2}


def test_halo_window_of_one_row_spans_at_most_130_rows():
    for start in range(500):
        rows, _ = get_halo_window((slice(start, start + 1), slice(0, 9)), (999, 9), FLOYD_STEINBERG)
        assert rows.stop - rows.start <= 130


@parametrize_methods
def test_zero_strength_gives_nearest_center_labels(method):
    image = make_smooth_image((40, 50))
    centers = sample_colors(image, 12) + np.random.default_rng(0).random((12, 3))
    nearest = cdist(image.reshape(-1, 3), centers).argmin(axis=1)
    np.testing.assert_array_equal(dither_image(image, centers, method, strength=0).ravel(), nearest)


@parametrize_methods
def test_higher_strength_lowers_the_blurred_error(method):
    image = make_smooth_image((100, 200), band_count=1).repeat(3, axis=2)
    undithered_error, half_strength_error, full_strength_error = (
        compute_blurred_error(
            image, GREY_CENTERS[dither_image(image, GREY_CENTERS, method, strength=strength)]
        ).mean()
        for strength in (0, 0.5, 1)
    )
    assert full_strength_error < undithered_error / 20
    assert full_strength_error < half_strength_error < undithered_error


def test_ordered_dither_mixes_the_centers_that_bracket_the_color():
    """The second nearest centre differs in another band, so it would tint the mixture."""
    centers = np.array([[100.0, 100, 100], [100, 100, 125], [160, 100, 100]])
    labels = dither_image(np.full((16, 16, 3), (115, 100, 100), np.uint8), centers, "ordered")
    assert np.bincount(labels.ravel()).tolist() == [192, 0, 64]


@parametrize_methods
@pytest.mark.parametrize("n_clusters", [8, 100])
def test_uniform_region_next_to_noise_gets_a_single_label(method, n_clusters):
    image = np.random.default_rng(0).integers(0, 256, (150, 120, 3), np.uint8)
    centers = sample_colors(image, n_clusters)
    image[30:130, 30:90] = centers[3]
    assert (dither_image(image, centers + 0.3, method)[30:130, 30:90] == 3).all()


def test_out_of_gamut_error_does_not_bleed_into_following_rows():
    image = np.full((110, 200, 3), 76, np.uint8)
    image[:60] = 255
    result = GREY_CENTERS[dither_image(image, GREY_CENTERS[:4])]
    assert (result[:60] == 153).all()
    assert result[63:69].mean() == pytest.approx(76, abs=1.5)


def test_error_at_cell_edges_matches_the_interior_error():
    height, width = CELL_SHAPE
    image = make_smooth_image((6 * height, 2 * width + 50))
    centers = sample_colors(image, 32)
    result = centers[dither_image(image, centers)]
    for errors in compute_blurred_error(image, result), ((result - image) ** 2).sum(axis=2):
        for profile, size in (errors.mean(axis=1), height), (errors.mean(axis=0), width):
            edges = np.arange(size, len(profile), size)
            interior_error = profile[np.r_[edges - 4, edges + 3]].mean()
            assert profile[np.r_[edges - 1, edges]].mean() == pytest.approx(
                interior_error, rel=0.15
            )


@pytest.mark.parametrize("tone", [32, 64, 96, 200, "ramp"])
def test_uniform_tones_and_gradients_have_no_seams(tone):
    """Patterns that meet out of phase have errors of 25 to 90 along the edge."""
    height, width = CELL_SHAPE
    shape, centers = (3 * height + 50, width + 100, 1), np.array([[0.0], [255]])
    tones = np.linspace(20, 235, shape[1])[:, None] if tone == "ramp" else tone
    image = np.full(shape, tones).astype(np.uint8)
    errors = compute_blurred_error(image, centers[dither_image(image, centers)])
    for profile, edge in (errors[:, 20:-20].mean(axis=1), height), (errors[20:-20].mean(0), width):
        interior_error = profile[edge - 80 : edge - 20].mean()
        assert profile[edge - 1 : edge + 1].mean() < interior_error + 12
        assert profile[edge - 20 : edge + 20].max() < interior_error + 20


def test_ordered_dither_error_is_close_to_per_band_bayer_dither():
    image = make_smooth_image((128, 128))
    corners = 255.0 * np.indices((2, 2, 2)).reshape(3, -1).T
    y, x = np.indices(image.shape[:2])
    ranks = sum((2 * ((x ^ y) >> bit & 1) + (y >> bit & 1)) << 6 - 2 * bit for bit in range(4))
    bayer_result = 255.0 * (image / 255 > (ranks[..., None] + 0.5) / 256)
    result = corners[dither_image(image, corners, "ordered")]
    assert (
        compute_blurred_error(image, result).mean()
        < 1.5 * compute_blurred_error(image, bayer_result).mean()
    )


@parametrize_methods
def test_uniform_regions_with_antialiased_edges_keep_their_exact_color(method, tmp_path):
    blue, orange = (17, 34, 187), (255, 136, 0)
    row = np.linspace(blue, orange, 20).repeat([40, *[1] * 18, 40], axis=0)
    image = np.tile(row.astype(np.uint8), (30, 1, 1))
    result = quantize_via_png(image, tmp_path, 2, dither=method)
    assert (result[:, :40] == blue).all()
    assert (result[:, -40:] == orange).all()


@parametrize_methods
def test_paint_even_preserves_the_mean_level(method, tmp_path):
    image = make_smooth_image((100, 100), band_count=1)[..., 0] // 2 + 120
    result = quantize_via_png(image, tmp_path, 2, dither=method, paint="even")
    assert result.mean() == pytest.approx(image.mean(), abs=3)


@parametrize_methods
def test_opaque_and_translucent_pixels_are_dithered_separately(method):
    image = make_smooth_image((130, 90), band_count=4)
    is_opaque = np.random.default_rng(0).random(image.shape[:2]) < 0.5
    image[is_opaque, 3] = 255
    centers = np.array([[0.0, 0, 0, 255], [9, 9, 9, 30], [255, 255, 255, 255], [99, 99, 99, 254]])
    space = FeatureSpace(PixelFormat("uint8", 4, "rgb", alpha=True))
    features = space.transform(image.reshape(-1, 4)).reshape(image.shape)
    labels = dither_image(features, space.transform(centers), method, chunk_shape=(50, 50))
    assert set(labels[is_opaque]) == {0, 2}
    assert set(labels[~is_opaque]) == {1, 3}
    np.testing.assert_array_equal(labels, dither_image(features, space.transform(centers), method))
    nearest = dither_image(features, space.transform(centers), method, strength=0)
    assert (labels != nearest)[is_opaque].any()
    assert (labels != nearest)[~is_opaque].any()


@pytest.mark.slow
@parametrize_methods
@pytest.mark.parametrize(
    ("dtype", "band_count", "value_scale"),
    [("u1", 1, 1), ("u2", 20, 257), ("f4", 2, 1e-20), ("i4", 4, -1e6)],
)
def test_dithering_preserves_the_mean_for_every_dtype(method, dtype, band_count, value_scale):
    image = np.full((64, 64, band_count), 70 * value_scale, dtype)
    centers = np.array([[50.0], [130.0]]).repeat(band_count, axis=1) * value_scale
    assert dither_image(image, centers, method).mean() == pytest.approx(0.25, abs=0.02)


def test_gamut_expansion_lowers_the_blurred_error():
    image = np.arange(256, dtype=np.uint8)[None, :, None].repeat(40, axis=0).repeat(3, axis=2)
    means = np.arange(31.5, 256, 64)[:, None].repeat(3, axis=1)
    expanded_centers = expand_gamut_for_image(image, means, has_alpha=False, n_fixed_centers=0)
    original_error, expanded_error = (
        compute_blurred_error(image, centers[dither_image(image, centers)]).mean()
        for centers in (means, expanded_centers)
    )
    assert expanded_error < 0.75 * original_error


def test_gamut_expansion_preserves_fixed_centers_uniform_regions_and_alpha():
    image = make_smooth_image((100, 100), band_count=4)
    centers = sample_colors(image, 6)
    image[:30] = centers[4]
    expanded_centers = expand_gamut_for_image(image, centers, has_alpha=True, n_fixed_centers=2)
    assert (expanded_centers != centers).any(axis=1).tolist() == [
        False,
        False,
        True,
        True,
        False,
        True,
    ]
    np.testing.assert_array_equal(expanded_centers[:, 3], centers[:, 3])
    assert image.min() <= expanded_centers.min() <= expanded_centers.max() <= image.max()
