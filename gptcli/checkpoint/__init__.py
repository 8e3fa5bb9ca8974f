"""What is stored on disk, and how it is found again."""
