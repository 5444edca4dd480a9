"""Differential tests: pictures that Pillow and imagecodecs write, against independent readers."""

import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import pyvips
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps, ImageSequence

from kmeans_dask.batch.inputs.discovery import find_inputs
from kmeans_dask.errors import InputError, OutputError
from kmeans_dask.io.formats.image import reader
from kmeans_dask.io.formats.image.png.chunks import SIGNATURE, Ihdr, make_chunk
from kmeans_dask.io.formats.image.png.writer import check_png_support
from kmeans_dask.io.raster import wrap_read_errors
from kmeans_dask.io.readers import open_image
from kmeans_dask.settings import Settings
from tests.io.rasters import make_noise, read_pixels

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

HEIGHT, WIDTH = 32, 48
RGBA = make_noise((HEIGHT, WIDTH, 4), max_value=255)
RGB = RGBA[..., :3].copy()
ADOBE_RGB = bytes(imagecodecs.cms_profile("adobergb"))
PILLOW_MODES = {
    "avif": "L RGB RGBA",
    "blp": "P",
    "bmp": "1 L P RGB RGBA",
    "dds": "L LA RGB RGBA",
    "dib": "1 L P RGB",
    "gif": "L P",
    "ico": "L P RGB RGBA",
    "j2k": "L LA RGB RGBA",
    "jp2": "L LA RGB RGBA CMYK YCbCr",
    "jpg": "L RGB CMYK",
    "msp": "1",
    "pcx": "1 L P RGB",
    "png": "1 L LA P RGB RGBA",
    "ppm": "1 L RGB",
    "qoi": "RGB RGBA",
    "sgi": "L RGB RGBA",
    "tga": "1 L LA P RGB RGBA",
    "tif": "1 L LA P RGB RGBA CMYK",
    "webp": "RGB RGBA",
    "xbm": "1",
}
PILLOW_VARIANTS = [
    *((suffix, mode, {}) for suffix, modes in PILLOW_MODES.items() for mode in modes.split()),
    ("avif", "RGBA", {"alpha_premultiplied": True}),
    ("avif", "RGB", {"subsampling": "4:4:4", "range": "limited"}),
    *(("dds", "RGBA", {"pixel_format": name}) for name in ("DXT1", "DXT5")),
    ("ico", "RGBA", {"bitmap_format": "bmp"}),
    ("jp2", "RGB", {"irreversible": True, "tile_size": (16, 16)}),
    *(("jpg", mode, {"progressive": True}) for mode in ("L", "RGB", "CMYK")),
    ("jpg", "RGB", {"keep_rgb": True}),
    ("jpg", "RGB", {"restart_marker_blocks": 1}),
    ("tga", "RGBA", {"rle": True, "orientation": 1}),
    *(("tif", "RGB", {"compression": name}) for name in ("tiff_lzw", "jpeg", "packbits")),
    ("tif", "1", {"compression": "group4"}),
]
DEEP_ENCODERS = {
    "avif": lambda values, depth: imagecodecs.avif_encode(
        values, 100, speed=10, bitspersample=depth
    ),
    "j2k": lambda values, depth: encode_jpeg_2000(values, depth, "j2k"),
    "jls": lambda values, depth: imagecodecs.jpegls_encode(values, bitspersample=depth),
    "jp2": lambda values, depth: encode_jpeg_2000(values, depth),
    "jpg": lambda values, depth: imagecodecs.jpeg_encode(
        values, lossless=True, bitspersample=depth
    ),
    "jxl": lambda values, depth: imagecodecs.jpegxl_encode(
        values, lossless=True, bitspersample=depth, effort=1
    ),
    "pam": lambda values, depth: encode_netpbm(values, (1 << depth) - 1, "7"),
}
DEEP_VARIANTS = [
    (suffix, bit_depth, band_count)
    for suffix in DEEP_ENCODERS
    for bit_depth in {"avif": (8, 10, 12)}.get(suffix, (4, 8, 10, 12, 16))
    for band_count in {"jls": (1, 3, 4), "jpg": (1, 3)}.get(suffix, (1, 2, 3, 4))
]


def open_raster(path, **options):
    (raster,) = open_image(str(path), Settings.from_mapping(options), "quantize")
    return raster


