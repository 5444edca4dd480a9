"""Result tables: formatting, insertion into the docs, and the summary plot."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"


class Table(NamedTuple):
    marker: str
    """The text of the HTML comment that precedes this table in the docs."""
    header: list
    rows: list


def format_ratio(ratio):
    return f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 2 else f"{ratio:.2f}x"


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.1f} s" if seconds >= 10 else f"{seconds:.2f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.02 else f"{seconds * 1e3:.1f} ms"


def format_comparison(our_seconds, peer_seconds):
    """Return three cells: both durations, and the speed-up of kmeans-dask."""
    speedup = format_ratio(peer_seconds / our_seconds)
    return [format_duration(our_seconds), format_duration(peer_seconds), speedup]


def format_usage(seconds, memory_bytes):
    return f"{format_duration(seconds)}, {memory_bytes / 1e6:.0f} MB"


def format_markdown(table):
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def publish_table(table):
    """Replace the table after `table.marker` on every page that has that marker."""
    pattern = re.compile(rf"(<!-- {table.marker} -->\n)(?:\|.*\n)*")
    pages = [page for page in DOCS_DIRECTORY.glob("*.md") if pattern.search(page.read_text())]
    if not pages:
        raise LookupError(f"No page in {DOCS_DIRECTORY} has the marker <!-- {table.marker} -->.")
    markdown = format_markdown(table)
    for page in pages:
        page.write_text(pattern.sub(lambda match: match[1] + markdown, page.read_text()))
    if table.marker == "photos":
        _plot_time_and_error(table)


def _plot_time_and_error(table):
    """Plot each peer's error against its time, both relative to kmeans-dask."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for column, peer in enumerate(table.header[3:], start=3):
        ratios = [re.findall(r"[\d.]+", row[column]) for row in table.rows]
        axes.scatter(*np.array(ratios, float).T, label=peer, alpha=0.8)
    axes.scatter([1], [1], label="kmeans-dask", color="black", marker="*", s=200)
    axes.set(xscale="log", yscale="log", title="One photo, one core: three sets, three values of k")
    axes.set(xlabel="Time relative to kmeans-dask", ylabel="MSE relative to kmeans-dask")
    axes.set_yticks([1, 1.2, 1.5, 2, 3, 5], minor=False)
    axes.minorticks_off()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(DOCS_DIRECTORY / "benchmarks.png", dpi=110)
