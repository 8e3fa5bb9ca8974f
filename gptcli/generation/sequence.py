"""One sample while it is being written: its tokens, its text so far, and whether it is done."""

import copy
import random
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from gptcli.config.schema import SamplingConfig
from gptcli.generation.markers import Spelling
from gptcli.generation.prompts import Prompt, last_tokens
from gptcli.sampling.processors import bias_and_penalties
from gptcli.sampling.sampler import Sampler
from gptcli.storage.hashing import derive_seed
from gptcli.tokenizer.base import utf8_decoder

if TYPE_CHECKING:
    from gptcli.generation.constraints import Constraint, Grammar

FinishReason = Literal["length", "stop", "eos"]


@dataclass(frozen=True)
class Sample:
    model: str
    index: int
    prompt: str
    text: str  # the continuation alone
    token_ids: list[int]
    logprobs: list[float]  # under the model itself, before any sampler setting
    finish_reason: FinishReason
    seed: int  # reproduces this sample alone
    engine: str
    prompt_tokens: int
    prefill_seconds: float
    decode_seconds: float
    tokens_per_pass: float  # above 1 where drafts were right


def is_open_ended(prompt: Prompt, options: SamplingConfig) -> bool:
    """Whether a sample runs to its end token or the end of the context. Plain text might never end."""
    return prompt.is_chat and not options.has_limit


def capacity_for(prompt: Prompt, options: SamplingConfig, context: int) -> int:
    """The most tokens that a sample's slot of the cache must hold. An open-ended sample may outgrow it."""
    splits = prompt.splits or [prompt]
    longest = max(len(each.tokens) + (len(each.unfinished) if each.removed else 0) for each in splits)
    return min(longest + options.max_tokens, context)


class StopMatcher:
    """Finds stop strings in streamed text, and holds back an ending that may yet become one."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        could_begin = (
            start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        safe = next(could_begin, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that was held back, now that it cannot become a stop string."""
        held, self._held = self._held, ""
        return held


class Sequence:
    """The state of one sample in the decode loop."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        options: SamplingConfig,
        seed: int,
        spelling: Spelling,
        context: int,
        alternatives: int = 0,
        score_prompt: bool = False,
        grammar: "Grammar | None" = None,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.options = options
        self.sampler = Sampler(options.temperature, options.top_k, options.top_p, options.min_p)
        self.seed = seed
        self.alternatives = alternatives  # how many of the likeliest tokens to report beside each token
        self.score_prompt = score_prompt  # whether to report on the prompt's tokens too
        # Whether a draw needs only the model's own distribution, once the prompt is healed.
        self.draws_from_softmax = self.sampler.is_softmax and not (
            grammar or alternatives or bias_and_penalties(options, (), {})
        )
        self.capacity = capacity_for(prompt, options, context)
        self.unfinished = prompt.unfinished  # the bytes of the prompt that are still to be drawn again
        self.is_open_ended = is_open_ended(prompt, options)
        self.remaining = max(context - len(prompt.tokens), 1) if self.is_open_ended else options.max_tokens
        self.window = last_tokens(prompt.tokens, context, spelling.tokenizer)  # the model's next input
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.seen = set(prompt.tokens)  # for the penalty, which must not slow down as the sample grows
        self.counts: dict[int, int] = {}  # of the tokens drawn
        self.cached_tokens: int | None = None  # of its prompt, when it was first fed
        self.passes = 0  # the forward passes that have given it tokens
        self.finish_reason: FinishReason | None = None if options.max_tokens else "length"
        self.started = self.prefilled = time.perf_counter()
        self._random = random.Random(seed)
        self._uniform: list[float] = []
        self._spelling = spelling
        self._context = context
        self._end_ids = frozenset() if options.ignore_eos else prompt.end_ids
        self.constraint: Constraint | None = grammar.start(self._end_ids) if grammar else None
        self._decoder = utf8_decoder()
        self._stops = StopMatcher(options.stop)
        self._texts: list[str] = []

    @property
    def room(self) -> int:
        """The most draft tokens that could follow before the context is full or the sample ends."""
        return min(self.capacity - len(self.window), self.remaining - 1)

    @property
    def forced(self) -> list[int]:
        """The next tokens, as far as the constraint leaves no choice."""
        return self.constraint.forced if self.constraint and not self.unfinished else []

    def fork(self) -> "Sequence":
        """An independent copy, for a branch of a search."""
        twin = copy.copy(self)
        twin.window, twin.token_ids = self.window.copy(), self.token_ids.copy()
        twin.logprobs, twin._texts = self.logprobs.copy(), self._texts.copy()
        twin.seen, twin.counts = self.seen.copy(), self.counts.copy()
        twin._decoder, twin._stops = copy.deepcopy(self._decoder), copy.copy(self._stops)
        return twin

    def uniform(self, ahead: int = 0) -> float:
        """The random number for the next token or a later one. Only the seed and the place decide it."""
        place = len(self.token_ids) + ahead
        while len(self._uniform) <= place:
            self._uniform.append(self._random.random())
        return self._uniform[place]

    def second_uniform(self) -> float:
        """Another random number for the next token, for when the constraint rejects the first draw."""
        return random.Random(derive_seed(self.seed, "redraw", len(self.token_ids))).random()

    def append(self, token: int, logprob: float) -> str:
        """Add a token, and return the text that can now be streamed."""
        is_end = token in self._end_ids
        piece = b"" if is_end else self._spelling.piece(token)
        if self.unfinished:
            piece = self._heal(piece)
        elif self.constraint and not is_end:
            self.constraint.advance(token)
        if self.constraint and self.constraint.is_complete and not self.unfinished:
            is_end = True
        self.remaining -= 1
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.seen.add(token)
        self.counts[token] = self.counts.get(token, 0) + 1
        self.window.append(token)
        if len(self.window) > self._context:
            # Sliding by one would read the whole window again for each token. This reads half, rarely.
            self.window = last_tokens(self.window, max(self._context // 2, 1), self._spelling.tokenizer)

        is_last = is_end or not self.remaining
        text = self._stops.push(self._decoder.decode(piece, is_last))
        if self._stops.stopped:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "eos" if is_end else "length"
            text += self._stops.finish()
        self._texts.append(text)
        return text

    def _heal(self, piece: bytes) -> bytes:
        """The part of a token that reaches beyond the prompt."""
        if self.prompt.removed and 0 < len(piece) <= len(self.unfinished):
            self.remaining += 1  # it adds no text, so it does not count
        piece, self.unfinished = piece[len(self.unfinished) :], self.unfinished[len(piece) :]
        if self.constraint and piece:
            self.constraint.advance_by_bytes(piece)
        return piece

    def sample(self, model: str, engine: str) -> Sample:
        assert self.finish_reason is not None
        return Sample(
            model=model,
            index=self.index,
            prompt=self.prompt.text,
            text="".join(self._texts),
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            finish_reason=self.finish_reason,
            seed=self.seed,
            engine=engine,
            prompt_tokens=min(len(self.prompt.tokens), self._context),
            prefill_seconds=self.prefilled - self.started,
            decode_seconds=time.perf_counter() - self.prefilled,
            tokens_per_pass=len(self.token_ids) / max(self.passes, 1),
        )
