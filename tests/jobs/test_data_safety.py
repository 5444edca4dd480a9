"""Reruns and `overwrite` delete only what they will rewrite, and leave no stale output."""

import csv
import os
import shutil

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

import kmeans_dask as kd
from tests.io.zarr_stores import write_ome_zarr
from tests.jobs.harness import (
    SimulatedInterrupt,
    get_done_and_skipped,
    make_interrupting_callback,
    make_photos,
    read_output_files,
)


@pytest.fixture
def inputs(tmp_path):
    return make_photos(tmp_path, 4) / "roll0"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def run_interrupted_job(*arguments, **settings):
    with pytest.raises(SimulatedInterrupt):
        kd.quantize(
            *arguments, workers=1, progress=make_interrupting_callback("Writing"), **settings
        )


def test_originals_in_the_output_directory_neither_conflict_nor_change(inputs, output_directory):
    output_directory.mkdir()
    for path in inputs.iterdir():
        Image.open(path).save(output_directory / f"{path.stem}.tif")
    originals = read_output_files(output_directory)
    run_interrupted_job(inputs, output_directory)
    assert get_done_and_skipped(kd.quantize(inputs, output_directory, 8, overwrite=True)) == (4, 0)
    assert read_output_files(output_directory).items() > originals.items()


def test_user_file_at_a_path_with_a_write_intent_is_not_replaced(inputs, output_directory):
    run_interrupted_job(inputs, output_directory)
    Image.new("RGB", (9, 9)).save(output_directory / "003.png")
    with pytest.raises(kd.OutputError, match=r"003\.png exists"):
        kd.quantize(inputs, output_directory)


def test_overwriting_one_input_preserves_the_other_outputs(inputs, output_directory):
    kd.quantize(inputs, output_directory, per_image=True)
    files_before = read_output_files(output_directory)
    assert (
        kd.quantize(inputs / "000.png", output_directory, per_image=True, overwrite=True).done == 1
    )
    with pytest.raises(kd.OutputError, match="3 outputs without an input"):
        kd.quantize(inputs / "000.png", output_directory, 4, per_image=True, overwrite=True)
    assert read_output_files(output_directory) == files_before


@pytest.mark.parametrize("invalid_options", [{"bands": [7]}, {"paint": "even"}])
def test_settings_invalid_for_all_inputs_delete_nothing(inputs, output_directory, invalid_options):
    kd.quantize(inputs, output_directory, per_image=True)
    files_before = read_output_files(output_directory)
    with pytest.raises(kd.InputError):
        kd.quantize(inputs, output_directory, per_image=True, overwrite=True, **invalid_options)
    assert read_output_files(output_directory) == files_before


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_output_skipped_as_larger_replaces_nothing(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    Image.fromarray(noise).save(source := tmp_path / "small.jpg", quality=5)
    (user_file := tmp_path / name).write_text("user file")
    assert get_done_and_skipped(
        kd.quantize(source, user_file, skip_if_larger=True, overwrite=True)
    ) == (
        0,
        1,
    )
    assert user_file.read_text() == "user file"


def test_inputs_are_recognized_through_a_link_and_after_a_move(inputs, output_directory, tmp_path):
    kd.quantize(inputs, output_directory)
    names = read_output_files(output_directory).keys()
    (tmp_path / "link").symlink_to(inputs)
    assert get_done_and_skipped(kd.quantize(tmp_path / "link", output_directory)) == (0, 4)
    moved = inputs.rename(tmp_path / "moved")
    Image.new("RGB", (9, 9)).save(moved / "000.png")
    assert get_done_and_skipped(kd.quantize(moved, output_directory)) == (1, 3)
    inputs.mkdir()
    assert get_done_and_skipped(kd.quantize(moved, output_directory)) == (0, 4)
    assert read_output_files(output_directory).keys() == names
    assert Image.open(output_directory / "000.png").size == (9, 9)


def test_new_inputs_with_the_same_names_replace_nothing(inputs, output_directory, tmp_path):
    kd.quantize(inputs, output_directory)
    files_before = read_output_files(output_directory)
    new_inputs = shutil.copytree(inputs, tmp_path / "next", copy_function=shutil.copyfile)
    shutil.rmtree(inputs)
    for path in new_inputs.iterdir():
        Image.open(path).rotate(90).save(path)
    for overwrite in (False, True):
        with pytest.raises(kd.OutputError, match="neither inside it nor a copy"):
            kd.quantize(new_inputs, output_directory, overwrite=overwrite)
    assert read_output_files(output_directory) == files_before


def test_stale_output_of_a_modified_input_is_removed_or_reported(inputs, output_directory):
    tifffile.imwrite(inputs / "scan.tif", page := np.zeros((9, 9, 3), np.uint8))
    kd.quantize(inputs, output_directory)
    tifffile.imwrite(inputs / "scan.tif", page, append=True)
    (inputs / "000.png").write_bytes(b"")
    [error_message] = kd.quantize(inputs, output_directory).failures.values()
    assert [path.name for path in output_directory.glob("scan.*")] == ["scan.tif"]
    assert error_message.endswith(f"is kept, and is stale: {output_directory}/000.png")


def test_existing_report_is_updated_with_the_outputs(inputs, output_directory):
    kd.quantize(inputs, output_directory, report=True)
    kd.quantize(inputs, output_directory, 4, overwrite=True)
    with open(output_directory / "manifest.csv", encoding="utf-8-sig") as manifest:
        assert {row["k"] for row in csv.DictReader(manifest)} == {"4"}


def test_file_with_another_band_count_fails_individually(tmp_path, output_directory):
    inputs = make_photos(tmp_path, 10)
    tifffile.imwrite(inputs / "heights.tif", np.eye(9, dtype=np.float32))
    summary = kd.quantize(inputs, output_directory)
    assert (summary.done, list(summary.failures)) == (10, [str(inputs / "heights.tif")])
    with pytest.raises(kd.InputError, match=r"heights\.tif is incompatible with most inputs"):
        kd.fit([inputs / "heights.tif", *sorted(inputs.glob("*/*.png"))[:2]])


def test_format_that_supports_no_input_deletes_nothing(tmp_path, output_directory):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.eye(9))
    kd.quantize(tmp_path / "*.npy", output_directory, format="tif")
    files_before = read_output_files(output_directory)
    with pytest.raises(kd.OutputError, match="PNG cannot store"):
        kd.quantize(tmp_path / "*.npy", output_directory, format="png", overwrite=True)
    assert read_output_files(output_directory) == files_before


