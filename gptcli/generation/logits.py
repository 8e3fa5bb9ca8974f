"""What happens to the logits before the sampler (masks, bias, penalties), and tokens' log-probabilities."""

import functools
import math

import numpy as np

from gptcli import sampling
from gptcli.config.schema import SamplingConfig
from gptcli.engines.base import Candidates
from gptcli.errors import InputError, RunError
from gptcli.generation.events import Scored
from gptcli.generation.sequence import Sequence
from gptcli.tokenizer.base import Tokenizer


class LogitsProcessor:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        pieces = tokenizer.pieces
        gaps = [token for token, piece in enumerate(pieces) if piece is None]
        self.banned = (*gaps, *range(len(pieces), vocab_size))
        self._undecodable = np.array(self.banned, np.int64)
        self._healing = functools.lru_cache(maxsize=16)(functools.partial(_healing, pieces))

    def choose(self, logits: np.ndarray | Candidates, sequence: Sequence) -> Scored:
        """The sequence's next token, from its row of logits or, if `can_narrow`, from its candidates."""
        constraint, sampler = sequence.constraint, sequence.sampler
        if isinstance(logits, Candidates):
            place = sampler.choose_among(logits.logits, logits.rest, sequence.uniform())
            if place is not None:
                return Scored(logits.ids.item(place), logits.logits.item(place) - logits.log_total, [])
            logits = logits.whole_row()
        if constraint and (forced := sequence.forced):
            result = scored(logits, forced[0], sequence.alternatives)
            if not math.isfinite(result.logprob):
                raise RunError(sampling.BROKEN_LOGITS)
            return result
        # A mask takes long to work out, and most draws would pass it. To mask only after a forbidden draw
        # gives each allowed token p + (1 - Z) p / Z = p / Z, as masking first does. Z is the allowed mass.
        masks_first = sampler.truncates or bool(sequence.unfinished)
        processed = self.process_row(logits, sequence, constrained=masks_first)
        token, probability = sampler.choose(processed, sequence.uniform())
        if constraint and not masks_first and not constraint.allows(token):
            processed = _masked(processed, constraint.allowed())
            token, probability = sampler.choose(processed, sequence.second_uniform())
        if processed is logits and sampler.is_softmax and not sequence.alternatives:
            return Scored(token, math.log(probability), [])  # it was drawn from the model's own distribution
        return scored(logits, token, sequence.alternatives)

    def process(self, logits: np.ndarray, sequences: list[Sequence]) -> np.ndarray:
        """`process_row` for a row of logits for each sequence."""
        return np.stack([self.process_row(*pair) for pair in zip(logits, sequences, strict=True)])

    def process_row(self, logits: np.ndarray, sequence: Sequence, *, constrained: bool = True) -> np.ndarray:
        """The logits as the sampler gets them, with -inf for what may not be drawn."""
        stages = self.stages(logits, sequence, constrained=constrained)
        return stages[-1][1] if stages else logits

    def stages(
        self, logits: np.ndarray, sequence: Sequence, *, constrained: bool = True
    ) -> list[tuple[str, np.ndarray]]:
        """The name of each stage that is on, and the logits after it. The row itself is not changed."""
        options, unfinished, stages = sequence.options, sequence.unfinished, []
        if unfinished:
            healing = self._healing(unfinished, sequence.prompt.steps(unfinished))
            stages.append(("allowed", logits := _only(logits, healing)))
        elif len(self._undecodable):
            logits = logits.copy()
            logits[self._undecodable] = -np.inf
            stages.append(("allowed", logits))
        if options.logit_bias:
            stages.append(("bias", logits := biased(logits, options.logit_bias)))
        if options.repetition_penalty != 1:
            seen, logits = np.fromiter(sequence.seen, np.int64), logits.copy()
            logits[seen] = sampling.penalize(logits[seen], np.array(True), options.repetition_penalty)
            stages.append(("penalty", logits))
        if options.presence_penalty or options.frequency_penalty:
            # As OpenAI defines them: the prompt's tokens do not count.
            drawn = np.fromiter(sequence.counts, np.int64)
            if options.presence_penalty:
                stages.append(("presence", logits := _shifted(logits, drawn, -options.presence_penalty)))
            if options.frequency_penalty:
                amounts = -options.frequency_penalty * np.fromiter(sequence.counts.values(), np.float32)
                stages.append(("frequency", logits := _shifted(logits, drawn, amounts)))
        if constrained and (constraint := sequence.constraint):
            if unfinished:
                stages.append(("constraint", _only(logits, constraint.after_healing(healing, unfinished))))
            else:
                stages.append(("constraint", _masked(logits, constraint.allowed())))
        return stages


def can_narrow(sequence: Sequence) -> bool:
    """Whether only the likeliest tokens can be drawn, and no stage could change which those are."""
    options = sequence.options
    return (sequence.sampler.truncates or not options.temperature) and not (
        sequence.unfinished
        or sequence.constraint
        or sequence.alternatives
        or options.logit_bias
        or options.repetition_penalty != 1
        or options.presence_penalty
        or options.frequency_penalty
    )


def check_bias(bias: dict[int, float], vocab_size: int) -> None:
    if bias and max(bias) >= vocab_size:
        raise InputError(f"logit_bias names the id {max(bias)}, but the ids are from 0 to {vocab_size - 1}.")


def biased(logits: np.ndarray, bias: dict[int, float]) -> np.ndarray:
    return _shifted(logits, np.fromiter(bias, np.int64), np.fromiter(bias.values(), logits.dtype))


def _shifted(logits: np.ndarray, ids: np.ndarray, amounts: np.ndarray | float) -> np.ndarray:
    result = logits.copy()
    result[ids] += amounts
    return result


def _masked(logits: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, logits, np.float32(-np.inf))


def _only(logits: np.ndarray, ids: list[int]) -> np.ndarray:
    result = np.full_like(logits, -np.inf)
    result[ids] = logits[ids]
    return result


def _healing(pieces: list[bytes | None], unfinished: bytes, steps: tuple[bytes, ...]) -> list[int]:
    """For token healing: the tokens that begin with `unfinished`, or are in `steps`."""
    return [
        token for token, piece in enumerate(pieces) if (piece or b"").startswith(unfinished) or piece in steps
    ]


def filters(options: SamplingConfig) -> dict:
    """The sampler's keyword arguments."""
    return {
        "temperature": options.temperature,
        "top_k": options.top_k,
        "top_p": options.top_p,
        "min_p": options.min_p,
    }


@np.errstate(over="ignore", invalid="ignore")  # broken logits give NaN, which the sampler reports
def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


@np.errstate(over="ignore", invalid="ignore")
def scored(logits: np.ndarray, token: int, alternatives: int) -> Scored:
    """A token's log-probability under a row of logits, with the top `alternatives` of that row."""
    largest = logits.item(logits.argmax())
    weights = logits - largest
    log_total = largest + math.log(np.add.reduce(np.exp(weights, out=weights)))
    top = []
    if alternatives:
        ids = sampling.top_ids(logits, min(alternatives, len(logits))).tolist()
        top = sorted(((each, logits.item(each) - log_total) for each in ids), key=lambda pair: -pair[1])
    return Scored(token, logits.item(token) - log_total, top)
