"""xarray objects as inputs and results: `open_image`, Datasets and `Palette.predict`."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
import xarray as xr
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.control import GroundControlPoint

import kmeans_dask as kd
from tests.end_to_end.readers import find_nearest_centers, open_gdal, open_xarray
from tests.end_to_end.samples import (
    UTM_GEOREFERENCE,
    make_photo,
    save_geotiff,
    save_image,
    save_ome_zarr,
)

BAND_NAMES = ["blue", "green", "red", "nir"]
SCALES, OFFSETS = [1e-4, 1e-4, 2e-4, 2e-4], [0, 0, -0.1, -0.1]
VALUES = make_photo(band_count=4, dtype="uint16")
VALUES[:5, :, 0] = VALUES[:, :7, 3] = 0
VALUES[20, 20, 2:] = 3000  # Its vegetation index equals the no-data value.


def forbid_compute():
    def fail(*arguments, **options):
        pytest.fail("A Dask graph was computed.")

    return dask.config.set(scheduler=fail)


@pytest.fixture
def scene(tmp_path):
    path = save_geotiff(tmp_path / "scene.tif", VALUES, scales=SCALES, offsets=OFFSETS, nodata=0)
    with open_gdal(path, "r+") as dataset:
        dataset.descriptions = BAND_NAMES
    return path


def test_open_image_is_lazy_and_has_the_values_and_coordinates_of_gdal(scene):
    with forbid_compute():
        image = kd.open_image(scene, chunk_size=40)
    assert image.dims == ("band", "y", "x")
    assert image.data.npartitions > 1
    assert image.band.values.tolist() == BAND_NAMES
    with open_gdal(scene) as dataset:
        assert_array_equal(pickle.loads(pickle.dumps(image)), dataset.read(), strict=True)
        assert (image.x[3], image.y[2]) == dataset.xy(2, 3)
        assert dataset.crs == dataset.crs.from_wkt(image.spatial_ref.crs_wkt)


@pytest.mark.parametrize("chunk_size", [40, 2048])
def test_masked_image_has_physical_values_and_nan_in_each_band(scene, chunk_size):
    image = kd.open_image(scene, masked=True, chunk_size=chunk_size)
    expected = np.where(VALUES == 0, np.nan, VALUES * SCALES + OFFSETS).astype(np.float32)
    assert_array_equal(image.transpose(..., "band"), expected, strict=True)


def test_each_file_of_a_stack_keeps_its_own_nodata_value(tmp_path):
    values = np.array([[[0, 0], [9, 9], [5, 5]]], np.uint8)
    save_geotiff(tmp_path / "B1.tif", values[..., :1], nodata=0)
    save_geotiff(tmp_path / "B2.tif", values[..., 1:], nodata=9)
    image = kd.open_image(tmp_path, stack=True, masked=True)
    assert image.band.values.tolist() == ["B1", "B2"]
    assert_array_equal(image[:, 0], [[np.nan, 9, 5], [0, np.nan, 5]])
    assert kd.fit(kd.open_image(tmp_path, stack=True), 1).centers.tolist() == [[5, 5]]
    with pytest.raises(kd.UsageError, match=r"got 2.*`stack=True`"):
        kd.open_image(tmp_path)


def test_mask_and_alpha_become_nan(tmp_path):
    rgba = np.dstack([make_photo(), np.full((90, 130), 255, np.uint8)])
    rgba[:4, :, 3] = 0
    mask = np.tile(np.arange(130) > 5, (90, 1))
    path, mask_path = save_image(tmp_path / "a.png", rgba), save_image(tmp_path / "m.png", mask)
    assert_array_equal(kd.open_image(path, chunk_size=8).transpose(..., "band"), rgba)
    image = kd.open_image(path, mask=mask_path, masked=True, chunk_size=8)
    expected = np.where((mask & (rgba[..., 3] > 0))[..., None], rgba[..., :3], np.nan)
    assert_array_equal(image.transpose(..., "band"), expected)
    with pytest.raises(kd.UsageError, match="masked=True"):
        kd.open_image(path, mask=mask_path)


def test_unmasked_dataset_keeps_the_nodata_value_and_the_scale(scene):
    dataset, palette = kd.open_image(scene).to_dataset("band"), kd.fit(scene, 3)
    assert_array_equal(kd.fit(dataset, 3).counts, palette.counts)
    assert_array_equal(palette.predict(dataset), palette.predict(scene))


def test_unmasked_image_is_segmented_like_its_file(scene, tmp_path):
    image = kd.open_image(scene, nodata=3000).sel(band=["nir", "blue"])
    summary = kd.segment(image, tmp_path / "a.tif", 4)
    expected = kd.segment(scene, tmp_path / "b.tif", 4, bands="nir,blue", nodata=3000)
    assert_array_equal(summary.centers, expected.centers)
    assert_array_equal(tifffile.imread(tmp_path / "a.tif"), tifffile.imread(tmp_path / "b.tif"))


@pytest.mark.parametrize("masked", [False, True])
def test_computed_index_keeps_the_georeference_but_not_the_nodata_value(scene, tmp_path, masked):
    image = kd.open_image(scene, masked=masked).astype("float32")[:, 10:, 8::2]
    red, nir = image.sel(band="red"), image.sel(band="nir")
    summary = kd.segment((nir - red) / (nir + red), tmp_path / "out.tif", 3)
    assert summary.valid_pixels == summary.pixels
    assert not summary.palette.format.scaling
    with open_gdal(tmp_path / "out.tif") as output, open_gdal(scene) as source:
        assert (output.crs, output.xy(1, 2)) == (source.crs, source.xy(11, 12))


def test_crop_of_a_rotated_scene_keeps_its_position(tmp_path):
    transform = UTM_GEOREFERENCE["transform"] @ Affine.rotation(30)
    path = save_geotiff(tmp_path / "in.tif", VALUES, transform=transform)
    kd.segment(kd.open_image(path).mean("band")[10:, 8::2], tmp_path / "out.tif", 3)
    with open_gdal(tmp_path / "out.tif") as output, open_gdal(path) as source:
        assert output.crs == source.crs
        assert_allclose(output.xy(1, 2), source.xy(11, 12), rtol=1e-12)


def test_crop_keeps_its_control_points(tmp_path):
    points = [GroundControlPoint(r, c, 9 + c / 100, 50 - r / 100) for r in (0, 90) for c in (0, 99)]
    path = save_geotiff(tmp_path / "in.tif", VALUES, transform=None, crs="EPSG:4326", gcps=points)
    kd.segment(kd.open_image(path)[:, 10:, 8:] * 2.0, tmp_path / "out.tif", 3)
    with open_gdal(tmp_path / "out.tif") as output:
        actual, crs = output.gcps
    assert crs == "EPSG:4326"
    assert [(p.row + 10, p.col + 8, p.x) for p in actual] == [(p.row, p.col, p.x) for p in points]


def test_microscopy_image_keeps_its_spacing(tmp_path):
    values = np.random.default_rng(0).integers(0, 999, (2, 3, 40, 50), np.uint16)
    image = kd.open_image(save_ome_zarr(tmp_path / "in.ome.zarr", values))
    assert_array_equal(image.transpose("band", "z", "y", "x"), values)
    kd.segment(image.max("z"), tmp_path / "out.tif", 2)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert 'PhysicalSizeX="0.5"' in file.ome_metadata


def test_pages_are_stacked_or_listed(tmp_path):
    page = Image.fromarray(make_photo())
    page.save(tmp_path / "equal.tif", save_all=True, append_images=[page])
    page.save(tmp_path / "unequal.tif", save_all=True, append_images=[page.crop((0, 0, 9, 8))])
    assert kd.open_image(tmp_path / "equal.tif").shape == (2, 3, 90, 130)
    shapes = [image.shape for image in kd.open_image(tmp_path / "unequal.tif")]
    assert shapes == [(3, 90, 130), (3, 8, 9)]


def make_dataset():
    values = np.random.default_rng(0).random((2, 3, 20, 30), np.float32)
    coordinates = {
        "time": np.arange("2024-01-01", "2024-01-04", dtype="M8[D]").astype("M8[ns]"),
        "y": 4e6 - 10 * np.arange(20),
        "x": 5e5 + 10 * np.arange(30),
    }
    variables = {name: (list(coordinates), values[i]) for i, name in enumerate(["red", "nir"])}
    return xr.Dataset(variables | {"crs": ((), 0, {"spatial_ref": "EPSG:32633"})}, coordinates)


def test_netcdf_times_are_decoded(tmp_path):
    (dataset := make_dataset()).to_netcdf(tmp_path / "a.nc")
    image = kd.open_image(tmp_path / "a.nc", variable="nir", masked=True)
    xr.testing.assert_equal(image.squeeze("band").reset_coords(drop=True), dataset.nir)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_variables_of_a_dataset_are_bands(tmp_path, is_lazy):
    dataset = make_dataset().chunk(time=1) if is_lazy else make_dataset()
    summary = kd.segment(dataset, tmp_path / "out.zarr", 4)
    expected = find_nearest_centers(np.stack([dataset.red, dataset.nir], -1), summary.centers)
    output = open_xarray(tmp_path / "out.zarr")
    assert_array_equal(output.labels, expected + 1)
    assert output.spatial_ref.epsg_code == "EPSG:32633"
    other = dataset[["nir", "crs", "red"]].assign(quality=(("row", "column"), np.ones((2, 2))))
    with forbid_compute():
        labels = summary.palette.predict(other.transpose("x", ...))
    assert (labels.chunks is not None, labels.dims) == (is_lazy, ("x", "time", "y"))
    assert labels.spatial_ref.epsg_code == "EPSG:32633"
    labels = labels.transpose(*dataset.red.dims).reset_coords(drop=True)
    xr.testing.assert_equal(labels, dataset.red.copy(data=expected))
    with pytest.raises(kd.InputError, match=r"different grids.*`bands`"):
        kd.fit(other)


def test_each_variable_keeps_its_fill_value_and_scale():
    values = np.array([[0, 9, 5]], np.int16)
    dataset = xr.Dataset(
        {
            "a": (("y", "x"), values, {"_FillValue": 0, "scale_factor": 0.5}),
            "b": (("y", "x"), values, {"_FillValue": 9}),
        }
    )
    assert kd.fit(dataset, 1).predict(dataset).values.tolist() == [[-1, -1, 0]]
    image = kd.open_image(dataset, masked=True)
    assert_array_equal(image[:, 0], [[np.nan, 4.5, 2.5], [0, np.nan, 5]])


def test_predict_does_not_select_bands_twice(tmp_path):
    path = save_image(tmp_path / "a.png", make_photo())
    palette = kd.fit(path, 4, bands=[3, 1, 2])
    for image in (kd.open_image(path), kd.open_image(path, bands=[3, 1, 2])):
        assert_array_equal(palette.predict(image), palette.predict(path))


@pytest.mark.parametrize("bands", [(), (3, 1)])
def test_predict_remembers_the_channel_axis(tmp_path, bands):
    planes = np.moveaxis(VALUES, -1, 0)
    kd.fit(planes, 3, channel_axis=0, bands=bands).save(tmp_path / "palette.json")
    palette = kd.Palette.load(tmp_path / "palette.json")
    np.save(tmp_path / "planes.npy", planes)
    expected = find_nearest_centers(VALUES[..., [2, 0]] if bands else VALUES, palette.centers)
    for image in (planes, da.from_array(planes, 50), tmp_path / "planes.npy", VALUES):
        assert_array_equal(palette.predict(image), expected)
    kd.segment(planes, tmp_path / "out.tif", palette=palette)
    assert_array_equal(tifffile.imread(tmp_path / "out.tif"), expected + 1)


def test_stacked_pixels_and_components_are_clustered(scene):
    image = kd.open_image(scene, masked=True).rename(band="component")
    pixels = image.stack(pixel=["y", "x"])
    palette = kd.fit(pixels, 3)
    assert_allclose(palette.centers, kd.fit(image, 3).centers, rtol=1e-6)
    labels = palette.predict(pixels).unstack().reindex_like(image)
    xr.testing.assert_equal(labels, palette.predict(image))


def test_predict_remembers_that_time_is_the_channel_axis():
    series = make_dataset().nir
    assert kd.fit(series, 3, channel_axis="time").predict(series).dims == ("y", "x")
    assert kd.fit(series.values, 3, channel_axis="none").predict(series.values).shape == (3, 20, 30)


@pytest.mark.parametrize("options", [{}, {"metric": "l1"}, {"standardize": True}])
def test_distance_is_that_to_the_nearest_center(scene, options):
    image = kd.open_image(scene, masked=True, chunk_size=40)
    palette = kd.fit(image, 5, **options)
    values = image.transpose(..., "band").values
    offsets = (values[:, :, None] - palette.centers) * (palette.band_weights or 1)
    expected = np.linalg.norm(offsets, 1 if "metric" in options else 2, axis=-1).min(axis=-1)
    for source in (image, values):
        labels, distances = palette.predict(source, return_distance=True)
        assert_array_equal(labels, palette.predict(source), strict=True)
        assert_allclose(distances, expected, rtol=1e-5)


@pytest.mark.parametrize(("space", "expected"), [("rgb", 255 * 3**0.5), ("lab", 100), ("oklab", 1)])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_distance_from_black_to_white_has_the_usual_unit(space, expected, mode):
    palette = kd.fit(Image.new(mode, (2, 2), "black"), 1, space=space)
    _, distances = palette.predict(Image.new(mode, (2, 2), "white"), return_distance=True)
    assert_allclose(distances, expected, rtol=1e-4)
