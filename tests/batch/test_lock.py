import contextlib
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from kmeans_dask.batch.state import heartbeat
from kmeans_dask.batch.state.heartbeat import Heartbeat
from kmeans_dask.batch.state.lock import RunLock
from kmeans_dask.batch.state.paths import DirectoryOutput, FileOutput
from kmeans_dask.batch.state.status import read_status, request_stop
from kmeans_dask.cli.status import format_status
from kmeans_dask.errors import InputError, OutputError
from kmeans_dask.formatting import format_bytes, format_duration
from tests.batch.helpers import create_files

CONTENDER_SCRIPT = """
import sys
from kmeans_dask.batch.state.lock import RunLock
from kmeans_dask.batch.state.paths import DirectoryOutput
from kmeans_dask.errors import OutputError

print("ready", flush=True)
input()
try:
    with RunLock(DirectoryOutput(sys.argv[1]), keep_heartbeat=True) as lock:
        print("holding", flush=True)
        lock.stop_event.wait()
except OutputError as error:
    print(error, flush=True)
"""


@pytest.fixture
def start_contenders():
    """Return a function that races `count` processes for a lock, and returns the holders."""
    with contextlib.ExitStack() as stack:

        def start_processes(output, count=1):
            command = [sys.executable, "-c", CONTENDER_SCRIPT, str(output)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes = [
                stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)
            ]
            for process in processes:
                stack.callback(process.kill)
                assert process.stdout.readline() == "ready\n"
            for process in processes:
                print(file=process.stdin, flush=True)
            replies = [process.stdout.readline() for process in processes]
            assert all(reply == "holding\n" or "another run" in reply for reply in replies)
            return [
                process
                for process, reply in zip(processes, replies, strict=True)
                if reply == "holding\n"
            ]

        yield start_processes


@pytest.fixture
def short_heartbeat_interval(monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_INTERVAL_SECONDS", 0.02)


def write_heartbeat(output, **fields):
    heartbeat_fields = {
        "host": "node7",
        "pid": 41,
        "started": time.time(),
        "updated": time.time(),
    } | fields
    create_files(output, ".kmeans-dask/runs/1.json", content=json.dumps(heartbeat_fields).encode())


def test_exactly_one_contender_acquires_the_lock_also_after_a_kill(tmp_path, start_contenders):
    (holder,) = start_contenders(tmp_path, 3)
    status = read_status(str(tmp_path))
    assert (status.state, status.pid) == ("running", holder.pid)
    holder.kill()
    os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)  # A zombie keeps its PID.
    assert read_status(str(tmp_path)).state == "dead"
    assert not request_stop(str(tmp_path))
    (successor,) = start_contenders(tmp_path, 3)
    assert request_stop(str(tmp_path))
    assert successor.wait() == 0
    assert read_status(str(tmp_path)).state == "stopped"
    assert len(os.listdir(tmp_path / ".kmeans-dask/runs")) == 1


@pytest.mark.slow
def test_lock_is_exclusive_on_s3(s3, start_contenders):
    (holder,) = start_contenders(output := f"{s3.url}/out", 2)
    holder.kill()
    holder.wait()
    assert read_status(output).state == "dead"
    (successor,) = start_contenders(output, 2)
    assert request_stop(output)
    assert successor.wait() == 0


def test_reused_pid_does_not_hold_the_lock(tmp_path):
    host, pid_namespace = heartbeat.get_host_identity()
    write_heartbeat(tmp_path, host=host, pid_space=pid_namespace, pid=os.getpid(), updated=1.0)
    assert read_status(str(tmp_path)).state == "dead"


def test_stored_heartbeat_keeps_its_field_names(tmp_path):
    write_heartbeat(tmp_path, updated=1.0)
    with RunLock(DirectoryOutput(str(tmp_path))):
        fields = json.loads((tmp_path / ".kmeans-dask/runs/2.json").read_text())
    assert fields["follows_a_death"] is True
    assert fields["pid_space"] == heartbeat.get_host_identity()[1]


def test_empty_lock_file_does_not_hold_the_lock(tmp_path):
    with RunLock(
        DirectoryOutput(str(create_files(tmp_path, ".kmeans-dask/runs/1.json", content=b"")))
    ):
        assert read_status(str(tmp_path)).pid == os.getpid()


