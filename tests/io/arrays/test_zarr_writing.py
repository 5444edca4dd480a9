import dataclasses
import json
import os
import pickle
import random
import shutil
import sys

import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from ome_zarr_models import v04, v05
from PIL import Image

from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.errors import InputError, OutputError, UsageError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.arrays import make_array_raster
from kmeans_dask.io.formats.base_writer import LabelEncoding
from kmeans_dask.io.formats.zarr.writing.attach import (
    AttachedLabelsWriter,
    get_attached_output_path,
)
from kmeans_dask.io.formats.zarr.writing.staged import choose_chunk_shape
from kmeans_dask.io.metadata import Georeference, Metadata
from kmeans_dask.io.output_signature import has_output_signature
from kmeans_dask.io.readers import load_raster, open_image
from kmeans_dask.io.writers import get_format_from_suffix, make_writer
from kmeans_dask.settings import ReadOptions
from tests.io.zarr_stores import (
    UTM_CRS,
    make_random_array,
    open_raster,
    read_files,
    read_pixels,
    write_geospatial_zarr,
    write_ome_zarr,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def make_page(shape=(23, 37), axes="yx", bands=3, dtype="uint8", **metadata_fields):
    array = xr.DataArray(np.zeros((*shape, bands), dtype), dims=(*axes, "band"))
    return dataclasses.replace(
        make_array_raster(array, ReadOptions()), metadata=Metadata(**metadata_fields)
    )


class WriterHarness:
    """A writer, with seeded random labels to write."""

    def __init__(
        self,
        output,
        *pages,
        command="segment",
        n_clusters=5,
        has_nodata=False,
        chunk_size=16,
        **encoding_fields,
    ):
        self.pages = pages = pages or [make_page()]
        format, rng = pages[0].format, np.random.default_rng(n_clusters)
        encoding_fields = {
            "values": make_random_array((n_clusters, format.bands), format.dtype, high=100),
            "colors": rng.integers(0, 256, (n_clusters, 4), np.uint8),
            **encoding_fields,
        }
        self.encoding = LabelEncoding(
            command=command, format=format, has_nodata=has_nodata, **encoding_fields
        )
        label_count = n_clusters + has_nodata
        self.labels = [rng.integers(0, label_count, page.shape, np.uint16) for page in pages]
        self.classes = (self.labels[0] + 1) % (n_clusters + 1)
        chunk_shapes = [(*[2] * (len(page.shape) - 2), chunk_size, chunk_size) for page in pages]
        if output_format := get_format_from_suffix(output := str(output)):
            self.writer = make_writer(output_format, output, pages, self.encoding, chunk_shapes)
        else:
            self.writer = AttachedLabelsWriter(
                output=output, pages=pages, label_encoding=self.encoding, chunk_shapes=chunk_shapes
            )
        self.regions = list(self.writer.iter_regions())

    def encode_regions(self, regions):
        self.writer.prepare_output()
        worker_copy = pickle.loads(pickle.dumps(self.writer))
        return [
            worker_copy.encode_region(region, self.labels[region.page_index][region.window])
            for region in regions
        ]

    def write_output(self):
        self.writer.commit_output(self.encode_regions(self.regions))
        return self


def open_group(path):
    return zarr.open_group(path, mode="r")


@pytest.mark.parametrize(("n_clusters", "dtype"), [(255, "uint8"), (256, "uint16")])
def test_xarray_reads_labels_and_palette(tmp_path, n_clusters, dtype):
    harness = WriterHarness(
        tmp_path / "a.zarr", n_clusters=n_clusters, has_nodata=True
    ).write_output()
    dataset = xr.open_zarr(tmp_path / "a.zarr")
    assert (dataset.labels.dims, dataset.labels.dtype) == (("y", "x"), dtype)
    assert np.array_equal(dataset.labels, harness.classes)
    assert np.array_equal(dataset.palette.sel(cluster=n_clusters), harness.encoding.values[-1])
    assert np.array_equal(
        load_raster(open_raster(tmp_path / "a.zarr")).pixels.valid, harness.classes > 0
    )
    assert os.listdir(tmp_path) == ["a.zarr"]


@pytest.mark.parametrize("geo", [None, Georeference(epsg=32633)])
@pytest.mark.parametrize(("dtype", "n_clusters"), [("uint8", 256), ("int16", 5), ("float32", 5)])
def test_nodata_value_differs_from_palette_values(tmp_path, dtype, n_clusters, geo):
    values = np.arange(n_clusters, dtype=dtype)[:, None]
    source = make_page(bands=1, dtype=dtype, nodata=0, geo=geo)
    harness = WriterHarness(
        tmp_path / "a.zarr",
        source,
        command="quantize",
        n_clusters=n_clusters,
        has_nodata=True,
        values=values,
    )
    (labels,) = harness.write_output().labels
    expected = np.where(labels == n_clusters, np.nan, labels)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr").image, expected)
    read_values, valid = load_raster(open_raster(tmp_path / "a.zarr")).pixels
    assert np.array_equal(
        np.isfinite(read_values[..., 0]) if valid is None else valid, labels < n_clusters
    )


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr"])
def test_alpha_icc_profile_and_text_round_trip(tmp_path, name):
    rgba = PixelFormat("uint8", 4, "rgb", alpha=True, icc=b"\xffprofile")
    source = dataclasses.replace(make_page(dpi=(300, 150), text={"Copyright": "Zoë"}), format=rgba)
    values, alpha = make_random_array((5, 3)), make_random_array(source.shape)
    harness = WriterHarness(
        tmp_path / name, source, command="quantize", values=values, preserves_alpha=True
    )
    writer, (labels,) = harness.writer, harness.labels
    writer.commit_output(
        [
            writer.encode_region(region, labels[region.window], alpha[region.window])
            for region in harness.regions
        ]
    )
    reopened = load_raster(open_raster(tmp_path / name, "quantize"))
    assert np.array_equal(reopened.pixels.values, np.dstack([values[labels], alpha]))
    assert reopened.format == rgba
    assert (reopened.metadata.dpi, reopened.metadata.text) == ((300, 150), {"Copyright": "Zoë"})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_coordinates_scale_and_crs_are_preserved(tmp_path, zarr_format):
    source_data = write_geospatial_zarr(tmp_path / "in", zarr_format)
    harness = WriterHarness(
        tmp_path / "a.zarr", open_raster(tmp_path / "in"), command="quantize"
    ).write_output()
    image = xr.open_zarr(tmp_path / "a.zarr").image
    assert image.dims == source_data.dims
    assert all(np.array_equal(image[axis], source_data[axis]) for axis in image.dims)
    assert np.array_equal(
        image.transpose(..., "band"), harness.encoding.values[harness.labels[0]] / 4
    )
    assert rasterio.CRS.from_wkt(image.spatial_ref.crs_wkt) == UTM_CRS


def test_datetime_coordinates_are_preserved(tmp_path):
    dates = np.array(["1969-01-01", "2020-01-01T00:00:00.5"], "M8[ns]")
    coords = {"when": dates, "x": ("x", np.arange(6.0), {"_FillValue": np.nan})}
    data_array = xr.DataArray(make_random_array((2, 5, 6)), coords, ("when", "y", "x"))
    WriterHarness(tmp_path / "a.zarr", make_array_raster(data_array, ReadOptions())).write_output()
    assert np.array_equal(xr.open_zarr(tmp_path / "a.zarr").when, dates)


@pytest.mark.parametrize(("command", "name"), [("segment", "labels"), ("quantize", "image")])
@pytest.mark.parametrize("rasterio_module", [rasterio, None], ids=["gdal extra", "no extra"])
def test_gdal_reads_crs_and_transform(tmp_path, monkeypatch, command, name, rasterio_module):
    transform = (10, 0, 500_000, 0, -10, 4_000_000)
    source = make_page(geo=Georeference(transform=transform, epsg=32633))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rasterio", rasterio_module)
        harness = WriterHarness(tmp_path / "a.zarr", source, command=command).write_output()
    with rasterio.open(f'ZARR:"{tmp_path}/a.zarr":/{name}') as dataset:
        assert (dataset.crs, tuple(dataset.transform)[:6]) == (UTM_CRS, transform)
        rendered = harness.encoding.values[harness.labels[0], 0]
        assert np.array_equal(dataset.read(1), harness.classes if name == "labels" else rendered)


def test_rotated_transform_round_trips(tmp_path):
    geo = Georeference(transform=(8, 6, 500_000, 6, -8, 4_000_000), epsg=32633)
    WriterHarness(tmp_path / "a.zarr", make_page(geo=geo)).write_output()
    reopened = open_raster(tmp_path / "a.zarr").metadata.geo
    assert (reopened.transform, reopened.epsg) == (geo.transform, 32633)


def test_only_pages_with_equal_grids_are_stacked(tmp_path):
    stacked = WriterHarness(tmp_path / "a.zarr", make_page(), make_page()).write_output()
    assert np.array_equal(xr.open_zarr(tmp_path / "a.zarr").labels, np.stack(stacked.labels) + 1)
    unstacked = WriterHarness(tmp_path / "b.zarr", make_page(), make_page((9, 20))).write_output()
    assert np.array_equal(xr.open_zarr(tmp_path / "b.zarr").labels_2, unstacked.labels[1] + 1)
    reopened = open_image(f"{tmp_path}/b.zarr", ReadOptions(), "segment")
    assert [page.shape for page in reopened] == [(23, 37), (9, 20)]


@pytest.mark.parametrize("chunk_size", [61, 256, 1030])
def test_ome_label_image_has_pyramid_colors_and_scale(tmp_path, chunk_size):
    write_ome_zarr(tmp_path / "in", shape=(2, 2, 301, 1101), levels=1)
    harness = WriterHarness(
        tmp_path / "a.ome.zarr",
        open_raster(tmp_path / "in"),
        has_nodata=True,
        chunk_size=chunk_size,
    )
    harness.write_output()
    store = open_group(tmp_path / "a.ome.zarr")
    ome = v05.ImageLabel.from_zarr(store).ome_attributes
    (pyramid,) = ome.multiscales
    assert [(axis.name, axis.unit) for axis in pyramid.axes] == [(n, "micrometer") for n in "zyx"]
    colors = {color.label_value: list(color.rgba) for color in ome.image_label.colors}
    assert colors == dict(enumerate(harness.encoding.colors.tolist(), start=1))
    for dataset, step in zip(pyramid.datasets, (1, 2, 4, 8), strict=True):
        scale, shift = dataset.coordinateTransformations
        assert (scale.scale, shift.translation) == ([1, step / 2, step / 2], [0, 0, 7])
        assert np.array_equal(store[dataset.path], harness.classes[:, ::step, ::step])


@pytest.mark.parametrize(
    ("axes", "stored", "order"),
    [("yx", "cyx", (2, 0, 1)), ("ztyx", "tczyx", (1, 4, 0, 2, 3))],
)
def test_ome_image_axes_follow_specification_order(tmp_path, axes, stored, order):
    source = make_page((3, 4, 9, 300)[-len(axes) :], axes, band_names=("a", "b", "c"))
    harness = WriterHarness(
        tmp_path / "a.ome.zarr", source, command="quantize", chunk_size=128
    ).write_output()
    store = open_group(tmp_path / "a.ome.zarr")
    (pyramid,) = v05.Image.from_zarr(store).ome_attributes.multiscales
    assert [axis.name for axis in pyramid.axes] == list(stored)
    expected = harness.encoding.values[harness.labels[0]].transpose(order)
    assert np.array_equal(store["0"], expected)
    assert np.array_equal(store["1"], expected[..., ::2, ::2])
    assert open_raster(tmp_path / "a.ome.zarr").metadata.band_names == ("a", "b", "c")


@pytest.mark.parametrize("axis", ["cluster", "labels", "a/b"])
def test_reserved_or_invalid_axis_name_raises(tmp_path, axis):
    source = dataclasses.replace(make_page((2, 5, 5), "zyx"), axes=(axis, "y", "x"))
    with pytest.raises(OutputError, match=f"axis named '{axis}'"):
        WriterHarness(tmp_path / "a.zarr", source)


def test_unsupported_ome_layout_raises_on_construction(tmp_path):
    for pages in ([make_page(), make_page((9, 9))], [make_page((2, 2, 2, 5, 5), "abdyx")]):
        with pytest.raises(OutputError, match=r"plain \.zarr"):
            WriterHarness(tmp_path / "a.ome.zarr", *pages)


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    return request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path)


