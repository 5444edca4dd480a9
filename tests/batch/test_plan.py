import json

import pytest

import kmeans_dask as kd
from tests.batch.helpers import create_files

CENTERS = [[0, 0, 0], [200, 100, 50]]


@pytest.fixture
def input_directory(tmp_path):
    return create_files(tmp_path / "in", "a.png", "b.png")


# Existing ledgers contain these digests. With other values, their jobs could not resume.
@pytest.mark.parametrize(
    ("option", "expected_digest"),
    [("palette", "palette 6acc34201578af85"), ("init", "init 7db114af67d96549")],
)
def test_in_memory_palette_is_identified_by_a_stable_digest(
    input_directory, tmp_path, option, expected_digest
):
    output = tmp_path / "out"
    kd.quantize(input_directory, output, report=True, **{option: CENTERS})
    header = json.loads((output / ".kmeans-dask/state.json").read_text())
    assert header["settings"][option] == expected_digest
    assert expected_digest in (output / "report.html").read_text()
    with pytest.raises(kd.OutputError, match=f"other settings: {option} was {expected_digest}"):
        kd.quantize(input_directory, output, **{option: CENTERS[::-1]})


@pytest.mark.parametrize(
    ("option", "value"), [("per_image", True), ("target_psnr", 30), ("keep", ["#000000"])]
)
def test_in_memory_palette_conflicts_with_fit_options(input_directory, tmp_path, option, value):
    with pytest.raises(kd.UsageError, match=f"`palette` and `{option}` cannot be used together"):
        kd.quantize(input_directory, tmp_path / "out", palette=CENTERS, **{option: value})
