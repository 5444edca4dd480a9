import contextlib
import copy
import functools
import http.server
import json
import pickle
import shutil
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from numcodecs import Delta
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec

from kmeans_dask.core.pixels import make_full_window, split_window
from kmeans_dask.errors import InputError, KMeansDaskError
from kmeans_dask.io.formats.zarr.compat import use_read_config
from kmeans_dask.io.formats.zarr.detection import is_zarr
from kmeans_dask.io.formats.zarr.nodes import open_root
from kmeans_dask.io.readers import load_raster
from tests.io.zarr_stores import (
    UTM_CRS,
    make_random_array,
    open_raster,
    read_files,
    read_pixels,
    write_geospatial_zarr,
    write_ome_zarr,
)

ENCODINGS = {
    "zstd": {},
    "raw big-endian": {"compressors": None, "serializer": BytesCodec(endian="big")},
    "blosc and checksum": {"compressors": [BloscCodec(), Crc32cCodec()]},
    "gzip": {"compressors": GzipCodec()},
    "transposed": {"filters": TransposeCodec(order=(2, 0, 1))},
    "v2 keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "shards": {"shards": (16, 30, 4)},
    "shards, index first": {"shards": {"shape": (16, 30, 4), "index_location": "start"}},
    "2 blosc": {"zarr_format": 2, "compressors": {"id": "blosc", "cname": "lz4"}},
    "2 zlib": {"zarr_format": 2, "compressors": {"id": "zlib"}, "dtype": ">u2"},
    "2 lz4": {"zarr_format": 2, "compressors": {"id": "lz4"}},
    "2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "2 fortran": {"zarr_format": 2, "order": "F"},
    "2 delta": {"zarr_format": 2, "filters": [Delta("<u2")]},
}


def write_array(path, encoding="zstd"):
    """Write an array in which some chunks and one shard equal the fill value, so have no file."""
    image = make_random_array((37, 45, 3), "uint16", high=60_000)
    image[:24, :30] = 5
    options = {"dtype": "uint16", "fill_value": 5, **ENCODINGS[encoding]}
    zarr.create_array(path, shape=image.shape, chunks=(8, 10, 2), **options)[:] = image
    return image


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_windows_equal_written_values(tmp_path, encoding):
    image = write_array(tmp_path / "a", encoding)
    raster = pickle.loads(pickle.dumps(open_raster(tmp_path / "a")))
    assert (raster.shape, raster.chunks, raster.format.color) == ((37, 45), (8, 10), "rgb")
    windows = [
        make_full_window(raster.shape),
        *split_window(make_full_window(raster.shape), (19, 17)),
    ]
    for window, chunk in zip(windows, raster.read(windows), strict=True):
        assert chunk.values.dtype == np.dtype("=u2")
        assert np.array_equal(chunk.values, image[window])
        assert chunk.valid is None


def test_rectilinear_chunks_are_read(tmp_path):
    image = make_random_array((37, 45))
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path / "a", data=image, chunks=[[7, 30], [20, 5, 20]])
    assert np.array_equal(read_pixels(tmp_path / "a")[..., 0], image)
    assert not zarr.config.get("array.rectilinear_chunks")


def test_rectilinear_shards_are_read(tmp_path):
    image = make_random_array((40, 45))
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path, data=image, chunks=(5, 5), shards=[[10, 30], [20, 5, 20]])
    assert np.array_equal(read_pixels(tmp_path)[..., 0], image)


@pytest.mark.filterwarnings("error")
def test_zarr_codec_warnings_are_suppressed(tmp_path):
    image, shards = make_random_array((16, 16)), zarr.codecs.ShardingCodec(chunk_shape=(4, 4))
    with pytest.warns(UserWarning, match="partial reads"):
        zarr.create_array(tmp_path / "a", data=image, chunks=(8, 8), serializer=shards)
    assert np.array_equal(read_pixels(tmp_path / "a")[..., 0], image)


@pytest.mark.filterwarnings("error")
def test_empty_filter_list_is_accepted(tmp_path):
    zarr.create_array(tmp_path / "a", data=make_random_array((9, 7)), zarr_format=2)
    metadata_path = tmp_path / "a" / ".zarray"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"filters": []}))
    assert np.array_equal(read_pixels(tmp_path / "a")[..., 0], make_random_array((9, 7)))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64", "uint64"])
