"""The options `standardize`, `keep`, `target_psnr` and `space`, and the default fit's error."""

import csv
import dataclasses

import numpy as np
import pytest
from PIL import Image
from skimage import color, data, metrics

import kmeans_dask as kd
from kmeans_dask.errors import InputError
from tests import oracles
from tests.core.samples import (
    STRATEGIES,
    flatten_pixels,
    make_blob_image,
    sample_initial_centers,
    write_and_read_output,
)
from tests.oracles import sort_rows

parametrize_strategies = pytest.mark.parametrize("strategy", STRATEGIES)


@pytest.fixture(scope="module")
def photo():
    return data.astronaut()[::8, ::8]


def quantize_with_palette(palette, image):
    return palette.colors[dataclasses.replace(palette, centers=palette.colors * 1.0).predict(image)]


@parametrize_strategies
def test_standardize_matches_lloyd_on_z_scores(strategy):
    rng = np.random.default_rng(0)
    image = make_blob_image(rng, (30, 40), 2, "float64") * [1e-3, 500] + [1e4, 0]
    initial_centers = rng.choice(flatten_pixels(image), 5, replace=False)
    weights = 1 / flatten_pixels(image).std(axis=0)
    palette = kd.fit(image, init=initial_centers, standardize=True, tol=0, strategy=strategy)
    np.testing.assert_allclose(palette.band_weights, weights, rtol=1e-6)
    expected = oracles.run_lloyd(flatten_pixels(image), initial_centers, scale=weights)
    np.testing.assert_allclose(sort_rows(palette.centers), sort_rows(expected), rtol=1e-12)
    labels = oracles.assign_labels(flatten_pixels(image), palette.centers, scale=weights)
    np.testing.assert_array_equal(palette.predict(image).ravel(), labels)


@parametrize_strategies
def test_standardize_ignores_a_constant_band(strategy):
    image = make_blob_image(np.random.default_rng(0), (30, 40), 2, "float64")
    palettes = []
    for constant in (0, 0.1):
        image[..., 1] = constant
        palettes.append(kd.fit(image, 6, init="kmeans++", standardize=True, strategy=strategy))
    assert palettes[1].band_weights[1] == 1
    np.testing.assert_allclose(palettes[1].centers[:, 0], palettes[0].centers[:, 0])


@parametrize_strategies
@pytest.mark.parametrize("algorithm", ["lloyd", "online"])
def test_free_centers_converge_with_fixed_centers_unchanged(photo, strategy, algorithm):
    fixed_centers = [[0, 255, 0], [200, 100, 60]]
    settings = {"strategy": strategy, "algorithm": algorithm, "tol": 0}
    centers = kd.fit(photo, 8, keep=["#00ff00", "#C8643C"], **settings).centers.tolist()
    centers = np.array(
        fixed_centers + [center for center in centers if center not in fixed_centers]
    )
    assert len(centers) == 8
    np.testing.assert_allclose(
        oracles.run_lloyd(flatten_pixels(photo), centers, 1, n_fixed_centers=2), centers
    )


@pytest.mark.parametrize("space", ["rgb", "lab", "oklab"])
def test_fixed_color_is_written_exactly(photo, space, tmp_path):
    image = photo.copy()
    image[5, 5] = 18, 52, 86
    _, quantized = write_and_read_output(
        kd.quantize, image, tmp_path, 4, keep="#123456", space=space
    )
    assert quantized[5, 5].tolist() == [18, 52, 86]
    assert len(np.unique(flatten_pixels(quantized), axis=0)) == 4


def test_no_free_center_rounds_to_a_fixed_color():
    image = np.array([[100] * 9 + [99, 0, 1, 2]], np.uint8)
    palette = kd.fit(image, init=[1, 99.8, 100], keep="#646464", max_iter=0)
    assert palette.colors.ravel().tolist() in ([0, 1, 100], [1, 99, 100])


def test_fixed_colors_count_towards_n_clusters(photo):
    assert kd.fit(photo, 2, keep=["#ffffff", "#000000"]).colors.tolist() == [[0] * 3, [255] * 3]
    two_level_image = np.array([[10, 20]], np.uint8)
    assert kd.fit(two_level_image, 5, keep="#ffffff").centers.ravel().tolist() == [10, 20, 255]
    assert kd.fit(two_level_image, 2, keep="#ffffff").centers.ravel().tolist() == [15, 255]


def test_fixed_grey_is_scaled_to_16_bits():
    image = make_blob_image(np.random.default_rng(0), (9, 9), 1, "uint16")
    assert 0x8080 in kd.fit(image, 3, keep="#808080").centers


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.eye(3), "`keep` requires a grey or RGB image"),
        (np.ones((3, 3, 2)), "`keep` requires .* 2 bands of float64"),
    ],
)
def test_fixed_color_incompatible_with_the_pixel_format_raises(image, message):
    with pytest.raises(InputError, match=message):
        kd.fit(image, 2, keep="#ff0000")


