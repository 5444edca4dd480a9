"""After any fault, rerunning the command gives identical outputs and repeats little work."""

import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
import zarr
from PIL import Image

from tests.clusters import wait_until
from tests.jobs.harness import (
    PHOTO_READ,
    PHOTO_WRITTEN,
    PROGRAM,
    SCENE_TILE_COUNT,
    TILE_READ,
    TILE_WRITTEN,
    get_done_inputs,
    make_photos,
    read_output_files,
    run_baseline,
)

LOCAL_FAULT_STATUSES = {"kill": -9, "ctrl-c": 130, "sigterm": 143, "stop": 1}
CLUSTER_FAULT_STATUSES = {"driver": -9, "worker": 0, "scheduler": 1}
SIGNALS = {"ctrl-c": signal.SIGINT, "sigterm": signal.SIGTERM}
SUMMARY_STATISTICS = ("centers", "counts", "n_iter", "sse", "mse")


def parametrize_faults(fast_fault=None):
    marks = {
        name: () if name == fast_fault else pytest.mark.slow
        for name in LOCAL_FAULT_STATUSES | CLUSTER_FAULT_STATUSES
    }
    return pytest.mark.parametrize(
        "fault", [pytest.param(name, marks=mark) for name, mark in marks.items()]
    )


@pytest.fixture
def interrupt_and_rerun(cli, start_cluster, fault):
    """Return a function that applies `fault` once `is_saved()`, and gives the rerun's summary."""

    def run(arguments, is_saved):
        cluster = start_cluster() if fault in CLUSTER_FAULT_STATUSES else None
        process = cli.start_command(
            *arguments, *(["--scheduler", cluster.address] if cluster else [])
        )
        blocked_pid = cli.wait_for_blocked_pid()
        wait_until(is_saved)
        if fault == "stop":
            assert "Stopped" in cli.run_command("stop", arguments[-1]).stdout
        elif fault == "worker":
            os.kill(blocked_pid, signal.SIGKILL)
            cli.clear_fault()
        elif fault == "scheduler":
            cluster.kill(cluster.scheduler)
        else:
            process.send_signal(SIGNALS.get(fault, signal.SIGKILL))
        assert process.wait(60) == (LOCAL_FAULT_STATUSES | CLUSTER_FAULT_STATUSES)[fault], (
            cli.read_log(process)
        )
        expected_states = {
            "kill": "dead",
            "driver": "dead",
            "worker": "finished",
            "scheduler": "failed",
        }
        assert cli.get_job_state(arguments[-1]) == expected_states.get(fault, "stopped")
        assert "Traceback" not in cli.read_log(process)
        if process.returncode > 0:
            assert "same command again" in cli.read_log(process)
        for worker in cluster.workers if cluster else ():
            cluster.kill(worker)
        cli.clear_fault()
        cli.clear_events()
        return cli.run_json_command(*arguments)

    return run


def assert_matches_baseline(cli, summary, baseline):
    assert read_output_files(cli.directory / "out") == baseline.files
    assert [summary.get(name) for name in SUMMARY_STATISTICS] == [
        baseline.summary.get(name) for name in SUMMARY_STATISTICS
    ]


@parametrize_faults(fast_fault="kill")
def test_archive_resumes_after_a_fault_while_writing(cli, photos, interrupt_and_rerun):
    baseline = run_baseline(cli, arguments := ["quantize", photos])
    cli.set_fault(PHOTO_WRITTEN, after=40)
    done_inputs = set()

    def is_saved():
        done_inputs.update(get_done_inputs(cli.directory / "out"))
        return len(done_inputs) >= 10

    summary = interrupt_and_rerun([*arguments, "-o", "out"], is_saved)
    assert_matches_baseline(cli, summary, baseline)
    assert summary["skipped"] >= len(done_inputs)
    assert not done_inputs & set(cli.get_events(PHOTO_READ))


