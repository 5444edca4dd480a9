"""The CF and GeoZarr rules that xarray does not apply, and what is particular to NetCDF."""

import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
import zarr
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.errors import InputError, KMeansDaskError
from kmeans_dask.io.formats.arrays import make_array_raster
from kmeans_dask.io.metadata import Spacing
from kmeans_dask.io.readers import load_raster, open_image
from kmeans_dask.settings import ReadOptions
from tests.io.rasters import make_noise, read_pixels
from tests.io.zarr_stores import open_raster

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

IMAGE = make_noise((4, 6), "int16")
LAMBERT = {
    "grid_mapping_name": "lambert_azimuthal_equal_area",
    "longitude_of_projection_origin": 10.0,
    "latitude_of_projection_origin": 52.0,
    "horizontal_datum_name": "World Geodetic System 1984",
}


@pytest.fixture(params=["NetCDF", "Zarr", "xarray"])
def open_dataset(request, tmp_path):
    """Return a function that opens a dataset through one of the three containers."""

    def open_through_container(dataset):
        if request.param == "xarray":
            array = make_array_raster(dataset, ReadOptions())
            return open_image(array, ReadOptions(), "segment")[0]
        if request.param == "Zarr":
            dataset.to_zarr(tmp_path / "a")
        else:
            dataset.to_netcdf(tmp_path / "a", format="NETCDF4")
        return open_raster(tmp_path / "a")

    return open_through_container


def make_projected_dataset(grid_mapping, unit="m", step=1000.0):
    coordinates = {
        "y": ("y", step * (3.5 - np.arange(4)), {"units": unit}),
        "x": ("x", step * (0.5 + np.arange(6)), {"units": unit}),
    }
    variables = {"v": (("y", "x"), IMAGE, {"grid_mapping": "map"}), "map": ((), 0, grid_mapping)}
    return xr.Dataset(variables, coordinates)


def find_valid_pixels(raster):
    values, valid = read_pixels(raster)
    return (valid & np.isfinite(values).all(axis=-1)).ravel().tolist()


@pytest.mark.parametrize(
    ("dtype", "attributes", "expected"),
    [
        ("i2", {"_FillValue": -2, "missing_value": [0, 100]}, [0, 0, 1, 0]),
        ("f4", {"missing_value": [-2.0, 50.0]}, [0, 1, 0, 1]),
        ("i2", {"valid_range": [0, 50]}, [0, 1, 1, 0]),
        ("f4", {"valid_min": 0.0}, [0, 1, 1, 1]),
        ("i1", {"valid_min": 1}, [0, 0, 1, 1]),
        ("i2", {"valid_max": 50, "_FillValue": 0}, [1, 0, 1, 0]),
        ("i1", {"valid_range": [50, -3], "_Unsigned": "true"}, [0, 0, 1, 1]),
        ("i2", {"valid_range": [0, 50], "scale_factor": 0.1}, [0, 1, 1, 0]),
        ("i2", {"valid_range": [0.0, 5.0], "scale_factor": 0.1}, [0, 1, 1, 0]),
    ],
)
def test_missing_values_and_valid_range_are_nodata(open_dataset, dtype, attributes, expected):
    values = np.array([[-2, 0], [50, 100]], dtype)
    raster = open_dataset(xr.Dataset({"v": (("y", "x"), values, attributes)}))
    assert find_valid_pixels(raster) == expected
    assert values.ravel().tolist() == [-2, 0, 50, 100]


def test_valid_range_applies_to_values_that_xarray_unpacked():
    attributes = {"valid_range": [3, 30], "scale_factor": np.float32(0.1), "add_offset": 5.0}
    stored = xr.Dataset({"v": (("y", "x"), np.array([[2, 3], [30, 31]], "i2"), attributes)})
    raster = make_array_raster(xr.decode_cf(stored).v, ReadOptions())
    assert find_valid_pixels(raster) == [0, 1, 1, 0]


def test_grid_mapping_parameters_in_kilometers_give_the_crs(open_dataset):
    dataset = make_projected_dataset(LAMBERT | {"false_easting": 2.0}, "km", step=1.0)
    geo = open_dataset(dataset).metadata.geo
    assert (geo.transform, geo.meters_per_unit) == ((1000, 0, 0, 0, -1000, 4000), 1)
    transformer = pyproj.Transformer.from_crs(geo.wkt, 4326, always_xy=True)
    assert transformer.transform(2000, 0) == pytest.approx((10, 52))


