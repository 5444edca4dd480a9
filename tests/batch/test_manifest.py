import csv
import hashlib
import math
import shutil
import subprocess

import pytest

from kmeans_dask.batch.reports.manifest import ManifestRow, compute_sha256, write_manifest
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.errors import OutputError
from tests.batch.helpers import PNG_BYTES, create_files, create_store


def write_and_read_manifest(path, *records):
    write_manifest(str(path), map(ManifestRow, records))
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_row_contains_all_record_fields(tmp_path):
    fields = {
        **{"input": "/é.jpg", "status": "done", "output": "/é.png", "sha256": "ab"},
        **{"pixels": 6, "valid_pixels": 5, "k": 4, "n_iter": 3, "bytes_in": 2, "bytes_out": 1},
        **{"sse": 0.0, "mse": 1 / 3, "psnr": math.inf, "seconds": 0.25},
    }
    (row,) = write_and_read_manifest(tmp_path / "m.csv", InputRecord(fingerprint=9, **fields))
    assert row == {name: str(value) for name, value in fields.items()} | dict.fromkeys(
        ["cause", "output_status", "warnings"], ""
    )
    identity_fields = {"fingerprint", "mtime_fingerprint", "input_digest"}
    other_fields = {"counts", "classes", "image_statistics", "stack_files", "mask_file"}
    assert (
        set(row) - {"output_status"}
        == set(InputRecord.__struct_fields__) - identity_fields - other_fields
    )


@pytest.mark.parametrize(
    ("name", "expected_cell"),
    [
        *((name, f"'{name}") for name in ("=1+1.png", "+1.png", "-1.png", "@a.png", " =1.png")),
        ('/a,"b";c.png', '/a,"b";c.png'),
        ("\t=1\r\n=2.png", r"\t=1\r\n=2.png"),
        ("/caf\udce9.png", r"/caf\xe9.png"),
        ("ftp://me:secret@127.0.0.1/a.png", "ftp://127.0.0.1/a.png"),
    ],
)
def test_paths_are_escaped_and_redacted(tmp_path, name, expected_cell):
    record = InputRecord(input=name, status="failed", fingerprint=0, output=name, cause=name)
    (row,) = write_and_read_manifest(tmp_path / "m.csv", record)
    assert row["input"] == row["output"] == row["cause"] == expected_cell
    assert len((tmp_path / "m.csv").read_bytes().splitlines()) == 2


def test_unwritable_manifest_raises_output_error(tmp_path):
    with pytest.raises(OutputError, match=r"Cannot write .*m\.csv"):
        write_manifest(f"{create_files(tmp_path, 'file')}/file/m.csv", [])


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="requires GNU coreutils")
def test_store_digest_matches_documented_command(tmp_path):
    store = create_files(
        create_store(tmp_path / "a.zarr"), ".zattrs", "c/10/0", "C d", content=b"x"
    )
    command = compute_sha256.__doc__.split("`")[1]
    assert (
        compute_sha256(str(store))
        == subprocess.check_output(command, shell=True, cwd=store, text=True)[:64]
    )


def test_s3_digests_match_local_digests(tmp_path, s3):
    store, file = create_store(tmp_path / "a.zarr"), create_files(tmp_path, "a.png") / "a.png"
    assert compute_sha256(s3.upload_path(store)) == compute_sha256(str(store))
    assert (
        compute_sha256(s3.upload_path(file))
        == compute_sha256(str(file))
        == hashlib.sha256(PNG_BYTES).hexdigest()
    )