@parametrize_faults()
def test_archive_resumes_after_a_fault_while_fitting(cli, photos, interrupt_and_rerun):
    arguments = ["quantize", photos, "--chunk-size", 48]
    baseline = run_baseline(cli, arguments, PHOTO_READ)
    # A photo's header is read once, and then the fit opens it twice.
    cli.set_fault(PHOTO_READ, after=60 + 110, pause_at=60 + 20)
    summary = interrupt_and_rerun(
        [*arguments, "-o", "out"], (cli.directory / "out/.kmeans-dask/blobs/fit").exists
    )
    assert_matches_baseline(cli, summary, baseline)
    assert len(cli.get_events(PHOTO_READ)) < baseline.event_count


@parametrize_faults(fast_fault="ctrl-c")
def test_scene_resumes_after_a_fault_while_fitting(cli, scene, interrupt_and_rerun):
    arguments = ["segment", scene, "--chunk-size", 64, "--cache", 0, "--strategy", "blockwise"]
    arguments += ["--init", "random", "--max-iter", 8]
    baseline = run_baseline(cli, arguments, TILE_READ, "a.tif")
    cli.set_fault(TILE_READ, after=6 * SCENE_TILE_COUNT, pause_at=4 * SCENE_TILE_COUNT + 1)
    checkpoint_path = cli.directory / "out/.a.tif.kmeans-dask/blobs/fit"
    summary = interrupt_and_rerun([*arguments, "-o", "out/a.tif"], checkpoint_path.exists)
    assert_matches_baseline(cli, summary, baseline)
    assert len(cli.get_events(TILE_READ)) <= baseline.event_count - 4 * SCENE_TILE_COUNT


@parametrize_faults()
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.zarr", "a.ome.zarr"])
def test_scene_resumes_after_a_fault_while_writing(cli, scene, interrupt_and_rerun, name):
    arguments = ["segment", scene, "--chunk-size", 64, "--max-iter", 3]
    baseline = run_baseline(cli, arguments, TILE_WRITTEN, name)
    cli.set_fault(TILE_WRITTEN, after=baseline.event_count - 1)

    def is_saved():
        assert not (cli.directory / "out" / name).exists()
        return (
            len(list(cli.directory.glob("out/*.partial/pieces/*/[0-9]*")))
            == baseline.event_count - 1
        )

    summary = interrupt_and_rerun([*arguments, "-o", f"out/{name}"], is_saved)
    assert_matches_baseline(cli, summary, baseline)
    assert len(cli.get_events(TILE_WRITTEN)) <= 1
    assert len(cli.get_events(TILE_READ)) <= SCENE_TILE_COUNT // baseline.event_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pattern"), [("a.png", "pieces/*/0"), ("a.zarr", "store*/*/c/0/0")]
)
def test_corrupt_staged_file_is_rewritten(cli, scene, name, pattern):
    arguments = ["segment", scene, "--chunk-size", 64, "--max-iter", 3]
    baseline = run_baseline(cli, arguments, TILE_WRITTEN, name)
    cli.set_fault(TILE_WRITTEN, after=baseline.event_count - 1, kill_process=True)
    cli.run_command(*arguments, "--workers", 1, "-o", f"out/{name}", status=-9)
    cli.clear_fault()
    [staged_file] = cli.directory.glob(f"out/*.partial/{pattern}")
    os.truncate(staged_file, staged_file.stat().st_size // 2)
    assert_matches_baseline(cli, cli.run_json_command(*arguments, "-o", f"out/{name}"), baseline)


@pytest.fixture
def mount_tmpfs(cli):
    """Return a function that mounts a tmpfs of a given size at `out`, or resizes it."""
    (directory := cli.directory / "out").mkdir()

    def mount(size):
        options = f"size={size}" + ",remount" * directory.is_mount()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", directory]).returncode:
            pytest.skip("cannot mount a tmpfs")

    yield mount
    if directory.is_mount():
        subprocess.run(["umount", directory], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "a.png", "a.tif", "a.zarr"])
@pytest.mark.parametrize("size", ["8k", "28k", "60k"])
def test_full_disk_is_reported_and_the_job_resumes(cli, photos, scene, mount_tmpfs, name, size):
    arguments = ["segment", scene if name else photos, "--chunk-size", 64, "--max-iter", 3]
    baseline = run_baseline(cli, arguments, name=name)
    mount_tmpfs(size)
    [message] = cli.run_command(*arguments, "-q", "-o", f"out/{name}", status=1).stderr.splitlines()
    assert "No space left" in message
    assert "Free disk space" in message
    outputs = {
        path: data
        for path, data in read_output_files(cli.directory / "out").items()
        if path[0] != "."
    }
    assert outputs.items() <= baseline.files.items()
    mount_tmpfs("10m")
    assert_matches_baseline(cli, cli.run_json_command(*arguments, "-o", f"out/{name}"), baseline)


