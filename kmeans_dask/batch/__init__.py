"""Batch jobs: input discovery, output paths, resumable state and reports.

The modules in this directory import the subpackages `reports`, `inputs` and `state`, and each
subpackage imports only those after it.
"""
