import inspect
import pickle

import fsspec
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from kmeans_dask.core.pixels import PixelFormat, make_full_window, split_window
from kmeans_dask.errors import InputError
from kmeans_dask.io.readers import load_raster, open_image
from kmeans_dask.settings import Settings
from tests.io.rasters import make_noise

TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
LOSSLESS_OPTIONS = {"reversible": True, "quality": 100, "blockxsize": 64, "blockysize": 64}


def write_dataset(path, bands, driver="GTiff", colors=None, **profile):
    size = bands.shape[::-1]
    with rasterio.open(
        path, "w", driver, *size, "EPSG:32633", TRANSFORM, bands.dtype, **profile
    ) as dataset:
        dataset.write(bands)
        if colors:
            dataset.write_colormap(1, colors)
    return path


def open_raster(path, **options):
    (raster,) = open_image(str(path), Settings.from_mapping(options), "segment")
    return pickle.loads(pickle.dumps(raster))


def write_vrt(path, bands):
    """Write a VRT. Each of `bands` is (GDAL data type, no-data value, source file name)."""
    band_elements = "".join(
        f'<VRTRasterBand dataType="{data_type}" band="{band_number}">'
        f"<NoDataValue>{nodata}</NoDataValue>"
        f"<Description>B{band_number}</Description><Scale>0.5</Scale>"
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource>'
        "</VRTRasterBand>"
        for band_number, (data_type, nodata, source) in enumerate(bands, 1)
    )
    path.write_text(f'<VRTDataset rasterXSize="9" rasterYSize="8">{band_elements}</VRTDataset>')
    return path


def test_jpeg_2000_is_read_in_windows(tmp_path):
    image = make_noise((2, 150, 200), "uint16", 9000)
    raster = open_raster(
        write_dataset(tmp_path / "a.jp2", image, "JP2OpenJPEG", **LOSSLESS_OPTIONS)
    )
    assert (raster.format, raster.chunks) == (PixelFormat("uint16", 2), (64, 64))
    geo = raster.metadata.geo
    assert (geo.epsg, geo.transform, geo.meters_per_unit) == (32633, TRANSFORM[:6], 1)
    windows = list(split_window(make_full_window(raster.shape), (70, 90)))
    for window, chunk in zip(windows, raster.read(windows), strict=True):
        np.testing.assert_array_equal(chunk.values, np.moveaxis(image, 0, -1)[window])


def test_level_selects_an_overview(tmp_path):
    path = write_dataset(tmp_path / "a.img", make_noise((1, 150, 200), "uint16", 9), "HFA")
    with rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2])
    raster = open_raster(path, level=1)
    assert (raster.shape, raster.metadata.geo.transform[0]) == ((75, 100), 20)
    with pytest.raises(InputError, match="no pyramid level 5"):
        open_raster(path, level=5)


def test_dataset_is_read_from_a_url(tmp_path):
    path = write_dataset(
        tmp_path / "a.jp2",
        image := make_noise((1, 99, 99), "uint16", 9),
        "JP2OpenJPEG",
        **LOSSLESS_OPTIONS,
    )
    fsspec.filesystem("memory").pipe("/gdal/a.jp2", path.read_bytes())
    np.testing.assert_array_equal(
        load_raster(open_raster("memory://gdal/a.jp2")).pixels.values[..., 0], image[0]
    )


@pytest.mark.parametrize(("data_type", "nodata"), [("UInt16", 1), ("Float32", 2)])
def test_vrt_bands_keep_their_nodata_names_and_scales(tmp_path, recwarn, data_type, nodata):
    write_dataset(tmp_path / "a.tif", image := make_noise((1, 8, 9), "uint16", 9))
    raster = open_raster(
        write_vrt(tmp_path / "a.vrt", [("UInt16", 1, "a.tif"), (data_type, nodata, "a.tif")])
    )
    values, valid = load_raster(raster).pixels
    np.testing.assert_array_equal(values, np.dstack([image[0]] * 2))
    np.testing.assert_array_equal(valid, ~np.isin(image[0], [1, nodata]))
    metadata = raster.metadata
    assert (metadata.band_names, metadata.scales, metadata.geo) == (("B1", "B2"), (0.5, 0.5), None)
    assert not recwarn


