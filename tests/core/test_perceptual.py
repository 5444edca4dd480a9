import hashlib

import numpy as np
import pytest
from skimage.color import rgb2lab, rgb2xyz

from kmeans_dask.core.color.perceptual import decode_srgb, encode_srgb

parametrize_spaces = pytest.mark.parametrize("space_name", ["lab", "oklab"])
parametrize_dtypes = pytest.mark.parametrize("dtype", [np.uint8, np.uint16])


def sample_colors(dtype, band_count=3):
    """Return colours that are uniform, near black and near the gamut boundary, and their peak."""
    rng, peak = np.random.default_rng(0), np.iinfo(dtype).max
    small_values = rng.integers(0, peak // 16, (2, 1000, band_count))
    boundary_values = np.where(
        rng.random((1000, band_count)) < 0.5, small_values[1], peak - small_values[1]
    )
    uniform_values = rng.integers(0, peak + 1, (2001, band_count))
    return np.concatenate([uniform_values, small_values[0], boundary_values]).astype(dtype), peak


def encode_normalized(values, peak, space_name):
    return (
        encode_srgb(values, peak, space_name)
        / encode_srgb(np.full((1, 3), peak, values.dtype), peak, space_name)[0, 0]
    )


@parametrize_dtypes
def test_lab_matches_scikit_image(dtype):
    values, peak = sample_colors(dtype)
    # scikit-image's matrix and white point are inconsistent in the fifth digit.
    lab = 100 * encode_normalized(values, peak, "lab")
    np.testing.assert_allclose(lab, rgb2lab(values / peak), atol=0.012)


def test_oklab_of_the_primaries_matches_published_values():
    values = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]], np.uint8)
    expected = [
        [0.62796, 0.22486, 0.12585],
        [0.86644, -0.23389, 0.17950],
        [0.45201, -0.03246, -0.31153],
        [1, 0, 0],
    ]
    np.testing.assert_allclose(encode_normalized(values, 255, "oklab"), expected, atol=3e-5)


def test_oklab_matches_the_definition_through_xyz():
    xyz_to_lms = [
        [0.8189330101, 0.3618667424, -0.1288597137],
        [0.0329845436, 0.9293118715, 0.0361456387],
        [0.0482003018, 0.2643662691, 0.6338517070],
    ]
    lms_to_oklab = [
        [0.2104542553, 0.7936177850, -0.0040720468],
        [1.9779984951, -2.4285922050, 0.4505937099],
        [0.0259040371, 0.7827717662, -0.8086757660],
    ]

    def convert_xyz_to_oklab(xyz):
        return np.cbrt(xyz @ np.transpose(xyz_to_lms)) @ np.transpose(lms_to_oklab)

    published = [[0.450, 1.236, -0.019], [0.922, -0.671, 0.263], [0.153, -1.415, -0.449]]
    np.testing.assert_allclose(convert_xyz_to_oklab(np.eye(3)), published, atol=6e-4)
    values, peak = sample_colors(np.uint16)
    expected = convert_xyz_to_oklab(rgb2xyz(values / peak))
    np.testing.assert_allclose(encode_normalized(values, peak, "oklab"), expected, atol=2e-4)


@parametrize_spaces
@parametrize_dtypes
@pytest.mark.parametrize("band_count", [1, 3])
def test_integral_float_centers_encode_like_pixels_and_round_trip_exactly(
    space_name, dtype, band_count
):
    values, peak = sample_colors(dtype, band_count)
    features, center_features = (
        encode_srgb(values, peak, space_name),
        encode_srgb(values * 1.0, peak, space_name),
    )
    assert (features.dtype, center_features.dtype) == (f"i{2 * values.itemsize}", np.float64)
    np.testing.assert_array_equal(center_features, features)
    np.testing.assert_array_equal(decode_srgb(center_features, peak, space_name), values)


@parametrize_spaces
def test_fractional_centers_round_trip_within_half_a_level(space_name):
    centers = np.random.default_rng(0).uniform(0, 255, (2000, 3))
    np.testing.assert_allclose(
        decode_srgb(encode_srgb(centers, 255, space_name), 255, space_name), centers, atol=0.5
    )


@parametrize_spaces
@parametrize_dtypes
def test_grey_features_equal_the_lightness_of_neutral_colors(space_name, dtype):
    peak = np.iinfo(dtype).max
    grey = np.arange(peak + 1, dtype=dtype)[:, None]
    features = encode_srgb(grey.repeat(3, axis=1), peak, space_name)
    np.testing.assert_array_equal(
        features, np.pad(encode_srgb(grey, peak, space_name), ((0, 0), (0, 2)))
    )
    assert features[0, 0] == 0
    assert (np.diff(features[:, 0]) > 0).all()


@parametrize_spaces
def test_features_are_independent_of_row_offset_and_strides(space_name):
    values, peak = sample_colors(np.uint8, 4)
    expected = encode_srgb(values[:, :3].copy(), peak, space_name)
    for rows in (np.s_[:0], np.s_[5:6], np.s_[3:270], np.s_[::-3]):
        np.testing.assert_array_equal(
            encode_srgb(values[rows, :3], peak, space_name), expected[rows]
        )


@parametrize_spaces
def test_decoding_clips_to_the_gamut(space_name):
    values = decode_srgb(
        np.random.default_rng(0).uniform(-40_000, 40_000, (500, 3)), 255, space_name
    )
    assert (values.min(), values.max()) == (0, 255)


@pytest.mark.parametrize(
    ("space_name", "expected_digest"), [("lab", "88add645635a8e38"), ("oklab", "c89f8c4c0709c4cd")]
)
def test_features_are_bit_identical_on_every_processor(space_name, expected_digest):
    """Saved palettes assign labels from these features, so they must never change."""
    sha256 = hashlib.sha256()
    for dtype in (np.uint8, np.uint16):
        peak = np.iinfo(dtype).max
        values = (np.arange(30_000).reshape(-1, 3) ** 2 // 7 % (peak + 1)).astype(dtype)
        features = encode_srgb(values, peak, space_name)
        sha256.update(features.astype("<i4").tobytes())
        sha256.update(decode_srgb(features + 0.25, peak, space_name).astype("<f8").tobytes())
    assert sha256.hexdigest()[:16] == expected_digest


@pytest.mark.slow
@parametrize_spaces
def test_all_8_bit_colors_round_trip_exactly(space_name):
    for packed_colors in np.arange(2**24, dtype="<u4").reshape(64, -1):
        values = packed_colors.view(np.uint8).reshape(-1, 4)[:, :3]
        np.testing.assert_array_equal(
            decode_srgb(encode_srgb(values, 255, space_name), 255, space_name), values
        )