@pytest.fixture(params=["a.zarr", "a.ome.zarr"])
def output(request, directory):
    return f"{directory}/{request.param}"


def test_output_is_replaced_only_on_commit(directory, output):
    old, new = (
        WriterHarness(output, make_page((20, 50))),
        WriterHarness(output, n_clusters=7, chunk_size=32),
    )
    encoded_regions = old.encode_regions(old.regions)
    assert not storage.exists(output)
    old.writer.commit_output(encoded_regions)
    encoded_regions = new.encode_regions(new.regions)
    assert np.array_equal(read_pixels(output)[..., 0], old.classes)
    new.writer.commit_output(encoded_regions)
    new.writer.commit_output(encoded_regions)  # As after a crash before the ledger entry.
    assert np.array_equal(read_pixels(output)[..., 0], new.classes)
    remaining_keys = storage.list_files(directory)
    assert all(name.startswith(os.path.basename(output)) for name in remaining_keys)
    assert (
        sum(name.startswith(("a.zarr/labels/c", "a.ome.zarr/0/c")) for name in remaining_keys) == 2
    )


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr"])
def test_output_bytes_are_independent_of_region_order_and_resume(tmp_path, name):
    source = make_page((3, 300, 520), "zyx")
    WriterHarness(tmp_path / "sequential" / name, source, chunk_size=256).write_output()
    first, resumed = (
        WriterHarness(tmp_path / "resumed" / name, source, chunk_size=256) for _ in range(2)
    )
    shuffled = random.Random(0).sample(first.regions, len(first.regions))
    first.encode_regions(shuffled[:7])
    storage.write_bytes(f"{first.writer.staged_store}/orphaned.tmp", b"")
    resumed.encode_regions(shuffled[5:])
    resumed.writer.commit_output([b""] * len(shuffled))
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "sequential")


