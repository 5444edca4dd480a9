"""Identity, freshness, replacement, transient faults and durability of job state."""

import hashlib
import http.server
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.batch.image_processor import ImageProcessor
from kmeans_dask.batch.inputs.discovery import find_inputs
from kmeans_dask.batch.state import journal
from kmeans_dask.batch.state.job_state import JobState
from kmeans_dask.batch.state.lock import RunLock
from kmeans_dask.batch.state.paths import DirectoryOutput
from kmeans_dask.batch.state.records import get_input_key
from kmeans_dask.engine.sources import SourceReader
from kmeans_dask.errors import JobStopped
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.settings import Settings
from tests.jobs.harness import get_done_and_skipped, read_output_files


def write_noise(path, low=0, size=24):
    """Write a picture with levels from `low`, whose date and BMP size never differ."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(low).integers(low, low + 50, (size, size, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    os.utime(path, (1e9, 1e9))


def read_mean(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB")).mean()


def run_job(inputs="in", output="out", **options):
    return get_done_and_skipped(kd.quantize(inputs, output, **options))


@pytest.fixture(autouse=True)
def create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_noise("in/a.bmp", 0)
    write_noise("in/sub/b.bmp", 200)


@pytest.fixture
def file_server():
    """Serve the working directory as `python -m http.server` does, and yield the URL."""
    handler = http.server.SimpleHTTPRequestHandler
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_subset_keeps_the_root_and_a_wider_root_is_refused():
    run_job()
    write_noise("in/sub/c.bmp", 100)
    assert run_job("in/sub") == (1, 1)
    assert sorted(read_output_files(Path("out"))) == ["a.png", "sub/b.png", "sub/c.png"]
    write_noise("other/d.bmp")
    with pytest.raises(kd.OutputError, match="mirrors"):
        run_job(["in", "other"])


def test_root_of_a_glob_is_its_fixed_prefix():
    run_job("in/*/*.bmp")
    assert list(read_output_files(Path("out"))) == ["sub/b.png"]


def test_copy_is_the_same_input_only_with_the_same_content():
    run_job()
    expected = read_output_files(Path("out"))
    shutil.copytree("in", "copy", copy_function=shutil.copyfile)
    assert run_job("copy/a.bmp") == (0, 1)
    write_noise("copy/sub/b.bmp", 100)
    with pytest.raises(kd.OutputError, match="content differs"):
        run_job("copy", overwrite=True)
    assert read_output_files(Path("out")) == expected
    assert run_job() == (0, 2)


def test_root_that_is_copied_with_its_output_can_be_edited():
    run_job()
    for name in ("in", "out"):
        shutil.copytree(name, f"copy/{name}", copy_function=shutil.copyfile)
    write_noise("copy/in/a.bmp", 100)
    assert run_job("copy/in", "copy/out") == (1, 1)


def test_renamed_root_is_stored_by_a_run_that_writes_nothing():
    run_job()
    os.rename("in", "moved")
    assert run_job("moved") == (0, 2)
    assert kd.verify("out").exit_status == 0


def test_invalid_option_on_a_renamed_root_makes_no_result_stale():
    run_job()
    os.rename("in", "moved")
    with pytest.raises(kd.InputError):
        run_job("moved", bands=[7], overwrite=True)
    assert run_job("moved") == (0, 2)


def test_ledger_without_its_header_is_refused():
    run_job()
    os.remove("out/.kmeans-dask/state.json")
    write_noise("in/c.bmp", 100)
    with pytest.raises(kd.OutputError, match=r"state\.json is damaged"):
        run_job("in/c.bmp")
    assert run_job(overwrite=True) == (3, 0)


def test_content_decides_if_size_and_date_are_equal():
    run_job(per_image=True)
    os.chmod("in/a.bmp", 0o600)
    assert run_job(per_image=True) == (0, 2)
    for source, target in ("in/a.bmp", "x"), ("in/sub/b.bmp", "in/a.bmp"), ("x", "in/sub/b.bmp"):
        os.rename(source, target)
    assert run_job(per_image=True) == (2, 0)
    assert read_mean("out/a.png") > 200


def test_query_selects_an_input_but_a_signature_does_not():
    queries = ["id=1", "id=1&X-Amz-Signature=a", "id=1&se=2030&sig=b", "id=2", "id=1&se=2030"]
    keys = [get_input_key(f"https://user:secret@host/image?{query}") for query in queries]
    assert [keys.index(key) for key in keys] == [0, 0, 0, 3, 4]
    assert not any("secret" in key or "id=" in key for key in keys)


def test_corrected_world_file_on_s3_is_applied(s3):
    write_noise("map.tif")
    url = s3.put_object("in/map.tif", Path("map.tif").read_bytes())
    for easting in (1005, 2005):
        s3.put_object("in/map.tfw", f"10\n0\n0\n-10\n{easting}\n5\n".encode())
        assert run_job(url, "out.tif") == (1, 0)
        assert run_job(url, "out.tif") == (0, 1)


@pytest.mark.parametrize("is_vrt_remote", [False, True])
def test_changed_remote_source_of_a_vrt_is_applied(file_server, is_vrt_remote):
    source = "source.tif" if is_vrt_remote else f"/vsicurl/{file_server}/source.tif"
    Path("mosaic.vrt").write_text(
        '<VRTDataset rasterXSize="8" rasterYSize="8"><VRTRasterBand dataType="Byte" band="1">'
        f'<SimpleSource><SourceFilename relativeToVRT="{is_vrt_remote:d}">{source}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    vrt, fingerprints = f"{file_server}/" * is_vrt_remote + "mosaic.vrt", []
    for timestamp in 1e9, 1e9, 2e9:
        tifffile.imwrite("source.tif", np.zeros((8, 8), np.uint8))
        os.utime("source.tif", (timestamp, timestamp))
        fingerprints.append((input_file := find_inputs([vrt])[0]).fingerprint)
    assert input_file.dependencies == (f"{file_server}/source.tif",)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_store_on_a_server_with_directory_pages_is_never_taken_as_unchanged(file_server):
    for value in 10, 200:
        zarr.create_array("s.zarr", data=np.full((8, 8), value, np.uint8), overwrite=True)
        assert run_job(f"{file_server}/s.zarr", "out.png") == (1, 0)
        assert read_mean("out.png") == value


def test_corrected_envi_header_is_applied():
    np.arange(24, dtype=np.uint8).tofile("scene.dat")
    for shape in (4, 6), (6, 4):
        fields = f"lines = {shape[0]}\nsamples = {shape[1]}\nbands = 1\ndata type = 1\n"
        Path("scene.hdr").write_text(f"ENVI\n{fields}interleave = bsq\nbyte order = 0\n")
        assert run_job("scene.dat", "out.tif") == (1, 0)
        assert tifffile.imread("out.tif").shape == shape


def test_mask_is_identified_by_content():
    Image.new("L", (24, 24), 255).save("mask.bmp")
    run_job(mask="mask.bmp")
    assert run_job(mask=shutil.copyfile("mask.bmp", "copy.bmp")) == (0, 2)
    Image.fromarray(np.tri(24, dtype=np.uint8)).save("mask.bmp")
    with pytest.raises(kd.OutputError, match="mask was"):
        run_job(mask="mask.bmp")


@pytest.mark.parametrize("output", ["out", "out/a.png"])
def test_palette_is_fitted_again_if_no_result_uses_it(output):
    run_job("in/a.bmp", output)
    write_noise("in/a.bmp", 200)
    run_job("in/a.bmp", output)
    assert read_mean("out/a.png") > 200


def test_per_image_runs_share_no_palette_and_overwrite_keeps_other_results():
    for name in ("in/a.bmp", "in/sub/b.bmp"):
        run_job(name, per_image=True)
    assert read_mean("out/sub/b.png") > 200
    assert run_job("in/a.bmp", per_image=True, overwrite=True) == (1, 0)
    assert run_job(per_image=True) == (0, 2)


def test_fit_follows_the_removal_of_its_first_input(cli):
    cli.run_command("fit", "in", "-o", "palette.json")
    os.remove("in/a.bmp")
    cli.run_command("fit", "in", "-o", "palette.json")
    assert kd.Palette.load("palette.json").centers.min() >= 200


@pytest.mark.parametrize("file_format", ["png", "zarr"])
def test_larger_output_keeps_the_earlier_result_and_fails(file_format):
    run_job(format=file_format, per_image=True)
    expected = read_output_files(Path("out"))
    Image.new("1", (1, 1)).save("in/a.bmp")
    for overwrite in True, False:
        options = {"skip_if_larger": True, "per_image": True, "overwrite": overwrite}
        summary = kd.quantize("in", "out", format=file_format, **options)
        assert (summary.exit_status, len(summary.stale)) == (3, 1)
    assert read_output_files(Path("out")) == expected
    results = JobState.load(DirectoryOutput("out")).iter_results()
    assert [result.is_stale for result in results] == [True, False]


def test_skip_if_larger_reproduces_the_result_of_an_unchanged_input():
    Image.new("1", (1, 1)).save("in/a.bmp")
    run_job()
    expected = read_output_files(Path("out"))
    summary = kd.quantize("in", "out", skip_if_larger=True, overwrite=True)
    assert (summary.exit_status, summary.stale) == (0, [])
    assert read_output_files(Path("out")) == expected


def test_replaced_results_lose_their_gdal_sidecars():
    run_job(format="tif")
    for file_format in ("tif", "png"):
        for suffix in (".ovr", ".aux.xml"):
            tifffile.imwrite(f"out/a.tif{suffix}", np.eye(2))
        run_job(format=file_format, overwrite=True)
        expected = [f"a.{file_format}", f"sub/b.{file_format}"]
        assert sorted(read_output_files(Path("out"))) == expected


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.zarr"])
def test_task_of_an_ended_run_cannot_publish(name):
    with RunLock(DirectoryOutput("out")) as lock:
        processor = ImageProcessor("quantize", Settings(), lease=lock.issue_lease())
    with pytest.raises(JobStopped):
        processor.process_image(processor.reader.open_pages("in/a.bmp"), name, ExecutionContext())
    assert os.listdir() == ["in"]


def test_input_that_a_transient_fault_excluded_joins_the_fit(monkeypatch):
    run_job(output="expected")
    open_pages = SourceReader.open_pages

    def open_pages_with_fault(reader, source):
        if source[-5:] == "b.bmp":
            raise kd.InputError("The server is unavailable.")
        return open_pages(reader, source)

    with monkeypatch.context() as patch:
        patch.setattr(SourceReader, "open_pages", open_pages_with_fault)
        assert run_job() == (1, 0)
    assert "lacks an input" in str(kd.quantize("in/sub", "out"))
    assert run_job() == (2, 0)
    assert read_output_files(Path("out")) == read_output_files(Path("expected"))


@pytest.mark.parametrize(
    "name", ["blobs/palette", "blobs/palette-record", "journal/00000001.jsonl"]
)
def test_damaged_state_is_refused_until_overwrite(name):
    run_job()
    path = Path("out/.kmeans-dask", name)
    path.write_bytes(bytes(20) + path.read_bytes()[20:])
    with pytest.raises(kd.OutputError, match="is damaged"):
        run_job()
    assert run_job(overwrite=True) == (2, 0)


def test_result_is_flushed_before_its_record_and_has_a_checksum(monkeypatch):
    synced_inodes, fsync, write_data = set(), os.fsync, journal.JournalWriter._write_data
    is_synced_at_record = []

    def record_fsync(descriptor):
        synced_inodes.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def check_write(writer, data):
        if b'"output":"a.png"' in data:
            is_synced_at_record.append(os.stat("out/a.png").st_ino in synced_inodes)
        write_data(writer, data)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(journal.JournalWriter, "_write_data", check_write)
    run_job()
    assert is_synced_at_record == [True]
    result = next(JobState.load(DirectoryOutput("out")).iter_results())
    assert result.record.sha256 == hashlib.sha256(Path("out/a.png").read_bytes()).hexdigest()
