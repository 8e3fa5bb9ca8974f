"""The one-token step with fixed shapes and addresses, so that a GPU can replay it as one CUDA graph.

A step is hundreds of tiny kernels, and launching them one by one takes longer than running them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gptcli.engines.base import Feed
from gptcli.model.cache import KVCache, Placement
from gptcli.model.transformer import Transformer

Step = Callable[[], Tensor]

_FEWEST_VISIBLE = 256


class StaticStep:
    """Runs every slot of one cache. A slot with no feed writes to the cache's spare position."""

    def __init__(self, module: Transformer, cache: KVCache, record: Callable[[Step], Step]) -> None:
        self._module, self._cache, self._record = module, cache, record
        device = cache.keys.device
        self._slots = torch.arange(cache.slots, device=device)
        self._inputs = torch.zeros((2, cache.slots, 1), dtype=torch.int64, device=device)  # ids, positions
        self._recorded: dict[int, Step] = {}

    def __call__(self, feeds: Sequence[Feed]) -> Tensor:
        """Float32 logits, (feeds, vocab), for feeds of one token each."""
        cache = self._cache
        tokens, positions = [0] * cache.slots, [cache.capacity] * cache.slots
        for feed in feeds:
            tokens[feed.slot], positions[feed.slot] = feed.tokens[0], feed.start
        self._inputs.copy_(torch.tensor([tokens, positions])[..., None])

        # A graph for each power of two, so that a short text does not attend over a long, empty cache.
        visible = min(
            max(1 << max(feed.start for feed in feeds).bit_length(), _FEWEST_VISIBLE), cache.capacity
        )
        if visible not in self._recorded:
            self._recorded[visible] = self._record(
                _step(self._module, cache, self._slots, self._inputs, visible)
            )
        logits = self._recorded[visible]()
        rows = [feed.slot for feed in feeds]
        # Either way a copy, as the next replay writes over the graph's output.
        return logits.clone() if rows == list(range(cache.slots)) else logits[rows]


def _step(module: Transformer, cache: KVCache, slots: Tensor, inputs: Tensor, visible: int) -> Step:
    def step() -> Tensor:
        tokens, positions = inputs  # each (slots, 1)
        mask = torch.arange(visible, device=inputs.device) <= positions[:, None, :, None]
        hidden = module.hidden(tokens, Placement(cache, slots, slice(None), positions, mask))
        return module.logits(hidden[:, 0]).float()

    return step


def capture(step: Step, device: torch.device) -> Step:
    """Running a step again only writes the same keys and values again, so the trial run does no harm."""
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # also what restores the current stream if the capture fails
            step()  # libraries set themselves up on first use, which cannot be captured
            with torch.cuda.graph(graph, stream=stream):
                output = step()
        torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay
