"""The Python API: loading, generating, scoring, training and exporting. The commands call it too."""
