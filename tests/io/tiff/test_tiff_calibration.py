"""Pixel sizes, value calibration, omitted tiles and sidecar georeferences of TIFF files."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile

from kmeans_dask.errors import InputError
from kmeans_dask.io.metadata import Spacing
from tests.io.rasters import make_noise, read_pixels
from tests.io.zarr_stores import open_raster

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

IMAGE = make_noise((32, 48), "uint16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def test_imagej_calibration_gives_scale_and_offset(path):
    tifffile.imwrite(path, IMAGE, imagej=True, metadata={"cf": 0, "c0": -1024.0, "c1": 0.5})
    metadata = open_raster(path).metadata
    assert (metadata.scales, metadata.offsets) == ((0.5,), (-1024,))


@pytest.mark.parametrize(
    ("code", "coefficients", "expected"),
    [
        (2, (1, 2, 3, 4), [10, 49, 313]),
        (4, (3, np.log(2)), [6, 12, 48]),
        (5, (3, 2), [3, 12, 48]),
        (6, (1 / np.log(2), 2), [1, 2, 3]),
        (7, (10, 1, 2, 4), [8, 7, 6]),
        (10, (0, 1, 3, 5), [0.75, 2, 12]),
        (21, (), np.log10([255, 127.5, 63.75])),
    ],
)
def test_non_linear_imagej_calibration_is_applied(path, code, coefficients, expected):
    metadata = {"cf": code} | {f"c{index}": value for index, value in enumerate(coefficients)}
    tifffile.imwrite(path, np.uint8([[1, 2, 4]]), imagej=True, metadata=metadata)
    raster = open_raster(path)
    assert raster.format.dtype == "float32"
    np.testing.assert_allclose(read_pixels(raster)[0].ravel(), expected, rtol=1e-6)


def test_imagej_calibration_ignores_an_inverted_display(path):
    description = "ImageJ=1.53\ncf=0\nc0=5\nc1=2\n"
    tifffile.imwrite(path, IMAGE, photometric="miniswhite", description=description, metadata=None)
    raster = open_raster(path)
    assert (raster.metadata.scales, raster.metadata.offsets) == ((2,), (5,))
    np.testing.assert_array_equal(read_pixels(raster)[0][..., 0], IMAGE)


def test_unknown_imagej_calibration_raises(path):
    tifffile.imwrite(path, IMAGE, imagej=True, metadata={"cf": 99, "c0": 1.0})
    with pytest.raises(InputError, match="calibration function 99"):
        open_raster(path)


def test_qptiff_gives_pixel_size_and_channel_names(path):
    options = {"software": "PerkinElmer-QPI", "resolution": (20_000, 20_000), "resolutionunit": 3}
    with tifffile.TiffWriter(path) as writer:
        for name in ("DAPI", "CD8"):
            description = f"<Description><Name>{name}</Name></Description>"
            writer.write(IMAGE, description=description, metadata=None, **options)
    metadata = open_raster(path).metadata
    assert metadata.spacing == dict.fromkeys("yx", Spacing(0.5, "micrometer"))
    assert metadata.band_names == ("DAPI", "CD8")


@pytest.mark.parametrize(
    ("dpi", "expected"), [(9600, None), (101_600, Spacing(0.25, "micrometer"))]
)
def test_only_a_microscope_resolution_is_a_pixel_size(path, dpi, expected):
    tifffile.imwrite(path, IMAGE, resolution=(dpi, dpi), resolutionunit="inch")
    assert open_raster(path).metadata.spacing.get("x") == expected


@pytest.mark.parametrize("channel_count", [1, 2])
def test_omitted_slide_tile_is_nodata(path, channel_count):
    tiles = [np.ones((16, 16), "u2")] * (6 * channel_count)
    tiles[-2] = None
    options = {"tile": (16, 16), "compression": "zlib", "metadata": {"axes": "CYX"}, "ome": True}
    tifffile.imwrite(path, iter(tiles), shape=(channel_count, 30, 45), dtype="u2", **options)
    expected = np.ones((30, 45), bool)
    expected[16:, 16:32] = False
    np.testing.assert_array_equal(read_pixels(open_raster(path))[1], expected)


@pytest.mark.parametrize("is_vrt", [False, True])
def test_control_points_keep_their_own_crs(path, is_vrt):
    tifffile.imwrite(path, IMAGE)
    point = '<GCP Pixel="1" Line="2" X="15" Y="36"/>'
    georeference = f'<SRS>EPSG:32633</SRS><GCPList Projection="EPSG:4326">{point}</GCPList>'
    if is_vrt:
        rasterio.shutil.copy(path, path := path.with_suffix(".vrt"), "VRT")
        path.write_text(path.read_text().replace("<VRTRasterBand", f"{georeference}<VRTRasterBand"))
    else:
        path.with_suffix(".tif.aux.xml").write_text(f"<PAMDataset>{georeference}</PAMDataset>")
    assert open_raster(path).metadata.geo.epsg == 4326


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".tfw", "10\n0\n0\n-10\n"),
        (".tfw", "10\n0\n0\n-10\nnan\n5\n"),
        (".tfw", "0\n0\n0\n0\n5\n5\n"),
        (".tif.aux.xml", "<PAMDataset><GeoTransform>0, 1"),
        (".tif.aux.xml", "<PAMDataset><SRS>PROJCS[</SRS></PAMDataset>"),
        (".RPB", "lineOffset = 5;"),
    ],
)
def test_malformed_sidecar_raises(path, suffix, content):
    tifffile.imwrite(path, IMAGE)
    path.with_suffix(suffix).write_text(content)
    with pytest.raises(InputError, match=f"a{suffix} is malformed"):
        open_raster(path)


def test_incomplete_transformation_tag_raises(path):
    tifffile.imwrite(path, IMAGE, extratags=[(34264, "d", 6, (10, 0, 0, 5, 0, -10), True)])
    with pytest.raises(InputError, match="ModelTransformation has the invalid value"):
        open_raster(path)
