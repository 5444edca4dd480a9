"""Labelling and encoding of an image's regions on the workers, and assembly by a `Writer`."""
