"""Outputs preserve the alpha, colour profile, orientation, text and frames of their input."""

import io

import imagecodecs
import numpy as np
import pytest
import pyvips
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageSequence

import kmeans_dask as kd
from tests.end_to_end.readers import (
    OUTPUT_FORMATS,
    convert_to_rgba,
    find_nearest_centers,
    read_colors,
    read_frames,
    read_labels,
)
from tests.end_to_end.samples import make_photo, save_image


def make_rgba_disc():
    """Return an orange disc with a translucent edge, and noise in the transparent pixels."""
    y, x = np.mgrid[-40:40, -50:50]
    alpha = np.clip((36 - np.hypot(y, x)) * 30, 0, 255).astype(np.uint8)
    color = make_photo(80, 100) // 8 + np.array([220, 120, 0], np.uint8)
    color[alpha == 0] = make_photo(80, 100)[alpha == 0] // 4
    return np.dstack([color, alpha])


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
@pytest.mark.parametrize("options", [{}, {"dither": "floyd-steinberg"}, {"space": "oklab"}])
def test_transparent_and_opaque_pixels_keep_their_alpha(tmp_path, format, options):
    source, output = make_rgba_disc(), tmp_path / f"out.{format}"
    kd.quantize(save_image(tmp_path / "in.png", source), output, 6, **options)
    [displayed] = read_colors(output)
    alpha = displayed[..., 3]
    assert np.array_equal(alpha == 0, source[..., 3] == 0)
    assert np.array_equal(alpha == 1, source[..., 3] == 255)
    assert (displayed[..., 0] >= 220 / 255 * alpha).all()  # Transparent colours do not bleed.


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_transparent_pixels_are_labeled_as_nodata(tmp_path, format):
    source, output = make_rgba_disc(), tmp_path / f"out.{format}"
    summary = kd.segment(save_image(tmp_path / "in.png", source), output, 4)
    assert np.array_equal(read_labels(output)[0] == 0, source[..., 3] == 0)
    assert summary.centers.shape == (4, 3)


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
@pytest.mark.parametrize("alpha_step", [1, 255])
@pytest.mark.parametrize("chunk_size", [2048, 41])
def test_palette_without_alpha_preserves_input_alpha(tmp_path, format, alpha_step, chunk_size):
    source, palette, output = make_rgba_disc(), kd.fit(make_photo(), 5), tmp_path / f"out.{format}"
    source[..., 3] -= source[..., 3] % alpha_step
    path = save_image(tmp_path / "in.tif", source)
    kd.quantize(path, output, palette=palette, chunk_size=chunk_size)
    expected = palette.colors[find_nearest_centers(source[..., :3], palette.colors)]
    assert np.array_equal(
        read_colors(output)[0], convert_to_rgba(np.dstack([expected, source[..., 3]]))
    )


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
@pytest.mark.parametrize(("n_clusters", "dtype"), [(256, "uint8"), (300, "uint8"), (7, "uint16")])
def test_image_with_n_clusters_colors_is_unchanged(tmp_path, format, n_clusters, dtype):
    colors = np.unique(make_photo(dtype=dtype).reshape(-1, 3), axis=0)[::20][:n_clusters]
    source = colors[np.arange(40 * 50).reshape(40, 50) % n_clusters]
    (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(source))
    kd.quantize(tmp_path / "in.png", tmp_path / f"out.{format}", n_clusters)
    assert np.array_equal(read_colors(tmp_path / f"out.{format}")[0], convert_to_rgba(source))


def read_as_srgb(path):
    image = pyvips.Image.new_from_file(str(path))
    if image.get_typeof("icc-profile-data"):
        image = image.icc_transform("srgb", embedded=True, depth=16)
    return convert_to_rgba(np.atleast_3d(image.numpy()))


