"""Scaling with the file count, and the cost of a rerun."""

from benchmarks import inputs
from benchmarks.measurement import make_temporary_directory, profile_quantize
from benchmarks.tables import Table, format_duration, format_ratio, format_usage

PALETTE_MODES = {"Shared palette": [], "`--per-image`": ["--per-image"]}


def run_suite():
    header = ["Files of 32 x 32 pixels", "10,000", "100,000", "Time ratio", "Memory ratio"]
    yield Table("files", header, [_measure_scaling(*mode) for mode in PALETTE_MODES.items()])

    source = inputs.get_jpeg_directory(20)
    with make_temporary_directory() as directory:
        first, rerun = (_profile_job(source, directory).wall_seconds for _ in range(2))
    label = f"{len(list(source.iterdir()))} large JPEGs"
    row = [label, format_duration(first), format_duration(rerun), f"{rerun / first:.1%}"]
    yield Table("rerun", ["Input", "First run", "Rerun", "Time ratio"], [row])


def _profile_job(source, output, *options):
    return profile_quantize(source, output, "--report", *options)


def _measure_scaling(mode, options):
    with make_temporary_directory() as directory:
        _profile_job(inputs.get_small_file_directory(1000), directory / "warm-up", *options)
        small, large = (
            _profile_job(inputs.get_small_file_directory(count), directory / str(count), *options)
            for count in (10_000, 100_000)
        )
    return [
        mode,
        *(format_usage(usage.wall_seconds, usage.driver_peak_memory) for usage in (small, large)),
        format_ratio(large.wall_seconds / small.wall_seconds),
        format_ratio(large.driver_peak_memory / small.driver_peak_memory),
    ]
