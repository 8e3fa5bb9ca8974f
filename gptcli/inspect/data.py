"""A dataset as training would see it: each example with its scored parts, and counts over all of them."""

import hashlib
import json
import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gptcli.checkpoint.without_weights import ModelWithoutWeights
from gptcli.config.schema import Config
from gptcli.data.corpus.reading import Corpus, load_corpus, open_readers
from gptcli.data.corpus.resplitting import resplit_to_fit
from gptcli.data.example_tokens import TEXT_WINDOW, Encoded, ExampleEncoder, Stretches
from gptcli.data.examples import Document, Example
from gptcli.data.fitting import LONGEST_NEW_CONTEXT, TOO_LONG, Counts, Fitted, fit
from gptcli.data.readers.report import Note, counts
from gptcli.data.thinking import thinking_as_examples_do
from gptcli.data.tokens import SPELLED_NOTE, settle_control_tokens
from gptcli.errors import InputError

_SHOWN_CHARS = 2000  # of one stretch, on a terminal or a page
_NEXT_SEQUENCE = "\n[another sequence of this example]\n"


@dataclass(frozen=True)
class ShownExample:
    """An example or a document, as the model is given it."""

    stretches: Stretches
    tokens: int
    scored_tokens: int
    rejected: "ShownExample | None" = None  # the other side of a preference pair

    def to_json(self) -> dict[str, Any]:
        return {
            "text": "".join(text for text, _ in self.stretches),
            "scored": [text for text, is_scored in self.stretches if is_scored],
            "tokens": self.tokens,
            "scored_tokens": self.scored_tokens,
        } | ({"rejected": self.rejected.to_json()} if self.rejected else {})

    def abridged(self) -> "ShownExample":
        half = _SHOWN_CHARS // 2
        stretches = [
            (f"{text[:half]} […] {text[-half:]}" if len(text) > _SHOWN_CHARS else text, is_scored)
            for text, is_scored in self.stretches
        ]
        return replace(self, stretches=stretches, rejected=self.rejected and self.rejected.abridged())

    def sides(self) -> list[tuple[str, "ShownExample"]]:
        return [("chosen", self), ("rejected", self.rejected)] if self.rejected else [("", self)]


