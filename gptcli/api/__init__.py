"""What the commands offer, for Python programs. The commands themselves call this."""
