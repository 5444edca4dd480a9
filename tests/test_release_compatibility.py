"""Files that release 0.1.0 stored open whole: ledgers, palette files and pickles."""

import csv
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import kmeans_dask as kd
from tests.release_fixtures.generate import (
    FIT_OPTIONS,
    INPUT_MTIME_NS,
    RECORDED_ROOT,
    SCENE_OPTIONS,
)
from tests.web_server import serve_directory

FIXTURE_DIRECTORY = Path(__file__).with_name("release_fixtures") / "0.1.0"
ARCHIVE_OPTIONS = {
    "shared": {"n_clusters": 4},
    "per_image": {"n_clusters": 4, "per_image": True},
    "given_palette": {"palette": [[0, 0, 0], [255, 136, 0]]},
}


@pytest.fixture(autouse=True)
def restore_release_files(tmp_path, monkeypatch):
    """Copy the fixtures to the working directory, as if the release had run there."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "inputs").rglob("*"):
        os.utime(path, ns=(INPUT_MTIME_NS, INPUT_MTIME_NS))
    for path in (*tmp_path.rglob("*.jsonl"), *tmp_path.rglob("manifest.csv")):
        path.write_bytes(path.read_bytes().replace(bytes(RECORDED_ROOT), bytes(tmp_path)))
    monkeypatch.chdir(tmp_path)


def get_inodes(directory):
    """Return the inode of each PNG. Results are published by rename, so a rewrite changes it."""
    return {path: path.stat().st_ino for path in Path(directory).rglob("*.png")}


def read_done_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.DictReader(file) if row["status"] == "done"]


def load_pickle(name):
    return pickle.loads(Path(f"palettes/{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ARCHIVE_OPTIONS)
def test_finished_archive_is_skipped(name):
    inodes = get_inodes(output := f"finished/{name}")
    summary = kd.quantize("inputs/photos", output, **ARCHIVE_OPTIONS[name])
    assert (summary.done, summary.skipped, summary.failed) == (0, 3, 1)
    assert get_inodes(output) == inodes


def rerun_per_image(inputs, **options):
    summary = kd.quantize(inputs, "finished/per_image", **ARCHIVE_OPTIONS["per_image"], **options)
    assert summary.stale + summary.orphaned + summary.pruned == []
    return summary.done, summary.skipped


def read_segment():
    return Path("finished/per_image/.kmeans-dask/journal/00000001.jsonl").read_text()


def write_segments(*segments):
    for number, text in enumerate(segments, 1):
        Path(f"finished/per_image/.kmeans-dask/journal/{number:08}.jsonl").write_text(text)


@pytest.mark.parametrize("has_release_seen_move", [False, True])
def test_ledger_follows_a_moved_root(has_release_seen_move):
    os.rename("inputs/photos", "inputs/moved")
    if has_release_seen_move:  # The release recorded each input again, under its new path.
        write_segments(read_segment(), read_segment().replace("inputs/photos", "inputs/moved"))
    assert rerun_per_image("inputs/moved", prune=True) == (0, 3)
    verification = kd.verify("finished/per_image")
    assert (verification.results, verification.exit_status) == (3, 0)


def test_ledger_with_several_roots_keeps_the_results_of_each():
    heading, *lines = read_segment().splitlines(keepends=True)
    other_lines = [line for line in lines if "roll/c" in line]
    write_segments(
        heading + "".join(line for line in lines if line not in other_lines),
        "".join([heading, *other_lines]).replace("inputs/photos", "other"),
    )
    os.renames("inputs/photos/roll", "other/roll")
    inodes = get_inodes("finished/per_image")
    for inputs, skipped_count in [("inputs/photos", 2), ("other", 1)] * 2:
        assert rerun_per_image(inputs, prune=True) == (0, skipped_count)
    assert get_inodes("finished/per_image") == inodes


def test_interrupted_ledger_replaces_its_unrecorded_result():
    segment = read_segment()
    write_segments(segment[: segment.rindex('"status"')])
    assert rerun_per_image("inputs/photos") == (1, 2)
    assert kd.verify("finished/per_image").results == 3


def test_url_that_was_recorded_without_its_query_keeps_its_result_name(tmp_path):
    with serve_directory("inputs/photos") as server:
        write_segments(read_segment().replace(f"{tmp_path}/inputs/photos", server.url))
        names = set(get_inodes("finished/per_image"))
        for expected_counts in (1, 0), (0, 1):
            assert rerun_per_image(f"{server.url}/a.png?version=1") == expected_counts
    assert set(get_inodes("finished/per_image")) == names


def test_finished_single_output_is_skipped():
    summary = kd.segment("inputs/scene.tif", "finished/classes.tif", **SCENE_OPTIONS)
    assert (summary.done, summary.skipped) == (0, 1)


def test_manifest_is_rebuilt_from_every_record_field():
    expected_rows = read_done_rows(manifest := Path("finished/shared/manifest.csv"))
    manifest.unlink()
    kd.quantize("inputs/photos", "finished/shared", 4, report=True)
    rows = [{name: row[name] for name in expected_rows[0]} for row in read_done_rows(manifest)]
    assert len(rows) == 3
    assert rows == expected_rows


def test_deleted_result_is_redone_with_the_saved_palette():
    path = Path("finished/shared/b.png")
    expected = np.asarray(Image.open(path).convert("RGB"))
    path.unlink()
    summary = kd.quantize("inputs/photos", "finished/shared", 4)
    assert (summary.done, summary.skipped) == (1, 2)
    np.testing.assert_array_equal(Image.open(path).convert("RGB"), expected)


def test_recorded_settings_are_compared():
    with pytest.raises(kd.OutputError, match="was 4, now 5"):
        kd.quantize("inputs/photos", "finished/shared", 5)


def test_status_reads_the_heartbeat():
    arguments = [sys.executable, "-m", "kmeans_dask", "status", "finished/shared", "--json"]
    status = json.loads(subprocess.run(arguments, check=True, capture_output=True).stdout)
    stored = json.loads(Path("finished/shared/.kmeans-dask/runs/1.json").read_text())
    del stored["token"], stored["pid_space"]
    assert {key: status[key] for key in stored} == stored


def test_checkpoint_of_another_version_is_discarded():
    options = SCENE_OPTIONS | FIT_OPTIONS
    resumed = kd.segment("inputs/scene.tif", "interrupted_fit/classes.tif", **options)
    expected = kd.segment("inputs/scene.tif", "expected.tif", **options)
    np.testing.assert_array_equal(resumed.centers, expected.centers)
    np.testing.assert_array_equal(
        tifffile.imread("interrupted_fit/classes.tif"), tifffile.imread("expected.tif")
    )


def test_staged_chunks_of_another_version_are_discarded():
    summary = kd.segment("inputs/scene.tif", "interrupted_write/classes.png", **SCENE_OPTIONS)
    assert summary.done == 1
    np.testing.assert_array_equal(
        Image.open("interrupted_write/classes.png"), tifffile.imread("finished/classes.tif")
    )
    assert not list(Path("interrupted_write").glob("*.partial"))


@pytest.mark.parametrize("suffix", ["json", "pickle"])
@pytest.mark.parametrize(("name", "source"), [("photo", "photos/a.png"), ("scene", "scene.tif")])
def test_palette_keeps_its_fields_and_labels(name, source, suffix):
    path = Path(f"palettes/{name}.json")
    palette = kd.Palette.load(path) if suffix == "json" else load_pickle(name)
    expected_labels = np.load("palettes/expected.npz")[f"{name}_labels"]
    np.testing.assert_array_equal(palette.predict(f"inputs/{source}"), expected_labels)
    palette.save("saved.json")
    stored, saved = json.loads(path.read_text()), json.loads(Path("saved.json").read_text())
    del stored["version"]
    assert {key: saved[key] for key in stored} == stored


@pytest.mark.parametrize("suffix", ["gpl", "hex", "png"])
def test_color_list_keeps_its_colors(suffix):
    expected_colors = np.load("palettes/expected.npz")["photo_colors"]
    np.testing.assert_array_equal(
        kd.Palette.load(f"palettes/photo.{suffix}").colors, expected_colors
    )


def test_estimator_pickle_predicts_the_same_labels():
    estimator, expected = load_pickle("estimator"), np.load("palettes/expected.npz")
    np.testing.assert_array_equal(estimator.predict(expected["table"]), expected["table_labels"])
    np.testing.assert_array_equal(estimator.labels_, expected["table_labels"])
    assert estimator.inertia_ == expected["inertia"]
