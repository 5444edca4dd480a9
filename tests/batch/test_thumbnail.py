import io
import tracemalloc

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from kmeans_dask.batch.reports import thumbnail
from kmeans_dask.batch.reports.thumbnail import make_thumbnail_pair
from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.io.formats.base_writer import LabelEncoding
from kmeans_dask.io.readers import open_image
from kmeans_dask.io.writers import make_writer
from kmeans_dask.settings import Settings


def open_raster(path, **options):
    return open_image(str(path), Settings.from_mapping(options), "quantize")[0]


def create_zarr_raster(path, values, **options):
    zarr.create_array(path, data=values, chunks=(*values.shape[:-3], 7, 5, values.shape[-1]))
    return open_raster(path, channel_axis=-1, **options)


def decode_webp(webp):
    return np.asarray(Image.open(io.BytesIO(webp)).convert("RGBA")).astype(int)


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [((1, 1), (1, 1)), ((40, 30), (40, 30)), ((40, 4000), (5, 520)), ((2080, 1700), (520, 425))],
)
def test_thumbnail_matches_pillow_resize(tmp_path, size, expected_size):
    gradient = Image.linear_gradient("L")
    image = Image.merge("RGB", [gradient, gradient.rotate(90), Image.radial_gradient("L")]).resize(
        size
    )
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(image), tile=(64, 64), photometric="rgb")
    rgba = decode_webp(make_thumbnail_pair(*[open_raster(tmp_path / "a.tif")] * 2).input_webp)
    image = image.resize(expected_size)
    assert rgba.shape[1::-1] == expected_size
    assert np.abs(rgba[..., :3] - np.asarray(image)).mean() < 3


@pytest.mark.parametrize("band_count", [1, 2, 3, 12])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float32", "float64"])
def test_measurements_are_stretched_and_nodata_is_transparent(tmp_path, dtype, band_count):
    values = np.broadcast_to(np.arange(20, 120)[:, None], (9, 100, band_count)).astype(dtype)
    values[0] = np.nan if values.dtype.kind == "f" else 0
    source = create_zarr_raster(tmp_path / "a.zarr", values, nodata=0)
    constant = create_zarr_raster(tmp_path / "b.zarr", np.full_like(values, 70))
    input_webp, output_webp, _ = make_thumbnail_pair(source, constant)
    assert (decode_webp(input_webp)[0, :, 3] == 0).all()
    row = decode_webp(input_webp)[1]
    assert row[0].max() == row[-1].min() == 255
    assert row[0, :3].max() < 50
    assert (np.diff(row, axis=0) >= 0).all()
    assert (decode_webp(output_webp) == row[50]).all()


@pytest.mark.parametrize(("value", "opacity"), [(np.nan, 0), (3.0, 255)])
def test_empty_or_constant_image_has_thumbnail(tmp_path, value, opacity):
    raster = create_zarr_raster(tmp_path / "a.zarr", np.full((8, 8, 1), value))
    assert (decode_webp(make_thumbnail_pair(raster, raster).input_webp)[..., 3] == opacity).all()


def test_animation_shows_middle_frame_with_alpha(tmp_path):
    frames = [Image.new("RGBA", (4, 4), (red, 0, 0, 128)) for red in (10, 100, 200)]
    frames[0].save(tmp_path / "a.png", save_all=True, append_images=frames[1:])
    assert (
        decode_webp(make_thumbnail_pair(*[open_raster(tmp_path / "a.png")] * 2).output_webp)
        == [100, 0, 0, 128]
    ).all()


@pytest.mark.parametrize("peak", [255, 4095, 65535])
def test_uint16_image_is_scaled_to_used_bits(tmp_path, peak):
    values = np.full((4, 4, 4), [peak, 0, peak, 255 if peak == 255 else 65535], "uint16")
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=["unassalpha"])
    rgba = decode_webp(make_thumbnail_pair(*[open_raster(tmp_path / "a.tif")] * 2).input_webp)
    assert (rgba == [255, 0, 255, 255]).all()


@pytest.mark.parametrize("n_clusters", [3, 300])
@pytest.mark.parametrize("format", ["png", "tif", "zarr", "ome.zarr"])
@pytest.mark.parametrize("is_gray", [False, True])
def test_segmentation_is_rendered_in_class_colors(tmp_path, format, n_clusters, is_gray):
    Image.new("RGB", (20, 20)).save(tmp_path / "a.png")
    source, labels = (
        open_raster(tmp_path / "a.png"),
        np.arange(400, dtype="uint16").reshape(20, 20) % (n_clusters + 1),
    )
    colors = np.full((n_clusters, 4), 255, np.uint8)
    colors[:, :3] = np.random.default_rng(0).integers(256, size=(n_clusters, 1 if is_gray else 3))
    encoding = LabelEncoding(
        command="segment",
        values=colors[:, :3],
        format=PixelFormat("uint8", 3, "rgb"),
        colors=colors,
        has_nodata=True,
    )
    writer = make_writer(format, output := f"{tmp_path}/b.{format}", [source], encoding, [(20, 20)])
    writer.prepare_output()
    writer.commit_output(
        [writer.encode_region(region, labels[region.window]) for region in writer.iter_regions()]
    )
    rgba = decode_webp(
        make_thumbnail_pair(
            source, open_raster(output), is_segmentation=True, colors=colors
        ).output_webp
    )
    assert (rgba[labels < n_clusters] == colors[labels[labels < n_clusters]]).all()
    assert (rgba[labels == n_clusters][:, 3] == 0).all()


def test_large_image_is_cropped_with_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnail, "MAX_SOURCE_PIXELS", 6000**2)
    array = zarr.create_array(
        tmp_path / "a.zarr", shape=(10**6, 10**6), chunks=(500, 500), dtype="f8"
    )
    array[499_000:500_000, 499_000:500_000] = 1
    raster = open_raster(tmp_path / "a.zarr")
    tracemalloc.start()
    pair = make_thumbnail_pair(raster, raster)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pair.is_cropped
    assert (decode_webp(pair.input_webp)[..., 0] > 128).mean() == pytest.approx(1 / 36, rel=0.05)
    assert peak < 6000**2 * 8 / 2
