"""Limits on a stored model's architecture and tokenizer, checked before anything is built from them."""

from collections.abc import Iterator
from contextlib import contextmanager

from gptcli.checkpoint.reading import Damaged
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture

LARGEST_SIZE = 1 << 24


def check_architecture(arch: Architecture) -> Architecture:
    scaling = arch.rope_scaling
    for name, value in (vars(arch) | vars(arch.delta) | (vars(scaling) if scaling else {})).items():
        lowest, highest = (0, LARGEST_SIZE) if type(value) is int else (1e-30, 1e30)  # well within float32
        if type(value) in (int, float) and not lowest <= value <= highest:
            raise InputError(f"{name} is out of range: it may be from {lowest} to {highest:,}.")
    if scaling and scaling.kind != "linear" and (arch.rope_theta == 1 or not scaling.original_context):
        raise InputError("RoPE scaling needs the original context, and a rope_theta other than 1.")
    return arch


@contextmanager
def refusing_bad_tokenizer(problem: str) -> Iterator[None]:
    """Turn any failure into an `InputError`. The tokenizer libraries raise bare exceptions, or panic."""
    try:
        yield
    except BaseException as error:
        is_failure = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if isinstance(error, Damaged) or not is_failure:  # a damaged file is named already
            raise
        raise InputError(f"{problem}: {str(error).rstrip('.'):.200}.") from error
