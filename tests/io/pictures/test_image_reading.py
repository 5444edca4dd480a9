import io
import itertools
import pickle
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import fsspec
import imagecodecs
import numpy as np
import pytest
import pyvips
from PIL import Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin

from kmeans_dask.core.pixels import make_full_window, split_window
from kmeans_dask.errors import InputError
from kmeans_dask.io.formats.image import pillow, reader, vips
from kmeans_dask.io.readers import (
    FILE_FORMATS,
    SIGNATURE_LENGTH,
    detect_format,
    has_image_suffix,
    load_raster,
    open_image,
)
from kmeans_dask.settings import Settings

SIGNATURE = b"\x89PNG\r\n\x1a\n"


def make_noise(*shape, dtype="uint8", seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, True)


def open_raster(path, **options):
    (raster,) = open_image(str(path), Settings.from_mapping(options), "quantize")
    return pickle.loads(pickle.dumps(raster))


def read_pixels(path):
    return load_raster(open_raster(path)).pixels.values


def make_chunk(chunk_type, body=b""):
    return (
        struct.pack(">I4s", len(body), chunk_type)
        + body
        + zlib.crc32(chunk_type + body).to_bytes(4)
    )


def make_png(
    width,
    height,
    color_type,
    zlib_stream,
    leading_chunks=b"",
    trailing_chunks=b"",
    depth=8,
    interlaced=0,
):
    header = make_chunk(
        b"IHDR", struct.pack(">2I5B", width, height, depth, color_type, 0, 0, interlaced)
    )
    return (
        SIGNATURE
        + header
        + leading_chunks
        + make_chunk(b"IDAT", zlib_stream)
        + trailing_chunks
        + make_chunk(b"IEND")
    )


def assert_visible_pixels_equal(actual, expected):
    if actual.shape[-1] == 4:
        actual, expected = (
            np.where(pixels[..., 3:] > 0, pixels, 0) for pixels in (actual, expected)
        )
    np.testing.assert_array_equal(actual, expected)


@pytest.fixture
def enable_streaming(monkeypatch):
    """Return a function after which small images are streamed, as large ones are."""

    def patch_thresholds():
        monkeypatch.setattr(reader, "STREAMING_THRESHOLD_PIXELS", 0)
        monkeypatch.setattr(reader, "_REORIENTED_STRIP_HEIGHT", 11)
        monkeypatch.setattr(vips, "_STRIP_PIXELS", 500)

    return patch_thresholds


def test_pngsuite_matches_libvips_in_memory_and_streamed(corpus, enable_streaming):
    paths = sorted(corpus.glob("pngsuite/*.png"))
    assert len(paths) > 100
    for _ in range(2):
        for path in paths:
            expected = pyvips.Image.new_from_file(str(path)).numpy()
            np.testing.assert_array_equal(read_pixels(path), np.atleast_3d(expected), path.name)
        enable_streaming()


def test_static_corpus_images_match_pillow_in_memory_and_streamed(corpus, enable_streaming):
    suffixes = {".jpg", ".mpo", ".webp", ".bmp", ".png"}
    directories = ("exif", "jpeg", "bmp", "scans")
    paths = [p for name in directories for p in (corpus / name).iterdir() if p.suffix in suffixes]
    decoded = {path: read_pixels(path) for path in paths}
    enable_streaming()
    for path, values in decoded.items():
        image = ImageOps.exif_transpose(Image.open(path))
        if image.mode != "CMYK":
            assert open_raster(path).format.icc == image.info.get("icc_profile"), path.name
        tolerance = 1 if image.mode == "CMYK" else 0
        if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        expected = np.atleast_3d(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[values.shape[2]]))
        assert np.abs(values.astype(int) - expected).max() <= tolerance, path.name
        np.testing.assert_array_equal(read_pixels(path), values, path.name)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 37])
def test_bmp_with_padded_rows_is_read_in_either_row_order(tmp_path, width):
    path, values = tmp_path / "image.bmp", make_noise(5, width, 3)
    Image.fromarray(values).save(path)
    data = path.read_bytes()
    top_down = data[:22] + struct.pack("<i", -5) + data[26:]
    wrong_size = data[:2] + struct.pack("<I", 10**6) + data[6:]
    for content, expected in (data, values), (top_down, values[::-1]), (wrong_size, values):
        path.write_bytes(content)
        np.testing.assert_array_equal(read_pixels(path), expected)


