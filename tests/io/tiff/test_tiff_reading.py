import tracemalloc
import zlib

import fsspec
import numpy as np
import pytest
import pyvips
import rasterio
import tifffile
from PIL import Image, ImageOps
from rasterio.control import GroundControlPoint

from kmeans_dask.core.pixels import make_full_window, split_window
from kmeans_dask.errors import InputError
from kmeans_dask.io.formats.base_writer import LabelEncoding
from kmeans_dask.io.formats.tiff import segments
from kmeans_dask.io.metadata import Spacing
from kmeans_dask.io.readers import open_image
from kmeans_dask.io.writers import make_writer
from kmeans_dask.settings import Settings
from tests.io.rasters import make_noise, read_pixels

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

UTM_GEOREFERENCE = {
    "crs": "EPSG:32633",
    "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 4_000_000),
}
LAYOUTS = [{"tile": (16, 32)}, {"rowsperstrip": 7}, {}]


def make_gradient(height=48, width=80):
    y, x = np.indices((height, width))
    return np.dstack([40 + 2 * x, 30 + 3 * y, 200 - x - y]).astype(np.uint8)


def open_rasters(path, **options):
    return open_image(str(path), Settings.from_mapping(options), "segment")


def read_values(path, **options):
    (raster,) = open_rasters(path, **options)
    return read_pixels(raster)[0]


def write_with_gdal(path, bands, **profile):
    band_count, height, width = bands.shape
    dataset = rasterio.open(
        path, "w", "GTiff", width, height, band_count, dtype=bands.dtype, **profile
    )
    dataset.write(bands)
    return dataset


def write_segmentation(raster, path):
    """Write a one-class result for `raster`, and open it with GDAL."""
    label_encoding = LabelEncoding(
        command="segment",
        values=np.zeros((1, raster.format.bands)),
        format=raster.format,
        colors=np.full((1, 4), 255, np.uint8),
        has_nodata=False,
    )
    writer = make_writer("tif", str(path), [raster], label_encoding, [raster.shape])
    writer.commit_output(
        [
            writer.encode_region(region, np.zeros(raster.shape, np.uint8))
            for region in writer.iter_regions()
        ]
    )
    return rasterio.open(path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.tif"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("container", [{}, {"bigtiff": True, "byteorder": ">"}])
def test_every_layout_is_read_exactly(path, layout, compression, planar, container):
    image = make_noise((45, 70, 5), "uint16", 60_000)
    tifffile.imwrite(
        path,
        np.moveaxis(image, -1, 0) if planar else image,
        photometric="minisblack",
        planarconfig="separate" if planar else "contig",
        compression=compression,
        **layout,
        **container,
    )
    np.testing.assert_array_equal(read_values(path), image)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("codec", [{}, {"compression": "lzw", "predictor": True}])
def test_every_dtype_is_read_exactly(path, dtype, codec):
    image = make_noise((20, 33), dtype) - np.dtype(dtype).type(0 if dtype[0] == "u" else 60)
    tifffile.imwrite(path, image, **({} if dtype in ("u8", "i8") else codec))
    np.testing.assert_array_equal(read_values(path)[..., 0], image)


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 7, 10, 12, 14, 24])
@pytest.mark.parametrize("layout", [{}, {"compress": "lzw"}, {"tiled": True}])
def test_packed_bit_depths_are_unpacked(path, bits, layout):
    max_value = 2**bits - 1
    image = make_noise((1, 21, 37), np.min_scalar_type(max_value), max_value)
    write_with_gdal(path, image, nbits=bits, **layout).close()
    expected = np.rint(image * (255 / max_value)) if bits < 8 else image
    np.testing.assert_array_equal(read_values(path)[..., 0], expected[0])


