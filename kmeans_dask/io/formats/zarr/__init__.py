"""Zarr and OME-Zarr stores in directories, zip files and object stores."""
