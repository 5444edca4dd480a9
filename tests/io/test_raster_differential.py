"""Generated GeoTIFF, NetCDF and Zarr variants, compared with how GDAL and xarray read them."""

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import xarray as xr

from kmeans_dask.io.formats.arrays import make_array_raster
from kmeans_dask.io.geo.crs import get_wkt
from kmeans_dask.io.readers import open_image
from kmeans_dask.settings import ReadOptions
from tests.io.rasters import make_noise, read_pixels
from tests.io.zarr_stores import open_raster

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

TRANSFORM = rasterio.Affine(30, 0, 500_000, 0, -30, 4_000_000)
FLOAT32_MIN = float(np.finfo(np.float32).min)
GEOTIFF_VARIANTS = {
    **{
        dtype: {"dtype": dtype, "nodata": 3}
        for dtype in ("u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8")
    },
    **{f"{bits} bits": {"nbits": bits, "nodata": 1} for bits in (1, 2, 4, 7)},
    "12 bits": {"dtype": "u2", "nbits": 12},
    "half floats": {"dtype": "f4", "nbits": 16},
    "4 bits, 5 bands": {"nbits": 4, "count": 5},
    "planar tiles": {"count": 5, "interleave": "band", "tiled": True, "nodata": 0},
    "big-endian": {"dtype": "i2", "endianness": "big", "compress": "lzw", "predictor": 2},
    "float predictor": {"dtype": "f4", "compress": "zstd", "predictor": 3, "bigtiff": "yes"},
    "lerc": {"dtype": "f4", "compress": "lerc", "nodata": np.nan, "fill": np.nan},
    "rounded extreme": {"dtype": "f4", "nodata": -3.4e38, "fill": FLOAT32_MIN},
    "rounded extreme in doubles": {"dtype": "f8", "nodata": -3.402823e38, "fill": FLOAT32_MIN},
    "almost nodata": {"dtype": "f4", "nodata": -9999, "fill": -9999.001},
    "not nodata": {"dtype": "f4", "nodata": -9999, "fill": -9999.1},
    "mask": {"mask": True},
    "mask and nodata": {"mask": True, "nodata": 3},
    "nodata colour": {"count": 3, "tags": {"NODATA_VALUES": "1 1 1"}, "fill": 1},
    "sparse": {"sparse_ok": True, "tiled": True, "blockxsize": 16, "blockysize": 16, "fill": 0},
    "scaled": {"dtype": "i2", "scale": 0.25},
    "pixel is point": {"tags": {"AREA_OR_POINT": "Point"}},
    "rotated": {"transform": rasterio.Affine(30, 2, 500_000, 3, -30, 4_000_000)},
    "south up": {"transform": rasterio.Affine(30, 0, 500_000, 0, 30, 4_000_000)},
    "geographic": {"crs": "EPSG:4326", "transform": rasterio.Affine(0.5, 0, 7, 0, -0.5, 45)},
    "feet": {"crs": "EPSG:2263"},
    "custom CRS": {"crs": "+proj=laea +lat_0=50 +lon_0=9 +datum=WGS84"},
}
GDAL_COPIES = {
    "classic": ("a.nc", {"driver": "netCDF"}),
    "NetCDF-4": ("a.nc", {"driver": "netCDF", "format": "NC4", "compress": "deflate"}),
    "top-down": ("a.nc", {"driver": "netCDF", "write_bottomup": "no"}),
    "Zarr 2": ("a.zarr", {"driver": "Zarr"}),
    "Zarr 3": ("a.zarr", {"driver": "Zarr", "format": "ZARR_V3"}),
}
CF_ENCODINGS = {
    "float": {},
    "float fill": {"dtype": "float32", "_FillValue": 1e20},
    "missing value": {"dtype": "int16", "missing_value": -99},
    "packed": {"dtype": "int16", "scale_factor": 0.5, "add_offset": 7.0, "_FillValue": -99},
    "unsigned": {"dtype": "int8", "_Unsigned": "true", "_FillValue": -1},
}
CONTAINERS = {
    "classic": lambda dataset, path: dataset.to_netcdf(path, engine="scipy"),
    "NetCDF-4": lambda dataset, path: dataset.to_netcdf(path, format="NETCDF4"),
    "Zarr 2": lambda dataset, path: dataset.to_zarr(path, zarr_format=2),
    "Zarr 3": lambda dataset, path: dataset.to_zarr(path, zarr_format=3),
}


def write_geotiff(path, dtype="u1", count=1, fill=None, mask=False, scale=1, tags=(), **profile):
    bands = make_noise((count, 21, 37), dtype, 2 ** min(profile.get("nbits", 3), 7) - 1)
    if fill is not None:
        bands[:, :16, :16] = fill
    profile = {"crs": "EPSG:32633", "transform": TRANSFORM, "dtype": bands.dtype} | profile
    with rasterio.open(path, "w", "GTiff", 37, 21, count, **profile) as dataset:
        dataset.update_tags(**dict(tags))
        dataset.scales = [scale] * count
        dataset.write(bands)
        if mask:
            dataset.write_mask(make_noise((21, 37), max_value=1, seed=1) > 0)
    return path


