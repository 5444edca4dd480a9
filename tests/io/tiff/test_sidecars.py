"""No-data values, masks and georeferences in sidecar files, compared with GDAL."""

import importlib.util

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.errors import InputError
from kmeans_dask.io.readers import load_raster, open_image
from kmeans_dask.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PIXELS = np.random.default_rng(0).integers(0, 4, (16, 24, 3), np.uint8)
TRANSFORM = rasterio.Affine(10, 0, 100, 0, -10, 200)
MAPINFO_TABLE = """!table
!version 300

Definition Table
  File "a.tif"
  Type "RASTER"
  (100,200) (0,0) Label "1",
  (340,200) (24,0) Label "2",
  (100,40) (0,16) Label "3"
  CoordSys Earth Projection 8, 104, "m", 15, 0, 0.9996, 500000, 0
"""


def load_image(path, **options):
    return load_raster(open_image(str(path), Settings(**options), "segment")[0])


def write_aux_xml(path, content):
    path.with_name(f"{path.name}.aux.xml").write_text(f"<PAMDataset>{content}</PAMDataset>")


def format_band_nodata(values):
    return "".join(
        f'<PAMRasterBand band="{band}"><NoDataValue>{value}</NoDataValue></PAMRasterBand>'
        for band, value in values.items()
    )


def assert_mask_matches_gdal(path):
    with rasterio.open(path) as dataset:
        expected = dataset.read_masks().all(axis=0)
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(load_image(path).pixels.valid, expected)


@pytest.mark.parametrize("suffix", ["tif", "png", "bmp", "ppm", "webp"])
@pytest.mark.parametrize("values", [{1: 0, 2: 1, 3: 2}, {2: 1}, {1: 3, 2: 3, 3: 3}])
def test_each_band_has_its_own_nodata_value(tmp_path, suffix, values):
    Image.fromarray(PIXELS).save(path := tmp_path / f"a.{suffix}", lossless=True)
    write_aux_xml(path, format_band_nodata(values))
    assert_mask_matches_gdal(path)
    np.testing.assert_array_equal(
        load_image(path, bands=[2]).pixels.valid, PIXELS[..., 1] != values[2]
    )


def test_band_nodata_values_reach_the_output_of_a_stack(tmp_path):
    paths = [tmp_path / "a.tif", tmp_path / "b.tif"]
    for path in paths:
        Image.fromarray(PIXELS).save(path)
    write_aux_xml(paths[0], format_band_nodata({2: 1}))
    kd.segment(paths, tmp_path / "out.tif", 2, stack=True)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        np.testing.assert_array_equal(dataset.read(1) == 0, PIXELS[..., 1] == 1)


@pytest.mark.parametrize("suffix", ["tif", "png", "bmp"])
def test_nodata_value_of_an_indexed_image_is_an_index(tmp_path, suffix):
    image = Image.fromarray(PIXELS[..., 0])
    image.putpalette([200, 1, 1, 9, 200, 9, 1, 1, 200, 1, 1, 1])
    image.save(path := tmp_path / f"a.{suffix}")
    write_aux_xml(path, format_band_nodata({1: 1}))
    assert_mask_matches_gdal(path)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_nodata_color_masks_only_pixels_of_that_color(tmp_path, suffix):
    Image.fromarray(PIXELS).save(path := tmp_path / f"a.{suffix}")
    write_aux_xml(path, '<Metadata><MDI key="NODATA_VALUES">1 2 3</MDI></Metadata>')
    assert_mask_matches_gdal(path)


@pytest.mark.parametrize(("suffix", "driver"), [("jpg", "JPEG"), ("png", "PNG")])
def test_mask_of_a_picture_that_gdal_wrote(tmp_path, suffix, driver):
    profile = ("GTiff", 24, 16, 3, "EPSG:32633", TRANSFORM, "uint8")
    with rasterio.open(tmp_path / "source.tif", "w", *profile) as dataset:
        dataset.write(np.moveaxis(PIXELS, 2, 0))
        dataset.write_mask(PIXELS[..., 0] > 0)
    rasterio.shutil.copy(tmp_path / "source.tif", path := tmp_path / f"a.{suffix}", driver)
    assert_mask_matches_gdal(path)
    assert load_image(path).metadata.geo.transform == TRANSFORM[:6]


@pytest.mark.parametrize(
    ("name", "sidecar_name"), [("a.TIF", "a.TIFW"), ("a.JPG", "a.jpgw"), ("a.PNG", "a.WLD")]
)
def test_world_file_of_an_upper_case_name(tmp_path, name, sidecar_name):
    Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / sidecar_name).write_text("10\n0\n0\n-10\n105\n195\n")
    assert load_image(tmp_path / name).metadata.geo.transform == TRANSFORM[:6]


def test_mapinfo_table_gives_the_georeference_or_fails(tmp_path, monkeypatch):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.tif")
    (tmp_path / "a.tab").write_text("name\tarea\n")
    assert load_image(path).metadata.geo is None
    (tmp_path / "a.tab").write_text('Type "RASTER"\n')
    with pytest.raises(InputError, match=r"a\.tab\. GDAL cannot interpret it"):
        load_image(path)
    (tmp_path / "a.tab").write_text(MAPINFO_TABLE)
    kd.segment(path, tmp_path / "out.tif", 2)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert (dataset.transform, dataset.crs.to_epsg()) == (TRANSFORM, 32633)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"install kmeans-dask\[gdal\]"):
        load_image(path)


def test_arcgis_control_points_reach_the_output(tmp_path):
    def format_numbers(*numbers):
        return "".join(f"<Double>{number}</Double>" for number in numbers)

    Image.fromarray(PIXELS).save(path := tmp_path / "a.tif", dpi=(1, 1))
    write_aux_xml(
        path,
        '<Metadata domain="xml:ESRI" format="xml"><GeodataXform><SpatialReference>'
        f"<WKT>{rasterio.CRS.from_epsg(32633).to_wkt()}</WKT></SpatialReference>"
        f"<SourceGCPs>{format_numbers(0, 0, 24, 0, 0, 16)}</SourceGCPs>"
        f"<TargetGCPs>{format_numbers(100, 40, 340, 40, 100, 200)}</TargetGCPs>"
        "</GeodataXform></Metadata>",
    )
    kd.segment(path, tmp_path / "out.tif", 2)
    with rasterio.open(path) as source, rasterio.open(tmp_path / "out.tif") as output:
        expected, actual = (
            [(point.row, point.col, point.x, point.y) for point in dataset.gcps[0]]
            for dataset in (source, output)
        )
        assert (actual, len(actual), output.gcps[1].to_epsg()) == (expected, 3, 32633)
