"""A legend names, colours and merges classes, and its names reach other programs."""

import html
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyproj
import pytest
import zarr
from rasterio.transform import Affine

import kmeans_dask as kd
from kmeans_dask.core.labeling.legend import Legend
from kmeans_dask.io.palettes.legend_file import load_legend
from tests.end_to_end.readers import OUTPUT_FORMATS, open_gdal, open_xarray, read_labels
from tests.end_to_end.samples import make_photo, save_geotiff, save_image, save_ome_zarr

NAMES = ['=Forêt <b>&"x"', "open water", "soil"]
LEGEND_TEXT = (
    'class,name,color\n4,"=Forêt <b>&""x""",#008000\n1,open water,blue\n'
    '2,"=Forêt <b>&""x""",\n3,soil,\n'
)
MERGED_CLASSES = np.array([0, 2, 1, 3, 1])


@pytest.fixture
def legend(tmp_path):
    (path := tmp_path / "legend.csv").write_text(LEGEND_TEXT)
    return path


@pytest.fixture
def scene(tmp_path):
    values = make_photo()
    values[:20, :30] = 0
    return save_geotiff(tmp_path / "in.tif", values, nodata=0)


@pytest.mark.parametrize("suffix", OUTPUT_FORMATS)
def test_classes_merge_in_order_of_first_appearance(tmp_path, scene, legend, suffix):
    kd.segment(scene, tmp_path / "plain.tif", 4)
    summary = kd.segment(scene, output := tmp_path / f"out.{suffix}", 4, legend=legend)
    expected = MERGED_CLASSES[read_labels(tmp_path / "plain.tif")]
    assert np.array_equal(read_labels(output), expected)
    assert summary.counts.tolist() == np.bincount(expected.ravel())[1:].tolist()
    assert summary.to_dict()["class_names"] == NAMES


def test_majority_filter_counts_merged_classes(tmp_path, legend):
    # In the centre window, class 1 has 4 pixels, and the merged classes 2 and 4 have 5.
    values = np.array([[0, 0, 0], [80, 0, 80], [240, 240, 80]], np.uint8)
    palette = [[0], [80], [160], [240]]
    kd.segment(values, tmp_path / "out.png", palette=palette, legend=legend, majority=3)
    assert read_labels(tmp_path / "out.png")[0][1, 1] == 1


def test_gdal_reads_names_and_colors(tmp_path, scene, legend):
    import rasterio.shutil

    def read_band_description():
        rasterio.shutil.copy(output, tmp_path / "copy.vrt", driver="VRT")
        return ElementTree.parse(tmp_path / "copy.vrt").find("VRTRasterBand")

    kd.segment(scene, output := tmp_path / "out.tif", 4, legend=legend)
    assert [item.text for item in read_band_description().iter("Category")] == [None, *NAMES]
    (tmp_path / "out.tif.aux.xml").unlink()
    assert [row[1].text for row in read_band_description().iter("Row")] == NAMES
    with open_gdal(output) as dataset:
        assert [dataset.colormap(1)[index][:3] for index in (1, 2)] == [(0, 128, 0), (0, 0, 255)]
        assert dataset.tags(1)["flag_meanings"].split() == [n.replace(" ", "_") for n in NAMES]


def test_xarray_and_ome_zarr_have_the_names(tmp_path, legend):
    slide = save_ome_zarr(tmp_path / "in.ome.zarr", make_photo().transpose(2, 0, 1)[:, None])
    kd.segment(slide, tmp_path / "out.zarr", 4, legend=legend)
    attributes = open_xarray(tmp_path / "out.zarr").labels.attrs
    assert (attributes["class_names"], attributes["flag_values"]) == (NAMES, [1, 2, 3])
    assert attributes["flag_meanings"].split()[1:] == ["open_water", "soil"]
    kd.segment(slide, tmp_path / "out.ome.zarr", 4, legend=legend)
    kd.segment(slide, n_clusters=4, attach="tissue", legend=legend)
    for path in (tmp_path / "out.ome.zarr", slide / "labels" / "tissue"):
        image_label = zarr.open_group(path, mode="r").attrs["ome"]["image-label"]
        assert [(item["label-value"], item["name"]) for item in image_label["properties"]] == [
            *enumerate(NAMES, 1)
        ]
        assert image_label["colors"][1]["rgba"] == [0, 0, 255, 255]


def test_names_stay_text_in_tables_and_report(tmp_path, scene, legend):
    tables = {name: tmp_path / f"{name}.csv" for name in ("class_table", "image_table")}
    summary = kd.segment(scene, tmp_path / "out.tif", 4, legend=legend, report=True, **tables)
    for table in map(pd.read_csv, tables.values()):
        assert table.name.tolist() == [f"'{NAMES[0]}", *NAMES[1:]]
        assert table.color.tolist()[:2] == ["#008000", "#0000ff"]
        assert table.pixels.tolist() == summary.counts.tolist()
    page = (tmp_path / "report.html").read_text()
    assert NAMES[0] not in page
    assert f"<td>{NAMES[0]}</td><td>{summary.counts[0]:,}</td>" in html.unescape(page)
    assert page.count("data:image/webp") == 2
    assert not any(text in page for text in ("PSNR", "Size reduction", "Size increase"))


