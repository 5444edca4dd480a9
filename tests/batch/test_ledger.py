import json
import math
import os
import signal
import subprocess
import sys

import pytest

from kmeans_dask.batch.state import journal
from kmeans_dask.batch.state.fingerprint import compute_settings_fingerprint
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.errors import InputError, OutputError
from kmeans_dask.settings import Settings
from tests.batch.helpers import (
    OUTPUT_BYTES,
    PNG_BYTES,
    create_files,
    find_input_names,
    list_files,
    make_done_record,
    open_ledger,
    run_stub_job,
)

NAMES = ["a.jpg", "caf\udce9\n.jpg", "sub/c.jpg"]


@pytest.fixture
def input_directory(tmp_path):
    return create_files(tmp_path / "in", *NAMES)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out"


def test_only_changed_inputs_are_processed_again(input_directory, output_path):
    assert run_stub_job(input_directory, output_path) == NAMES
    assert (
        run_stub_job(
            input_directory, output_path, workers=1, chunk_size=64, report=True, n_clusters=16
        )
        == []
    )
    os.utime(input_directory / NAMES[1], ns=(0, 1))
    create_files(input_directory, "a.jpg", content=PNG_BYTES[::-1])
    (output_path / "sub/c.png").unlink()
    create_files(input_directory, "new.jpg")
    assert run_stub_job(input_directory, output_path) == ["a.jpg", "new.jpg", "sub/c.jpg"]
    assert run_stub_job(input_directory, output_path) == []


def test_empty_output_is_rewritten_but_modified_output_is_preserved(input_directory, output_path):
    run_stub_job(input_directory, output_path)
    (output_path / "a.png").write_bytes(b"")
    assert run_stub_job(input_directory, output_path) == ["a.jpg"]
    (output_path / "a.png").write_bytes(b"retouched by its owner")
    with pytest.raises(OutputError, match="or it was modified since"):
        run_stub_job(input_directory, output_path)


def test_moved_input_and_output_directories_are_recognized(input_directory, output_path, tmp_path):
    run_stub_job(input_directory, output_path)
    assert (
        run_stub_job(
            input_directory.rename(tmp_path / "in2"), output_path.rename(tmp_path / "out2")
        )
        == []
    )


def test_changed_settings_need_overwrite_and_all_inputs(input_directory, output_path):
    run_stub_job(input_directory, output_path)
    with pytest.raises(OutputError, match="n_clusters was 16, now 8"):
        run_stub_job(input_directory, output_path, n_clusters=8)
    (input_directory / NAMES[1]).unlink()
    with pytest.raises(OutputError, match="1 output without an input"):
        run_stub_job(input_directory, output_path, format="tif", overwrite=True)
    (output_path / "caf\udce9\n.png").unlink()
    assert len(run_stub_job(input_directory, output_path, format="tif", overwrite=True)) == 2
    assert run_stub_job(input_directory, output_path, format="tif") == []


def test_file_output_belongs_to_one_input(input_directory, tmp_path):
    output_path = tmp_path / "out.png"
    assert [
        run_stub_job(input_directory / "a.jpg", output_path, is_file_output=True) for _ in range(2)
    ] == [["a.jpg"], []]
    with pytest.raises(OutputError, match="`overwrite=True`"):
        run_stub_job(input_directory / "sub/c.jpg", output_path, is_file_output=True)
    run_stub_job(input_directory / "sub/c.jpg", output_path, is_file_output=True, overwrite=True)
    with pytest.raises(OutputError, match="`overwrite=True`"):
        run_stub_job(input_directory / "a.jpg", output_path, is_file_output=True)
    output_path.unlink()
    assert run_stub_job(
        input_directory / "a.jpg", output_path, is_file_output=True, n_clusters=3
    ) == ["a.jpg"]


def test_palette_fingerprint_depends_only_on_content(tmp_path):
    create_files(create_files(tmp_path, "a.json", "b.json"), "c.json", content=b"other")
    a, b, c = (
        compute_settings_fingerprint("quantize", Settings(palette=f"{tmp_path}/{name}.json"))
        for name in "abc"
    )
    assert a == b != c