@pytest.mark.parametrize("per_image", [False, True])
def test_overwrite_preserves_the_output_of_a_truncated_input(inputs, output_directory, per_image):
    kd.quantize(inputs, output_directory)
    last_copy = (output_directory / "001.png").read_bytes()
    (inputs / "001.png").write_bytes((inputs / "001.png").read_bytes()[:900])
    for n_clusters in (4, 8):
        assert (
            kd.quantize(
                inputs, output_directory, n_clusters, per_image=per_image, overwrite=True
            ).failed
            == 1
        )
    assert (output_directory / "001.png").read_bytes() == last_copy


def test_attached_labels_can_be_overwritten(tmp_path):
    write_ome_zarr(store := tmp_path / "a.ome.zarr")
    kd.segment(store, None, 3, attach="cells")
    assert len(kd.segment(store, None, 4, attach="cells", overwrite=True).counts) == 4


def write_geotiff(path, values, **properties):
    band_count, height, width = values.shape
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    color_options = {"photometric": "RGB"} if band_count == 3 else {}
    with rasterio.open(
        path,
        "w",
        "GTiff",
        width,
        height,
        band_count,
        dtype=values.dtype,
        **georeference,
        **color_options,
    ) as file:
        file.write(values)
        for name, value in properties.items():
            setattr(file, name, value)


def test_scene_without_the_shared_scale_also_fails_on_a_rerun(tmp_path, output_directory):
    values = np.arange(81, dtype=np.uint16).reshape(1, 9, 9)
    for index in range(10):
        write_geotiff(tmp_path / f"{index}.tif", values, scales=[0.1])
    write_geotiff(tmp_path / "unscaled.tif", values)
    for _ in range(2):
        assert list(kd.segment(tmp_path / "*.tif", output_directory, 4).failures) == [
            str(tmp_path / "unscaled.tif")
        ]


def test_equivalent_8_and_16_bit_orthophotos_give_equal_outputs(tmp_path, output_directory):
    values = np.resize(np.uint8([40, 200]), (3, 9, 9))
    write_geotiff(tmp_path / "a.tif", values)
    write_geotiff(tmp_path / "b.tif", values * np.uint16(257))
    kd.quantize(tmp_path / "*.tif", output_directory, 4)
    assert np.array_equal(
        tifffile.imread(output_directory / "a.tif"), tifffile.imread(output_directory / "b.tif")
    )


def read_manifest(directory):
    with open(directory / "manifest.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_restart_with_the_same_settings_preserves_the_output_of_a_corrupt_input(
    inputs, output_directory
):
    kd.quantize(inputs, output_directory, per_image=True)
    files_before, corrupt_path = read_output_files(output_directory), inputs / "001.png"
    stat, data = corrupt_path.stat(), corrupt_path.read_bytes()
    corrupt_path.write_bytes(data[:200] + bytes(500) + data[700:])
    os.utime(corrupt_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    summary = kd.quantize(inputs, output_directory, per_image=True, overwrite=True)
    assert "previous output is kept" in summary.failures[str(corrupt_path)]
    assert read_output_files(output_directory) == files_before


def test_run_on_a_subset_preserves_the_other_manifest_rows(inputs, output_directory):
    (inputs / "bad.png").write_text("not an image")
    kd.quantize(inputs, output_directory, report=True)
    rows = read_manifest(output_directory)
    kd.quantize(inputs / "002.png", output_directory)
    assert read_manifest(output_directory) == rows
    summary = kd.quantize(inputs / "002.png", output_directory / "extra.png", report=True)
    assert summary.manifest == str(output_directory / "extra.png.manifest.csv")
    (inputs / "000.png").unlink()
    kd.quantize(inputs, output_directory)
    assert read_manifest(output_directory) == [rows[0] | {"output_status": "orphaned"}, *rows[1:]]


def test_interrupted_overwrite_deletes_nothing_and_resumes(inputs, output_directory):
    kd.quantize(inputs, output_directory, report=True)
    names = read_output_files(output_directory).keys()
    run_interrupted_job(inputs, output_directory, 4, overwrite=True)
    assert read_output_files(output_directory).keys() >= names
    kd.quantize(inputs, output_directory, 4)
    assert [row["k"] for row in read_manifest(output_directory)] == ["4"] * 4


def test_fit_on_fewer_inputs_does_not_replace_the_palette(inputs, cli):
    (inputs / "bad.png").write_text("not an image")
    cli.run_command("fit", inputs, "-o", "palette.json", status=3)
    cli.run_command("fit", inputs / "0*.png", "-o", "palette.json")
    stderr = cli.run_command("fit", inputs / "000.png", "-o", "palette.json", status=1).stderr
    assert "other inputs too" in stderr
    (inputs / "003.png").unlink()
    assert cli.run_json_command("fit", inputs / "0*.png", "-o", "palette.json")["done"] == 3
