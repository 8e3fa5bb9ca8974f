"""A corpus as tokens, ready to be cut into training sequences."""

import itertools
import sys
from dataclasses import replace

import numpy as np

from gptcli.data.batches import ExampleRows, LabelledTexts, PairRows, Sequences, TextWindows
from gptcli.data.classes import Classes
from gptcli.data.corpus import Corpus
from gptcli.data.corpus.resplitting import resplit_to_fit
from gptcli.data.corpus.token_stores import Examples, TokenStores
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.fitting import Counts, fit
from gptcli.data.labelled import LabelledRows, Row
from gptcli.data.prompt_dataset import PromptDataset
from gptcli.data.tables import cell_text
from gptcli.data.tokens import SPELLED_NOTE
from gptcli.errors import InputError, notes
from gptcli.tokenizer.base import Tokenizer

_SHORTEST_CONTEXT = 2


class TextDataset:
    chat_template = None
    counts = None
    has_examples = False

    def __init__(self, corpus: Corpus, stores: TokenStores, encoder: ExampleEncoder) -> None:
        self._name, self.encoder = corpus.name, encoder
        self._streams = stores.streams(encoder.text)
        self._lengths = {
            part: len(tokens) - (stores.tokenizer.start_id is not None)
            for part, tokens in self._streams.items()
        }
        self.train_tokens, self.val_tokens = self._lengths.values()

    def first_example(self) -> tuple[tuple[str, bool], ...]:
        return ()

    def needed_context(self) -> int:
        return 0  # a text can be cut anywhere

    def fit_context(self, wanted: int, *, may_shrink: bool) -> int:
        """The context to use. A window takes one token more than that: the last one's target."""
        split, length = min(self._lengths.items(), key=lambda item: item[1])
        needed = min(wanted, _SHORTEST_CONTEXT) if may_shrink else wanted
        if length <= needed:
            advice = "Add text" if may_shrink else "Add text, or lower model.context"
            raise InputError(
                f"The {split} text for {self._name} has {length:,} token{'s' * (length != 1)}, "
                f"and a context of {needed:,} needs {needed + 1:,}. {advice}."
            )
        return min(wanted, length - 1)

    def sequences(self, context: int, seed: int, *, pairs: bool = False) -> tuple[Sequences, Sequences]:
        bos = self.encoder.text.bos
        train, val = (
            TextWindows(
                tokens, context, seed if part == "training" else 0, bos, self.encoder.tokenizer.as_first
            )
            for part, tokens in self._streams.items()
        )
        return train, val


class _CountedDataset:
    """A dataset of separate examples, whose sizes come from the counts of its two parts."""

    has_examples = True
    counts: dict[str, Counts]

    @property
    def train_tokens(self) -> int:
        return self.counts["training"].tokens

    @property
    def val_tokens(self) -> int:
        return self.counts["validation"].tokens


class ExampleDataset(_CountedDataset):
    """Examples for fine-tuning, or preference pairs."""

    def __init__(self, corpus: Corpus, stores: TokenStores, encoder: ExampleEncoder) -> None:
        self._corpus, self._stores = corpus, stores
        self.encoder = encoder
        self._read(None)
        self.chat_template = encoder.template if "chats" in self._examples["training"].traits else None
        if any("tools" in part.traits for part in self._examples.values()):
            self.chat_template = encoder.tool_template
        for part, examples in self._examples.items():
            if "answers" not in examples.traits:
                raise InputError(examples.counts.why_empty(part, self._corpus.name))

    def _read(self, context: int | None) -> None:
        self._examples = self._stores.examples(self.encoder, context)
        self.counts = {part: each.counts for part, each in self._examples.items()}

    def first_example(self) -> tuple[tuple[str, bool], ...]:
        """The first example's stretches of text, each with whether it is scored, from its stored tokens."""
        examples, spell = self._examples["training"], self.encoder.text.spell
        (tokens, scored), starts = examples.marked, examples.rows[:2, 0]
        end = starts[1] if len(starts) > 1 else len(tokens)
        cuts = [0, *(1 + np.flatnonzero(np.diff(scored[:end]))), end]
        return tuple((spell(tokens[a:b].tolist()), bool(scored[a])) for a, b in itertools.pairwise(cuts))

    def needed_context(self) -> int:
        """The context that holds every example whole."""
        return max(counts.longest for counts in self.counts.values())

    def fit_context(self, wanted: int, *, may_shrink: bool) -> int:
        """Fit the examples into this context. Short ones are padded only to the longest beside them."""
        if self.needed_context() > wanted:
            resplit_to_fit(self._corpus, lambda document: fit(document, self.encoder, wanted))
            self._read(wanted)
        for part, counts in self.counts.items():
            if not counts.examples:
                raise InputError(counts.why_empty(part, self._corpus.name, wanted, may_shrink=may_shrink))
        for warning in sum(self.counts.values(), Counts()).warnings(wanted):
            notes.warning(warning)
        return wanted

    def sequences(self, context: int, seed: int, *, pairs: bool = False) -> tuple[Sequences, Sequences]:
        """The training and validation sequences. A pair gives its chosen side, or with `pairs` both."""
        found: list[Sequences] = []
        for part, examples in self._examples.items():
            rows, order = self.rows_of(examples, context, pairs), seed if part == "training" else 0
            found.append(
                PairRows(examples.marked, rows, order, first=sum(earlier.count for earlier in found))
                if pairs
                else ExampleRows(examples.marked, rows, order)
            )
        train, val = found
        return train, val

    def rows_of(self, examples: Examples, context: int, pairs: bool) -> np.ndarray:
        """The start and the end of each sequence, or with `pairs` of both sides of each pair."""
        rows = examples.rows
        return rows.reshape(-1, 2, 2) if pairs else rows[::2] if self._corpus.has_pairs else rows