def test_records_are_the_latest_and_in_input_order(input_directory, output_path):
    with open_ledger(input_directory, output_path) as ledger:
        a, b, c = ledger.inputs
        expected = [
            make_done_record(a, f"{output_path}/a.png", mse=0.0, psnr=math.inf, sse=1e300),
            InputRecord(
                input=b.location,
                status="failed",
                fingerprint=b.fingerprint,
                cause=f"{b.location} is truncated.",
            ),
            InputRecord(input=c.location, status="larger", fingerprint=c.fingerprint),
        ]
        ledger.add_record(InputRecord(input=a.location, status="failed", fingerprint=a.fingerprint))
        for record in reversed(expected):
            ledger.add_record(record)
        assert list(ledger.iter_records()) == expected
    reopened_ledger = open_ledger(
        input_directory, create_files(output_path, "a.png", content=OUTPUT_BYTES)
    )
    assert list(reopened_ledger.iter_records()) == expected
    assert list(map(reopened_ledger.is_finished, reopened_ledger.inputs)) == [True, False, True]


def test_truncated_journal_preserves_its_complete_lines(input_directory, output_path):
    run_stub_job(input_directory, output_path)
    (segment,) = (output_path / ".kmeans-dask/journal").iterdir()
    content = segment.read_bytes()
    for length in range(0, len(content), 7):
        segment.write_bytes(content[:length] + b"\0\0")
        lines = content[:length].split(b"\n")[:-1]
        ledger = open_ledger(input_directory, output_path)
        assert sum(map(ledger.is_finished, ledger.inputs)) == sum(
            b'"done"' in line for line in lines
        )
    segment.write_bytes(content[:-20])
    assert [
        run_stub_job(input_directory, output_path),
        run_stub_job(input_directory, output_path),
    ] == [NAMES[-1:], []]


def test_unrelated_files_in_the_journal_directory_are_ignored(input_directory, output_path):
    run_stub_job(input_directory, output_path)
    create_files(
        output_path / ".kmeans-dask/journal", "00000001 (conflicted copy).jsonl", "._00000001.jsonl"
    )
    assert run_stub_job(create_files(input_directory, "new.jpg"), output_path) == ["new.jpg"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"version": 3}), "has format version 3"),
        ('{"vers', "damaged"),
        ("[]", "damaged"),
    ],
)
def test_unreadable_state_is_rejected_without_overwrite(
    input_directory, output_path, content, message
):
    run_stub_job(input_directory, output_path)
    (output_path / ".kmeans-dask/state.json").write_text(content)
    with pytest.raises(OutputError, match=message):
        run_stub_job(input_directory, output_path)
    assert [
        run_stub_job(input_directory, output_path, overwrite=True),
        run_stub_job(input_directory, output_path),
    ] == [NAMES, []]


def test_blobs_are_invalidated_by_changed_settings(input_directory, output_path):
    with open_ledger(input_directory, output_path) as ledger:
        ledger.blob_store.save("palette", b"p")
        ledger.blob_store.save("checkpoint", b"c")
        ledger.blob_store.drop("checkpoint")
    assert [
        open_ledger(input_directory, output_path).blob_store.load(name)
        for name in ("palette", "checkpoint")
    ] == [
        b"p",
        None,
    ]
    with open_ledger(input_directory, output_path, seed=1) as ledger:
        assert ledger.blob_store.load("palette") is None
        ledger.blob_store.save("checkpoint", b"c")
        assert ledger.blob_store.load("palette") is None


def test_failed_run_without_outputs_leaves_no_state(input_directory, output_path):
    ledger = open_ledger(input_directory, output_path)
    assert not output_path.exists()
    ledger.record_write_intents([(ledger.inputs[0], f"{output_path}/a")])
    with pytest.raises(InputError), ledger:
        raise InputError("truncated")
    assert not any(path.is_file() for path in output_path.rglob("*"))