def test_every_real_dtype_is_read(tmp_path, dtype):
    image = (make_random_array((9, 7)) % 3).astype(dtype)
    zarr.create_array(tmp_path / "a", data=image, chunks=(4, 4))
    assert np.array_equal(read_pixels(tmp_path / "a")[..., 0], image)


@pytest.mark.parametrize("encoding", ["zstd", "raw big-endian", "shards", "2 blosc", "2 fortran"])
@pytest.mark.parametrize("retained_fraction", [0, 0.6])
def test_truncated_chunk_raises(tmp_path, encoding, retained_fraction):
    write_array(store := tmp_path / "a.zarr", encoding)
    name, content = max(item for item in read_files(store).items() if item[0][-1].isdigit())
    (store / name).write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(InputError, match=r"a\.zarr can't be read as Zarr: .*complete\.$"):
        read_pixels(store)


@pytest.mark.parametrize("encoding", ["zstd", "transposed"])
def test_deleted_store_raises(tmp_path, encoding):
    write_array(tmp_path / "a.zarr", encoding)
    raster = open_raster(tmp_path / "a.zarr")
    shutil.rmtree(tmp_path / "a.zarr")
    with pytest.raises(InputError, match=r"a\.zarr"):
        load_raster(raster)


@pytest.mark.parametrize("content", ["", "{", "[]", '{"zarr_format": 3, "shape": [4, 4]}'])
def test_invalid_metadata_error_names_store(tmp_path, content):
    (tmp_path / "zarr.json").write_text(content)
    with pytest.raises(InputError, match=f"^{tmp_path} can't be read as Zarr"):
        open_raster(tmp_path)


def test_window_read_does_not_load_full_shard(tmp_path):
    # Large enough that the 128 KiB buffer of an open file does not dominate the peak.
    image = make_random_array((4096, 4096))
    zarr.create_array(tmp_path / "a", data=image, chunks=(256, 256), shards=image.shape)
    raster = open_raster(tmp_path / "a")
    next(raster.read([np.s_[0:1, 0:1]]))
    tracemalloc.start()
    (chunk,) = raster.read([np.s_[1024:2048, 1024:2048]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * chunk.values.nbytes


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_levels_have_axes_and_spacing(tmp_path, version):
    levels = write_ome_zarr(store := tmp_path / "a.ome.zarr", version)
    for location, options, level in [
        (store, {}, 0),
        (store, {"level": 2}, 2),
        (store / "s1", {}, 1),
    ]:
        raster = open_raster(location, **options)
        assert (raster.axes, raster.metadata.container) == (("z", "y", "x"), "ome.zarr")
        x = raster.metadata.spacing["x"]
        assert (x.step, x.unit, x.origin) == (0.5 * 2**level, "micrometer", 7)
        assert np.array_equal(load_raster(raster).pixels.values, np.moveaxis(levels[level], 0, -1))
    with pytest.raises(InputError, match="levels 0 to 2, but `level` is 3"):
        open_raster(store, level=3)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_geospatial_dataset_matches_xarray(tmp_path, zarr_format):
    expected = write_geospatial_zarr(tmp_path / "a", zarr_format).transpose(..., "band")
    for location in (tmp_path / "a", tmp_path / "a/light"):
        raster = open_raster(location)
        (values, valid), metadata = load_raster(raster).pixels, raster.metadata
        physical = np.where(valid[..., None], values * metadata.scales + metadata.offsets, np.nan)
        np.testing.assert_array_equal(physical, expected)
        assert (raster.axes, metadata.band_names) == (("time", "y", "x"), ("nir", "red", "green"))
        assert (metadata.geo.epsg, metadata.geo.wkt) == (32633, UTM_CRS.to_wkt())
        assert metadata.geo.transform == (10, 0, 500_000, 0, -10, 4_000_000)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"_FillValue": -9999.0},
        {"dtype": "float32", "_FillValue": 1e20},
        {"dtype": "uint8", "_FillValue": 0},
        {"dtype": "int8", "_FillValue": -1, "_Unsigned": "true"},
    ],
)
def test_nodata_matches_xarray(tmp_path, zarr_format, encoding):
    image = xr.DataArray([[1, np.nan], [200, 3]], dims=("y", "x"), name="a")
    image.encoding = encoding
    image.to_zarr(tmp_path / "a", zarr_format=zarr_format, consolidated=False)
    values, valid = load_raster(open_raster(tmp_path / "a")).pixels
    np.testing.assert_array_equal(np.where(valid, values[..., 0], np.nan), image)


