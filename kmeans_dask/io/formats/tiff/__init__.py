"""Read and write TIFF and its variants: GeoTIFF, OME-TIFF, ImageJ stacks and whole-slide images."""