@pytest.mark.parametrize("format", ["png", "tif"])
def test_images_of_different_formats_share_one_palette(tmp_path, format):
    input_directory, posterized = tmp_path / "in", make_photo() // 64 * 64 + 31
    save_image(input_directory / "grey.png", posterized[..., 0])
    save_image(input_directory / "grey16.png", posterized[..., 1] * np.uint16(257))
    save_image(input_directory / "rgb.bmp", posterized)
    save_image(
        input_directory / "rgba.png",
        np.dstack([posterized, (posterized[..., 0] > 99) * np.uint8(255)]),
    )
    tifffile.imwrite(input_directory / "rgb16.tif", posterized * np.uint16(257))
    wide_gamut = pyvips.Image.new_from_array(posterized, interpretation="srgb")
    wide_gamut.icc_transform("p3", input_profile="srgb").write_to_file(
        str(input_directory / "wide.png")
    )
    summary = kd.quantize(input_directory, tmp_path / "out", 200, format=format)
    assert summary.done == 6
    for path in input_directory.iterdir():
        displayed = read_as_srgb(tmp_path / "out" / f"{path.stem}.{format}")
        expected = convert_to_rgba(posterized) if path.suffix == ".bmp" else read_as_srgb(path)
        assert np.abs(displayed - expected).max() < 5 / 255, path.name

    kd.segment(input_directory, tmp_path / "classes", 5, format=format)
    rgb, rgb16 = (
        read_labels(tmp_path / "classes" / f"{name}.{format}") for name in ("rgb", "rgb16")
    )
    assert np.array_equal(rgb, rgb16)


@pytest.mark.parametrize("format", ["png", "tif"])
def test_profile_resolution_and_orientation_are_preserved(tmp_path, format):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = save_image(
        tmp_path / "in.jpg", make_photo(), icc_profile=profile, dpi=(300, 150), exif=exif
    )
    kd.quantize(path, output := tmp_path / f"out.{format}", 128)
    assert np.abs(read_colors(output) - read_colors(path)).mean() < 0.03
    with Image.open(output) as result:
        assert ImageCms.ImageCmsProfile(io.BytesIO(result.info["icc_profile"])).tobytes() == profile
        assert np.allclose(np.array(result.info["dpi"], float), (150, 300), atol=0.1)


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_captions_are_kept_unless_stripped_and_gps_only_on_request(tmp_path, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Copyright] = "Harbour Trust"
    exif[ExifTags.Base.ImageDescription] = "North pier"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "secret-datum"}
    path = save_image(tmp_path / "in.jpg", make_photo(), exif=exif)

    def quantize_to_bytes(name, **options):
        kd.quantize(path, output := tmp_path / f"{name}.{format}", 4, **options)
        return (output / "zarr.json" if output.is_dir() else output).read_bytes()

    texts = (b"Harbour Trust", b"North pier", b"secret-datum")
    default_output, stripped_output = (
        quantize_to_bytes("plain"),
        quantize_to_bytes("stripped", strip=True),
    )
    assert [text in default_output for text in texts] == [True, True, False]
    assert not any(text in stripped_output for text in texts)
    # Zarr stores Exif in base64.
    assert (texts[2] in quantize_to_bytes("located", keep_gps=True)) == ("zarr" not in format)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
@pytest.mark.parametrize("chunk_size", [2048, 17])
def test_animation_frames_and_durations_are_preserved(tmp_path, suffix, chunk_size):
    first, *rest = (
        Image.fromarray(make_photo(40, 50, seed=seed) // 128 * 200) for seed in range(3)
    )
    timing = {"duration": [50, 120, 300], "loop": 0, "lossless": True}
    first.save(path := tmp_path / f"in.{suffix}", save_all=True, append_images=rest, **timing)
    for format in OUTPUT_FORMATS:
        kd.quantize(path, output := tmp_path / f"out.{format}", 8, chunk_size=chunk_size)
        assert np.array_equal(read_colors(output), read_colors(path))
    with Image.open(tmp_path / "out.png") as result:
        assert [frame.info["duration"] for frame in ImageSequence.Iterator(result)] == [
            50,
            120,
            300,
        ]


@pytest.mark.parametrize("chunk_size", [2048, 17])
def test_pages_of_different_sizes_and_formats_are_preserved(tmp_path, chunk_size):
    pages = [
        make_photo(40, 50) // 128 * 200,
        make_photo(30, 70, 1)[..., 0] // 128 * 200,
        make_photo(9, 9, 1) > 99,
    ]
    first, *rest = (Image.fromarray(page.squeeze()) for page in pages)
    first.save(path := tmp_path / "in.tif", save_all=True, append_images=rest)
    summary = kd.quantize(path, tmp_path / "out", 9, chunk_size=chunk_size)
    for page, displayed in zip(
        read_frames(path), read_frames(tmp_path / "out" / "in.tif"), strict=True
    ):
        assert np.array_equal(convert_to_rgba(displayed), convert_to_rgba(page))
    assert [page.shape for page in summary.palette.predict(path)] == [(40, 50), (30, 70), (9, 9)]
