"""The descriptive metadata that pictures embed: Exif, XMP, IPTC and PNG text."""
