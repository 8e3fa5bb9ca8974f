"""Drafters for speculative decoding: prompt lookup, future-token heads, or a smaller model."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.base import Engine, Future
from gptcli.engines.slots import SlotInput, Slots
from gptcli.errors import RunError
from gptcli.generation.logits import TokenChooser
from gptcli.generation.prompts import last_tokens
from gptcli.generation.sequence import Sequence
from gptcli.sampling.processors import process


class DraftToken(NamedTuple):
    token: int
    confidence: float  # the drafter's own estimate that it is right


@dataclass(eq=False)
class Draft:
    """The draft tokens for one sequence in one step."""

    sequence: Sequence
    slot: int
    state: np.ndarray | None = None  # for heads: the hidden state behind the last token, (1, width)
    guesses: list[DraftToken] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        """The sequence's window, and then the guesses."""
        return self.sequence.window + [guess.token for guess in self.guesses]


class Drafter(Protocol):
    is_free: bool  # whether a guess takes next to no time
    longest: int  # the most guesses that it can make in a row
    needs_states: bool  # whether it needs the model's hidden states, as `Draft.state`

    def guess(self, drafts: list[Draft]) -> list[DraftToken | None]:
        """One more token for each draft. All have the same options, and as many guesses so far."""


class Lookup:
    """Prompt lookup decoding (Saxena, 2023): draft what followed the last time the text ended this way."""

    is_free = True
    longest = 64
    needs_states = False
    _CONFIDENCE_BY_MATCH = ((12, 0.95), (6, 0.75), (4, 0.55), (3, 0.45), (2, 0.25), (1, 0.1))

    def __init__(self) -> None:
        self._texts: dict[Draft, str] = {}

    def guess(self, drafts: list[Draft]) -> list[DraftToken | None]:
        # With a character for each token, the search is that of `str`, in C.
        self._texts = {
            draft: self._texts[draft] + chr(draft.guesses[-1].token)
            if draft.guesses
            else "".join(map(chr, draft.tokens))
            for draft in drafts
        }
        return [self._after_longest_match(text) for text in self._texts.values()]

    def _after_longest_match(self, text: str) -> DraftToken | None:
        for length, confidence in self._CONFIDENCE_BY_MATCH:
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                return DraftToken(ord(text[start + length]), confidence)
        return None


class Heads:
    """Drafts with the model's future-token heads, each fed the previous state and token."""

    needs_states = True
    is_free = False

    def __init__(self, engine: Engine, future: Future, checkpoint: Checkpoint) -> None:
        self.longest = future.count
        self._engine, self._future = engine, future
        self._chooser = TokenChooser(checkpoint.tokenizer, engine.arch.vocab_size)

    def guess(self, drafts: list[Draft]) -> list[DraftToken | None]:
        rows = [draft.state for draft in drafts if draft.state is not None]
        states = rows[0] if len(rows) == 1 else np.concatenate(rows)
        states = self._future(len(drafts[0].guesses), states, [draft.tokens[-1] for draft in drafts])
        for row, draft in enumerate(drafts):
            draft.state = states[row : row + 1]
        return _sample_guesses(self._engine, states, drafts, self._chooser)


class SmallerModel:
    """Drafts with another model of the same vocabulary, which has a slot for each of the target's."""

    longest = 64
    needs_states = is_free = False

    def __init__(self, engine: Engine, target: Slots, checkpoint: Checkpoint) -> None:
        self._slots = Slots(engine, target.cache.slots, min(target.cache.capacity, engine.arch.context))
        self._tokenizer = checkpoint.tokenizer
        self._chooser = TokenChooser(checkpoint.tokenizer, engine.arch.vocab_size)

    def guess(self, drafts: list[Draft]) -> list[DraftToken | None]:
        states = self._slots.hidden({draft.slot: SlotInput(self._window(draft.tokens)) for draft in drafts})
        return _sample_guesses(self._slots.engine, states, drafts, self._chooser)

    def _window(self, tokens: list[int]) -> list[int]:
        """The last tokens that fit the draft model's context. The window slides by half of it at a time."""
        capacity = self._slots.cache.capacity
        half = max(capacity // 2, 1)
        forgotten = max(math.ceil((len(tokens) - capacity) / half), 0) * half
        return last_tokens(tokens, len(tokens) - forgotten, self._tokenizer)


def _sample_guesses(
    engine: Engine, states: np.ndarray, drafts: list[Draft], chooser: TokenChooser
) -> list[DraftToken | None]:
    """Sample with the random number that the target will use, so that similar logits give the same token."""
    logits = engine.rough_logits(states, [token for each in drafts for token in each.sequence.window])
    guesses: list[DraftToken | None] = []
    for row, draft in zip(logits, drafts, strict=True):
        sequence = draft.sequence
        try:
            row = process(row, chooser.processors(sequence, constrained=not draft.guesses))
            token, _ = sequence.sampler.choose(row, sequence.uniform(ahead=len(draft.guesses)))
            guesses.append(DraftToken(token, _confidence(row, token)))
        except RunError:  # a broken drafter need not break the sample
            guesses.append(None)
    return guesses


def _confidence(logits: np.ndarray, token: int) -> float:
    """A draft token's confidence, √p, since models agree more often than its probability p says."""
    own = logits.item(token)
    rivals = logits[logits >= own - 6]  # the rest count for little
    return float(np.exp(np.minimum(rivals - own, 50)).sum()) ** -0.5