@pytest.mark.usefixtures("short_heartbeat_interval")
def test_remote_run_holds_the_lock_while_it_sends_heartbeats(tmp_path, monkeypatch):
    with RunLock(DirectoryOutput(str(tmp_path))):
        monkeypatch.setattr(Heartbeat, "is_local", lambda self: False)
        with (
            pytest.raises(OutputError, match="another run"),
            RunLock(DirectoryOutput(str(tmp_path))),
        ):
            pass


@pytest.mark.usefixtures("short_heartbeat_interval")
def test_remote_lock_expires_even_if_its_clock_is_ahead(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_TIMEOUT_SECONDS", 0.5)
    write_heartbeat(tmp_path, updated=time.time() + 3600)
    with RunLock(DirectoryOutput(str(tmp_path))):
        assert read_status(str(tmp_path)).pid == os.getpid()
    assert "node7" in caplog.text


@pytest.mark.usefixtures("short_heartbeat_interval")
def test_run_with_the_same_token_takes_over_and_stops_the_holder(tmp_path):
    output, stop_called = str(tmp_path), threading.Event()
    with (
        RunLock(DirectoryOutput(output), token="t", on_stop=stop_called.set),
        RunLock(DirectoryOutput(output), token="t") as successor,
    ):
        assert stop_called.wait(60)
        assert not successor.stop_event.is_set()
        assert read_status(output).token is None


@pytest.mark.parametrize(
    ("name", "output_type"),
    [("new/out", DirectoryOutput), ("new/out.png", FileOutput), ("x" * 250 + ".png", FileOutput)],
)
def test_lock_without_other_state_leaves_no_files(tmp_path, name, output_type):
    with RunLock(output_type(output := str(tmp_path / name))):
        assert read_status(output).state == "running"
    assert os.listdir(tmp_path) == []
    with pytest.raises(OutputError, match="No job has written"):
        read_status(output)


def test_output_below_a_file_raises_output_error(tmp_path):
    output = create_files(tmp_path, "file") / "file/out"
    with pytest.raises(OutputError, match="another output"), RunLock(DirectoryOutput(str(output))):
        pass


@pytest.mark.usefixtures("short_heartbeat_interval")
def test_status_shows_progress_and_failures(tmp_path):
    with RunLock(DirectoryOutput(output := str(tmp_path)), keep_heartbeat=True) as lock:
        for index in range(12):
            lock.record_failure(f"caf\udce9\x1b[2J{index}.png", "it is truncated")
        lock.set_progress("writing", 0, 4000)
        lock.set_progress("writing", 1000, 4000)
        while (status := read_status(output)).done != 1000:
            time.sleep(0.01)
    assert status.remaining_seconds == pytest.approx(3000 / status.rate)
    lines = format_status(status).splitlines()
    assert lines[1].startswith("writing: 1,000 of 4,000 files (25%), ")
    assert lines[2:4] == ["12 failed:", r"  caf\xe9\x1b[2J0.png: it is truncated"]
    assert lines[-1] == "  and 2 more"
    assert read_status(output).state == "finished"


@pytest.mark.parametrize(
    ("error", "state", "last_line"),
    [
        (
            InputError("ftp://me:secret@127.0.0.1/a is truncated."),
            "failed",
            "ftp://127.0.0.1/a is truncated.",
        ),
        (KeyboardInterrupt(), "stopped", "Run the same command again to finish the job."),
    ],
)
def test_status_shows_the_final_state(tmp_path, error, state, last_line):
    with pytest.raises(type(error)), RunLock(DirectoryOutput(str(tmp_path)), keep_heartbeat=True):
        raise error
    lines = format_status(read_status(str(tmp_path))).splitlines()
    assert (lines[0].split()[0], lines[-1]) == (state, last_line)


def test_sizes_and_durations_round_up_into_the_next_unit():
    sizes = {0: "0 B", 999: "999 B", 99_960: "100 kB", 999_600: "1.0 MB", 2 * 10**15: "2000 TB"}
    assert {count: format_bytes(count) for count in sizes} == sizes
    durations = {0.24: "0.2 s", 9.96: "10 s", 59.6: "1 min 0 s", 3599.7: "1 h 0 min"}
    assert {seconds: format_duration(seconds) for seconds in durations} == durations