def test_gdal_store_provides_georeference_and_nodata(tmp_path):
    image, transform = (
        make_random_array((1, 9, 12)),
        rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000),
    )
    profile = {"crs": UTM_CRS, "transform": transform, "dtype": "uint8", "nodata": 7}
    with rasterio.open(tmp_path / "a.zarr", "w", "Zarr", 12, 9, 1, **profile) as dataset:
        dataset.write(image)
    metadata = open_raster(tmp_path / "a.zarr").metadata
    assert (metadata.geo.epsg, metadata.geo.transform, metadata.nodata) == (32633, transform[:6], 7)
    assert np.array_equal(read_pixels(tmp_path / "a.zarr")[..., 0], image[0])


def test_ambiguous_store_requires_options(tmp_path):
    group = zarr.create_group(store := tmp_path / "a.zarr")
    group.create_array("x", data=np.arange(4))
    with pytest.raises(InputError, match="contains no image"):
        open_raster(store)
    group.create_array("cube", data=(cube := make_random_array((3, 8, 9))))
    with pytest.raises(InputError, match=r"shape \(3, 8, 9\).*`channel_axis`"):
        open_raster(store)
    well = write_ome_zarr(store / "well")[0]
    with pytest.raises(InputError, match=r"several images.*`variable`: well, cube"):
        open_raster(store)
    with pytest.raises(InputError, match="no image named 'cub'"):
        open_raster(store, variable="cub")
    assert np.array_equal(
        read_pixels(store, variable="cube", channel_axis=0), cube.transpose(1, 2, 0)
    )
    assert np.array_equal(read_pixels(store, variable="well"), np.moveaxis(well, 0, -1))


def write_dataset_with_member(path, member_metadata):
    """Write a Zarr 2 group with `image`, and an array `other` with `member_metadata` overrides."""
    group = zarr.create_group(path, zarr_format=2)
    for name in ("image", "other"):
        group.create_array(name, data=make_random_array((9, 7)))
    metadata_path = path / "other/.zarray"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | member_metadata))


def test_member_of_unsupported_dtype_is_ignored(tmp_path):
    write_dataset_with_member(tmp_path, {"dtype": "|O", "filters": [{"id": "json2"}]})
    assert np.array_equal(read_pixels(tmp_path)[..., 0], make_random_array((9, 7)))


def test_member_with_unknown_codec_requires_variable(tmp_path):
    write_dataset_with_member(tmp_path, {"compressor": {"id": "unknown"}})
    with pytest.raises(InputError, match=r"(?s)member 'other'.*unknown.*`variable`"):
        open_raster(tmp_path)
    values = read_pixels(tmp_path, variable="image")
    assert np.array_equal(values[..., 0], make_random_array((9, 7)))


def test_stale_consolidated_metadata_is_ignored(tmp_path):
    group = zarr.create_group(tmp_path, zarr_format=2)
    group.create_array("image", data=make_random_array((4, 5)))
    zarr.consolidate_metadata(tmp_path)
    group.create_array("image", data=make_random_array((9, 7)), overwrite=True)
    assert open_raster(tmp_path).shape == (9, 7)


def test_arrays_use_fused_codec_pipeline(tmp_path):
    write_array(tmp_path)
    array = open_root(str(tmp_path)).open_array()
    assert type(array.async_array.codec_pipeline).__name__ == "FusedCodecPipeline"


def test_overlapping_reads_restore_zarr_config():
    original_config = copy.deepcopy(zarr.config.config)
    first_read, second_read = contextlib.ExitStack(), contextlib.ExitStack()
    first_read.enter_context(use_read_config())
    second_read.enter_context(use_read_config())
    first_read.close()
    assert zarr.config.get("codec_pipeline.max_workers") == 1
    second_read.close()
    assert zarr.config.config == original_config


@pytest.mark.parametrize("base_directory", [".", "a.zarr"])
def test_zipped_store_is_read(tmp_path, base_directory):
    image = write_array(tmp_path / "a.zarr", "shards")
    root = tmp_path / "a.zarr" if base_directory == "." else tmp_path
    archive = shutil.make_archive(tmp_path / "out/a", "zip", root, base_directory)
    assert np.array_equal(read_pixels(archive), image)


