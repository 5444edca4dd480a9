"""The summary, the report and the tables cover the whole output, and the options for archives."""

import csv
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.batch.driver import run_job
from kmeans_dask.batch.inputs.discovery import find_inputs
from kmeans_dask.batch.job import Job, load_job
from kmeans_dask.io import storage
from kmeans_dask.settings import Settings
from tests.batch.helpers import create_files, list_files
from tests.end_to_end.samples import make_photo, save_image
from tests.jobs.harness import PROGRAM


@pytest.fixture(autouse=True)
def create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a.png", "b.png", "box/c.png"]):
        save_image(tmp_path / "in" / name, make_photo(seed=seed)[:16, :16])


def read_rows(path):
    with open(path, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def get_names(paths):
    return [os.path.relpath(path) for path in paths]


def flip_last_byte(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_ignored_paths_and_warnings_are_reported_by_every_run():
    # The frame timing of a JPEG XL animation cannot be read, which is a warning.
    Path("in/a.jxl").write_bytes(imagecodecs.jpegxl_encode(np.stack([make_photo()] * 2), effort=1))
    os.remove("in/a.png")
    create_files(Path("in"), "scan.pdf", ".git/x", content=b"text")
    options = {"per_image": True, "exclude": "box"}
    for _ in range(2):
        summary = kd.segment("in", "out", 2, report=True, **options)
        assert get_names(summary.ignored) == ["in/.git", "in/box", "in/scan.pdf"]
        assert get_names(summary.warnings) == ["in/a.jxl"]
        for text in str(summary), json.dumps(summary.to_dict()), Path(summary.report).read_text():
            assert "frame timing" in text
            assert "scan.pdf" in text
        assert ["frame timing" in row["warnings"] for row in read_rows(summary.manifest)] == [
            True,
            False,
        ]
    Path("in/scan.pdf").rename("in/letter.pdf")
    assert "letter.pdf" in Path(kd.segment("in", "out", 2, **options).report).read_text()


@pytest.mark.parametrize("patterns", [["in"], ["in/**"], ["in/a.png", "in/b.png", "in/box/c.png"]])
@pytest.mark.parametrize(
    ("globs", "expected"),
    [
        (["a.*"], "b.png box/c.png"),
        (["box"], "a.png b.png"),
        (["./in/box/"], "a.png b.png"),
        (["**/box/**", "?.gif"], "a.png b.png"),
        (["box/*.png", "[a].png"], "b.png"),
        (["in/*.png"], "box/c.png"),
        (["in", "ox"], "a.png b.png box/c.png"),
    ],
)
def test_exclude_keeps_the_layout_however_the_inputs_are_named(patterns, globs, expected):
    inputs = find_inputs(patterns, exclude_globs=globs)
    assert list(map(inputs.get_relative_path, inputs.locations)) == expected.split()


def test_jobs_in_one_directory_keep_their_own_reports():
    def run_file_job(name):
        return kd.quantize(f"in/{name}.png", f"out/{name}.png", 2, report=True).manifest

    with ThreadPoolExecutor() as executor:
        manifests = list(executor.map(run_file_job, "ab"))
    directory_manifest = kd.quantize("in/box", "out", 2, report=True).manifest
    assert list(map(run_file_job, "ab")) == manifests
    outputs = [
        row["output"] for path in (*manifests, directory_manifest) for row in read_rows(path)
    ]
    assert get_names(outputs) == ["out/a.png", "out/b.png", "out/c.png"]
    assert "out/manifest.csv" in get_names(manifests)


def test_class_table_covers_the_results_of_earlier_runs():
    def count_pixels():
        return sum(int(row["pixels"]) for row in read_rows("out/classes.csv"))

    kd.segment("in", "out", 2)
    with pytest.raises(kd.OutputError, match="2 results without class statistics"):
        kd.segment("in/a.png", "out", 2, class_table="out/classes.csv")
    kd.segment("in", "out", 2, class_table="out/classes.csv")
    shutil.copy("in/a.png", "in/d.png")
    kd.segment("in/d.png", "out", 2)
    assert count_pixels() == 4 * 256
    kd.segment("in", "other", 3)
    with pytest.raises(kd.OutputError, match="this job did not write it"):
        kd.segment("in", "other", 3, class_table="out/classes.csv")


def test_prune_removes_only_unmodified_results_without_an_input():
    kd.quantize("in", "out", 2)
    shutil.rmtree("in/box")
    os.remove("in/b.png")
    flip_last_byte("out/b.png")
    Path("out/mine.txt").write_text("text")
    assert get_names(kd.quantize("in", "out", 2, prune=True, dry_run=True).pruned) == [
        "out/box/c.png"
    ]
    summary = kd.quantize("in", "out", 2, prune=True)
    assert get_names(summary.pruned + summary.orphaned) == ["out/box/c.png", "out/b.png"]
    assert sorted(os.listdir("out")) == [".kmeans-dask", "a.png", "b.png", "mine.txt"]
    os.remove("in/a.png")
    with pytest.raises(kd.InputError, match="No images"):
        kd.quantize("in", "out", 2, prune=True)
    assert list_files("out") == ["a.png", "b.png", "mine.txt"]


@pytest.mark.parametrize("inputs", [["in/a.png", "in/box"], ["in/box", "in/other"], "in/*"])
def test_prune_refuses_a_named_directory_without_inputs(inputs):
    shutil.copytree("in/box", "in/other")
    kd.quantize("in", "out", 2)
    os.remove("in/box/c.png")
    with pytest.raises(kd.InputError, match=r"No images were found in \S+/in/box,"):
        kd.quantize(inputs, "out", 2, prune=True)
    assert os.path.exists("out/box/c.png")
    os.rmdir("in/box")
    assert get_names(kd.quantize("in/*", "out", 2, prune=True).pruned) == ["out/box/c.png"]


@pytest.mark.parametrize("inputs", ["in/other", ["in/a.png", "in/other"]])
def test_prune_keeps_the_results_of_an_empty_directory_that_is_not_named(inputs):
    shutil.copytree("in/box", "in/other")
    kd.quantize("in", "out", 2)
    os.remove("in/box/c.png")
    summary = kd.quantize(inputs, "out", 2, prune=True)
    assert (summary.pruned, get_names(summary.orphaned)) == ([], ["out/box/c.png"])


def test_partial_copy_of_the_root_orphans_nothing_while_the_original_exists():
    kd.quantize("in", "out", 2)
    shutil.copytree("in", "copy", ignore=shutil.ignore_patterns("b.png"))
    summary = kd.quantize("copy", "out", 2, prune=True)
    assert (summary.pruned, summary.orphaned, kd.verify("out").exit_status) == ([], [], 0)
    shutil.rmtree("in")
    assert get_names(kd.quantize("copy", "out", 2, prune=True).pruned) == ["out/b.png"]


def test_subset_run_on_s3_looks_up_other_inputs_and_results_in_listings(s3, monkeypatch):
    for name in "abcd":
        storage.write_bytes(f"{s3.url}/in/{name}.png", Path("in/a.png").read_bytes())
    kd.quantize(f"{s3.url}/in", f"{s3.url}/out", 2)
    storage.write_bytes(source := f"{s3.url}/in/e.png", Path("in/b.png").read_bytes())
    storage.remove_path(f"{s3.url}/in/d.png")
    locations, stat_path = [], storage.stat_path
    monkeypatch.setattr(
        storage, "stat_path", lambda path: locations.append(path) or stat_path(path)
    )
    assert kd.quantize(source, f"{s3.url}/out", 2).orphaned == [f"{s3.url}/out/d.png"]
    assert [path for path in locations if path.endswith(("a.png", "b.png", "c.png"))] == []


def test_keep_times_applies_to_new_and_finished_results():
    kd.quantize("in/a.png", "out", 2)
    for time_ns in 10**18 + 1, 2 * 10**17:
        for path in Path("in").rglob("*.png"):
            os.utime(path, ns=(0, time_ns))
        kd.quantize("in", "out", 2, keep_times=True)
        assert [path.stat().st_mtime_ns for path in Path("out").rglob("*.png")] == [time_ns] * 3


def test_keep_times_reads_the_time_of_a_remote_input_and_refuses_a_remote_output(s3):
    url = s3.upload_path(Path("in/a.png").absolute())
    summary = kd.quantize(url, "a.png", 2, keep_times=True)
    assert not summary.notes
    assert os.stat("a.png").st_mtime_ns % 10**9 == 0  # S3 reports whole seconds.
    with pytest.raises(kd.UsageError, match="file system"):
        kd.quantize("in", f"{url}-out", 2, keep_times=True)


@pytest.mark.parametrize("inputs", ["in", "in/a.png"])
@pytest.mark.parametrize("name", ["x.nc", "x.GPKG", "x.jpg", "x.geojson", "-"])
def test_output_named_like_another_format_is_refused(inputs, name):
    with pytest.raises(kd.UsageError, match="slash"):
        kd.segment(inputs, name, 2)
    assert os.listdir() == ["in"]
    assert kd.segment(inputs, f"{name}/", 2).done
    assert kd.segment(inputs, name, 2).skipped


def test_job_file_keeps_trailing_slash_and_has_archive_options():
    Path("job.toml").write_text(
        "command = 'segment'\ninputs = 'in'\noutput = 'x.nc/'\n"
        "exclude = 'box'\nprune = true\nkeep-times = true\n"
    )
    job = load_job("job.toml").resolve_relative_paths()
    assert job.output.endswith("/x.nc/")
    assert (job.settings.exclude, job.settings.prune) == (("box",), True)


def test_verify_names_each_problem_and_the_next_run_repairs_them():
    for name in "def":
        shutil.copy("in/a.png", f"in/{name}.png")
    kd.quantize("in", "out", 2)
    expected = Path("out/a.png").read_bytes()
    assert kd.verify("out").exit_status == 0
    flip_last_byte("out/a.png")
    Path("out/f.png").write_bytes(b"truncated")
    os.remove("out/b.png")
    shutil.copy("in/b.png", "in/d.png")
    os.remove("in/e.png")
    os.utime("in/box/c.png", (0, 0))
    for _ in range(2):
        result = kd.verify("out")
        problems = [result.changed, result.missing, result.stale, result.orphaned]
        assert list(map(get_names, problems)) == [
            *(["out/a.png", "out/f.png"], ["out/b.png"], ["out/d.png"], ["out/e.png"])
        ]
        assert (result.results, result.exit_status) == (6, 3)
    assert kd.quantize("in", "out", 2, prune=True).done == 4
    assert Path("out/a.png").read_bytes() == expected
    assert kd.verify("out").exit_status == 0


@pytest.mark.parametrize("kind", ["stack", "store", "palette"])
def test_verify_follows_a_moved_project_and_checks_every_input(kind):
    for name in "ab":
        Image.fromarray(np.asarray(Image.open(f"in/{name}.png"))[..., 0]).save(f"in/{name}.png")
    inputs, output = ["in/a.png", "in/b.png"], "out/x.zarr"
    if kind == "palette":
        run_job(Job("fit", tuple(inputs), output := "out/x.json", Settings()))
    else:
        kd.segment(inputs if kind == "stack" else inputs[1], output, 2, stack=kind == "stack")
    os.mkdir("moved")
    for name in "in", "out":
        os.rename(name, f"moved/{name}")
    assert str(kd.verify(f"moved/{output}")).endswith("no problems")
    shutil.copy("moved/in/a.png", "moved/in/b.png")
    assert get_names(kd.verify(f"moved/{output}").stale) == [f"moved/{output}"]


def test_verify_without_a_ledger_is_refused():
    with pytest.raises(kd.OutputError, match="no ledger"):
        kd.verify("in")


@pytest.mark.slow
def test_verify_command_runs_on_a_cluster(cli, dask_cluster):
    kd.quantize("in", "out", 2)
    flip_last_byte("out/a.png")
    arguments = ["verify", "out", "--scheduler-file", dask_cluster.scheduler_file]
    assert get_names(cli.run_json_command(*arguments, status=3)["changed"]) == ["out/a.png"]
    assert cli.get_job_state() == "stopped"


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
def test_full_stdout_gives_an_error_message():
    kd.quantize("in", "out", 2)
    with open("/dev/full", "w") as stdout:
        command = [*PROGRAM, "status", "out", "--json"]
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert process.stderr == "Error: Cannot write to stdout: No space left on device.\n"
