"""`Policy`: an inference engine on the weights that are being trained, to sample from them during a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.locating import load_base
from gptcli.engines.base import Engine
from gptcli.engines.cuda_graph_engine import CudaGraphEngine
from gptcli.engines.edited_engine import EditedEngine
from gptcli.engines.select import EngineChoice, native_is_built, native_passes_probe, open_engine
from gptcli.engines.torch_engine import TorchEngine
from gptcli.model.architecture import Architecture
from gptcli.training.backends.base import Execution
from gptcli.training.backends.native import NativeBackend
from gptcli.training.planning.plan import Plan
from gptcli.training.precision import autocast
from gptcli.training.state import TrainState

if TYPE_CHECKING:
    from gptcli.engines.native_engine import NativeEngine

_NARROWEST_IN_INT8 = 256  # a narrower model gains little time by it
_MOST_WEIGHTS_TO_COPY = 400_000_000  # the other ranks wait while a sample is drawn on the CPU
_MOST_WEIGHTS_TO_MERGE = 25_000_000  # a merged copy of more would undo what LoRA saves in memory


def copies_weights(execution: Execution, arch: Architecture) -> bool:
    """Whether the policy needs a float32 copy of the model, on the CPU. Otherwise it runs the module itself.

    The native engine reads matrices in a layout of its own, and under FSDP no rank has whole ones.
    """
    if execution.engine == "native" or execution.is_sharded:
        return True
    # PyTorch may train faster on this CPU, but it never decodes faster.
    on_cpu = execution.device.type == "cpu" and not (execution.as_written or execution.narrow_base)
    return on_cpu and native_is_built() and NativeBackend.supports(arch)


def is_cheap_to_sample(execution: Execution, arch: Architecture, has_adapters: bool) -> bool:
    """Whether progress samples are affordable. They must not set a run's peak memory."""
    most = _MOST_WEIGHTS_TO_MERGE if has_adapters else _MOST_WEIGHTS_TO_COPY
    return not copies_weights(execution, arch) or arch.matrix_parameters <= most


class Policy:
    """The current weights, ready to sample from. Make a new one after each update. Nothing is saved."""

    def __init__(self, state: TrainState, *, on_every_rank: bool = True) -> None:
        """Every rank has to call this, as FSDP gathers the weights here. `engine` waits for no other rank."""
        self._plan, self._module = state.plan, state.objective.model
        # It also holds the tokenizer and the chat template, which a `Decoder` needs.
        self.checkpoint = state.plan.checkpoint()
        self._copies = copies_weights(state.plan.execution, state.plan.arch)
        if self._copies:
            self.checkpoint = state.checkpoint(averaged=False, on_every_rank=on_every_rank)

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        execution, module = self._plan.execution, self._module
        if self._copies:
            with engine_for(self._merged(), self._plan, "cpu") as engine:
                yield engine
            return
        module.eval()
        try:  # LoRA's frozen matrices may be in 16 bits, which only autocast multiplies with the rest
            with autocast(execution.device, execution.precision if execution.narrow_base else "fp32"):
                yield self._on_module
        finally:
            module.train()

    @cached_property
    def _on_module(self) -> Engine:
        execution = self._plan.execution
        if execution.as_written:
            return EditedEngine(self._module)
        if execution.device.type == "cuda":
            return CudaGraphEngine(self.checkpoint, execution.device, live=self._module)
        return TorchEngine(self._module)

    def _merged(self) -> Checkpoint:
        """The checkpoint with any adapters merged into their base, one matrix at a time as it is read."""
        adapters, start = self.checkpoint.adapters, self._plan.start
        if adapters is None:
            return self.checkpoint
        if not start.base_weights:  # a run that draws no samples has let go of them
            start.base_weights = start.kept_base or load_base(adapters.base, self.checkpoint.source).weights
        return replace(self.checkpoint, weights=adapters.merged_later(start.base_weights))


class LivePolicy:
    """A policy for a run that samples at every step. Each `engine` has the weights of that moment.

    A LoRA run on a CPU keeps one engine on its frozen base, and only hands it the adapters anew. That base is
    in int8 unless the run trains in fp32, since the weights' size bounds both decoding and the run's memory.
    """

    def __init__(self, plan: Plan) -> None:
        """Call this before the model is built, which takes the starting weights away."""
        self.checkpoint, self._threads = plan.checkpoint(), plan.threads
        self._base: Checkpoint | None = None
        self._engine: NativeEngine | None = None
        self._policy: Policy | None = None
        execution, arch = plan.execution, plan.arch
        if plan.config.train.lora and not execution.is_sharded and _decodes_natively(execution, arch):
            self._base = plan.start.checkpoint
            assert self._base is not None
            if _has_int8_base(execution, arch):
                from gptcli.quantization.quantize import quantize_checkpoint

                self._base = quantize_checkpoint(self._base, "int8")
                runtime.release_freed_memory()
            self._base = replace(self._base)  # with weights of its own

    @contextmanager
    def engine(self, state: TrainState) -> Iterator[Engine]:
        """Every rank has to call this."""
        if self._base is None:
            policy = self._policy or Policy(state)
            if not copies_weights(state.plan.execution, state.plan.arch):
                self._policy = policy  # it runs the module itself, so it can stay, with its CUDA graphs
            with policy.engine() as engine:
                yield engine
            return
        adapters = state.checkpoint(averaged=False, on_every_rank=True).adapters
        assert adapters is not None
        if self._engine is None:
            from gptcli.engines.native_engine import NativeEngine

            self._engine = NativeEngine(self._base, self._threads, adapters=adapters)
            self._base.weights = {}
        self._engine.update_adapters(adapters)
        with runtime.torch_threads(1):
            yield self._engine


def policy_bytes(execution: Execution, arch: Architecture, has_adapters: bool) -> int:
    """The memory that a `LivePolicy`'s weights take on the training device."""
    if execution.device.type != "cpu" or not copies_weights(execution, arch):
        return 0
    in_int8 = has_adapters and not execution.is_sharded and _has_int8_base(execution, arch)
    return round(arch.matrix_parameters * (9 / 8 if in_int8 else 4))


def _has_int8_base(execution: Execution, arch: Architecture) -> bool:
    return execution.precision != "fp32" and arch.width >= _NARROWEST_IN_INT8


def _decodes_natively(execution: Execution, arch: Architecture) -> bool:
    if not (copies_weights(execution, arch) and native_is_built()) or execution.as_written:
        return False
    from gptcli.engines.native_engine import NativeEngine

    return NativeEngine.supports(arch) and native_passes_probe(arch)


@contextmanager
def engine_for(checkpoint: Checkpoint, plan: Plan, device: str) -> Iterator[Engine]:
    """The fastest engine for a checkpoint of this run, on the run's threads."""
    choice: EngineChoice = "torch" if plan.execution.as_written else "auto"
    engine = open_engine(checkpoint, engine=choice, device=device, threads=plan.threads)
    # Beside the native engine's threads, torch's would only spin on the same cores.
    with runtime.torch_threads(1 if engine.name == "native" else plan.threads):
        yield engine
