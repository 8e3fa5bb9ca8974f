"""Memorisation: how much of the samples stands word for word in the training text.

A word is copied if it lies in `NGRAM_WORDS` words in a row that the training text has too, or, where each
line is a document, on a line that is one of them. The samples are indexed and the text streams past.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from gptcli.data.corpus import Corpus, find_corpus
from gptcli.data.corpus.resplitting import restore_split
from gptcli.errors import GptcliError, notes
from gptcli.inspect.history import History, LoggedSample

NGRAM_WORDS = 8

_UNSPACED = (
    "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef"  # Thai, Lao, Japanese, Chinese
)
_WORD = re.compile(rf"[^\s{_UNSPACED}]+|\S")  # in those scripts, each character counts as a word
_LINE = re.compile(r".+")

Phrase = tuple[str, ...]
ProgressListener = Callable[[float], object]  # called with the share of a text that has been read


def measure_memorisation(
    histories: list[History], on_progress: ProgressListener = lambda share: None
) -> None:
    """Mark the copied words in each run's samples. Runs with the same split share one pass over it."""
    by_text: dict[object, list[History]] = {}
    for history in histories:
        history.why_unmeasured = "there are no samples yet."
        if history.samples:
            split = history.record.data_fingerprint, history.record.validation_sha256
            by_text.setdefault(split, []).append(history)
    for group in by_text.values():
        corpus = next(filter(None, map(_training_text, group)), None)
        if corpus is None:
            for history in group:
                notes.warning(f"{history.name}: memorisation is not measured, as {history.why_unmeasured}")
            continue
        by_line = corpus.documents == "line"
        samples = [sample for history in group for sample in history.samples]
        if not by_line:  # equal lines are never split between the two sides, so that would always give 0
            samples += [history.held_out for history in group if history.held_out.text]
        mark_copies(samples, _reporting(corpus, on_progress), by_line=by_line)
        for history in group:
            history.why_unmeasured = None


def mark_copies(samples: list[LoggedSample], texts: Iterable[str], *, by_line: bool = False) -> None:
    """Mark what the samples copy from `texts`: the training text in pieces or, with `by_line`, in lines."""
    wanted = {phrase for sample in samples for phrase, _ in _phrases(sample.text, by_line)}
    found: set[Phrase] = set()
    words: list[str] = []
    for text in texts:
        new = text.split() if text.isascii() else _WORD.findall(text)
        words = new if by_line else words[1 - NGRAM_WORDS :] + new
        found |= wanted.intersection(_ngrams(words))
        if by_line and tuple(words) in wanted:
            found.add(tuple(words))

    for sample in samples:
        spans: list[tuple[int, int]] = []
        for start, end in sorted(span for phrase, span in _phrases(sample.text, by_line) if phrase in found):
            if spans and start <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            else:
                spans.append((start, end))
        sample.copied_spans = spans
        sample.words = len(_WORD.findall(sample.text))
        sample.copied_words = sum(len(_WORD.findall(sample.text, *span)) for span in spans)


def _phrases(text: str, by_line: bool) -> Iterator[tuple[Phrase, tuple[int, int]]]:
    """The n-grams and lines of a text that could count as copies, each with its span."""
    ngrams = list(_ngrams(list(_WORD.finditer(text))))
    if by_line:
        ngrams += [tuple(_WORD.finditer(text, *line.span())) for line in _LINE.finditer(text)]
    for ngram in filter(None, ngrams):
        yield tuple(word[0] for word in ngram), (ngram[0].start(), ngram[-1].end())


def _ngrams(words: list[Any]) -> Iterator[tuple[Any, ...]]:
    return zip(*(words[start:] for start in range(NGRAM_WORDS)), strict=False)


def _training_text(history: History) -> Corpus | None:
    if history.config is None:
        history.why_unmeasured = "its config.yaml, which names the training text, cannot be read."
        return None
    fingerprint = history.record.data_fingerprint
    try:
        corpus = find_corpus(history.config.data, fingerprint)
    except GptcliError as error:
        history.why_unmeasured = f"the training text cannot be read. {error}"
        return None
    if corpus.fingerprint != fingerprint:
        history.why_unmeasured = f"{corpus.name} has changed since the run."
        return None
    if corpus.has_examples and not corpus.validation_is_given:
        with suppress(GptcliError, ValueError):  # the report warns of a damaged file
            is_partial = history.config.train.val_bytes is not None
            restore_split(corpus, history.folder.verified_validation(), is_partial=is_partial)
    return corpus


def _reporting(corpus: Corpus, on_progress: ProgressListener) -> Iterator[str]:
    done = 0
    for text in corpus.training_texts():
        yield text
        done += len(text.encode())
        on_progress(done / corpus.train_bytes)
