"""Run the named benchmark suites, or all of them. Keep the machine otherwise idle."""

import argparse
import pkgutil

from benchmarks.tables import format_markdown, publish_table

SUITES = {
    "photos": "photos:run_suite",
    "directories": "directories:run_suite",
    "large": "large:run_suite",
    "initialization": "initialization:run_suite",
    "scenes": "scenes:run_suite",
    "options": "options:run_suite",
    "startup": "startup:run_suite",
    "quality": "quality:run_suite",
    "archive": "archive:run_suite",
    "simulation": "cluster.simulation:run_suite",
    "tasks": "cluster.overhead:run_suite",
    "cores": "large:run_speedup_suite",
    "formats": "formats:run_suite",
    "remote": "remote:run_suite",
    "estimator": "estimator:run_suite",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
parser.add_argument("--print-only", action="store_true", help="do not update the docs")
arguments = parser.parse_args()
if unknown_suites := set(arguments.suites) - set(SUITES):
    parser.error(f"unknown suite {unknown_suites.pop()!r}; choose from {', '.join(SUITES)}")

for suite in arguments.suites or SUITES:
    for table in pkgutil.resolve_name(f"benchmarks.{SUITES[suite]}")():
        print(format_markdown(table), flush=True)
        if not arguments.print_only:
            publish_table(table)
