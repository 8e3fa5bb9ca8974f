"""Models in the layout of the transformers library, read without that library."""

from gptcli.checkpoint.huggingface.loading import load_huggingface

__all__ = ["load_huggingface"]
