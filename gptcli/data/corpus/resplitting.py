"""Splitting the examples again, where the first split left one side with none that fit the context.

That split is made before the tokenizer and the context are known, so in a small file this can happen.
"""

import io
import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gptcli.data.corpus.parts import BREAK, CorpusPart, contents
from gptcli.data.corpus.preparing import add_example
from gptcli.data.corpus.reading import Corpus
from gptcli.data.corpus.sorting import SortedDocuments
from gptcli.data.corpus.splitting import split_examples
from gptcli.data.examples import Document, Example, text_of
from gptcli.data.fitting import TOO_LONG, Fitted, first_exchange


def resplit_to_fit(corpus: Corpus, fit: Callable[[Document], Fitted]) -> None:
    """Hold out a tenth of the examples that fit. The fingerprint stays, as a resumed run does this again."""

    def left_out(document: Document) -> str | None:
        opening = first_exchange(document)  # if that is learned, a long conversation need not be encoded
        return fit(document).left_out if opening is document or fit(opening).left_out else None

    def is_all_too_long(part: CorpusPart) -> bool:
        refused = list(itertools.takewhile(bool, map(left_out, part.documents())))
        return TOO_LONG in refused and len(refused) == part.count

    if corpus.validation_is_given or not any(map(is_all_too_long, (corpus.validation, corpus.training))):
        return
    fitting = SortedDocuments(io.BytesIO())
    for document in (*corpus.validation.documents(), *corpus.training.documents()):
        if isinstance(document, Example) and not left_out(document):
            add_example(fitting, document)
    fitting.finish()
    if fitting.count:
        _hold_out(corpus, {bytes(entry[-1]) for is_held, entry in split_examples(fitting) if is_held})


def restore_split(corpus: Corpus, validation: Path, *, is_partial: bool) -> None:
    """Split the corpus as a run did, by its `validation` file, which may hold only the first examples."""
    records = map(json.loads, validation.read_bytes().splitlines())
    held = [json.dumps(record).encode() for record in records if "text" not in record]
    if held != list(contents(corpus.validation.examples))[: len(held) if is_partial else None]:
        _hold_out(corpus, set(held))


def _hold_out(corpus: Corpus, held: set[bytes]) -> None:
    if held:
        examples = [*contents(corpus.validation.examples), *contents(corpus.training.examples)]
        corpus.training = _with_examples(corpus.training, [each for each in examples if each not in held])
        corpus.validation = _with_examples(corpus.validation, [each for each in examples if each in held])
        vars(corpus).pop("val", None)  # a cached property


def _with_examples(part: CorpusPart, examples: list[bytes]) -> CorpusPart:
    """A copy of the corpus part with its examples replaced."""
    new = CorpusPart(part.texts, b"".join(BREAK + each for each in examples), size=0)
    sizes = [len(text_of(document).encode()) for document in new.documents()]
    return replace(new, size=sum(sizes), count=len(sizes))
