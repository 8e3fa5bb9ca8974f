"""The C++ and its bindings. An install without a compiler lacks them, and PyTorch does their work."""
