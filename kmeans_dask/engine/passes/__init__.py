"""Passes over the pixels: partitions, their Dask graphs, and checkpoints."""
