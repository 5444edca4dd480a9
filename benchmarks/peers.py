"""Adapters for kmeans-dask and the competing tools, each with its default settings.

A `prepare_*` function converts the input outside the timed region. It returns a function that
quantizes the image and returns (centers, labels).
"""

import numpy as np

import kmeans_dask as kd


def prepare_kmeans_dask(image, n_clusters, **settings):
    def quantize_image():
        palette = kd.fit(image, n_clusters, **settings)
        return palette.centers, palette.predict(image)

    return quantize_image


def prepare_libimagequant(image, n_clusters, dithering_level=0.0):
    import imagequant

    height, width, _ = image.shape
    rgba = np.dstack([image, np.full((height, width), 255, np.uint8)]).tobytes()

    def quantize_image():
        labels, palette = imagequant.quantize_raw_rgba_bytes(
            rgba, width, height, dithering_level, n_clusters
        )
        return np.reshape(palette, (-1, 4))[:, :3], np.frombuffer(labels, np.uint8)

    return quantize_image


def prepare_faiss(image, n_clusters):
    import faiss

    samples = flatten_to_float32(image)

    def quantize_image():
        model = faiss.Kmeans(samples.shape[1], n_clusters)
        model.train(samples)
        return model.centroids, model.assign(samples)[1]

    return quantize_image


def prepare_faiss_with_nan(image, n_clusters):
    """Include the masking of NaN pixels, which faiss rejects, in the timed region."""
    import faiss

    samples = flatten_to_float32(image)

    def quantize_image():
        is_valid = np.isfinite(samples).all(axis=1)
        valid_samples, labels = samples[is_valid], np.full(len(samples), -1)
        model = faiss.Kmeans(samples.shape[1], n_clusters)
        model.train(valid_samples)
        labels[is_valid] = model.assign(valid_samples)[1]
        return model.centroids, labels

    return quantize_image


def prepare_scikit_learn(image, n_clusters):
    from sklearn.cluster import KMeans

    samples = flatten_to_float32(image)

    def quantize_image():
        model = KMeans(n_clusters, random_state=0).fit(samples)
        return model.cluster_centers_, model.labels_

    return quantize_image


def prepare_dask_ml(image, n_clusters):
    import dask.array as da
    from dask_ml.cluster import KMeans

    samples = da.from_array(flatten_to_float32(image), chunks=(2**20, -1)).persist()

    def quantize_image():
        model = KMeans(n_clusters, random_state=0).fit(samples)
        return model.cluster_centers_, model.labels_.compute()

    return quantize_image


def prepare_pillow_octree(image, n_clusters):
    from PIL import Image

    pil_image = Image.fromarray(image)

    def quantize_image():
        result = pil_image.quantize(n_clusters, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
        return np.reshape(result.getpalette(), (-1, 3)), np.asarray(result)

    return quantize_image


def reconstruct_pixels(result, round_centers=True):
    """Return the quantized pixels of a (centers, labels) `result`, with shape (pixels, bands)."""
    centers, labels = result
    return (np.rint(centers) if round_centers else centers)[np.ravel(labels)]


def flatten_to_float32(image):
    return image.reshape(-1, image.shape[-1]).astype(np.float32)
