"""Tests of input directories with mixed pixel formats, or with the outputs of other jobs."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import kmeans_dask as kd
from tests.end_to_end.samples import make_photo, save_geotiff, save_image
from tests.jobs.harness import get_done_and_skipped, make_photos, read_output_files


@pytest.fixture
def inputs(tmp_path):
    return make_photos(tmp_path, 12)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint32"])
def test_file_of_another_dtype_fails_individually(inputs, tmp_path, dtype):
    Image.new("L", (9, 9), 99).save(inputs / "grey.png")
    kd.quantize(inputs, tmp_path / "clean")
    tifffile.imwrite(
        mismatched_path := inputs / "a.tif", np.ones((9, 9, 3), dtype), photometric="rgb"
    )
    failures = kd.quantize(inputs, tmp_path / "out").failures
    assert list(failures) == [str(mismatched_path)]
    assert dtype in failures[str(mismatched_path)]
    assert read_output_files(tmp_path / "out") == read_output_files(tmp_path / "clean")


def test_elevation_map_does_not_widen_the_shared_pixel_format(inputs, tmp_path):
    mismatched_path = save_geotiff(inputs / "height.tif", make_photo(band_count=1, dtype="uint16"))
    assert list(kd.quantize(inputs, tmp_path / "out").failures) == [str(mismatched_path)]
    assert Image.open(tmp_path / "out/roll0/000.png").mode == "P"


def test_photo_added_to_float_inputs_fails_individually(tmp_path):
    (directory := tmp_path / "in").mkdir()
    for name in "ab":
        save_geotiff(directory / f"{name}.tif", make_photo(dtype="float32"))
    kd.segment(directory, tmp_path / "out", 4)
    mismatched_path = save_image(directory / "c.png", make_photo())
    assert list(kd.segment(directory, tmp_path / "out", 4).failures) == [str(mismatched_path)]


def test_outputs_of_another_job_in_the_input_directory_are_not_inputs(inputs, tmp_path):
    for name, expected in [("first", (12, 0)), ("first", (0, 12)), ("moved", (0, 12))]:
        inputs = inputs.rename(tmp_path / name)
        for n_clusters in (4, 8):
            assert (
                get_done_and_skipped(kd.quantize(inputs, inputs / f"k{n_clusters}", n_clusters))
                == expected
            )
    assert kd.segment([inputs, inputs / "k8"], tmp_path / "both", 3).done == 12
    assert kd.segment(inputs / "k8", tmp_path / "named", 3).done == 12
    (inputs / "roll0").rename(tmp_path / "elsewhere")
    assert kd.segment(inputs, tmp_path / "only-outputs", 3).done == 24


def test_summary_notes_inputs_that_were_not_part_of_the_saved_fit(inputs, tmp_path):
    (path := inputs / "roll0/003.png").rename(moved_path := tmp_path / "moved.png")
    path.symlink_to(tmp_path / "missing.png")
    output_directory = tmp_path / "out"
    assert kd.quantize(inputs, output_directory).failed == 1
    assert "saved shared palette" not in str(kd.quantize(inputs, output_directory))
    moved_path.replace(path)
    (output_directory / "roll0/000.png").unlink()
    assert "1 file used the saved shared palette" in str(kd.quantize(inputs, output_directory))
