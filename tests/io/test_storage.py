import os
import subprocess
import sys

import numpy as np
import pytest

from kmeans_dask.errors import KMeansDaskError
from kmeans_dask.io import storage

RANDOM_BYTES = np.random.default_rng(0).bytes(700_000)


@pytest.fixture(params=["path", "file", "s3"])
def directory(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").url + "/top"
    return ("file://" if request.param == "file" else "") + f"{tmp_path}/top"


@pytest.fixture
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(storage.errors, "RETRY_DELAYS_SECONDS", (0, 0, 0))


@pytest.mark.parametrize("name", ["a/b.bin", "été 1/50% [x]*+#.bin"])
def test_files_are_written_read_listed_and_removed(directory, name):
    storage.write_bytes(f"{directory}/{name}", RANDOM_BYTES)
    storage.write_bytes(f"{directory}-sibling/other", b"kept")
    assert storage.read_bytes(f"{directory}/{name}") == RANDOM_BYTES
    with storage.open_binary(f"{directory}/{name}") as file:
        file.seek(600_000)
        assert file.read(9) == RANDOM_BYTES[600_000:600_009]
    assert storage.list_files(directory) == [name]
    assert (
        storage.get_total_size(directory)
        == storage.get_total_size(f"{directory}/{name}")
        == len(RANDOM_BYTES)
    )
    storage.remove_path(directory)
    assert not storage.exists(f"{directory}/{name}")
    assert storage.list_files(directory) == []
    assert storage.read_bytes(f"{directory}-sibling/other") == b"kept"


def test_names_are_not_expanded_as_globs(directory):
    for name in ("a1", "a[1]", "a*"):
        with storage.open_atomic(f"{directory}/{name}") as file:
            file.write(name.encode())
    assert storage.read_bytes(f"{directory}/a[1]") == b"a[1]"
    storage.remove_path(f"{directory}/a[1]")
    storage.remove_files(directory, ["a*"])
    assert storage.list_files(directory) == ["a1"]


def test_failed_write_keeps_old_file_and_removes_temporary_file(directory):
    def interrupt_write():
        with storage.open_atomic(f"{directory}/result") as file:
            file.write(RANDOM_BYTES)
            raise KeyboardInterrupt

    storage.write_bytes(f"{directory}/result", b"old")
    with pytest.raises(KeyboardInterrupt):
        interrupt_write()
    assert storage.read_bytes(f"{directory}/result") == b"old"
    assert storage.list_files(directory) == ["result"]


def test_removing_a_link_keeps_its_target(tmp_path):
    storage.write_bytes(f"{tmp_path}/photos/a", b"kept")
    (tmp_path / "link").symlink_to(tmp_path / "photos")
    storage.remove_path(f"{tmp_path}/link")
    assert os.listdir(tmp_path) == ["photos"]
    assert (tmp_path / "photos/a").read_bytes() == b"kept"


def test_percent_encoded_file_url_is_decoded(tmp_path):
    (path := tmp_path / "é 1.bin").write_bytes(b"x")
    assert storage.read_bytes(path.as_uri()) == b"x"


def test_s3_listing_is_paginated_and_not_cached(s3):
    names = [f"{index % 2}/{index:02}" for index in range(12)]
    assert storage.list_files(f"{s3.url}/top") == []
    for name in names:
        s3.put_object(f"top/{name}", b"abc")
    assert sorted(storage.list_files(f"{s3.url}/top")) == sorted(names)
    assert sum("continuation-token" in request for request in s3.middleware.requests) == 2
    assert storage.get_total_size(f"{s3.url}/top") == 36
    storage.remove_path(f"{s3.url}/top")
    assert s3.list_keys() == []


def test_dropped_connection_is_retried(s3, no_retry_delay):
    url = f"{s3.url}/noise"
    s3.drop_connection("PUT", "noise")
    storage.write_bytes(url, RANDOM_BYTES)
    assert s3.get_object("noise") == RANDOM_BYTES
    for location in (url, s3.create_signed_url("noise")):
        s3.drop_connection("GET", "noise")
        assert storage.read_bytes(location) == RANDOM_BYTES
        with storage.cache_remote_files(), storage.open_binary(location) as file:
            s3.drop_connection("GET", "noise")
            assert file.read() == RANDOM_BYTES
    s3.drop_connection("GET", "list-type")
    assert storage.list_files(s3.url) == ["noise"]
    assert s3.middleware.pending_faults == []


def test_exhausted_retries_raise(s3, no_retry_delay):
    s3.put_object("noise", RANDOM_BYTES)
    s3.drop_connection("GET", "noise", times=100)
    with pytest.raises(Exception, match="payload is not completed"):
        storage.read_bytes(s3.create_signed_url("noise"))


def test_missing_object_is_not_retried(s3):
    with pytest.raises(FileNotFoundError):
        storage.read_bytes(f"{s3.url}/absent")
    assert len(s3.middleware.requests) == 1


def test_subprocess_writes_to_the_same_bucket(s3):
    code = f"from kmeans_dask.io import storage; storage.write_bytes('{s3.url}/a', b'child')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert s3.get_object("a") == b"child"


def test_unknown_scheme_error_omits_password():
    with pytest.raises(KMeansDaskError, match=r"^nosuch://host/a needs a driver") as exception_info:
        storage.read_bytes("nosuch://ann:hunter2@host/a")
    assert "hunter2" not in str(exception_info.value)


def test_recursive_s3_listing_matches_directory_listings(s3):
    for key in ("top/", "top/a", "top/sub/", "top/sub/b", "top-sibling/c"):
        s3.put_object(key, b"" if key.endswith("/") else key.encode())
    top = f"{s3.url}/top"
    entries = [*storage.list_directory(top), *storage.list_directory(f"{top}/sub")]
    expected = sorted(info for info in entries if not info.is_directory)
    assert [info.location for info in expected] == [f"{top}/a", f"{top}/sub/b"]
    assert sorted(storage.walk_files(top)) == expected


def test_only_walk_files_follows_directory_links(tmp_path):
    storage.write_bytes(f"{tmp_path}/target/a", b"12")
    storage.write_bytes(f"{tmp_path}/top/b", b"345")
    (tmp_path / "top/link").symlink_to(tmp_path / "target")
    (tmp_path / "target/cycle").symlink_to(tmp_path / "target")
    assert storage.list_files(f"{tmp_path}/top") == ["b"]
    assert sorted(info.name for info in storage.walk_files(f"{tmp_path}/top")) == ["a", "b"]
    assert storage.get_total_size(f"{tmp_path}/top") == 5


def test_temporary_files_are_removed_only_for_given_targets(tmp_path):
    targets = [f"{tmp_path}/{'a' * 80}.png", f"{tmp_path}/b.png"]
    code = (
        "import os, sys; from kmeans_dask.io import storage;"
        "writes = [storage.open_atomic(target) for target in sys.argv[1:]];"
        "files = [write.__enter__() for write in writes]; os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, *targets], check=True)
    assert len(os.listdir(tmp_path)) == 2
    storage.remove_temporary_files([str(tmp_path)], targets[:1])
    (remaining_name,) = os.listdir(tmp_path)
    assert remaining_name.startswith(".b.png.")