def test_corpus_animations_match_pillow(corpus):
    for path in (corpus / "anim").iterdir():
        raster, image = open_raster(path), Image.open(path)
        frames = read_pixels(path).reshape(-1, *raster.shape[-2:], raster.format.bands)
        durations = []
        for actual, frame in zip(frames, ImageSequence.Iterator(image), strict=True):
            assert_visible_pixels_equal(
                actual, np.asarray(frame.convert("RGBA"))[..., : actual.shape[2]]
            )
            durations.append(frame.info.get("duration", 0))
        assert raster.metadata.durations == (tuple(durations) if len(frames) > 1 else ())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "WEBP"])
def test_overlapping_windows_have_exif_orientation_applied(
    tmp_path, enable_streaming, format_name, orientation
):
    path, exif = tmp_path / "MISNAMED.tif", Image.Exif()
    exif[274] = orientation
    Image.fromarray(make_noise(70, 45, 3)).save(path, format_name, exif=exif, dpi=(100, 200))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    for _ in range(2):
        raster = open_raster(path)
        assert raster.shape == expected.shape[:2]
        windows = [
            (slice(max(rows.start - 5, 0), rows.stop), columns)
            for rows, columns in split_window(make_full_window(raster.shape), (16, 32))
        ]
        for window, chunk in zip(windows, raster.read(windows), strict=True):
            np.testing.assert_array_equal(chunk.values, expected[window])
        enable_streaming()
    if format_name != "WEBP":
        dpi = (200, 100) if orientation > 4 else (100, 200)
        assert raster.metadata.dpi == pytest.approx(dpi, abs=0.02)


def test_streamed_image_supports_windows_in_reverse_order(tmp_path, enable_streaming):
    enable_streaming()
    values = make_noise(400, 20, 3, dtype="uint16")
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    windows = [(slice(top, top + 9), slice(2, 20)) for top in (390, 300, 0)]
    for window, chunk in zip(windows, open_raster(tmp_path / "a.png").read(windows), strict=True):
        np.testing.assert_array_equal(chunk.values, values[window])


def test_loaded_raster_is_maskable_only_with_transparent_pixels(tmp_path):
    values = make_noise(9, 9, 4) | 1
    Image.fromarray(values).save(tmp_path / "translucent.png")
    values[2, 3, 3] = 0
    Image.fromarray(values).save(tmp_path / "nodata.png")
    translucent, with_nodata = (
        open_raster(tmp_path / "translucent.png"),
        load_raster(open_raster(tmp_path / "nodata.png")),
    )
    assert (translucent.maskable, load_raster(translucent).maskable, with_nodata.maskable) == (
        True,
        False,
        True,
    )
    (chunk,) = with_nodata.read([(slice(1, 9), slice(1, 9))])
    np.testing.assert_array_equal(chunk.values, values[1:, 1:])
    assert np.argwhere(~chunk.valid).tolist() == [[1, 2]]


# Pillow leaves the default image on the canvas, contrary to the standard, so frame 0 covers it.
@pytest.mark.parametrize(
    ("disposal", "blend", "has_default_image"),
    [*itertools.product([0, 1, 2], [0, 1], [False]), (0, 0, True)],
)
def test_apng_compositing_matches_pillow(tmp_path, disposal, blend, has_default_image):
    frames = np.repeat(make_noise(1, 12, 14, 4), 4, axis=0)
    for index in range(1, 4):
        frames[index, index : index + 4, 3:9] = make_noise(4, 6, 4, seed=index)
    frames[..., 3] = np.where(frames[..., 3] > 60, 255, 0)
    first, *rest = map(Image.fromarray, frames)
    options = {"disposal": disposal, "blend": blend, "default_image": has_default_image, "loop": 3}
    first.save(tmp_path / "a.png", save_all=True, append_images=rest, duration=40, **options)
    expected_frames = [
        np.array(frame) for frame in ImageSequence.Iterator(Image.open(tmp_path / "a.png"))
    ]
    raster = open_raster(tmp_path / "a.png")
    assert (raster.axes, raster.metadata.loop_count) == (("frame", "y", "x"), 3)
    assert raster.metadata.durations == (40,) * (4 - has_default_image)
    assert_visible_pixels_equal(
        read_pixels(tmp_path / "a.png"), np.stack(expected_frames[has_default_image:])
    )


