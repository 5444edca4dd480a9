import dataclasses
import json
import math

import numpy as np
import pytest

from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.core.preprocessing.stage import Preprocessing
from kmeans_dask.errors import InputError, OutputError, UsageError
from kmeans_dask.io.palettes.files import (
    check_palette_output,
    load_palette,
    save_palette,
)
from kmeans_dask.io.palettes.json_file import palette_from_json, palette_to_json

# Users store files of this version. Do not edit it: every release must load it.
VERSION_1_JSON = b"""{
  "version": 1,
  "centers": [
    [10.25, 20.0, 30.5],
    [200.0, 180.125, 90.0]
  ],
  "bounds": null,
  "counts": [3, 5],
  "space": "rgb",
  "metric": "l1",
  "band_weights": [1.0, 0.5, 2.0],
  "bands": [4, 3, 2],
  "stack": true,
  "sse": 20.0,
  "mse": 2.5,
  "peak": 255,
  "n_iter": 2,
  "errors": [30.0, 20.0],
  "stop_reason": "tol",
  "strategy": "histogram",
  "format": {"dtype": "uint8", "bands": 3, "color": "rgb", "alpha": false, "icc": "YWJj"}
}
"""
SAMPLE_PALETTE = BasePalette(
    centers=np.array([[10.25, 20, 30.5], [200, 180.125, 90]]),
    format=PixelFormat("uint8", 3, "rgb", icc=b"abc"),
    metric="l1",
    band_weights=(1, 0.5, 2),
    bands=(4, 3, 2),
    stack=True,
    counts=np.array([3, 5]),
    sse=20.0,
    errors=(30.0, 20.0),
    stop_reason="tol",
    strategy="histogram",
    peak=255,
)


def assert_palettes_equal(actual, expected):
    for field in dataclasses.fields(BasePalette):
        np.testing.assert_equal(getattr(actual, field.name), getattr(expected, field.name))


def make_edited_json(**changes):
    return json.dumps(json.loads(VERSION_1_JSON) | changes).encode()


def test_version_1_file_loads():
    assert_palettes_equal(palette_from_json(VERSION_1_JSON, "old.json"), SAMPLE_PALETTE)


def test_every_field_is_written():
    palette = dataclasses.replace(
        SAMPLE_PALETTE,
        excluded_bands=(1,),
        channel_axis=0,
        stack_pattern="B*.tif",
        preprocessing=Preprocessing(smooth=1),
    )
    assert {field.name for field in dataclasses.fields(BasePalette)} <= {
        *json.loads(palette_to_json(palette))
    }


rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    "palette",
    [
        SAMPLE_PALETTE,
        BasePalette(
            centers=rng.uniform(0, 65535, (300, 4)),
            format=PixelFormat("uint16", 4, "rgb", alpha=True),
            space="oklab",
            sse=0.0,
        ),
        BasePalette(
            centers=np.array([[-0.0, 5e-324], [1.7e308, 0.1]]),
            format=PixelFormat("float64", 2),
            counts=np.array([2**62, 1]),
            sse=math.inf,
            errors=(math.inf, np.float64(1 / 3)),
        ),
        BasePalette(centers=np.array([[0.0], [2.0**64]]), format=PixelFormat("uint64", 1)),
    ],
)
def test_json_round_trip_is_bit_exact(tmp_path, palette):
    save_palette(palette, path := str(tmp_path / "new" / "p.JSON"))
    assert_palettes_equal(loaded := load_palette(path), palette)
    assert loaded.centers.tobytes() == palette.centers.tobytes()
    json.loads(palette_to_json(palette), parse_constant=pytest.fail)


def test_json_includes_derived_bounds_and_statistics():
    gray_palette = dataclasses.replace(
        SAMPLE_PALETTE, centers=np.array([[10.0], [21.0]]), format=PixelFormat("uint8", 1, "grey")
    )
    stored = json.loads(palette_to_json(gray_palette))
    assert (stored["bounds"], stored["n_iter"], stored["mse"]) == ([[0, 15.5], [15.5, 255]], 2, 2.5)


