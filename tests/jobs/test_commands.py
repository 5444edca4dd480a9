"""Reruns, reports, error messages and progress output of the commands."""

import contextlib
import csv
import hashlib
import os
import pty
import re
import subprocess
import termios

import numpy as np
import pytest
import zarr
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.batch.driver import run_job
from kmeans_dask.batch.job import Job
from kmeans_dask.settings import Settings
from tests.jobs.harness import (
    PHOTO_READ,
    PHOTO_WRITTEN,
    PROGRAM,
    SimulatedInterrupt,
    get_done_and_skipped,
    make_interrupting_callback,
    make_photos,
    read_output_files,
)


@pytest.fixture
def inputs(cli):
    return make_photos(cli.directory, 6)


def test_rerun_processes_changed_inputs_with_saved_palette(inputs, tmp_path):
    first_summary = kd.quantize(inputs, output := tmp_path / "out")
    assert get_done_and_skipped(kd.quantize(inputs, output)) == (0, 6)
    (output / "roll0/000.png").unlink()
    assert get_done_and_skipped(second_summary := kd.quantize(inputs, output)) == (1, 5)
    assert not second_summary.notes
    for name in ("roll0/001.png", "new.png"):
        Image.new("RGB", (9, 9), "white").save(inputs / name)
    assert get_done_and_skipped(third_summary := kd.quantize(inputs, output)) == (2, 5)
    assert "2 files used the saved shared palette" in str(third_summary)
    lightest = tuple(
        first_summary.centers[np.square(first_summary.centers - 255.0).sum(axis=1).argmin()]
    )
    assert Image.open(output / "roll0/001.png").convert("RGB").getcolors() == [(81, lightest)]


@pytest.mark.parametrize("stage", ["Reading", "Fitting", "Writing"])
def test_overwrite_restarts_finished_job_and_resumes_interrupted_job(inputs, tmp_path, stage):
    kd.quantize(inputs, output := tmp_path / "out")
    with pytest.raises(kd.OutputError, match="n_clusters was 16, now 4"):
        kd.quantize(inputs, output, 4)
    assert get_done_and_skipped(kd.quantize(inputs, output, overwrite=True)) == (6, 0)
    with pytest.raises(SimulatedInterrupt):
        kd.quantize(inputs, output, overwrite=True, progress=make_interrupting_callback(stage))
    expected = (5, 1) if stage == "Writing" else (6, 0)
    assert get_done_and_skipped(kd.quantize(inputs, output, overwrite=True)) == expected


def test_interrupted_overwrite_is_completed_without_overwrite(inputs, tmp_path):
    kd.quantize(inputs, output := tmp_path / "out")
    with pytest.raises(SimulatedInterrupt):
        kd.quantize(
            inputs,
            output,
            2,
            overwrite=True,
            workers=1,
            progress=make_interrupting_callback("Writing"),
        )
    kd.quantize(inputs, output, 2)
    kd.quantize(inputs, tmp_path / "baseline", 2)
    assert read_output_files(output) == read_output_files(tmp_path / "baseline")


def test_inputs_with_equal_size_and_mtime_get_separate_palettes(tmp_path):
    def write_array(name, min_value):
        values = np.random.default_rng(0).integers(
            min_value, min_value + 50, (256, 256, 3), np.uint8
        )
        np.save(tmp_path / name, values)
        os.utime(tmp_path / name, (0, 0))
        return tmp_path / name

    def interrupt_writing(stage, done, total, unit):
        if (stage, unit) == ("Writing", "pixels"):
            raise SimulatedInterrupt

    dark, light, options = write_array("a.npy", 0), write_array("b.npy", 200), {"chunk_size": 64}
    with pytest.raises(SimulatedInterrupt):
        kd.quantize(
            tmp_path / "b*.npy",
            tmp_path / "out",
            per_image=True,
            progress=interrupt_writing,
            **options,
        )
    kd.quantize([dark, light], tmp_path / "out", per_image=True, **options)
    assert np.array(Image.open(tmp_path / "out/a.png").convert("RGB")).max() < 50


def test_skip_if_larger_is_recorded_in_summary_and_manifest(cli, inputs):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    Image.fromarray(noise).save(inputs / "small.jpg", quality=5)
    (inputs / "empty.png").touch()
    assert "1 output is larger than the input" in str(kd.quantize(inputs, cli.directory / "all"))
    (job := cli.directory / "job.toml").write_text("command='quantize'\ninputs='in'\noutput='out'")
    summary = cli.run_json_command("run", job, "--skip-if-larger", status=3)
    assert (summary["done"], summary["skipped"], summary["failed"]) == (6, 1, 1)
    output_files = read_output_files(cli.directory / "out")
    assert b"empty.png" in output_files.pop("report.html")
    rows = list(csv.DictReader(output_files.pop("manifest.csv").decode("utf-8-sig").splitlines()))
    assert sorted(row["status"] for row in rows) == [*["done"] * 6, "failed", "larger"]
    digests = {hashlib.sha256(data).hexdigest() for data in output_files.values()}
    assert {row["sha256"] for row in rows} == {*digests, ""}


