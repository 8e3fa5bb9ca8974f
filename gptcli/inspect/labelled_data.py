"""A labelled table as `train --label` would see it: each row's text and label, and counts over them."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptcli.data.classes import Classes
from gptcli.data.dataset import LabelledDataset, cut_warning
from gptcli.data.example_tokens import TEXT_WINDOW
from gptcli.data.readers.report import counts
from gptcli.inspect.data import DataView, ShownExample

_SHOWN_CLASSES = 20


class LabelledView(DataView):
    def _read(self) -> None:
        corpus = self._load_corpus()
        assert corpus.labelled is not None
        self._table = corpus.labelled
        self._rows = [*self._table.training, *self._table.validation]
        dataset = LabelledDataset(self._table, self._model.tokenizer)
        self._whole_lengths = [len(tokens) for part in dataset.parts.values() for tokens in part.tokens]
        self._counts = corpus.counts(dataset.counts_within(self.context))
        self._lengths.extend(min(length, self.context) for length in self._whole_lengths)
        if cut := self._counts["cut"]:
            self.notes.append((logging.WARNING, cut_warning(cut, self.context)))

    @property
    def context(self) -> int:
        return self._config.model.context or min(self._model.context or TEXT_WINDOW, TEXT_WINDOW)

    @property
    def kind(self) -> str:
        return "row"

    def items(self, whole: int | None) -> Iterator[ShownExample]:
        """The rows to learn and then those held out, each as far as it is read."""
        tokenizer, classes = self._model.tokenizer, Classes((), "", self._table.template, self.context)
        for row, length in zip(self._rows, self._whole_lengths, strict=True):
            text = row.text
            if length > self.context:
                tokens = classes.tokens(tokenizer, text)
                text, length = tokenizer.decode(tokens), len(tokens)
            yield ShownExample([(text + " → ", False), (row.name, True)], length, 1)

    def summary(self) -> dict[str, Any]:
        report, quantiles = self._table.report, np.quantile(self._lengths, [0, 0.5, 0.95, 1], method="lower")
        return {
            "examples": len(self._rows),
            **self._counts,
            "template": self._table.template,
            "classes": dict(Counter(row.name for row in self._rows).most_common()),
            "ignored_fields": dict(report.ignored_fields),
            "skipped_files": dict(report.skipped),
            "duplicates": len(self._rows) - len({row.text for row in self._rows}),
            "tokens": sum(self._lengths),
            "lengths": dict(zip(("min", "median", "p95", "max"), map(int, quantiles), strict=True)),
            "context": self.context,
            "longer_than_context": self._counts["cut"],
            "warnings": [message for level, message in self.notes if level >= logging.WARNING],
        }

    def rows(self) -> Iterator[tuple[str, str]]:
        found = self.summary()
        classes = [f"{name} ({count:,})" for name, count in found["classes"].items()]
        more = f" and {len(classes) - _SHOWN_CLASSES:,} more" * (len(classes) > _SHOWN_CLASSES)
        yield "rows", f"{found['examples']:,}"
        yield "text", repr(found["template"])
        yield "classes", f"{len(classes):,}: {', '.join(classes[:_SHOWN_CLASSES])}{more}"
        yield "left out", counts(Counter(found["left_out"])) or "none"
        yield "ignored fields", ", ".join(found["ignored_fields"]) or "none"
        yield "duplicates", f"{found['duplicates']:,}"
        yield "tokens", f"{found['tokens']:,}"
        lengths = "{min:,} to {max:,} tokens, median {median:,}, 95% within {p95:,}"
        yield "lengths", lengths.format(**found["lengths"])
        yield "over the context", f"{found['cut']:,} (it is {self.context:,} tokens)"
        yield "learned", f"{found['training_examples']:,}"
        yield "held out", f"{found['validation_examples']:,}"
