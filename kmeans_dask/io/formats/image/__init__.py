"""Readers of PNG, JPEG, WebP, GIF and BMP, and the PNG writer."""
