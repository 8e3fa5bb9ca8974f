"""Runs and checkpoints on disk: their formats, and loading a model by its name."""