def read_physical_values(raster):
    """Return the unpacked values of `raster`, with NaN in the pixels that have no data."""
    values, valid = read_pixels(raster)
    physical = values.astype(float) * (raster.metadata.scales or 1) + (raster.metadata.offsets or 0)
    return np.where(valid[..., None], physical, np.nan)


def assert_matches_gdal(raster, path):
    with rasterio.open(path) as dataset:
        physical = np.moveaxis(dataset.read(), 0, -1).astype(float) * dataset.scales
        valid = dataset.read_masks().all(axis=0)
        expected = np.where(valid[..., None], physical + dataset.offsets, np.nan)
        np.testing.assert_array_equal(read_physical_values(raster), expected)
        assert raster.metadata.geo.transform == pytest.approx(dataset.transform[:6], rel=1e-12)
        assert rasterio.CRS.from_wkt(get_wkt(raster.metadata.geo)) == dataset.crs


@pytest.mark.parametrize("variant", GEOTIFF_VARIANTS)
def test_geotiff_matches_gdal(tmp_path, variant):
    path = write_geotiff(tmp_path / "a.tif", **GEOTIFF_VARIANTS[variant])
    assert_matches_gdal(open_raster(path), path)


@pytest.mark.parametrize("variant", ["mask and nodata", "nodata colour", "rounded extreme"])
def test_vrt_mask_matches_gdal(tmp_path, variant):
    source = write_geotiff(tmp_path / "a.tif", **GEOTIFF_VARIANTS[variant])
    rasterio.shutil.copy(source, path := tmp_path / "a.vrt", "VRT")
    assert_matches_gdal(open_raster(path), path)


@pytest.mark.parametrize("copy", GDAL_COPIES)
@pytest.mark.parametrize(
    "profile",
    [
        {"nodata": 0},
        {"nodata": 200, "fill": 200},
        {},
        {"dtype": "f4", "nodata": -9999, "fill": -9999},
        *(GEOTIFF_VARIANTS[name] for name in ("scaled", "geographic", "feet", "custom CRS")),
    ],
)
def test_copy_by_gdal_matches_its_source(tmp_path, copy, profile):
    source, (name, options) = write_geotiff(tmp_path / "a.tif", **profile), GDAL_COPIES[copy]
    rasterio.shutil.copy(source, tmp_path / name, **options)
    assert_matches_gdal(open_raster(tmp_path / name), source)


@pytest.mark.parametrize("zarr_format", ["ZARR_V2", "ZARR_V3"])
@pytest.mark.parametrize("interleave", ["band", "pixel"])
def test_multiband_zarr_by_gdal_matches_its_source(tmp_path, zarr_format, interleave):
    source = write_geotiff(tmp_path / "a.tif", "i2", count=5)
    options = {"driver": "Zarr", "format": zarr_format, "interleave": interleave}
    rasterio.shutil.copy(source, tmp_path / "a.zarr", **options)
    assert_matches_gdal(open_raster(tmp_path / "a.zarr"), source)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("encoding", CF_ENCODINGS)
@pytest.mark.parametrize(
    ("dimensions", "y_step"), [(("time", "y", "x"), -30), (("x", "y", "time"), 30)]
)
def test_dataset_matches_xarray(tmp_path, container, encoding, dimensions, y_step):
    values = make_noise((2, 5, 7), float, 200)
    values[1, :2, :3] = np.nan
    coordinates = {
        "time": np.array(["2020-01-01", "2020-02-01"], "M8[ns]"),
        "y": 4_000_000 + y_step * (np.arange(5) + 0.5),
        "x": 500_015 + 30.0 * np.arange(7),
    }
    variables = {
        "v": (("time", "y", "x"), values, {"grid_mapping": "utm"}, CF_ENCODINGS[encoding]),
        "utm": ((), np.int32(0), pyproj.CRS(32633).to_cf()),
    }
    path = tmp_path / ("a.zarr" if "Zarr" in container else "a.nc")
    CONTAINERS[container](xr.Dataset(variables, coordinates).transpose(*dimensions), path)
    decoded, stored = xr.load_dataset(path), xr.load_dataset(path, mask_and_scale=False)
    arrays = [make_array_raster(dataset, ReadOptions()) for dataset in (decoded, stored)]
    for source in (str(path), *arrays):
        (raster,) = open_image(source, ReadOptions(), "segment")
        assert raster.axes == ("time", "y", "x")
        actual = read_physical_values(raster)[..., 0]
        np.testing.assert_array_equal(actual, decoded.v.transpose(*raster.axes))
        geo = raster.metadata.geo
        assert (geo.epsg, geo.transform) == (32633, (30, 0, 500_000, 0, y_step, 4_000_000))
