"""Local worker processes: crash isolation and termination."""

import os
import signal
import sys
from functools import partial

import pytest

from kmeans_dask.errors import ClusterError, InputError
from kmeans_dask.execution import open_runner, should_use_processes
from kmeans_dask.execution.base import WorkerCrash
from kmeans_dask.io.readers import open_image
from kmeans_dask.settings import ExecutionOptions, ReadOptions
from tests.clusters import ProcessManager, has_exited, wait_until


@pytest.fixture
def runner():
    with open_runner(ExecutionOptions(workers=2), use_processes=True) as local_runner:
        yield local_runner.file_runner


def test_crash_fails_only_its_own_task(runner):
    tasks = [partial(pow, n, 2) for n in range(8)]
    tasks[3] = partial(signal.raise_signal, signal.SIGKILL)
    assert dict(runner.map_tasks(tasks)) == {n: n * n for n in range(8)} | {3: WorkerCrash()}


def test_exception_keeps_its_type_and_worker_survives(runner, tmp_path):
    (tmp_path / "empty.png").touch()
    with pytest.raises(InputError, match=r"empty\.png"):
        runner.run_task(partial(open_image, str(tmp_path / "empty.png"), ReadOptions(), "fit"))
    assert runner.run_task(partial(pow, 2, 3)) == 8


def test_task_stdout_does_not_corrupt_result(runner):
    assert runner.run_task(partial(os.write, 1, b"noise")) == 5


def test_worker_startup_failure_raises_cluster_error(runner, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(1)")
    monkeypatch.setattr(sys, "path", [tmp_path, *sys.path])
    with pytest.raises(ClusterError, match="during start-up"):
        runner.run_task(int)


def test_workers_exit_when_runner_closes():
    with open_runner(ExecutionOptions(workers=2), use_processes=True) as runner:
        pids = {pid for _, pid in runner.file_runner.map_tasks([os.getpid] * 8)}
    assert 1 <= len(pids) <= 2
    assert os.getpid() not in pids
    assert all(map(has_exited, pids))


def test_busy_worker_exits_when_driver_is_killed(tmp_path):
    script = """
from functools import partial
from kmeans_dask.execution.processes import ProcessRunner
task_code = "import os, time; os.mkdir(f'{os.getpid()}.pid'); time.sleep(99)"
ProcessRunner(1).run_task(partial(exec, task_code))
"""
    with ProcessManager(tmp_path) as processes:
        driver = processes.start(sys.executable, "-c", script)
        [pid_file] = wait_until(lambda: list(tmp_path.glob("*.pid")))
        assert not has_exited(int(pid_file.stem))
        driver.kill()
        wait_until(lambda: has_exited(int(pid_file.stem)))


def test_processes_are_used_for_many_local_files_or_after_crash():
    assert should_use_processes(["/a.png"] * 200)
    assert should_use_processes(["/a.png"] * 2, after_crash=True)
    assert not should_use_processes(["/a.png"] * 199)
    assert not should_use_processes(["memory://a.png"] * 200)
