"""The C++ that trains on the CPU: backpropagation through the whole model, and Muon's step."""

import functools
import importlib
from types import ModuleType


@functools.cache
def extension() -> ModuleType | None:
    """The compiled module, or None where the package was installed without it."""
    try:
        return importlib.import_module("gptcli.kernels.training._training")
    except ImportError:
        return None


def instruction_set() -> str:
    """The best one that this CPU runs. Call it only if there is an extension."""
    native = extension()
    assert native is not None
    return native.instruction_sets()[0]
