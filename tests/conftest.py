import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.clusters", "tests.s3", "tests.remote_servers"]


@pytest.fixture(scope="session")
def corpus():
    """Return the directory of real images in KMEANS_DASK_CORPUS, or skip the test."""
    if not (directory := os.environ.get("KMEANS_DASK_CORPUS")):
        pytest.skip("KMEANS_DASK_CORPUS is not set")
    return Path(directory)
