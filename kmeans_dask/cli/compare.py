"""The `compare` command and its table."""

import sys
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from kmeans_dask.cli.console import Console, print_json, print_result
from kmeans_dask.cli.options import (
    add_setting_options,
    define_command,
    get_explicit_options,
    parse_integer_list,
)
from kmeans_dask.formatting import escape_unprintable, format_bytes, format_count

if TYPE_CHECKING:
    from kmeans_dask.compare.results import Comparison, TrialMetrics


@add_setting_options(
    "fit", "read", "write", "quantize", "run",
    exclude=("n_clusters", "init", "palette", "skip_if_larger", "report", "dry_run",
             "keep_times", "prune", "per_axis", "image_table"),
)  # fmt: skip
@define_command
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option(
    "-k",
    "--n-clusters",
    "cluster_count_lists",
    type=parse_integer_list,
    multiple=True,
    metavar="4,8,16|2-12",
    help="Numbers of colours, or ranges. Given three or more, one is suggested.  [default: 16]",
)
@click.option(
    "--init",
    "init_lists",
    multiple=True,
    metavar="A,B",
    help="Initialization methods or palette files.  [default: every method]",
)
@click.option(
    "--repeats",
    "repeat_count",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Run each trial with N consecutive seeds, starting at --seed.",
)
@click.option(
    "-o",
    "--output",
    "table_paths",
    multiple=True,
    metavar="FILE",
    help="Write the results to a .csv or .json file.",
)
@click.option(
    "--plot",
    "plot_path",
    metavar="FILE",
    help="Plot the errors and the outputs in a .png, .svg or .pdf file.",
)
@click.option(
    "--no-sizes", is_flag=True, help="Do not encode outputs, which is faster on very large inputs."
)
def compare(
    inputs: tuple[str, ...],
    cluster_count_lists: tuple[tuple[int, ...], ...],
    init_lists: tuple[str, ...],
    repeat_count: int,
    table_paths: tuple[str, ...],
    plot_path: str | None,
    no_sizes: bool,
    as_json: bool,
    quiet: bool,
    verbose: bool,
    **options: Any,
) -> None:
    """Compare initialization methods and values of k, and suggest a k.

    \b
    Examples:
      kmeans-dask compare photo.jpg -k 4,8,16,32 --init auto
      kmeans-dask compare scene.tif -k 2-12 --init auto --no-sizes
      kmeans-dask compare photos/ --init auto,kmeans++ --repeats 5 -o results.csv --plot plot.png
    """
    console = Console(quiet, verbose)
    with console.handle_errors():
        from kmeans_dask.compare.command import run_comparison

        comparison = run_comparison(
            inputs,
            get_explicit_options(options),
            cluster_counts=[count for counts in cluster_count_lists for count in counts],
            inits=[name.strip() for text in init_lists for name in text.split(",") if name.strip()],
            repeat_count=repeat_count,
            table_paths=table_paths,
            plot_path=plot_path,
            measure_sizes=not no_sizes,
            progress=console.report_progress,
        )
    if as_json:
        print_json(comparison.to_dict())
    else:
        print_result(_format_comparison(comparison))
    sys.exit(comparison.exit_status)


def _format_comparison(comparison: Comparison) -> str:
    """Return a table with one row per method and k, followed by the suggested k."""
    trials = comparison.trials
    rows = [_format_row(*key, metrics) for key, metrics in comparison.group_metrics().items()]
    if all(trial.metrics.mean_color_count == trial.n_clusters for trial in trials):
        for row in rows:
            del row["colours"]
    cell_rows = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cell_rows, strict=True)]
    lines = [
        "  ".join([init.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
        for init, *cells in cell_rows
    ]
    notes = ["CH: Calinski-Harabasz (higher is better). DB: Davies-Bouldin (lower is better)."]
    if (seed_count := len(trials) // len(rows)) > 1:
        seeds = format_count(seed_count, "seed")
        notes.append(f"Means over {seeds}. SD is the standard deviation of the MSE.")
    if suggestion := comparison.suggestion:
        notes.append(f"Suggested k: {suggestion.n_clusters} ({suggestion.rule}).")
    elif len({trial.n_clusters for trial in trials}) > 1:
        notes.append("A suggestion requires three or more values of k.")
    return "\n".join([*lines, "", *notes])


def _format_row(init: str, n_clusters: int, seed_metrics: list[TrialMetrics]) -> dict[str, str]:
    """Return the cells of one row, by column heading. Values are means over the seeds."""
    total, seed_count = sum(seed_metrics[1:], seed_metrics[0]), len(seed_metrics)
    cells = {
        "init": escape_unprintable(init),
        "k": str(n_clusters),
        "colours": f"{round(total.mean_color_count, 1):g}",
        "iterations": f"{total.mean_iteration_count:.{0 if total.fit_count == 1 else 1}f}",
        "time": f"{total.seconds / seed_count:.3f} s",
        "MSE": f"{total.mse:#.5g}".rstrip("."),
    }
    if seed_count > 1:
        cells["SD"] = f"{np.std([metrics.mse for metrics in seed_metrics], ddof=1):.3g}"
    cells["PSNR"] = f"{total.psnr:.2f} dB"
    cells["CH"] = "-" if total.calinski_harabasz is None else f"{total.calinski_harabasz:.1f}"
    cells["DB"] = "-" if total.davies_bouldin is None else f"{total.davies_bouldin:.3f}"
    if total.saving is not None:
        cells["size"] = format_bytes(total.bytes_out / seed_count)
        cells["saving"] = f"{total.saving:.1%}"
    return cells
