"""Splitting the examples again, where the first split left one side with none that fit the context.

That split is made before the tokenizer and the context are known, so in a small file this can happen.
"""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from gptcli.data.corpus.parts import BREAK, CorpusPart
from gptcli.data.corpus.reading import Corpus
from gptcli.data.examples import Document, Example
from gptcli.data.fitting import TOO_LONG, Fitted


def resplit_to_fit(corpus: Corpus, fit: Callable[[Document], Fitted]) -> None:
    """Hold out a tenth of the examples that fit. The fingerprint stays, as a resumed run does this again."""

    def is_all_too_long(part: CorpusPart) -> bool:
        reasons = (fit(document).left_out for document in part.documents())
        refused = list(itertools.takewhile(bool, reasons))
        return TOO_LONG in refused and len(refused) == part.count

    parts = corpus.validation, corpus.training
    if corpus.validation_is_given or not any(map(is_all_too_long, parts)):
        return
    examples = [each for part in parts for each in part.documents() if isinstance(each, Example)]
    fitting = {at: example for at, example in enumerate(examples) if not fit(example).left_out}
    # As in the first split, a prompt stays on one side. If there is only one, just the copies do.
    keys = {at: repr([turn["content"].strip() for turn in each.prompt]) for at, each in fitting.items()}
    if len(set(keys.values())) < 2:
        keys = {at: each.text for at, each in fitting.items()}
    held: set[str] = set()
    wanted = max(round(len(keys) / 10), 1)
    for key, count in Counter(keys.values()).most_common()[:0:-1]:  # from the smallest, and never all
        if wanted > 0:
            held.add(key)
            wanted -= count
    if held:
        training = [each for at, each in enumerate(examples) if keys.get(at) not in held]
        validation = [each for at, each in fitting.items() if keys[at] in held]
        corpus.training = _with_examples(corpus.training, training)
        corpus.validation = _with_examples(corpus.validation, validation)
        vars(corpus).pop("val", None)  # a cached property


def _with_examples(part: CorpusPart, examples: list[Example]) -> CorpusPart:
    """The part with these in place of its own examples."""
    old = [each for each in part.documents() if isinstance(each, Example)]
    return replace(
        part,
        examples=b"".join(BREAK + json.dumps(each.to_json()).encode() for each in examples),
        size=part.size + _size(examples) - _size(old),
        count=part.count + len(examples) - len(old),
    )


def _size(examples: Iterable[Example]) -> int:
    return sum(len(each.text.encode()) for each in examples)