@pytest.mark.parametrize("staged_count", [0, 1])
def test_missing_chunks_raise_and_keep_old_output(directory, staged_count):
    old = WriterHarness(output := f"{directory}/a.zarr", chunk_size=32).write_output()
    new = WriterHarness(output, n_clusters=7, chunk_size=32)
    new.encode_regions(new.regions[:staged_count])
    with pytest.raises(OutputError, match=f"lacks {2 - staged_count} of its 2 chunks"):
        new.writer.commit_output([b""] * 2)
    assert np.array_equal(read_pixels(output)[..., 0], old.classes)


def test_unmanaged_directory_is_not_replaced(directory):
    harness = WriterHarness(f"{directory}/a.zarr", chunk_size=64)
    encoded_regions = harness.encode_regions(harness.regions)
    storage.write_bytes(f"{directory}/a.zarr/photo.jpg", b"user data")
    for operation in (
        harness.writer.prepare_output,
        lambda: harness.writer.commit_output(encoded_regions),
    ):
        with pytest.raises(OutputError, match="did not write"):
            operation()
    assert storage.list_files(f"{directory}/a.zarr") == ["photo.jpg"]


@pytest.mark.parametrize(
    ("geo", "root_keys"),
    [(None, ["zarr.json"]), (Georeference(epsg=32633), [".zattrs", ".zgroup", ".zmetadata"])],
)
def test_root_metadata_is_written_last(s3, geo, root_keys):
    WriterHarness(f"{s3.url}/a.zarr", make_page(geo=geo), chunk_size=64).write_output()
    prefix = f"PUT /{s3.name}/a.zarr/"
    requests = s3.middleware.requests
    keys = [request.removeprefix(prefix) for request in requests if request.startswith(prefix)]
    assert keys[-len(root_keys) :] == root_keys
    assert len(keys) == len(set(keys))


