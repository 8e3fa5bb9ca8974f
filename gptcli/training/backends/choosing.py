"""Choosing the backend of a run. The choice is made once, printed with the plan, and kept in the summary."""

from dataclasses import replace
from typing import Literal

from gptcli import runtime
from gptcli.errors import InputError, notes
from gptcli.kernels import training as kernels
from gptcli.model import edits
from gptcli.model.architecture import Architecture
from gptcli.training.backends import native
from gptcli.training.backends.base import Backend, Engine, Execution
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.objectives.base import Objective
from gptcli.training.precision import Precision, choose_precision, native_precision

_NOT_BUILT = "this install has no native kernels (to get them, install again where there is a C++20 compiler)"


def open_backend(objective: Objective, execution: Execution) -> Backend:
    return (native.NativeBackend if execution.engine == "native" else TorchBackend)(objective, execution)


def with_engine(
    execution: Execution,
    wanted: Engine | Literal["auto"],
    precision: Precision | Literal["auto"],
    arch: Architecture,
    *,
    began_with: tuple[Engine, Precision] | None = None,
    quiet: bool = False,
) -> Execution:
    """Settle the engine and its precision. Only the request and the kind of CPU decide, never a clock.

    `began_with` is what a resumed run has used so far. On a CPU, `auto` keeps that precision if it can.
    """
    execution = _choose(execution, wanted, precision, arch, quiet)
    if began_with is None or precision != "auto" or execution.precision == began_with[1]:
        return execution
    engine, former = began_with
    if _cpu_computes_in(former, execution):
        return replace(execution, precision=former)
    if not quiet:
        notes.warning(
            f"The run began in {former} on the {engine} engine, and goes on in {execution.precision}, which "
            f"is what the {execution.engine} engine offers on this {execution.device.type}. "
            "Its results will differ by rounding from those of an unbroken run."
        )
    return execution


def _cpu_computes_in(precision: Precision, execution: Execution) -> bool:
    if execution.device.type != "cpu":
        return False
    if execution.engine == "native":
        return kernels.instruction_set(precision) is not None
    return precision == "fp32" or (precision == "bf16" and runtime.has_bf16(execution.device))


def _choose(
    execution: Execution,
    wanted: Engine | Literal["auto"],
    precision: Precision | Literal["auto"],
    arch: Architecture,
    quiet: bool,
) -> Execution:
    execution = replace(execution, precision=choose_precision(precision, execution.device, arch.width))
    only_native = "--quantize" if execution.quantize else "train.precision=int16" * (precision == "int16")
    # A resumed run has its precision from its config, where there is no flag to leave out.
    undo = "Leave it out" if execution.quantize else "Set train.precision=auto"
    if wanted == "torch" and only_native:
        raise InputError(f"{only_native} needs the native engine. {undo}, or leave out --engine torch.")
    if wanted == "torch":
        return replace(execution, engine="torch", as_written=True)
    edit = edits.find_edit()
    obstacle = edit or _obstacle(execution, arch, precision)
    if obstacle is None:
        return replace(execution, engine="native", precision=native_precision(precision, arch.width))
    if only_native:
        advice = f"{undo}." if execution.device.type == "cpu" else f"{undo}, or add --device cpu."
        raise InputError(
            f"{only_native} needs the native kernels, which cannot be used, as {obstacle}. {advice}"
        )
    if wanted == "native":
        raise InputError(f"The native kernels cannot train this run, as {obstacle}. Use --engine auto.")
    if not quiet and (edit or obstacle == _NOT_BUILT):
        notes.warning(f"Training runs the PyTorch module, which is slower, because {obstacle}.")
    return replace(execution, engine="torch", as_written=edit is not None)


def _obstacle(execution: Execution, arch: Architecture, precision: Precision | Literal["auto"]) -> str | None:
    """Why the native kernels cannot be used, as a clause for a message."""
    if execution.device.type != "cpu":
        return f"they run on the CPU, not on {execution.device}"
    if kernels.extension() is None:
        return _NOT_BUILT
    if precision == "bf16" and kernels.instruction_set("bf16") is None:
        return "they have bf16 only for CPUs with AVX-512 BF16"
    if precision == "int16" and kernels.instruction_set("int16") is None:
        return "they have int16 only for CPUs with AVX2"
    if execution.compile:
        return "train.compile is for the torch engine"
    if execution.parallel == "fsdp" and execution.ranks.size > 1:
        return "they need whole weights, and FSDP shards them"
    if not native.is_implemented(arch):
        return "their results differ from those of the edited gptcli/model"
    return None
