"""Tests of --detach and of the status and stop commands."""

import os
import signal
from pathlib import Path

import pytest

from tests.clusters import has_exited, wait_until, write_cluster_file
from tests.jobs.harness import (
    PHOTO_READ,
    PHOTO_WRITTEN,
    PROGRAM,
    get_done_inputs,
    make_photos,
    read_output_files,
    run_baseline,
)


def test_detached_job_survives_sighup_and_can_be_stopped_and_resumed(cli, photos):
    baseline = run_baseline(cli, arguments := ["quantize", photos])
    arguments += ["-o", "out", "--detach"]
    cli.set_fault(PHOTO_WRITTEN, after=40)
    shell = cli.start("sh", "-c", '"$@" && sleep 600', "sh", *PROGRAM, *arguments, env=cli.env)
    cli.detached_pids.append(driver_pid := cli.wait_for_blocked_pid())
    wait_until(lambda: "kmeans-dask status" in cli.read_log(shell))
    os.killpg(shell.pid, signal.SIGHUP)
    shell.wait()
    wait_until(lambda: cli.run_json_command("status", "out")["stage"] == "Writing")
    status = wait_until(
        lambda: (current := cli.run_json_command("status", "out"))["done"] >= 10 and current
    )
    assert (status["state"], status["pid"], status["total"]) == ("running", driver_pid, 60)
    assert "another run" in cli.run_command(*arguments, status=1).stderr

    assert "Stopped" in cli.run_command("stop", "out").stdout
    assert cli.get_job_state() == "stopped"
    wait_until(lambda: has_exited(driver_pid))
    cli.clear_fault()
    log_path = Path(cli.run_json_command(*arguments)["log"])
    assert cli.get_job_state() in ("running", "finished")
    wait_until(lambda: " already done in " in log_path.read_text())
    assert cli.get_job_state() == "finished"
    assert read_output_files(cli.directory / "out") == baseline.files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["-k", 5], 1, "other settings"),
        (["--report"], 1, "report.html exists"),
        (["--cluster", "absent.yaml"], 2, "absent.yaml"),
        (["--scheduler-file", "absent.json"], 1, "absent.json"),
        (["absent.png"], 1, "does not exist"),
    ],
)
def test_detach_reports_the_same_errors_as_a_foreground_run(cli, options, status, message):
    cli.run_command(*(arguments := ["quantize", make_photos(cli.directory, 2), "-o", "out"]))
    (cli.directory / "out/report.html").write_text("user file")
    assert message in cli.run_command(*arguments, "--detach", *options, status=status).stderr


@pytest.mark.slow
def test_status_shows_the_error_of_a_failed_detached_job(cli):
    (cli.directory / os.fsdecode(b"caf\xe9.png")).touch()
    cli.run_command("quantize", os.fsdecode(b"caf\xe9.png"), "-o", "a.png", "--detach")
    wait_until(lambda: cli.get_job_state("a.png") == "failed")
    assert r"caf\xe9.png is empty" in cli.run_command("status", "a.png").stdout


@pytest.mark.slow
def test_detached_job_starts_its_own_cluster_and_writes_to_s3(cli, s3):
    baseline = run_baseline(cli, arguments := ["quantize", make_photos(cli.directory, 4)])
    arguments += [
        "-o",
        f"{s3.url}/out",
        "--cluster",
        write_cluster_file(cli.directory, "local.yaml"),
    ]
    log_path = Path(cli.run_json_command(*arguments, "--detach")["log"])
    wait_until(lambda: "4 done" in log_path.read_text())
    log_path.unlink()
    assert read_output_files(s3.download_path("out", cli.directory)) == baseline.files


@pytest.mark.slow
@pytest.mark.parametrize("kill_signal", [signal.SIGKILL, signal.SIGTERM])
def test_remote_driver_resumes_after_its_worker_is_killed(cli, photos, start_cluster, kill_signal):
    baseline = run_baseline(cli, arguments := ["quantize", photos])
    cli.run_command(*arguments, "-o", "out")
    cluster = start_cluster(1)
    cli.set_fault(PHOTO_WRITTEN, after=40)
    cli.run_command(
        *arguments, "-o", "out", "--overwrite", "--detach", "--scheduler", cluster.address
    )
    assert (
        cli.wait_for_blocked_pid()
        == cluster.workers[0].pid
        == cli.run_json_command("status", "out")["pid"]
    )
    journal = cli.directory / "out/.kmeans-dask/journal/00000002.jsonl"
    wait_until(lambda: journal.read_text().count('"done"') >= 10)
    cluster.workers[0].send_signal(kill_signal)
    wait_until(lambda: cli.get_job_state() != "running")
    cluster.kill(cluster.workers[0])
    cli.clear_fault()
    cli.clear_events()
    cluster.add_workers(1)
    wait_until(lambda: cli.get_job_state() == "finished")
    assert read_output_files(cli.directory / "out") == baseline.files
    assert 0 < len(cli.get_events(PHOTO_WRITTEN)) <= 50


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [PHOTO_READ, PHOTO_WRITTEN])
def test_remote_driver_stops_on_request(cli, photos, start_cluster, pattern):
    baseline = run_baseline(cli, arguments := ["quantize", photos])
    arguments += ["-o", "out", "--scheduler", start_cluster(1).address]
    cli.set_fault(pattern, after=30)
    cli.run_command(*arguments, "--detach")
    cli.wait_for_blocked_pid()
    assert "Stopped" in cli.run_command("stop", "out").stdout
    assert cli.get_job_state() == "stopped"
    cli.clear_fault()
    assert len(get_done_inputs(cli.directory / "out")) < 60
    cli.run_command(*arguments)
    assert read_output_files(cli.directory / "out") == baseline.files


@pytest.mark.slow
def test_queued_job_starts_with_a_worker_unless_stopped_or_superseded(cli, start_cluster):
    cluster = start_cluster(0)
    arguments = [
        "quantize",
        make_photos(cli.directory, 2),
        "--detach",
        "--scheduler",
        cluster.address,
    ]
    cli.run_command(*arguments, "-o", "stopped")
    assert cli.run_command("status", "stopped").stdout.startswith("queued")
    cli.run_command("stop", "stopped")
    cli.run_command(*arguments, "-o", "out", "-k", 2)
    cli.run_command(*arguments, "-o", "out", "-k", 3)
    cluster.add_workers(1)
    wait_until(lambda: cli.get_job_state() == "finished")
    assert cli.run_json_command("quantize", "in", "-o", "out", "-k", 3)["skipped"] == 2
    assert cli.get_job_state("stopped") == "stopped"
    assert not read_output_files(cli.directory / "stopped")


@pytest.mark.slow
def test_stop_interrupts_a_driver_that_reports_no_progress(cli):
    # The driver reads and fits a small image itself, without calling the progress callback.
    photo = make_photos(cli.directory, 1) / "roll0/000.png"
    cli.set_fault(PHOTO_READ, after=1)
    process = cli.start_command("quantize", photo, "-o", "out/a.png")
    cli.wait_for_blocked_pid()
    assert "Stopped" in cli.run_command("stop", "out/a.png").stdout
    assert process.wait(60) == 1
    assert not (cli.directory / "out").exists()