def test_corrupt_chunk_fails_checksum(tmp_path):
    WriterHarness(tmp_path / "a.zarr", n_clusters=255, chunk_size=64).write_output()
    content = bytearray((chunk := tmp_path / "a.zarr/labels/c/0/0").read_bytes())
    content[400] ^= 1
    chunk.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        read_pixels(tmp_path / "a.zarr")


def test_interrupted_s3_publication_is_unreadable_and_resumable(s3, tmp_path, monkeypatch):
    def copy_or_interrupt(source, target, copy=storage.copy_file):
        if source.endswith("c/1/1"):
            raise KeyboardInterrupt
        copy(source, target)

    WriterHarness(output := f"{s3.url}/a.zarr", chunk_size=64).write_output()
    harness = WriterHarness(output, n_clusters=7)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "copy_file", copy_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            harness.write_output()
    with pytest.raises(InputError):
        open_raster(output)
    assert has_output_signature(output)
    s3.drop_connection("PUT", "labels/c/0/1")
    harness.writer.commit_output([b""] * len(harness.regions))
    assert s3.middleware.pending_faults == []
    assert np.array_equal(
        xr.open_zarr(s3.download_path("a.zarr", tmp_path)).labels, harness.classes
    )


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr"])
def test_output_omits_input_credentials(tmp_path, name):
    source = dataclasses.replace(make_page(), name="https://ann:hunter2@host/a.png?sig=hunter2")
    WriterHarness(tmp_path / "signed" / name, source).write_output()
    WriterHarness(
        tmp_path / "bare" / name, dataclasses.replace(source, name="https://host/a.png")
    ).write_output()
    assert read_files(tmp_path / "signed") == read_files(tmp_path / "bare")


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_s3_file_round_trip_survives_dropped_connections(s3, tmp_path, name):
    harness = WriterHarness(
        f"{s3.url}/{name}", make_page((70, 90)), command="quantize", chunk_size=32
    )
    encoded_regions = harness.encode_regions(harness.regions)
    assert s3.list_keys(name) == []
    s3.drop_connection("PUT", name)
    harness.writer.commit_output(encoded_regions)
    expected = harness.encoding.values[harness.labels[0]]
    assert np.array_equal(Image.open(s3.download_path(name, tmp_path)).convert("RGB"), expected)
    for url in (f"{s3.url}/{name}", s3.create_signed_url(name)):
        raster = open_raster(url)
        s3.drop_connection("GET", name)
        assert np.array_equal(load_raster(raster).pixels.values, expected)
    assert s3.middleware.pending_faults == []


