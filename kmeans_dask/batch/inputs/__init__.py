"""Discovery of a job's input files and stores."""
