"""Error figures of pictures with alpha, and of jobs that mix bit depths."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.compare.results import TrialMetrics


def write_noise(path, band_count=4, dtype="uint8"):
    white_level = np.iinfo(dtype).max
    pixels = np.random.default_rng(0).integers(0, white_level, (40, 40, band_count), dtype)
    if band_count in (2, 4):
        pixels[:20, :, -1] //= 16
        pixels[:4, :, -1], pixels[-8:, :, -1] = 0, white_level
    path.write_bytes(imagecodecs.png_encode(pixels))
    return path


def compute_composite_psnr(*paths):
    composites = []
    for path in paths:
        pixels = imagecodecs.png_decode(path.read_bytes())
        pixels = pixels / np.iinfo(pixels.dtype).max
        color, alpha = pixels[..., :-1], pixels[..., -1:]
        composites.append(np.stack([color * alpha + level * (1 - alpha) for level in (0, 1)]))
        if path == paths[0]:
            is_valid = alpha[..., 0] > 0
    return -10 * np.log10(np.square(composites[0] - composites[1])[:, is_valid].mean())


@pytest.mark.parametrize(
    ("band_count", "dtype", "options"),
    [(4, "uint8", {}), (4, "uint8", {"dither": "ordered"}), (2, "uint8", {}), (4, "uint16", {})],
)
def test_psnr_equals_that_of_the_composites(tmp_path, band_count, dtype, options):
    source = write_noise(tmp_path / "in.png", band_count, dtype)
    summary = kd.quantize(source, tmp_path / "out.png", 8, **options)
    expected = compute_composite_psnr(source, tmp_path / "out.png")
    assert summary.psnr == pytest.approx(expected, abs=1e-4)
    if not options:
        assert summary.palette.psnr == pytest.approx(expected, abs=0.05)
        assert kd.quantize(source, tmp_path / "b.tif", 8, chunk_size=16).sse == summary.sse


def test_psnr_weights_by_alpha_under_an_opaque_palette(tmp_path):
    source, palette = write_noise(tmp_path / "in.png"), tmp_path / "palette.hex"
    palette.write_text("#202020\n#e0c0a0\n")
    summary = kd.quantize(source, tmp_path / "out.png", palette=palette)
    assert summary.psnr == pytest.approx(compute_composite_psnr(source, tmp_path / "out.png"))
    opaque_chunks = kd.quantize(source, tmp_path / "out.zarr", palette=palette, chunk_size=8)
    assert opaque_chunks.sse == summary.sse


def test_target_psnr_is_the_visible_error(tmp_path):
    source = write_noise(tmp_path / "in.png")
    n_clusters = kd.quantize(source, tmp_path / "a.png", target_psnr=22).n_clusters
    kd.quantize(source, tmp_path / "b.png", n_clusters - 1)
    psnrs = [compute_composite_psnr(source, tmp_path / name) for name in ("a.png", "b.png")]
    assert psnrs[0] >= 22 > psnrs[1]


@pytest.mark.parametrize(
    "options", [{}, {"per_image": True}, {"target_psnr": 30}, {"dither": "ordered"}]
)
@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tif")])
def test_fully_transparent_pictures_stay_transparent(tmp_path, mode, suffix, options):
    (tmp_path / "in").mkdir()
    for name in "ab":
        Image.new(mode, (9, 7)).save(tmp_path / "in" / f"{name}.png")
    summary = kd.quantize(tmp_path / "in", tmp_path / "out", format=suffix, **options)
    assert (summary.done, summary.valid_pixels) == (2, 0)
    with Image.open(tmp_path / "out" / f"a.{suffix}") as image:
        assert image.size == (9, 7)
        assert not np.asarray(image.convert("RGBA"))[..., 3].any()


@pytest.mark.parametrize(("band_count", "dtype"), [(1, "uint8"), (1, "uint16"), (3, "uint16")])
def test_summary_has_no_mse_for_mixed_bit_depths(tmp_path, band_count, dtype):
    (tmp_path / "in").mkdir()
    write_noise(tmp_path / "in" / "a.png", 3)
    write_noise(tmp_path / "in" / "b.png", band_count, dtype)
    summary = kd.quantize(tmp_path / "in", tmp_path / "out", 2, per_image=True)
    assert (summary.mse is None, "MSE" not in str(summary)) == (dtype == "uint16",) * 2
    assert 5 < summary.psnr < 20


def test_comparison_pools_errors_in_the_narrowest_units():
    narrow = TrialMetrics(pixel_count=1, sse=4.0, errors=(4.0,), peak=255)
    wide = TrialMetrics(pixel_count=1, sse=4.0 * 257**2, errors=(4.0 * 257**2,), peak=65535)
    total = TrialMetrics() + wide + narrow + wide
    assert (total.mse, *total.errors) == pytest.approx((4, 12))
