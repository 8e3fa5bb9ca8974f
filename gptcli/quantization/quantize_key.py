"""The quantiser's options, checked and made into a cache key without importing torch."""

import hashlib
from typing import TYPE_CHECKING

from gptcli.config.schema import DataConfig
from gptcli.errors import InputError

if TYPE_CHECKING:
    from gptcli.data.documents import DocumentReader

# Raise a number whenever the same weights would be rounded differently, so that kept results are made again.
QUANTIZER_VERSIONS = {"int8": 1, "int4": 3}


def quantizer_key(kind: str, calibration: str | None = None) -> str:
    """The format, its quantiser's version, and the contents of the calibration text, if there is any."""
    key = f"{kind}-v{QUANTIZER_VERSIONS[kind]}"
    if calibration is None:
        return key
    reader = calibration_reader(calibration)
    return f"{key}-{hashlib.sha256(repr([reader.checksums(), reader.settings()]).encode()).hexdigest()}"


def check_calibration(kind: str | None, calibration: str | None) -> None:
    """Refuse calibration text that nothing would read."""
    if calibration is not None and kind != "int4":
        raise InputError("--calibration is for --quantize int4. Add that, or leave it out.")
    if calibration == "-":
        raise InputError("--calibration cannot read stdin. Put the text in a file.")


def calibration_reader(location: str) -> "DocumentReader":
    """A reader of calibration text. It takes only a training split, so the others stay fit for scoring."""
    from gptcli.data.documents import DocumentReader  # slow to import

    return DocumentReader([location], DataConfig(), "train only")
