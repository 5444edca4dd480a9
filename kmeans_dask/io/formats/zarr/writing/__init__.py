"""Writers for Zarr and OME-Zarr stores."""
