import os
import signal

import pytest

from tests.clusters import has_exited
from tests.jobs.harness import CliHarness, make_photos, make_scene


@pytest.fixture
def cli(tmp_path):
    # Child processes inherit ignored signals: SIGINT in a background job, SIGHUP under nohup.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with CliHarness(tmp_path) as cli:
        yield cli
        cli.clear_fault()
        for pid in cli.detached_pids:
            if not has_exited(pid):
                os.kill(pid, signal.SIGKILL)


@pytest.fixture
def start_cluster(cli, start_dask):
    """Return a function that starts a Dask cluster to which the faults of `cli` apply."""
    return lambda workers=2, **options: start_dask(workers, env=cli.env, **options)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("photos"), 60)


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    return make_scene(tmp_path_factory.mktemp("scene"))
