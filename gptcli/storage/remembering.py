"""Small results that the user's cache keeps for a week, so that a start need not compute them again."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gptcli.storage.cache import PRIVATE, cache_folder, private_folder

TRUSTED_SECONDS = 7 * 24 * 3600  # a failing disk changes a file and not its times, so it is read again


def remembered(kind: str, key: str, compute: Callable[[], bytes]) -> bytes:
    """What `compute` gives, which `key` must decide. A cache that fails only costs time."""
    folder = cache_folder() / kind
    record = folder / hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    with suppress(OSError):
        stored = record.read_bytes()
        # A record begins with its own hash, so one that is being written, or is damaged, does not match.
        if _is_fresh(record) and stored[:32] == hashlib.sha256(result := stored[32:]).digest():
            return result
    result = compute()
    with suppress(OSError):
        private_folder(kind)
        record.touch(PRIVATE)
        record.write_bytes(hashlib.sha256(result).digest() + result)
        for other in folder.iterdir():
            if not _is_fresh(other):
                other.unlink()
    return result


def _is_fresh(record: Path) -> bool:
    return time.time() - record.stat().st_mtime < TRUSTED_SECONDS
