"""Every initialization method, on a Kodak photo and on the 500-megapixel mosaic."""

import json

from benchmarks import inputs, peers
from benchmarks.measurement import make_temporary_directory, prepare_cli_run, time_functions
from benchmarks.tables import Table, format_duration, format_ratio
from kmeans_dask.core.initialization.registry import INIT_METHODS

METHODS = {name: {"init": name} for name in INIT_METHODS} | {
    "macqueen, online": {"init": "macqueen", "algorithm": "online"},
    "auto, l1": {"metric": "l1"},
}


def run_suite():
    photo = inputs.read_kodak_photos()[0]
    results = {name: _measure_method(photo, settings) for name, settings in METHODS.items()}
    _, auto_time, _ = results["auto"]
    header = ["Method", "0.4 MP", "500 MP, `fit`", "Time relative to `auto`", "Iterations", "MSE"]
    rows = [
        [
            name,
            format_duration(photo_time),
            format_duration(mosaic_time),
            format_ratio(mosaic_time / auto_time),
            summary["n_iter"],
            f"{summary['mse']:.1f}",
        ]
        for name, (photo_time, mosaic_time, summary) in results.items()
    ]
    yield Table("starts", header, rows)


def _measure_method(photo, settings):
    """Return the time on `photo`, the time on the mosaic, and the summary of the mosaic's fit."""
    options = [argument for key, value in settings.items() for argument in (f"--{key}", value)]
    (photo_time,), _ = time_functions(peers.prepare_kmeans_dask(photo, 16, **settings))
    with make_temporary_directory() as directory:
        output = directory / "ours" / "palette.json"
        run_cli = prepare_cli_run("fit", inputs.get_mosaic(500), output, *options)
        (mosaic_time,), (stdout,) = time_functions(run_cli, repeat_count=2)
    return photo_time, mosaic_time, json.loads(stdout)
