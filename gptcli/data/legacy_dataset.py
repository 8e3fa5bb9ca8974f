"""Training sequences as gptcli 0.1.0 made them, so that a run that it began resumes on the same batches.

It gave BOS only to the first document, scored a conversation as its template wrote the whole of it, and cut
a long example anywhere. Only a run whose `run.json` has format version 1 uses this.
"""

from collections.abc import Iterator

import numpy as np

from gptcli.config.schema import ControlTokens
from gptcli.data.corpus import Corpus
from gptcli.data.corpus.token_stores import Examples, TokenStores
from gptcli.data.dataset import Dataset, ExampleDataset, TextDataset
from gptcli.data.example_tokens import Encoded, ExampleEncoder
from gptcli.data.examples import Document
from gptcli.data.tokens import TextEncoder
from gptcli.tokenizer.base import Tokenizer


def tokenize_as_legacy(
    corpus: Corpus, tokenizer: Tokenizer, chat_template: str | None, threads: int
) -> Dataset:
    stores = TokenStores(corpus, tokenizer, threads)
    encoder = LegacyEncoder(tokenizer, chat_template, stores.control_tokens)
    return (_LegacyExamples if corpus.has_examples else TextDataset)(corpus, stores, encoder)


class _LegacyText(TextEncoder):
    def __init__(self, tokenizer: Tokenizer, control_tokens: ControlTokens) -> None:
        super().__init__(tokenizer, control_tokens)
        self.bos = []

    def training_opening(self, *, first: bool) -> list[int]:
        return self.opening(first=first)

    def without_start(self, text: str, opening: list[int]) -> str:
        return text

    def without_end(self, text: str) -> str:
        return text


class LegacyEncoder(ExampleEncoder):
    def __init__(
        self, tokenizer: Tokenizer, chat_template: str | None, control_tokens: ControlTokens
    ) -> None:
        super().__init__(tokenizer, chat_template, control_tokens)
        self.text = _LegacyText(tokenizer, control_tokens)
        self.text_window, self.tool_template = None, self.template

    def sequences(self, document: Document) -> list[Encoded]:
        return [self.whole(document)]


class _LegacyExamples(ExampleDataset):
    def fit_context(self, wanted: int, *, may_shrink: bool) -> int:
        return wanted

    def rows_of(self, examples: Examples, context: int, pairs: bool) -> np.ndarray:
        scored, whole = examples.marked.scored, super().rows_of(examples, context, pairs)
        if pairs:
            cuts = (_pair_cut(scored, sides, context) for sides in whole)
            return np.array(
                [
                    sides + np.array([cut, 0])
                    for sides, cut in zip(whole, cuts, strict=True)
                    if cut is not None
                ]
            )
        return np.array([row for start, end in whole for row in _parts(scored, start, end, context)])


def _parts(scored: np.ndarray, start: int, end: int, context: int) -> Iterator[tuple[int, int]]:
    """The rows of one example, cut from its end."""
    remaining = start + np.flatnonzero(scored[start:end])
    while remaining.size:
        first = max(remaining[-1] - context, start)
        yield first, remaining[-1] + 1
        remaining = remaining[remaining <= first]


def _pair_cut(scored: np.ndarray, sides: np.ndarray, context: int) -> int | None:
    """The tokens that both sides lose of their prompt. None if less than an eighth of the context is left."""
    prompt = min(scored[start:end].argmax() for start, end in sides)
    cut = max(max(end - start for start, end in sides) - (context + 1), 0)
    return None if cut and prompt - cut < max(context // 8, 1) else cut
