import pickle
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest
import pyvips
import rasterio
import tifffile
from PIL import Image, ImageCms
from rio_cogeo.cogeo import cog_validate

from kmeans_dask.core.pixels import PixelFormat, get_window_shape
from kmeans_dask.errors import OutputError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.base_writer import LabelEncoding
from kmeans_dask.io.formats.tiff import directory
from kmeans_dask.io.geo import geotiff
from kmeans_dask.io.metadata import Georeference, Metadata, Spacing
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.readers import load_raster, open_image
from kmeans_dask.io.writers import make_writer
from kmeans_dask.settings import ReadOptions

pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore::rasterio.errors.NodataShadowWarning"
)

GRAY, RGB = PixelFormat("uint8", 1, "grey"), PixelFormat("uint8", 3, "rgb")
RGBA = PixelFormat("uint8", 4, "rgb", alpha=True)
UTM = Georeference(transform=(30, 0, 500_000, 0, -30, 4_000_000), epsg=32633)


@dataclass(frozen=True, kw_only=True)
class StubRaster(Raster):
    def read(self, windows):
        raise AssertionError("the writer must not read the input's pixels")


def make_page(shape=(270, 301), axes=(), **metadata):
    return StubRaster(
        name="in",
        shape=shape,
        axes=(*axes, "y", "x"),
        format=RGB,
        chunks=(1,) * len(shape),
        metadata=Metadata(**metadata),
    )


def make_encoding(
    n_clusters, pixel_format=RGB, command="quantize", has_nodata=False, preserves_alpha=False
):
    rng = np.random.default_rng(n_clusters)
    return LabelEncoding(
        command=command,
        values=rng.integers(1, 120, (n_clusters, pixel_format.bands - preserves_alpha)).astype(
            pixel_format.dtype
        ),
        format=pixel_format,
        colors=np.column_stack([rng.integers(0, 256, (n_clusters, 3)), [255] * n_clusters]).astype(
            np.uint8
        ),
        has_nodata=has_nodata,
        preserves_alpha=preserves_alpha,
    )


def write_labels(path, pages, encoding, chunk_shape=None, alpha=None):
    """Write random labels, last region first, and return the labels of each page."""
    rng = np.random.default_rng(1)
    labels = [
        rng.integers(0, encoding.n_clusters + encoding.has_nodata, source.shape, np.uint16)
        for source in pages
    ]
    writer = make_writer(
        "tif", str(path), pages, encoding, [chunk_shape or source.shape for source in pages]
    )
    writer.prepare_output()
    worker_copy = pickle.loads(pickle.dumps(writer))
    encoded_regions = [
        worker_copy.encode_region(
            region,
            labels[region.page_index][region.window],
            None if alpha is None else alpha[region.window],
        )
        for region in reversed(list(writer.iter_regions()))
    ]
    writer.commit_output(encoded_regions[::-1])
    return labels


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.tif"


@pytest.mark.parametrize("pixel_format", [GRAY, RGB])
@pytest.mark.parametrize(
    ("n_clusters", "bit_depth"), [(1, 1), (2, 1), (3, 2), (16, 4), (17, 8), (256, 8)]
)
def test_indexed_output_uses_the_minimum_bit_depth(path, pixel_format, n_clusters, bit_depth):
    encoding = make_encoding(n_clusters, pixel_format)
    (labels,) = write_labels(path, [make_page()], encoding, (256, 256))
    with tifffile.TiffFile(path) as file:
        assert file.pages.first.bitspersample == bit_depth
    expected = np.broadcast_to(encoding.values[labels], (*labels.shape, 3))
    np.testing.assert_array_equal(Image.open(path).convert("RGB"), expected)
    decoded = np.atleast_3d(pyvips.Image.new_from_file(path).numpy())
    np.testing.assert_array_equal(decoded, encoding.values[labels])


