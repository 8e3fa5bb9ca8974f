"""A run's events, logs and record."""
