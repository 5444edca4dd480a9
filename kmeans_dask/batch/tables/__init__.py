"""The class table and the image table."""
