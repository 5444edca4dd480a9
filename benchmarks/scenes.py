"""Multiband scenes, which use the blockwise strategy, on one core."""

import numpy as np

from benchmarks import inputs, peers
from benchmarks.measurement import compute_mse, limit_to_one_core, time_functions
from benchmarks.tables import Table, format_comparison

FAISS_CASES = [
    ("uint16", 6, 16),
    ("uint16", 12, 64),
    ("uint16", 64, 64),
    ("uint16", 200, 8),
    ("uint16", 200, 50),
    ("float32", 12, 64),
    ("float32", 64, 64),
    ("float32, 20% NaN", 64, 16),
    ("int8, full rank", 64, 8),
    ("int8, full rank", 64, 64),
]
_ERROR_SLICE_ROWS = 2**14
PEERS = {"scikit-learn": peers.prepare_scikit_learn, "dask-ml": peers.prepare_dask_ml}


def run_suite():
    import faiss  # noqa: F401  `limit_to_one_core` limits only the libraries that are loaded.

    with limit_to_one_core():
        header = ["Scene", "Bands x k", "kmeans-dask", "faiss", "Speed-up", "MSE ratio"]
        yield Table("scene-faiss", header, [_compare_with_faiss(*case) for case in FAISS_CASES])

        header = ["Six bands, 4 MP, k=16", "kmeans-dask", "Peer", "Speed-up", "MSE ratio"]
        cases = [(0, "scikit-learn"), (1, "scikit-learn"), (0, "dask-ml")]
        yield Table("scene", header, [_measure_fit(*case) for case in cases])


def _make_input(kind, band_count):
    megapixels = 4 if band_count <= 12 else 2
    if kind.startswith("int8"):
        return inputs.make_embeddings(band_count, megapixels)
    scene = inputs.make_scene(band_count, megapixels)
    if kind.startswith("float32"):
        scene = scene / np.float32(10_000)
    if kind.endswith("NaN"):  # A triangle, as at the edge of a satellite's swath.
        y, x = np.indices(scene.shape[:2])
        scene[y / scene.shape[0] + x / scene.shape[1] < 0.4**0.5] = np.nan
    return scene


def _compute_inertia(scene, centers, labels):
    samples, labels, inertia = scene.reshape(-1, scene.shape[-1]), labels.ravel(), 0.0
    for start in range(0, len(samples), _ERROR_SLICE_ROWS):
        rows = slice(start, start + _ERROR_SLICE_ROWS)
        differences = samples[rows] - centers.astype(np.float32)[labels[rows]]
        inertia += np.square(differences).sum(axis=1)[labels[rows] >= 0].sum(dtype=np.float64)
    return inertia


def _compare_with_faiss(kind, band_count, n_clusters):
    scene = _make_input(kind, band_count)
    prepare_faiss = peers.prepare_faiss_with_nan if kind.endswith("NaN") else peers.prepare_faiss
    times, results = time_functions(
        peers.prepare_kmeans_dask(scene, n_clusters), prepare_faiss(scene, n_clusters)
    )
    our_inertia, peer_inertia = (_compute_inertia(scene, *result) for result in results)
    cells = [*format_comparison(*times), f"{our_inertia / peer_inertia:.3f}"]
    return [kind, f"{band_count} x {n_clusters}", *cells]


def _measure_fit(seed, peer):
    scene = inputs.make_scene(6, seed=seed)
    (our_time,), (our_result,) = time_functions(peers.prepare_kmeans_dask(scene, 16))
    (peer_time,), (peer_result,) = time_functions(PEERS[peer](scene, 16), repeat_count=1)
    our_mse, peer_mse = (
        compute_mse(scene, peers.reconstruct_pixels(result, round_centers=False))
        for result in (our_result, peer_result)
    )
    label = f"Scene {seed + 1}, {peer}"
    return [label, *format_comparison(our_time, peer_time), f"{our_mse / peer_mse:.4f}"]