def test_apng_blends_translucent_pixels_at_16_bits(tmp_path):
    def make_frame_control(sequence_number):
        return make_chunk(b"fcTL", struct.pack(">5I2H2B", sequence_number, 1, 1, 0, 0, 1, 30, 0, 1))

    background, foreground = (
        zlib.compress(struct.pack(">B2H", 0, *p)) for p in [(1000, 65535), (6000, 13107)]
    )
    leading_chunks = make_chunk(b"acTL", struct.pack(">2I", 2, 0)) + make_frame_control(0)
    trailing_chunks = make_frame_control(1) + make_chunk(b"fdAT", (2).to_bytes(4) + foreground)
    (tmp_path / "a.png").write_bytes(
        make_png(1, 1, 4, background, leading_chunks, trailing_chunks, depth=16)
    )
    assert read_pixels(tmp_path / "a.png").ravel().tolist() == [1000, 65535, 2000, 65535]


@pytest.mark.parametrize(
    ("save_options", "loop_count"), [({}, 1), ({"loop": 0}, 0), ({"loop": 2}, 3)]
)
def test_gif_repeat_count_is_converted_to_loop_count(tmp_path, save_options, loop_count):
    first, second = (Image.fromarray(make_noise(5, 5, seed=seed)) for seed in (1, 2))
    first.save(
        tmp_path / "a.gif", save_all=True, append_images=[second], duration=[10, 70], **save_options
    )
    metadata = open_raster(tmp_path / "a.gif").metadata
    assert (metadata.loop_count, metadata.durations) == (loop_count, (10, 70))


def read_gps(metadata):
    exif = Image.Exif()
    exif.load(metadata.exif)
    return exif.get_ifd(0x8825)


def test_text_is_kept_unless_stripped_and_gps_only_with_keep_gps(tmp_path):
    exif = Image.Exif()
    exif[33432], exif[270], exif[0x8825] = "© Zoë".encode(), "   ", {1: "N", 2: (51.0, 30.0, 0.0)}
    xmp = (
        '<x xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:rdf="r"><dc:title><rdf:Alt>'
        "<rdf:li>Sea &amp; sky</rdf:li></rdf:Alt></dc:title></x>"
    )
    path = tmp_path / "a.jpg"
    Image.fromarray(make_noise(8, 8, 3)).save(path, exif=exif, xmp=xmp.encode())
    metadata = open_raster(path).metadata
    assert metadata.text == {"Copyright": "© Zoë", "Title": "Sea & sky"}
    assert (read_gps(metadata), metadata.dpi) == ({}, None)
    assert open_raster(path, strip=True).metadata.text == {}
    assert read_gps(open_raster(path, keep_gps=True).metadata) == {1: "N", 2: (51, 30, 0)}


def test_png_text_is_read_before_and_after_pixel_data(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("Description", "海", zip=True)
    Image.fromarray(make_noise(300, 300, 3)).save(path := tmp_path / "a.png", pnginfo=info)
    data = path.read_bytes()
    path.write_bytes(data[:-12] + make_chunk(b"tEXt", b"Copyright\0\xa9 us") + data[-12:])
    assert open_raster(path).metadata.text == {"Description": "海", "Copyright": "© us"}


def test_invalid_metadata_and_trailing_bytes_do_not_change_pixels(tmp_path):
    path, rows = tmp_path / "a", b"\0\0\1"
    tables = make_chunk(b"PLTE", bytes(range(6))) + make_chunk(b"tRNS", b"\x07\xff\xff\xff")
    invalid_chunks = make_chunk(b"iCCP", b"x\0\0" + zlib.compress(b"not a profile")) + make_chunk(
        b"eXIf", b"MM\0"
    )
    path.write_bytes(
        make_png(2, 1, 3, zlib.compress(rows + b"spare"), invalid_chunks + tables) + b"junk"
    )
    assert read_pixels(path).tolist() == [[[0, 1, 2, 7], [3, 4, 5, 255]]]
    assert open_raster(path).format.icc is None
    Image.fromarray(make_noise(16, 16, 3)).save(path, "JPEG")
    expected = read_pixels(path)
    path.write_bytes(path.read_bytes() + b"a phone's trailer")
    np.testing.assert_array_equal(read_pixels(path), expected)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "format_name", ["PNG", "JPEG", "progressive", "WEBP", "GIF", "BMP", "APNG"]
)
def test_truncated_file_raises_input_error(
    tmp_path, enable_streaming, capfd, format_name, is_streamed
):
    if is_streamed:
        enable_streaming()
    path, image = tmp_path / "truncated", Image.fromarray(make_noise(90, 90, 3))
    if format_name == "APNG":
        image.save(path, "PNG", save_all=True, append_images=[image.rotate(90)])
    elif format_name in ("JPEG", "progressive"):
        image.save(path, "JPEG", progressive=format_name != "JPEG", comment=b"\xff\xd9")
    else:
        image.save(path, format_name)
    data = path.read_bytes()
    for length in (20, 40, len(data) // 3, len(data) * 9 // 10):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="truncated can't be read") as exc_info:
            read_pixels(path)
        assert "\n" not in str(exc_info.value)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("corruption", ["too few rows", "flipped bit"])
def test_corrupt_png_pixel_data_raises_input_error(
    tmp_path, enable_streaming, corruption, is_streamed
):
    if is_streamed:
        enable_streaming()
    rows = (b"\0" + b"\x55" * 30) * (10 - (corruption == "too few rows"))
    data = make_png(10, 10, 2, zlib.compress(rows, 0))
    if corruption == "flipped bit":
        data = data.replace(b"\x55\x55", b"\x55\x54", 1)
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match=r"a\.png can't be read"):
        read_pixels(tmp_path / "a.png")


