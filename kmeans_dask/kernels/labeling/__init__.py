"""Kernels that compute and filter the labels of an output."""