def decode_file(path, data=None):
    if data is not None:
        path.write_bytes(data)
    return read_pixels(open_raster(path), (HEIGHT // 2 + 1, WIDTH))[0]


def encode_with_pillow(values, format_id, **options):
    Image.fromarray(values).save(buffer := io.BytesIO(), format_id, **options)
    return buffer.getvalue()


def encode_jpeg_2000(values, depth=8, container="jp2", **options):
    color_space = "gray" if np.atleast_3d(values).shape[2] < 3 else "srgb"
    options = {"colorspace": color_space, "reversible": True} | options
    return imagecodecs.jpeg2k_encode(values, codecformat=container, bitspersample=depth, **options)


def encode_netpbm(values, max_value, variant):
    height, width, depth = np.atleast_3d(values).shape
    header = f"P{variant}\n# comment\n{width} {height}\n{max_value}\n"
    if variant == "7":
        header = f"P7\nWIDTH {width}\nHEIGHT {height}\nDEPTH {depth}\nMAXVAL {max_value}\nENDHDR\n"
    if variant in "23":
        return (header + " # comment\n".join(map(str, values.flat))).encode()
    return header.encode() + values.astype("u1" if max_value < 256 else ">u2").tobytes()


def encode_heic(values, mode, **options):
    size, buffer = values.shape[1::-1], io.BytesIO()
    options |= {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
    pillow_heif.encode(mode, size, values.tobytes(), buffer, **options)
    return buffer.getvalue()


def make_box(box_type, payload):
    return (len(payload) + 8).to_bytes(4) + box_type + payload


def make_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif.tobytes()


def make_tiff(payload, tags):
    """Make a TIFF whose `payload` starts at byte 8, and whose `tags` have one LONG each."""
    payload += bytes(len(payload) % 2)
    entries = b"".join(struct.pack("<2H2I", code, 4, 1, tags[code]) for code in sorted(tags))
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(payload)) + payload + directory


@pytest.mark.parametrize(("suffix", "mode", "options"), PILLOW_VARIANTS, ids=str)
def test_picture_matches_pillow(tmp_path, suffix, mode, options):
    source = Image.fromarray(RGBA if "A" in mode else RGB).convert(mode)
    source.save(path := tmp_path / f"a.{suffix}", **options)
    values = decode_file(path)
    assert open_raster(path).metadata.geo is None
    assert find_inputs([str(tmp_path)]).locations == [str(path)]
    actual = np.asarray(Image.fromarray(values.squeeze()).convert("RGBA"))
    tolerance = 2 if mode in ("CMYK", "YCbCr") else 0
    assert_allclose(actual, Image.open(path).convert("RGBA"), atol=tolerance)


@pytest.mark.parametrize(("suffix", "bit_depth", "band_count"), DEEP_VARIANTS)
def test_lossless_picture_is_scaled_to_full_range(tmp_path, suffix, bit_depth, band_count):
    dtype, max_value = "uint8" if bit_depth <= 8 else "uint16", (1 << bit_depth) - 1
    stored = make_noise((HEIGHT, WIDTH, band_count), dtype, max_value)
    path = tmp_path / f"a.{suffix}"
    values = decode_file(path, DEEP_ENCODERS[suffix](stored.squeeze(), bit_depth))
    assert_allclose(values, stored * (np.iinfo(dtype).max / max_value), atol=0.51)
    pixel_format = open_raster(path).format
    assert pixel_format.color == ("grey" if band_count < 3 else "rgb")
    assert (pixel_format.alpha, pixel_format.icc) == (band_count % 2 == 0, None)


@pytest.mark.parametrize("band_count", [3, 4])
@pytest.mark.parametrize("codec", ["exr", "jpegxl", "jpegxr"])
def test_float_picture_keeps_its_values(tmp_path, codec, band_count):
    expected = (RGBA[..., :band_count] // 64 + 1).astype("float16") / 4
    stored = expected.copy()
    if codec == "exr" and band_count == 4:
        stored[..., :3] *= stored[..., 3:]
    options = {"jpegxl": {"lossless": True}, "jpegxr": {"hasalpha": band_count == 4}}
    data = getattr(imagecodecs, f"{codec}_encode")(stored, **options.get(codec, {}))
    assert_array_equal(decode_file(tmp_path / "a.jxl", data), expected)


def test_radiance_and_pfm_keep_their_values(tmp_path):
    expected = (RGB // 2 + 128).astype("float32")
    data = imagecodecs.rgbe_encode(expected, header=True)
    assert_array_equal(decode_file(tmp_path / "a.hdr", data), expected)
    gray = encode_with_pillow(expected[..., 0], "PPM")
    assert_array_equal(decode_file(tmp_path / "a.pfm", gray), expected[..., :1])
    color = f"PF\n{WIDTH} {HEIGHT}\n1.0\n".encode() + expected[::-1].astype(">f4").tobytes()
    assert_array_equal(decode_file(tmp_path / "a.pfm", color), expected)


@pytest.mark.parametrize("max_value", [1, 100, 255, 1000, 65535])
@pytest.mark.parametrize("variant", "2356")
def test_netpbm_matches_pillow(tmp_path, monkeypatch, variant, max_value):
    monkeypatch.setattr(reader, "STREAMING_THRESHOLD_PIXELS", 0)
    stored = make_noise((5, 7, 3 if variant in "36" else 1), "uint16", max_value)
    values = decode_file(path := tmp_path / "a.pnm", encode_netpbm(stored, max_value, variant))
    if values.dtype == "uint16" and variant in "36":  # Pillow reduces colour to 8 bits.
        values = values / 257
    assert_allclose(values, np.atleast_3d(Image.open(path)), atol=1)


def test_12_bit_jpeg_is_scaled_and_keeps_profile(tmp_path):
    stored = np.tile(np.array([4095, 2000, 0], "uint16"), (HEIGHT, WIDTH, 1))
    data = imagecodecs.jpeg_encode(stored, 100, bitspersample=12, iccprofile=ADOBE_RGB)
    assert_allclose(decode_file(tmp_path / "a.jpg", data), stored * (65535 / 4095), atol=40)
    assert open_raster(tmp_path / "a.jpg").format.icc == ADOBE_RGB


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_scan_that_ends_early_is_rejected(tmp_path, monkeypatch, mode, options, is_streamed):
    monkeypatch.setattr(reader, "STREAMING_THRESHOLD_PIXELS", 0 if is_streamed else 10**6)
    image = Image.fromarray(make_noise((96, 96, 3), max_value=255)).convert(mode)
    image.save(path := tmp_path / "a.jpg", quality=95, **options)
    data, expected = path.read_bytes(), decode_file(path)
    for fraction in (0.3, 0.6, 0.95):
        with pytest.raises(InputError, match="damaged"):
            decode_file(path, data[: int(fraction * len(data))] + b"\xff\xd9")
    with_harmless_warning = data[:-2] + bytes(40) + data[-2:]
    assert_array_equal(decode_file(path, with_harmless_warning), expected)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}, {"progressive": True}])
def test_jpeg_is_rejected_at_every_truncation_length(tmp_path, options):
    data = encode_with_pillow(make_noise((24, 40, 3), max_value=255), "JPEG", **options)
    # The last bytes can hold only padding bits and the end marker.
    for length in range(data.index(b"\xff\xda") + 14, len(data) - 4):
        with pytest.raises(InputError):
            decode_file(tmp_path / "a.jpg", data[:length])


def test_complete_jpeg_that_ends_in_mid_gray_is_read(tmp_path):
    data = encode_with_pillow(np.full((HEIGHT, WIDTH, 3), 128, "uint8"), "JPEG")
    for content in data, data[:-2]:
        assert (decode_file(tmp_path / "a.jpg", content) == 128).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["AVIF", "deep AVIF", "HEIC", "JPEG XL", "JPEG 2000"])