@pytest.mark.parametrize(("side_length", "interlaced"), [(100_001, 0), (16_000, 1)])
def test_image_above_pixel_limit_is_rejected_from_its_header(tmp_path, side_length, interlaced):
    (tmp_path / "a.png").write_bytes(
        make_png(side_length, side_length, 2, b"", interlaced=interlaced)
    )
    with pytest.raises(InputError, match=r"exceeds the limit .* tiled TIFF or Zarr"):
        open_raster(tmp_path / "a.png")


@pytest.mark.filterwarnings("error")
def test_gigapixel_jpeg_opens_as_streamed_raster(tmp_path):
    Image.fromarray(make_noise(8, 8, 3)).save(path := tmp_path / "a.jpg")
    data = path.read_bytes()
    data = data.replace(b"\x08\0\x08\0\x08\x03", b"\x08\x9c\x40\x75\x30\x03")
    path.write_bytes(data.ljust(3 * 10**6, b"\0"))
    assert (open_raster(path).shape, open_raster(path).chunks) == ((40_000, 30_000), (16, 30_000))


def test_iptc_text_is_read_despite_bytes_between_segments(tmp_path):
    Image.fromarray(make_noise(8, 8, 3)).save(path := tmp_path / "a.jpg")
    records = b"\x1c\x02\x00\0\2\0\4\x1c\x02\x74\0\x04" + "© Jo".encode("latin-1")
    body = b"Photoshop 3.0\08BIM\x04\x04\0\0" + len(records).to_bytes(4) + records
    segment = b"\xff\xff\xed" + (len(body) + 2).to_bytes(2) + body + b"\0\0"
    path.write_bytes(b"\xff\xd8" + segment + path.read_bytes()[2:])
    assert open_raster(path).metadata.text == {"Copyright": "© Jo"}
    np.testing.assert_array_equal(read_pixels(path), Image.open(path))


