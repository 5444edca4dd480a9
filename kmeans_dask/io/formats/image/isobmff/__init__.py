"""The formats whose container is a sequence of boxes: JPEG 2000, JPEG XL, AVIF and HEIC."""