def test_orientation_is_applied_once(tmp_path, format_name, orientation):
    smooth = np.asarray(Image.fromarray(RGB[:2, :3]).resize((WIDTH, HEIGHT)))
    exif = make_exif(orientation)
    expected = Image.open(io.BytesIO(encode_with_pillow(smooth, "PNG", exif=exif)))
    if format_name == "AVIF":
        data = encode_with_pillow(smooth, "AVIF", exif=exif, quality=100, subsampling="4:4:4")
    elif format_name == "deep AVIF":
        image = pyvips.Image.new_from_array(smooth, interpretation="srgb").copy()
        image.set_type(pyvips.GValue.gint_type, "orientation", orientation)
        data = image.heifsave_buffer(compression="av1", bitdepth=10, lossless=True, effort=0)
    elif format_name == "HEIC":
        data = encode_heic(smooth, "RGB", exif=exif)
    elif format_name == "JPEG XL":
        jpeg = encode_with_pillow(smooth, "JPEG", exif=exif, quality=100, subsampling=0)
        data = imagecodecs.jpegxl_encode_jpeg(jpeg)
    else:
        data = encode_jpeg_2000(smooth) + make_box(b"uuid", b"JpgTiffExif->JP2" + exif[6:])
    values = decode_file(tmp_path / "a", data)
    scale = 257 if values.dtype == "uint16" else 1
    assert_allclose(values / scale, ImageOps.exif_transpose(expected), atol=5)


