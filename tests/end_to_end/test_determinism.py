"""A result depends on the pixels, settings and seed, but not on format, chunks or runner."""

import dask.array as da
import numpy as np
import pytest
import tifffile
import xarray as xr
from distributed import Client

import kmeans_dask as kd
from kmeans_dask.io.formats.image import reader
from tests.end_to_end.readers import (
    OUTPUT_FORMATS,
    convert_to_rgba,
    find_nearest_centers,
    read_colors,
    read_labels,
)
from tests.end_to_end.samples import make_photo, run_cli_json, save_image, save_zarr

VALUES = make_photo(270, 300)
JOBS = {
    "default": ("quantize", {}),
    "error_diffusion": ("quantize", {"dither": "floyd-steinberg"}),
    "ordered": ("quantize", {"dither": "ordered", "space": "lab"}),
    "blockwise": ("segment", {"strategy": "blockwise", "max_iter": 3}),
    "majority_filter": ("segment", {"majority": 5, "space": "oklab"}),
    "sieve": ("segment", {"majority": 3, "min_size": 20}),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory, lazy = tmp_path_factory.mktemp("in"), da.from_array(VALUES, (70, 110, 2))
    tifffile.imwrite(directory / "tiles.tif", VALUES, tile=(32, 48), compression="zlib")
    tifffile.imwrite(directory / "strips.tif", VALUES, rowsperstrip=7, compression="zlib")
    np.save(directory / "in.npy", VALUES)
    return [
        save_image(directory / "in.png", VALUES),
        save_zarr(directory / "in.zarr", VALUES),
        *(directory / name for name in ("tiles.tif", "strips.tif", "in.npy")),
        VALUES,
        lazy,
        xr.DataArray(lazy, dims=("y", "x", "band")).transpose("band", ...),
    ]


def compute_result(job, source, output, **settings):
    name, options = JOBS[job]
    summary = getattr(kd, name)(source, output, 7, **options, **settings)
    pixels = read_colors(output) if name == "quantize" else read_labels(output)
    return pixels.tobytes(), summary.centers.tolist(), summary.counts.tolist()


def check_sources(job, sources, directory, rotation, **settings):
    """Compare each source with the in-memory result. Four rotations cover every format."""
    expected = compute_result(job, VALUES, directory / "expected.png")
    for index, source in enumerate(sources):
        output = directory / f"{index}.{OUTPUT_FORMATS[(index + rotation) % 4]}"
        chunk_size = (61, 100, 257)[(index + rotation) % 3]
        is_equal = (
            compute_result(job, source, output, chunk_size=chunk_size, **settings) == expected
        )
        assert is_equal, (output.name, chunk_size)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("rotation", range(4))
def test_result_is_independent_of_source_format_and_chunk_size(tmp_path, sources, job, rotation):
    check_sources(job, sources, tmp_path, rotation + list(JOBS).index(job), workers=1 + rotation)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_cluster_result_equals_local_result(tmp_path, sources, dask_cluster, job):
    check_sources(job, sources, tmp_path, list(JOBS).index(job), scheduler=dask_cluster.address)


@pytest.mark.parametrize("job", JOBS)
def test_streamed_image_result_equals_in_memory_result(tmp_path, sources, monkeypatch, job):
    monkeypatch.setattr(reader, "STREAMING_THRESHOLD_PIXELS", 0)
    check_sources(job, sources[:1] * 4, tmp_path, 0)


@pytest.mark.parametrize("job", ["error_diffusion", "majority_filter"])
@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_one_pixel_chunks_give_identical_result(tmp_path, job, format):
    expected = compute_result(job, VALUES[:5, :7], tmp_path / "expected.png")
    assert compute_result(job, VALUES[:5, :7], tmp_path / f"out.{format}", chunk_size=1) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [("quantize", "--dither", "ordered"), ("segment", "--majority", 3)]
)
def test_json_summary_matches_written_output(tmp_path, sources, arguments):
    output = tmp_path / "out.png"
    summary = run_cli_json(*arguments, sources[1], "-o", output, "-k", 6, "--chunk-size", 99)
    centers = np.array(summary["centers"])
    if arguments[0] == "segment":
        labels = read_labels(output)[0] - 1
    else:
        labels = find_nearest_centers(read_colors(output)[0, ..., :3] * 255, centers)
        assert np.array_equal(
            read_colors(output)[0], convert_to_rgba(centers.astype(np.uint8)[labels])
        )
    errors = ((VALUES - centers[labels]) ** 2).sum(axis=-1)
    assert summary["counts"] == np.bincount(labels.ravel()).tolist()
    assert (summary["done"], summary["skipped"], summary["failed"]) == (1, 0, 0)
    assert (summary["sse"], summary["mse"]) == pytest.approx((errors.sum(), errors.mean()))
    assert summary["psnr"] == pytest.approx(10 * np.log10(3 * 255**2 / errors.mean()))
    assert summary["bytes_out"] == output.stat().st_size


