"""Checkpoints and staged regions resume only from intact data of the same package version."""

import pickle

import numpy as np
import pytest

from kmeans_dask.engine.passes import checkpoint, serialization
from kmeans_dask.engine.passes.blocks import BlockResult, InputFailure
from kmeans_dask.engine.passes.checkpoint import Checkpoint
from kmeans_dask.engine.passes.serialization import deserialize, serialize
from kmeans_dask.engine.writing.staged_regions import StagedRegions
from kmeans_dask.errors import OutputError

RESULT = BlockResult(7, (InputFailure(3, "d.png is truncated."),))


class MemoryBlobStore:
    def __init__(self):
        self.blobs = {}

    def load(self, name):
        return self.blobs.get(name)

    def save(self, name, data):
        self.blobs[name] = data


@pytest.fixture
def blob_store(monkeypatch):
    """Return a store with the checkpoint "fit", whose first pass has reduced 5 input chunks."""
    monkeypatch.setattr(checkpoint, "_MIN_SAVE_INTERVAL_SECONDS", 0)
    store = MemoryBlobStore()
    interrupted = Checkpoint(store, "fit", "key")
    interrupted.start_next_pass()
    interrupted.update_pass(5, RESULT)
    return store


def test_checkpoint_resumes_only_with_equal_key(blob_store):
    resumed = Checkpoint(blob_store, "fit", "key")
    assert resumed.start_next_pass() == (5, RESULT)
    assert resumed.start_next_pass() == (0, BlockResult())
    assert Checkpoint(blob_store, "fit", "other key").start_next_pass() == (0, BlockResult())


@pytest.mark.parametrize("make_version", [lambda old: f"{old}1", lambda old: f"x{old[1:]}"])
def test_checkpoint_of_other_version_is_not_unpickled(blob_store, monkeypatch, make_version):
    monkeypatch.setattr(serialization, "__version__", make_version(serialization.__version__))
    monkeypatch.setattr(serialization, "_RestrictedUnpickler", lambda _: pytest.fail("unpickled"))
    assert Checkpoint(blob_store, "fit", "key").start_next_pass() == (0, BlockResult())


def test_truncated_or_modified_data_is_discarded():
    data = serialize(np.arange(4))
    assert deserialize(data).tolist() == [0, 1, 2, 3]
    for index in range(len(data)):
        assert deserialize(data[:index]) is None
        assert deserialize(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]) is None


@pytest.mark.parametrize("value", [print, np.load, serialize, pickle.Unpickler])
def test_global_outside_allowlist_is_rejected(value):
    assert deserialize(serialize(value)) is None


@pytest.mark.parametrize("index", [0, 1], ids=["damaged", "missing"])
def test_unreadable_staged_region_has_no_statistics_and_no_content(tmp_path, index):
    staged = StagedRegions(str(tmp_path / "out.tif"), 2)
    staged.resume("key")
    staged.write_region(0, b"pixels", "statistics")
    assert (staged.resume("key"), staged[0]) == ({0}, b"pixels")
    assert staged.read_statistics(0) == "statistics"
    [path] = tmp_path.rglob("0")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(OutputError, match=rf"region {index} of .*out\.tif is missing or damaged"):
        staged[index]
    assert staged.read_statistics(index) is None