@pytest.mark.parametrize(
    "encode",
    [
        lambda: encode_with_pillow(RGB, "AVIF", icc_profile=ADOBE_RGB),
        lambda: encode_heic(RGB, "RGB", icc_profile=ADOBE_RGB),
        lambda: encode_jpeg_2000(RGB, iccprofile=ADOBE_RGB),
        lambda: imagecodecs.jpegxl_encode(RGB, lossless=True, iccprofile=ADOBE_RGB),
        lambda: imagecodecs.jpegxr_encode(RGB, iccprofile=ADOBE_RGB),
    ],
)
def test_profile_is_read(tmp_path, encode):
    (tmp_path / "a.jxl").write_bytes(encode())
    assert open_raster(tmp_path / "a.jxl").format.icc == ADOBE_RGB


@pytest.mark.parametrize(("mode", "band_count"), [("L", 1), ("RGB", 3), ("RGBA", 4)])
def test_heic_keeps_8_and_10_bits(tmp_path, mode, band_count):
    stored = RGBA[..., :band_count].copy()
    assert_array_equal(decode_file(tmp_path / "a", encode_heic(stored, mode)), stored)
    deep = stored * np.uint16(257)
    assert_allclose(decode_file(tmp_path / "a", encode_heic(deep, f"{mode};16")), deep, atol=64)


def test_heic_without_its_extra_names_the_extra(tmp_path, monkeypatch):
    data = encode_heic(RGB, "RGB")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"HEIC.*kmeans-dask\[heif\]"):
        decode_file(tmp_path / "a", data)


def test_animations_keep_their_frames(tmp_path):
    frames = np.stack([RGB, RGB[::-1]])
    options = {"save_all": True, "append_images": [Image.fromarray(frames[1])]}
    data = encode_with_pillow(RGB, "AVIF", duration=[30, 70], **options)
    expected = [np.array(frame) for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))]
    assert_array_equal(decode_file(tmp_path / "a", data), expected)
    assert open_raster(tmp_path / "a").metadata.durations == (30, 70)
    data = imagecodecs.jpegxl_encode(frames, lossless=True)
    assert_array_equal(decode_file(tmp_path / "a.jxl", data), frames)


def test_jpeg_2000_palette_is_applied(tmp_path):
    indices, colors = RGB[..., 0] // 16, RGB[0, :16]
    data = encode_jpeg_2000(indices, 4).replace(b"colr\1\0\0\0\0\0\x11", b"colr\1\0\0\0\0\0\x10")
    start = data.index(b"jp2h") - 4
    end = start + int.from_bytes(data[start : start + 4])
    palette = make_box(b"pclr", b"\0\x10\3\7\7\7" + colors.tobytes())
    mapping = make_box(b"cmap", b"\0\0\1\0\0\0\1\1\0\0\1\2")
    data = data[:start] + make_box(b"jp2h", data[start + 8 : end] + palette + mapping) + data[end:]
    assert_array_equal(decode_file(tmp_path / "a", data), colors[indices])


def test_large_jpeg_2000_is_streamed_with_equal_values(tmp_path, monkeypatch):
    data = encode_jpeg_2000(make_noise((HEIGHT, WIDTH, 4), "uint16", 4095), 12)
    expected = decode_file(path := tmp_path / "a.jp2", data)
    monkeypatch.setattr(reader, "STREAMING_THRESHOLD_PIXELS", 0)
    assert isinstance(open_raster(path), reader.StreamedImageRaster)
    assert_array_equal(decode_file(path), expected)


