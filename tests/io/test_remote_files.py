"""Inputs and outputs on HTTP, S3 and SFTP servers, all on loopback."""

import errno
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
import s3fs
import tifffile
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.io import storage
from tests.io.rasters import make_noise

LEVELS = make_noise((400, 500), "uint8", 3)
CONTENT = make_noise(700_000, "uint8", 255).tobytes()
DRIVERS = {
    "tif": ("COG", {"blocksize": 128, "compress": "none"}),
    "jp2": ("JP2OpenJPEG", {"reversible": "yes", "quality": 100}),
    "bsq": ("ENVI", {}),
}


@pytest.fixture(autouse=True)
def _prepare_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(storage.errors, "RETRY_DELAYS_SECONDS", (0, 0, 0))


def encode_png():
    Image.fromarray(LEVELS).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def write_scene(path):
    driver, options = DRIVERS[path.suffix[1:]]
    grid = ("EPSG:32633", rasterio.Affine(10, 0, 0, 0, -10, 6000))
    with rasterio.open(path, "w", driver, 500, 400, 1, *grid, "uint16", **options) as dataset:
        dataset.write(LEVELS.astype("uint16") * 999, 1)


def check_segmentation(url, **options):
    kd.segment(url, "out.tif", 4, **options)
    assert_array_equal(tifffile.imread("out.tif"), LEVELS + 1)


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("max_cache_bytes", [1, 2**30])
def test_concurrent_random_reads_match_the_file(
    web_server, monkeypatch, supports_ranges, max_cache_bytes
):
    monkeypatch.setattr(storage.cache, "_MAX_CACHE_BYTES", max_cache_bytes)
    web_server.supports_ranges = supports_ranges
    (web_server.root / "a.bin").write_bytes(CONTENT)

    def check_reads(seed):
        with storage.open_binary(f"{web_server.url}/a.bin") as file:
            for start, length in (
                np.random.default_rng(seed).integers(750_000, size=(9, 2)).tolist()
            ):
                file.seek(start)
                assert file.read(length // 5) == CONTENT[start : start + length // 5]

    with storage.cache_remote_files(), ThreadPoolExecutor(4) as pool:
        list(pool.map(check_reads, range(4)))
    if supports_ranges and max_cache_bytes > len(CONTENT):
        assert web_server.sent_bytes <= len(CONTENT) + 4


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_changed_file_is_not_served_from_the_cache(web_server, supports_ranges):
    web_server.supports_ranges = supports_ranges
    for content in b"first", b"other", b"":
        (web_server.root / "a.bin").write_bytes(content)
        assert storage.read_bytes(f"{web_server.url}/a.bin") == content


@pytest.mark.parametrize("suffix", ["tif", "jp2"])
def test_job_fetches_each_byte_once_and_probes_few_sidecars(web_server, suffix):
    write_scene(path := web_server.root / f"a.{suffix}")
    check_segmentation(f"{web_server.url}/a.{suffix}", chunk_size=128)
    assert web_server.sent_bytes <= path.stat().st_size + len(web_server.responses)
    assert web_server.missing_count <= 8


@pytest.mark.parametrize("suffix", DRIVERS)
def test_server_without_ranges(web_server, suffix):
    web_server.supports_ranges = False
    write_scene(web_server.root / f"a.{suffix}")
    check_segmentation(f"{web_server.url}/a.{suffix}")


@pytest.mark.parametrize("suffix", ["tif", "jp2"])
def test_signed_url_is_sent_as_given(web_server, suffix):
    write_scene(web_server.root / f"a (1)~.{suffix}")
    target = f"/a%20%281%29%7e.{suffix}?scope=a%2Fb::c&signature=x%2By%3D"
    web_server.get_error_status = lambda actual, _: None if actual == target else 403
    check_segmentation(web_server.url + target)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_transient_status_is_retried_and_then_fails(web_server, status):
    statuses = [status] * 3
    web_server.get_error_status = lambda *_: statuses.pop() if statuses else None
    (web_server.root / "a.bin").write_bytes(b"content")
    url = f"{web_server.url}/a.bin?signature=secret"
    assert storage.read_bytes(url) == b"content"
    web_server.get_error_status = lambda *_: status
    for function in storage.exists, storage.stat_path, storage.open_binary, kd.fit:
        with pytest.raises(kd.InputError, match=f"HTTP {status}") as exc_info:
            function(url)
        assert "secret" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("name", "failing_name"), [("a.tif", "a.tfw"), ("a.jp2", "a.j2w"), ("a.bsq", "a.hdr")]
)
def test_unavailable_sidecar_fails_the_input(web_server, name, failing_name):
    write_scene(web_server.root / name)
    web_server.get_error_status = lambda target, _: 503 * target.endswith(failing_name)
    with pytest.raises(kd.InputError, match=rf"{failing_name} .*HTTP 503"):
        kd.fit(f"{web_server.url}/{name}")


