"""Georeferencing and band metadata."""
