"""Bands are interpreted by their scales, names, quality flags and alpha tags."""

import csv
import json
from pathlib import Path

import dask.array
import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.batch.state.fingerprint import compute_settings_fingerprint
from kmeans_dask.cli import main
from kmeans_dask.settings import Settings

SHAPE = (24, 36)
ROWS, COLUMNS = np.indices(SHAPE)
IS_TOP, IS_LEFT = ROWS < 12, COLUMNS < 18


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_scene(path, bands, dtype="uint16", driver="GTiff", profile=None, **attributes):
    bands = np.asarray(bands, dtype)
    grid = ("EPSG:32633", rasterio.Affine(10, 0, 0, 0, -10, 6000))
    with rasterio.open(
        path, "w", driver, *bands.shape[::-1], *grid, dtype, **(profile or {})
    ) as dataset:
        dataset.write(bands)
        for name, value in attributes.items():
            setattr(dataset, name, value)
    return path


def make_bands(band_count, max_value=3000):
    return np.random.default_rng(0).integers(1, max_value, (band_count, *SHAPE))


def read_labels(path):
    return tifffile.imread(path)


def find_nearest(bands, centers):
    """Return the index of the nearest centre, by brute force."""
    return ((np.moveaxis(bands, 0, -1)[..., None, :] - centers) ** 2).sum(axis=-1).argmin(axis=-1)


@pytest.mark.parametrize("strategy", ["histogram", "blockwise"])
def test_classes_are_physical_and_independent_of_other_scenes(strategy):
    # The first band varies more in stored units, and the second in physical units.
    bands = np.stack([IS_TOP * 2000 + 5, IS_LEFT * 20 + 5])
    write_scene("a.tif", bands, scales=[1e-4, 0.1])
    write_scene("b.tif", bands + 1000, scales=[1e-4, 0.1], offsets=[-0.1, -100])
    kd.segment("a.tif", "alone.tif", 2, strategy=strategy)
    kd.segment(["a.tif", "b.tif"], "shared", 2, strategy=strategy)
    for path in "alone.tif", "shared/a.tif", "shared/b.tif":
        assert_array_equal(read_labels(path), IS_LEFT + 1)


@pytest.mark.parametrize("scales", [[1e-4] * 3, [1e-4, 5e-4, 2e-4]])
def test_palette_applies_to_other_scales_and_decoded_arrays(scales):
    bands, factors = make_bands(3), np.reshape(scales, (3, 1, 1))
    palette = kd.fit(write_scene("a.tif", bands, scales=scales, offsets=[0.1] * 3), 5)
    # Some physical values are outside the range that the palette's uint16 can store.
    write_scene("b.tif", bands, scales=[2 * scale for scale in scales], offsets=[-0.1] * 3)
    physical = bands * 2 * factors - 0.1
    expected = find_nearest(physical, palette.centers * scales + 0.1)
    array = np.moveaxis(physical, 0, -1)
    labeled_array = xr.DataArray(physical, dims=("band", "y", "x"))
    for image in "b.tif", array, array.astype("f4"), dask.array.from_array(array, 9), labeled_array:
        assert_array_equal(palette.predict(image), expected)
    kd.segment("b.tif", "labels.tif", palette=palette)
    assert_array_equal(read_labels("labels.tif"), expected + 1)
    kd.quantize("b.tif", "values.tif", palette=palette)
    with rasterio.open("values.tif") as dataset:
        values = np.moveaxis(dataset.read(), 0, -1) * dataset.scales + dataset.offsets
    assert_allclose(values, (palette.centers * scales + 0.1)[expected], rtol=1e-6)
    assert_array_equal(palette.predict(np.moveaxis(bands, 0, -1)), palette.predict("a.tif"))


def test_named_bands_are_matched_by_name():
    bands, names = make_bands(4), np.array(["red", "nir", "swir", "qa"])
    write_scene("a.tif", bands[:3], descriptions=names[:3], scales=[1, 2, 3])
    write_scene("b.tif", bands[[2, 0, 1]], descriptions=["SWIR", "Red", "NIR"], scales=[3, 1, 2])
    write_scene("c.tif", bands[::-1], descriptions=names[::-1], scales=[1, 3, 2, 1])
    kd.segment(["a.tif", "b.tif"], "out", 6, class_table="t.csv").palette.save("palette.json")
    expected = read_labels("out/a.tif")
    assert_array_equal(read_labels("out/b.tif"), expected)
    kd.segment("c.tif", "c_labels.tif", palette="palette.json")
    assert_array_equal(read_labels("c_labels.tif"), expected)
    array = xr.DataArray(bands[::-1], {"band": names[::-1]}, ("band", "y", "x"))
    assert_array_equal(kd.Palette.load("palette.json").predict(array), expected - 1)


