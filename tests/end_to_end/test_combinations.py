"""Interactions between options."""

import csv
import json
import os

import numpy as np
import pytest
import rasterio.shutil
import tifffile
from PIL import Image

import kmeans_dask as kd
from tests.end_to_end.readers import open_gdal, open_xarray
from tests.end_to_end.samples import (
    make_photo,
    save_geotiff,
    save_image,
    save_ome_zarr,
    snapshot_directory,
)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_first_band(path):
    with open_gdal(path) as result:
        return result.read(1)


def save_stack(directory, scene, names):
    directory.mkdir()
    bands = dict(
        zip(sorted(names), np.dsplit(make_photo(band_count=len(names)), len(names)), strict=True)
    )
    return [save_geotiff(directory / f"{scene}_{name}.tif", bands[name]) for name in names]


@pytest.mark.parametrize("name", ["palette.json", "slide.ome.zarr/zarr.json", "slide.ome.zarr/t"])
def test_attach_rejects_class_table_path_that_is_an_input(tmp_path, name):
    slide = save_ome_zarr(tmp_path / "slide.ome.zarr", make_photo().transpose(2, 0, 1)[:, None])
    kd.fit(slide, 3).save(palette := tmp_path / "palette.json")
    before = snapshot_directory(tmp_path)
    with pytest.raises(kd.OutputError, match="input"):
        kd.segment(slide, attach="a", palette=palette, class_table=tmp_path / name, overwrite=True)
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("output", "name"),
    [
        ("a.tif", "a.tif"),
        ("a.zarr", "a.zarr/zarr.json"),
        ("out", "out"),
        ("out", "out/in.tif"),
        ("out", "out/manifest.csv"),
    ],
)
def test_class_table_path_must_not_collide_with_other_outputs(tmp_path, output, name):
    scene = save_geotiff(tmp_path / "in.tif", make_photo())
    with pytest.raises(kd.OutputError, match="class table"):
        kd.segment(scene, tmp_path / output, class_table=tmp_path / name, report=True)
    assert list(tmp_path.iterdir()) == [scene]


def test_vrt_sources_are_protected_and_fingerprinted(tmp_path):
    (tmp_path / "tiles").mkdir()
    tile = save_geotiff(tmp_path / "tiles" / "a.tif", make_photo())
    rasterio.shutil.copy(tile, mosaic := tmp_path / "a.vrt", driver="VRT")
    for output in tile, tile.parent:
        with pytest.raises(kd.OutputError, match="is an input"):
            kd.segment(mosaic, output, overwrite=True)
    assert np.array_equal(read_first_band(tile), make_photo()[..., 0])

    assert [kd.segment(mosaic, tmp_path / "out").done for _ in range(2)] == [1, 0]
    save_geotiff(tile, make_photo(seed=1))
    assert kd.segment(mosaic, tmp_path / "out").done == 1


def test_list_file_and_initial_palette_are_protected(tmp_path):
    image = save_image(tmp_path / "in.png", make_photo())
    (list_file := tmp_path / "list.txt").write_text("in.png")
    kd.fit(image, 4).save(initial_palette := tmp_path / "initial.png")
    with pytest.raises(kd.OutputError, match="is an input"):
        kd.segment(f"@{list_file}", tmp_path / "out", class_table=list_file, overwrite=True)
    with pytest.raises(kd.OutputError, match="is an input"):
        kd.quantize(image, initial_palette, init=initial_palette, overwrite=True)


def test_changed_world_file_updates_output_transform(tmp_path):
    save_image(tmp_path / "in" / "map.png", make_photo())
    for easting in (500, 7000):
        (tmp_path / "in" / "map.pgw").write_text(f"2\n0\n0\n-2\n{easting + 1}\n99\n")
        assert [kd.segment(tmp_path / "in", tmp_path / "out").done for _ in range(2)] == [1, 0]
        with open_gdal(tmp_path / "out" / "map.tif") as result:
            assert result.transform.c == easting
    os.rename(tmp_path / "in", tmp_path / "moved")
    assert kd.segment(tmp_path / "moved", tmp_path / "out").done == 0


