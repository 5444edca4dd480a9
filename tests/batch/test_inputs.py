import errno
import os
import subprocess
import sys
import unicodedata

import pytest
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.batch.inputs.discovery import find_inputs
from kmeans_dask.errors import InputError, OutputError, UsageError
from tests.batch.helpers import (
    PNG_BYTES,
    create_files,
    create_store,
    find_input_names,
    run_stub_job,
)

IGNORED_FILES = [
    *("Thumbs.db", ".DS_Store", "._a.png", "a.png.ovr", "a.png.msk", "a.THM"),
    *(".a.png.0123456789ab.tmp", "__MACOSX/a.png", "@eaDir/a.png", ".git/a.png"),
]
TEXT_FILES = ["notes.txt", "a.tfw", "a.png.aux.xml", "README", "desktop.ini", "sums.md5"]


def test_directory_inputs_are_sorted_by_code_point(tmp_path):
    names = ["B.JPG", "a.png", "a/z.tif", "caf\udce9.png", "line\nbreak.png", "é.png"]
    create_files(tmp_path, *reversed(names))
    inputs = find_inputs([str(tmp_path)])
    assert [input_file.location for input_file in inputs] == [
        f"{tmp_path}/{name}" for name in names
    ]
    assert set(inputs.sizes) == {len(PNG_BYTES)}
    assert (inputs.root, inputs.is_single_input) == (str(tmp_path), False)
    assert (inputs.find_index(f"{tmp_path}/a.png"), inputs.find_index(f"{tmp_path}/b.png")) == (
        1,
        None,
    )


def test_only_one_literal_file_or_store_is_a_single_input(tmp_path):
    create_files(tmp_path, "in/a.png")
    create_store(tmp_path / "b.zarr")
    (tmp_path / "list.txt").write_text("in/a.png")
    expected = {"in/a.png": True, "b.zarr/": True, "in": False, "in/*.png": False}
    assert {
        name: find_inputs([f"{tmp_path}/{name}"]).is_single_input for name in expected
    } == expected
    assert not find_inputs([f"@{tmp_path}/list.txt"]).is_single_input


def test_file_matched_by_several_patterns_is_listed_once(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, "in/a.png"))
    assert find_input_names(
        "in/", "./in/a.png", "in/../in/*.png", (tmp_path / "in/a.png").as_uri()
    ) == ["a.png"]


def test_names_are_relative_to_the_common_directory(tmp_path):
    create_files(tmp_path, "scans/a.png", "scans2/deep/b.png")
    assert find_input_names(tmp_path / "scans", tmp_path / "scans2") == [
        "scans/a.png",
        "scans2/deep/b.png",
    ]
    assert find_input_names(tmp_path / "scans2") == ["deep/b.png"]


@pytest.mark.parametrize("pattern_style", ["directory", "glob", "shell"])
def test_non_image_files_are_ignored(tmp_path, pattern_style):
    create_files(
        create_files(tmp_path, "a.png", "no suffix", *IGNORED_FILES), *TEXT_FILES, content=b"text"
    )
    create_files(tmp_path, "empty.jpg", content=b"")
    os.mkfifo(tmp_path / "pipe")
    patterns = {
        "directory": [tmp_path],
        "glob": [tmp_path / "**"],
        "shell": [path for path in tmp_path.iterdir() if path.name != ".git"],
    }
    assert find_input_names(*patterns[pattern_style]) == ["a.png", "empty.jpg", "no suffix"]