@pytest.mark.parametrize("compress", ["packbits", "zstd", "lzma", "lerc", "lerc_zstd", "webp"])
@pytest.mark.parametrize("tiled", [False, True])
def test_lossless_compressions_are_read_exactly(path, compress, tiled):
    image = make_noise((3, 40, 50))
    write_with_gdal(path, image, compress=compress, tiled=tiled, webp_lossless=True).close()
    np.testing.assert_array_equal(read_values(path), np.moveaxis(image, 0, -1))


@pytest.mark.parametrize("nan_slice", [np.s_[:, 5:9], np.s_[0, 5:9], np.s_[:]])
@pytest.mark.parametrize(("band_count", "interleave"), [(1, "band"), (2, "band"), (2, "pixel")])
def test_lerc_keeps_nan(path, nan_slice, band_count, interleave):
    image = make_noise((band_count, 40, 50), "float32")
    image[nan_slice] = np.nan
    write_with_gdal(path, image, compress="lerc_deflate", interleave=interleave).close()
    np.testing.assert_array_equal(read_values(path), np.dstack(image))


@pytest.mark.parametrize("transparent_row_count", [0, 5, 40])
def test_lerc_keeps_alpha(path, transparent_row_count):
    image = make_noise((4, 40, 50))
    image[3], image[3, :transparent_row_count] = 255, 0
    write_with_gdal(path, image, compress="lerc").close()
    values, valid = read_pixels(*open_rasters(path))
    np.testing.assert_array_equal(valid, image[3] > 0)
    np.testing.assert_array_equal(values[valid], np.dstack(image)[valid])


@pytest.mark.parametrize(
    "profile",
    [{"photometric": "ycbcr"}, {"photometric": "rgb"}, {"interleave": "band"}, {"tiled": True}],
)
def test_jpeg_is_decoded_to_rgb(path, profile):
    write_with_gdal(path, np.moveaxis(make_gradient(), -1, 0), compress="jpeg", **profile).close()
    np.testing.assert_allclose(read_values(path), make_gradient(), atol=8)


@pytest.mark.parametrize("compression", ["jpeg2000", "jpegxl", "png"])
def test_image_codec_tiles_are_decoded(path, compression):
    tifffile.imwrite(path, make_gradient(), compression=compression, tile=(32, 32))
    np.testing.assert_allclose(read_values(path), make_gradient(), atol=8)


