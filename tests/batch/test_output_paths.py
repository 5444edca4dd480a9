import random

import pytest

from kmeans_dask.batch.inputs.discovery import find_inputs
from kmeans_dask.batch.output_paths import OutputPaths
from kmeans_dask.batch.state.paths import FileOutput
from kmeans_dask.batch.validation import check_output
from kmeans_dask.errors import OutputError
from kmeans_dask.settings import Settings
from tests.batch.helpers import (
    OUTPUT_BYTES,
    PNG_BYTES,
    create_files,
    create_store,
    list_files,
    open_ledger,
    run_stub_job,
)


@pytest.mark.parametrize(
    ("inputs", "expected_outputs"),
    [
        (["a/b.jpg", "c.ome.tif"], ["a/b.png", "c.png"]),
        (["b.jpg", "b.png"], ["b.jpg.png", "b.png.png"]),
        (["B.jpg", "b.jpg"], ["B.jpg.png", "b.jpg~2.png"]),
        (["page.001", "page.002"], ["page.001.png", "page.002.png"]),
        (["b.jpg", "b.png/c.jpg"], ["b.jpg.png", "b.png/c.png"]),
    ],
)
def test_outputs_mirror_the_input_tree(tmp_path, inputs, expected_outputs):
    run_stub_job(create_files(tmp_path / "in", *inputs), tmp_path / "out")
    assert list_files(tmp_path / "out") == expected_outputs


@pytest.mark.parametrize("seed", range(10))
def test_output_names_stay_unique_as_inputs_are_added(tmp_path, seed):
    rng, names = random.Random(seed), set()
    stems = ["a", "A", "a.jpg", "a.png", "a.jpg~2", "a.ome", "\xe9", "e\u0301"]
    for _ in range(3):
        new_names = {
            rng.choice(stems) + rng.choice([".jpg", ".png", ".JPG"]) for _ in range(5)
        } - names
        assert run_stub_job(create_files(tmp_path / "in", *new_names), tmp_path / "out") == sorted(
            new_names
        )
        names |= new_names
    assert len({name.casefold() for name in list_files(tmp_path / "out")}) == len(names)


def test_object_key_cannot_escape_the_output_directory(tmp_path, s3):
    ledger = open_ledger(
        [s3.put_object("in/../a.png", PNG_BYTES), s3.put_object("in/b.png", PNG_BYTES)], tmp_path
    )
    assert list(map(OutputPaths(ledger).get_stem, ledger.inputs)) == [
        f"{tmp_path}/_/a",
        f"{tmp_path}/b",
    ]


@pytest.mark.parametrize("name", ["a.png", "link.png", "hard.png", "here/a.png", "mask.png"])
def test_input_is_rejected_as_a_file_output(tmp_path, name):
    create_files(tmp_path, "a.png", "mask.png")
    (tmp_path / "link.png").symlink_to("a.png")
    (tmp_path / "hard.png").hardlink_to(tmp_path / "a.png")
    (tmp_path / "here").symlink_to(".")
    with pytest.raises(OutputError, match="is an input"):
        run_stub_job(
            tmp_path / "a.png",
            tmp_path / name,
            is_file_output=True,
            overwrite=True,
            mask=tmp_path / "mask.png",
        )
    assert (tmp_path / name).read_bytes() == PNG_BYTES


def test_output_in_a_directory_never_replaces_an_input(tmp_path):
    create_files(tmp_path, "a.png", "b.jpg")
    with pytest.raises(OutputError, match=r"a\.png is an input"):
        run_stub_job(tmp_path / "*.*", tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "b.jpg"]


@pytest.mark.parametrize(
    ("output", "relation"),
    [
        ("in/s.zarr", "is"),
        ("in/s.zarr/x.zarr", "is inside"),
        ("link/x.png", "is inside"),
        ("in", "contains"),
    ],
)
def test_output_that_overlaps_an_input_store_is_rejected(tmp_path, output, relation):
    store = create_store(tmp_path / "in/s.zarr")
    (tmp_path / "link").symlink_to(store)
    inputs = find_inputs([str(create_store(store / "array"))])
    with pytest.raises(OutputError, match=f"{relation} the input"):
        check_output(FileOutput(str(tmp_path / output)), inputs, Settings(overwrite=True))


def test_link_from_the_output_into_an_input_store_is_rejected(tmp_path):
    store = create_store(create_files(tmp_path / "in", "sub/a.png") / "s.zarr")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sub").symlink_to(store)
    with pytest.raises(OutputError, match="resolves to a path inside the input"):
        run_stub_job(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(("output", "is_file_output"), [("out/a.png", True), ("out", False)])
def test_unmanaged_file_is_replaced_only_with_overwrite(tmp_path, output, is_file_output):
    create_files(tmp_path, "in/a.jpg", "out/a.png", "out/other.png")
    with pytest.raises(OutputError, match="`overwrite=True`"):
        run_stub_job(tmp_path / "in/a.jpg", tmp_path / output, is_file_output=is_file_output)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.png", "other.png"]
    assert (tmp_path / "out/a.png").read_bytes() == PNG_BYTES
    run_stub_job(
        tmp_path / "in/a.jpg", tmp_path / output, is_file_output=is_file_output, overwrite=True
    )
    assert (tmp_path / "out/a.png").read_bytes() == OUTPUT_BYTES
    assert (tmp_path / "out/other.png").read_bytes() == PNG_BYTES


@pytest.mark.parametrize(("output", "is_file_output"), [("out/a.zarr", True), ("out", False)])
def test_unmanaged_directory_is_never_replaced(tmp_path, output, is_file_output):
    create_store(create_files(tmp_path, "a.jpg") / "out/a.zarr")
    with pytest.raises(OutputError, match="never replaced"):
        run_stub_job(
            tmp_path / "a.jpg",
            tmp_path / output,
            is_file_output=is_file_output,
            overwrite=True,
            format="zarr",
        )
    assert list_files(tmp_path / "out") == ["a.zarr/c/0/0", "a.zarr/zarr.json"]


def test_file_is_rejected_as_an_output_directory(tmp_path):
    create_files(tmp_path, "in/a.png", "out")
    with pytest.raises(OutputError, match="needs an output directory"):
        run_stub_job(tmp_path / "in", tmp_path / "out")
