import json
import math
import os
import re
import shutil
import statistics
import subprocess
import tracemalloc
from html import unescape

import numpy as np
import pytest
from PIL import Image

from kmeans_dask.batch.reports.html_report import write_report
from kmeans_dask.batch.reports.statistics import RecordStatistics
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.settings import Settings

COLORS = np.array([[0, 0, 255, 255], [255, 136, 0, 128]], np.uint8)
MARKUP = "<img src=x onerror=alert(1)>\"&'{{7}}"


def make_done_record(name, psnr=30.0, **fields):
    defaults = {"output": f"/out/{name}", "mse": 1.0, "bytes_in": 1000, "bytes_out": 400}
    return InputRecord(
        input=os.path.join("/in", name),
        status="done",
        fingerprint=0,
        psnr=psnr,
        **defaults | fields,
    )


def make_failed_record(name, cause="is truncated."):
    return InputRecord(
        input=f"/in/{name}", status="failed", fingerprint=0, cause=f"/in/{name} {cause}"
    )


def generate_records(record_count):
    for index in range(record_count):
        name = f"box/{index}.jpg"
        yield (
            make_failed_record(name) if index % 2 else make_done_record(name, 20 + index % 997 / 50)
        )


@pytest.fixture
def render_report(tmp_path):
    def write_test_report(records, command="quantize", colors=COLORS, **options):
        write_report(
            str(tmp_path / "report.html"),
            records if callable(records) else lambda: iter(records),
            command=command,
            settings=Settings.from_mapping(options),
            colors=colors,
            seconds=90,
        )
        return tmp_path / "report.html"

    return write_test_report


def extract_text(path):
    html = re.sub("<style>.*</style>", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    return " ".join(unescape(re.sub("<[^>]*>", " ", html)).split())


def test_report_contains_totals_palette_and_failures(render_report):
    larger = InputRecord(
        input="/in/e.jpg", status="larger", fingerprint=0, bytes_in=5, bytes_out=10**9
    )
    records = [
        make_done_record("a.jpg", counts=[2, 0]),
        make_done_record("b.jpg", 40, bytes_out=1100, counts=[1, 1]),
        make_failed_record("sub/c.jpg"),
        larger,
    ]
    text = extract_text(render_report(records, seed=7))
    for expected in (
        *("2 of 4 files quantized, 1 failed", "1 min 30 s", "Size reduction 500 B", "35.0 dB"),
        *("1 output is larger than its input , by 100 B", "1 output was omitted", "seed = 7"),
        *("sub/c.jpg Is truncated.", "#0000ff 75.0%", "#ff880080 25.0%"),
        "No preview. /in/a.jpg doesn't exist",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("records", "options", "expected"),
    [
        ([], {}, "No files were quantized"),
        ([make_failed_record("a")], {"colors": None}, "0 of 1 file quantized"),
        ([make_done_record("a", bytes_out=3000)], {}, "Size increase 2.0 kB"),
        ([make_done_record("a", math.inf, mse=0.0)], {}, "1 output is lossless."),
        (
            [make_done_record("a"), make_done_record("b")],
            {"colors": None},
            "Per image",
        ),
        (
            [make_done_record("a", None, mse=2e-9), make_done_record("b", None, mse=4e9)],
            {},
            "from 2e-09 to 4,000,000,000",
        ),
        ([make_done_record("a", None)], {"command": "segment"}, "Class 2"),
        (
            [make_done_record("a", None, mse=None, output=None, bytes_out=0)],
            {"command": "fit"},
            "1 file read",
        ),
        ([], {"colors": COLORS.repeat(500, 0)}, "256 of the 1,000 colours"),
    ],
)
def test_edge_cases_have_expected_text(render_report, records, options, expected):
    assert expected in extract_text(render_report(records, **options))


def test_names_are_escaped_and_credentials_redacted(render_report):
    url = "ftp://me:secret@127.0.0.1/p.json"
    records = [
        make_done_record(MARKUP),
        make_failed_record(MARKUP + "caf\udce9\n", f"{MARKUP} {url}"),
    ]
    page = render_report(
        records, palette=url, variable=MARKUP, scheduler="tls://me:secret@127.0.0.1:1"
    )
    assert not re.search("<img src=x|secret", page.read_text(encoding="utf-8"))
    assert MARKUP + r"caf\xe9\n" in extract_text(page)


@pytest.mark.parametrize("seed", range(5))
def test_histogram_and_worst_records_match_sorting(seed):
    values = np.random.default_rng(seed).normal(30, 10.0 ** (seed - 2), 500).tolist()
    record_statistics = RecordStatistics(
        make_done_record(str(index), psnr) for index, psnr in enumerate(values)
    )
    histogram = record_statistics.compute_histogram()
    assert [record.psnr for record in record_statistics.worst_records] == sorted(values)[:6]
    assert histogram.median == pytest.approx(statistics.median(values))
    assert histogram.counts == np.histogram(values, histogram.edges)[0].tolist()
    assert sum(histogram.counts) == 500
    assert 8 <= len(histogram.counts) <= 21


def test_totals_do_not_depend_on_the_order_of_the_records():
    values = (10 ** np.random.default_rng(0).uniform(-5, 9, 2000)).tolist()
    records = [InputRecord(input="/a", status="done", sse=value) for value in values]
    totals = {RecordStatistics(order).sse for order in (records, records[::-1])}
    assert totals == {math.fsum(values)}


@pytest.mark.slow
def test_memory_grows_less_than_32_bytes_per_record(render_report):
    peaks = []
    for record_count in (10, 25_000, 100_000):
        tracemalloc.start()
        page = render_report(lambda: generate_records(record_count))  # noqa: B023
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 75_000 * 32
    assert extract_text(page).count(".jpg Is truncated.") == 50_000


INSPECTOR_HTML = """<iframe src="report.html" width="%d" height="900" onload="
const page = contentDocument, all = selector => [...page.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({
  images: all('img').map(image => [image.naturalWidth, image.naturalHeight]),
  failures: all('.failures .name').map(cell => cell.textContent),
  visible: all('.failures tr').filter(row => row.checkVisibility()).length,
  bars: all('.bars .nonempty').map(bar => bar.offsetHeight),
  swatch: getComputedStyle(all('.swatches i')[0]).backgroundColor,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  external: all('script, link, [src]:not([src^=data])').length,
})"></iframe>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="requires Chromium")
@pytest.mark.parametrize(("record_count", "width"), [(10, 380), (100_000, 1200)])
def test_report_renders_in_chromium(render_report, tmp_path, record_count, width):
    Image.new("RGB", (1040, 600), "teal").save(image_path := tmp_path / f"{MARKUP}.png")
    long_name = MARKUP + "x" * 200
    render_report(
        lambda: [
            make_done_record(str(image_path), 19, output=str(image_path)),
            make_failed_record(long_name),
            *generate_records(record_count),
        ]
    )
    (tmp_path / "inspector.html").write_text(INSPECTOR_HTML % width)
    flags = [
        *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--disable-quic"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path}/profile"),
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "inspector.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    observed = json.loads(unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert observed["images"] == [[520, 300]] * 2
    assert observed["failures"][0] == f"in/{long_name}"
    assert len(observed["failures"]) == record_count // 2 + 1
    assert observed["visible"] == min(record_count // 2 + 1, 12)
    assert min(observed["bars"]) >= 2
    assert max(observed["bars"]) > 100
    assert (observed["swatch"], observed["overflow"], observed["external"]) == (
        "rgb(0, 0, 255)",
        0,
        0,
    )
