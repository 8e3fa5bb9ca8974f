"""Choosing a sequence's next token: which processors its logits pass through, and the token's score."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gptcli.config.schema import SamplingConfig
from gptcli.engines.base import Drawn, NextDraw
from gptcli.errors import RunError
from gptcli.generation.events import Scored
from gptcli.generation.sequence import Sequence
from gptcli.sampling.processors import Mask, Processor, ban, bias_and_penalties, process
from gptcli.sampling.sampler import BROKEN_LOGITS, top_ids
from gptcli.tokenizer.base import Tokenizer

# The token that spans two cumulative probabilities of a row's softmax, if one does, and its log-probability.
Quantile = Callable[[np.ndarray, float, float], tuple[int, float] | None]


class TokenChooser:
    """Runs a sequence's processors and its sampler on a row of logits."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, quantile: Quantile | None = None) -> None:
        """`quantile` is an engine's quicker arithmetic for a draw with no settings, with the same result."""
        pieces = tokenizer.pieces
        gaps = [token for token, piece in enumerate(pieces) if piece is None]
        undecodable = [*gaps, *range(len(pieces), vocab_size)]
        self._bans = [ban(np.array(undecodable))] if undecodable else []
        self._quantile = None if undecodable else quantile
        self._vocab_size = vocab_size
        self._healing_tokens = functools.lru_cache(maxsize=16)(functools.partial(_healing_tokens, pieces))

    def next_draw(self, sequence: Sequence) -> NextDraw:
        """The next draw of a sequence that `can_narrow`, for a device to make."""
        corrections = bias_and_penalties(sequence.options, sequence.seen, sequence.counts)
        return NextDraw(self._bans + corrections, sequence.sampler, sequence.uniform())

    def choose(self, logits: Drawn, sequence: Sequence) -> Scored:
        """The sequence's next token, from its row of logits unless a device has drawn it already."""
        if isinstance(logits, tuple):
            return Scored(*logits, [])
        constraint, sampler = sequence.constraint, sequence.sampler
        quantile = self._quantile if sequence.draws_from_softmax and not sequence.unfinished else None
        if quantile and (found := quantile(logits, *sampler.bounds(sequence.uniform()))):
            return Scored(*found, [])
        if constraint and (forced := sequence.forced):
            result = scored(logits, forced[0], sequence.alternatives)
            if not math.isfinite(result.logprob):
                raise RunError(BROKEN_LOGITS)
            return result
        # A mask takes long to work out, and most draws would pass it. To mask only after a forbidden draw
        # gives each allowed token p + (1 - Z) p / Z = p / Z, as masking first does. Z is the allowed mass.
        masks_first = sampler.truncates or bool(sequence.unfinished)
        processed = process(logits, self.processors(sequence, constrained=masks_first))
        token, probability = sampler.choose(processed, sequence.uniform())
        if constraint and not masks_first and not constraint.allows(token):
            processed = Mask("constraint", constraint.allowed())(processed)
            token, probability = sampler.choose(processed, sequence.second_uniform())
        if processed is logits and sampler.is_softmax and not sequence.alternatives:
            return Scored(token, math.log(probability), [])  # it was drawn from the model's own distribution
        return scored(logits, token, sequence.alternatives)

    def processors(self, sequence: Sequence, *, constrained: bool = True) -> list[Processor]:
        """The processors for the sequence's next token, in order."""
        corrections = bias_and_penalties(sequence.options, sequence.seen, sequence.counts)
        constraint = sequence.constraint if constrained else None
        if unfinished := sequence.unfinished:
            healing = self._healing_tokens(unfinished, sequence.prompt.steps(unfinished))
            processors: list[Processor] = [self._mask_of("allowed", healing), *corrections]
            if constraint:
                processors.append(self._mask_of("constraint", constraint.after_healing(healing, unfinished)))
        else:
            processors = [*self._bans, *corrections]
            if constraint:
                processors.append(Mask("constraint", constraint.allowed()))
        return processors

    def _mask_of(self, name: str, ids: list[int]) -> Mask:
        allowed = np.zeros(self._vocab_size, np.bool_)
        allowed[ids] = True
        return Mask(name, allowed)


def can_narrow(sequence: Sequence) -> bool:
    """Whether the draw can do without the whole row of logits, which masks and alternatives need."""
    return not (sequence.unfinished or sequence.constraint or sequence.alternatives)


def _healing_tokens(pieces: list[bytes | None], unfinished: bytes, steps: tuple[bytes, ...]) -> list[int]:
    """For token healing: the tokens that begin with `unfinished`, or are in `steps`."""
    return [
        token for token, piece in enumerate(pieces) if (piece or b"").startswith(unfinished) or piece in steps
    ]


def sampler_settings(options: SamplingConfig) -> dict[str, Any]:
    """The sampler's keyword arguments, in the order of its steps."""
    return {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}


@np.errstate(over="ignore", invalid="ignore")
def scored(logits: np.ndarray, token: int, alternatives: int) -> Scored:
    """A token's log-probability under a row of logits, with the top `alternatives` of that row."""
    largest = logits.item(logits.argmax())
    weights = logits - largest
    log_total = largest + math.log(np.add.reduce(np.exp(weights, out=weights)))
    top = []
    if alternatives:
        ids = top_ids(logits, min(alternatives, len(logits))).tolist()
        top = sorted(((each, logits.item(each) - log_total) for each in ids), key=lambda pair: -pair[1])
    return Scored(token, logits.item(token) - log_total, top)