def test_missing_vrt_source_is_named_in_the_error(tmp_path):
    with pytest.raises(InputError, match=r"a\.vrt .*missing\.tif"):
        load_raster(open_raster(write_vrt(tmp_path / "a.vrt", [("Byte", 0, "missing.tif")])))


def test_color_table_is_applied(tmp_path):
    colors = {0: (9, 9, 9), 1: (255, 0, 0), 2: (0, 0, 0)}
    source = write_dataset(
        tmp_path / "a.tif", indices := make_noise((1, 8, 9), "uint8", 2), colors=colors, nodata=0
    )
    rasterio.shutil.copy(source, tmp_path / "a.vrt", "VRT")
    values, valid = load_raster(open_raster(tmp_path / "a.vrt")).pixels
    np.testing.assert_array_equal(values, np.array([*colors.values()])[indices[0]])
    np.testing.assert_array_equal(valid, indices[0] > 0)


def test_alpha_masks_pixels(tmp_path):
    source = write_dataset(tmp_path / "a.tif", image := make_noise((4, 8, 9), "uint8", 1) * 255)
    rasterio.shutil.copy(source, tmp_path / "a.vrt", "VRT")
    raster = open_raster(tmp_path / "a.vrt")
    assert raster.format == PixelFormat("uint8", 4, "rgb", alpha=True)
    np.testing.assert_array_equal(load_raster(raster).pixels.valid, image[3] > 0)


def test_variable_selects_a_subdataset(tmp_path):
    source = write_dataset(tmp_path / "a.tif", image := make_noise((2, 8, 9), "int16", 9))
    rasterio.shutil.copy(source, path := tmp_path / "a.nc", "netCDF")
    with pytest.raises(InputError, match="`variable`: Band1, Band2"):
        open_raster(path)
    values, _ = load_raster(open_raster(path, variable="Band2")).pixels
    np.testing.assert_array_equal(values[..., 0], image[1])


@pytest.mark.parametrize("content", [b"Some notes.\n", b"<html></html>", bytes(999), b"a,b\n1,2\n"])
def test_non_image_file_is_rejected(tmp_path, content):
    (path := tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.png is not an image"):
        open_raster(path)


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.95])
def test_truncated_jpeg_2000_is_rejected(tmp_path, fraction):
    path = write_dataset(
        tmp_path / "a.jp2",
        make_noise((1, 150, 200), "uint16", 9000),
        "JP2OpenJPEG",
        **LOSSLESS_OPTIONS,
    )
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"a\.jp2"):
        load_raster(open_raster(path))


@pytest.mark.parametrize("model", ["gcps", "rpcs"])
def test_control_points_and_rpc_match_gdal_tags(tmp_path, model):
    coefficients = iter(range(1, 99))
    rpc = {
        name: [next(coefficients) for _ in range(20)] if "coeff" in name else next(coefficients)
        for name in inspect.signature(RPC).parameters
    }
    points = [GroundControlPoint(row, col, 7 + col, 45 - row) for row in (0, 5) for col in (0, 6)]
    georeference = {"gcps": points, "crs": "EPSG:4326"} if model == "gcps" else {"rpcs": RPC(**rpc)}
    rasterio.open(
        source := tmp_path / "a.tif", "w", "GTiff", 6, 5, 1, dtype="uint8", **georeference
    ).close()
    rasterio.shutil.copy(source, tmp_path / "a.vrt", "VRT")
    actual, expected = (
        {code: value for code, _, _, value in open_raster(path).metadata.geo.tiff_tags}
        for path in (tmp_path / "a.vrt", source)
    )
    assert actual == expected