def test_scan_angles_are_converted_to_meters(open_dataset):
    grid_mapping = pyproj.CRS("+proj=geos +h=35786000 +sweep=x +datum=WGS84").to_cf()
    geo = open_dataset(make_projected_dataset(grid_mapping, "rad", step=1e-4)).metadata.geo
    assert geo.transform == pytest.approx((3578.6, 0, 0, 0, -3578.6, 4 * 3578.6))


@pytest.mark.parametrize(
    ("grid_mapping", "message"),
    [
        ({"crs_wkt": 'PROJCS["cut'}, "not a valid CRS"),
        ({"grid_mapping_name": "unheard_of"}, "'unheard_of' is invalid"),
        ({"grid_mapping_name": "lambert_conformal_conic"}, "lacks 'standard_parallel'"),
        ({"GeoTransform": "0 1 0 0"}, "GeoTransform is '0 1 0 0'"),
        (None, "grid_mapping 'map' does not exist"),
    ],
)
def test_invalid_georeference_raises(open_dataset, grid_mapping, message):
    dataset = make_projected_dataset(grid_mapping)
    with pytest.raises(InputError, match=f"georeference that can't be read: .*{message}"):
        open_dataset(dataset if grid_mapping else dataset.drop_vars("map"))


def test_auxiliary_coordinates_define_axes_and_transform(open_dataset):
    coordinates = {
        "lon": ("i", [178.5, 179.5, -179.5, -178.5], {"units": "degreesE"}),
        "lat": ("j", 10.5 - np.arange(6), {"units": "degreesN"}),
    }
    raster = open_dataset(xr.Dataset({"v": (("i", "j"), IMAGE)}, coordinates))
    np.testing.assert_array_equal(read_pixels(raster)[0][..., 0], IMAGE.T)
    geo = raster.metadata.geo
    assert (geo.epsg, geo.transform) == (4326, (1, 0, 178, 0, -1, 11))


def test_microscopy_coordinates_give_the_pixel_size(open_dataset):
    metadata = open_dataset(make_projected_dataset({}, "um", step=0.5)).metadata
    assert (metadata.geo, metadata.spacing["x"]) == (None, Spacing(0.5, "micrometer", 0.25))


@pytest.mark.parametrize("write", ["to_netcdf", "to_zarr"])
def test_swath_coordinates_become_control_points(tmp_path, write):
    rows, columns = np.indices(IMAGE.shape)
    coordinates = {
        "lon": (("row", "col"), 7 + columns + rows / 4, {"standard_name": "longitude"}),
        "lat": (("row", "col"), 45.0 - rows, {"standard_name": "latitude"}),
    }
    getattr(xr.Dataset({"v": (("row", "col"), IMAGE)}, coordinates), write)(tmp_path / "a")
    kd.segment(tmp_path / "a", tmp_path / "out.tif", n_clusters=2)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        points, crs = dataset.gcps
    assert (crs.to_epsg(), len(points)) == (4326, IMAGE.size)
    assert (points[-1].col, points[-1].row, points[-1].x, points[-1].y) == (5.5, 3.5, 12.75, 42)


@pytest.mark.parametrize("chunk_size", [16, 2048])
def test_ascending_latitudes_are_north_up_in_a_png(tmp_path, chunk_size):
    classes = make_noise((41, 50), "u1", max_value=1) + 1
    coordinates = {
        "lat": ("lat", np.arange(41.0), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(50.0), {"units": "degrees_east"}),
    }
    xr.Dataset({"v": (("lat", "lon"), classes)}, coordinates).to_netcdf(tmp_path / "a.nc")
    kd.segment(tmp_path / "a.nc", tmp_path / "out.png", n_clusters=2, chunk_size=chunk_size)
    with Image.open(tmp_path / "out.png") as image:
        np.testing.assert_array_equal(image, classes[::-1])


def test_irregular_grid_is_refused_as_tiff_and_kept_as_zarr(tmp_path):
    dataset = make_projected_dataset({"crs_wkt": "EPSG:3035"}).assign_coords(y=[9.0, 8, 4, 0])
    dataset.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(KMeansDaskError, match="not evenly spaced"):
        kd.segment(tmp_path / "a.nc", tmp_path / "out.tif", n_clusters=2)
    kd.segment(tmp_path / "a.nc", f"{tmp_path}/out/", n_clusters=2)
    assert xr.open_zarr(tmp_path / "out/a.zarr").y.values.tolist() == [9, 8, 4, 0]


