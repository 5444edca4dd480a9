import io
import itertools

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from kmeans_dask.core.pixels import MaskedChunk, PixelFormat
from kmeans_dask.errors import InputError
from kmeans_dask.io import icc
from kmeans_dask.io.conversion import (
    InputFormat,
    convert_raster,
    promote_formats,
    resolve_shared_format,
)
from kmeans_dask.io.formats.orientation import apply_orientation, get_stored_window
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.io.readers import InMemoryRaster, load_raster

ADOBE_RGB, SRGB = imagecodecs.cms_profile("adobergb"), imagecodecs.cms_profile("srgb")
GRAY_GAMMA_1_8 = imagecodecs.cms_profile("gray", gamma=1.8)


def make_display_format(band_count, dtype="uint8", profile=None):
    return PixelFormat(
        dtype, band_count, "grey" if band_count < 3 else "rgb", band_count % 2 == 0, profile
    )


def make_raster(values, pixel_format, valid=None, **metadata):
    values = np.asarray(values, pixel_format.dtype)
    return InMemoryRaster(
        name="a.png",
        shape=values.shape[:2],
        format=pixel_format,
        chunks=(1, 1),
        metadata=Metadata(**metadata),
        pixels=MaskedChunk(values, valid),
    )


@pytest.mark.parametrize(
    ("formats", "expected"),
    [
        (
            [make_display_format(1), make_display_format(3), make_display_format(2, "uint16")],
            make_display_format(4, "uint16"),
        ),
        (
            [make_display_format(1), make_display_format(1, "uint16")],
            make_display_format(1, "uint16"),
        ),
        (
            [make_display_format(3, profile=ADOBE_RGB), make_display_format(4, profile=ADOBE_RGB)],
            make_display_format(4, profile=ADOBE_RGB),
        ),
        (
            [
                make_display_format(3, profile=ADOBE_RGB),
                make_display_format(3),
                make_display_format(1, profile=GRAY_GAMMA_1_8),
            ],
            make_display_format(3),
        ),
        ([PixelFormat("int16", 3), make_display_format(3, "uint16")], PixelFormat("int32", 3)),
    ],
)
def test_promoted_format_is_order_independent_and_represents_every_input(formats, expected):
    assert {promote_formats(order) for order in itertools.permutations(formats)} == {expected}
    for pixel_format in formats:
        values = load_raster(
            convert_raster(make_raster(np.ones((2, 2, pixel_format.bands)), pixel_format), expected)
        ).pixels.values
        assert (values.shape[2], values.dtype) == (expected.bands, expected.dtype)


def test_measurements_with_different_band_counts_are_rejected():
    with pytest.raises(InputError, match="6 bands of uint16 and with 3 bands of uint8"):
        promote_formats([PixelFormat("uint16", 6), make_display_format(3)])


@pytest.mark.parametrize(
    ("values", "source", "target", "expected"),
    [
        (
            [200],
            make_display_format(1),
            make_display_format(4, "uint16"),
            [51400, 51400, 51400, 65535],
        ),
        ([128, 129, 65535], make_display_format(3, "uint16"), make_display_format(3), [0, 1, 255]),
        ([7, 9], make_display_format(2), make_display_format(4), [7, 7, 7, 9]),
        ([1, 2, 3, 4], make_display_format(4), make_display_format(3), [1, 2, 3]),
        ([1, 2, 3], make_display_format(3, profile=SRGB), make_display_format(3), [1, 2, 3]),
        ([1, 2, 3], make_display_format(3), PixelFormat("uint16", 3), [1, 2, 3]),
    ],
)
def test_conversion_changes_values_and_keeps_valid_mask(values, source, target, expected):
    valid = np.array([[True, False]])
    chunk = load_raster(
        convert_raster(make_raster([[values, values]], source, valid), target)
    ).pixels
    assert chunk.values[0, 0].tolist() == expected
    np.testing.assert_array_equal(chunk.valid, valid)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (make_display_format(3), make_display_format(1)),
        (PixelFormat("uint8", 4), make_display_format(3)),
        (PixelFormat("float32", 3), make_display_format(3)),
    ],
)
def test_lossy_conversion_raises_error_with_both_formats(source, target):
    with pytest.raises(InputError, match=f"a.png has {source}, but the palette is for {target}"):
        convert_raster(make_raster(np.zeros((1, 1, source.bands)), source), target)


@pytest.mark.parametrize(
    ("band_count", "profile", "target"),
    [(3, ADOBE_RGB, None), (3, None, ADOBE_RGB), (1, GRAY_GAMMA_1_8, None)],
)
def test_profile_conversion_matches_pillow(band_count, profile, target):
    values = np.random.default_rng(0).integers(0, 256, (20, 20, band_count), np.uint8)
    source = make_raster(
        values, make_display_format(band_count, profile=profile), png_chunks=((b"gAMA", b"1234"),)
    )
    assert convert_raster(source, source.format) is source
    converted = load_raster(convert_raster(source, make_display_format(3, profile=target)))
    profiles = (io.BytesIO(data or SRGB) for data in (profile, target))
    image = Image.fromarray(values.squeeze())
    expected = np.asarray(ImageCms.profileToProfile(image, *profiles, outputMode="RGB"), int)
    assert np.abs(converted.pixels.values - expected).max() <= 1
    assert converted.metadata.png_chunks == ()


def test_lab_white_gray_and_red_convert_to_known_srgb_values():
    lab = np.array([[[255, 0, 0], [128, 0, 0], [138, 81, 70]]], np.uint8)
    assert icc.lab_to_srgb(lab).tolist() == [[[255, 255, 255], [119, 119, 119], [255, 0, 0]]]


def test_truncated_profile_or_wrong_color_model_is_ignored():
    assert icc.get_valid_profile(ADOBE_RGB, "rgb") == ADOBE_RGB
    assert icc.get_valid_profile(ADOBE_RGB, "grey") is None
    assert icc.get_valid_profile(ADOBE_RGB[:200], "rgb") is None


@pytest.mark.parametrize("orientation", range(10))
def test_stored_window_contains_pixels_of_oriented_window(orientation):
    stored, window = np.arange(63).reshape(7, 9), (slice(1, 3), slice(2, 6))
    stored_pixels = stored[get_stored_window(window, stored.shape, orientation)]
    np.testing.assert_array_equal(
        apply_orientation(stored_pixels, orientation),
        apply_orientation(stored, orientation)[window],
    )


def test_per_image_is_advised_for_separate_inputs_but_not_for_pages():
    formats = [PixelFormat("uint16", 6), PixelFormat("uint16", 2)]
    with pytest.raises(InputError, match="`per_image=True`"):
        resolve_shared_format([InputFormat(pixel_format, False) for pixel_format in formats])
    with pytest.raises(InputError) as exc_info:
        promote_formats(formats)
    assert "per_image" not in str(exc_info.value)
