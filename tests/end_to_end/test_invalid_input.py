"""Invalid input produces a short message and the expected exit status, and changes no file."""

import os

import numpy as np
import pytest
import tifffile

import kmeans_dask as kd
from kmeans_dask.errors import KMeansDaskError
from tests.clusters import find_free_port
from tests.end_to_end.samples import make_photo, run_cli, save_image, save_zarr, snapshot_directory


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = make_photo()
    tifffile.imwrite("valid.tif", values, tile=(32, 32), compression="zlib")
    tifffile.imwrite("complex.tif", values[..., 0].astype(np.complex64))
    tifffile.imwrite(
        "five_bands.tif", make_photo(band_count=5), photometric="minisblack", planarconfig="contig"
    )
    for suffix in ("png", "jpg", "gif", "webp", "bmp"):
        save_image(tmp_path / f"valid.{suffix}", values)
    for path in list(tmp_path.glob("valid.*")):
        path.with_stem("truncated").write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    save_zarr(tmp_path / "valid.zarr", values)
    (save_zarr(tmp_path / "truncated.zarr", values) / "c/2/2/0").write_bytes(b"\x28\xb5")
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("Not an image.\n")
    (tmp_path / "colours.hex").write_text("000000\nffffff\n")
    (tmp_path / "no_images").mkdir()
    (tmp_path / "unmanaged.zarr").mkdir()
    (tmp_path / "unmanaged.zarr" / "data.txt").write_text("User data.\n")
    (tmp_path / "link.png").symlink_to("valid.png")
    return tmp_path


INVALID_COMMANDS = [
    ("quantize missing.png -o out.png", 1, "missing.png"),
    ("quantize truncated.jpg -o new/out.png", 1, "truncated.jpg"),
    ("quantize valid.png -o out.png -k 0", 2, "0"),
    ("quantize valid.png -o valid.png --overwrite", 1, "valid.png"),
]
SLOW_INVALID_COMMANDS = [
    ("quantize empty.png -o out.png", 1, "empty"),
    ("segment text.png -o out.tif", 1, "text.png"),
    ("fit no_images -o out.json", 1, "no_images"),
    ("fit truncated.png -o out.json", 1, "truncated.png"),
    ("quantize *.jxl -o out", 1, "*.jxl"),
    *(
        (f"quantize truncated.{suffix} -o out.png", 1, f"truncated.{suffix}")
        for suffix in ("png", "gif", "webp")
    ),
    ("quantize truncated.bmp -o out", 1, "truncated.bmp"),
    ("segment truncated.tif -o out.zarr --chunk-size 32", 1, "truncated.tif"),
    (
        "quantize truncated.zarr -o out.zarr --chunk-size 32 --palette colours.hex",
        1,
        "truncated.zarr",
    ),
    ("quantize truncated.zarr -o out.tif --chunk-size 32", 1, "truncated.zarr"),
    ("segment complex.tif -o out.tif", 1, "complex"),
    ("quantize valid.png -o out.png -k 70000", 2, "70000"),
    ("quantize valid.png -o out.png -k many", 2, "many"),
    ("quantize valid.png -o out.jpg", 2, "out.jpg"),
    ("quantize five_bands.tif -o out.png", 1, "5 bands"),
    ("segment five_bands.tif -o out.tif --palette colours.hex", 1, "5 bands"),
    ("segment five_bands.tif valid.png -o out", 1, "--per-image"),
    ("segment valid.png -o out.tif --palette missing.json", 1, "missing.json"),
    ("segment valid.png -o out.tif --mask missing.tif", 1, "missing.tif"),
    ("segment valid.png -o out.tif --bands 4", 1, "band 4"),
    ("segment valid.png -o out.tif --level 2", 1, "level"),
    ("segment valid.png --attach classes", 2, "OME-Zarr"),
    ("quantize valid.png -o text.png", 1, "--overwrite"),
    ("quantize valid.png -o text.png/out.png", 1, "text.png"),
    ("quantize valid.png -o unmanaged.zarr --overwrite", 1, "unmanaged.zarr"),
    ("quantize valid.zarr -o valid.zarr/out.zarr", 1, "valid.zarr"),
    ("quantize valid.png -o out.png --scheduler 127.0.0.1:PORT", 1, "127.0.0.1"),
]


