"""Text to ids and back. Nothing here imports torch."""
