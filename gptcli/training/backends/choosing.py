"""Choosing the backend of a run. The choice is made once, printed with the plan, and kept in the summary."""

from dataclasses import replace
from typing import Literal

import torch

from gptcli import runtime
from gptcli.errors import InputError, notes
from gptcli.kernels import training as kernels
from gptcli.model import edits
from gptcli.model.architecture import Architecture
from gptcli.training.backends import native, timing
from gptcli.training.backends.base import Backend, EngineName, Execution
from gptcli.training.backends.graphed import GraphedBackend
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.backends.timing import Candidate
from gptcli.training.objective import Objective
from gptcli.training.precision import Precision, choose_precision

_NARROWEST_TIMED = 64  # below this width, PyTorch's overhead and converting to 16 bits outweigh the products
_NARROWEST_FOR_INT16 = 512  # from this width on, int16's quicker products repay finding scales, beside bf16
_NOT_BUILT = "this install has no native kernels (to get them, install again where there is a C++20 compiler)"


def open_backend(objective: Objective, execution: Execution) -> Backend:
    if execution.engine == "native":
        return native.NativeBackend(objective, execution)
    return (GraphedBackend if GraphedBackend.suits(execution) else TorchBackend)(objective, execution)


def with_engine(
    execution: Execution,
    wanted: EngineName | Literal["auto"],
    precision: Precision | Literal["auto"],
    arch: Architecture,
    *,
    began_with: tuple[EngineName, Precision] | None = None,
    quiet: bool = False,
) -> Execution:
    """Settle the engine and its precision. `began_with` is what a resumed run has used so far."""
    former = None if began_with is None else Candidate(*began_with)
    execution = _choose(execution, wanted, precision, arch, former, quiet)
    if former is None or precision != "auto" or execution.precision == former.precision:
        return execution
    if execution.device.type == "cpu" and _cpu_has(Candidate(execution.engine, former.precision)):
        return replace(execution, precision=former.precision)
    notes.warning(
        f"The run began in {former.precision} on the {former.engine} engine, and goes on in "
        f"{execution.precision}, which is what the {execution.engine} engine offers on this "
        f"{execution.device.type}. Its results will differ by rounding from those of an unbroken run."
    )
    return execution


def fastest_on_cpu(
    wanted: EngineName | Literal["auto"],
    precision: Precision | Literal["auto"],
    width: int,
    former: Candidate | None = None,
) -> tuple[Candidate, dict[Candidate, float]]:
    """The choice for a model that the kernels can train, and the timings that decided it, if any did.

    A resumed run stays in the kernels. It leaves PyTorch only if they win by the margin, as after a GPU.
    """
    if former and former.engine == "native" and precision in ("auto", former.precision) and _cpu_has(former):
        return former, {}
    if width < _NARROWEST_TIMED:
        return Candidate("native", "fp32" if precision == "auto" else precision), {}
    width = timing.trial_width(width)
    names = _native_precisions(width)
    candidates = [Candidate("native", name) for name in names if precision in ("auto", name)]
    if wanted == "auto" and precision != "int16":
        in_torch = Candidate("torch", choose_precision(precision, torch.device("cpu"), width))
        candidates.insert(0 if former and former.engine == "torch" else len(candidates), in_torch)
    first, *others = filter(_cpu_has, candidates)
    if not others:
        return first, {}
    seconds = timing.pass_seconds((first, *others), width)
    return timing.fastest(seconds), seconds


def _native_precisions(width: int) -> list[Precision]:
    """The kernels' precisions, likely fastest first: the narrowest that the best instruction set has."""
    favoured = kernels.fast_formats()
    narrowest_first: list[Precision] = ["bf16", "int16", "fp32"]
    if width >= _NARROWEST_FOR_INT16 and "int16" in favoured:
        narrowest_first = ["int16", "bf16", "fp32"]
    return sorted(narrowest_first, key=lambda name: name not in favoured)


def _cpu_has(candidate: Candidate) -> bool:
    engine, precision = candidate
    if engine == "native":
        return kernels.instruction_set(precision) is not None
    return precision == "fp32" or (precision == "bf16" and runtime.has_bf16(torch.device("cpu")))


def _choose(
    execution: Execution,
    wanted: EngineName | Literal["auto"],
    precision: Precision | Literal["auto"],
    arch: Architecture,
    former: Candidate | None,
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
    edit = edits.find_edit(arch)
    obstacle = edit or _obstacle(execution, arch, precision)
    if obstacle is None:
        chosen, seconds = fastest_on_cpu("native" if only_native else wanted, precision, arch.width, former)
        timings = {str(candidate): time for candidate, time in seconds.items()}
        return replace(execution, engine=chosen.engine, precision=chosen.precision, timings=timings)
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
    if execution.is_sharded:
        return "they need whole weights, and FSDP shards them"
    if not native.NativeBackend.supports(arch):
        return f"they lack one of the model's mixers ({arch.features_other_than()})"
    if not native.computes_as_module(arch):
        return "their results differ from those of the edited gptcli/model"
    return None
