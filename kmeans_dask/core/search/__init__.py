"""The search for the nearest centre: exact, screened and incremental."""