def test_error_for_non_image_names_the_cause(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.png").write_text("BM: these are my notes, and no bitmap")
    cases = {
        "missing.png": "doesn't exist",
        "empty.png": "is empty",
        "": "is a directory",
        "notes.png": "notes",
    }
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            open_raster(tmp_path / name)


def test_url_is_read_and_credentials_are_redacted_from_errors(enable_streaming):
    values = make_noise(40, 30, 3)
    with fsspec.open("memory://images/a.png", "wb") as file:
        file.write(imagecodecs.png_encode(values))
    np.testing.assert_array_equal(read_pixels("memory://images/a.png"), values)
    enable_streaming()
    np.testing.assert_array_equal(read_pixels("memory://images/a.png"), values)
    with pytest.raises(InputError, match="doesn't exist") as exc_info:
        open_raster("memory://user:hunter2@images/missing.png")
    assert "hunter2" not in str(exc_info.value)


def test_stack_bands_and_mask_options_apply_to_png(tmp_path):
    values, paths = make_noise(6, 7, 3), tuple(str(tmp_path / f"{band}.png") for band in range(3))
    for band, path in enumerate(paths):
        Image.fromarray(values[..., band]).save(path)
    Image.fromarray(values[..., 0] > 99).save(tmp_path / "mask.png")
    settings = Settings.from_mapping({"bands": [3, 1], "mask": tmp_path / "mask.png"})
    (scene,) = open_image(paths, settings, "segment")
    np.testing.assert_array_equal(load_raster(scene).pixels.values, values[..., [2, 0]])
    np.testing.assert_array_equal(load_raster(scene).pixels.valid, values[..., 0] > 99)


def test_small_images_import_no_heavy_library(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "a.jpg"]
    for path in paths:
        Image.fromarray(make_noise(8, 8, 3)).save(path)
    script = (
        "import sys; from kmeans_dask.io import conversion, readers as r, writers\n"
        "for path in sys.argv[1:]: r.load_raster(r.open_image(path, r.ReadOptions(), 'fit')[0])\n"
        "print(*{'dask', 'zarr', 'fsspec', 'tifffile', 'pyvips', 'rasterio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *paths]).strip() == b""


def test_format_table_imports_no_codec():
    script = (
        "import sys, kmeans_dask.io.readers\n"
        "print(*{'PIL', 'imagecodecs', 'pyvips', 'tifffile', 'zarr'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


@pytest.mark.parametrize(
    ("suffix", "expected_name"),
    [
        *[(".png", "PNG"), (".jpg", "JPEG"), (".webp", "WebP"), (".gif", "GIF"), (".bmp", "BMP")],
        *[(".tif", "TIFF"), (".jp2", "JPEG 2000"), (".j2k", "JPEG 2000"), (".ppm", "Netpbm")],
    ],
)
def test_signature_and_suffix_select_the_same_format(tmp_path, suffix, expected_name):
    Image.fromarray(make_noise(8, 8, 3)).save(path := tmp_path / f"a{suffix}")
    file_format = detect_format(path.read_bytes()[:SIGNATURE_LENGTH], path.name)
    assert file_format.name == expected_name
    assert [row for row in FILE_FORMATS if suffix in row.suffixes.split()] == [file_format]
    assert has_image_suffix(path.name.upper())
    assert not has_image_suffix(f"{path.name}.txt")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format_name", ["JPEG", "WEBP"])
def test_pillow_pixel_limit_applies_only_to_other_callers(tmp_path, monkeypatch, format_name):
    Image.fromarray(make_noise(8, 8, 3)).save(path := tmp_path / "a", format_name)
    expected = np.asarray(Image.open(path))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    np.testing.assert_array_equal(read_pixels(path), expected)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(path)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()  # Start the thread, so that it inherits no context.
        with pillow.disable_pixel_limit(), pytest.raises(Image.DecompressionBombError):
            executor.submit(Image.open, path).result()


def test_pillow_reports_raw_layout_of_bmp(tmp_path):
    Image.fromarray(make_noise(5, 3, 3)).save(path := tmp_path / "a.bmp")
    assert pillow.get_raw_layout(Image.open(path)) == (54, "BGR", 12)


def test_jpeg_profile_after_frame_header_is_read(tmp_path):
    profile = bytes(imagecodecs.cms_profile("adobergb"))
    Image.fromarray(make_noise(8, 8, 3)).save(path := tmp_path / "a.jpg")
    header, marker, scan = path.read_bytes().partition(b"\xff\xda")
    for sequence_number, part in (2, profile[200:]), (1, profile[:200]):
        body = b"ICC_PROFILE\0" + bytes([sequence_number, 2]) + part
        header += b"\xff\xe2" + (len(body) + 2).to_bytes(2) + body
    path.write_bytes(header + marker + scan)
    assert open_raster(path).format.icc == profile


@pytest.mark.parametrize("durations", [[70], [0, 5, 70]])
def test_webp_animation_keeps_frames_and_timing(tmp_path, durations):
    def make_riff_chunk(chunk_type, body):
        return chunk_type + len(body).to_bytes(4, "little") + body

    frames, canvas_size = make_noise(len(durations), 4, 6, 3), b"\5\0\0\3\0\0"
    body = make_riff_chunk(b"VP8X", b"\2\0\0\0" + canvas_size)
    body += make_riff_chunk(b"ANIM", b"\0\0\0\0\3\0")
    for frame, duration in zip(frames, durations, strict=True):
        frame_header = bytes(6) + canvas_size + duration.to_bytes(3, "little") + b"\2"
        bitstream_chunk = imagecodecs.webp_encode(frame, lossless=True)[12:]
        body += make_riff_chunk(b"ANMF", frame_header + bitstream_chunk)
    (path := tmp_path / "a.webp").write_bytes(make_riff_chunk(b"RIFF", b"WEBP" + body))
    np.testing.assert_array_equal(read_pixels(path), frames.squeeze())
    if len(durations) > 1:
        metadata = open_raster(path).metadata
        assert (metadata.durations, metadata.loop_count) == (tuple(durations), 3)


def test_bmp_with_unknown_compression_is_rejected_as_unsupported(tmp_path):
    Image.fromarray(make_noise(5, 3, 3)).save(path := tmp_path / "a.bmp")
    data = path.read_bytes()
    path.write_bytes(data[:30] + b"\x0d" + data[31:])
    with pytest.raises(InputError, match=r"unsupported feature \(BMP compression \(13\)\)"):
        open_raster(path)
