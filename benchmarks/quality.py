"""Visual quality of each colour space and dithering method, compared with libimagequant."""

import functools

import numpy as np
from skimage.color import deltaE_ciede2000, rgb2lab
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import kmeans_dask as kd
from benchmarks import inputs, peers
from benchmarks.measurement import compute_blurred_mse, compute_mse, make_temporary_directory
from benchmarks.tables import Table


def run_suite():
    photo_sets = {
        "Kodak": inputs.read_kodak_photos(),
        "Colourful, 2 MP": list(inputs.read_resized_photos(2)),
    }
    quantizers = {"libimagequant": _quantize_with_libimagequant} | {
        f"`{space}`": functools.partial(_quantize_with_kmeans_dask, space=space)
        for space in ("rgb", "lab", "oklab")
    }
    rows = _evaluate_quantizers(
        photo_sets, quantizers, 64, _compute_perceptual_metrics, (".2f", ".4f", ".3f")
    )
    yield Table("spaces", ["Photos", "Method, k=64", "PSNR", "SSIM", "CIEDE2000"], list(rows))

    quantizers = {
        "libimagequant, dithered": functools.partial(
            _quantize_with_libimagequant, dithering_level=1.0
        ),
        "No dithering": _quantize_with_kmeans_dask,
    } | {
        f"`{dither}`": functools.partial(_quantize_with_kmeans_dask, dither=dither)
        for dither in ("floyd-steinberg", "ordered")
    }
    rows = _evaluate_quantizers(photo_sets, quantizers, 32, _compute_dither_metrics, (".1f", ".1f"))
    yield Table("dither", ["Photos", "Method, k=32", "MSE after blurring", "MSE"], list(rows))


def _evaluate_quantizers(photo_sets, quantizers, n_clusters, compute_metrics, format_specs):
    """Yield one row of mean metrics for each set of photos and each quantizer."""
    for set_name, photos in photo_sets.items():
        for name, quantize in quantizers.items():
            metrics = [compute_metrics(photo, quantize(photo, n_clusters)) for photo in photos]
            cells = map(format, np.mean(metrics, axis=0), format_specs, strict=True)
            yield [set_name, name, *cells]


def _quantize_with_kmeans_dask(photo, n_clusters, **settings):
    with make_temporary_directory() as directory:
        kd.quantize(photo, output := directory / "output.png", n_clusters, **settings)
        return inputs.read_rgb(output)


def _quantize_with_libimagequant(photo, n_clusters, dithering_level=0.0):
    result = peers.prepare_libimagequant(photo, n_clusters, dithering_level)()
    return peers.reconstruct_pixels(result).astype(np.uint8).reshape(photo.shape)


def _compute_perceptual_metrics(photo, quantized):
    return (
        peak_signal_noise_ratio(photo, quantized),
        structural_similarity(photo, quantized, channel_axis=2),
        deltaE_ciede2000(rgb2lab(photo), rgb2lab(quantized)).mean(),
    )


def _compute_dither_metrics(photo, quantized):
    return compute_blurred_mse(photo, quantized), compute_mse(photo, quantized)
