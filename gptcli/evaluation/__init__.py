"""Scoring a model on text and on tasks."""
