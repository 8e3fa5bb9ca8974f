"""The former home of `remembered`."""

from gptcli.storage.cache import remembered

__all__ = ["remembered"]
