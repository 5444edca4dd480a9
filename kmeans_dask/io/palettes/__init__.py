"""Palette file formats."""