@pytest.mark.parametrize("mode", ["1", "P", "YCbCr", "CMYK"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_color_models_match_pillow(path, mode, compression):
    pillow_image = Image.fromarray(make_gradient()).convert(mode)
    pillow_image.save(path, compression=compression)
    expected = np.atleast_3d(pillow_image.convert("L" if mode == "1" else "RGB"))
    np.testing.assert_allclose(read_values(path), expected, atol=1)


def test_subsampled_ycbcr_matches_gdal(path):
    blocks = zlib.compress(make_noise((8, 16, 6), max_value=255))  # Blocks: 2 x 2 luma, Cb and Cr.
    layout = {"shape": (16, 32, 3), "dtype": "uint8", "photometric": "ycbcr", "compression": "zlib"}
    tifffile.imwrite(path, iter([blocks]), **layout)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["YCbCrSubSampling"].overwrite((2, 2))
    with rasterio.open(path) as source:
        np.testing.assert_allclose(read_values(path), np.dstack(source.read()), atol=1)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_min_is_white_is_inverted(path, dtype):
    tifffile.imwrite(path, image := make_noise((9, 9), dtype), photometric="miniswhite")
    np.testing.assert_array_equal(read_values(path)[..., 0], ~image)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(path, orientation):
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(path, make_gradient(), extratags=tags, compression="zlib", rowsperstrip=5)
    pillow_image = Image.fromarray(make_gradient())
    pillow_image.getexif()[274] = orientation
    np.testing.assert_array_equal(read_values(path), ImageOps.exif_transpose(pillow_image))


def test_premultiplied_alpha_is_converted_to_straight(path):
    stored = np.array([[[50, 10, 0, 51], [0, 0, 0, 0], [9, 8, 7, 255]]], np.uint8)
    tifffile.imwrite(path, stored, photometric="rgb", extrasamples=["assocalpha"])
    values, valid = read_pixels(*open_rasters(path))
    assert values[valid].tolist() == [[250, 50, 0, 51], [9, 8, 7, 255]]


def test_thumbnails_are_not_pages(path):
    with tifffile.TiffWriter(path) as file:
        file.write(make_gradient(), metadata=None)
        file.write(make_gradient(6, 10), subfiletype=1, metadata=None)
        file.write(make_noise((5, 4)), metadata=None)
    first, second = open_rasters(path)
    np.testing.assert_array_equal(read_pixels(first)[0], make_gradient())
    np.testing.assert_array_equal(read_pixels(second)[0][..., 0], make_noise((5, 4)))


@pytest.mark.parametrize("subifd", [False, True])
def test_libvips_pyramid_levels_are_read(path, subifd):
    image = pyvips.Image.new_from_array(make_gradient(64, 96), interpretation="srgb")
    image.tiffsave(path, tile=True, tile_width=32, tile_height=32, pyramid=True, subifd=subifd)
    np.testing.assert_array_equal(read_values(path), make_gradient(64, 96))
    overview = pyvips.Image.tiffload(path, **({"subifd": 0} if subifd else {"page": 1}))
    np.testing.assert_array_equal(read_values(path, level=1), overview.numpy())
    with pytest.raises(InputError, match="no pyramid level 9"):
        open_rasters(path, level=9)


def test_overview_keeps_the_image_bounds(path):
    with write_with_gdal(path, make_noise((1, 90, 101)), **UTM_GEOREFERENCE) as dataset:
        dataset.build_overviews([2, 4])
    (raster,) = open_rasters(path, level=2)
    with rasterio.open(path, overview_level=1) as overview:
        np.testing.assert_array_equal(read_pixels(raster)[0][..., 0], overview.read(1))
        with write_segmentation(raster, path.with_name("out.tif")) as result:
            assert result.bounds == pytest.approx(overview.bounds)


@pytest.mark.parametrize("internal", [False, True])
def test_gdal_mask_is_applied(path, internal):
    mask = make_noise((40, 50), max_value=1) > 0
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal),
        write_with_gdal(path, make_noise((3, 40, 50))) as dataset,
    ):
        dataset.write_mask(mask)
    np.testing.assert_array_equal(read_pixels(*open_rasters(path))[1], mask)


@pytest.mark.parametrize("profile", [{"tiled": True}, {"compress": "lzw"}, {}])
def test_omitted_sparse_segments_are_nodata(path, profile):
    image = np.full((1, 300, 300), -5, np.int16)
    image[0, :10, :10] = 3
    write_with_gdal(path, image, nodata=-5, sparse_ok=True, **profile).close()
    np.testing.assert_array_equal(
        read_pixels(*open_rasters(path), window_shape=(99, 99))[1], image[0] == 3
    )


@pytest.mark.parametrize("is_option", [False, True])
def test_nodata_of_an_indexed_image_is_an_index(path, is_option):
    indices = make_noise((1, 9, 9), max_value=2)
    with write_with_gdal(path, indices, nodata=None if is_option else 0) as dataset:
        dataset.write_colormap(1, {0: (9, 9, 9), 1: (255, 0, 0), 2: (0, 0, 0)})
    _, valid = read_pixels(*open_rasters(path, nodata=0 if is_option else None))
    np.testing.assert_array_equal(valid, indices[0] > 0)


