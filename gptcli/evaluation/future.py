"""The loss of a model's future-token heads, each given the true tokens before its own."""

from functools import cached_property

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.data.tokens import Marked
from gptcli.engines.base import Engine, Future
from gptcli.evaluation.scoring import score_targets


class FutureTally:
    def __init__(self, engine: Engine, checkpoint: Checkpoint) -> None:
        self._engine, self._checkpoint = engine, checkpoint
        self.heads = checkpoint.future_tokens
        self._nats, self._tokens = np.zeros(self.heads), np.zeros(self.heads, np.int64)

    @cached_property
    def _future(self) -> Future:
        return self._engine.future(self._checkpoint, exact=True)

    def add(self, window: Marked, states: np.ndarray) -> None:
        """Add a window's losses. `states` are the hidden states that predict its last tokens."""
        if states.shape[1] != self._engine.arch.width:  # an edited `forward` gives no hidden states
            return
        for index in range(min(self.heads, len(states) - 1)):
            # Each head is told the token that its state predicted, which leaves out the last state.
            states = self._future(index, states[:-1], window.tokens[-len(states) : -1].tolist())
            first = len(window.tokens) - len(states)
            if (rows := np.flatnonzero(window.scored[first:])).size:
                scores = score_targets(self._engine, states[rows], window.tokens[first:][rows])
                self._nats[index] -= scores.logprobs.sum()
                self._tokens[index] += rows.size

    def losses(self) -> list[float | None]:
        """Each head's mean loss. None for a head that looks further than the text or the context reaches."""
        return [
            float(nats / count) if count else None
            for nats, count in zip(self._nats, self._tokens, strict=True)
        ]
