"""What is decided without importing torch: the --calibration option, and the bits for GGUF's types."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gptcli.config.schema import DataConfig
from gptcli.errors import InputError
from gptcli.model.shapes import Quantization

if TYPE_CHECKING:
    from gptcli.data.documents import DocumentReader

# The bits that we hold a GGUF type in, by the start of its name. Any other gets 8. See repacking.py.
_REPACKED_BITS = {
    4: ("Q4_", "Q2_", "IQ1_", "IQ2_", "TQ"),
    5: ("Q5_", "Q3_", "IQ3_"),
    6: ("IQ", "MXFP4", "NVFP4"),
    7: ("Q6_",),
}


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


def repacked_bits(kinds: Iterable[str]) -> int:
    """The bits for a matrix that stacks tensors of these GGUF types."""
    return max(
        next((b for b, names in _REPACKED_BITS.items() if kind.startswith(names)), 8) for kind in kinds
    )


def repacked_kind(block_types: dict[str, list[str]]) -> Quantization:
    """The name for a repacked model. As in our own int4, some of its matrices may have more bits."""
    return "int8" if all(repacked_bits(kinds) == 8 for kinds in block_types.values()) else "int4"
