"""Every setting has an effect."""

import threading

import dask.array as da
import numpy as np
import pytest

import kmeans_dask as kd
from kmeans_dask.errors import ClusterError, OutputError, UsageError
from kmeans_dask.settings import OPTION_NAMES
from tests.clusters import write_cluster_file
from tests.end_to_end.samples import make_photo, save_image, snapshot_directory

SLOW_CONVERGENCE = {"init": "macqueen", "tol": 0}
# Setting name: (a value that changes the output, the other settings that this requires).
EFFECTIVE_VALUES = {
    "n_clusters": (3, {}),
    "init": ("macqueen", {}),
    "n_init": (30, {"init": "macqueen", "max_iter": 1}),
    "seed": (1, {"init": "macqueen"}),
    "subsets": (2, {"init": "bradley-fayyad", "max_iter": 0}),
    "algorithm": ("online", {"init": "macqueen", "max_iter": 2}),
    "metric": ("l1", {}),
    "space": ("lab", {}),
    "standardize": (True, {}),
    "smooth": (2, {}),
    "background": ("bright", {}),
    "keep": (["#ff00ff"], {}),
    "target_psnr": (20, {}),
    "max_iter": (1, SLOW_CONVERGENCE),
    "tol": (0.5, {"init": "macqueen"}),
    "min_moved": (2000, SLOW_CONVERGENCE),
    "min_shift": (9, SLOW_CONVERGENCE),
    "strategy": ("blockwise", {}),
    "bands": ([3, 2, 1], {}),
    "nodata": (128, {"bands": [1]}),
    "per_image": (True, {}),
    "format": ("tif", {}),
    "skip_if_larger": (True, {"format": "zarr"}),
    "exclude": ("0.*", {}),
    "report": (True, {}),
    "dither": ("ordered", {}),
    "dither_strength": (0.3, {"dither": "ordered"}),
    "paint": ("even", {"bands": [1]}),
    "dry_run": (True, {}),
}
# These settings have separate tests.
TESTED_ELSEWHERE = """stack mask level variable channel_axis palette strip keep_gps majority
min_size class_table attach overwrite chunk_size workers cache scheduler scheduler_file cluster
keep_times prune per_axis stack_pattern mask_values normalize min_bands image_table legend"""


def test_every_setting_has_a_test():
    assert {*EFFECTIVE_VALUES, *TESTED_ELSEWHERE.split()} == set(OPTION_NAMES)


@pytest.mark.parametrize("name", EFFECTIVE_VALUES)
def test_setting_changes_output(tmp_path, name):
    for seed in range(2):
        save_image(tmp_path / "in" / f"{seed}.jpg", make_photo(seed=seed), quality=20)

    def run_quantize(directory, **settings):
        palette = getattr(kd.quantize(tmp_path / "in", directory, **settings), "palette", None)
        files = {
            path.relative_to(directory): data
            for path, data in snapshot_directory(directory).items()
        }
        outputs = {path: data for path, data in files.items() if not str(path).startswith(".")}
        return outputs, palette and palette.strategy

    value, base_settings = EFFECTIVE_VALUES[name]
    assert run_quantize(tmp_path / "a", **base_settings) != run_quantize(
        tmp_path / "b", **base_settings, **{name: value}
    )


@pytest.mark.parametrize("is_file_input", [True, False])
def test_changed_settings_require_overwrite(tmp_path, is_file_input):
    source = save_image(tmp_path / "in.png", make_photo()) if is_file_input else make_photo()
    kd.segment(source, tmp_path / "out.zarr", 3)
    with pytest.raises((OutputError, UsageError), match="overwrite"):
        kd.segment(source, tmp_path / "out.zarr", 4)
    assert len(kd.segment(source, tmp_path / "out.zarr", 4, overwrite=True).counts) == 4


def count_reader_threads(**settings):
    thread_names, barrier = set(), threading.Barrier(settings["workers"], timeout=60)

    def record_thread(block):
        if threading.current_thread().name not in thread_names:
            thread_names.add(threading.current_thread().name)
            barrier.wait()
        return block

    values = make_photo()
    kd.fit(
        da.from_array(values, (30, 33, 3)).map_blocks(record_thread, meta=values[:0]), 3, **settings
    )
    return len(thread_names)


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_sets_thread_count(workers):
    assert count_reader_threads(workers=workers, chunk_size=32) == workers


@pytest.mark.slow
def test_cluster_settings_are_applied(tmp_path, dask_cluster):
    expected = kd.fit(make_photo(), 3).centers
    files = {
        "scheduler_file": dask_cluster.scheduler_file,
        "cluster": write_cluster_file(tmp_path, "local.yaml"),
    }
    for name, file in files.items():
        assert np.array_equal(kd.fit(make_photo(), 3, **{name: file}).centers, expected)
        (tmp_path / "invalid").write_text("[")
        with pytest.raises((ClusterError, UsageError), match="invalid"):
            kd.fit(make_photo(), 3, **{name: tmp_path / "invalid"})
