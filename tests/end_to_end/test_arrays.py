"""In-memory inputs of the Python API: arrays of any shape, Pillow images and centre arrays."""

import dask.array as da
import numpy as np
import pytest
import skimage.data
import tifffile
import zarr
from PIL import Image

import kmeans_dask as kd

PHOTO = skimage.data.coffee()[::8, ::8]


def find_nearest_centers(pixels, centers):
    return np.square(pixels[..., None, :] - np.asarray(centers, float)).sum(-1).argmin(-1)


@pytest.mark.parametrize("shape", [(64, 64, 100), (4, 50, 5), (1, 1, 6), (1, 1, 200)])
def test_last_axis_is_channel_axis(shape):
    assert kd.fit(np.ones(shape, np.uint8), 1).centers.shape == (1, shape[-1])


def test_ambiguous_planes_require_channel_axis():
    with pytest.raises(kd.InputError, match="channel_axis"):
        kd.fit(np.ones((6, 40, 40), np.uint8))


def test_pixel_list_matches_image():
    palette = kd.fit(PHOTO.reshape(-1, 3), 4, channel_axis=-1)
    assert np.array_equal(palette.centers, kd.fit(PHOTO, 4).centers)
    assert palette.predict(PHOTO[0], channel_axis=-1).shape == PHOTO.shape[1:2]


@pytest.mark.parametrize(("fit_dtype", "predict_dtype"), [("u1", "u2"), ("u2", "u1"), ("u1", "f8")])
def test_equal_values_get_equal_labels_across_dtypes(fit_dtype, predict_dtype):
    palette = kd.fit(PHOTO.astype(fit_dtype), 8)
    assert np.array_equal(
        palette.predict(PHOTO.astype(predict_dtype)), find_nearest_centers(PHOTO, palette.centers)
    )


@pytest.mark.parametrize("n_clusters", [24, 25, 256, 257])
def test_labels_of_image_match_labels_of_its_parts(n_clusters):
    """The pixel count and k select between direct search, a histogram and a lookup table."""
    photo = skimage.data.astronaut()
    palette = kd.fit(photo, n_clusters)
    parts = [palette.predict(part) for part in np.split(photo, 8)]
    assert np.array_equal(palette.predict(photo), np.concatenate(parts))


@pytest.mark.parametrize("centers", [[10, 100, 250], [100.5, 800, 1600]])
def test_center_array_uses_input_units(tmp_path, centers):
    gray = PHOTO[..., 1] * np.uint16(8)
    kd.segment(gray, tmp_path / "a.png", palette=centers)
    expected = find_nearest_centers(gray[..., None], np.c_[centers]) + 1
    assert np.array_equal(Image.open(tmp_path / "a.png"), expected)


@pytest.mark.parametrize("centers", [[[1, 2], [3]], [], [[np.nan]], [["a"]]])
def test_invalid_centers_raise_usage_error(centers):
    with pytest.raises(kd.UsageError, match="one row of finite numbers"):
        kd.fit(PHOTO, init=centers)


@pytest.mark.parametrize("mode", ["P", "CMYK", "RGBA", "LA", "1"])
def test_pillow_image_is_read_as_displayed(tmp_path, mode):
    image = Image.fromarray(PHOTO).quantize(12)
    image = image if mode == "P" else image.convert("RGB").convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(np.where(PHOTO[..., 0] > 99, 255, 0).astype(np.uint8)))
    kd.quantize(image, tmp_path / "a.png", progress=None)
    expected, actual = (
        np.asarray(item.convert("RGBA")) for item in (image, Image.open(tmp_path / "a.png"))
    )
    visible = expected[..., 3] > 0
    assert np.array_equal(actual[..., 3], expected[..., 3])
    assert np.array_equal(actual[visible], expected[visible])
    assert np.array_equal(kd.fit(image).predict(image) >= 0, visible)


def test_swatch_does_not_overwrite_existing_png(tmp_path):
    Image.fromarray(PHOTO).save(path := tmp_path / "photo.png")
    with pytest.raises(kd.OutputError, match="overwrite"):
        kd.fit(path, 4).save(path)
    assert np.array_equal(Image.open(path), PHOTO)


def test_output_inside_input_store_is_rejected(tmp_path):
    zarr.create_array(store := tmp_path / "in.zarr", data=PHOTO)
    with pytest.raises(kd.OutputError, match="is inside the store"):
        kd.quantize(da.from_zarr(store), store / "out.zarr", 4)


def test_values_that_overflow_when_squared_raise_input_error(tmp_path):
    with pytest.raises(kd.InputError, match="nodata"):
        kd.segment(np.resize([np.finfo(float).min, 1, 2], (20, 21)), tmp_path / "a.tif")
    assert not (tmp_path / "a.tif").exists()


@pytest.mark.parametrize("strategy", ["histogram", "blockwise"])
def test_maximin_finds_outlier_missing_from_sample(strategy):
    image = np.random.default_rng(0).integers(0, 40, (2000, 2000, 3), np.uint8)
    image[777, 999] = 255
    for seed in range(3):
        palette = kd.fit(image, 8, init="maximin", seed=seed, strategy=strategy, max_iter=1)
        assert palette.centers[-1].tolist() == [255] * 3


def test_rgb_initial_palette_is_converted_for_gray_image(tmp_path):
    (init_path := tmp_path / "init.hex").write_text("#000\n#603000\n#fff\n")
    palette = kd.fit(PHOTO[..., 1], init=init_path, max_iter=0)
    assert palette.centers.ravel().tolist() == [0, 48, 255]


def test_keep_adds_color_to_gray_image(tmp_path):
    kd.quantize(PHOTO[..., 1], tmp_path / "a.png", 4, keep="#f80")
    color_table = np.reshape(Image.open(tmp_path / "a.png").getpalette(), (-1, 3)).tolist()
    assert [color for color in color_table if len(set(color)) > 1] == [[255, 136, 0]]


def test_pillow_image_and_its_file_get_equal_labels(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(PHOTO).convert("RGBA").save(path := tmp_path / "a.png", exif=exif)
    palette = kd.fit(PHOTO * np.uint16(257), 4)
    expected = np.rot90(find_nearest_centers(PHOTO * 257.0, palette.centers), -1)
    assert np.array_equal(palette.predict(Image.open(path)), expected)
    assert np.array_equal(palette.predict(path), expected)


def test_rgb_center_array_applies_to_all_bit_depths(tmp_path):
    (directory := tmp_path / "in").mkdir()
    (directory / "a.jpg").touch()
    tifffile.imwrite(directory / "b.tif", PHOTO * np.uint16(257))
    Image.fromarray(PHOTO).save(directory / "c.png")
    colors = [[0, 0, 0], [255, 0, 0], [255, 255, 255]]
    assert kd.quantize(directory, tmp_path / "out", palette=colors).done == 2
    assert np.array_equal(Image.open(tmp_path / "out/c.png"), find_nearest_centers(PHOTO, colors))


def test_zarr_group_raises_usage_error():
    group = zarr.create_group({})
    group["image"] = PHOTO
    with pytest.raises(kd.UsageError, match="Zarr group"):
        kd.fit(group)
