"""A harness that runs the real command line, and blocks or kills it at a chosen read or write."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zarr
from PIL import Image

from kmeans_dask.batch.state.status import read_status
from tests.clusters import REPOSITORY_ROOT, ProcessManager, wait_until

PROGRAM = [sys.executable, "-m", "kmeans_dask"]
SCENE_TILE_COUNT = 16
# Patterns of the events that `fault_injection/sitecustomize.py` logs.
PHOTO_READ, PHOTO_WRITTEN = r"read .*\d\.png", r"wrote .*\d\.png"
TILE_READ, TILE_WRITTEN = r"read .*/c/", r"wrote .*/pieces/"


class CliHarness(ProcessManager):
    """Runs commands in `directory`, and logs reads below any `in/` and all writes of outputs."""

    def __init__(self, directory):
        super().__init__(directory)
        self.event_directory = directory / "events"
        self.event_directory.mkdir()
        import_paths = [Path(__file__).with_name("fault_injection"), REPOSITORY_ROOT]
        self.env = {
            "TEST_EVENT_DIRECTORY": str(self.event_directory),
            "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
        }
        self.detached_pids = []

    def run_command(self, *arguments, status=0, **options):
        """Run a command to completion, and assert that its exit status is `status`."""
        result = subprocess.run(
            [*PROGRAM, *map(str, arguments)],
            cwd=self.directory,
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            **options,
        )
        assert result.returncode == status, result.stderr
        return result

    def run_json_command(self, *arguments, **options):
        return json.loads(self.run_command(*arguments, "--json", **options).stdout)

    def start_command(self, *arguments):
        return self.start(*PROGRAM, *arguments, env=self.env)

    def read_log(self, process):
        return (self.directory / f"process-{self.processes.index(process)}.log").read_text()

    def set_fault(self, pattern, after=0, *, pause_at=None, kill_process=False):
        """Block or kill each process whose event matches `pattern`, after `after` such events.

        Matching event number `pause_at` sleeps for over a second, so that a checkpoint is due.
        """
        self.clear_events()
        fault = {
            "pattern": pattern,
            "after": after,
            "pause_at": pause_at,
            "kill_process": kill_process,
        }
        (self.event_directory / "fault").write_text(json.dumps(fault))

    def wait_for_blocked_pid(self):
        """Wait until the fault blocks a process, and return its ID."""
        markers = wait_until(lambda: list(self.event_directory.glob("blocked-*")))
        return int(markers[0].name.removeprefix("blocked-"))

    def clear_fault(self):
        (self.event_directory / "fault").unlink(missing_ok=True)

    def clear_events(self):
        (self.event_directory / "log").write_text("")
        for marker in self.event_directory.glob("blocked-*"):
            marker.unlink()

    def get_events(self, pattern):
        """Return the path of each logged event that matches `pattern`."""
        lines = (self.event_directory / "log").read_text(errors="surrogateescape").splitlines()
        return [line.partition(" ")[2] for line in lines if re.search(pattern, line)]

    def get_job_state(self, output="out"):
        return read_status(str(self.directory / output)).state


def make_photos(directory, count, edge=48):
    """Write `count` square PNGs below `directory/in`, 25 to a subdirectory, and return `in`."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = directory / "in" / f"roll{index // 25}" / f"{index:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 192, 3) + rng.integers(0, 64, (edge, edge, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return directory / "in"


def make_scene(directory):
    """Write a four-band Zarr array of `SCENE_TILE_COUNT` chunks, and return its path."""
    values = np.random.default_rng(0).integers(0, 10_000, (256, 256, 4), np.uint16)
    zarr.create_array(directory / "in/scene.zarr", data=values, chunks=(64, 64, 4))
    return directory / "in/scene.zarr"


def read_output_files(directory):
    """Return the content of every file except job state, including stray temporary files."""
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if path.is_file() and ".kmeans-dask" not in name
    }


def get_done_inputs(output):
    """Return the inputs with a 'done' record in the journal of `output`."""
    lines = (
        line for segment in output.rglob("*.jsonl") for line in segment.read_text().splitlines(True)
    )
    records = (json.loads(line) for line in lines if line.endswith("\n"))
    names = [record["input"] for record in records if record.get("status") == "done"]
    root = names and json.loads((output / ".kmeans-dask/state.json").read_text())["root"]
    return {f"{root}/{name}" for name in names}


class Baseline(NamedTuple):
    """The result of an uninterrupted run."""

    files: dict
    summary: dict
    event_count: int


def run_baseline(cli, arguments, pattern="read", name=""):
    """Run a job into `baseline/<name>`, and count its events that match `pattern`."""
    cli.clear_events()
    summary = cli.run_json_command(*arguments, "-o", f"baseline/{name}")
    files = read_output_files(cli.directory / "baseline")
    return Baseline(files, summary, len(cli.get_events(pattern)))


def get_done_and_skipped(summary):
    return summary.done, summary.skipped


class SimulatedInterrupt(Exception):
    pass


def make_interrupting_callback(stage_prefix):
    """Return a progress callback that raises at the first progress of a matching stage."""

    def report_progress(stage, done, total, unit):
        if stage.startswith(stage_prefix) and done:
            raise SimulatedInterrupt

    return report_progress
