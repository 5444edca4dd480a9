"""Fitting, prediction and writing, expressed as tasks on the chunks of the inputs."""
