"""The plot of a comparison: error against k and against iteration, above the output thumbnails."""

import io
import itertools
import math
from typing import IO

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogFormatter
from PIL import Image

from kmeans_dask.compare.results import Comparison, TrialMetrics
from kmeans_dask.formatting import escape_unprintable, format_bytes

# In inches.
_FIGURE_WIDTH, _CHART_HEIGHT, _TITLE_HEIGHT, _MAX_THUMBNAIL_HEIGHT = 15.0, 4.6, 0.6, 5.0
_MAX_COLUMNS = 5


def save_plot(comparison: Comparison, file: IO[bytes], file_format: str) -> None:
    """Write the plot of `comparison` to `file` as 'png', 'svg' or 'pdf'."""
    # The name of a palette file may contain dollar signs, which would start math text.
    with matplotlib.rc_context({"text.parse_math": False}):
        _make_figure(comparison).savefig(file, format=file_format, dpi=110)


def _make_figure(comparison: Comparison) -> Figure:
    first_seed = {key: metrics[0] for key, metrics in comparison.group_metrics().items()}
    inits = list(dict.fromkeys(init for init, _ in first_seed))
    cluster_counts = sorted({n_clusters for _, n_clusters in first_seed})
    panels = _list_panels(first_seed, inits, cluster_counts)
    figure = Figure((_FIGURE_WIDTH, _CHART_HEIGHT), layout="constrained")
    chart_figure: Figure | SubFigure = figure
    if panels:
        is_complete = len(first_seed) == len(inits) * len(cluster_counts)
        if is_complete and len(inits) > 1 and 1 < len(cluster_counts) < 8:
            # One row per initialization, with the input in the first column.
            column_count = len(cluster_counts) + 1
            rows = itertools.batched(panels[1:], len(cluster_counts), strict=False)
            panels = [panel for row in rows for panel in (panels[0], *row)]
        else:
            column_count = min(len(panels), _MAX_COLUMNS)
        row_count = math.ceil(len(panels) / column_count)
        aspect_ratio = panels[0][1].height / panels[0][1].width
        image_height = min(_FIGURE_WIDTH / column_count * aspect_ratio, _MAX_THUMBNAIL_HEIGHT)
        grid_height = row_count * (image_height + _TITLE_HEIGHT)
        figure.set_figheight(_CHART_HEIGHT + grid_height)
        grid = figure.add_gridspec(2, height_ratios=(_CHART_HEIGHT, grid_height))
        chart_figure, image_figure = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        for position, (title, image) in enumerate(panels, start=1):
            axes = image_figure.add_subplot(row_count, column_count, position, title=title)
            axes.title.set_fontsize(10)
            axes.imshow(image)
            axes.set_axis_off()
    _draw_charts(comparison, inits, cluster_counts, *chart_figure.subplots(1, 2))
    return figure


def _list_panels(
    metrics_by_key: dict[tuple[str, int], TrialMetrics], inits: list[str], cluster_counts: list[int]
) -> list[tuple[str, Image.Image]]:
    """Return (title, thumbnail) of the first input, and of its output in each trial."""
    panels: list[tuple[str, bytes]] = []
    for init, n_clusters in itertools.product(inits, cluster_counts):
        if (metrics := metrics_by_key.get((init, n_clusters))) and metrics.thumbnails:
            if not panels:
                title = f"input\n{format_bytes(metrics.bytes_in)}"
                panels.append((title, metrics.thumbnails.input_webp))
            title = (
                f"{escape_unprintable(init)}, k = {n_clusters}\n"
                f"{metrics.psnr:.2f} dB, {format_bytes(metrics.bytes_out)}"
            )
            panels.append((title, metrics.thumbnails.output_webp))
    return [(title, Image.open(io.BytesIO(webp))) for title, webp in panels]


def _draw_charts(
    comparison: Comparison,
    inits: list[str],
    cluster_counts: list[int],
    k_axes: Axes,
    iteration_axes: Axes,
) -> None:
    totals = {key: sum(group, TrialMetrics()) for key, group in comparison.group_metrics().items()}
    suggestion = comparison.suggestion
    selected_k = suggestion.n_clusters if suggestion else cluster_counts[-1]
    for index, init in enumerate(inits):
        style = f"C{index % 10}{'o-' if index < 10 else 'x--'}"
        mse_by_k = {k: total.mse for (name, k), total in totals.items() if name == init}
        k_axes.plot(list(mse_by_k), list(mse_by_k.values()), style, label=escape_unprintable(init))
        if total := totals.get((init, selected_k)):
            errors = np.divide(total.errors, total.pixel_count)
            iteration_axes.plot(np.arange(1, len(errors) + 1), errors, style, markevery=[-1])
    if suggestion:
        label = f"suggested k = {selected_k} ({suggestion.rule.partition(':')[0]})"
        k_axes.axvline(selected_k, color="black", linestyle=":", label=label)
    k_axes.set(
        title="Error against k", xlabel="k", ylabel="mean squared error", xticks=cluster_counts
    )
    iteration_axes.set(
        title=f"Error against iteration, k = {selected_k}", xlabel="iteration", xscale="log"
    )
    iteration_axes.set_xlim(left=0.95)
    log_axes: list[Axis] = [iteration_axes.xaxis]
    for axes in (k_axes, iteration_axes):
        axes.grid(alpha=0.3)
        if all(total.sse for total in totals.values()):
            axes.set_yscale("log")
            log_axes.append(axes.yaxis)
    for axis in log_axes:
        axis.set_major_formatter(LogFormatter())
        axis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    iteration_axes.legend(
        *k_axes.get_legend_handles_labels(), loc="upper left", bbox_to_anchor=(1, 1), fontsize=9
    )