def test_full_disk_is_reported_and_no_line_is_lost(tmp_path):
    writer = journal.JournalWriter(str(tmp_path), "header")
    (tmp_path / "00000001.jsonl").symlink_to("/dev/full" if sys.platform == "linux" else "/")
    with pytest.raises(OutputError, match="Free disk space"):  # noqa: PT012
        writer.append([b"1\n", b"2\n"])
        writer.flush()
    writer.append([b"3\n"])
    writer.close()
    assert (tmp_path / "00000002.jsonl").read_text().split() == ['"header"', "1", "2", "3"]


KILLED_RUN_SCRIPT = """
import os, sys, time
from kmeans_dask.batch.state.journal import list_segments
from kmeans_dask.io import storage
from tests.batch.helpers import OUTPUT_BYTES, make_done_record, open_ledger

input_directory, output = sys.argv[1:]
ledger = open_ledger(input_directory, output)
names = map(ledger.inputs.get_relative_path, ledger.inputs.locations)
stems = [f"{output}/{name[:-4]}" for name in names]
ledger.record_write_intents(zip(ledger.inputs, stems))
for stem in stems[:2]:
    storage.write_bytes(stem + ".png", OUTPUT_BYTES)
ledger.add_record(make_done_record(ledger.inputs[0], stems[0] + ".png"))
[segment] = list_segments(ledger.output.state_directory + "/journal")
while b"done" not in storage.read_bytes(segment):
    time.sleep(0.05)
with storage.open_atomic(stems[2] + ".png"):
    os.kill(os.getpid(), 9)
"""


def test_killed_run_resumes_and_its_temporary_files_are_removed(input_directory):
    output_path = create_files(
        input_directory / "out", unrelated_file := "sub/.other.png.0123456789ab.tmp"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", KILLED_RUN_SCRIPT, input_directory, output_path]
    assert subprocess.run(command, env=environment).returncode == -signal.SIGKILL
    assert len(list_files(output_path)) == 4
    assert find_input_names(*input_directory.rglob("*.*g"), exclude=output_path) == NAMES
    assert run_stub_job(input_directory, output_path) == NAMES[1:]
    assert list_files(output_path) == ["a.png", "caf\udce9\n.png", unrelated_file, "sub/c.png"]


def test_temporary_file_of_a_killed_worker_is_removed_on_exit(input_directory, output_path):
    with open_ledger(input_directory, output_path) as ledger:
        ledger.record_write_intents([(ledger.inputs[0], f"{output_path}/a")])
        create_files(output_path, ".a.png.0123456789ab.tmp", "a.png", content=OUTPUT_BYTES)
        ledger.add_record(make_done_record(ledger.inputs[0], f"{output_path}/a.png"))
    assert list_files(output_path) == ["a.png"]


def test_job_resumes_on_s3(s3, monkeypatch):
    monkeypatch.setattr(journal, "MAX_OBJECT_BYTES", 100)
    for name in "abc":
        s3.put_object(f"in/{name}.jpg", PNG_BYTES)
    input_directory, output_path = f"{s3.url}/in", f"{s3.url}/in/out"
    assert run_stub_job(input_directory, output_path) == ["a.jpg", "b.jpg", "c.jpg"]
    assert len(s3.list_keys("in/out/.kmeans-dask/journal")) > 1
    s3.client.delete_object(Bucket=s3.name, Key="in/out/b.png")
    assert [
        run_stub_job(input_directory, output_path),
        run_stub_job(input_directory, output_path),
    ] == [["b.jpg"], []]


def test_state_contains_no_credentials_of_a_signed_url(s3, output_path):
    for name in "ab":
        s3.put_object(f"{name}.jpg", PNG_BYTES)
    run_stub_job([s3.create_signed_url(f"{name}.jpg") for name in "ab"], output_path)
    assert list_files(output_path) == ["a.png", "b.png"]
    stored = b"".join(path.read_bytes() for path in output_path.rglob("*") if path.is_file())
    assert b"a.jpg" in stored
    assert b"dummy-key-id" not in stored