def test_results_are_keyed_on_the_content_of_the_legend(tmp_path, scene, legend):
    kd.segment(scene, output := tmp_path / "out.tif", 4, legend=legend)
    (copy := tmp_path / "copy.csv").write_text(LEGEND_TEXT, "utf-8-sig", newline="\r\n")
    assert kd.segment(scene, output, 4, legend=copy).done == 0
    legend.write_text(LEGEND_TEXT.replace("soil", "sand"))
    with pytest.raises(kd.OutputError, match="legend was"):
        kd.segment(scene, output, 4, legend=legend)
    with pytest.raises(kd.OutputError, match="is an input"):
        kd.segment(scene, output, 4, legend=legend, image_table=legend, overwrite=True)
    kd.segment(scene, output, 4, overwrite=True)
    assert not (tmp_path / "out.tif.aux.xml").exists()


def test_per_image_legend_allows_an_image_with_fewer_values(tmp_path, legend):
    save_image(tmp_path / "in" / "a.png", make_photo())
    save_image(tmp_path / "in" / "flat.png", np.zeros((4, 5), np.uint8))
    options = {"per_image": True, "legend": legend, "image_table": tmp_path / "t.csv"}
    kd.segment(tmp_path / "in", tmp_path / "out", 4, report=True, **options)
    assert pd.read_csv(tmp_path / "t.csv").pixels.tolist()[3:] == [0, 20, 0]


def test_legend_applies_to_each_index_of_per_axis(tmp_path, legend):
    import xarray as xr

    values = np.array([[[0, 50, 100, 150]], [[0, 0, 9, 9]]], np.uint8)
    series = xr.DataArray(values, dims=("t", "y", "x"))
    options = {"per_axis": "t", "legend": legend, "image_table": tmp_path / "t.csv"}
    kd.segment(series, tmp_path / "out.zarr", 4, **options)
    labels = open_xarray(tmp_path / "out.zarr").labels.values
    assert labels.tolist() == [[[2, 1, 3, 1]], [[2, 2, 1, 1]]]
    assert pd.read_csv(tmp_path / "t.csv").pixels.tolist() == [2, 1, 1, 2, 2, 0]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffclass,name,color\r\n1,a b,#ff0000\r\n2,a b,\r\n",
        "Land cover;;\n\nName;Colour;Class;Note\na b;FF0000;1,0;x\n;;;\na\xa0b ;;2\n",
        'class\t name\tcolor\r01\t"a b"\tred\r2\ta b\tblue',
    ],
)
def test_legend_is_read_as_people_save_it(tmp_path, text):
    (path := tmp_path / "legend.csv").write_bytes(text.encode())
    assert load_legend(str(path), 2) == Legend((0, 0), ("a b",), ((255, 0, 0),))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1,a,red\n2,b,blue", "no header"),
        (b"class,name\n1,a", "no row for 2"),
        (b"class,name\n1,a\n3,b", "line 3: the class is '3'"),
        (b"class,name\n1,a\n1,b", "an earlier line names it 'a'"),
        (b"class,name\n1,\n2,b", "line 2: the name is empty"),
        (b"class,name,color\n1,a,#12345\n2,b,", "line 2: the color is '#12345'"),
        (b"class,name\n1,a, b\n2,b", "3 cells in line 2"),
        (b"class,name\n1,for\xeat\n2,b", "not UTF-8"),
        (None, "cannot be read"),
    ],
)
def test_invalid_legend_names_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "legend.csv").write_bytes(content)
    with pytest.raises(kd.UsageError, match=message):
        kd.segment(make_photo(), tmp_path / "out.png", 2, legend=tmp_path / "legend.csv")


def test_report_previews_a_large_map_whole_from_its_pyramid(tmp_path, monkeypatch):
    monkeypatch.setattr("kmeans_dask.batch.reports.html_report._MAX_OVERVIEW_PIXELS", 100_000)
    monkeypatch.setattr("kmeans_dask.batch.reports.thumbnail.MAX_SOURCE_PIXELS", 100_000)
    slide = save_ome_zarr(
        tmp_path / "in.ome.zarr", make_photo(600, 200).transpose(2, 0, 1)[:, None]
    )
    kd.segment(slide, tmp_path / "out.ome.zarr", 3, report=True)
    page = (tmp_path / "report.html").read_text()
    assert page.count("data:image/webp") == 2
    assert "cropped" not in page


def test_tables_describe_the_merged_map_after_min_size(tmp_path, legend):
    grid = {"crs": "EPSG:4326", "transform": Affine(1e-4, 0, 10, 0, -1e-4, 60)}
    scene = save_geotiff(tmp_path / "in.tif", make_photo(), **grid)
    options = {"legend": legend, "min_size": 40, "chunk_size": 32}
    kd.segment(scene, tmp_path / "out.tif", 4, image_table=tmp_path / "t.csv", **options)
    table = pd.read_csv(tmp_path / "t.csv")
    assert (
        table.pixels.tolist() == np.bincount(read_labels(tmp_path / "out.tif").ravel())[1:].tolist()
    )
    pixel_area = abs(
        pyproj.Geod(ellps="WGS84").polygon_area_perimeter(
            [0, 1e-4, 1e-4, 0], [60, 60, 59.9999, 59.9999]
        )[0]
    )
    assert table.area_m2.tolist() == pytest.approx(table.pixels * pixel_area, rel=3e-4)
