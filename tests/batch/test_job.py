import pytest

from kmeans_dask.batch.job import Job, load_job
from kmeans_dask.errors import UsageError
from kmeans_dask.settings import Settings

REQUIRED_LINES = "command = 'quantize'\ninputs = 'scans'\noutput = 'out'\n"


@pytest.fixture
def load_job_text(tmp_path):
    def load_job_text(text):
        (tmp_path / "job.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(tmp_path / "job.toml")

    return load_job_text


def test_paths_are_relative_to_the_job_file(load_job_text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    job = load_job_text("""
        command = "segment"
        inputs = ["a/*.tif", "@list.txt", "../b", "~/c", "/d", "s3://bucket/e"]
        output = "out/"
        mask = "mask.tif"
        init = "start.json"
    """)
    inputs = (f"{tmp_path}/a/*.tif", f"@{tmp_path}/list.txt", f"{tmp_path.parent}/b")
    settings = Settings(report=True, mask=f"{tmp_path}/mask.tif", init=f"{tmp_path}/start.json")
    absolute_inputs = ("/home/user/c", "/d", "s3://bucket/e")
    assert job == Job("segment", (*inputs, *absolute_inputs), f"{tmp_path}/out/", settings)


@pytest.mark.parametrize(
    "text",
    [
        REQUIRED_LINES + "k = 8\ninit = 'k-means++'",
        REQUIRED_LINES + "n-clusters = 8 # comment\ninit = 'k-means++'",
        "\ufeff"
        + (REQUIRED_LINES + "--n-clusters = 8\ninit = 'k-means++'\n").replace("\n", "\r\n"),
    ],
)
def test_key_aliases_bom_and_crlf_are_accepted(load_job_text, tmp_path, text):
    settings = Settings(report=True, n_clusters=8, init="k-means++")
    assert load_job_text(text) == Job(
        "quantize", (f"{tmp_path}/scans",), f"{tmp_path}/out", settings
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REQUIRED_LINES + "n_cluster = 8", "Did you mean 'n_clusters'"),
        (REQUIRED_LINES.replace("inputs", "input"), "Did you mean 'inputs'"),
        (REQUIRED_LINES.replace("quantize", "Quantise"), "Did you mean 'quantize'"),
        (REQUIRED_LINES.replace("output = 'out'", ""), "output is missing"),
        (REQUIRED_LINES.replace("'scans'", "[]"), "inputs is empty"),
        (REQUIRED_LINES.replace("'scans'", "[1998]"), "inputs is 1998"),
        (REQUIRED_LINES.replace("'scans'", r'"scans\new"'), "single quotes"),
        (REQUIRED_LINES + "k = 8\nn_clusters = 4", "given twice"),
        (REQUIRED_LINES + "k = 0", "n_clusters is 0"),
        (REQUIRED_LINES + "[settings]\nk = 8", "is flat"),
        (REQUIRED_LINES + "dither = ordered", "line 4"),
        (REQUIRED_LINES.encode("utf-16"), "as UTF-8"),
    ],
)
def test_error_names_the_job_file_and_the_cause(load_job_text, text, message):
    with pytest.raises(UsageError, match=rf"job\.toml: .*{message}") as error:
        load_job_text(text)
    assert len(str(error.value).splitlines()) <= 2


def test_missing_job_file_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        load_job(tmp_path / "missing.toml")
