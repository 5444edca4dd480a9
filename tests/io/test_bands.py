import numpy as np
import pytest
import rasterio
from PIL import Image

from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.errors import InputError
from kmeans_dask.io.readers import open_image
from kmeans_dask.settings import Settings
from tests.io.rasters import make_noise, read_pixels

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.fixture
def write_geotiff(tmp_path):
    def write_geotiff(
        name, image, pixel_size=10, x_origin=0, crs="EPSG:32633", scales=None, **profile
    ):
        bands = np.moveaxis(np.atleast_3d(image), -1, 0)
        transform = rasterio.Affine(pixel_size, 0, x_origin, 0, -pixel_size, 6000)
        path, size = str(tmp_path / name), bands.shape[::-1]
        with rasterio.open(
            path, "w", "GTiff", *size, crs, transform, image.dtype, **profile
        ) as dataset:
            dataset.write(bands)
            if scales:
                dataset.scales = scales
        return path

    return write_geotiff


def read_source(source, command="segment", **options):
    """Return the raster, its values and its validity mask."""
    (raster,) = open_image(source, Settings.from_mapping(options), command)
    return raster, *read_pixels(raster, (7, 11), leading_step=1)


@pytest.mark.parametrize("command", ["quantize", "segment"])
def test_only_selected_bands_are_read_and_masked(write_geotiff, command):
    image = make_noise((20, 30, 6), "uint16", 9)
    path = write_geotiff("a.tif", image, nodata=0, scales=range(1, 7))
    raster, values, valid = read_source(path, command, bands=[4, 3, 2])
    assert (raster.format, raster.metadata.scales) == (PixelFormat("uint16", 3, "rgb"), (4, 3, 2))
    np.testing.assert_array_equal(values, image[..., [3, 2, 1]])
    np.testing.assert_array_equal(valid, values.all(axis=-1))


def test_out_of_range_band_is_rejected(write_geotiff):
    with pytest.raises(InputError, match=r"a\.tif has 2 bands .* no band 3"):
        read_source(write_geotiff("a.tif", make_noise((4, 4, 2), "uint16", 9)), bands=[3])


def test_quantize_keeps_an_rgb_pixel_with_any_valid_band(write_geotiff):
    path = write_geotiff("a.tif", make_noise((20, 30, 3), "uint8", 1), nodata=0)
    with rasterio.open(path) as dataset:
        np.testing.assert_array_equal(read_source(path, "quantize")[2], dataset.dataset_mask() > 0)
        np.testing.assert_array_equal(read_source(path)[2], dataset.read_masks().all(axis=0))


def test_unselected_alpha_band_still_masks(tmp_path):
    Image.fromarray(image := make_noise((9, 9, 4), "uint8", 1) * 255).save(
        path := tmp_path / "a.png"
    )
    raster, values, valid = read_source(str(path), bands=[1])
    assert raster.format == PixelFormat("uint8", 1, "grey")
    np.testing.assert_array_equal(valid, image[..., 3] > 0)
    np.testing.assert_array_equal(values[valid, 0], image[valid, 0])


def test_nodata_option_adds_to_the_nodata_tag(write_geotiff):
    image = make_noise((20, 30), "uint16", 9)
    _, _, valid = read_source(write_geotiff("a.tif", image, nodata=0), nodata=5)
    np.testing.assert_array_equal(valid, ~np.isin(image, [0, 5]))


@pytest.mark.parametrize(
    ("dtype", "stored", "option_value"),
    [("float32", 0.1, 0.1), ("float32", np.finfo("f4").min, -3.40282e38), ("int8", -1, -1)],
)
def test_nodata_option_matches_the_stored_value(write_geotiff, dtype, stored, option_value):
    _, _, valid = read_source(
        write_geotiff("a.tif", np.array([[stored, 1]], dtype)), nodata=option_value
    )
    assert valid.tolist() == [[False, True]]


@pytest.mark.parametrize("nodata", [-1, 256, 0.5, float("nan")])
def test_unrepresentable_nodata_masks_nothing(write_geotiff, nodata):
    assert read_source(write_geotiff("a.tif", np.array([[0, 255]], "uint8")), nodata=nodata)[
        2
    ].all()