@pytest.mark.parametrize(
    ("n_clusters", "pixel_format"),
    [
        (4, RGB),
        (256, RGB),
        (300, RGB),
        (5, PixelFormat("uint16", 3, "rgb")),
        (5, PixelFormat("uint8", 6)),
        (5, PixelFormat("int16", 2)),
        (5, PixelFormat("uint32", 1, "grey")),
        (5, PixelFormat("float32", 4)),
        (5, PixelFormat("float32", 4, "rgb", alpha=True)),
        (5, PixelFormat("float64", 1)),
    ],
)
def test_nodata_is_masked_and_a_center_equal_to_it_is_valid(path, n_clusters, pixel_format):
    encoding = make_encoding(n_clusters, pixel_format, has_nodata=True)
    encoding.values[0, 0] = 0
    (labels,) = write_labels(path, [make_page(nodata=0, geo=UTM)], encoding)
    valid = labels < n_clusters
    with rasterio.open(path) as result:
        for mask in result.read_masks()[: pixel_format.bands - pixel_format.alpha]:
            np.testing.assert_array_equal(mask > 0, valid)
    (reopened,) = open_image(str(path), ReadOptions(), "quantize")
    values, actual_valid = load_raster(reopened).pixels
    np.testing.assert_array_equal(values[valid], encoding.values[labels[valid]])
    np.testing.assert_array_equal(
        ~np.isnan(values[..., 0]) if actual_valid is None else actual_valid, valid
    )


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -9999), ("float32", -9999), ("uint16", 0)])
def test_unused_nodata_value_is_preserved(path, dtype, nodata):
    write_labels(
        path, [make_page(nodata=nodata)], make_encoding(4, PixelFormat(dtype, 2), has_nodata=True)
    )
    with rasterio.open(path) as result:
        assert (result.nodata, result.dtypes[0]) == (nodata, dtype)


@pytest.mark.parametrize("pixel_format", [GRAY, RGB, PixelFormat("uint8", 5)])
def test_nodata_is_masked_when_the_palette_uses_every_value(path, pixel_format):
    values = np.arange(256, dtype=np.uint8)[:, None].repeat(pixel_format.bands, axis=1)
    encoding = replace(make_encoding(256, pixel_format, has_nodata=True), values=values)
    (labels,) = write_labels(path, [make_page(nodata=0)], encoding)
    with rasterio.open(path) as result:
        np.testing.assert_array_equal(result.read_masks(1) > 0, labels < 256)
        np.testing.assert_array_equal(result.read(1)[labels < 256], labels[labels < 256])


@pytest.mark.parametrize("preserves_alpha", [False, True])
def test_alpha_is_written_and_nodata_is_transparent(path, preserves_alpha):
    encoding = make_encoding(5, RGBA, has_nodata=True, preserves_alpha=preserves_alpha)
    alpha = (
        np.random.default_rng(0).integers(1, 256, (270, 301), np.uint8) if preserves_alpha else None
    )
    (labels,) = write_labels(path, [make_page()], encoding, (256, 256), alpha)
    decoded, valid = np.asarray(Image.open(path)), labels < 5
    np.testing.assert_array_equal(decoded[valid, :3], encoding.values[labels[valid], :3])
    expected_alpha = alpha[valid] if preserves_alpha else encoding.values[labels[valid], 3]
    np.testing.assert_array_equal(decoded[valid, 3], expected_alpha)
    assert not decoded[~valid, 3].any()


@pytest.mark.parametrize("n_clusters", [1, 255, 256])
def test_classes_are_one_based_and_have_a_color_table(path, n_clusters):
    encoding = make_encoding(n_clusters, command="segment", has_nodata=True)
    (labels,) = write_labels(
        path, [make_page(geo=UTM, scales=(2.0,) * 3, offsets=(1.0,) * 3)], encoding
    )
    with rasterio.open(path) as result:
        np.testing.assert_array_equal(result.read(1), (labels + 1) % (n_clusters + 1))
        assert (result.nodata, result.scales) == (0, (1,))
        colors = result.colormap(1)
    np.testing.assert_array_equal(
        [colors[index + 1] for index in range(n_clusters)], encoding.colors
    )


