"""Saved recurrent states, which let a slot go back to an earlier token although a state cannot rewind.

A state depends only on the tokens before it. So a feed goes on from the latest state that any slot has
saved within its text, and reads again the few tokens in between. This file decides where states are saved,
for all engines, which only hold them in numbered rows. Slots share a state until they move on from it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

NO_STATE = -1  # at the start of a text
STATES_PER_SLOT = 3

# A slot keeps the state at its `end`, one near the end of its last `prompt`, and a `spare` one: before tokens
# that may be rejected, or further back in the prompt. A `branch` is where texts part, as after an
# instruction. The last few of those are kept for all slots.
_Role = Literal["end", "prompt", "spare", "branch"]
_BRANCHES = 4
# Tokens before a prompt's end. Chat templates rewrite the last few, and the next question replaces more.
_MARGINS = (128, 16)
_CHEAP_REPLAY = 4  # tokens, which add little to a pass


class Span(NamedTuple):
    """A `Feed` that takes the state in row `before` to row `after`. It may read what earlier spans write."""

    slot: int
    start: int
    tokens: Sequence[int]
    outputs: int
    before: int = NO_STATE
    after: int = NO_STATE


@dataclass(eq=False)
class _State:
    row: int
    tokens: tuple[int, ...] = ()
    users: int = 0  # without any, it stays valid until its row is needed

    def begins(self, text: tuple[int, ...]) -> bool:
        length = len(self.tokens)
        return (
            0 < length <= len(text) and text[length - 1] == self.tokens[-1] and text[:length] == self.tokens
        )


def state_rows(slots: int) -> int:
    """The number of states that a cache with this many slots must have room for."""
    return STATES_PER_SLOT * slots + _BRANCHES


class SavedStates:
    def __init__(self, slots: int) -> None:
        self._texts: list[tuple[int, ...]] = [()] * slots
        self._forget()

    @contextmanager
    def plan(self, feeds: Iterable[tuple[int, int, Sequence[int], int]]) -> Iterator[list[Span]]:
        """The spans that compute these feeds, to be run in order. If that fails, no state is trusted."""
        texts = self._texts.copy()
        try:
            yield [span for feed in feeds for span in self._spans(*feed)]
        except BaseException:
            self._texts = texts
            self._forget()
            raise

    def copy(self, source: int, target: int, length: int) -> None:
        """Give `target` the first `length` tokens of `source`, and a share in their states."""
        kept = {role: state for role, state in self._kept[source].items() if len(state.tokens) <= length}
        self._texts[target] = self._texts[source][:length]
        self._drop_after(target, 0)
        for role, state in kept.items():
            self._keep(target, role, state)

    def _forget(self) -> None:
        self._states = [_State(row) for row in range(state_rows(len(self._texts)))]
        self._kept: list[dict[_Role, _State]] = [{} for _ in self._texts]
        self._branches: list[_State] = []  # the first is the next to go

    def _spans(self, slot: int, start: int, tokens: Sequence[int], outputs: int) -> Iterator[Span]:
        if not (0 <= slot < len(self._texts) and 0 <= start <= len(self._texts[slot])):
            raise ValueError(f"slot {slot} of the cache does not have {start} tokens")
        if not 0 <= outputs <= len(tokens):
            raise ValueError("a feed asks for more outputs than it has tokens")
        earlier, end = self._texts[slot][:start], self._kept[slot].get("end")
        text = self._texts[slot] = earlier + tuple(tokens)
        if len(tokens) == outputs == 1 and end and end.users == 1 and len(end.tokens) == start:
            end.tokens = text  # a step of decoding, for which the rest would slow a tiny model
            yield Span(slot, start, tokens, 1, end.row, end.row)
            return
        state = end if end and len(end.tokens) == start else self._latest(earlier)
        known = len(state.tokens) if state else 0
        is_branch = not (state and state is end and state.users == 1)
        self._drop_after(slot, start)

        for position, role in self._stops(slot, known, start, len(text) - outputs, is_branch):
            if position > known:
                before = state.row if state else NO_STATE
                if not state or state.users:  # else it is updated in place
                    state = next(each for each in self._states if not each.users)
                state.tokens = text[:position]
                yield Span(slot, known, text[known:position], outputs * (role == "end"), before, state.row)
                known = position
            if state:
                self._keep(slot, role, state)

    def _stops(
        self, slot: int, known: int, start: int, sure: int, is_branch: bool
    ) -> Iterator[tuple[int, _Role]]:
        """The positions at which to save a state, in order. The tokens from `sure` on need outputs."""
        end = len(self._texts[slot])
        if sure > start:  # a prompt, or a part of one
            if is_branch:
                yield start, "branch"
            if "prompt" not in self._kept[slot]:
                yield start, "prompt"
            yield from ((sure - margin, "prompt") for margin in _MARGINS if sure - margin > start)
        if end - sure > 1 or (sure == start and start - known > _CHEAP_REPLAY):
            yield sure, "spare"
        yield end, "end"

    def _latest(self, text: tuple[int, ...]) -> _State | None:
        found = (state for state in self._states if state.begins(text)) if text else ()
        return max(found, key=lambda state: len(state.tokens), default=None)

    def _keep(self, slot: int, role: _Role, state: _State) -> None:
        kept, text = self._kept[slot], self._texts[slot]
        replaced = None
        if role == "branch":
            if state not in self._branches:
                replaced = self._branches.pop(0) if len(self._branches) == _BRANCHES else None
                self._branches.append(state)
                state.users += 1
            # Those within this text go last, and of them the earliest, which the most texts have in common.
            self._branches.sort(key=lambda each: each.begins(text) and 1 / len(each.tokens))
        else:
            state.users += 1
            if role == "prompt" and role in kept:
                state, kept[role], role = kept[role], state, "spare"
            replaced, kept[role] = kept.get(role), state
        if replaced:
            replaced.users -= 1

    def _drop_after(self, slot: int, length: int) -> None:
        """Let go of a slot's end, and of its states beyond `length`."""
        kept = self._kept[slot]
        for role in [role for role, state in kept.items() if role == "end" or len(state.tokens) > length]:
            kept.pop(role).users -= 1
