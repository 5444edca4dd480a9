"""`kd.KMeans` and scikit-learn's `KMeans`, from the same initial centres, on one core."""

import functools

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs

import kmeans_dask as kd
from benchmarks import inputs
from benchmarks.measurement import limit_to_one_core, time_functions
from benchmarks.tables import Table, format_comparison

CASES = [
    ("Blobs", 150, 4, 3, "float64"),
    ("Blobs", 1_000_000, 2, 16, "float64"),
    ("Blobs", 300_000, 3, 64, "float32"),
    *(
        (kind, *case)
        for kind in ("Blobs", "Scene", "Noise")
        for case in [
            (500_000, 6, 16, "float32"),
            (300_000, 20, 16, "float64"),
            (200_000, 50, 32, "float32"),
            (100_000, 128, 64, "float32"),
            (50_000, 200, 50, "float64"),
        ]
    ),
    ("Noise", 50_000, 200, 8, "float32"),
]


def run_suite():
    header = ["Data", "Samples x features", "k", "dtype", "`kd.KMeans`", "scikit-learn", "Speed-up"]
    with limit_to_one_core():
        yield Table("estimator", header, [_measure_fit(*case) for case in CASES])


def _make_samples(kind, n_samples, n_features, n_clusters):
    """Return rows in random order. Noise has no clusters, so no distance bound can skip a row."""
    rng = np.random.default_rng(0)
    if kind == "Blobs":
        return make_blobs(n_samples, n_features, centers=n_clusters, random_state=0)[0]
    if kind == "Noise":
        return rng.standard_normal((n_samples, n_features))
    pixels = inputs.make_scene(n_features, megapixels=0.5).reshape(-1, n_features)
    return rng.choice(pixels, n_samples)


def _measure_fit(kind, n_samples, n_features, n_clusters, dtype):
    X = _make_samples(kind, n_samples, n_features, n_clusters).astype(dtype)
    models = (
        estimator_class(n_clusters, init=X[:n_clusters], tol=0, max_iter=20)
        for estimator_class in (kd.KMeans, KMeans)
    )
    times, _ = time_functions(*(functools.partial(model.fit, X) for model in models))
    return [kind, f"{n_samples:,} x {n_features}", n_clusters, dtype, *format_comparison(*times)]
