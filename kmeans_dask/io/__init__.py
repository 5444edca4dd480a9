"""Reading and writing of images and palettes, behind `Raster` and `Writer`."""
