"""The Python API: loading, generating, scoring and training. The commands call it too."""
