"""Seeded test images, and helpers that observe a fit through the public API."""

import numpy as np
import zarr

import kmeans_dask as kd

STRATEGIES = ["histogram", "blockwise"]


def make_blob_image(rng, shape, band_count=3, dtype="uint8", cluster_std=0.08):
    """Sample a mixture of 7 Gaussians whose `cluster_std` is a fraction of the value range.

    The range is that of an integer `dtype`, or [0, 1] for floats.
    """
    means = rng.uniform(0.1, 0.9, (7, band_count))
    labels = rng.choice(7, shape, p=rng.dirichlet(np.full(7, 4)))
    unit_values = (means[labels] + rng.normal(0, cluster_std, (*shape, band_count))).clip(0, 1)
    if np.dtype(dtype).kind == "f":
        return unit_values.astype(dtype)
    limits = np.iinfo(dtype)
    return (limits.min + unit_values * (limits.max - limits.min)).astype(dtype)


def flatten_pixels(image):
    return image.reshape(-1, image.shape[2] if image.ndim == 3 else 1)


def sample_initial_centers(rng, image, n_clusters):
    """Return distinct pixels, perturbed so that no pixel is equidistant from two of them."""
    colors = np.unique(flatten_pixels(image), axis=0)
    centers = rng.choice(colors, n_clusters, replace=False).astype(np.float64)
    return centers * rng.uniform(0.9999, 1, centers.shape)


def get_initial_centers(image, n_clusters, init, **settings):
    return kd.fit(image, n_clusters, init=init, max_iter=0, **settings).centers


def count_data_passes(image, n_clusters, **settings):
    """Return the number of data passes that a fit reports to its progress callback."""
    stages = set()
    kd.fit(image, n_clusters, progress=lambda stage, *_: stages.add(stage), **settings)
    return sum(stage.startswith("Fitting") for stage in stages)


def write_and_read_output(command, image, output_directory, n_clusters=None, **settings):
    """Run `command` (`kd.quantize` or `kd.segment`), and return its summary and output pixels."""
    output = output_directory / "result.zarr"
    summary = command(image, output, n_clusters, overwrite=True, **settings)
    array_name = "image" if command is kd.quantize else "labels"
    return summary, zarr.open_group(output, mode="r")[array_name][...]
