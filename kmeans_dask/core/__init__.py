"""k-means on NumPy arrays, independent of Dask and of image files."""
