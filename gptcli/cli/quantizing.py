"""Quantising in a process of its own, since a server would never get back the memory that it takes."""

import subprocess
import sys
from contextlib import suppress

from gptcli.checkpoint.locating import load_model
from gptcli.cli import terminal
from gptcli.errors import GptcliError, notes
from gptcli.quantization.quantized_cache import quantize_once


def fill_cache(name: str, adapter: str | None, kind: str, threads: int, calibration: str | None) -> None:
    """Quantise into the cache. After a failure it is still empty, so the caller meets the error itself."""
    arguments = [name, adapter or "", kind, str(threads), calibration or ""]
    subprocess.run([sys.executable, "-P", "-m", __name__, *arguments], stdin=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    name, adapter, kind, threads, calibration = sys.argv[1:]
    terminal.use_utf8()
    with suppress(GptcliError, OSError, MemoryError, KeyboardInterrupt):
        notes.disabled = True  # the caller has given the notes on loading
        checkpoint = load_model(name, adapter or None)
        notes.disabled = False
        with terminal.showing_notes():
            quantize_once(checkpoint, kind, int(threads), calibration or None)  # type: ignore[arg-type]
