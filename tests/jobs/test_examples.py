"""The examples in jobs/ run without modification."""

import csv
import os
import shutil
import sys

import numpy as np
import pytest
import rasterio

from tests.clusters import REPOSITORY_ROOT, run_and_capture, wait_until, write_cluster_file
from tests.jobs.harness import read_output_files, run_baseline

pytestmark = pytest.mark.slow


@pytest.fixture
def jobs_directory(cli):
    ignore = shutil.ignore_patterns("samples")
    jobs_directory = shutil.copytree(
        REPOSITORY_ROOT / "jobs", cli.directory / "jobs", ignore=ignore
    )
    run_and_capture(sys.executable, jobs_directory / "make_samples.py")
    return jobs_directory


def test_example_jobs_succeed_and_rerun_does_nothing(cli, jobs_directory):
    job_files = sorted(jobs_directory.glob("*.toml"), key=lambda job_file: "apply" in job_file.name)
    summaries = {job_file.stem: cli.run_json_command("run", job_file) for job_file in job_files}
    output_directory = cli.directory / "demo-output"
    assert summaries["photo-archive"]["done"] == 8
    assert summaries["apply-palette"]["centers"] == summaries["fit-palette"]["centers"]
    for name, source in {"large-scene": "scene.tif", "apply-palette": "next-scene.tif"}.items():
        with (
            rasterio.open(jobs_directory / "samples" / source) as scene,
            rasterio.open(output_directory / name / "classes.tif") as classes,
        ):
            assert (classes.crs.to_epsg(), classes.transform) == (32632, scene.transform)
            assert np.array_equal(classes.read(1) == 0, scene.read(1) == 0)
    assert "Size reduction" in (output_directory / "photo-archive/report.html").read_text()
    assert "Size reduction" not in (output_directory / "fit-palette/report.html").read_text()
    with open(output_directory / "large-scene/classes.csv", encoding="utf-8-sig") as table:
        assert len(list(csv.DictReader(table))) == 6

    run_and_capture(sys.executable, jobs_directory / "make_samples.py")
    for job_file in job_files:
        assert (output_directory / job_file.stem / "report.html").exists()
        assert cli.run_json_command("run", job_file)["done"] == 0


def test_slurm_submit_script_matches_local_run(cli, jobs_directory, slurm, monkeypatch):
    baseline = run_baseline(cli, ["quantize", jobs_directory / "samples/photos", "-k", 32])
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    cluster_path = write_cluster_file(cli.directory, "slurm.yaml", slurm.kwargs, scale=1)
    command = [
        jobs_directory / "submit-slurm.sh",
        "jobs/photo-archive.toml",
        "--cluster",
        cluster_path,
    ]
    job_id = run_and_capture(*command, cwd=cli.directory).split()[-1]
    wait_until(lambda: not slurm.list_jobs(), 300)
    assert "8 done" in (cli.directory / f"kmeans-dask-{job_id}.log").read_text()
    assert (
        read_output_files(cli.directory / "demo-output/photo-archive").items()
        > baseline.files.items()
    )
