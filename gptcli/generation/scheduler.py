"""The scheduler: one step of the decode loop, which feeds, samples and ends many sequences at once.

Sequences come and go between steps, each with its own options ("continuous batching": Yu et al.,
"Orca", 2022). `Decoder.run` drives it for a list of prompts, and the server for its clients.
"""

import time
from collections.abc import Container, Iterable
from functools import partial
from typing import cast

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.base import CANDIDATES, Drawn, Narrowing
from gptcli.engines.slots import SlotInput, Slots
from gptcli.errors import InputError, RunError
from gptcli.generation.events import Event, Failed, Finished, PromptScores, Scored, TokenDrawn
from gptcli.generation.logits import TokenChooser, can_narrow, scored
from gptcli.generation.sequence import Sequence
from gptcli.generation.speculation import Speculation

PROMPT_TOKENS_PER_STEP = 128
_SHORTEST_SHARED = 16  # tokens; a shorter prefix is not worth a copy, or a step's wait
_FORCED_PER_STEP = 128  # of all sequences, since each token has a row of logits


class Scheduler:
    """Runs a changing batch of sequences, one forward pass a step. It is not thread-safe."""

    def __init__(
        self,
        slots: Slots,
        checkpoint: Checkpoint,
        prompt_tokens_per_step: int = PROMPT_TOKENS_PER_STEP,
        speculation: Speculation | None = None,
    ) -> None:
        self.slots = slots
        self._source = checkpoint.source
        engine = slots.engine
        quantile = getattr(engine, "softmax_quantile", None)
        self._chooser = TokenChooser(checkpoint.tokenizer, engine.arch.vocab_size, quantile)
        narrows = isinstance(engine, Narrowing) and engine.arch.vocab_size > CANDIDATES
        self._narrowing = cast(Narrowing, engine) if narrows else None
        self._prompt_tokens_per_step = prompt_tokens_per_step
        self._speculation = speculation
        self._free = list(range(slots.cache.slots))  # the longest unused first
        self._active: dict[Sequence, int] = {}  # with their slots
        self._prompt_scores: dict[Sequence, list[Scored]] = {}  # of the prompts being scored

    @property
    def free(self) -> int:
        """The number of free slots."""
        return len(self._free)

    @property
    def active(self) -> int:
        return len(self._active)

    def add(self, sequence: Sequence) -> None:
        """Start a sequence in the free slot that has cached the most of its prompt."""
        vocab_size, capacity = self.slots.engine.arch.vocab_size, self.slots.cache.capacity
        if (
            not sequence.window
            or min(sequence.prompt.tokens) < 0
            or max(sequence.prompt.tokens) >= vocab_size
        ):
            raise InputError(f"A prompt needs at least one token, and ids from 0 to {vocab_size - 1}.")
        if sequence.capacity > capacity:
            raise InputError(
                f"The prompt and max_tokens need {sequence.capacity} tokens, but {capacity} fit."
            )
        if sequence.is_open_ended:
            sequence.capacity = capacity
        slot = self.slots.claim(self._free, sequence.window)
        self._free.remove(slot)
        self._active[sequence] = slot
        if sequence.score_prompt:
            self._prompt_scores[sequence] = []
        if not sequence.passes:  # else it goes on from a smaller slot
            sequence.started = sequence.prefilled = time.perf_counter()

    def preempt(self) -> list[Sequence]:
        """Take out the sequences that have outgrown their slots. They can go on in a larger cache."""
        capacity = self.slots.cache.capacity
        outgrown = [sequence for sequence in self._active if len(sequence.window) > capacity]
        for sequence in outgrown:
            self.cancel(sequence)
        return outgrown

    def cancel(self, sequence: Sequence) -> None:
        """Free the sequence's slot, if it has one. The sequence gives no more events."""
        if sequence in self._active:
            self._free.append(self._active.pop(sequence))
            self._prompt_scores.pop(sequence, None)

    def clear(self) -> None:
        """Cancel all sequences, also after a step that was cut short. The cache keeps what it holds."""
        self._free, self._active, self._prompt_scores = list(range(self.slots.cache.slots)), {}, {}

    def step(self) -> list[Event]:
        """One forward pass, shared by all. If the engine raises, no sequence has changed."""
        events = self._decode(tokens) if (tokens := self._last_tokens()) else self._advance(self._plan())
        for sequence in tuple(self._active):
            if sequence.finish_reason and sequence not in self._prompt_scores:
                self.cancel(sequence)
                events.append(Finished(sequence, sequence.sample(self._source, self.slots.engine.name)))
        return events

    def _last_tokens(self) -> list[tuple[int, int]] | None:
        """Each slot with its sequence's last token, or None unless this is a plain one-token step."""
        if self._speculation:
            return None
        tokens = []
        for sequence, slot in self._active.items():
            if not (sequence.passes and self.slots.lacks_one(slot, sequence.window)) or (
                sequence.constraint and sequence.forced
            ):
                return None
            tokens.append((slot, sequence.window[-1]))
        return tokens

    def _decode(self, tokens: list[tuple[int, int]]) -> list[Event]:
        """A step of one token for each sequence. It skips `_plan`, which would slow a small model."""
        logits: np.ndarray | list[Drawn]
        if self._narrowing and all(map(can_narrow, self._active)):
            draws = [self._chooser.next_draw(sequence) for sequence in self._active]
            logits = self.slots.extend(tokens, partial(self._narrowing.draw, draws=draws))
        else:
            logits = self.slots.extend(tokens, self.slots.engine.forward)
        events: list[Event] = []
        for row, sequence in enumerate(tuple(self._active)):
            sequence.passes += 1
            events.append(self._draw_one(sequence, logits[row]))
        return events

    def _plan(self) -> dict[Sequence, SlotInput]:
        """Each sequence's input for this step. Long prompts are prefilled in chunks, to stall no other."""
        inputs: dict[Sequence, SlotInput] = {}
        behind: dict[Sequence, int] = {}  # those still in their prompts, with the tokens read
        for sequence, slot in self._active.items():
            if sequence in self._prompt_scores:
                behind[sequence] = len(self._prompt_scores[sequence])
            elif not sequence.finish_reason and (known := self._cached(sequence, slot, behind)) is not None:
                inputs[sequence] = SlotInput(sequence.window)
                if known < len(sequence.window) - 1:
                    behind[sequence] = known
                if sequence.cached_tokens is None:
                    sequence.cached_tokens = known
        if behind:
            share = max(self._prompt_tokens_per_step // len({tuple(each.window) for each in behind}), 1)
            for sequence, start in behind.items():
                part = sequence.window[: start + share]
                if sequence in self._prompt_scores:
                    inputs[sequence] = SlotInput(part, len(part) - start)
                elif len(part) < len(sequence.window):
                    inputs[sequence] = SlotInput(part, 0)
        for sequence, guesses in self._guesses(inputs, behind).items():
            inputs[sequence] = SlotInput(sequence.window + guesses, 1 + len(guesses))
        return inputs

    def _cached(self, sequence: Sequence, slot: int, prefilling: Iterable[Sequence]) -> int | None:
        """The cached tokens of a sequence, after taking any prefix that another slot has.

        None if it should wait, because one of the `prefilling` sequences is computing more of its prefix.
        """
        window, stem = sequence.window, sequence.window[:-1]
        known = self.slots.share_prefix(slot, stem, _SHORTEST_SHARED)
        if (end := known + _SHORTEST_SHARED) > len(stem):
            return known
        opening = window[:end]  # samples of one prompt need not wait, as a pass feeds that only once
        waits = any(other.window[:end] == opening and other.window != window for other in prefilling)
        return None if waits else known

    def _guesses(
        self, inputs: dict[Sequence, SlotInput], behind: Container[Sequence]
    ) -> dict[Sequence, list[int]]:
        """The tokens to feed before they are drawn: those that a constraint forces, or else a draft's."""
        guesses = {}
        for sequence, (_, outputs) in inputs.items():
            if sequence.constraint and outputs and sequence not in self._prompt_scores and sequence.forced:
                guesses[sequence] = sequence.forced[
                    : min(sequence.room, max(_FORCED_PER_STEP // len(inputs), 1))
                ]
        if self._speculation:
            decoding = {
                each: self._active[each]
                for each in inputs
                if each.passes and each not in behind and each not in guesses
            }
            guesses |= self._speculation.propose(decoding, timed=0 < len(decoding) == len(inputs))
        return guesses

    def _advance(self, inputs: dict[Sequence, SlotInput]) -> list[Event]:
        if not inputs:
            return []
        by_slot = {self._active[sequence]: given for sequence, given in inputs.items()}
        states = self.slots.hidden(by_slot) if self._speculation and self._speculation.needs_states else None
        logits = self.slots.forward(by_slot) if states is None else self.slots.engine.logits(states)

        events: list[Event] = []
        drawn: dict[Sequence, list[int]] = {}
        last_states: dict[Sequence, np.ndarray] = {}
        end = 0
        for sequence, (tokens, outputs) in inputs.items():
            end += outputs
            if not sequence.passes:
                sequence.prefilled = time.perf_counter()
            if sequence in self._prompt_scores:
                events += self._score_prompt(sequence, len(tokens), logits[end - outputs : end])
            if len(tokens) >= len(sequence.window) and not sequence.finish_reason:
                guesses = tokens[len(sequence.window) :]
                first = end - 1 - len(guesses)
                sequence.passes += 1
                drawn[sequence] = self._draw(sequence, logits[first:end], guesses, events)
                if states is not None and drawn[sequence]:
                    last_states[sequence] = states[first + len(drawn[sequence]) - 1][None]
        if self._speculation:
            self._speculation.record(drawn, last_states)
        return events

    def _score_prompt(self, sequence: Sequence, read: int, logits: np.ndarray) -> list[Event]:
        scores = self._prompt_scores[sequence]
        following = sequence.window[len(scores) + 1 : read + 1]
        scores += (scored(*pair, sequence.alternatives) for pair in zip(logits, following, strict=False))
        if read < len(sequence.window):
            return []
        return [PromptScores(sequence, self._prompt_scores.pop(sequence))]

    def _draw(
        self, sequence: Sequence, logits: np.ndarray, guesses: list[int], events: list[Event]
    ) -> list[int]:
        """Sample from one row after another, for as long as the guesses that were fed are right."""
        drawn: list[int] = []
        for row in logits:
            events.append(token := self._draw_one(sequence, row))
            if isinstance(token, Failed):
                break
            drawn.append(token.id)
            # If the token just drawn is the one that was guessed and fed, the next row holds the very
            # logits that another pass would give. So drafts save passes, and change nothing.
            if sequence.finish_reason or (
                self._speculation and not self._speculation.accepts(guesses, drawn)
            ):
                break
        return drawn

    def _draw_one(self, sequence: Sequence, logits: Drawn) -> TokenDrawn | Failed:
        try:
            token, logprob, top = self._chooser.choose(logits, sequence)
            return TokenDrawn(sequence, token, logprob, top, sequence.append(token, logprob))
        except RunError as error:
            self.cancel(sequence)
            return Failed(sequence, error)
