"""Metadata in an input's tags or sidecar files is applied, and carried over to the output."""

import csv

import imagecodecs
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from PIL import Image
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC
from rasterio.shutil import copy as gdal_copy

import kmeans_dask as kd
from kmeans_dask.errors import InputError, OutputError
from tests.end_to_end.readers import (
    find_nearest_centers,
    open_gdal,
    read_frames,
    read_labels,
    read_zarr_values,
)
from tests.end_to_end.samples import UTM_GEOREFERENCE, make_photo, save_geotiff

GREY = make_photo(band_count=1)


def test_measurements_keep_their_values_when_dtype_is_promoted(tmp_path):
    uint8_path = save_geotiff(tmp_path / "a.tif", GREY)
    uint16_path = save_geotiff(tmp_path / "b.tif", GREY.astype("uint16"))
    summary = kd.segment([uint8_path, uint16_path], tmp_path / "out", 3)
    expected = find_nearest_centers(GREY, summary.centers)
    for name in ("a.tif", "b.tif"):
        assert np.array_equal(read_labels(tmp_path / "out" / name)[0], expected + 1)
    assert np.array_equal(summary.palette.predict(uint8_path), expected)
    with pytest.raises(InputError, match="uint16, but the palette is for 1 band of uint8"):
        kd.fit(uint8_path, 3).predict(uint16_path)


def test_scenes_with_different_scales_are_clustered_on_physical_values(tmp_path):
    stored = GREY.astype("uint16") * 10
    unshifted = save_geotiff(tmp_path / "old.tif", stored, scales=[1e-4], offsets=[0])
    shifted = save_geotiff(tmp_path / "new.tif", stored + 1000, scales=[1e-4], offsets=[-0.1])
    summary = kd.segment([unshifted, shifted], tmp_path / "out", 3, class_table=tmp_path / "t.csv")
    expected = find_nearest_centers(stored * 1e-4, summary.centers)
    for name in ("old.tif", "new.tif"):
        assert np.array_equal(read_labels(tmp_path / "out" / name)[0], expected + 1)
    with open(tmp_path / "t.csv") as file:
        means = [float(row[key]) for row in csv.DictReader(file) for key in row if "mean" in key]
    assert np.allclose(means, [stored[expected == n].mean() * 1e-4 for n in range(3)], rtol=1e-4)

    kd.quantize(shifted, tmp_path / "q.tif", palette=summary.palette)
    with open_gdal(tmp_path / "q.tif") as result:
        physical = result.read(1) * result.scales[0] + result.offsets[0]
    assert np.allclose(physical, summary.centers[expected, 0])

    kd.fit(unshifted, 3).save(tmp_path / "old.json")
    kd.segment(unshifted, tmp_path / "same.tif", palette=tmp_path / "old.json")
    kd.segment(shifted, tmp_path / "other.tif", palette=tmp_path / "old.json")
    same, other = (read_labels(tmp_path / name)[0] for name in ("same.tif", "other.tif"))
    assert np.array_equal(other, same)
    with pytest.raises(InputError, match="`per_image=True`"):
        kd.fit([shifted, save_geotiff(tmp_path / "unscaled.tif", stored)], 3)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("remote", [False, True])
def test_sidecar_files_georeference_an_image(tmp_path, request, name, remote):
    source = tmp_path / name
    gdal_copy(save_geotiff(tmp_path / "scene.tif", make_photo()), source, worldfile=name == "a.jpg")
    if remote:
        s3 = request.getfixturevalue("s3")
        for path in tmp_path.glob("a.*"):
            s3.put_object(f"in/{path.name}", path.read_bytes())
        source = f"{s3.url}/in/{name}"
    kd.segment(source, tmp_path / "out", 3)
    with open_gdal(tmp_path / "out" / "a.tif") as result:
        assert (result.crs, result.transform) == tuple(UTM_GEOREFERENCE.values())


def test_crs_without_geotiff_code_is_preserved(tmp_path):
    path = save_geotiff(tmp_path / "in.tif", GREY, crs="+proj=eqearth +lon_0=11 +datum=WGS84")
    kd.segment(path, tmp_path / "out.tif", 3)
    with open_gdal(path) as source, open_gdal(tmp_path / "out.tif") as result:
        assert (result.crs, result.transform) == (source.crs, source.transform)


def test_rpc_sidecar_is_preserved(tmp_path):
    line_den, line_num, sample_den, sample_num = np.arange(80.0).reshape(4, 20).tolist()
    model = RPC(1, 2, 3, 4, line_den, line_num, 5, 6, 7, 8, sample_den, sample_num, 9, 10, 11, 12)
    georeference = {"crs": None, "transform": None, "rpcs": model}
    path = save_geotiff(tmp_path / "in.tif", GREY, profile="GeoTIFF", **georeference)
    assert (tmp_path / "in.RPB").exists()
    kd.segment(path, tmp_path / "out.tif", 3)
    with open_gdal(tmp_path / "out.tif") as result:
        assert result.rpcs.to_dict() == model.to_dict()


def test_alpha_declared_only_in_gdal_metadata_marks_nodata(tmp_path):
    values = make_photo(band_count=4, dtype="uint16")
    values[..., 3] = np.where(GREY[..., 0] > 99, 65535, 0)
    path = save_geotiff(tmp_path / "in.tif", values)
    with open_gdal(path, "r+") as scene:
        scene.colorinterp = [ColorInterp[name] for name in ("gray", "green", "blue", "alpha")]
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["ExtraSamples"].overwrite((0, 0, 0))
    assert kd.segment(path, tmp_path / "out.tif", 3).centers.shape == (3, 3)
    assert np.array_equal(read_labels(tmp_path / "out.tif")[0] == 0, values[..., 3] == 0)