def make_attach_harness(store, name="tissue", n_clusters=5, chunk_size=16, **options):
    output = get_attached_output_path(str(store), name, options.get("variable"))
    return WriterHarness(
        output, open_raster(store, **options), n_clusters=n_clusters, chunk_size=chunk_size
    )


@pytest.mark.parametrize(("version", "models"), [("0.4", v04), ("0.5", v05)])
@pytest.mark.parametrize("level", [0, 1])
def test_attach_adds_labels_without_modifying_image(tmp_path, version, models, level):
    levels = write_ome_zarr(store := tmp_path / "a.zarr", version)
    before = read_files(store)
    harness = make_attach_harness(store, level=level)
    encoded_regions = harness.encode_regions(harness.regions)
    assert models.Image.from_zarr(open_group(store)).labels is None
    harness.writer.commit_output(encoded_regions)
    assert {
        key: value for key, value in read_files(store).items() if key[:7] != "labels/"
    } == before
    assert not list(store.rglob("*partial*"))
    image, labels = models.Image.from_zarr(open_group(store)), open_group(store / "labels/tissue")
    assert image.labels.ome_attributes.labels == ["tissue"]
    (label_multiscale,) = models.ImageLabel.from_zarr(labels).ome_attributes.multiscales
    (image_multiscale,) = image.ome_attributes.multiscales
    for label_dataset, source_data, values in zip(
        label_multiscale.datasets, image_multiscale.datasets, levels, strict=True
    ):
        assert label_dataset.coordinateTransformations == source_data.coordinateTransformations
        assert labels[label_dataset.path].shape == (1, *values.shape[1:])
    assert np.array_equal(labels[str(level)][0], harness.classes)
    assert np.array_equal(labels["0"][0, :, :40:2, ::2], labels["1"][0])


def test_attach_replaces_only_managed_labels(directory, tmp_path_factory):
    write_ome_zarr(
        local := tmp_path_factory.mktemp("source") / "a", shape=(9, 12), axes="yx", levels=2
    )
    labels = zarr.create_group(local / "labels")
    labels.attrs.update({"ome": {"version": "0.5", "labels": ["cells"]}, "note": "by hand"})
    write_ome_zarr(local / "labels/cells", shape=(9, 12), axes="yx", levels=2)
    for key, content in read_files(local).items():
        storage.write_bytes(f"{directory}/a/{key}", content)
    make_attach_harness(f"{directory}/a").write_output()
    harness = make_attach_harness(f"{directory}/a", n_clusters=7).write_output()
    with pytest.raises(OutputError, match="did not write"):
        make_attach_harness(f"{directory}/a", "cells").write_output()
    attributes = json.loads(storage.read_bytes(f"{directory}/a/labels/zarr.json"))["attributes"]
    assert attributes == {
        "ome": {"version": "0.5", "labels": ["cells", "tissue"]},
        "note": "by hand",
    }
    assert np.array_equal(read_pixels(f"{directory}/a/labels/tissue")[..., 0], harness.classes)
    for key, content in read_files(local / "labels/cells").items():
        assert storage.read_bytes(f"{directory}/a/labels/cells/{key}") == content
    assert not any("partial" in key for key in storage.list_files(directory))