@pytest.mark.parametrize("chunk_shape", [(256, 256), (40, 1301), (700, 520), (1111, 1301)])
@pytest.mark.parametrize("encoding", [make_encoding(4), make_encoding(4, PixelFormat("int16", 2))])
def test_overviews_are_nearest_neighbor_for_any_region_shape(path, chunk_shape, encoding):
    (labels,) = write_labels(path, [make_page((1111, 1301), geo=UTM)], encoding, chunk_shape)
    expected = (
        labels[None] if encoding.format == RGB else np.moveaxis(encoding.values[labels], -1, 0)
    )
    with rasterio.open(path) as result:
        assert (result.overviews(1), result.compression.name) == ([2, 4, 8], "deflate")
        np.testing.assert_array_equal(result.read(), expected)
    for level, step in enumerate([2, 4, 8]):
        with rasterio.open(path, overview_level=level) as result:
            np.testing.assert_array_equal(result.read(), expected[:, ::step, ::step])


def test_overviews_of_a_large_image_are_not_pages(path):
    (labels,) = write_labels(path, [make_page((3, 20_000))], make_encoding(4), (3, 256))
    assert Image.open(path).n_frames == 1
    with rasterio.open(path, overview_level=2) as result:
        np.testing.assert_array_equal(result.read(1), labels[::8, ::8])


@pytest.mark.parametrize("has_gdal", [False, True])
@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32633", (30, 0, 500_000, 0, -30, 4_000_000)),
        ("EPSG:4326", (0.5, 0, 10, 0, 0.5, 40)),
        ("EPSG:4087", (30, 0, 0, 0, -30, 90)),  # Projected, among the geographic codes.
        ("EPSG:7844", (0.5, 0, 140, 0, -0.5, -30)),  # Geographic, among the projected codes.
        ("+proj=laea +lat_0=40 +lon_0=7 +datum=WGS84", (8, 6, 100, 6, -8, 200)),
    ],
)
def test_georeferencing_is_preserved(path, monkeypatch, has_gdal, crs, transform):
    monkeypatch.setattr(geotiff, "_has_gdal", lambda: has_gdal)
    crs = rasterio.CRS.from_user_input(crs)
    geo = Georeference(transform=transform, epsg=crs.to_epsg(100), wkt=crs.to_wkt())
    write_labels(path, [make_page((9, 9), geo=geo)], make_encoding(4))
    with rasterio.open(path) as result:
        assert (result.crs, result.transform[:6]) == (crs, transform)


def test_band_names_and_scales_are_preserved(path):
    metadata = {"band_names": ("<a> & é", "b", "c"), "scales": (0.5, 1, 2), "offsets": (-1, 0, 3)}
    write_labels(path, [make_page(**metadata)], make_encoding(4))
    with rasterio.open(path) as result:
        assert (result.descriptions, result.scales, result.offsets) == tuple(metadata.values())