@pytest.mark.parametrize("kind", ["GeoJP2", "GMLJP2", "world file", "5 bands", "signed"])
def test_jpeg_2000_scene_keeps_its_values_and_random_access(tmp_path, kind):
    dtype = "int16" if kind == "signed" else "uint16"
    stored = make_noise((5 if kind == "5 bands" else 1, HEIGHT, WIDTH), dtype, 2000)
    options = {"QUALITY": 100, "REVERSIBLE": True, "NBITS": 12}
    if kind.endswith("JP2"):
        options |= {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
        options |= {"GeoJP2": kind == "GeoJP2", "GMLJP2": kind == "GMLJP2"}
    path = tmp_path / "a.jp2"
    with rasterio.open(
        path, "w", "JP2OpenJPEG", WIDTH, HEIGHT, len(stored), dtype=dtype, **options
    ) as dataset:
        dataset.write(stored)
    path.with_suffix(".jp2.aux.xml").unlink(missing_ok=True)
    if kind == "world file":
        path.with_suffix(".j2w").write_text("10\n0\n0\n-10\n5\n5\n")
    assert open_raster(path).random_access
    assert_array_equal(decode_file(path), np.moveaxis(stored, 0, -1))


def test_bmp_with_arbitrary_bit_fields_is_read(tmp_path):
    red, green, blue = np.moveaxis(RGB[::-1].astype("<u4"), -1, 0)
    pixels = (red << 3 | green << 12 | blue << 22).tobytes()
    masks = (0xFF << 3, 0xFF << 12, 0xFF << 22)
    header = struct.pack("<3I2H9I", 40, WIDTH, HEIGHT, 1, 32, 3, len(pixels), 0, 0, 0, 0, *masks)
    data = struct.pack("<2s3I", b"BM", 66 + len(pixels), 0, 66) + header + pixels
    assert_array_equal(decode_file(tmp_path / "a", data), RGB)


def test_tga_padding_is_not_alpha(tmp_path):
    data = bytearray(encode_with_pillow(RGBA * np.uint8([1, 1, 1, 0]), "TGA"))
    assert not decode_file(tmp_path / "a.tga", data)[..., 3].any()
    data[17] &= 0xF0
    assert decode_file(tmp_path / "a.tga", data)[..., 3].all()


def test_psd_gives_its_merged_image_and_profile(tmp_path):
    resource = b"8BIM\x04\x0f\0\0" + len(ADOBE_RGB).to_bytes(4) + ADOBE_RGB
    body = bytes(4) + len(resource).to_bytes(4) + resource + bytes(6)
    body += np.moveaxis(RGB, -1, 0).tobytes()
    headers = [struct.pack(">4sH6xH2I2H", b"8BPS", 1, 3, HEIGHT, WIDTH, n, 3) for n in (8, 16)]
    assert_array_equal(decode_file(tmp_path / "a", headers[0] + body), RGB)
    assert open_raster(tmp_path / "a").format.icc == ADOBE_RGB
    with pytest.raises(InputError, match=r"unsupported feature \(PSD .*16"):
        decode_file(tmp_path / "a", headers[1] + body)


def test_cgbi_png_is_converted_to_straight_rgba(tmp_path):
    premultiplied_bgra = bytes([10, 20, 30, 255, 10, 20, 40, 51])
    chunks = [
        make_chunk(b"CgBI", bytes(4)),
        Ihdr(2, 1, 8, 6).to_chunk(),
        make_chunk(b"IDAT", zlib.compress(b"\0" + premultiplied_bgra, wbits=-15)),
        make_chunk(b"IEND"),
    ]
    values = decode_file(tmp_path / "a", SIGNATURE + b"".join(chunks))
    assert values.tolist() == [[[30, 20, 10, 255], [200, 100, 50, 51]]]


@pytest.mark.parametrize("shape", [(1, 1_000_001), (1_000_001, 1)])
def test_png_with_a_side_over_a_million_pixels_is_read(tmp_path, shape):
    expected = np.resize(np.arange(251, dtype="uint8"), shape)
    (tmp_path / "a").write_bytes(encode_with_pillow(expected, "PNG", compress_level=1))
    assert_array_equal(read_pixels(open_raster(tmp_path / "a"), shape)[0][..., 0], expected)


@pytest.mark.parametrize("orientation", [1, 6])
def test_old_style_jpeg_tiff_matches_its_jpeg_stream(tmp_path, orientation):
    smooth = np.asarray(Image.fromarray(RGB[:2, :3]).resize((WIDTH, HEIGHT)))
    jpeg = encode_with_pillow(smooth, "JPEG", quality=95)
    header_size = jpeg.index(b"\xff\xda") + 14
    tags = {256: WIDTH, 257: HEIGHT, 258: 8, 259: 6, 262: 6, 274: orientation, 277: 3, 278: HEIGHT}
    tags |= {273: 8 + header_size, 279: len(jpeg) - header_size, 513: 8, 514: header_size}
    values = decode_file(tmp_path / "a", make_tiff(jpeg, tags))
    expected = np.rot90(Image.open(io.BytesIO(jpeg)), -1 if orientation == 6 else 0)
    assert np.abs(values - expected.astype(int)).mean() < 3  # libtiff does not smooth the chroma.


@pytest.mark.parametrize(
    "signature",
    [
        b"II*\0\x10\0\0\0CR\2\0",
        b"\0\0\0\x18ftypcrx ",
        b"FUJIFILMCCD-RAW ",
        b"IIRO\x08",
        b"IIU\0\x18",
    ],
)
def test_camera_raw_is_rejected_by_signature(tmp_path, signature):
    with pytest.raises(InputError, match="camera raw"):
        decode_file(tmp_path / "a", signature + bytes(100))


def test_tiff_based_camera_raw_is_rejected_by_suffix_or_sensor_page(tmp_path):
    with pytest.raises(InputError, match="camera raw"):
        decode_file(tmp_path / "a.NEF", encode_with_pillow(RGB, "TIFF"))
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB, subifds=1, subfiletype=1)
        writer.write(RGB[..., 0], photometric="cfa")
    with pytest.raises(InputError, match="camera raw"):
        open_raster(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "suffix", ["avif", "heic", "jls", "jp2", "jxl", "jxr", "pam", "qoi", "tga"]
)
def test_truncated_picture_is_rejected(tmp_path, suffix):
    if suffix in DEEP_ENCODERS:
        data = DEEP_ENCODERS[suffix](RGB, 8)
    elif suffix == "jxr":
        data = imagecodecs.jpegxr_encode(RGB)
    else:
        data = encode_heic(RGB, "RGB") if suffix == "heic" else encode_with_pillow(RGB, suffix)
    for length in (30, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(InputError, match="can't be read"):
            decode_file(tmp_path / f"a.{suffix}", data[:length])


@pytest.mark.parametrize(
    ("format_id", "size_format"),
    [
        ("BMP", "<2I"),
        ("DDS", "<2I"),
        ("JPEG", ">2H"),
        ("PNG", ">2I"),
        ("QOI", ">2I"),
        ("TGA", "<2H"),
    ],
)
def test_picture_header_with_excessive_size_is_rejected(tmp_path, format_id, size_format):
    data = encode_with_pillow(RGB[:, :HEIGHT], format_id)
    sizes = (struct.pack(size_format, length, length) for length in (HEIGHT, 15_000))
    (path := tmp_path / f"a.{format_id}").write_bytes(data.replace(*sizes, 1))
    with pytest.raises(InputError, match="cannot hold 15,000 x 15,000 pixels"):
        open_raster(path)


@pytest.mark.parametrize(
    "changes",
    [
        {257: 2 * 10**9, 278: HEIGHT},
        {257: 2 * 10**9},
        {256: 2 * 10**8},
        {256: 15_000, 257: 15_000, 259: 8},
        {257: 2 * 10**9, 322: 16, 323: 16},
    ],
)
def test_tiff_header_with_excessive_size_is_rejected(tmp_path, changes):
    tags = {256: WIDTH, 257: HEIGHT, 258: 8, 259: 1, 262: 2, 273: 8, 277: 3, 279: RGB.nbytes}
    (tmp_path / "a").write_bytes(make_tiff(RGB.tobytes(), tags | changes))
    with pytest.raises(InputError, match=r"cannot hold|lists 1 of its"):
        open_raster(tmp_path / "a")


@pytest.mark.parametrize("is_tiled", [False, True])
def test_sparse_tiff_is_not_rejected_for_its_size(tmp_path, is_tiled):
    options = {"dtype": "uint8", "sparse_ok": True, "tiled": is_tiled}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 20_000, 2_000, 1, **options):
        pass
    (chunk,) = open_raster(tmp_path / "a.tif").read([(slice(0, 2), slice(0, 2))])
    assert not chunk.values.any()


