"""The reference engine: the `nn.Module` itself, on any device."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.base import Feed, Scores
from gptcli.model.architecture import Architecture
from gptcli.model.cache import ModelCache, Placement
from gptcli.model.future import FutureHeads
from gptcli.model.saved_states import Span
from gptcli.model.transformer import Transformer


def to_array(tensor: Tensor) -> np.ndarray:
    """A tensor as the float32 array that engines return."""
    return tensor.float().cpu().numpy()


@torch.inference_mode()
def score_logits(logits: Tensor, targets: np.ndarray, *, greedy: bool) -> Scores:
    """`Engine.score` on the device of these float32 logits, which it overwrites."""
    wanted = torch.as_tensor(targets, device=logits.device)
    # Not `picked == largest`, by which a model that ties every token is always right.
    is_likeliest = (logits.argmax(1) == wanted).cpu().numpy() if greedy else np.empty(0, np.bool_)
    picked, largest = logits.gather(1, wanted[:, None]), logits.amax(1, keepdim=True)
    # Log-sum-exp in place, which spares two copies of the logits.
    logprobs = picked - largest - logits.sub_(largest).exp_().sum(1, keepdim=True).log()
    return Scores(to_array(logprobs[:, 0]), is_likeliest)


class TorchFuture:
    def __init__(self, heads: FutureHeads, embedding: nn.Module) -> None:
        self.count = len(heads)
        self._heads, self._embedding = heads, embedding

    @torch.inference_mode()
    def __call__(self, index: int, states: np.ndarray, tokens: list[int]) -> np.ndarray:
        device = self._heads.center.device
        embedded = self._embedding(torch.tensor(tokens, device=device)).float()
        return to_array(self._heads(index, torch.as_tensor(states, device=device), embedded))


class TorchEngine:
    name = "torch"

    def __init__(self, module: Transformer) -> None:
        self.module = module
        self.arch = module.arch
        self.device = module.frequencies.device
        self._dtype = next(module.parameters()).dtype

    @staticmethod
    def supports(arch: Architecture) -> bool:
        return True

    @torch.inference_mode()
    def new_cache(self, slots: int, capacity: int) -> ModelCache:
        return self.module.new_cache(slots, capacity)

    def forward(self, cache: ModelCache, feeds: Sequence[Feed]) -> np.ndarray:
        return to_array(self.head(self.states(cache, feeds)))

    def hidden(self, cache: ModelCache, feeds: Sequence[Feed]) -> np.ndarray:
        return to_array(self.states(cache, feeds))

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return to_array(self.head(self._tensor(hidden)))

    def rough_logits(self, hidden: np.ndarray, context: list[int]) -> np.ndarray:
        return self.logits(hidden)

    def score(self, hidden: np.ndarray, targets: np.ndarray, *, greedy: bool) -> Scores:
        return score_logits(self.head(self._tensor(hidden)), targets, greedy=greedy)

    def future(self, checkpoint: Checkpoint, *, exact: bool = False) -> TorchFuture:
        heads = checkpoint.build_future()
        if heads is None:
            raise ValueError(f"{checkpoint.source} has no future-token heads")
        return TorchFuture(heads.to(self.device), self.module.embedding)

    @torch.inference_mode()
    def states(self, cache: ModelCache, feeds: Sequence[Feed]) -> Tensor:
        """The result of `hidden`, as a tensor left on the device."""
        for feed in feeds:
            cache.write_tokens(feed.slot, feed.start, feed.tokens)
        if not cache.saved:
            return self._one_pass(cache, [Span(*feed) for feed in feeds])
        with cache.saved.plan(feeds) as spans:
            results: dict[int, Tensor] = {}  # a slot's last span has its outputs
            for batch in _in_passes(spans):
                parts = self._one_pass(cache, batch).split([span.outputs for span in batch])
                results |= {span.slot: part for span, part in zip(batch, parts, strict=True)}
            return torch.cat([results[feed.slot] for feed in feeds if feed.slot in results])

    @torch.inference_mode()
    def head(self, states: Tensor) -> Tensor:
        """The result of `logits`, as a tensor left on the device."""
        return self.module.logits(states.to(self._dtype)).float()

    def _one_pass(self, cache: ModelCache, feeds: Sequence[Span]) -> Tensor:
        # Short feeds are padded on the right, where the causal mask hides the padding from them.
        shape = (len(feeds), max(len(feed.tokens) for feed in feeds))
        tokens = np.zeros(shape, dtype=np.int64)
        positions = np.full(shape, cache.capacity, dtype=np.int64)
        wanted = np.zeros(shape, dtype=np.bool_)
        for row, feed in enumerate(feeds):
            count = len(feed.tokens)
            tokens[row, :count] = feed.tokens
            positions[row, :count] = np.arange(feed.start, feed.start + count)
            wanted[row, count - feed.outputs : count] = True
        hidden = self.module.hidden(self._tensor(tokens), self._place(cache, feeds, self._tensor(positions)))
        return hidden.flatten(0, 1)[self._tensor(np.flatnonzero(wanted))]

    def _place(self, cache: ModelCache, feeds: Sequence[Span], positions: Tensor) -> Placement:
        slots = [feed.slot for feed in feeds]
        slot_ids = torch.tensor(slots, device=self.device)
        adjacent = slots == list(range(slots[0], slots[0] + len(slots)))
        mask = None
        if any(feed.start for feed in feeds):
            visible = max(feed.start + len(feed.tokens) for feed in feeds)
            mask = torch.arange(visible, device=self.device) <= positions[:, None, :, None]
        rows = slice(slots[0], slots[-1] + 1) if adjacent else slot_ids
        states = (
            self._tensor(np.array([(feed.before, feed.after) for feed in feeds]).T) if cache.saved else None
        )
        return Placement(cache, slot_ids, rows, positions, mask, states)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _in_passes(spans: Iterable[Span]) -> list[list[Span]]:
    """Batches of spans of one length, as padding would enter a state. Each follows those it depends on."""
    passes: list[list[Span]] = []
    # The first pass in which a slot may be fed, a row read, and a row written.
    to_feed, to_read, to_write = Counter[int](), Counter[int](), Counter[int]()
    for span in spans:
        at = max(to_feed[span.slot], to_read[span.before], to_write[span.after])
        while at < len(passes) and len(passes[at][0].tokens) != len(span.tokens):
            at += 1
        if at == len(passes):
            passes.append([])
        passes[at].append(span)
        to_write[span.before] = max(to_write[span.before], at)  # a pass reads all its rows before it writes
        to_feed[span.slot] = to_read[span.after] = to_write[span.after] = at + 1
    return passes
