"""Choosing the engine for a checkpoint. Only the chosen one is imported, as the native one needs no torch."""

import functools
import importlib
from typing import TYPE_CHECKING, Any, Literal

from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.base import Engine, Feed
from gptcli.errors import InputError, notes
from gptcli.model import edits
from gptcli.model.architecture import Architecture
from gptcli.tokenizer.characters import CharTokenizer

if TYPE_CHECKING:
    import torch

    from gptcli.model.transformer import Transformer

EngineChoice = Literal["auto", "torch", "native"]

_HOW_TO_BUILD = "To get it, install gptcli again where there is a C++20 compiler (GCC or Clang)."


def open_engine(
    checkpoint: Checkpoint,
    *,
    engine: EngineChoice = "auto",
    device: "str | torch.device",
    threads: int,
    beside: Engine | None = None,
) -> Engine:
    """Open an engine. `auto` is the native one on a CPU and CUDA graphs on a GPU, if they can run it.

    `threads` is for the native engine's own pool. `beside` is an engine that this one will take turns with.
    """
    kind = str(device).partition(":")[0]
    if engine == "native" and kind != "cpu":
        raise InputError(
            f"The native engine runs on the CPU, not on {device}. Use --device cpu or --engine torch."
        )
    if engine == "native" and not native_is_built():
        raise InputError(f"This install has no native engine. {_HOW_TO_BUILD} Or use --engine torch.")
    fast = _fast_engine(engine, kind)
    if obstacle := _why_module_must_run(fast, checkpoint.arch):
        if checkpoint.quantization is not None:
            from gptcli.model.quantized import check_quantizable

            check_quantizable(checkpoint.arch)
        return open_edited(checkpoint.build_module().to(device), obstacle, engine)
    if fast and kind == "cpu":
        return fast(checkpoint, threads, beside=beside if isinstance(beside, fast) else None)
    import torch

    from gptcli.engines.torch_engine import TorchEngine

    if fast and (checkpoint.quantization is None or _fits_unpacked(checkpoint, str(device))):
        return fast(checkpoint, torch.device(device))
    return TorchEngine(checkpoint.build_module().to(device))


def _fast_engine(engine: EngineChoice, device_kind: str) -> Any:
    """The class of the engine that would stand in for the module, or None."""
    if engine != "torch" and device_kind == "cpu":
        if native_is_built():
            from gptcli.engines.native_engine import NativeEngine

            return NativeEngine
        _warn_not_built()
    if engine == "auto" and device_kind == "cuda":
        from gptcli.engines.cuda_graph_engine import CudaGraphEngine

        return CudaGraphEngine
    return None


def _why_module_must_run(fast: Any, arch: Architecture) -> str | None:
    """Why only the module as it is written gives the right results, as a clause for a message."""
    if fast and not fast.supports(arch):
        return f"the {fast.name} engine lacks one of the model's features ({arch.features_other_than()})"
    if edit := edits.find_edit(arch):
        return edit
    if fast and fast.name == "native" and not native_passes_probe(arch):
        return "an edit in gptcli/model/ changes its results"
    return None


def _fits_unpacked(checkpoint: Checkpoint, device: str) -> bool:
    """Whether a quantised model fits the GPU in float32, with room for its cache. It tells the user."""
    from gptcli.engines.cuda_graph_engine import fits

    kind = checkpoint.quantization
    if not fits(checkpoint.arch, device, bytes_a_weight=4):
        notes.warning(
            f"{checkpoint.source} fits this GPU only as {kind}, so its weights are unpacked for every "
            "token, which is slow."
        )
        return False
    notes.info(
        f"On a GPU the {kind} weights are unpacked once, so they save neither time nor memory. "
        "--engine torch keeps them packed, which is slower."
    )
    return True


def open_edited(module: "Transformer", reason: str, engine: EngineChoice) -> Engine:
    """The engine for a module that must run as it is written. `reason` says why, as a clause."""
    from gptcli.engines.edited_engine import EditedEngine

    if engine == "native":
        raise InputError(f"Only PyTorch can run this model, because {reason}. Use --engine auto or torch.")
    if engine == "auto":
        notes.warning(f"PyTorch runs the module as it is written, which is slower, because {reason}.")
    return EditedEngine(module)


def native_is_built() -> bool:
    try:
        importlib.import_module("gptcli.kernels._inference")
    except ImportError:
        return False
    return True


def native_passes_probe(arch: Architecture) -> bool:
    """Whether the native engine gives the module's logits on a probe like `arch`."""

    def compare(probe: Architecture) -> bool:
        weights = edits.build_probe(probe).state_dict()
        return native_agrees(Checkpoint("the probe", probe, weights, CharTokenizer("a")))

    return edits.passes_probe("inference", arch, compare)


def native_agrees(checkpoint: Checkpoint) -> bool:
    """Whether the native engine gives the module's logits for random tokens that fill the context."""
    import torch

    from gptcli.engines.native_engine import NativeEngine

    arch, module = checkpoint.arch, checkpoint.build_module()
    tokens = torch.randint(arch.vocab_size, (arch.context,), generator=torch.Generator().manual_seed(0))
    try:
        native = NativeEngine(checkpoint, torch.get_num_threads())
    except (ValueError, RuntimeError):  # it lacks a tensor, a shape or a switch that the edit brought
        return False
    found = native.forward(native.new_cache(1, arch.context), [Feed(0, 0, tokens.tolist(), arch.context)])
    with torch.inference_mode():
        expected = module(tokens[None])[0].numpy()
    return found.shape == expected.shape and bool(abs(found - expected).max() <= 2e-4 * abs(expected).max())


@functools.cache  # once is enough
def _warn_not_built() -> None:
    notes.warning(f"This install has no native engine, so the slower torch engine runs. {_HOW_TO_BUILD}")
