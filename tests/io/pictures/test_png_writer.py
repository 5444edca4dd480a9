import io
import pickle
import shutil
import subprocess
from dataclasses import dataclass

import imagecodecs
import numpy as np
import pytest
import pyvips
from PIL import Image, ImageCms, ImageSequence

from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.errors import OutputError
from kmeans_dask.io.formats.base_writer import LabelEncoding
from kmeans_dask.io.metadata import Georeference, Metadata
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.writers import get_default_format, get_format_from_suffix, make_writer

GRAY, RGB = PixelFormat("uint8", 1, "grey"), PixelFormat("uint8", 3, "rgb")
RGBA = PixelFormat("uint8", 4, "rgb", alpha=True)
RGB16 = PixelFormat("uint16", 3, "rgb")


@dataclass(frozen=True, kw_only=True)
class HeaderOnlyRaster(Raster):
    def read(self, windows):
        raise AssertionError("a writer must not read the input's pixels")


def make_page(shape=(23, 37), pixel_format=RGB, axes=(), chunks=None, **metadata):
    return HeaderOnlyRaster(
        name="in",
        shape=shape,
        axes=(*axes, "y", "x"),
        format=pixel_format,
        chunks=chunks or (1,) * len(shape),
        metadata=Metadata(**metadata),
    )


def make_label_encoding(
    n_clusters, pixel_format=RGB, command="quantize", has_nodata=False, preserves_alpha=False
):
    rng = np.random.default_rng(n_clusters)
    value_count = 256 if pixel_format.dtype == "uint8" else 65536
    return LabelEncoding(
        command=command,
        values=rng.integers(
            1, value_count, (n_clusters, pixel_format.bands - preserves_alpha)
        ).astype(pixel_format.dtype),
        format=pixel_format,
        colors=np.column_stack([rng.integers(0, 256, (n_clusters, 3)), [255] * n_clusters]).astype(
            np.uint8
        ),
        has_nodata=has_nodata,
        preserves_alpha=preserves_alpha,
    )


def write_png(path, source, label_encoding, chunk_shape=None, alpha=None):
    """Write random labels, encoding the regions in reverse order, and return the labels."""
    labels = np.random.default_rng(1).integers(
        0, label_encoding.n_clusters + label_encoding.has_nodata, source.shape, np.uint16
    )
    writer = make_writer("png", str(path), [source], label_encoding, [chunk_shape or source.shape])
    writer.prepare_output()
    worker_copy = pickle.loads(pickle.dumps(writer))
    encoded_regions = [
        worker_copy.encode_region(
            region,
            labels[region.window],
            alpha[region.window] if label_encoding.preserves_alpha else None,
        )
        for region in reversed(list(writer.iter_regions()))
    ]
    assert not path.exists()
    writer.commit_output(encoded_regions[::-1])
    if shutil.which("pngcheck"):
        subprocess.run(["pngcheck", "-q", path], check=True)
    return labels


def decode_png(path):
    return np.atleast_3d(
        pyvips.Image.new_from_buffer(path.read_bytes(), "", fail_on="error").numpy()
    )


@pytest.mark.parametrize("chunk_shape", [None, (8, 8), (16, 16)])
@pytest.mark.parametrize("has_nodata", [False, True])
@pytest.mark.parametrize("n_clusters", [1, 2, 4, 5, 16, 256, 300])
@pytest.mark.parametrize("pixel_format", [GRAY, RGB, RGBA, RGB16], ids=str)
def test_quantized_png_decodes_to_value_of_each_label(
    tmp_path, pixel_format, n_clusters, has_nodata, chunk_shape
):
    path, label_encoding = (
        tmp_path / "a.png",
        make_label_encoding(n_clusters, pixel_format, has_nodata=has_nodata),
    )
    labels = write_png(path, make_page(pixel_format=pixel_format), label_encoding, chunk_shape)
    decoded, valid = decode_png(path), labels < n_clusters
    np.testing.assert_array_equal(
        decoded[valid][:, : pixel_format.bands], label_encoding.values[labels[valid]]
    )
    if has_nodata:
        assert not decoded[~valid][:, -1].any()
        assert (
            pixel_format.alpha or (decoded[valid][:, -1] == np.iinfo(pixel_format.dtype).max).all()
        )
    bit_depth, color_type = path.read_bytes()[24:26]
    assert (color_type == 3) == (n_clusters + has_nodata <= 256 and pixel_format is not RGB16)
    if color_type == 3:
        assert bit_depth == min(bits for bits in (1, 2, 4, 8) if 2**bits >= n_clusters + has_nodata)


