"""The next token's distribution after each of the sampler's stages. The real sampler computes each."""

import math
import random
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gptcli import sampling
from gptcli.api.loaded import LoadedModel
from gptcli.config.schema import ControlTokens, SamplingConfig
from gptcli.config.values import SEED_LIMIT
from gptcli.engines.base import Feed
from gptcli.engines.slots import Slots
from gptcli.errors import notes
from gptcli.generation.logits import TokenChooser, sampler_settings
from gptcli.generation.prompts import Prompt, text_prompt
from gptcli.generation.search import JOINT_WIDTH, Branch, Continuations
from gptcli.inspect.labels import Token, label, percent
from gptcli.sampling.processors import Processor, bias_and_penalties, check_bias
from gptcli.sampling.sampler import Sampler, log_softmax

_MOST_NGRAMS = 32  # each takes a slot in the KV cache
_PENALTIES = {
    "penalty": "repetition_penalty",
    "presence": "presence_penalty",
    "frequency": "frequency_penalty",
}
_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class Stage:
    name: str
    setting: str  # as a reader sees it
    probabilities: np.ndarray  # (vocab,)
    before: np.ndarray  # the same, one stage earlier

    @property
    def title(self) -> str:
        return "softmax" if self.name == "logits" else f"{self.name.replace('_', '-')} {self.setting}".strip()

    @property
    def left(self) -> int:
        return int(np.count_nonzero(self.probabilities))

    @property
    def cut(self) -> int:
        return int(np.count_nonzero(self.before[self.probabilities == 0]))

    @property
    def cut_probability(self) -> float:
        """The probability mass that this stage removed."""
        return float(self.before[self.probabilities == 0].sum(dtype=np.float64))

    @property
    def entropy_bits(self) -> float:
        shares = self.probabilities[self.probabilities > 0].astype(np.float64)
        return abs(float(shares @ np.log2(shares)))

    @property
    def figures(self) -> dict[str, str]:
        return {
            "tokens left": f"{self.left:,}",
            "tokens cut": f"{self.cut:,}" if self.cut else "",
            "which held": percent(self.cut_probability) if self.cut else "",
            "entropy, bits": f"{self.entropy_bits:.2f}",
        }


@dataclass(frozen=True)
class Outcome:
    """The sampler's stages at one temperature, and the counts of any draws."""

    options: SamplingConfig
    stages: list[Stage]
    counts: np.ndarray | None  # (vocab,): how often each token was drawn

    @property
    def final(self) -> Stage:
        return self.stages[-1]

    @property
    def title(self) -> str:
        return f"temperature {self.options.temperature:g}"

    @property
    def drawn(self) -> np.ndarray | None:
        """Each token's share of all draws."""
        return None if self.counts is None else self.counts / self.counts.sum()


class Ngram(NamedTuple):
    tokens: list[Token]  # fewer than asked for, if the text ends within them
    probabilities: list[float]  # of each, given those before it

    @property
    def probability(self) -> float:
        return math.prod(self.probabilities)


@dataclass(frozen=True)
class NextToken:
    """The choice of the next token: its logits, and the outcome under each temperature."""

    model: str | None  # None for logits that were given by hand
    prompt: str | None
    logits: np.ndarray
    candidates: list[Token]  # the tokens to show, the likeliest first
    outcomes: list[Outcome]
    draws: int
    seed: int | None
    ngrams: list[Ngram]

    @property
    def labels(self) -> list[str]:
        """A label for each candidate, and one for all the rest, if any."""
        rest = len(self.logits) - len(self.candidates)
        return [token.short_label for token in self.candidates] + [f"({rest:,} more)"] * (rest > 0)

    @property
    def logit_labels(self) -> list[str]:
        logits = (float(self.logits[token.id]) for token in self.candidates)
        return [f"{logit:.2f}" if abs(logit) < 1e4 else f"{logit:.3g}" for logit in logits]

    def column(self, values: np.ndarray) -> list[Any]:
        """A table's column from a value for each token: the candidates' values, then the rest's sum."""
        ids = [token.id for token in self.candidates]
        return values[ids].tolist() + [np.delete(values, ids).sum().item()] * (len(ids) < len(values))

    def to_json(self) -> Iterator[dict[str, Any]]:
        for outcome in self.outcomes:
            record = {"model": self.model, "prompt": self.prompt} | sampler_settings(outcome.options)
            record |= {name: getattr(outcome.options, name) for name in _PENALTIES.values()}
            record["entropy_bits"] = outcome.final.entropy_bits
            figures = ("name", "left", "cut", "cut_probability", "entropy_bits")
            record["stages"] = [{name: getattr(stage, name) for name in figures} for stage in outcome.stages]
            record["candidates"] = [self._candidate(token, outcome) for token in self.candidates]
            if self.ngrams:
                record["joint"] = [
                    {"tokens": [token.to_json() for token in ngram.tokens], "probability": ngram.probability}
                    for ngram in self.ngrams
                ]
            if outcome.counts is not None:
                record |= {"seed": self.seed, "draws": outcome.counts.tolist()}
            yield record | {"probabilities": outcome.final.probabilities.tolist()}

    def _candidate(self, token: Token, outcome: Outcome) -> dict[str, Any]:
        logit = float(self.logits[token.id])
        return token.to_json() | {
            "logit": logit if math.isfinite(logit) else None,
            "after": {stage.name: float(stage.probabilities[token.id]) for stage in outcome.stages},
        }