class LabelledDataset(_CountedDataset):
    """Texts and their classes, for a classifier."""

    chat_template = None

    def __init__(self, rows: LabelledRows, tokenizer: Tokenizer) -> None:
        self.encoder = ExampleEncoder(tokenizer, None)
        self._rows, parts = rows, {"training": rows.training, "validation": rows.validation}
        self.parts = {name: self.encode(part, rows, tokenizer, sys.maxsize) for name, part in parts.items()}
        self.counts = self.counts_within(sys.maxsize)

    @staticmethod
    def encode(part: list[Row], rows: LabelledRows, tokenizer: Tokenizer, window: int) -> LabelledTexts:
        classes = Classes(rows.labels, "", rows.template, window)
        indexes = {cell_text(label): index for index, label in enumerate(rows.labels)}
        tokens = [np.array(classes.tokens(tokenizer, row.text), np.uint32) for row in part]
        if empty := [row.text for row, ids in zip(part, tokens, strict=True) if not len(ids)]:
            raise InputError(f"The model's tokenizer makes no token of the text {empty[0]!r:.80}. Remove it.")
        return LabelledTexts(tokens, [indexes[row.name] for row in part])

    def counts_within(self, window: int) -> dict[str, Counts]:
        lengths = {name: np.array([*map(len, part.tokens)]) for name, part in self.parts.items()}
        return {
            name: Counts(len(each), int(each.clip(max=window).sum()), cut=int((each > window).sum()))
            for name, each in lengths.items()
        }

    def first_example(self) -> tuple[tuple[str, bool], ...]:
        return ()

    def needed_context(self) -> int:
        return 0  # the start of a long text is enough to label it

    def fit_context(self, wanted: int, *, may_shrink: bool) -> int:
        self.counts = self.counts_within(wanted)
        if cut := sum(counts.cut for counts in self.counts.values()):
            notes.warning(cut_warning(cut, wanted))
        return wanted

    def sequences(self, context: int, seed: int, *, pairs: bool = False) -> tuple[Sequences, Sequences]:
        def within(whole: LabelledTexts, rows: list[Row]) -> LabelledTexts:
            long = [row for row, tokens in zip(rows, whole.tokens, strict=True) if len(tokens) > context]
            cut = iter(self.encode(long, self._rows, self.encoder.tokenizer, context).tokens)
            return replace(whole, tokens=[next(cut) if len(t) > context else t for t in whole.tokens])

        train, val = map(within, self.parts.values(), (self._rows.training, self._rows.validation))
        return replace(train, seed=seed), val


def cut_warning(count: int, window: int) -> str:
    texts = "1 text is" if count == 1 else f"{count:,} texts are"
    return f"{texts} longer than the window of {window:,} tokens, and cut to fit. --context sets it."


Dataset = TextDataset | ExampleDataset | LabelledDataset | PromptDataset


def tokenize(
    corpus: Corpus,
    tokenizer: Tokenizer,
    chat_template: str | None,
    threads: int,
    *,
    answer_end: int | None = None,
    fine_tunes: bool = False,
) -> Dataset:
    if corpus.labelled is not None:
        return LabelledDataset(corpus.labelled, tokenizer)
    stores = TokenStores(corpus, tokenizer, threads)
    encoder = ExampleEncoder(tokenizer, chat_template, stores.control_tokens, answer_end)
    encoder.whole_texts = fine_tunes and corpus.has_formatted_records(tokenizer)
    dataset = (ExampleDataset if corpus.has_examples or encoder.whole_texts else TextDataset)(
        corpus, stores, encoder
    )
    if stores.misses_controls:
        notes.warning(SPELLED_NOTE)
    return dataset
