"""Reading a file of settings, such as a config or a JSON schema."""

from pathlib import Path

from gptcli.errors import InputError


def read_small_file(path: str | Path, kind: str, largest: int) -> bytes:
    """The file's content. No more than `largest` bytes are read, so a wrong file is refused at once."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(largest + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}.") from error
    if len(content) > largest:
        raise InputError(f"{path} is too large for a {kind}, which may have up to {largest >> 20} MiB.")
    return content
