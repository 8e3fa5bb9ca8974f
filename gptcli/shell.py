"""Portability between POSIX shells and Windows: quoting a command, and expanding wildcards."""

import glob
import os
import re
import shlex
from collections.abc import Iterable


def quoted(*words: object, windows: bool = os.name == "nt") -> str:
    """Words of a command that the user is meant to copy, quoted for this system's shell."""
    return " ".join(_quote(str(word), windows) for word in words)


def expand_wildcards(paths: Iterable[str]) -> list[str]:
    """Expand * and ?, which Windows' shells leave to the program. Anything without a match stays as it is."""
    expanded = []
    for path in paths:
        is_pattern = re.search(r"[*?]", path) and not os.path.lexists(path)
        matches = glob.glob(path.replace("[", "[[]")) if is_pattern else []  # noqa: PTH207 (it may be absolute)
        expanded += sorted(matches) or [path]
    return expanded


def _quote(word: str, windows: bool) -> str:
    if not windows:
        return word if re.fullmatch(r"[\w./:@+-]+", word) else shlex.quote(word)
    if re.fullmatch(r"[\w./\\:+-]+", word):
        return word
    # cmd.exe knows only double quotes. A backslash before one would escape it, so it is doubled.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'
