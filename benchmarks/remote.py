"""The bytes and requests that a web server on loopback serves for one `segment` job."""

import numpy as np
import rasterio

from benchmarks.measurement import make_temporary_directory, prepare_cli_run
from benchmarks.tables import Table
from tests.web_server import serve_directory

SCENE_SIZE = 3000
BAND_COUNT = 4
COG_OPTIONS = {"driver": "COG", "compress": "deflate", "level": 1, "overviews": "none"}
JPEG_2000_OPTIONS = {"driver": "JP2OpenJPEG", "reversible": "yes", "quality": 100}


def run_suite():
    header = ["Input", "Size (MB)", "Bytes sent / size", "Requests", "For absent files"]
    rows = [
        _measure_traffic("One COG of 4 bands", ".tif", COG_OPTIONS, file_count=1),
        _measure_traffic("4 COGs, `--stack`", ".tif", COG_OPTIONS, BAND_COUNT),
        _measure_traffic("4 JPEG 2000 files, `--stack`", ".jp2", JPEG_2000_OPTIONS, BAND_COUNT),
    ]
    yield Table("remote", header, rows)


def _write_scene(path, bands, options):
    count, height, width = bands.shape
    profile = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 6000)}
    with rasterio.open(path, "w", **profile, **grid, **options) as dataset:
        dataset.write(bands)


def _measure_traffic(label, suffix, options, file_count):
    rng, patch_size = np.random.default_rng(0), 100
    patches = rng.integers(1, 3000, (BAND_COUNT, *[SCENE_SIZE // patch_size] * 2), np.uint16)
    bands = patches.repeat(patch_size, 1).repeat(patch_size, 2)
    bands += rng.integers(0, 8, bands.shape, np.uint16)
    with make_temporary_directory() as directory, serve_directory(directory) as server:
        paths = [directory / f"B{index}{suffix}" for index in range(file_count)]
        for path, file_bands in zip(paths, np.split(bands, file_count), strict=True):
            _write_scene(path, file_bands, options)
        first_url, *other_urls = (f"{server.url}/{path.name}" for path in paths)
        arguments = [*other_urls, "-k", 8, "--workers", 2, *["--stack"] * (file_count > 1)]
        prepare_cli_run("segment", first_url, directory / "out/classes.tif", *arguments)()
        size = sum(path.stat().st_size for path in paths)
    ratio = f"{server.sent_bytes / size:.3f}"
    return [label, f"{size / 1e6:.0f}", ratio, len(server.responses), server.missing_count]
