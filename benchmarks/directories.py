"""Directories of images, timed as whole processes on all cores."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
from PIL import Image

from benchmarks import inputs
from benchmarks.measurement import (
    compute_blurred_mse,
    compute_geometric_mean,
    compute_mse,
    make_temporary_directory,
    prepare_cli_run,
    run_command,
    time_functions,
)
from benchmarks.tables import Table, format_comparison, format_duration, format_ratio

CORE_COUNT = len(os.sched_getaffinity(0))


def run_suite():
    header = ["Files", "Options", "kmeans-dask", "pngquant", "Speed-up", "MSE ratio", "Size ratio"]
    cases = [(1, 16, False), (1, 256, False), (1, 32, True), (4, 16, False), (4, 256, False)]
    yield Table("pngs", header, [_compare_with_pngquant(*case) for case in cases])
    header = ["JPEGs", "kmeans-dask", "Codecs only", "Time ratio"]
    yield Table("jpegs", header, [_compare_with_codecs()])


def _compare_with_pngquant(copy_count, n_clusters, is_dithered):
    source = inputs.get_png_directory(copy_count)
    paths = sorted(source.iterdir())
    options = ["-k", n_clusters, "--per-image", *["--dither", "floyd-steinberg"] * is_dithered]
    compute_error = compute_blurred_mse if is_dithered else compute_mse
    with make_temporary_directory() as directory:
        our_output, peer_output = outputs = directory / "ours" / "output", directory / "pngquant"

        def quantize_file(path):
            flags = [*["--nofs"] * (not is_dithered), "-o", peer_output / path.name]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            run_command("pngquant", *flags, n_clusters, path, env=environment)

        def run_pngquant():
            shutil.rmtree(peer_output, ignore_errors=True)
            peer_output.mkdir()
            with ThreadPoolExecutor(CORE_COUNT) as pool:
                list(pool.map(quantize_file, paths))

        run_cli = prepare_cli_run("quantize", source, our_output, *options)
        times, _ = time_functions(run_cli, run_pngquant, repeat_count=3 if copy_count == 1 else 2)
        errors = [
            [
                compute_error(inputs.read_rgb(path), inputs.read_rgb(output / path.name))
                for output in outputs
            ]
            for path in paths[: len(paths) // copy_count]
        ]
        sizes = [sum(path.stat().st_size for path in output.glob("*.png")) for output in outputs]
    error_ratio = compute_geometric_mean(np.divide(*np.transpose(errors)))
    return [
        len(paths),
        f"k={n_clusters}" + ", dithered (MSE after blurring)" * is_dithered,
        *format_comparison(*times),
        f"{error_ratio:.3f}",
        f"{sizes[0] / sizes[1]:.3f}",
    ]


def _compare_with_codecs():
    """Compare with a baseline that only decodes each file twice and deflates its labels.

    The baseline runs in this process, so it has no start-up time.
    """
    source = inputs.get_jpeg_directory()
    paths = sorted(source.iterdir())
    with make_temporary_directory() as directory:
        run_cli = prepare_cli_run("quantize", source, output := directory / "ours" / "output")
        run_cli()
        label_images = [np.asarray(Image.open(output / f"{path.stem}.png")) for path in paths]
        packed_images = [labels[:, :-1:2] << 4 | labels[:, 1::2] for labels in label_images]

        def transcode_file(path, packed_labels):
            for _ in range(2):
                imagecodecs.jpeg_decode(path.read_bytes())
            (directory / path.name).write_bytes(imagecodecs.deflate_encode(packed_labels, 5))

        def run_baseline():
            with ThreadPoolExecutor(CORE_COUNT) as pool:
                list(pool.map(transcode_file, paths, packed_images))

        times, _ = time_functions(run_cli, run_baseline)
    megapixels = sum(labels.size for labels in label_images) / 1e6
    label = f"{len(paths)} files, {megapixels:.0f} MP, k=16"
    return [label, *map(format_duration, times), format_ratio(times[0] / times[1])]
