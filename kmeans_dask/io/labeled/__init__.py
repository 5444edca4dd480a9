"""One interpretation of labelled arrays, whether they come from NetCDF, Zarr or xarray."""
