"""Start-up time: one small photo, timed as a whole process."""

import compileall
import os
import sys
from pathlib import Path

import kmeans_dask
from benchmarks import inputs
from benchmarks.measurement import (
    EXECUTABLE,
    make_temporary_directory,
    prepare_cli_run,
    run_command,
    time_functions,
)
from benchmarks.tables import Table, format_duration, format_ratio

BASELINE_SCRIPT = """
import sys
sys.modules["scipy.linalg"] = None  # numba imports it if it can; kmeans-dask avoids that import.
import imagecodecs, numba, numpy

@numba.njit(cache=True)
def find_maximum(values):
    maximum = 0
    for value in values:
        maximum = max(maximum, value)
    return maximum

find_maximum(imagecodecs.png_decode(open(sys.argv[1], "rb").read()).ravel())
"""


def run_suite():
    photo = inputs.list_kodak_files()[0]
    compileall.compile_dir(Path(kmeans_dask.__file__).parent, quiet=1)  # As pip does on install.
    with make_temporary_directory() as directory:
        (script := directory / "baseline.py").write_text(BASELINE_SCRIPT)
        cold_environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "empty-cache")}
        cold_command = EXECUTABLE, "quantize", photo, "-o", directory / "cold.png"
        (cold_time,), _ = time_functions(
            lambda: run_command(*cold_command, env=cold_environment), repeat_count=1
        )
        (our_time, *baseline_times), _ = time_functions(
            prepare_cli_run("quantize", photo, directory / "ours" / "warm.png"),
            lambda: run_command(sys.executable, script, photo),
            lambda: run_command(
                "pngquant", "--nofs", "-f", "-o", directory / "peer.png", 16, photo
            ),
            repeat_count=10,
        )
    baselines = ["A script that imports NumPy, numba and the codec", "pngquant"]
    rows = [
        ["kmeans-dask", format_duration(our_time), ""],
        *(
            [name, format_duration(seconds), format_ratio(our_time / seconds)]
            for name, seconds in zip(baselines, baseline_times, strict=True)
        ),
        ["kmeans-dask, first run (compiles the kernels)", format_duration(cold_time), ""],
    ]
    yield Table("startup", ["One Kodak photo", "Time", "Relative time of kmeans-dask"], rows)
