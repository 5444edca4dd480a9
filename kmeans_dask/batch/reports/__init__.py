"""Summaries, manifests, class tables and HTML reports."""
