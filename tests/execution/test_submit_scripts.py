"""The scripts in jobs/ pass their arguments to the driver unchanged."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.clusters import REPOSITORY_ROOT, run_and_capture, wait_until, write_cluster_file

UNSAFE_ARGUMENTS = [
    "two words",
    "it's",
    '"quoted"',
    "$(touch ran)",
    "`touch ran`",
    "$HOME",
    "a\\b\nç*",
    "",
]
JOB_FILE = 'Ann\'s "job" $1.toml'

# Records its arguments, and runs a task if the last option is --cluster.
FAKE_CLI_SCRIPT = f"""#!{sys.executable}
import json, os, sys
from kmeans_dask.settings import ExecutionOptions
from kmeans_dask.execution import open_runner

invocation = {{"arguments": sys.argv[1:], "job": os.getenv("SLURM_JOB_ID")}}
if sys.argv[-2] == "--cluster":
    with open_runner(ExecutionOptions(cluster=sys.argv[-1])) as runner:
        invocation["worker_job"] = runner.run_task(lambda: os.getenv("SLURM_JOB_ID"))
with open("invocation.json", "w") as file:
    json.dump(invocation, file)
"""


@pytest.fixture
def install_program(tmp_path, monkeypatch):
    """Yield a function that puts a program on PATH, in a directory whose name needs quoting."""
    directory = tmp_path / 'Bob\'s "scans" $(touch ran)'
    directory.mkdir()
    (directory / JOB_FILE).touch()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")

    def write_program(name, text):
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)

    write_program("kmeans-dask", FAKE_CLI_SCRIPT)
    yield write_program
    assert not list(tmp_path.rglob("ran"))


def read_invocation():
    with open("invocation.json") as file:
        return json.load(file)


def test_pbs_script_passes_arguments_unchanged(install_program):
    # Like PBS, start the job in another directory.
    install_program("qsub", '#!/bin/sh\necho "$@"; cd ..; exec bash')
    options = run_and_capture(REPOSITORY_ROOT / "jobs/submit-pbs.sh", JOB_FILE, *UNSAFE_ARGUMENTS)
    assert "-l walltime=24:00:00 -l select=1:ncpus=2:mem=4gb" in options
    assert read_invocation()["arguments"] == ["run", JOB_FILE, *UNSAFE_ARGUMENTS]


def test_kubernetes_script_passes_arguments_unchanged(install_program, monkeypatch):
    install_program("kubectl", "#!/bin/sh\nexec cat")
    monkeypatch.setenv("IMAGE", "example.org/image:1")
    manifest = yaml.safe_load(
        run_and_capture(REPOSITORY_ROOT / "jobs/submit-kubernetes.sh", JOB_FILE, *UNSAFE_ARGUMENTS)
    )
    pod = manifest["spec"]["template"]["spec"]
    [driver] = pod["containers"]
    assert driver["image"] == "example.org/image:1"
    assert [argument.split("$$") for argument in driver["args"]] == [
        argument.split("$") for argument in ["run", JOB_FILE, *UNSAFE_ARGUMENTS]
    ]
    account, *_ = yaml.safe_load_all((REPOSITORY_ROOT / "jobs/kubernetes-access.yaml").read_text())
    assert pod["serviceAccountName"] == account["metadata"]["name"]


@pytest.mark.parametrize("system", ["slurm", "pbs", "kubernetes"])
def test_script_without_job_file_prints_usage(system):
    process = subprocess.run(
        [REPOSITORY_ROOT / f"jobs/submit-{system}.sh"], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr[:6]) == (2, "Usage:")


@pytest.mark.slow
def test_slurm_driver_job_submits_worker_jobs(install_program, slurm, tmp_path):
    arguments = [JOB_FILE, *UNSAFE_ARGUMENTS, "--cluster"]
    arguments.append(str(write_cluster_file(tmp_path, "slurm.yaml", slurm.kwargs, scale=1)))
    job = run_and_capture(REPOSITORY_ROOT / "jobs/submit-slurm.sh", *arguments).split()[-1]
    wait_until(lambda: not slurm.list_jobs())
    assert read_invocation() == {
        "arguments": ["run", *arguments],
        "job": job,
        "worker_job": str(int(job) + 1),
    }