def test_uncommon_formats_are_not_ignored(tmp_path):
    create_files(tmp_path, "a.img", "b.PPM", "c.npy", "d.dat", "d.hdr", "e.dat", content=b"text")
    create_files(tmp_path, "f.asc", content=b"ncols 4\nnrows 4\n")
    assert find_input_names(tmp_path) == ["a.img", "b.PPM", "c.npy", "d.dat", "f.asc"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_list_file_is_read(tmp_path, encoding):
    create_files(
        create_files(tmp_path, "é.png"), "list.txt", content="\ufeffé.png\r\n".encode(encoding)
    )
    assert find_input_names(f"@{tmp_path}/list.txt") == ["é.png"]


def test_named_pipe_is_never_opened(tmp_path):
    os.mkfifo(create_files(tmp_path, "a.png") / "pipe.png")
    assert find_input_names(tmp_path) == ["a.png"]
    assert find_input_names(tmp_path / "a.png", tmp_path / "pipe.png") == ["a.png"]
    with pytest.raises(InputError, match="is a pipe"):
        find_input_names(tmp_path / "pipe.png")


def test_link_cycles_terminate_and_real_names_take_precedence(tmp_path):
    input_directory = create_files(tmp_path / "scans", "real/a.png")
    create_files(tmp_path, "elsewhere/b.png", "beside.png")
    links = {"alias": "real", "real/up": "..", "top": "..", "self": "self", "far": "../elsewhere"}
    for name, target in links.items():
        (input_directory / name).symlink_to(target)
    assert find_input_names(input_directory) == ["far/b.png", "real/a.png"]
    assert find_input_names(
        input_directory / "self", input_directory / "far", input_directory / "real"
    ) == [
        "far/b.png",
        "real/a.png",
    ]
    assert find_input_names(input_directory / "**/*.png") == ["far/b.png", "real/a.png"]


def test_broken_link_to_an_image_remains_an_input(tmp_path):
    (create_files(tmp_path, "a.png") / "b.png").symlink_to("missing.png")
    assert find_input_names(tmp_path) == ["a.png", "b.png"]
    assert find_input_names(tmp_path / "a.png", tmp_path / "b.png") == ["a.png", "b.png"]


@pytest.mark.parametrize("pattern", ["*.png", "*/*.png", "**/*.png", "?/[bc].*", "**/c.png"])
def test_globs_match_the_same_files_as_pathlib(tmp_path, pattern):
    create_files(tmp_path, "a.png", "b.jpg", "x/b.png", "x/c.jpg", "x/y/c.png", "zz/d.png")
    expected = sorted(map(str, tmp_path.glob(pattern)))
    assert find_inputs([f"{tmp_path}/{pattern}"]).locations == expected


def test_brackets_in_an_existing_name_are_literal(tmp_path):
    create_files(tmp_path, "box [12]/a[1].png", "box 1/b.png")
    assert (
        find_input_names(tmp_path / "box [12]/*.png")
        == find_input_names(tmp_path / "box [12]/a[1].png")
        == ["a[1].png"]
    )


def test_store_is_one_input_whose_fingerprint_covers_its_chunks(tmp_path):
    store = create_store(tmp_path / "scene")
    original_inputs = find_inputs([str(tmp_path)])
    assert (original_inputs.locations, original_inputs.stores) == ([str(store)], {str(store)})
    create_files(store, "labels/cells/0")
    assert (
        find_inputs([str(tmp_path)], ignore_labels=True).fingerprint == original_inputs.fingerprint
    )
    create_files(store, "c/0/0", content=b"other")
    assert (
        find_inputs([str(tmp_path)], ignore_labels=True).fingerprint != original_inputs.fingerprint
    )


@pytest.mark.parametrize(
    "pattern_style", ["directory", "glob", "shell *", "shell **", "shell **/*.png"]
)
def test_outputs_inside_the_input_directory_never_become_inputs(tmp_path, pattern_style):
    create_files(tmp_path, "a.png", "sub/b.png")

    def expand_patterns():
        if pattern_style.startswith("shell"):
            paths = tmp_path.glob({"**": "**/*"}.get(pattern := pattern_style.split()[1], pattern))
            return [path for path in paths if ".kmeans-dask" not in str(path)]
        return [tmp_path if pattern_style == "directory" else tmp_path / "**/*.png"]

    assert run_stub_job(expand_patterns(), tmp_path / "out") == ["a.png", "sub/b.png"]
    assert find_input_names(*expand_patterns(), exclude=tmp_path / "out") == ["a.png", "sub/b.png"]


def test_other_files_in_the_output_directory_remain_inputs(tmp_path):
    create_files(tmp_path, "a.jpg", "b.jpg")
    run_stub_job([tmp_path / "*.jpg"], tmp_path)
    create_files(tmp_path, "a.tif", "c.png")
    assert find_input_names(tmp_path / "*.*", exclude=tmp_path) == [
        "a.jpg",
        "a.tif",
        "b.jpg",
        "c.png",
    ]


def test_input_directory_is_rejected_as_the_output(tmp_path):
    with pytest.raises(OutputError, match="both an input and the output"):
        find_input_names(create_files(tmp_path, "a.png"), exclude=tmp_path)


def test_listing_error_is_reported_as_a_failed_input(tmp_path, monkeypatch):
    create_files(tmp_path, "a.png", "locked/b.png")
    scandir = os.scandir

    def scandir_with_error(directory):  # CI may run as root, which ignores permissions.
        if directory.endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(directory)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir_with_error)
        inputs = find_inputs([str(tmp_path)])
    assert inputs.locations == [f"{tmp_path}/a.png", f"{tmp_path}/locked"]
    assert "Permission denied" in inputs.listing_errors[f"{tmp_path}/locked"]


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("missing.png", InputError, "missing.png does not exist"),
        ("*.tif", InputError, "matches nothing"),
        (".", InputError, "No images were found"),
        ("@missing.txt", InputError, "Cannot read the list"),
        ("", UsageError, "path is empty"),
    ],
)
def test_pattern_without_images_raises_a_specific_error(
    tmp_path, monkeypatch, pattern, error, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        find_input_names(pattern)


@pytest.mark.parametrize(
    "text",
    [
        "in/a b.png\nin/é.png\n",
        "\ufeffin/a b.png\r\nin/é.png",
        "in/a b.png\rin/é.png\r",
        "\n  \"in\\a b.png\"  \n\n'./in/é.png'\t\n",
        unicodedata.normalize("NFD", "in/a b.png\nin/é.png"),
        "# Box 1\nin/*.png\n#\n",
        "in\n",
    ],
)
def test_list_file_accepts_common_line_endings_quotes_and_comments(tmp_path, text):
    create_files(tmp_path, "in/a b.png", "in/é.png")
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert find_input_names(f"@{tmp_path}/list.txt") == ["a b.png", "é.png"]


def test_list_file_preserves_unusual_names_and_falls_back_to_the_working_directory(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(create_files(tmp_path, "in/caf\udce9.png", "in/end .png "))
    create_files(tmp_path, "lists/all.txt", content=b"in/caf\xe9.png\nin/end .png \n")
    assert find_input_names("@lists/all.txt") == ["caf\udce9.png", "end .png "]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png\n\n#2.png\n", "line 3: .*#2.png does not exist"),
        ("a.png\r\n".encode("utf-16-le"), "Save the list as UTF-8"),
    ],
)
def test_invalid_list_file_raises_a_specific_error(tmp_path, content, message):
    create_files(create_files(tmp_path, "a.png"), "list.txt", content=content)
    with pytest.raises(InputError, match=message):
        find_input_names(f"@{tmp_path}/list.txt")


