"""The selection, stacking, names and inspection of bands."""