@pytest.mark.parametrize(
    "profile",
    [
        UTM_GEOREFERENCE,
        {"crs": "EPSG:4326", "transform": rasterio.Affine(0.1, 0.02, 7, 0.02, -0.1, 45)},
        {**UTM_GEOREFERENCE, "crs": "+proj=aea +lat_1=20 +lat_2=60 +datum=NAD83 +units=us-ft"},
        {**UTM_GEOREFERENCE, "profile": "baseline"},  # The georeferencing goes into .aux.xml.
    ],
)
@pytest.mark.parametrize("raster_type", ["Area", "Point"])
def test_georeferencing_is_preserved(path, profile, raster_type):
    with write_with_gdal(path, make_noise((1, 5, 6)), **profile) as dataset:
        dataset.update_tags(AREA_OR_POINT=raster_type)
    (raster,) = open_rasters(path)
    with (
        rasterio.open(path) as source,
        write_segmentation(raster, path.with_name("out.tif")) as result,
    ):
        assert raster.metadata.geo.transform == pytest.approx(source.transform[:6])
        assert (result.crs, result.transform) == (source.crs, source.transform)
        meters_per_unit = source.crs.linear_units_factor[1] if source.crs.is_projected else None
        assert raster.metadata.geo.meters_per_unit == pytest.approx(meters_per_unit)


def test_control_points_are_preserved(path):
    points = [GroundControlPoint(row, col, 7 + col, 45 - row) for row in (0, 5) for col in (0, 6)]
    write_with_gdal(path, make_noise((1, 5, 6)), gcps=points, crs="EPSG:4326").close()
    with write_segmentation(*open_rasters(path), path.with_name("out.tif")) as result:
        actual, crs = result.gcps
    assert [(gcp.row, gcp.col, gcp.x, gcp.y) for gcp in actual] == [
        (gcp.row, gcp.col, gcp.x, gcp.y) for gcp in points
    ]
    assert crs.to_epsg() == 4326


def test_world_file_transform_matches_gdal(path):
    tifffile.imwrite(path, make_noise((5, 6)))
    path.with_suffix(".tfw").write_bytes(b"2\r\n0\r\n0\r\n-2\r\n101\r\n899\r\n")
    with rasterio.open(path) as source:
        assert open_rasters(path)[0].metadata.geo.transform == source.transform[:6]


def test_band_names_scales_and_offsets_are_read(path):
    with write_with_gdal(path, make_noise((2, 5, 6), "int16")) as dataset:
        dataset.descriptions, dataset.scales, dataset.offsets = ("a<é", "b"), (2, 1), (0, -3)
    metadata = open_rasters(path)[0].metadata
    assert (metadata.band_names, metadata.scales, metadata.offsets) == (
        ("a<é", "b"),
        (2, 1),
        (0, -3),
    )


@pytest.mark.parametrize("axes", ["TZCYX", "CZTYX"])
def test_ome_axes_spacing_and_channels_are_read(path, axes):
    stack = make_noise((2, 3, 4, 20, 40), "uint16")
    names = list("abcd"[: stack.shape[axes.index("C")]])
    metadata = {
        "axes": axes,
        "PhysicalSizeX": 0.5,
        "Channel": {"Name": names},
        "Description": "Roots",
    }
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(stack, metadata=metadata, subifds=1, photometric="minisblack")
        file.write(stack[..., ::2, ::2], subfiletype=1, photometric="minisblack")
    (raster,) = open_rasters(path, level=1)
    assert raster.axes == tuple(axes.replace("C", "").lower())
    assert raster.metadata.spacing == {"x": Spacing(1, "micrometer")}
    assert raster.metadata.band_names == tuple(names)
    assert raster.metadata.text == {"Description": "Roots"}
    expected = np.moveaxis(stack[..., ::2, ::2], axes.index("C"), -1)
    np.testing.assert_array_equal(read_pixels(raster)[0], expected)


@pytest.mark.parametrize("truncate", [False, True])
def test_imagej_stack_and_spacing_are_read(path, truncate):
    stack, metadata = (
        make_noise((3, 2, 20, 40), "uint16"),
        {"axes": "ZCYX", "unit": "um", "spacing": 3},
    )
    tifffile.imwrite(
        path, stack, imagej=True, resolution=(4, 4), metadata=metadata, truncate=truncate
    )
    (raster,) = open_rasters(path)
    steps = {axis: spacing.step for axis, spacing in raster.metadata.spacing.items()}
    assert steps == {"z": 3, "y": 0.25, "x": 0.25}
    np.testing.assert_array_equal(read_pixels(raster)[0], np.moveaxis(stack, 1, -1))