def test_failed_read_of_a_raw_file_is_not_filled_with_zeros(web_server):
    write_scene(web_server.root / "a.bsq")
    web_server.get_error_status = lambda _, headers: 503 * ("bytes=0-" not in headers["Range"])
    with pytest.raises(kd.InputError, match="HTTP 503"):
        kd.fit(f"{web_server.url}/a.bsq")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("missing_status", [403, 404])
def test_zarr_on_a_server_without_listings(web_server, zarr_format, missing_status):
    web_server.missing_status = missing_status
    options = {"chunks": (200, 250), "zarr_format": zarr_format, "fill_value": 99}
    zarr.create_array(web_server.root / "a.zarr", data=LEVELS, **options)
    check_segmentation(f"{web_server.url}/a.zarr")


def test_every_odd_s3_key_is_processed(s3):
    keys = ["a::b.png", "c//d.png", "/e.png", "f///g/h.png", "i?#[1]* %20.png"]
    for key in keys:
        s3.put_object(f"in/{key}", encode_png())
    summary = kd.quantize(f"{s3.url}/in", "out", 4, per_image=True)
    assert (summary.done, summary.failures) == (len(keys), {})
    assert sorted(storage.walk_files(f"{s3.url}/in"))[0].location == f"{s3.url}/in//e.png"


def test_public_bucket_needs_no_credentials(s3, monkeypatch):
    s3.client.put_object(Bucket=s3.name, Key="a.bin", Body=b"content", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    with pytest.raises(kd.KMeansDaskError, match="AWS_NO_SIGN_REQUEST=YES"):
        kd.fit(f"{s3.url}/a.bin")
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    assert storage.read_bytes(f"{s3.url}/a.bin") == b"content"


def test_exclusive_creation_without_conditional_writes(s3, monkeypatch):
    call_s3 = s3fs.S3FileSystem._call_s3

    async def reject_conditions(self, *arguments, **keywords):
        if "IfNoneMatch" in keywords:
            raise OSError(errno.ENOSYS, "not implemented")
        return await call_s3(self, *arguments, **keywords)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", reject_conditions)
    monkeypatch.setattr(storage.atomic, "_CONCURRENT_WRITE_SECONDS", 0)
    storage.create_exclusive_file(f"{s3.url}/lock", b"first")
    with pytest.raises(FileExistsError):
        storage.create_exclusive_file(f"{s3.url}/lock", b"second")
    assert s3.get_object("lock") == b"first"


def test_sftp_creates_a_file_exclusively(sftp_url):
    storage.create_exclusive_file(f"{sftp_url}/a/b?#.lock", b"first")
    with pytest.raises(FileExistsError):
        storage.create_exclusive_file(f"{sftp_url}/a/b?#.lock", b"second")
    assert storage.list_files(sftp_url) == ["a/b?#.lock"]
    assert storage.read_bytes(f"{sftp_url}/a/b?#.lock") == b"first"


def test_sftp_reconnects_and_deletes_literal_names(sftp_url):
    for name in "a[1]/b/c", "a1/d":
        storage.write_bytes(f"{sftp_url}/{name}", b"content")
    storage.get_filesystem(sftp_url)[0].client.close()
    storage.remove_path(f"{sftp_url}/a[1]")
    assert storage.list_files(sftp_url) == ["a1/d"]


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["tif", "zarr"])
def test_sftp_inputs_and_outputs(sftp_url, tmp_path, output_format):
    (directory := tmp_path / "sftp/in").mkdir()
    (directory / "a.png").write_bytes(encode_png())
    write_scene(directory / "b.jp2")
    options = {"per_image": True, "format": output_format, "chunk_size": 256}
    assert kd.segment(f"{sftp_url}/in", f"{sftp_url}/out", 4, **options).done == 2
    assert kd.segment(f"{sftp_url}/in", f"{sftp_url}/out", 4, **options).skipped == 2
    assert kd.segment(f"{sftp_url}/in", f"{sftp_url}/out", 4, overwrite=True, **options).done == 2
    if output_format == "zarr":
        check_segmentation(f"{sftp_url}/out/b.zarr")
    else:
        assert_array_equal(tifffile.imread(tmp_path / "sftp/out/b.tif"), LEVELS + 1)
