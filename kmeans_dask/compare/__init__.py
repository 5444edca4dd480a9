"""The `compare` command: trials of initialization methods and cluster counts."""
