"""Benchmarks on real and simulated Dask clusters."""
