"""The --calibration option: checking it and opening its text, without importing torch."""

from typing import TYPE_CHECKING

from gptcli.config.schema import DataConfig
from gptcli.errors import InputError

if TYPE_CHECKING:
    from gptcli.data.documents import DocumentReader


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