def test_json_with_bom_and_crlf_is_detected_by_content(tmp_path):
    (path := tmp_path / "p.txt").write_bytes(
        b"\xef\xbb\xbf\r\n" + VERSION_1_JSON.replace(b"\n", b"\r\n")
    )
    assert_palettes_equal(load_palette(str(path)), SAMPLE_PALETTE)


def test_minimal_and_edited_json_loads():
    minimal_palette = palette_from_json(b'{"centers": [[0, 0, 0], [255, 136, 0]]}', "p")
    assert (minimal_palette.format, minimal_palette.colors[1].tolist()) == (
        PixelFormat("uint8", 3, "rgb"),
        [255, 136, 0],
    )
    assert palette_from_json(make_edited_json(centers=[[1, 2, 3]]), "p").mse is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_edited_json(version=99, centers="new schema"), "version 99.*Upgrade"),
        (make_edited_json(centers=[[1, 2, 3], [1, 2]]), "centre 2 has 2 values"),
        (make_edited_json(centers=[[1, 2, math.nan]]), "NaN"),
        (make_edited_json(centers=[[1, 2, -math.inf]]), "Infinity"),
        (make_edited_json(centers=[[1, 2, 300]]), "300, which uint8"),
        (make_edited_json(centers=[[1, 2, "3"]]), r"got str in centers\[0\]\[2\]"),
        (make_edited_json(centers=[]), "0 centres"),
        pytest.param(
            make_edited_json(centers=[[1, 2, 3]] * 65_536), "65,536 centres", id="too many"
        ),
        (make_edited_json(band_weights=[1]), "1 band_weights"),
        (make_edited_json(band_weights=[1, 0, 1]), "band_weights"),
        (make_edited_json(space="hsv"), "'hsv' in space"),
        (make_edited_json(space="lab", format={"dtype": "float32", "bands": 3}), "lab space"),
        (make_edited_json(format={"dtype": "object", "bands": 3}), "dtype is 'object'"),
        (
            make_edited_json(format={"dtype": "uint8", "bands": 3, "color": "grey"}),
            "3 colour bands",
        ),
        (b'{"centers": [[0.5, 0.5, 0.5]]}', 'needs a "format"'),
        (b'{"centers": [[]]}', 'needs a "format"'),
        (b'{"version": 1}', "missing required field centers"),
        (b"[[1, 2, 3]]", "Expected object"),
        (VERSION_1_JSON[:100], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_json_raises_error_with_cause(tmp_path, data, message):
    (path := tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(InputError, match=rf"bad\.json .*{message}"):
        load_palette(str(path))


def test_missing_file_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"none\.json doesn't exist"):
        load_palette(str(tmp_path / "none.json"))


def test_credentials_are_redacted_from_errors():
    with pytest.raises(InputError, match=r"^https://localhost/p\.json is"):
        palette_from_json(b"{}", "https://me:secret@localhost/p.json?token=secret")


def test_invalid_output_path_raises_and_leaves_no_file(tmp_path):
    with pytest.raises(UsageError, match=r"p\.jpg .*\.json, \.gpl"):
        check_palette_output("p.jpg")
    for pixel_format in (PixelFormat("uint8", 3), PixelFormat("float32", 3, "rgb")):
        with pytest.raises(OutputError, match=r"p\.gpl can hold only colours"):
            save_palette(
                dataclasses.replace(SAMPLE_PALETTE, format=pixel_format), str(tmp_path / "p.gpl")
            )
    (tmp_path / "directory.json").mkdir()
    with pytest.raises(OutputError, match=r"directory\.json can't be written"):
        save_palette(SAMPLE_PALETTE, str(tmp_path / "directory.json"))
    assert [path.name for path in tmp_path.iterdir()] == ["directory.json"]
