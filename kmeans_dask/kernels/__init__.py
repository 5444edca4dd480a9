"""Numba kernels. Callers validate the arguments and allocate every output and scratch buffer."""