@pytest.mark.parametrize(("bands", "expected_color"), [((), "red"), ((4, 3, 2, 1), "gray")])
def test_rgb_with_extra_band_keeps_color_interpretation(tmp_path, bands, expected_color):
    path = save_geotiff(
        tmp_path / "in.tif", make_photo(band_count=4), photometric="rgb", alpha="unspecified"
    )
    kd.quantize(path, tmp_path / "out.tif", 3, bands=bands)
    with open_gdal(tmp_path / "out.tif") as result:
        assert [color.name for color in result.colorinterp[::3]] == [expected_color, "undefined"]


def test_rgb_with_extra_band_keeps_icc_profile(tmp_path):
    profile = imagecodecs.cms_profile("adobergb")
    layout = {"photometric": "rgb", "extrasamples": [0], "iccprofile": profile}
    tifffile.imwrite(tmp_path / "in.tif", make_photo(band_count=4), **layout)
    kd.quantize(tmp_path / "in.tif", tmp_path / "out.tif", 3)
    with Image.open(tmp_path / "out.tif") as result:
        assert result.info["icc_profile"] == profile


@pytest.mark.parametrize("is_ramp", [False, True])
def test_imagej_colormap_is_applied_unless_it_is_a_ramp(tmp_path, is_ramp):
    wave = np.sin(np.arange(256) / (np.c_[[20, 30, 40]] if is_ramp else np.c_[[1, 2, 3]])) ** 2
    colormap = (wave * 65535).astype("uint16")
    tifffile.imwrite(tmp_path / "in.tif", GREY[..., 0], imagej=True, colormap=colormap)
    summary = kd.segment(tmp_path / "in.tif", tmp_path / "out.tif", 3)
    values = GREY if is_ramp else colormap.T[GREY[..., 0]] >> 8
    assert summary.centers.shape[1] == values.shape[2]
    assert np.array_equal(
        read_labels(tmp_path / "out.tif")[0], find_nearest_centers(values, summary.centers) + 1
    )


def test_12_bit_image_is_scaled_to_full_range(tmp_path):
    values = (make_photo() > 128) * np.uint16(4095)
    save_geotiff(tmp_path / "in.tif", values, nbits=12, photometric="rgb", crs=None, transform=None)
    kd.quantize(tmp_path / "in.tif", tmp_path / "out.png", 8)
    assert np.array_equal(read_frames(tmp_path / "out.png")[0], (values > 0) * 65535)


def test_tiff_xmp_and_iptc_text_is_preserved(tmp_path):
    xmp = b'<r xmlns="http://purl.org/dc/elements/1.1/"><rights><li>Ann</li></rights></r>'
    iptc = b"\x1c\x02\x78\x00\x07Harbour"
    tags = [(700, "B", len(xmp), xmp, True), (33723, 7, len(iptc), iptc, True)]
    tifffile.imwrite(tmp_path / "in.tif", make_photo(), extratags=tags)
    kd.quantize(tmp_path / "in.tif", tmp_path / "out.png", 3)
    with Image.open(tmp_path / "out.png") as result:
        assert (result.text["Copyright"], result.text["Description"]) == ("Ann", "Harbour")


@pytest.mark.parametrize("message", ["is incomplete", "from a URL"])
def test_incomplete_or_remote_multifile_ome_tiff_is_rejected(tmp_path, request, message):
    planes = "".join(
        f'<TiffData FirstC="{n}" PlaneCount="1"><UUID FileName="c{n}.tif">{n}</UUID></TiffData>'
        for n in range(2)
    )
    sizes = 'SizeX="130" SizeY="90" SizeC="2" SizeZ="1" SizeT="1"'
    pixels = f'<Pixels DimensionOrder="XYCZT" Type="uint8" {sizes}>{planes}</Pixels>'
    for n in range(2):
        xml = f'<?xml version="1.0"?><OME UUID="{n}"><Image>{pixels}</Image></OME>'
        tifffile.imwrite(tmp_path / f"c{n}.tif", GREY[..., 0], description=xml, metadata=None)
    source = tmp_path / "c0.tif"
    assert kd.fit(source, 2).format.bands == 2
    if "URL" in message:
        s3 = request.getfixturevalue("s3")
        s3.put_object("c0.tif", source.read_bytes())
        source = f"{s3.url}/c0.tif"
    (tmp_path / "c1.tif").unlink()
    with pytest.raises(InputError, match=message):
        kd.fit(source, 2)


def test_stage_positions_become_pages_not_z_axis(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "in.ome.tif") as file:
        for seed in range(2):
            file.write(make_photo(seed=seed))
    kd.segment(path, output := tmp_path / "out.ome.zarr", 3)
    assert read_zarr_values(output).shape == (2, 90, 130, 1)
    assert zarr.open_group(output)["0"].metadata.dimension_names == ("page", "y", "x")
    with pytest.raises(OutputError, match=r"plain \.zarr"):
        kd.quantize(path, tmp_path / "colors.ome.zarr", 3)


def test_dataset_variables_without_crs_can_be_stacked(tmp_path):
    y, x = 3_999_995 - 10 * np.arange(90), 500_005 + 10 * np.arange(130)
    bands = dict.fromkeys(["green", "red"], (("y", "x"), GREY[..., 0]))
    xr.Dataset(bands, {"y": y, "x": x}).to_zarr(path := tmp_path / "in.zarr", consolidated=False)
    with pytest.raises(InputError, match=f"`stack=True`.* {path}/green {path}/red"):
        kd.fit(path, 3)
    kd.segment([path / "green", path / "red"], tmp_path / "out.tif", 3, stack=True)
    with open_gdal(tmp_path / "out.tif") as result:
        assert (result.crs, result.transform) == (None, UTM_GEOREFERENCE["transform"])