def test_profile_resolution_and_text_are_preserved(path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    text = {"Copyright": "© Nobody", "Description": "A wall"}
    write_labels(
        path, [make_page(dpi=(300, 72.5), text=text)], make_encoding(4, replace(RGB, icc=profile))
    )
    image = Image.open(path)
    assert (image.info["icc_profile"], image.info["dpi"]) == (profile, (300, 72.5))
    assert open_image(str(path), ReadOptions(), "quantize")[0].metadata.text == text


def test_every_page_and_frame_is_written(path):
    encoding = make_encoding(4)
    first, frames = write_labels(
        path, [make_page((20, 30)), make_page((3, 9, 7), ("frame",))], encoding
    )
    image = Image.open(path)
    assert image.n_frames == 4
    for index, labels in enumerate([first, *frames]):
        image.seek(index)
        np.testing.assert_array_equal(image.convert("RGB"), encoding.values[labels])


@pytest.mark.parametrize("axes", [("t", "z"), ("z", "t")])
@pytest.mark.parametrize(
    "pixel_format", [RGB, PixelFormat("uint16", 3, "rgb"), PixelFormat("int16", 3)]
)
def test_stack_axes_and_spacing_are_preserved(path, axes, pixel_format):
    spacing = dict.fromkeys("zyx", Spacing(0.25, "micrometer")) | {"t": Spacing(2, "second")}
    source = make_page((2, 3, 20, 300), axes, spacing=spacing, band_names=("a", "é", "c"))
    encoding = make_encoding(4, pixel_format)
    (labels,) = write_labels(path, [source], encoding, (1, 2, 256, 256))
    with tifffile.TiffFile(path) as file:
        (series,) = file.series
        assert series.axes[:2] == "".join(axes).upper()
        metadata = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (metadata["PhysicalSizeX"], metadata["PhysicalSizeXUnit"]) == (0.25, "µm")
        if not pixel_format.color:
            assert [channel["Name"] for channel in metadata["Channel"]] == ["a", "é", "c"]
            np.testing.assert_array_equal(
                np.moveaxis(series.asarray(), 2, -1), encoding.values[labels]
            )
    (reopened,) = open_image(str(path), ReadOptions(), "quantize")
    assert (reopened.axes, reopened.metadata.spacing) == (source.axes, spacing)
    np.testing.assert_array_equal(load_raster(reopened).pixels.values, encoding.values[labels])


@pytest.mark.parametrize("dtype", ["uint16", "float64", "int64", "uint64"])
@pytest.mark.parametrize("axes", [("z",), ("t",)])
def test_ome_xml_describes_every_page(path, dtype, axes):
    text = {"Description": 'a <b> & {c} Type="bit" é\nd'}
    names = ('"a"\tb\x01', "")
    pages = [make_page((length, 9, 7), axes, text=text, band_names=names) for length in (2, 3)]
    encoding = make_encoding(4, PixelFormat(dtype, 2))
    page_labels = write_labels(path, pages, encoding)
    rasters = open_image(str(path), ReadOptions(), "quantize")
    for raster, labels in zip(rasters, page_labels, strict=True):
        assert (raster.axes, raster.format.dtype) == ((*axes, "y", "x"), dtype)
        assert (raster.metadata.text, raster.metadata.band_names) == (text, ('"a"\tb', ""))
        np.testing.assert_array_equal(load_raster(raster).pixels.values, encoding.values[labels])


def test_ome_tiff_is_reproducible(tmp_path):
    paths = [tmp_path / "a.tif", tmp_path / "b.tif"]
    for path in paths:
        write_labels(path, [make_page((2, 9, 7), ("z",))], make_encoding(4))
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert "UUID" not in tifffile.tiffcomment(paths[0])


def test_too_many_axes_are_rejected(path):
    with pytest.raises(OutputError, match=r"Write it as \.zarr"):
        write_labels(path, [make_page((2, 2, 2, 5, 5), ("a", "t", "z"))], make_encoding(4))


@pytest.mark.parametrize(("max_classic_bytes", "is_bigtiff"), [(1 << 32, False), (30_000, True)])
def test_bigtiff_is_used_only_above_the_classic_limit(
    path, monkeypatch, max_classic_bytes, is_bigtiff
):
    monkeypatch.setattr(directory, "MAX_CLASSIC_TIFF_BYTES", max_classic_bytes)
    labels = write_labels(path, [make_page(geo=UTM), make_page(geo=UTM)], make_encoding(16))
    with tifffile.TiffFile(path) as file:
        assert file.is_bigtiff == is_bigtiff
        np.testing.assert_array_equal(file.pages[1].asarray(), labels[1])
    with rasterio.open(path) as result:
        assert (result.crs.to_epsg(), result.overviews(1)) == (32633, [2])


@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1), (256, 256), (270, 301), (513, 513), (1111, 1301)],
        *[(600, 256), (1100, 512), (5000, 16), (5000, 128)],  # A level is one tile wide.
        *[(1, 9000), (9000, 2), (9000, 3), (40, 4097)],
    ],
    ids=str,
)
def test_map_of_any_shape_is_a_valid_cog(path, shape):
    (labels,) = write_labels(path, [make_page(shape, geo=UTM)], make_encoding(4), (256, 256))
    assert cog_validate(path, strict=True) == (True, [], [])
    with rasterio.open(path) as result:
        np.testing.assert_array_equal(result.read(1), labels)
        level_count = len(result.overviews(1))
    for level in range(level_count):
        with rasterio.open(path, overview_level=level) as result:
            np.testing.assert_array_equal(result.read(1), labels[:: 2 << level, :: 2 << level])