def test_directory_search_takes_gdal_rasters_but_not_documents_with_their_suffix(tmp_path):
    drivers = {"a.ers": "ERS", "b.gpkg": "GPKG", "c.grd": "GSBG", "d.rst": "RST", "e.sdat": "SAGA"}
    options = {"dtype": "int16", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    for name, driver in drivers.items():
        with rasterio.open(tmp_path / name, "w", driver, 4, 4, 1, **options) as dataset:
            dataset.write(np.ones((1, 4, 4), "int16"))
    for name in "manual.rst", "source.map", "figure.eps":
        (tmp_path / name).write_text("%!PS-Adobe-3.0 EPSF-3.0\n")
    (tmp_path / "samples.bin").write_bytes(b"\0\0\1\0\1\0" + bytes(100))
    assert find_inputs([str(tmp_path)]).locations == [str(tmp_path / name) for name in drivers]


def test_color_table_alpha_is_read_through_gdal(tmp_path):
    colors = {0: (9, 9, 9, 0), 1: (0, 200, 0, 100), 2: (0, 0, 200, 255)}
    with rasterio.open(tmp_path / "a.img", "w", "HFA", 3, 1, 1, dtype="uint8") as dataset:
        dataset.write(np.arange(3, dtype="uint8").reshape(1, 1, 3))
        dataset.write_colormap(1, colors)
    values, valid = read_pixels(open_raster(tmp_path / "a.img"))
    assert_array_equal(values[0], list(colors.values()))
    assert valid.tolist() == [[False, True, True]]


def test_extra_sample_error_names_the_bands_option(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGBA, photometric="rgb", extrasamples=[0])
    raster = open_raster(tmp_path / "a.tif")
    with pytest.raises(OutputError, match="`bands=1,2,3`"):
        check_png_support("a.png", [raster], "quantize", raster.format)


def test_failed_library_load_is_a_memory_error_and_not_an_input_error():
    with pytest.raises(MemoryError), wrap_read_errors("a.png"):
        raise ImportError("libjxl.so: failed to map segment from shared object")


def test_jpeg_2000_ome_and_envi_headers_with_excessive_size_are_rejected(tmp_path):
    data = encode_jpeg_2000(RGB, 8, "j2k")
    (tmp_path / "a.j2k").write_bytes(data[:8] + struct.pack(">2I", 5000, 5000) + data[16:])
    tifffile.imwrite(path := tmp_path / "a.ome.tif", RGB[..., 0])
    description = tifffile.tiffcomment(path).replace('SizeT="1"', 'SizeT="2000000000"')
    tifffile.tiffcomment(path, description.encode())
    (tmp_path / "a.dat").write_bytes(RGB.tobytes())
    (tmp_path / "a.hdr").write_text("ENVI\nsamples = 48\nlines = 33\nbands = 3\ndata type = 1\n")
    for name in "a.j2k", "a.ome.tif", "a.dat":
        with pytest.raises(InputError, match=r"cannot hold|truncated at 4,608 of 4,752 bytes"):
            open_raster(tmp_path / name)


def test_jpeg_ls_with_spiff_header_is_read(tmp_path):
    assert_array_equal(decode_file(tmp_path / "a", imagecodecs.jpegls_encode(RGB, spiff=True)), RGB)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("band_count", [1, 3, 4])
def test_sgi_keeps_16_bits(tmp_path, band_count, is_compressed):
    values = make_noise((HEIGHT, WIDTH, band_count), "uint16")
    rows = values[::-1].transpose(2, 0, 1).reshape(-1, WIDTH)
    fields = (474, is_compressed, 2, 2 + (band_count > 1), WIDTH, HEIGHT, band_count)
    data = struct.pack(">H2B4H", *fields).ljust(512, b"\0")
    if is_compressed:  # Each row is one literal run and a terminator, after two tables.
        rows = np.pad(rows, [(0, 0), (1, 1)], constant_values=[(0, 0), (0x80 | WIDTH, 0)])
        offsets = 512 + 8 * len(rows) + rows[0].nbytes * np.arange(len(rows))
        data += np.array([offsets, [rows[0].nbytes] * len(rows)], ">u4").tobytes()
    assert_array_equal(decode_file(tmp_path / "a.sgi", data + rows.astype(">u2").tobytes()), values)


def test_default_timing_of_a_jpeg_xl_animation_is_reported(tmp_path, caplog):
    decode_file(tmp_path / "still.jxl", imagecodecs.jpegxl_encode(RGB, effort=1))
    assert not caplog.text
    (path := tmp_path / "a.jxl").write_bytes(imagecodecs.jpegxl_encode(np.stack([RGB] * 2)))
    assert open_raster(path).metadata.durations == (100, 100)
    assert "timing of" in caplog.text
