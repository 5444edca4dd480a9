"""The `kmeans-dask` command-line interface."""

from kmeans_dask.cli.main_group import main

__all__ = ["main"]