class DataView:
    """A dataset's examples and counts. The counts are complete once `items` has been read to its end."""

    def __init__(self, config: Config, model: ModelWithoutWeights, model_name: str | None) -> None:
        """The corpus, the encoder and the fitting are those of `train`, with `model` as its `--from`."""
        self.model_name, self._model, self._config = model_name, model, config
        self.notes: list[Note] = []
        self.shown: list[ShownExample] = []  # for the caller to fill
        self._lengths = array("q")
        self._read()

    def _load_corpus(self) -> Corpus:
        corpus = load_corpus(self._config.data, *open_readers(self._config.data))
        self.name = corpus.name
        self.notes += corpus.remarks
        return corpus

    def _read(self) -> None:
        model, model_name, options = self._model, self.model_name, self._config.data
        self._reader, val = open_readers(options)
        self.name = self._reader.name
        self._corpus: Corpus | None = None
        try:
            self._corpus = corpus = load_corpus(options, self._reader, val)
            self.notes += corpus.remarks
            self._by_line, self.are_examples = corpus.documents == "line", corpus.has_examples
            controls = corpus.controls_for(model.tokenizer)
        except InputError as error:  # a file that cannot be read is refused again here
            self._by_line = options.documents == "line"
            documents = self._reader.read(by_line=self._by_line, tell=self.notes.append)
            firsts = [each if isinstance(each, Example) else next(iter(each)) for each in documents]
            self.are_examples = any(isinstance(document, Example) for document in firsts)
            controls = settle_control_tokens(options.control_tokens, firsts, model.tokenizer)
            if val.name:
                all(val.read(by_line=self._by_line, tell=self.notes.append))
            self.notes.append((logging.WARNING, f"Training would be refused: {error}"))
        if self._corpus and model_name:
            self._corpus.check_is_not_labelled()
        template = model.chat_template
        if self._corpus:
            template = thinking_as_examples_do(self._corpus, model.tokenizer, template)
        self._encoder = ExampleEncoder(model.tokenizer, template, controls)
        if self._corpus and model_name and self._corpus.has_formatted_records(model.tokenizer):
            self._encoder.whole_texts = self.are_examples = True
        self._hashes = bytearray()
        self._totals: Counter[str] = Counter()
        self._fitted = {"training": Counts(), "validation": Counts()}
        self._needed = 0  # the context that would hold every example whole

    @property
    def context(self) -> int | None:
        """The window that training would choose. A new model's also depends on its budget."""
        arch, given = self._model.arch, self._config.model.context
        if given or arch is None:
            return given or (self._limit if self._needed > LONGEST_NEW_CONTEXT else None)
        window = min(arch.context, TEXT_WINDOW)
        return window if self._needed <= window else min(self._needed, self._limit)

    def items(self, whole: int | None) -> Iterator[ShownExample]:
        """The examples in file order. Past the first `whole`, a long document has only its beginning."""
        corpus = self._corpus
        if corpus and self.are_examples:
            resplit_to_fit(corpus, self._fit)
        held_out = corpus.val if corpus and self.are_examples else []
        is_apart = corpus is not None and corpus.validation_is_given
        held_keys = set() if is_apart else set(map(_key, held_out))
        for document in self._reader.read(by_line=self._by_line, tell=lambda note: None):
            digest = hashlib.blake2b(digest_size=8)
            if isinstance(document, Example) or self.are_examples:
                item = document if isinstance(document, Example) else "".join(document)
                digest.update((key := _key(item)).encode())
                seen = self._example(item, "validation" if key in held_keys else "training")
            else:
                seen = self._text(document, digest, whole is None or len(self._lengths) < whole)
            if seen is None:
                continue
            self._hashes += digest.digest()
            self._lengths.append(max(side.tokens for _, side in seen.sides()))
            self._totals["pairs"] += bool(seen.rejected)
            for _, side in seen.sides():
                self._totals.update(tokens=side.tokens, scored_tokens=side.scored_tokens)
            yield seen
        for item in held_out if is_apart else ():
            self._example(item, "validation")
        warnings = [*sum(self._fitted.values(), Counts()).warnings(self.context or 0)]
        warnings += [SPELLED_NOTE] * bool(self._totals["misses_controls"])
        empty = next((part for part, each in self._fitted.items() if not each.examples), None)
        if corpus and self.are_examples and empty:
            is_derived = not self._config.model.context
            why = self._fitted[empty].why_empty(empty, self.name, self.context or 0, may_shrink=is_derived)
            warnings.append(f"Training would be refused: {why}")
        self.notes += ((logging.WARNING, warning) for warning in warnings)

    @property
    def kind(self) -> str:
        return "pair" if self._totals["pairs"] else "example" if self.are_examples else "document"

    def summary(self) -> dict[str, Any]:
        lengths, report, corpus = self._lengths, self._reader.report, self._corpus
        quantiles = np.quantile(lengths or [0], [0, 0.5, 0.95, 1], method="inverted_cdf")
        if corpus:
            parts = corpus.counts(self._fitted if self.are_examples else None)
        else:
            total = sum(self._fitted.values(), Counts(left_out=report.left_out))
            parts = dict.fromkeys(("training_examples", "validation_examples"))
            parts |= {"cut": total.cut, "left_out": total.left_out}
        return {
            "examples": len(lengths),
            **parts,
            "ignored_fields": dict(report.ignored_fields),
            "skipped_files": dict(report.skipped),
            "pairs": self._totals["pairs"],
            "duplicates": len(lengths) - len(np.unique(np.frombuffer(self._hashes, np.uint64))),
            "tokens": self._totals["tokens"],
            "scored_tokens": self._totals["scored_tokens"],
            "lengths": dict(zip(("min", "median", "p95", "max"), map(int, quantiles), strict=True)),
            "context": self.context,
            "longer_than_context": self.context and self._longer_than(self.context),
            "control_tokens": self._encoder.control_tokens,
            "validation_bytes": corpus and corpus.val_bytes,
            "validation_overlap": corpus and corpus.overlap,
            "warnings": [message for level, message in self.notes if level >= logging.WARNING],
        }

    def to_json(self) -> list[dict[str, Any]]:
        return [self.summary()]

    def rows(self) -> Iterator[tuple[str, str]]:
        """The summary in words."""
        found, report = self.summary(), self._reader.report
        yield f"{self.kind}s", f"{found['examples']:,}"
        yield "left out", counts(Counter(found["left_out"])) or "none"
        if self.are_examples:
            yield "cut", f"{found['cut']:,} lose their oldest turns" if found["cut"] else "none"
        ignored = ", ".join(f"{name} ({count:,})" for name, count in report.ignored_fields.most_common(20))
        yield "ignored fields", ignored or "none"
        yield "skipped files", counts(report.skipped) or "none"
        yield "duplicates", f"{found['duplicates']:,}"
        yield "tokens", f"{found['tokens']:,}, of which {found['scored_tokens']:,} are scored"
        lengths = "{min:,} to {max:,} tokens, median {median:,}, 95% within {p95:,}"
        yield "lengths", lengths.format(**found["lengths"])
        if self.context:
            yield "over the context", f"{found['longer_than_context']:,} (it is {self.context:,} tokens)"
        if found["control_tokens"]:
            yield "control tokens", "those that the text spells out are read as tokens"
        if corpus := self._corpus:
            yield "learned", f"{found['training_examples']:,}"
            yield "held out", f"{found['validation_examples']:,}"
            yield "validation", f"{corpus.val_bytes:,} bytes, {corpus.overlap:.0%} also in the training part"

    def histogram(self) -> list[tuple[str, int]]:
        """The number of examples in each range of lengths. The ranges double."""
        powers = Counter((length - 1).bit_length() for length in self._lengths)
        return [
            (f"{(1 << power) // 2 + 1:,} to {1 << power:,}", powers[power])
            for power in range(min(powers, default=0), max(powers, default=-1) + 1)
        ]

    @cached_property
    def _limit(self) -> int:
        """The longest window that training may choose. Only a long example makes this import torch."""
        arch, model = self._model.arch, self._config.model
        if model.context or arch is None:
            return model.context or LONGEST_NEW_CONTEXT
        from gptcli.training.distributed.ranks import Ranks
        from gptcli.training.planning.memory import Footprint
        from gptcli.training.planning.sizing import Extras

        extras = Extras(rows=2 if self._corpus and self._corpus.has_pairs else 1)
        device = Ranks().device(self._config.train.device)
        return Footprint(self._config, arch, device, extras=extras).longest_window()

    def _longer_than(self, context: int) -> int:
        if self.are_examples:
            total = sum(self._fitted.values(), Counts())
            return total.cut + total.left_out.get(TOO_LONG, 0)
        return sum(length > context + 1 for length in self._lengths)  # the last token is only a target

    def _fit(self, document: Document) -> Fitted:
        fitted = fit(document, self._encoder, None)
        longest = max((each.length for each in fitted.sequences), default=0)
        self._needed = max(self._needed, longest)
        surely_fits = min(self._config.model.context or TEXT_WINDOW, self._model.context or TEXT_WINDOW)
        if longest > surely_fits and longest > self._limit:
            fitted = fit(document, self._encoder, self._limit)
        return fitted

    def _example(self, document: Document, part: str) -> ShownExample | None:
        self._fitted[part].add(fitted := self._fit(document))
        self._totals["misses_controls"] += self._encoder.misses_controls(document)
        if fitted.left_out:
            return None
        if isinstance(document, Example) and document.rejected:
            chosen, rejected = (_shown([side]) for side in fitted.sequences)
            return replace(chosen, rejected=rejected)
        return _shown(fitted.sequences)

    def _text(self, chunks: Iterable[str], digest: Any, whole: bool) -> ShownExample:
        encoder, kept, tokens = self._encoder.text, list[str](), 0
        for index, segment in enumerate(encoder.segments(chunks)):
            digest.update(segment.encode())
            tokens += len(encoder.encode_segment(segment, first=not index))
            self._totals["misses_controls"] += encoder.misses_controls(segment)
            if whole or not index:
                kept.append(segment)
            elif index == 1:
                kept.append(" […]")
        return ShownExample([("".join(kept), True)], tokens, tokens)


def _shown(sequences: list[Encoded]) -> ShownExample:
    stretches = [stretch for each in sequences for stretch in [(_NEXT_SEQUENCE, False), *each.stretches]]
    tokens = sum(len(each.marked.tokens) for each in sequences)
    return ShownExample(stretches[1:], tokens, sum(int(each.marked.scored.sum()) for each in sequences))


def _key(document: Document) -> str:
    return json.dumps(document if isinstance(document, str) else document.to_json())
