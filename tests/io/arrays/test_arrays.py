import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import rasterio
import xarray as xr

from kmeans_dask.errors import InputError
from kmeans_dask.io.formats.arrays import make_array_raster
from kmeans_dask.io.readers import load_raster, open_image
from kmeans_dask.settings import ReadOptions

IMAGE = np.random.default_rng(0).integers(0, 256, (11, 13, 3), np.uint8)
WINDOW = np.s_[2:9, 3:13]


def read_window(raster):
    (chunk,) = raster.read([WINDOW])
    assert chunk.values.flags.c_contiguous
    assert chunk.values.dtype == raster.format.dtype
    return chunk


@pytest.mark.parametrize(
    ("stored_dtype", "expected_dtype"),
    [("?", "uint8"), (">u2", "uint16"), ("i8", "int64"), ("f2", "float32"), (">f8", "float64")],
)
def test_values_are_read_in_a_native_dtype(stored_dtype, expected_dtype):
    image = np.asfortranarray(IMAGE.astype(stored_dtype))
    raster = make_array_raster(image, ReadOptions())
    assert (raster.shape, raster.format.dtype) == ((11, 13), expected_dtype)
    assert np.array_equal(read_window(raster).values, image[WINDOW])


@pytest.mark.parametrize("dtype", [complex, str, "M8[s]"])
def test_non_real_dtype_raises(dtype):
    with pytest.raises(InputError, match="Only real numbers"):
        make_array_raster(IMAGE.astype(dtype), ReadOptions())


@pytest.mark.parametrize("wrap_array", [np.asanyarray, da.from_array])
def test_masked_band_marks_pixel_invalid(wrap_array):
    raster = make_array_raster(wrap_array(np.ma.masked_less(IMAGE, 40)), ReadOptions())
    assert raster.maskable
    assert np.array_equal(read_window(raster).valid, (IMAGE[WINDOW] >= 40).all(axis=-1))


def test_dask_array_is_wrapped_without_computing():
    planes = da.from_array(IMAGE.transpose(2, 0, 1), chunks=(1, 4, 5))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        raster = make_array_raster(planes, ReadOptions(channel_axis=0))
        with pytest.raises(InputError, match="compute_chunk_sizes"):
            make_array_raster(planes[0][planes[0, :, 0] > 9], ReadOptions())
    assert raster.chunks == (4, 5)
    assert np.array_equal(read_window(raster).values, IMAGE[WINDOW])


def make_data_array():
    crs = rasterio.CRS.from_epsg(32633)
    coords = {
        "band": ["nir", "red", "green"],
        "x": 500_005 + 10.0 * np.arange(13),
        "y": 3_999_995 - 10.0 * np.arange(11),
        "spatial_ref": ((), 0, {"crs_wkt": crs.to_wkt(), "GeoTransform": "5e5 10 0 4e6 0 -10"}),
    }
    return xr.DataArray(IMAGE, coords, ("y", "x", "band"), attrs={"_FillValue": 7})


def test_data_array_provides_axes_and_georeference():
    raster = make_array_raster(make_data_array().transpose("band", "x", "y"), ReadOptions())
    metadata = raster.metadata
    assert np.array_equal(read_window(raster).values, IMAGE[WINDOW])
    assert (metadata.band_names, metadata.nodata) == (("nir", "red", "green"), 7)
    assert raster.format.color is None
    assert (metadata.geo.epsg, metadata.geo.meters_per_unit) == (32633, 1)
    assert metadata.geo.transform == (10, 0, 500_000, 0, -10, 4_000_000)


def test_cropped_data_array_transform_follows_coordinates():
    geo = make_array_raster(make_data_array()[2:, 4::2], ReadOptions()).metadata.geo
    assert geo.transform == (20, 0, 500_035, 0, -10, 3_999_980)
    assert (
        make_array_raster(make_data_array()[:, [0, 1, 5]], ReadOptions()).metadata.geo.transform
        is None
    )


def test_variable_selects_one_image_of_a_dataset():
    dataset = xr.Dataset({"a": make_data_array(), "b": make_data_array() // 2}).reset_coords()
    with pytest.raises(InputError, match="`variable`: a, b"):
        make_array_raster(dataset, ReadOptions(variable="c"))
    raster = make_array_raster(dataset, ReadOptions(variable="b"))
    assert np.array_equal(read_window(raster).values, IMAGE[WINDOW] // 2)
    assert raster.metadata.geo.epsg == 32633


@pytest.mark.parametrize("order", "CF")
def test_npy_file_is_detected_by_content(tmp_path, order):
    with open(path := tmp_path / "image.dat", "wb") as file:
        np.save(file, IMAGE.transpose(2, 0, 1).astype(">u2", order=order))
    (raster,) = open_image(str(path), ReadOptions(channel_axis=0), "segment")
    assert len(pickled := pickle.dumps(raster)) < 2000
    assert np.array_equal(read_window(pickle.loads(pickled)).values, IMAGE[WINDOW])


def test_npy_file_is_read_from_s3(tmp_path, s3):
    np.save(tmp_path / "a.npy", IMAGE)
    (raster,) = open_image(s3.upload_path(tmp_path / "a.npy"), ReadOptions(), "segment")
    assert np.array_equal(load_raster(raster).pixels.values, IMAGE)


def test_truncated_or_pickled_npy_file_raises(tmp_path):
    np.save(truncated := tmp_path / "truncated.npy", IMAGE)
    truncated.write_bytes(truncated.read_bytes()[:-9])
    np.save(pickled := tmp_path / "objects.npy", IMAGE.astype(object))
    for path in (truncated, pickled):
        with pytest.raises(InputError, match=f"{path.name} is not a complete, numeric .npy file"):
            open_image(str(path), ReadOptions(), "segment")