@pytest.mark.parametrize("n_clusters", [1, 3, 255, 256, 4096])
def test_segmentation_has_classes_from_one_and_transparent_zero(tmp_path, n_clusters):
    measurement_format = PixelFormat("float32", 6)
    label_encoding = make_label_encoding(n_clusters, measurement_format, "segment", has_nodata=True)
    labels = write_png(
        tmp_path / "a.png", make_page(pixel_format=measurement_format), label_encoding, (9, 9)
    )
    image, decoded = Image.open(tmp_path / "a.png"), decode_png(tmp_path / "a.png")
    np.testing.assert_array_equal(image, np.where(labels == n_clusters, 0, labels + 1))
    np.testing.assert_array_equal(decoded[..., -1] == 0, labels == n_clusters)
    if n_clusters < 256:
        np.testing.assert_array_equal(
            decoded[labels < n_clusters], label_encoding.colors[labels[labels < n_clusters]]
        )


def test_per_pixel_alpha_is_preserved(tmp_path):
    label_encoding = make_label_encoding(4, RGBA, has_nodata=True, preserves_alpha=True)
    alpha = np.random.default_rng(2).integers(1, 256, (23, 37), np.uint8)
    labels = write_png(
        tmp_path / "a.png", make_page(pixel_format=RGBA), label_encoding, (9, 9), alpha
    )
    decoded = decode_png(tmp_path / "a.png")
    np.testing.assert_array_equal(decoded[..., 3], np.where(labels == 4, 0, alpha))
    np.testing.assert_array_equal(
        decoded[labels < 4][:, :3], label_encoding.values[labels[labels < 4]]
    )


@pytest.mark.parametrize("chunk_shape", [None, (1, 9, 9)])
def test_animation_keeps_frames_and_timing(tmp_path, chunk_shape):
    durations = (0, 1000 / 30, 70, 100_000)
    source, label_encoding = (
        make_page((4, 23, 37), axes=["frame"], durations=durations, loop_count=2),
        make_label_encoding(5),
    )
    labels = write_png(tmp_path / "a.png", source, label_encoding, chunk_shape)
    image = Image.open(tmp_path / "a.png")
    assert image.info["loop"] == 2
    for frame, expected, duration in zip(
        ImageSequence.Iterator(image), label_encoding.values[labels], durations, strict=True
    ):
        np.testing.assert_array_equal(frame.convert("RGB"), expected)
        assert frame.info["duration"] == pytest.approx(duration)


def test_metadata_is_written(tmp_path):
    profile = imagecodecs.cms_profile("adobergb")
    pixel_format = PixelFormat("uint8", 3, "rgb", icc=profile)
    text, gps = {"Copyright": "© 海", "Description": "Sea\nsky"}, {1: "N", 2: (51.0, 30.0, 0.5)}
    exif = Image.Exif()
    exif[0x8825] = gps
    color_chunks = ((b"sRGB", b"\0"), (b"gAMA", (50_000).to_bytes(4)))
    source = make_page(
        pixel_format=pixel_format,
        dpi=(300, 150),
        text=text,
        exif=exif.tobytes()[6:],
        png_chunks=color_chunks,
    )
    write_png(tmp_path / "a.png", source, make_label_encoding(4, pixel_format))
    image = Image.open(tmp_path / "a.png")
    assert (image.info["icc_profile"], image.info["gamma"], image.text) == (profile, 0.5, text)
    assert image.info["dpi"] == pytest.approx((300, 150), abs=0.02)
    assert image.getexif().get_ifd(0x8825) == gps
    assert "srgb" not in image.info