def test_paginated_bucket_listing_is_complete(s3):
    names = [f"{index:02}.png" for index in range(12)] + ["sub/x.jpg"]
    for name in [*names, "Thumbs.db", "sub/"]:
        s3.put_object(f"in/{name}", b"" if name == "sub/" else PNG_BYTES)
    original_inputs = find_inputs([f"{s3.url}/in/"])
    assert original_inputs.locations == [f"{s3.url}/in/{name}" for name in names]
    assert find_input_names(f"{s3.url}/in/1*.png") == ["10.png", "11.png"]
    assert find_inputs([f"{s3.url}/in/00.png"]).fingerprints[0] == original_inputs.fingerprints[0]
    s3.put_object("in/00.png", PNG_BYTES[::-1])
    assert find_inputs([f"{s3.url}/in"]).fingerprint != original_inputs.fingerprint


def test_local_job_state_imports_no_heavy_module(tmp_path):
    code = """
import sys
from kmeans_dask.batch import job
from kmeans_dask.batch.reports import html_report, manifest
from kmeans_dask.batch.state import status
from tests.batch.helpers import run_stub_job
run_stub_job(sys.argv[1], sys.argv[2], is_file_output=True)
print(*sys.modules)
"""
    arguments = [create_files(tmp_path, "a.png") / "a.png", tmp_path / "out.png"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    module_names = subprocess.check_output(
        [sys.executable, "-c", code, *arguments], env=environment
    )
    modules = set(module_names.decode().split())
    assert not modules & {"dask", "zarr", "fsspec", "jinja2", "psutil", "tifffile", "numcodecs"}
    zarr_modules = {name for name in modules if name.startswith("kmeans_dask.io.formats.zarr.")}
    assert zarr_modules <= {"kmeans_dask.io.formats.zarr.detection"}


def test_rerun_of_a_finished_job_does_not_import_numba(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png")
    arguments = [str(tmp_path / "a.png"), str(tmp_path / "out.png")]
    kd.quantize(*arguments)
    command = [sys.executable, "-X", "importtime", "-m", "kmeans_dask", "quantize", arguments[0]]
    result = subprocess.run([*command, "-o", arguments[1]], check=True, capture_output=True)
    assert b"kmeans_dask.batch.driver" in result.stderr
    assert b"numba" not in result.stderr