def make_counting_array(reads):
    """Return `VALUES` as a Dask array that appends to `reads` for each computed block."""

    def record_read(block):
        reads.append(block.shape)
        return block

    return da.from_array(VALUES, (90, 100, 3)).map_blocks(record_read, meta=VALUES[:0])


def test_predict_is_lazy():
    palette, reads = kd.fit(VALUES, 5), []
    labels = palette.predict(make_counting_array(reads))
    assert reads == []
    assert np.array_equal(
        labels[:9, :9].compute(), find_nearest_centers(VALUES[:9, :9], palette.centers)
    )
    assert len(reads) == 1


def test_predict_converts_grey_input_to_palette_format():
    palette = kd.fit(VALUES, 5)
    grey = VALUES[..., 0]
    assert np.array_equal(
        palette.predict(grey), find_nearest_centers(grey[..., None], palette.centers)
    )


def test_cache_reduces_reads_in_proportion_to_its_size():
    def count_reads(cache, max_iter):
        options = {"strategy": "blockwise", "init": "macqueen", "tol": 0, "chunk_size": 100}
        kd.fit(make_counting_array(reads := []), 9, max_iter=max_iter, cache=cache, **options)
        return len(reads)

    cache_sizes = (0, VALUES.nbytes // 2, "1GB")
    uncached_reads, half_cached_reads, cached_reads = (
        count_reads(cache, 3) - count_reads(cache, 2) for cache in cache_sizes
    )
    assert (uncached_reads, cached_reads) == (9, 0)
    assert 4 < half_cached_reads < 9


@pytest.mark.slow
@pytest.mark.parametrize("format", OUTPUT_FORMATS)
@pytest.mark.parametrize("lazy", [False, True])
def test_pixels_do_not_pass_through_the_client(tmp_path, dask_cluster, monkeypatch, format, lazy):
    from distributed.comm import tcp

    values = np.random.default_rng(0).integers(2**16, size=(2000, 2000, 3), dtype=np.uint16)
    path, traffic = save_zarr(tmp_path / "in.zarr", values, (500, 500)), []
    to_frames, from_frames = tcp.to_frames, tcp.from_frames

    async def record_sent_frames(*arguments, **options):
        traffic.extend(frames := await to_frames(*arguments, **options))
        return frames

    def record_received_frames(frames, **options):
        traffic.extend(frames)
        return from_frames(frames, **options)

    monkeypatch.setattr(tcp, "to_frames", record_sent_frames)
    monkeypatch.setattr(tcp, "from_frames", record_received_frames)
    with Client(dask_cluster.address):
        source = da.from_zarr(path) if lazy else path
        kd.quantize(source, tmp_path / f"out.{format}", 8, chunk_size=500, max_iter=3)
    # Only the sample for the initialization is sent to the client.
    assert 0 < sum(memoryview(frame).nbytes for frame in traffic) < values.nbytes / 5