@pytest.mark.parametrize("has_zgroup", [True, False])
def test_attach_keeps_existing_zarr_2_label_names(tmp_path, has_zgroup):
    write_ome_zarr(tmp_path / "a", "0.4")
    zarr.create_group(tmp_path / "a/labels", zarr_format=2, attributes={"labels": ["cells"]})
    if not has_zgroup:
        (tmp_path / "a/labels/.zgroup").unlink()
    make_attach_harness(tmp_path / "a").write_output()
    assert open_group(tmp_path / "a/labels").attrs["labels"] == ["cells", "tissue"]


def test_attach_rejects_invalid_name_input_or_command(tmp_path):
    write_ome_zarr(store := tmp_path / "a.zarr")
    write_geospatial_zarr(tmp_path / "map.zarr")
    archive = shutil.make_archive(tmp_path / "a", "zip", store)
    for location, name, message in [
        (store, "../s0", "Use letters"),
        (store, "zarr.json", "Use letters"),
        (tmp_path / "map.zarr", "a", "not an OME-Zarr image"),
        (archive, "a", "is zipped"),
    ]:
        with pytest.raises(UsageError, match=message):
            get_attached_output_path(str(location), name)
    with pytest.raises(UsageError, match="only valid with segment"):
        WriterHarness(
            get_attached_output_path(str(store), "a"), open_raster(store), command="quantize"
        )


@pytest.mark.slow
@pytest.mark.parametrize("command", ["segment", "quantize"])
def test_corpus_stores_keep_values_and_coordinates(corpus, tmp_path, command):
    for path in (corpus / "zarr").iterdir():
        source = open_raster(path)
        for name in ("a.zarr", "a.ome.zarr"):
            harness = WriterHarness(
                tmp_path / name, source, command=command, chunk_size=512
            ).write_output()
            rendered = harness.encoding.values[harness.labels[0]]
            expected = harness.classes[..., None] if command == "segment" else rendered
            assert np.array_equal(read_pixels(tmp_path / name), expected)
        model = v05.ImageLabel if command == "segment" else v05.Image
        model.from_zarr(open_group(tmp_path / "a.ome.zarr"))
        dataset = xr.open_zarr(tmp_path / "a.zarr", decode_times=False)
        for axis, coordinate in source.metadata.coordinates.items():
            assert np.array_equal(dataset[axis], coordinate.values)
        if source.metadata.container == "ome.zarr":
            assert (
                source.metadata.spacing.items()
                <= open_raster(tmp_path / name).metadata.spacing.items()
            )
            copy = shutil.copytree(path, tmp_path / path.name, copy_function=shutil.copyfile)
            for entry in (copy, *copy.rglob("*")):
                entry.chmod(0o755)
            harness = make_attach_harness(copy, chunk_size=512).write_output()
            assert np.array_equal(read_pixels(harness.writer.output)[..., 0], harness.classes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_corpus_geotiffs_keep_crs_and_transform(corpus, tmp_path):
    for path in (corpus / "geotiff").glob("*.tif"):
        WriterHarness(tmp_path / "a.zarr", open_raster(path), chunk_size=512).write_output()
        with (
            rasterio.open(path) as scene,
            rasterio.open(f'ZARR:"{tmp_path}/a.zarr":/labels') as output_dataset,
        ):
            if scene.crs:
                assert output_dataset.crs == scene.crs, path
            if scene.crs and scene.transform.is_rectilinear:
                assert output_dataset.transform[:6] == pytest.approx(scene.transform[:6]), path


@pytest.mark.parametrize("shape", [(1, 5_000_000), (5_000_000, 1), (40, 125_000)])
def test_narrow_image_has_few_chunks(shape):
    assert np.prod(shape) / np.prod(choose_chunk_shape(shape, shape)) < 21
