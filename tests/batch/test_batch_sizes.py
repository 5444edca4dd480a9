"""The number of tasks into which a job's files are divided."""

from types import SimpleNamespace

import pytest

from kmeans_dask.batch.batching import _BatchQueue


def list_batch_sizes(file_count, core_count, seconds_per_file):
    """Return the batch sizes if the first result arrives after two batches for each core."""
    runner = SimpleNamespace(core_count=core_count)
    queue, sizes = _BatchQueue(iter(range(file_count)), file_count, len, runner), []
    for batch in iter(queue.take_batch, []):
        sizes.append(len(batch))
        if len(sizes) >= 2 * core_count:
            queue.update_batch_size([SimpleNamespace(seconds=seconds_per_file)])
    assert sum(sizes) == file_count
    return sizes


def test_large_cluster_starts_and_ends_with_long_tasks():
    sizes = list_batch_sizes(120_000, core_count=1024, seconds_per_file=0.25)
    assert min(sizes[:-1]) * 0.25 >= 2
    assert len(sizes) <= 6 * 1024


@pytest.mark.parametrize("core_count", [2, 1024])
def test_few_files_occupy_every_core(core_count):
    assert list_batch_sizes(core_count, core_count, seconds_per_file=0.25) == [1] * core_count
