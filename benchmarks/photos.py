"""Fit and predict on one in-memory photo, on one core."""

from importlib.metadata import version

import numpy as np

from benchmarks import inputs, peers
from benchmarks.measurement import (
    compute_geometric_mean,
    compute_mse,
    limit_to_one_core,
    run_command,
    time_functions,
)
from benchmarks.tables import Table, format_duration, format_ratio

PEER_PACKAGES = ("imagequant", "faiss-cpu", "pillow", "scikit-learn", "dask-ml")
FAST_PEERS = {
    "libimagequant": peers.prepare_libimagequant,
    "faiss": peers.prepare_faiss,
    "Pillow's octree": peers.prepare_pillow_octree,
}


def run_suite():
    pngquant_version = run_command("pngquant", "--version", text=True).split()[0]
    versions = [*map(version, PEER_PACKAGES), pngquant_version]
    yield Table("versions", [*PEER_PACKAGES, "pngquant"], [versions])

    photo_sets = [
        ("Kodak, 0.4 MP", inputs.read_kodak_photos(), 4),
        ("Colourful, 0.4 MP", list(inputs.read_resized_photos(0.4)), 4),
        ("Colourful, 4 MP", list(inputs.read_resized_photos(4)), 7),
    ]
    with limit_to_one_core():
        rows = [
            _compare_with_peers(*photo_set, n_clusters)
            for photo_set in photo_sets
            for n_clusters in (16, 64, 256)
        ]
    yield Table("photos", ["Photos", "k", "kmeans-dask", *FAST_PEERS, "scikit-learn"], rows)


def _compare_with_peers(set_name, photos, sklearn_stride, n_clusters):
    """Return a row with each peer's time and MSE relative to kmeans-dask.

    scikit-learn is slow, so it runs once, on one photo in every `sklearn_stride`.
    """
    our_times, ratios_by_peer = [], [[] for _ in range(len(FAST_PEERS) + 1)]
    for index, photo in enumerate(photos):
        adapters = [peers.prepare_kmeans_dask, *FAST_PEERS.values()]
        functions = (prepare(photo, n_clusters) for prepare in adapters)
        runs = list(zip(*time_functions(*functions, repeat_count=4), strict=True))
        if index % sklearn_stride == 0:
            run_sklearn = peers.prepare_scikit_learn(photo, n_clusters)
            runs += zip(*time_functions(run_sklearn, repeat_count=1), strict=True)
        our_metrics, *peer_metrics = (
            (seconds, compute_mse(photo, peers.reconstruct_pixels(result)))
            for seconds, result in runs
        )
        our_times.append(our_metrics[0])
        for ratios, metrics in zip(ratios_by_peer, peer_metrics, strict=False):
            ratios.append(np.divide(metrics, our_metrics))
    mean_ratios = (map(compute_geometric_mean, np.transpose(ratios)) for ratios in ratios_by_peer)
    cells = [
        f"{format_ratio(time_ratio)} ({mse_ratio:.3f})" for time_ratio, mse_ratio in mean_ratios
    ]
    return [set_name, n_clusters, format_duration(compute_geometric_mean(our_times)), *cells]
