"""Benchmark inputs: the Kodak photos, Debian's large photos, and images generated from them."""

import functools
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

PHOTO_DIRECTORY = Path(os.environ.get("KMEANS_DASK_PHOTOS", "/usr/share/backgrounds"))
CACHE_DIRECTORY = Path(__file__).parent.parent / "build" / "bench"
"""Holds the generated inputs between runs."""


def list_kodak_files():
    paths = sorted(Path(os.environ.get("KMEANS_DASK_CORPUS", "."), "kodak").glob("*.png"))
    return paths or sys.exit("Set KMEANS_DASK_CORPUS to a directory that contains kodak/*.png.")


def list_photo_files():
    paths = sorted(PHOTO_DIRECTORY.glob("*.jpg"))
    return paths or sys.exit(
        f"{PHOTO_DIRECTORY} contains no JPEG files. "
        "Install lomiri-wallpapers-16.04, or set KMEANS_DASK_PHOTOS."
    )


def read_rgb(path):
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def read_kodak_photos():
    return [read_rgb(path) for path in list_kodak_files()]


def read_resized_photos(megapixels):
    """Yield each large photo of at least `megapixels`, downscaled to that size."""
    for path in list_photo_files():
        with Image.open(path) as image:
            scale = (megapixels * 1e6 / image.width / image.height) ** 0.5
            size = round(image.width * scale), round(image.height * scale)
            if scale <= 1:
                yield np.array(image.convert("RGB").resize(size, Image.Resampling.LANCZOS))


def get_cached_input(name, write_input):
    """Return the path of a cached input, calling `write_input(path)` if it does not exist."""
    if not (path := CACHE_DIRECTORY / name).exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        write_input(temporary_path := path.with_name(f"tmp-{name}"))
        temporary_path.rename(path)
    return path


def get_png_directory(copy_count):
    """Return a directory of the Kodak photos and the large photos at 2 megapixels."""

    def write_input(directory):
        directory.mkdir(exist_ok=True)
        for index, photo in enumerate([*read_kodak_photos(), *read_resized_photos(2)]):
            Image.fromarray(photo).save(original := directory / f"0-{index:02}.png")
            for copy_index in range(1, copy_count):
                (directory / f"{copy_index}-{index:02}.png").write_bytes(original.read_bytes())

    return get_cached_input(f"pngs-{copy_count}", write_input)


def get_jpeg_directory(copy_count=4):
    """Return a directory with `copy_count` copies of each large photo."""

    def write_input(directory):
        directory.mkdir(exist_ok=True)
        for copy_index in range(copy_count):
            for path in list_photo_files():
                (directory / f"{copy_index}-{path.name}").write_bytes(path.read_bytes())

    return get_cached_input(f"jpegs-{copy_count}", write_input)


def get_small_file_directory(file_count, size=32, unique_count=1000):
    """Return a tree of Kodak crops. They repeat, so the colours do not depend on `file_count`."""

    def write_input(directory):
        rng, photos = np.random.default_rng(0), read_kodak_photos()
        for index in range(file_count):
            subdirectory = directory / f"roll-{index // unique_count:03}"
            subdirectory.mkdir(parents=True, exist_ok=True)
            path = subdirectory / f"{index % unique_count:03}.png"
            if index < unique_count:
                y, x = rng.integers(512 - size, size=2)
                Image.fromarray(photos[index % len(photos)][y:, x:][:size, :size]).save(path)
            else:
                path.write_bytes((directory / "roll-000" / path.name).read_bytes())

    return get_cached_input(f"tiny-{file_count}", write_input)


def get_mosaic(megapixels, chunk_size=1024):
    """Return the path of an RGB Zarr array whose chunks are random crops of the large photos."""

    def write_input(path):
        import zarr

        size = round((megapixels * 1e6) ** 0.5)
        chunks = chunk_size, chunk_size, 3
        array = zarr.create_array(
            path, shape=(size, size, 3), chunks=chunks, dtype="u1", overwrite=True
        )
        rng, photos = np.random.default_rng(0), [read_rgb(path) for path in list_photo_files()]
        for top in range(0, size, chunk_size):
            for left in range(0, size, chunk_size):
                photo = photos[rng.integers(len(photos))]
                y, x = rng.integers(np.subtract(photo.shape[:2], chunk_size))
                crop = photo[y:, x:][: min(chunk_size, size - top), : min(chunk_size, size - left)]
                array[top : top + chunk_size, left : left + chunk_size] = crop

    return get_cached_input(f"mosaic-{megapixels}.zarr", write_input)


@functools.lru_cache(2)
def _read_scene_components(megapixels, seed):
    """Return the channels of a random photo and their products."""
    photos = list(read_resized_photos(megapixels))
    photo = photos[np.random.default_rng(seed).integers(len(photos))] / np.float32(255)
    return np.concatenate([photo, photo * photo[..., [1, 2, 0]]], axis=2)


def make_scene(band_count, megapixels=4, seed=0):
    """Return uint16 bands: linear combinations of a photo's channels and products, plus noise."""
    rng, components = np.random.default_rng(seed), _read_scene_components(megapixels, seed)
    signal = components @ rng.uniform(-1500, 4000, (6, band_count)).astype(np.float32) + 6000
    return (signal + 60 * rng.standard_normal(signal.shape, np.float32)).clip(0).astype(np.uint16)


def make_embeddings(band_count, megapixels=2, seed=0):
    """Return int8 bands of full rank: random Fourier features of a photo, plus noise."""
    rng, components = np.random.default_rng(seed), _read_scene_components(megapixels, seed)
    frequencies = 4 * rng.standard_normal((6, band_count), np.float32)
    signal = 50 * np.sin(components @ frequencies + 7 * rng.random(band_count, np.float32))
    noise = 12 * rng.standard_normal(signal.shape, np.float32)
    return (signal + noise).clip(-127, 127).astype(np.int8)