@pytest.mark.parametrize("factor", [1, 2])
def test_mask_file_is_upsampled_and_applied(write_geotiff, factor):
    mask = make_noise((20 // factor, 30 // factor), "uint8", 2)
    mask_path = write_geotiff("mask.tif", mask, pixel_size=10 * factor, nodata=2)
    _, _, valid = read_source(
        write_geotiff("a.tif", make_noise((20, 30, 2), "uint16", 9)), mask=mask_path
    )
    np.testing.assert_array_equal(valid, np.kron(mask == 1, np.ones((factor, factor))))


def test_2d_mask_applies_to_every_frame(tmp_path):
    frames = [Image.fromarray(make_noise((20, 30), "uint8", 9, seed=seed)) for seed in range(3)]
    frames[0].save(tmp_path / "a.png", save_all=True, append_images=frames[1:])
    Image.fromarray(mask := make_noise((20, 30), bool, 1)).save(tmp_path / "mask.png")
    _, _, valid = read_source(str(tmp_path / "a.png"), mask=str(tmp_path / "mask.png"))
    np.testing.assert_array_equal(valid, [mask] * 3)


def test_misaligned_mask_is_rejected(write_geotiff):
    with pytest.raises(InputError, match=r"mask\.tif does not cover"):
        read_source(
            write_geotiff("a.tif", make_noise((6, 6), "uint16", 9)),
            mask=write_geotiff("mask.tif", make_noise((6, 6), "uint16", 9), x_origin=500),
        )


@pytest.mark.parametrize("command", ["quantize", "segment"])
def test_stack_upsamples_coarse_bands(write_geotiff, command):
    pixel_sizes = (20, 10, 60)
    images = [
        make_noise((360 // pixel_size, 480 // pixel_size), "uint16", 9, seed=pixel_size)
        for pixel_size in pixel_sizes
    ]
    paths = [
        write_geotiff(f"B{pixel_size}.tif", image, pixel_size, nodata=0)
        for pixel_size, image in zip(pixel_sizes, images, strict=True)
    ]
    raster, values, valid = read_source(tuple(paths), command)
    for band, path in enumerate(paths):
        with rasterio.open(path) as dataset:
            np.testing.assert_array_equal(values[..., band], dataset.read(1, out_shape=(36, 48)))
    np.testing.assert_array_equal(valid, values.all(axis=-1))
    assert raster.metadata.band_names == ("B20", "B10", "B60")
    assert raster.metadata.geo.transform == (10, 0, 0, 0, -10, 6000)


def test_mixed_dtype_stack_keeps_the_nodata_of_each_file(write_geotiff):
    first, second = make_noise((9, 9, 2), "uint8", 9), make_noise((9, 9), "int16", 9, seed=1) - 5
    paths = (
        write_geotiff("a.tif", first, nodata=1),
        write_geotiff("b.tif", second, nodata=-5, scales=[0.5]),
    )
    raster, values, valid = read_source(paths, bands=[3, 1])
    np.testing.assert_array_equal(values, np.dstack([second, first[..., 0]]))
    np.testing.assert_array_equal(valid, (second != -5) & (first[..., 0] != 1))
    assert (raster.metadata.band_names, raster.metadata.scales) == (("b", "a_1"), (0.5, 1))


@pytest.mark.parametrize(
    ("shape", "grid_options"),
    [
        ((4, 4), {"pixel_size": 15}),
        ((6, 6), {"x_origin": 5}),
        ((5, 6), {}),
        ((6, 6), {"crs": "EPSG:32634"}),
    ],
)
def test_grids_that_do_not_nest_are_rejected(write_geotiff, shape, grid_options):
    with pytest.raises(InputError, match="does not nest"):
        read_source(
            (
                write_geotiff("a.tif", make_noise((6, 6), "uint16", 9)),
                write_geotiff("b.tif", make_noise(shape, "uint16", 9), **grid_options),
            )
        )