def choice_from_logits(
    logits: list[float], settings: Sequence[SamplingConfig], rows: int, draws: int
) -> NextToken:
    """The sampler's stages for logits given by hand. `settings` differ only in their temperature."""
    # With no prompt, a penalty from the config has nothing to act on.
    unset = {name: SamplingConfig.model_fields[name].default for name in _PENALTIES.values()}
    settings = [options.model_copy(update=unset) for options in settings]
    check_bias(settings[0].logit_bias, len(logits))
    processors = bias_and_penalties(settings[0], (), {})
    return _choice(np.array(logits, np.float64), processors, settings, rows, draws)


def choice_after_prompt(
    model: LoadedModel,
    text: str,
    settings: Sequence[SamplingConfig],
    rows: int,
    draws: int,
    control_tokens: ControlTokens | None = None,
) -> NextToken:
    settings = [model.defaults.under(options) for options in settings]
    options, checkpoint = settings[0], model.checkpoint
    prompt, context = text_prompt(text, checkpoint, options, control_tokens), checkpoint.arch.context
    if len(prompt.tokens) > context:
        notes.warning(
            f"The prompt has {len(prompt.tokens):,} tokens. It is cut to the last {context:,}, the context."
        )
    if prompt.unfinished:
        notes.info(f"Healing: the end of the prompt, {label(prompt.unfinished)}, is being chosen again.")
    if prompt.splits:
        notes.info("`generate` also draws from other splits of the prompt's end, which are not shown.")
    sequence = next(model.decoder.sequences([prompt], options))
    engine, window = model.engine, sequence.window
    with model.computing("Give a shorter prompt."):
        logits = engine.forward(engine.new_cache(1, len(window)), [Feed(0, 0, window)])
        count, width = min(rows, _MOST_NGRAMS), options.joint_width or JOINT_WIDTH
        ngrams = likeliest_ngrams(model, prompt, options.joint, count, width) if options.joint > 1 else []

    if options.presence_penalty or options.frequency_penalty:
        notes.info("The presence and frequency penalties count drawn tokens, so they change no first token.")
    chooser = TokenChooser(model.tokenizer, checkpoint.arch.vocab_size)
    choice = _choice(logits[0], chooser.processors(sequence), settings, rows, draws)
    candidates = [Token.of(model.tokenizer, token.id) for token in choice.candidates]
    return replace(choice, model=model.name, prompt=text, candidates=candidates, ngrams=ngrams)


def likeliest_ngrams(model: LoadedModel, prompt: Prompt, length: int, count: int, width: int) -> list[Ngram]:
    """The `count` likeliest n-grams of `length` tokens after the prompt, the best first.

    Only the `width` likeliest beginnings are followed at each place, or `count` if that is more.
    """
    width, tokenizer = max(width, count), model.tokenizer
    (root,) = model.decoder.sequences([prompt], SamplingConfig(max_tokens=length))
    slots = Slots(model.engine, width, root.capacity)
    chooser = TokenChooser(tokenizer, model.engine.arch.vocab_size)
    branches = [Branch(root)]
    for _ in range(length):
        branches = Continuations(branches, slots, chooser).best(width)
    return [
        Ngram([Token.of(tokenizer, token) for token in each.token_ids], [*map(math.exp, each.logprobs)])
        for each, _ in branches[:count]
    ]


def _choice(
    logits: np.ndarray,
    processors: Sequence[Processor],
    settings: Sequence[SamplingConfig],
    rows: int,
    draws: int,
) -> NextToken:
    """Run the processors, and then the sampler's stages under each of the settings."""
    scores = [("logits", "", logits)]
    for processor in processors:
        key = _PENALTIES.get(processor.name)
        setting = f"{getattr(settings[0], key):g}" if key else ""
        scores.append((processor.name, setting, processor(scores[-1][2])))
    seed = secrets.randbelow(SEED_LIMIT) if settings[0].seed is None else settings[0].seed
    outcomes = []
    for options in settings:
        stages = _stages(scores, options)
        outcomes.append(Outcome(options, stages, _counts(stages[-1], draws, seed) if draws else None))
    # A favourite that the penalty or a mask puts down is shown too.
    rank = np.max([log_softmax(row.astype(np.float64)) for *_, row in scores], axis=0)
    ids = np.argsort(-rank, kind="stable")[:rows].tolist()
    candidates = [Token(token, str(token).encode()) for token in ids]
    return NextToken(None, None, logits, candidates, outcomes, draws, seed if draws else None, [])


def _stages(scores: list[tuple[str, str, np.ndarray]], options: SamplingConfig) -> list[Stage]:
    steps = [(name, setting, Sampler().distribution(logits)) for name, setting, logits in scores]
    so_far: dict[str, Any] = {}
    for name, value in sampler_settings(options).items():
        so_far[name] = value
        is_off = value == _OFF[name] and name != "temperature"
        if not (is_off and name == "min_p"):
            probabilities = Sampler(**so_far).distribution(scores[-1][2])
            steps.append((name, "off" if is_off else f"{value:g}", probabilities))
    steps.append(("final", "", steps[-1][2]))
    return [Stage(*step, before[2]) for step, before in zip(steps, [steps[0], *steps], strict=False)]


def _counts(final: Stage, draws: int, seed: int) -> np.ndarray:
    numbers = random.Random(seed)
    uniform = np.array([numbers.random() for _ in range(draws)])
    (ids,) = final.probabilities.nonzero()  # the zeros would only slow each draw down
    drawn = ids[sampling.draw(np.broadcast_to(final.probabilities[ids], (draws, len(ids))), uniform)]
    return np.bincount(drawn, minlength=len(final.probabilities))