def test_report_is_rewritten_only_when_outdated(inputs, tmp_path):
    def run_and_stat_manifest():
        kd.quantize(inputs, tmp_path / "out", report=True)
        path = tmp_path / "out/manifest.csv"
        return len(path.read_text().splitlines()) - 1, path.stat().st_mtime_ns

    assert run_and_stat_manifest() == run_and_stat_manifest()
    (inputs / "roll0/000.png").unlink()
    assert run_and_stat_manifest()[0] == 6
    assert (tmp_path / "out/manifest.csv").read_text().count('"orphaned"') == 1
    Image.new("RGB", (9, 9)).save(inputs / "new.png")
    kd.quantize(inputs, tmp_path / "out")
    assert run_and_stat_manifest()[0] == 7


def test_dry_run_writes_nothing(cli, inputs):
    (inputs / "empty.png").touch()
    cli.clear_events()
    dry_run = cli.run_json_command(
        "quantize", inputs, "-o", "out", "--dry-run", "--report", "--detach"
    )
    assert (dry_run["files"], dry_run["failed"], dry_run["pixels"]) == (7, 1, 6 * 48 * 48)
    assert sorted(os.listdir(cli.directory)) == ["events", "in"]
    summary = kd.quantize(inputs, cli.directory / "out")
    assert dry_run["strategy"] == summary.palette.strategy
    assert all(map(os.path.exists, dry_run["outputs"]))


def test_color_list_output_for_float_input_fails_before_fit(tmp_path):
    zarr.create_array(store := tmp_path / "a.zarr", data=np.eye(300, dtype="f4"), chunks=(64, 64))
    job = Job("fit", (str(store),), str(tmp_path / "a.gpl"), Settings())
    with pytest.raises(kd.OutputError, match="can hold only colours"):
        run_job(job, make_interrupting_callback(""))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "location"), [("quantize", "local"), ("fit", "local"), ("quantize", "cluster")]
)
def test_verbose_prints_traceback_of_failed_input(cli, inputs, command, location, request):
    os.truncate(photo := inputs / "roll0/000.png", 1000)
    arguments = [command, photo, "-o", "a.png"]
    if location == "cluster":
        arguments += ["--scheduler", request.getfixturevalue("dask_cluster").address]
        [message] = cli.run_command(*arguments, status=1).stderr.splitlines()
        assert str(photo) in message
    assert "/io/formats/image/" in cli.run_command(*arguments, "-v", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["quantize", "in", "-o", "out", "-k", 0], 2, "--n-clusters is 0"),
        (["quantize", "missing", "-o", "out"], 1, "missing does not exist"),
        (["run", "job.toml"], 2, "Did you mean 'n_clusters'?"),
        (["status", "out"], 1, "No job has written"),
        (["stop", "out"], 1, "No job has written"),
    ],
)
def test_user_error_prints_one_line(cli, inputs, arguments, status, message):
    (cli.directory / "job.toml").write_text("n_cluster = 3")
    process = cli.run_command(*arguments, status=status)
    [line] = process.stderr.splitlines()
    assert (message in line, process.stdout) == (True, "")


@pytest.mark.slow
def test_terminal_shows_progress_bar(cli, photos):
    cli.set_fault(PHOTO_WRITTEN, after=100, pause_at=10)
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 100))
    command = [*PROGRAM, "quantize", photos, "-o", cli.directory / "out", "--workers", "1"]
    with subprocess.Popen(command, stderr=terminal_fd, env=os.environ | cli.env):
        os.close(terminal_fd)
        terminal_output = b""
        with contextlib.suppress(OSError):  # Raised once the process has closed the terminal.
            while block := os.read(controller_fd, 4096):
                terminal_output += block
    os.close(controller_fd)
    assert re.search(
        r"\rWriting: +\d+%\|.*\| \d+/60 \[\d\d:\d\d<\d\d:\d\d", terminal_output.decode()
    )
    assert "60 done" in terminal_output.decode()


@pytest.mark.slow
@pytest.mark.parametrize("quiet", [False, True])
def test_log_has_progress_lines_unless_quiet(cli, photos, quiet):
    cli.set_fault(PHOTO_READ, after=3, pause_at=3)
    process = cli.start_command("quantize", photos, "-o", "out", "--workers", 1, *["-q"] * quiet)
    cli.wait_for_blocked_pid()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    cli.clear_fault()
    assert process.wait(60) == 0
    log = cli.read_log(process)
    assert re.match(r"\Z" if quiet else r"Reading headers: \d+ of 60 files\n", log)


@pytest.mark.slow
def test_streamed_png_reports_monotonic_progress(tmp_path):
    gradient = np.linspace(0, 255, 9000).astype(np.uint8)
    Image.fromarray(np.broadcast_to(gradient[:, None, None], (9000, 9000, 3))).save(
        png := tmp_path / "a.png", compress_level=1
    )
    events = []
    kd.quantize(png, tmp_path / "b.png", progress=lambda *event: events.append(event))
    for stage in ("Fitting", "Writing"):
        done_counts = [done for name, done, *_ in events if name == stage]
        assert len(set(done_counts)) > 10
        assert (done_counts, done_counts[-1]) == (sorted(done_counts), 9000**2)


def test_output_option_overrides_job_file(inputs, cli):
    (inputs / "job.toml").write_text('command = "quantize"\ninputs = ["roll0"]\n')
    cli.run_command("run", inputs / "job.toml", "-o", "override")
    assert len(list(cli.directory.glob("override/*.png"))) == 6
