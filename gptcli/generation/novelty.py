"""`--novel`: draw until there are enough samples that are neither in the training data nor repeats."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from gptcli.checkpoint.locating import run_of
from gptcli.config.schema import SamplingConfig
from gptcli.data.corpus import Corpus, find_corpus
from gptcli.data.corpus.parts import contents
from gptcli.data.examples import Example
from gptcli.errors import GptcliError, InputError, notes
from gptcli.generation.decoding import Decoder
from gptcli.generation.prompts import Prompt
from gptcli.generation.sequence import Sample
from gptcli.storage.hashing import derive_seed

_DRAWS_PER_SAMPLE = 20
_FEWEST_DRAWS = 200
_QUOTE_WORDS = 8  # a continuation this long is a copy whatever prompt it follows


class TrainingData:
    """The data of a run, with the part that was held out, to look samples up in."""

    def __init__(self, model: str) -> None:
        self._corpus = _corpus_of(model)

    def copies(self, samples: list[Sample], *, chat: bool) -> set[int]:
        """The indices of the samples that are copies of the data."""
        copies = {sample.index for sample in samples if _normalised(sample.text) in self._answers}
        if self._corpus.documents == "line":
            return copies | {s.index for s in samples if _normalised(_full_text(s, chat)) in self._lines}
        quotes = {
            s.index: (s.text if len(s.text.split()) >= _QUOTE_WORDS else _full_text(s, chat)).strip()
            for s in samples
        }
        found = self._occurring(set(quotes.values()))
        return copies | {index for index, quote in quotes.items() if quote in found}

    @cached_property
    def _answers(self) -> set[str]:
        parts = [part for part in (self._corpus.training, self._corpus.validation) if len(part.examples)]
        examples = (each for part in parts for each in part.documents() if isinstance(each, Example))
        turns = (turn for example in examples for turn in example.messages)
        return {_normalised(turn["content"]) for turn in turns if turn["role"] == "assistant"} - {""}

    @cached_property
    def _lines(self) -> set[str]:
        parts = (self._corpus.training, self._corpus.validation)
        return {_normalised(line.decode()) for part in parts for line in contents(part.texts)}

    def _occurring(self, quotes: set[str]) -> set[str]:
        """The quotes that occur verbatim in the text, which is streamed since it may not fit in memory."""
        found: set[str] = set()
        window, longest = "", max(map(len, quotes))
        parts = [part for part in (self._corpus.training, self._corpus.validation) if len(part.texts)]
        for piece in itertools.chain.from_iterable(part.pieces() for part in parts):
            window = window[-longest:] + piece
            found.update(quote for quote in quotes - found if quote in window)
        return found


def novel_samples(
    decoder: Decoder, prompts: list[Prompt], options: SamplingConfig, data: TrainingData
) -> list[Sample]:
    """Up to `num_samples` for each prompt, in order, with a warning if the draws run out first."""
    wanted = options.num_samples
    is_greedy = options.temperature == 0 or options.top_k == 1 or options.beams > 1
    most_draws = 1 if is_greedy else max(_DRAWS_PER_SAMPLE * wanted, _FEWEST_DRAWS)
    kept: list[list[Sample]] = [[] for _ in prompts]
    seen: set[str] = set()
    rejected: Counter[str] = Counter()
    draws = 0
    for attempt in itertools.count():
        short = [number for number, samples in enumerate(kept) if len(samples) < wanted]
        if not short or draws == most_draws:
            break
        # Each round draws twice as many for a missing sample, so a model that mostly copies needs few rounds.
        count = min(max(wanted - len(kept[number]) for number in short) << attempt, most_draws - draws)
        draws += count
        seed = options.seed
        if seed is not None and attempt:
            seed = derive_seed(seed, "novel", attempt)
        this_round = options.model_copy(update={"num_samples": count, "seed": seed})
        drawn = _in_order(decoder.run([prompts[number] for number in short], this_round))
        copies = data.copies(drawn, chat=options.chat)
        for sample in drawn:
            samples, key = kept[short[sample.index // count]], _normalised(_full_text(sample, options.chat))
            if not key:
                rejected["blank"] += 1
            elif sample.index in copies:
                rejected["in the training data"] += 1
            elif key in seen:
                rejected["repeated"] += 1
            elif len(samples) < wanted:
                seen.add(key)
                samples.append(sample)

    found = list(itertools.chain.from_iterable(kept))
    if short:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in rejected.most_common())
        advice = "Without sampling, a prompt has one text." if is_greedy else "Try a higher --temperature."
        notes.warning(
            f"--novel found only {len(found):,} of {wanted * len(prompts):,} samples, and gave up after "
            f"{draws:,} for a prompt. Left out: {reasons}. {advice}"
        )
    return [dataclasses.replace(sample, index=index) for index, sample in enumerate(found)]


def _corpus_of(model: str) -> Corpus:
    needs = f"--novel needs the data that {model} was trained on"
    if (run := run_of(model)) is None:
        raise InputError(f"{needs}, and only a run records that. Name the run, or leave out --novel.")
    data, fingerprint = run.read_config().data, run.read_record().data_fingerprint
    advice = f"Put it back, or correct data.path in {run.config}."
    try:
        corpus = find_corpus(data, fingerprint)
    except GptcliError as error:
        raise InputError(f"{needs}. {error} {advice}") from error
    if corpus.fingerprint != fingerprint:
        raise InputError(f"{needs}, and {corpus.name} has changed since. {advice}")
    return corpus


def _in_order(events: Iterator[object]) -> list[Sample]:
    return sorted((event for event in events if isinstance(event, Sample)), key=lambda sample: sample.index)


def _full_text(sample: Sample, chat: bool) -> str:
    return sample.text if chat else sample.prompt + sample.text


def _normalised(text: str) -> str:
    """The text with its case and spaces normalised, since those do not make a sample new."""
    return " ".join(text.split()).casefold()