@pytest.mark.parametrize(
    ("command_line", "exit_status", "expected_text"),
    [
        *INVALID_COMMANDS,
        *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_INVALID_COMMANDS),
    ],
)
def test_invalid_command_prints_short_error_and_changes_no_file(
    working_directory, command_line, exit_status, expected_text
):
    before = snapshot_directory(working_directory)
    process = run_cli(*command_line.replace("PORT", str(find_free_port())).split())
    message = process.stderr.partition("Error: ")[2]
    assert (process.returncode, process.stdout) == (exit_status, ""), process.stderr
    assert len(message.splitlines()) <= 2
    assert expected_text in message
    assert "Traceback" not in process.stderr
    assert snapshot_directory(working_directory) == before


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anything")
def test_unreadable_file_reports_permission_error(working_directory):
    (working_directory / "valid.png").chmod(0)
    process = run_cli("quantize", "valid.png", "-o", "out.png")
    assert process.returncode == 1
    assert "permission" in process.stderr.lower()


@pytest.mark.parametrize("options", [{}, {"chunk_size": 32}, {"per_image": True}])
def test_corrupt_inputs_fail_without_affecting_centers(working_directory, options):
    summary = kd.quantize(["truncated.*", "valid.png"], "out", 4, **options)
    assert (summary.done, summary.failed, summary.exit_status) == (1, 7, 3)
    assert [path.name for path in (working_directory / "out").glob("[!.]*")] == ["valid.png"]
    assert summary.sse == kd.quantize("valid.png", "single.png", 4).sse


@pytest.mark.parametrize(
    ("source", "output", "options"),
    [
        ("valid.png", "text.png", {}),
        ("valid.png", "link.png", {"overwrite": True}),
        ("link.png", "valid.png", {"overwrite": True}),
        ("valid.zarr", "valid.zarr", {"overwrite": True}),
        ("valid.zarr", "valid.zarr/c/out.png", {"overwrite": True}),
        ("valid.png", "unmanaged.zarr", {"overwrite": True}),
        ("valid.png", "valid.zarr", {"overwrite": True}),
        ("valid.tif", "valid.png", {"overwrite": True, "mask": "valid.png"}),
        ("valid.tif", "out.png", {"overwrite": True, "class_table": "valid.tif"}),
        (make_photo(), "text.png", {}),
        (make_photo(), "unmanaged.zarr", {"overwrite": True}),
        (make_photo(), "valid.zarr", {"overwrite": True}),
        (make_photo(), "valid.png", {"overwrite": True, "mask": "valid.png"}),
        (make_photo(), "out", {}),
        (make_photo()[:0], "out.png", {}),
        (np.full((9, 9), np.nan), "new/out.zarr", {}),
        (np.array([["a", "b"]]), "out.png", {}),
        ([make_photo(), "valid.png"], "out.png", {}),
        (None, "out.png", {}),
    ],
)
def test_invalid_python_call_raises_and_changes_no_file(working_directory, source, output, options):
    before = snapshot_directory(working_directory)
    with pytest.raises(KMeansDaskError):
        kd.segment(source, output, 3, **options)
    assert snapshot_directory(working_directory) == before


def test_unsupported_output_format_is_rejected_before_fitting(working_directory):
    stages = set()
    with pytest.raises(KMeansDaskError, match="PNG cannot store 5 bands"):
        kd.quantize("five_bands.tif", "out.png", progress=lambda stage, *_: stages.add(stage))
    assert "Fitting" not in stages


@pytest.mark.parametrize(
    "source", [make_photo()[:0], None, [make_photo(), "valid.png"], "truncated.png"]
)
def test_fit_rejects_invalid_source(working_directory, source):
    with pytest.raises(KMeansDaskError):
        kd.fit(source, 3)