def test_slide_label_and_macro_images_are_skipped(path):
    header = "Aperio Image Library v12\n"
    with tifffile.TiffWriter(path, shaped=False) as file:
        file.write(make_gradient(), tile=(16, 16), description=f"{header}80x48|MPP = 0.25")
        file.write(make_gradient(6, 10), description=f"{header}80x48 -> 10x6")
        file.write(make_gradient()[::2, ::2], tile=(16, 16), description=f"{header}80x48 -> 40x24")
        file.write(make_gradient(8, 8), subfiletype=1, description=f"{header}label 8x8")
        file.write(make_gradient(8, 20), subfiletype=9, description=f"{header}macro 20x8")
    np.testing.assert_array_equal(read_values(path), make_gradient())
    (raster,) = open_rasters(path, level=1)
    assert (raster.shape, raster.metadata.spacing["x"]) == ((24, 40), Spacing(0.5, "micrometer"))


def test_tiff_is_read_from_a_url(path):
    tifffile.imwrite(path, make_gradient(), tile=(16, 16), compression="zlib")
    fsspec.filesystem("memory").pipe("/tiff/in.tif", path.read_bytes())
    np.testing.assert_array_equal(read_values("memory://tiff/in.tif"), make_gradient())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_truncated_file_is_rejected(path, layout, compression):
    with tifffile.TiffWriter(path, shaped=False) as file:
        for _ in range(2):
            file.write(make_gradient(16, 32), compression=compression, **layout)
    content = path.read_bytes()
    for length in range(4, len(content), len(content) // 40):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"in\.tif"):
            [read_pixels(page) for page in open_rasters(path)]


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("compression", ["lzw", "packbits"])
@pytest.mark.parametrize("log_level", ["WARNING", "CRITICAL"])
def test_short_segment_is_rejected(path, caplog, layout, compression, log_level):
    tifffile.imwrite(path, make_noise((48, 64)), compression=compression, **layout)
    with tifffile.TiffFile(path, mode="r+") as file:
        tags = file.pages.first.tags
        byte_counts = tags.get("TileByteCounts") or tags["StripByteCounts"]
        byte_counts.overwrite((byte_counts.value[0] // 2 + 1, *byte_counts.value[1:]))
    with caplog.at_level(log_level, "tifffile"), pytest.raises(InputError, match=r"in\.tif"):
        read_values(path)
    assert not caplog.records


@pytest.mark.parametrize("replacement", [("DimensionOrder", "Order"), ('SizeZ="4"', 'SizeZ="5"')])
def test_channels_with_mismatched_ome_xml_are_rejected(path, replacement):
    tifffile.imwrite(path, make_noise((4, 2, 8, 9)), ome=True, metadata={"axes": "ZCYX"})
    xml = tifffile.tiffcomment(path).replace(*replacement).replace('PlaneCount="8"', "")
    tifffile.tiffcomment(path, xml)
    with pytest.raises(InputError, match="OME-XML does not match"):
        open_rasters(path)
    assert len(open_rasters(path, channel_axis="none")) == 8
    tifffile.imwrite(path, make_noise((8, 9)), description=xml, metadata=None)
    np.testing.assert_array_equal(read_values(path)[..., 0], make_noise((8, 9)))


def test_non_finite_spacing_is_dropped(path):
    metadata = {"axes": "TZYX", "unit": "um", "spacing": np.nan, "finterval": np.inf}
    tifffile.imwrite(
        path, make_noise((2, 2, 8, 9)), imagej=True, resolution=(4, 4), metadata=metadata
    )
    assert open_rasters(path)[0].metadata.spacing == dict.fromkeys(
        "yx", Spacing(0.25, "micrometer")
    )


def test_complex_samples_are_rejected(path):
    tifffile.imwrite(path, make_noise((4, 4), "complex64"))
    with pytest.raises(InputError, match="complex"):
        open_rasters(path)


def test_oversized_strip_is_rejected_on_open(path):
    tifffile.imwrite(path, make_noise((4, 4)), compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[name].overwrite(200_000)
    with pytest.raises(InputError, match="Save it in tiles"):
        open_rasters(path)


def test_each_strip_is_decoded_once(path, monkeypatch):
    tifffile.imwrite(path, make_gradient(), rowsperstrip=8, compression="zlib")
    decoded_indices, make_decoder = [], segments._make_decoder

    def make_counting_decoder(page):
        return lambda data, index: decoded_indices.append(index) or make_decoder(page)(data, index)

    monkeypatch.setattr(segments, "_make_decoder", make_counting_decoder)
    read_values(path)
    assert decoded_indices == list(range(6))


@pytest.mark.parametrize("layout", [{}, {"tile": (64, 64), "compression": "zlib"}])
def test_peak_memory_is_bounded_by_the_window(path, layout):
    tifffile.imwrite(path, image := np.zeros((4096, 2048), np.uint8), **layout)
    (raster,) = open_rasters(path)
    tracemalloc.start()
    pixel_count = sum(
        chunk.values.size
        for chunk in raster.read(split_window(make_full_window(raster.shape), (100, 1024)))
    )
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pixel_count == image.size
    assert peak_bytes < image.size / 5


@pytest.mark.slow
def test_corpus_matches_independent_readers(corpus):
    files = sorted(corpus.glob("*/*.tif*"))
    assert files
    for file in files:
        pages = open_rasters(file)
        values, valid = read_pixels(pages[0], window_shape=(1000, 1000))
        expected, tolerance = _read_reference(file, pages[0])
        if tolerance:
            assert np.abs(values.astype(float) - expected).mean() < tolerance, file
        else:
            np.testing.assert_array_equal(values, expected, err_msg=str(file))
        with rasterio.open(file) as source:
            if pages[0].metadata.geo:
                finite = np.isfinite(values).all(axis=-1)
                np.testing.assert_array_equal(valid & finite, source.read_masks().all(axis=0))
                assert pages[0].metadata.geo.transform == source.transform[:6]
            if not file.name.endswith(".ome.tif"):
                assert len(pages) == max(1, len(source.subdatasets)), file


def _read_reference(file, raster):
    """Return the first page from an independent reader, and the tolerance for lossy steps."""
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        model, premultiplied = tifffile.PHOTOMETRIC(page.photometric).name, 1 in page.extrasamples
        if tiff.is_ome:
            return np.moveaxis(tiff.asarray(), 0, -1), 0
    if model == "PALETTE" or page.bitspersample < 8:
        mode = "RGB" if model == "PALETTE" else "L"
        return np.atleast_3d(ImageOps.exif_transpose(Image.open(file)).convert(mode)), 0
    if model == "CIELAB":
        return np.asarray(Image.open(file).convert("RGB")), 1
    with rasterio.open(file) as source:
        stored = np.moveaxis(source.read(), 0, -1)
    if model == "SEPARATED":  # GDAL gives RGB, and loses any alpha.
        return np.dstack([stored[..., :3], tifffile.imread(file)[..., 4:]]), 2
    if model == "MINISWHITE" and stored.dtype.kind == "u":
        return ~stored, 0
    if premultiplied:
        return _unpremultiply_alpha(stored, raster.format), 1
    return stored, 1 if page.compression in (6, 7) else 0


def _unpremultiply_alpha(stored, pixel_format):
    alpha, max_value = stored[..., 3:], np.iinfo(pixel_format.dtype).max
    return np.dstack(
        [np.minimum(stored[..., :3] * (max_value / np.maximum(alpha, 1)), max_value), alpha]
    )