def test_selected_bands_keep_values_and_band_numbers(tmp_path):
    values = make_photo(band_count=5)
    scenes = [
        save_geotiff(tmp_path / f"{dtype}.tif", values.astype(dtype)) for dtype in ("u1", "u2")
    ]
    kd.segment(scenes, tmp_path / "out", 4, bands=[4, 3, 2], class_table=tmp_path / "t.csv")
    uint8_labels, uint16_labels = (
        read_first_band(tmp_path / "out" / scene.name) for scene in scenes
    )
    assert np.array_equal(uint8_labels, uint16_labels)
    assert float(read_csv_rows(tmp_path / "t.csv")[0]["mean_4"]) == pytest.approx(
        values[uint8_labels == 1, 3].mean()
    )


def test_fit_excludes_rgb_pixels_with_one_nodata_band(tmp_path):
    values = make_photo(dtype="uint16")
    values[:30, :, 1] = 65535
    scene = save_geotiff(tmp_path / "in.tif", values, nodata=65535, photometric="rgb")
    assert np.array_equal(kd.fit(scene, 4).centers, kd.fit(values[30:], 4).centers)


def test_palette_rejects_stack_with_different_order_or_length(tmp_path):
    names = ["B02", "B03", "B8A", "B11"]
    may, june = (save_stack(tmp_path / month, month, names) for month in ("may", "june"))
    kd.fit(may, 4, stack=True, bands=[3, 2, 1]).save(palette_path := tmp_path / "palette.json")
    palette = kd.Palette.load(palette_path)
    assert np.array_equal(palette.predict(june), palette.predict(may))
    for inputs in tmp_path / "june", [*may, *june]:
        with pytest.raises(kd.InputError, match="same order"):
            kd.segment(inputs, tmp_path / "out.tif", palette=palette_path)
        with pytest.raises(kd.InputError, match="same order"):
            palette.predict(inputs)


def test_pages_with_different_scales_have_no_common_scale(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "in.ome.tif") as file:
        for size in (1, 4):
            scale = {"axes": "YX", "PhysicalSizeX": size, "PhysicalSizeY": size}
            file.write(make_photo(band_count=1)[..., 0], metadata=scale)
    kd.segment(path, tmp_path / "out.tif", 3, class_table=tmp_path / "t.csv")
    assert "area_um2" not in read_csv_rows(tmp_path / "t.csv")[0]
    with pytest.raises(kd.OutputError, match="scales"):
        kd.segment(path, tmp_path / "out.ome.zarr", 3)


def test_even_paint_orders_by_lightness_not_palette_index(tmp_path):
    (palette := tmp_path / "palette.json").write_text(json.dumps({"centers": [[201], [50]]}))
    grey = make_photo(band_count=1)[..., 0]
    kd.quantize(grey, tmp_path / "out.png", palette=palette, paint="even")
    assert np.array_equal(Image.open(tmp_path / "out.png").convert("L"), (grey > 125) * 255)


def test_per_band_scales_are_readable_by_xarray(tmp_path):
    values, scales, offsets = make_photo(band_count=2, dtype="uint16"), (0.001, 0.5), (-0.2, 149)
    scene = save_geotiff(tmp_path / "in.tif", values, scales=scales, offsets=offsets)
    kd.quantize(scene, tmp_path / "out.zarr")
    result = open_xarray(tmp_path / "out.zarr")
    physical = (result.image * result.band_scale + result.band_offset).mean(["y", "x"])
    assert np.allclose(physical, values.mean(axis=(0, 1)) * scales + offsets, rtol=1e-3)
    assert kd.segment(tmp_path / "out.zarr", tmp_path / "again.tif").done == 1


def test_standardize_is_rejected_with_fitted_palette(tmp_path):
    with pytest.raises(kd.UsageError, match="standardize"):
        kd.segment(
            make_photo(), tmp_path / "out.tif", palette=kd.fit(make_photo(), 3), standardize=True
        )
