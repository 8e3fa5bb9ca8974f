"""Settings: their schema, and loading them from YAML. Nothing here imports torch."""