@pytest.mark.parametrize("is_on_group", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [
        {"proj:code": "EPSG:2263", "spatial:transform": [10, 0, 100, 0, -10, 240]},
        {"proj:wkt2": pyproj.CRS(2263).to_wkt(), "spatial:bbox": [100, 200, 160, 240]},
        {
            "proj:projjson": pyproj.CRS(2263).to_json_dict(),
            "spatial:transform": [10, 0, 105, 0, -10, 235],
            "spatial:registration": "node",
        },
    ],
)
def test_geozarr_attributes_give_the_georeference(tmp_path, attributes, is_on_group):
    attributes = attributes | {"spatial:dimensions": ["n", "e"]}
    zarr.create_group(tmp_path, attributes=attributes if is_on_group else {}).create_array(
        "v", data=IMAGE.T, dimension_names=["e", "n"], attributes={} if is_on_group else attributes
    )
    raster = open_raster(tmp_path)
    geo = raster.metadata.geo
    assert (raster.shape, geo.epsg, geo.transform) == ((4, 6), 2263, (10, 0, 100, 0, -10, 240))
    assert geo.meters_per_unit == pytest.approx(1200 / 3937)


def test_geozarr_pyramid_has_a_transform_for_each_level(tmp_path):
    layout = [{"asset": "r10m"}, {"asset": "r20m", "spatial:transform": [20, 0, 0, 0, -20, 40]}]
    attributes = {"proj:code": "EPSG:32633", "spatial:transform": [10, 0, 0, 0, -10, 40]}
    group = zarr.create_group(tmp_path, attributes=attributes | {"multiscales": {"layout": layout}})
    group.create_array("r10m/red", data=IMAGE)
    group.create_array("r20m/red", data=IMAGE[::2, ::2])
    for level, step in enumerate([10, 20]):
        geo = open_raster(tmp_path, level=level).metadata.geo
        assert (geo.epsg, geo.transform) == (32633, (step, 0, 0, 0, -step, 40))


def test_netcdf_default_fill_value_is_nodata(tmp_path):
    values = np.array([[1, 9.969209968386869e36]] * 2, "f4")
    dataset = xr.Dataset({"v": (("y", "x"), values, {}, {"_FillValue": None})})
    dataset.to_netcdf(tmp_path / "a.nc", engine="scipy")
    assert find_valid_pixels(open_raster(tmp_path / "a.nc")) == [1, 0, 1, 0]


def test_netcdf_group_inherits_coordinates(tmp_path):
    dataset = make_projected_dataset({"crs_wkt": "EPSG:3035"})
    groups = {"/": dataset.drop_vars("v"), "/a": dataset[["v"]], "/b": dataset[["v"]] + 1}
    xr.DataTree.from_dict(groups).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(InputError, match="`variable`: a/v, b/v"):
        open_raster(tmp_path / "a.nc")
    raster = open_raster(tmp_path / "a.nc", variable="a/v")
    np.testing.assert_array_equal(read_pixels(raster)[0][..., 0], IMAGE)
    geo = raster.metadata.geo
    assert (geo.epsg, geo.transform) == (3035, (1000, 0, 0, 0, -1000, 4000))


@pytest.mark.parametrize("netcdf_format", ["NETCDF3_64BIT", "NETCDF4"])
def test_netcdf_is_read_from_s3(tmp_path, s3, netcdf_format):
    make_projected_dataset({}).to_netcdf(tmp_path / "a.nc", format=netcdf_format)
    raster = open_raster(s3.upload_path(tmp_path / "a.nc"))
    np.testing.assert_array_equal(read_pixels(raster)[0][..., 0], IMAGE)


@pytest.mark.parametrize("options", [{"engine": "scipy"}, {"format": "NETCDF4"}])
def test_truncated_netcdf_raises(tmp_path, options):
    xr.Dataset({"v": (("y", "x"), make_noise((99, 99), "f4"))}).to_netcdf(
        path := tmp_path / "a.nc", **options
    )
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(InputError, match=r"a\.nc can't be read"):
        load_raster(open_raster(path))