def test_is_zarr_checks_content_without_heavy_imports(tmp_path):
    write_array(tmp_path / "store")
    (tmp_path / "directory.zarr").mkdir()
    (tmp_path / "file.zip").write_text("no archive")
    names = ["store", "store/", "directory.zarr", "file.zip", "absent.zarr"]
    assert [name for name in names if is_zarr(f"{tmp_path}/{name}")] == ["store", "store/"]
    code = (
        "import sys; from kmeans_dask.io.formats.zarr.detection import is_zarr;"
        f"assert is_zarr('{tmp_path}/store');"
        "assert not {'zarr', 'numcodecs', 'fsspec', 'dask'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("encoding", ["shards", "2 blosc"])
def test_s3_read_survives_dropped_connection(tmp_path, s3, encoding):
    image = write_array(tmp_path / "a é.zarr", encoding)
    raster = open_raster(s3.upload_path(tmp_path / "a é.zarr") + "/")
    s3.drop_connection("GET", times=2)
    assert np.array_equal(load_raster(raster).pixels.values, image)
    assert s3.middleware.pending_faults == []


def test_variables_are_listed_across_s3_pages(tmp_path, s3):
    dataset = xr.Dataset({name: (("y", "x"), make_random_array((4, 5))) for name in "abcdefg"})
    dataset.to_zarr(tmp_path / "a.zarr", consolidated=False)
    with pytest.raises(InputError, match="a, b, c, d, e, f, g"):
        open_raster(s3.upload_path(tmp_path / "a.zarr"))
    assert any("continuation-token" in request for request in s3.middleware.requests)


def test_zip_is_read_by_signed_url(tmp_path, s3):
    image = write_array(tmp_path / "a")
    s3.upload_path(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a"))
    assert np.array_equal(read_pixels(s3.create_signed_url("a.zip")), image)


def test_http_store_is_read_without_directory_listing(tmp_path):
    class NoListingHandler(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(404)

    levels, expected = (
        write_ome_zarr(tmp_path / "a.zarr"),
        write_geospatial_zarr(tmp_path / "b.zarr", 2),
    )
    zarr.consolidate_metadata(tmp_path / "b.zarr")
    handler = functools.partial(NoListingHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert np.array_equal(read_pixels(f"{url}/a.zarr"), np.moveaxis(levels[0], 0, -1))
        assert np.array_equal(read_pixels(f"{url}/b.zarr")[:, 2:, :, 0] / 4, expected[:, 0, 2:])
        server.shutdown()


@pytest.mark.parametrize(
    "name", ["absent.zarr", "broken.zarr", "truncated.npy", "truncated.zip", "truncated.png"]
)
def test_errors_omit_credentials(s3, name):
    s3.put_object("broken.zarr/zarr.json", b"{")
    for key, prefix in {
        "truncated.npy": b"\x93NUMPY\1\0",
        "truncated.zip": b"PK",
        "truncated.png": b"\x89PNG",
    }.items():
        s3.put_object(key, prefix)
    for url in (
        f"{s3.endpoint}/{s3.name}/{name}".replace("//", "//ann:hunter2@"),
        f"{s3.endpoint}/{s3.name}/{name}?X-Amz-Signature=hunter2",
        f"s3://KEY:hunter2/a+b@{s3.name}/{name}",
    ):
        with pytest.raises(KMeansDaskError, match=name) as exception_info:
            open_raster(url)
        assert "hunter2" not in str(exception_info.value)


@pytest.mark.filterwarnings("ignore:Found an empty list of filters")
@pytest.mark.parametrize(
    ("store", "array", "band_axis", "axes"),
    [
        ("6001240_labels_v0.5.zarr", "2", 0, "z y x"),
        ("bioformats2raw.zarr", "0/0", 1, "t z y x"),
        ("blobs_image_v05.ome.zarr", "0", 0, "y x"),
        (
            "sic_daily_sample.zarr.zip",
            "sic_daily_sample.zarr/siconc",
            None,
            "time latitude longitude",
        ),
        ("tubhiswt4D_sub.zarr", "0", 1, "t z y x"),
        ("xarray_dataset_3d.zarr", "dataset", None, "time y x"),
        ("xarray_pyramid.zarr", "0/dataset", None, "y x"),
    ],
)
def test_corpus_stores_open_with_default_options(corpus, store, array, band_axis, axes):
    path = corpus / "zarr" / store
    source = zarr.storage.ZipStore(path) if store.endswith(".zip") else path
    stored = zarr.open_array(source, path=array, mode="r")[:]
    expected = stored[..., None] if band_axis is None else np.moveaxis(stored, band_axis, -1)
    raster = open_raster(path)
    assert raster.axes == tuple(axes.split())
    assert np.array_equal(load_raster(raster).pixels.values, expected, equal_nan=True)