def test_missing_band_name_is_refused_until_bands_are_selected():
    bands = make_bands(2)
    palette = kd.fit(write_scene("a.tif", bands, descriptions=["red", "nir"]), 4)
    write_scene("b.tif", bands, descriptions=["B04", "B08"])
    with pytest.raises(kd.InputError, match="has the bands B04, B08, without the palette's red"):
        palette.predict("b.tif")
    assert_array_equal(palette.predict("b.tif", bands="1-2"), palette.predict("a.tif"))
    summary = kd.segment(["a.tif", "b.tif"], "refused", 4)
    assert [Path(path).name for path in summary.failures] == ["b.tif"]
    assert kd.segment(["a.tif", "b.tif"], "selected", 4, bands="1-2").done == 2


def test_stored_band_numbers_do_not_select_another_named_band():
    bands = make_bands(2)
    palette = kd.fit(write_scene("a.tif", bands, descriptions=["DAPI", "CD3"]), 4, bands=[2])
    with pytest.raises(kd.InputError, match="without the palette's CD3"):
        palette.predict(write_scene("b.tif", bands[::-1], descriptions=["CD3", "DAPI"]))


@pytest.mark.parametrize("names", [["Band 1", "Band 2"], ["", ""], ["red", ""]])
def test_bands_without_identifying_names_are_matched_by_position(names):
    palette = kd.fit(write_scene("a.tif", make_bands(2), descriptions=["red", "nir"]), 4)
    write_scene("b.tif", make_bands(2), descriptions=names)
    assert_array_equal(palette.predict("b.tif"), palette.predict("a.tif"))


@pytest.mark.parametrize(
    ("bands", "expected"),
    [
        ("4,3,2", (4, 3, 2)),
        ("4 3 2", (4, 3, 2)),
        ("1-3, 7-8", (1, 2, 3, 7, 8)),
        ("CD3,Red edge,2024-06,2", ("CD3", "Red edge", "2024-06", 2)),
        (["1-2", "a,b", 5], (1, 2, "a,b", 5)),
        (3, (3,)),
    ],
)
def test_bands_option_is_parsed(bands, expected):
    assert Settings.from_mapping({"bands": bands}).bands == expected


@pytest.mark.parametrize("bands", ["", "0-3", "-1", [0], [1.5], [""]])
def test_invalid_bands_option_is_refused(bands):
    with pytest.raises(kd.UsageError, match="`bands`"):
        Settings.from_mapping({"bands": bands})


def test_fingerprint_of_band_numbers_is_that_of_version_1_ledgers():
    settings = Settings.from_mapping({"bands": "2-4"})
    assert compute_settings_fingerprint("fit", settings) == {"command": "fit", "bands": "2,3,4"}


def test_band_names_on_the_command_line_are_stored_in_the_palette():
    bands = make_bands(3)
    write_scene("a.tif", bands, descriptions=["DAPI", "CD3", "CD4"])
    write_scene("b.tif", bands[::-1], descriptions=["CD4", "CD3", "DAPI"])
    result = CliRunner().invoke(main, ["fit", "a.tif", "-o", "p.json", "--bands", "cd4,CD3"])
    assert result.exit_code == 0, result.output
    palette = kd.Palette.load("p.json")
    assert_array_equal(palette.predict("b.tif"), find_nearest(bands[[2, 1]], palette.centers))
    with pytest.raises(kd.InputError, match=r"no band named 'CD8'\. Its bands are DAPI, CD3, CD4"):
        kd.fit("a.tif", bands="CD8")


@pytest.mark.parametrize(("names", "version"), [(["", ""], 1), (["red", "nir"], 2)])
def test_palette_has_the_earliest_sufficient_version(names, version):
    scene = write_scene("a.tif", make_bands(2), descriptions=names, scales=[1, 2])
    kd.fit(scene, 2, bands="1-2").save("p.json")
    document = json.loads(Path("p.json").read_text())
    assert document["version"] == version
    assert ("band_names" in document["format"]) == (version == 2)


def write_envi(name, bands, flags):
    write_scene(f"{name}.bsq", bands, driver="ENVI")
    with open(f"{name}.hdr", "a") as header:
        header.write(f"bbl = {{{flags}}}\n")
    Path(f"{name}.bsq.aux.xml").unlink(missing_ok=True)
    return f"{name}.bsq"