def test_indexed_output_displays_as_under_its_gray_profile(tmp_path):
    def convert_to_srgb(image, profile):
        srgb = ImageCms.createProfile("sRGB")
        return np.asarray(
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, 0, "RGB"), int
        )

    pixel_format = PixelFormat("uint8", 1, "grey", icc=imagecodecs.cms_profile("gray", gamma=1.8))
    label_encoding = make_label_encoding(64, pixel_format)
    gray_values = label_encoding.values[
        write_png(tmp_path / "a.png", make_page(pixel_format=pixel_format), label_encoding), 0
    ]
    image = Image.open(tmp_path / "a.png")
    np.testing.assert_array_equal(image.convert("L"), gray_values)
    actual = convert_to_srgb(image.convert("RGB"), image.info["icc_profile"])
    assert (
        np.abs(actual - convert_to_srgb(Image.fromarray(gray_values), pixel_format.icc)).max() <= 1
    )


def test_leading_axes_of_length_one_are_supported(tmp_path):
    label_encoding = make_label_encoding(3)
    labels = write_png(tmp_path / "a.png", make_page((1, 1, 5, 6), axes="tz"), label_encoding)
    np.testing.assert_array_equal(
        decode_png(tmp_path / "a.png"), label_encoding.values[labels[0, 0]]
    )


@pytest.mark.parametrize("width", [5_000, 50_000, 500_000])
def test_strip_size_stays_close_to_chunk_size_at_any_width(width):
    source = make_page((50_000, width), chunks=(2048, 2048))
    row_count, column_count = make_writer(
        "png", "a.png", [source], make_label_encoding(4), [(2048, 2048)]
    ).get_region_shape(0)
    assert column_count == width
    assert 2048**2 // 2 <= row_count * width <= 4 * 2048**2


@pytest.mark.parametrize(
    ("pages", "feature"),
    [
        ([make_page(), make_page()], "2 pages"),
        ([make_page((3, 5, 5), axes="z")], "'z' axis"),
        ([make_page(pixel_format=PixelFormat("float32", 3))], "3 bands of float32"),
        ([make_page(pixel_format=PixelFormat("uint8", 4))], "4 bands of uint8"),
    ],
)
def test_unsupported_png_feature_raises_output_error(pages, feature):
    with pytest.raises(OutputError, match=f"a.png: PNG cannot store .*{feature}"):
        make_writer(
            "png", "a.png", pages, make_label_encoding(4, pages[0].format), [(8, 8)] * len(pages)
        )


def test_suffix_selects_output_format():
    names = ["a.PNG", "a.tiff", "a.TIF", "s3://b/a.zarr/", "a.OME.zarr", "a.jpg", "out"]
    assert [*map(get_format_from_suffix, names)] == [
        "png",
        "tif",
        "tif",
        "zarr",
        "ome.zarr",
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("pages", "quantize_format", "segment_format"),
    [
        ([make_page(container="tif", pixel_format=RGB16)], "png", "png"),
        ([make_page((3, 5, 5), axes=["frame"], container="image")], "png", "png"),
        ([make_page(container="tif"), make_page(container="tif")], "tif", "tif"),
        ([make_page(container="tif", geo=Georeference(epsg=4326))], "tif", "tif"),
        ([make_page(container="tif", scales=(0.1,) * 3)], "tif", "png"),
        ([make_page(container="zarr", pixel_format=PixelFormat("int16", 6))], "zarr", "png"),
        ([make_page((1, 5, 5), axes="z", container="ome.zarr")], "ome.zarr", "ome.zarr"),
    ],
)
def test_default_format_is_png_where_it_is_lossless(pages, quantize_format, segment_format):
    assert get_default_format(pages, "quantize") == quantize_format
    assert get_default_format(pages, "segment") == segment_format