def test_map_of_one_column_is_a_valid_cog_without_overviews(path):
    write_labels(path, [make_page((9000, 1), geo=UTM)], make_encoding(4))
    assert cog_validate(path, quiet=True)[:2] == (True, [])


@pytest.mark.parametrize("is_bigtiff", [False, True])
@pytest.mark.parametrize(
    ("pages", "encoding"),
    [
        ([make_page((600, 530), geo=UTM)], make_encoding(300, command="segment", has_nodata=True)),
        ([make_page((600, 530), geo=UTM)], make_encoding(5, RGBA, has_nodata=True)),
        ([make_page((2, 600, 530), ("t",), geo=UTM)], make_encoding(4)),
        ([make_page((600, 530), geo=UTM)] * 2, make_encoding(4)),
    ],
    ids=["nodata", "alpha", "time_series", "pages"],
)
def test_map_of_any_format_is_a_valid_cog(path, monkeypatch, pages, encoding, is_bigtiff):
    if is_bigtiff:
        monkeypatch.setattr(directory, "MAX_CLASSIC_TIFF_BYTES", 0)
    write_labels(path, pages, encoding)
    assert cog_validate(path, strict=True) == (True, [], [])


def test_map_on_s3_is_a_valid_cog(path, s3):
    write_labels(url := f"{s3.url}/out.tif", [make_page((600, 530), geo=UTM)], make_encoding(4))
    path.write_bytes(storage.read_bytes(url))
    assert cog_validate(path, strict=True) == (True, [], [])


def test_file_is_independent_of_the_region_shape_and_the_tile_buffer(tmp_path, monkeypatch):
    pages, encoding = [make_page((700, 900), geo=UTM)], make_encoding(4)
    write_labels(tmp_path / "a.tif", pages, encoding)
    monkeypatch.setattr("kmeans_dask.io.formats.tiff.writer._MAX_IN_MEMORY_TILE_BYTES", 1)
    write_labels(tmp_path / "b.tif", pages, encoding, (512, 256))
    first, second = (file.read_bytes() for file in tmp_path.iterdir())
    assert first == second


@pytest.mark.parametrize(
    ("shape", "tile_shape"), [((1, 50_000), (16, 4096)), ((50_000, 20), (2048, 32))]
)
def test_narrow_image_has_narrow_tiles(path, shape, tile_shape):
    encoding = make_encoding(4)
    (labels,) = write_labels(path, [make_page(shape)], encoding, (900, 900))
    with tifffile.TiffFile(path) as file:
        assert file.pages.first.chunks == tile_shape
    np.testing.assert_array_equal(Image.open(path).convert("RGB"), encoding.values[labels])


def test_failed_commit_preserves_the_existing_file(path):
    path.write_bytes(b"old")
    writer = make_writer("tif", str(path), [make_page()], make_encoding(4), [(256, 256)])
    with pytest.raises(ValueError, match="shorter"):
        writer.commit_output([])
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_commit_does_not_buffer_whole_overviews(path):
    writer = make_writer(
        "tif", str(path), [make_page((8192, 4096), geo=UTM)], make_encoding(200), [(256, 256)]
    )
    encoded_regions = [
        writer.encode_region(region, np.zeros(get_window_shape(region.window), np.uint8))
        for region in writer.iter_regions()
    ]
    tracemalloc.start()
    writer.commit_output(encoded_regions)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8192 * 4096 / 16  # The first overview alone takes four times this.