def test_bad_bands_are_left_out_unless_selected():
    bands = make_bands(5)
    summary = kd.segment(write_envi("a", bands, "1, 0, 0.0,\n 1, 1.0"), "out.tif", 4)
    expected = find_nearest(bands[[0, 3, 4]], summary.centers)
    assert_array_equal(read_labels("out.tif"), expected + 1)
    assert "marks as bad: 2-3." in str(summary)
    assert_array_equal(summary.palette.predict(np.moveaxis(bands, 0, -1)), expected)
    assert_array_equal(summary.palette.predict(write_envi("b", bands, "1,0,1,1,1")), expected)
    with pytest.raises(kd.InputError, match="without the palette's Band 4"):
        summary.palette.predict(write_envi("c", bands, "1,0,1,0,1"))
    assert kd.fit("a.bsq", 4, bands="1-5").centers.shape == (4, 5)
    version_1_palette = kd.fit(np.moveaxis(bands, 0, -1).astype("uint16"), 4, channel_axis=-1)
    kd.segment("a.bsq", "all.tif", palette=version_1_palette)
    assert_array_equal(read_labels("all.tif"), find_nearest(bands, version_1_palette.centers) + 1)


@pytest.mark.parametrize(("dtype", "nodata"), [("float32", np.nan), ("int16", -9999)])
def test_empty_band_is_named(dtype, nodata):
    bands, names = make_bands(5).astype(dtype), list("abcde")
    palette = kd.fit(write_scene("full.tif", bands, dtype, descriptions=names), 3)
    bands[3] = nodata
    write_scene("a.tif", bands, dtype, descriptions=names, nodata=nodata)
    with pytest.raises(kd.InputError, match=r"band 4 \(d\) is empty.*`bands=1-3,5`"):
        kd.segment("a.tif", "out.tif", 3)
    with pytest.raises(kd.InputError, match=r"band 4 \(d\) is empty.*`bands=5`"):
        kd.fit("a.tif", 3, bands=[5, 4])
    text = str(kd.segment("a.tif", "applied.tif", palette=palette))
    assert "band 4 (d) is empty" in text
    assert "100.0% without data" in text


def test_summary_gives_the_share_without_data():
    write_scene("a.tif", make_bands(2) * (IS_TOP | IS_LEFT), nodata=0)
    assert "25.0% without data" in str(kd.segment("a.tif", "out.tif", 2))


def test_infrared_tagged_as_alpha_is_refused_or_used():
    bands, profile = make_bands(4, 250), {"photometric": "RGB", "alpha": "YES"}
    bands[3, :2] = 0
    write_scene("a.tif", bands, "uint8", profile=profile)
    with pytest.raises(kd.InputError, match=r"tags band 4 as alpha.*`bands=1-4`"):
        kd.segment("a.tif", "refused.tif", 4)
    for index, options in enumerate([{"bands": "1-4"}, {"stack": True}]):
        summary = kd.segment("a.tif", f"{index}.tif", 4, **options)
        assert_array_equal(read_labels(f"{index}.tif"), find_nearest(bands, summary.centers) + 1)
    assert kd.segment("a.tif", "masked.tif", 4, bands="1-3").valid_pixels == bands[3, 2:].size


def test_alpha_of_a_mosaic_is_a_mask():
    bands = make_bands(4, 250)
    bands[3] = np.clip((COLUMNS - 15) * 90, 0, 255)  # A feathered edge.
    write_scene("a.tif", bands, "uint8", profile={"photometric": "RGB", "alpha": "YES"})
    summary = kd.segment("a.tif", "out.tif", 4)
    expected = (find_nearest(bands[:3], summary.centers) + 1) * (bands[3] > 0)
    assert_array_equal(read_labels("out.tif"), expected)


def test_segment_ignores_constant_opacity_of_a_palette_and_refuses_other_opacity():
    bands = make_bands(4, 250).astype("uint8")
    Image.fromarray(np.dstack(bands)).save("translucent.png")
    Image.fromarray(np.dstack([*bands[:3], np.full(SHAPE, 255, "uint8")])).save("opaque.png")
    palette = kd.fit("opaque.png", 4)
    kd.segment("translucent.png", "out.tif", palette=palette)
    assert_array_equal(read_labels("out.tif"), find_nearest(bands[:3], palette.centers[:, :3]) + 1)
    with pytest.raises(kd.InputError, match="differ in opacity"):
        kd.segment("translucent.png", "refused.tif", palette=kd.fit("translucent.png", 4))
    summary = kd.segment("translucent.png", "listed.tif", 4, bands="1-4")
    assert_array_equal(read_labels("listed.tif"), find_nearest(bands, summary.centers) + 1)


def test_area_of_a_stack_is_the_mean_over_its_planes():
    stack = np.stack([COLUMNS < 9, COLUMNS < 15, COLUMNS < 12]).astype("uint16")
    metadata = {"axes": "TYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite("a.ome.tif", stack, metadata=metadata, photometric="minisblack")
    kd.segment("a.ome.tif", "out.ome.tif", 2, class_table="table.csv")
    rows = csv.DictReader(Path("table.csv").read_text().splitlines())
    assert [float(row["area_um2_per_plane"]) for row in rows] == pytest.approx([144, 72])
