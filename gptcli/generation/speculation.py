"""Speculative decoding (Leviathan et al., 2023): how many draft tokens to verify in the next pass.

A pass over a few tokens takes little longer than over one, as most of its time goes to fetching weights.
The scheduler draws every token just as it would without a draft, so nothing here can change the text.
A draft grows while it is likely to be accepted. Whether drafting pays at all is timed (payoff.py).
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gptcli.generation.drafters import Draft, Drafter, DraftToken
from gptcli.generation.payoff import Payoff
from gptcli.generation.sequence import Sequence

DRAFT_TOKENS = 12

_TOKEN_COST = 0.15  # what one more token adds to a pass over one
_PRIOR_WEIGHT = 4  # in guesses
_DECAY = 0.97


@dataclass
class _AcceptanceRate:
    """The share of draft tokens that were accepted, as a moving average."""

    hits: float = 0.0
    tries: float = 0.0

    def chance(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.tries + _PRIOR_WEIGHT)

    def add(self, hit: bool) -> None:
        self.hits, self.tries = _DECAY * self.hits + hit, _DECAY * self.tries + 1


class Speculation:
    def __init__(
        self,
        drafter: Drafter,
        most: int | None,
        clock: Callable[[], float],
        on_switch_off: Callable[[float], None],
    ) -> None:
        """`on_switch_off` is called with the measured speed-up whenever the draft is switched off."""
        self._clock, self._on_switch_off = clock, on_switch_off
        # Lookup costs next to nothing where it finds nothing, and the next line may be one that it can copy.
        needed = 0.93 if drafter.is_free else 1.02
        self._payoffs: dict[int, Payoff] = defaultdict(lambda: Payoff(needed))  # by batch size
        self._timing: tuple[Payoff, float, float] | None = None  # with the start and end of the drafting
        self.needs_states = drafter.needs_states
        self._drafter = drafter
        self._most = min(most or DRAFT_TOKENS, drafter.longest)
        self._by_confidence: dict[int, _AcceptanceRate] = defaultdict(_AcceptanceRate)
        self._overall = _AcceptanceRate()
        self._drafts: list[Draft] = []
        self._states: dict[Sequence, np.ndarray] = {}

    def propose(self, slots: dict[Sequence, int], *, timed: bool) -> dict[Sequence, list[int]]:
        """The guesses to feed after each sequence's window. A pass with other work is not `timed`."""
        payoff, started = self._payoffs[len(slots)], self._clock()
        self._drafts = [
            Draft(sequence, slot, self._states.get(sequence))
            for sequence, slot in slots.items()
            # A window that is read again in parts leaves no state.
            if payoff.drafts and sequence.room and (sequence in self._states or not self.needs_states)
        ]
        # In a larger batch the weights are shared already, and a guess costs nearly as much as a sure token.
        fed = self._grow(payoff, _TOKEN_COST * len(slots) / (1 + _TOKEN_COST * (len(slots) - 1)))
        self._timing = (payoff, started, self._clock()) if timed else None
        return fed

    def record(self, drawn: dict[Sequence, list[int]], states: dict[Sequence, np.ndarray]) -> None:
        """Update the acceptance rates from the tokens that the pass drew, and keep the last hidden states."""
        self._states = states
        for draft in self._drafts:
            for guess, token in zip(draft.guesses, drawn.get(draft.sequence, ()), strict=False):
                self._rate_for(guess).add(guess.token == token)
                self._overall.add(guess.token == token)
        if self._timing:
            payoff, started, drafted = self._timing
            was_off = payoff.is_off
            payoff.add(drafted - started, self._clock() - drafted, sum(map(len, drawn.values())) / len(drawn))
            if payoff.is_off and not was_off:
                self._on_switch_off(payoff.speedup)

    def accepts(self, draft: list[int], drawn: list[int]) -> bool:
        """Whether the draft has been right so far. Only an exact match keeps the model's distribution."""
        return draft[: len(drawn)] == drawn

    def chance(self, guess: DraftToken) -> float:
        """The chance that a guess is right, by how earlier ones of similar confidence have fared."""
        # A model can be sure and always wrong. A long match of lookup's is good whatever came before.
        trust = 1.0 if self._drafter.is_free else self._overall.chance(prior=1.0)
        return self._rate_for(guess).chance(prior=min(guess.confidence, trust))

    def _grow(self, payoff: Payoff, token_cost: float) -> dict[Sequence, list[int]]:
        """Extend the drafts, and return the guesses that are worth feeding. Costs are shares of a pass."""
        fed: dict[Sequence, list[int]] = defaultdict(list)
        growing = dict.fromkeys(self._drafts, 1.0)  # with the chance that all their guesses are right
        while growing:
            chances, growing, started = growing, {}, self._clock()
            guesses = self._drafter.guess(list(chances))
            guess_cost = payoff.in_passes(self._clock() - started)
            for (draft, so_far), guess in zip(chances.items(), guesses, strict=True):
                if guess is None:
                    continue
                draft.guesses.append(guess)
                chance = self.chance(guess)
                if so_far * chance > token_cost and _is_permitted(draft):
                    fed[draft.sequence].append(guess.token)
                    # The next guess is taken to be as likely as this one.
                    is_worth_more = so_far * chance**2 > token_cost + guess_cost
                    if is_worth_more and len(draft.guesses) < min(draft.sequence.room, self._most):
                        growing[draft] = so_far * chance
        return fed

    def _rate_for(self, guess: DraftToken) -> _AcceptanceRate:
        return self._by_confidence[min(int(10 * guess.confidence), 9)]


def _is_permitted(draft: Draft) -> bool:
    """Whether the constraint, if any, allows the guesses. A forbidden guess could never be drawn."""
    constraint = draft.sequence.constraint
    return not constraint or constraint.permits([guess.token for guess in draft.guesses])