@pytest.mark.slow
def test_file_size_limit_is_reported_and_the_job_resumes(cli):
    inputs = make_photos(cli.directory, 3, edge=300)
    baseline = run_baseline(cli, arguments := ["quantize", inputs, "--per-image"])
    limit_file_size = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    assert (
        "too large"
        in cli.run_command(*arguments, "-o", "out", status=1, preexec_fn=limit_file_size).stderr
    )
    assert not read_output_files(cli.directory / "out")
    assert_matches_baseline(cli, cli.run_json_command(*arguments, "-o", "out"), baseline)


def add_invalid_files(inputs):
    noise = np.random.default_rng(1).integers(200, 256, (300, 300, 3), np.uint8)
    for name in ("cut.png", "cut.jpg", "cut.tif"):
        Image.fromarray(noise).save(inputs / name)
        os.truncate(inputs / name, (inputs / name).stat().st_size // 2)
    (inputs / "empty.png").touch()
    (inputs / "text.jpg").write_text("<html>Not found</html>")
    return {"cut.png", "cut.jpg", "cut.tif", "empty.png", "text.jpg"}


@pytest.mark.parametrize(
    "options",
    [
        [],
        pytest.param(["--per-image"], marks=pytest.mark.slow),
        pytest.param(["--strategy", "blockwise", "--chunk-size", 100], marks=pytest.mark.slow),
    ],
)
def test_invalid_files_fail_individually_and_non_images_are_ignored(cli, options):
    inputs = make_photos(cli.directory, 5)
    baseline = run_baseline(cli, arguments := ["quantize", inputs, *options])
    invalid_names = add_invalid_files(inputs)
    for name in ("Thumbs.db", ".DS_Store", "._000.png", "notes.txt"):
        (inputs / "roll0" / name).write_text("ignored")
    (inputs / "roll0/000.png.aux.xml").write_text("<PAMDataset/>")
    # A sidecar that cannot be parsed may hold a georeference, so its picture fails.
    Image.new("RGB", (8, 8)).save(inputs / "map.png")
    (inputs / "map.png.aux.xml").write_text("<PAMDataset><GeoTransform>")
    invalid_names.add("map.png")
    (inputs / "roll0/loop").symlink_to(inputs)
    for done_count in (5, 0):
        summary = cli.run_json_command(*arguments, "-o", inputs / "out", status=3)
        assert (summary["done"], summary["skipped"], summary["failed"]) == (
            done_count,
            5 - done_count,
            len(invalid_names),
        )
    assert {os.path.basename(failure["input"]) for failure in summary["failures"]} == invalid_names
    assert all(failure["input"] in failure["cause"] for failure in summary["failures"])
    assert sorted(read_output_files(inputs / "out").values()) == sorted(baseline.files.values())
    assert summary.get("centers") == baseline.summary.get("centers")


@pytest.mark.slow
@pytest.mark.parametrize(("options", "read_count"), [([], 0), ([], 2), (["--per-image"], 1)])
def test_file_that_crashes_a_cluster_worker_fails_individually(
    cli, start_cluster, options, read_count
):
    inputs = make_photos(cli.directory, 20)
    baseline = run_baseline(cli, arguments := ["quantize", inputs, *options])
    Image.new("RGB", (48, 48), "white").save(inputs / "roll0/010-faulty.png")
    cli.set_fault(r"faulty\.png", after=read_count, kill_process=True)
    cluster = start_cluster(restart=True)
    summary = cli.run_json_command(
        *arguments, "-o", "out", "--scheduler", cluster.address, status=3
    )
    [failure] = summary["failures"]
    assert "010-faulty.png cannot be processed: the worker process crashed" in failure["cause"]
    assert_matches_baseline(cli, summary, baseline)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--per-image"]])
@pytest.mark.parametrize("file_count", [20, 200])
def test_file_that_crashes_a_local_run_fails_individually(cli, options, file_count):
    inputs = make_photos(cli.directory, file_count)
    baseline = run_baseline(cli, arguments := ["quantize", inputs, *options])
    Image.new("RGB", (48, 48), "white").save(inputs / "roll0/010-faulty.png")
    cli.set_fault(r"faulty\.png", kill_process=True)
    if file_count < 200:  # A small job decodes on threads, so its first run crashes.
        cli.run_command(*arguments, "-o", "out", status=-9)
    [failure] = cli.run_json_command(*arguments, "-o", "out", status=3)["failures"]
    assert "010-faulty.png cannot be processed: the worker process crashed" in failure["cause"]
    assert read_output_files(cli.directory / "out") == baseline.files


@pytest.mark.slow
def test_large_file_that_crashes_terminates_only_the_first_run(cli):
    inputs = make_photos(cli.directory, 3)
    zarr.create_array(inputs / "faulty.zarr", data=np.ones((256, 256, 3), "u1"), chunks=(64, 64, 3))
    cli.set_fault("read .*faulty.zarr/c/", kill_process=True)
    arguments = ["quantize", inputs, "-o", "out", "--per-image", "--chunk-size", 64]
    cli.run_command(*arguments, status=-9)
    for _ in range(2):
        [failure] = cli.run_json_command(*arguments, status=3)["failures"]
        assert "faulty.zarr cannot be processed" in failure["cause"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--detach"]])
def test_input_inaccessible_to_workers_is_reported(cli, photos, start_cluster, options):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("cannot create a mount namespace")
    (cli.directory / "in").mkdir()
    script = 'mount --bind "$0" in && exec "$@"'
    arguments = ["quantize", "in", "-o", "out", "--scheduler", start_cluster(1).address, *options]
    process = cli.start("unshare", "-rm", "sh", "-c", script, photos, *PROGRAM, *arguments)
    assert process.wait(60) == 1
    [message] = cli.read_log(process).splitlines()
    assert "cannot access" in message
    assert not (cli.directory / "out").exists()


@pytest.mark.slow
def test_run_waiting_for_workers_logs_it_and_can_be_stopped(cli, photos, start_cluster):
    process = cli.start_command(
        "quantize", photos, "-o", "out", "--scheduler", start_cluster(0).address
    )
    wait_until(lambda: "Waiting for workers" in cli.read_log(process))
    assert "Stopped" in cli.run_command("stop", "out").stdout
    assert process.wait(60) == 1


@pytest.mark.slow
def test_killed_archive_job_resumes_on_s3(cli, photos, s3):
    baseline = run_baseline(cli, arguments := ["quantize", photos, "--per-image"])
    arguments += ["-o", output := f"{s3.url}/out"]
    cli.set_fault(PHOTO_READ, after=80)
    process = cli.start_command(*arguments)
    cli.wait_for_blocked_pid()
    journal = "out/.kmeans-dask/journal/00000001.jsonl"
    wait_until(lambda: s3.get_object(journal).count(b'"done"') >= 10)
    assert "another run" in cli.run_command(*arguments, status=1).stderr
    cli.kill(process)
    cli.clear_fault()
    assert cli.run_json_command("status", output)["state"] == "dead"
    assert cli.run_json_command(*arguments)["skipped"] >= 10
    assert read_output_files(s3.download_path("out", cli.directory)) == baseline.files
    assert cli.run_json_command(*arguments)["skipped"] == 60
    assert "other settings" in cli.run_command(*arguments, "-k", 4, status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_killed_scene_job_resumes_on_s3(cli, scene, s3, name):
    arguments = ["segment", scene, "--chunk-size", 64, "--workers", 1, "--max-iter", 3]
    baseline = run_baseline(cli, arguments, TILE_READ, name)
    arguments += ["-o", f"{s3.url}/out/{name}"]
    cli.set_fault(TILE_READ, after=baseline.event_count - 1, kill_process=True)
    cli.run_command(*arguments, status=-9)
    cli.clear_fault()
    cli.clear_events()
    summary = cli.run_json_command(*arguments)
    s3.download_path("out", cli.directory)
    assert_matches_baseline(cli, summary, baseline)
    assert len(cli.get_events(TILE_READ)) <= SCENE_TILE_COUNT
