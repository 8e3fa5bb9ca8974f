"""The engine for NVIDIA GPUs: the torch engine, with the one-token step replayed as a CUDA graph."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.weights import as_tensor, entries, type_name
from gptcli.engines import narrowing
from gptcli.engines.base import Drawn, Feed, Future, NextDraw, Scores
from gptcli.engines.cuda_graphs import Graphs
from gptcli.engines.torch_engine import TorchEngine, to_array
from gptcli.engines.unpacked import unpacked
from gptcli.errors import notes
from gptcli.model.architecture import Architecture
from gptcli.model.biases import layers_with_large_biases
from gptcli.model.cache import ModelCache, Placement
from gptcli.model.saved_states import NO_STATE, SavedStates, Span
from gptcli.model.transformer import Transformer

_FEWEST_VISIBLE = 256  # positions of the cache that the smallest graph attends over


class StaticEngine(TorchEngine):
    """The torch engine with one cache, and a one-token pass that has the fixed shapes that a graph needs.

    That pass takes every slot. An idle one writes to the cache's spare position and its spare state.
    """

    def __init__(self, module: Transformer, slots: int, capacity: int) -> None:
        super().__init__(module)
        self.cache, self._graphs = self.new_cache(slots, capacity), Graphs(self.device)
        self._slots = torch.arange(slots, device=self.device)

    def _one_pass(self, cache: ModelCache, feeds: Sequence[Span]) -> Tensor:
        if not all(len(feed.tokens) == feed.outputs == 1 for feed in feeds):
            return super()._one_pass(cache, feeds)
        inputs = [(0, cache.capacity, NO_STATE, NO_STATE)] * cache.slots
        for feed in feeds:
            inputs[feed.slot] = feed.tokens[0], feed.start, feed.before, feed.after
        # A graph for each power of two, so that a short text does not attend over a long, empty cache.
        visible = max(1 << max(feed.start for feed in feeds).bit_length(), _FEWEST_VISIBLE)
        visible = min(visible, cache.capacity)
        hidden = self._graphs.run(visible, partial(self._step, visible), torch.tensor(inputs))
        rows = [feed.slot for feed in feeds]
        # Either way a copy, as the next replay writes over the graph's output.
        return hidden.clone() if rows == list(range(cache.slots)) else hidden[rows]

    def _step(self, visible: int, inputs: Tensor) -> Tensor:
        tokens, positions, state_rows = inputs[:, :1], inputs[:, 1:2], inputs[:, 2:].T
        mask = torch.arange(visible, device=inputs.device) <= positions[:, None, :, None]
        placement = Placement(self.cache, self._slots, slice(None), positions, mask, state_rows)
        return self.module.hidden(tokens, placement)[:, 0]


@dataclass
class GraphCache:
    """A KV cache that is allocated at its first use, which shows whether it generates or scores."""

    slots: int
    capacity: int
    storage: StaticEngine | None = None

    def copy(self, source: int, target: int, length: int, start: int = 0) -> None:
        if self.storage is not None:
            self.storage.cache.copy(source, target, length, start)


def fits(arch: Architecture, device: "str | torch.device", bytes_a_weight: int) -> bool:
    """Whether the weights leave room on the card for the driver, the cache and the logits."""
    return bytes_a_weight * arch.matrix_parameters <= 0.75 * runtime.total_memory(device)


def may_use_bfloat16(checkpoint: Checkpoint, device: torch.device) -> bool:
    if checkpoint.quantization is not None or not runtime.has_bf16(device):
        return False
    return not layers_with_large_biases(checkpoint.weights, checkpoint.arch)


class CudaGraphEngine:
    """The GPU engine. It scores in float32 if that fits, and generates in bfloat16 where that is safe."""

    name = "cuda"

    def __init__(self, checkpoint: Checkpoint, device: torch.device, live: Transformer | None = None) -> None:
        """`live` is a module on the device to run as it is, in place of the checkpoint's weights."""
        self.arch = checkpoint.arch
        self._checkpoint, self._device = checkpoint, device
        self._spare: deque[StaticEngine] = deque(maxlen=1)
        self._narrowing = Graphs(device)
        if live is not None:
            self._generating = self._scoring = TorchEngine(live)
            return
        is_bf16 = all(type_name(entry) == "bfloat16" for entry in entries(checkpoint.weights).values())
        # A model that is stored in bfloat16 generates in that type, and has a second copy for scoring.
        self._fits_float32 = fits(self.arch, device, 6 if is_bf16 else 4)
        is_narrow = (is_bf16 or not self._fits_float32) and may_use_bfloat16(checkpoint, device)
        self._narrow = self._in_bfloat16() if is_narrow else None
        self._generating = self._narrow or self._scoring

    @staticmethod
    def supports(arch: Architecture) -> bool:
        return True

    def new_cache(self, slots: int, capacity: int) -> GraphCache:
        return GraphCache(slots, capacity)

    def forward(self, cache: GraphCache, feeds: Sequence[Feed]) -> np.ndarray:
        return to_array(self._forward(cache, feeds))

    @torch.inference_mode()
    def draw(self, cache: GraphCache, feeds: Sequence[Feed], draws: Sequence[NextDraw]) -> list[Drawn]:
        return narrowing.draw(self._forward(cache, feeds), draws, self._narrowing)

    @torch.inference_mode()
    def _forward(self, cache: GraphCache, feeds: Sequence[Feed]) -> Tensor:
        stored = cache.storage or self._allocate(cache, self._generating)
        return stored.head(stored.states(stored.cache, feeds))

    @torch.inference_mode()
    def hidden(self, cache: GraphCache, feeds: Sequence[Feed]) -> np.ndarray:
        stored = cache.storage or self._allocate(cache, self._scoring)
        return stored.hidden(stored.cache, feeds)

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return self._scoring.logits(hidden)

    def rough_logits(self, hidden: np.ndarray, context: list[int]) -> np.ndarray:
        return self.logits(hidden)

    def score(self, hidden: np.ndarray, targets: np.ndarray, *, greedy: bool) -> Scores:
        return self._scoring.score(hidden, targets, greedy=greedy)

    def future(self, checkpoint: Checkpoint, *, exact: bool = False) -> Future:
        return self._scoring.future(checkpoint)

    @cached_property
    def _scoring(self) -> TorchEngine:
        if self._narrow and not self._fits_float32:
            notes.info("Scores are computed in bfloat16, as the model does not fit the GPU in float32.")
            return self._narrow
        return TorchEngine(unpacked(self._checkpoint.build_module().to(self._device)))

    def _in_bfloat16(self) -> TorchEngine:
        stored = entries(self._checkpoint.weights)  # one at a time, so that the host holds no float32 copy
        weights = {name: as_tensor(entry).bfloat16() for name, entry in stored.items()}
        module = replace(self._checkpoint, weights=weights).build_module(keep_bf16=True)
        # Not `module.bfloat16()`, which would round the rotary frequencies too.
        module.load_state_dict(weights, assign=True)
        return TorchEngine(module.to(self._device))

    def _allocate(self, cache: GraphCache, engine: TorchEngine) -> StaticEngine:
        """Give the cache its storage. The last to be dropped is used again if it fits, with its graphs."""
        spare = self._spare.pop() if self._spare else None
        is_alike = spare and spare.module is engine.module and spare.cache.slots == cache.slots
        if not (spare and is_alike and spare.cache.capacity >= cache.capacity):
            del spare  # before its successor takes memory
            roomy = min(cache.capacity + max(_FEWEST_VISIBLE // cache.slots, 16), self.arch.context)
            capacity = max(roomy - roomy % 16, cache.capacity)  # so that a longer prompt may fit too
            spare = StaticEngine(engine.module, cache.slots, capacity)
        elif spare.cache.saved:  # the weights of a live module may have changed
            spare.cache.saved = SavedStates(cache.slots)
        cache.storage = spare
        weakref.finalize(cache, self._spare.append, spare)
        return spare
