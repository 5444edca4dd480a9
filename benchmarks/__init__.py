"""Benchmarks of kmeans-dask and competing tools. `python -m benchmarks` updates the docs."""