@pytest.mark.parametrize("target_psnr", [5, 22, 29.5])
@pytest.mark.parametrize("space", ["rgb", "lab"])
def test_target_psnr_selects_the_smallest_cluster_count(photo, target_psnr, space, tmp_path):
    summary, quantized = write_and_read_output(
        kd.quantize, photo, tmp_path, target_psnr=target_psnr, space=space
    )
    assert summary.psnr == pytest.approx(metrics.peak_signal_noise_ratio(photo, quantized))
    assert summary.psnr >= target_psnr
    assert not summary.notes
    selected_count = summary.palette.n_clusters
    # In Lab, one more colour can lower the PSNR, which is measured in RGB.
    for n_clusters in range(1 if space == "rgb" else max(selected_count - 1, 1), selected_count):
        smaller_palette_result = quantize_with_palette(
            kd.fit(photo, n_clusters, space=space), photo
        )
        assert metrics.peak_signal_noise_ratio(photo, smaller_palette_result) < target_psnr


@pytest.mark.parametrize(("n_clusters", "max_clusters"), [(5, 5), (None, 256)])
def test_unreachable_target_psnr_reports_the_cluster_limit(
    photo, n_clusters, max_clusters, tmp_path
):
    summary = kd.quantize(photo, tmp_path / "a.png", n_clusters, target_psnr=70)
    assert summary.palette.n_clusters == max_clusters
    assert f"limit of {max_clusters}" in summary.notes[-1]


def test_target_psnr_applies_per_image_or_to_the_pooled_error(photo, tmp_path):
    images = {"high_contrast.png": photo, "low_contrast.png": photo // 4}
    (input_directory := tmp_path / "in").mkdir()
    for name, image in images.items():
        Image.fromarray(image).save(input_directory / name)

    def quantize_directory(per_image):
        output_directory = tmp_path / str(per_image)
        kd.quantize(input_directory, output_directory, target_psnr=28, per_image=per_image)
        return np.array([Image.open(output_directory / name).convert("RGB") for name in images])

    originals, per_image_results = (
        np.array(list(images.values())),
        quantize_directory(per_image=True),
    )
    assert (
        min(map(metrics.peak_signal_noise_ratio, originals, per_image_results, strict=True)) >= 28
    )
    high_contrast_count, low_contrast_count = (
        len(np.unique(flatten_pixels(result), axis=0)) for result in per_image_results
    )
    assert high_contrast_count > 3 * low_contrast_count
    assert (
        28 <= metrics.peak_signal_noise_ratio(originals, quantize_directory(per_image=False)) < 28.6
    )


@parametrize_strategies
def test_lab_fit_matches_lloyd_on_scikit_image_lab_values(photo, strategy):
    initial_centers = sample_initial_centers(np.random.default_rng(0), photo, 6)
    palette = kd.fit(photo, init=initial_centers, space="lab", max_iter=3, strategy=strategy)
    points, centers = color.rgb2lab(flatten_pixels(photo)), color.rgb2lab(palette.centers / 255)
    expected = oracles.run_lloyd(points, color.rgb2lab(initial_centers / 255), 3)
    np.testing.assert_allclose(sort_rows(centers), sort_rows(expected), atol=0.15)

    labels = palette.predict(photo).ravel()
    distances = np.sqrt(oracles.compute_distances(points, centers))
    assert (distances[np.arange(len(labels)), labels] < distances.min(axis=1) + 0.03).all()
    assert palette.sse == pytest.approx(
        oracles.compute_inertia(flatten_pixels(photo), labels, palette.centers)
    )


@pytest.mark.parametrize("space", ["lab", "oklab"])
def test_perceptual_space_lowers_delta_e_and_raises_rgb_error(photo, space, tmp_path):
    (rgb_summary, rgb_result), (summary, result) = (
        write_and_read_output(kd.quantize, photo, tmp_path, 32, space=name)
        for name in ("rgb", space)
    )
    if space == "lab":
        rgb_delta_e, lab_delta_e = (
            color.deltaE_ciede2000(color.rgb2lab(photo), color.rgb2lab(output))
            for output in (rgb_result, result)
        )
        assert lab_delta_e.mean() < rgb_delta_e.mean()
    assert rgb_summary.sse < summary.sse == np.square(result - photo.astype(float)).sum()


@pytest.mark.parametrize("space", ["lab", "oklab"])
def test_adjacent_colors_stay_distinct_in_a_perceptual_space(space, tmp_path):
    corners = np.indices((2, 2, 2)).reshape(3, -1).T
    image = (corners[:, None] * 254 + corners).astype(np.uint8)
    _, quantized = write_and_read_output(kd.quantize, image, tmp_path, 64, space=space)
    np.testing.assert_array_equal(quantized, image)


def test_perceptual_space_raises_for_non_color_input():
    with pytest.raises(InputError, match="`space='lab'` is for"):
        kd.fit(np.ones((3, 3, 2)), 2, space="lab")


@pytest.mark.slow
@pytest.mark.parametrize("n_clusters", [16, 64, 256])
def test_default_fit_matches_scikit_learn_best_of_ten_on_kodak(corpus, n_clusters):
    with open(corpus.parent / "reference" / "kodak_mse.csv") as file:
        references = [row for row in csv.DictReader(file) if int(row["k"]) == n_clusters]
    ratios = []
    for reference in references:
        photo = np.asarray(Image.open(corpus / "kodak" / reference["image"]))
        error = 3 * metrics.mean_squared_error(
            photo, quantize_with_palette(kd.fit(photo, n_clusters), photo)
        )
        ratios.append(error / float(reference["sklearn_best_of_10"]))
    assert len(ratios) == 24
    assert np.exp(np.log(ratios).mean()) <= 1
    assert max(ratios) <= 1.02
