"""Prompts as `train --reward` would see them: each in the model's chat template, with nothing scored."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.readers.report import counts
from gptcli.inspect.data import DataView, ShownExample


class PromptView(DataView):
    def _read(self) -> None:
        corpus = self._load_corpus()
        assert corpus.prompts is not None
        self._prompts = corpus.prompts
        self._records = [*self._prompts.training, *self._prompts.validation]
        self._counts = corpus.counts(None)

    @property
    def context(self) -> int | None:
        return self._config.model.context or self._model.context

    @property
    def kind(self) -> str:
        return "prompt"

    def items(self, whole: int | None) -> Iterator[ShownExample]:
        """The prompts to learn from, and then those held out."""
        tokenizer, template = self._model.tokenizer, self._model.chat_template
        encoder = ExampleEncoder(tokenizer, template)
        for record in self._records:
            if isinstance(chat := record.for_model(bool(template)).prompt, str):
                tokens = tokenizer.encode_prompt(chat)
            else:
                tokens = encoder.chat_for(chat).prompt([*chat.messages], chat.tools, chat.options)
            self._lengths.append(len(tokens))
            yield ShownExample([(encoder.text.spell(tokens), False)], len(tokens), 0)

    def summary(self) -> dict[str, Any]:
        quantiles = np.quantile(self._lengths, [0, 0.5, 0.95, 1], method="lower")
        return {
            "examples": len(self._records),
            **self._counts,
            "columns": list(dict.fromkeys(name for record in self._records for name in record.columns)),
            "tokens": sum(self._lengths),
            "lengths": dict(zip(("min", "median", "p95", "max"), map(int, quantiles), strict=True)),
            "context": self.context,
            "warnings": [message for level, message in self.notes if level >= logging.WARNING],
        }

    def rows(self) -> Iterator[tuple[str, str]]:
        found = self.summary()
        yield "prompts", f"{found['examples']:,}"
        yield "columns", ", ".join(found["columns"])
        yield "left out", counts(Counter(found["left_out"])) or "none"
        yield "lengths", "{min:,} to {max:,} tokens, median {median:,}".format(**found["lengths"])
        yield "learned", f"{found['training_examples']:,}"
        yield "held out", f"{found['validation_examples']:,}"
