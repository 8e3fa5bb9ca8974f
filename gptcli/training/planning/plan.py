"""The plan of a run: its resolved config, its data, and how it is computed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import Config
from gptcli.data.batches import Batch, Sequences
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset, tokenize
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.data.legacy_dataset import tokenize_as_legacy
from gptcli.data.prompt_dataset import PromptDataset
from gptcli.generation.prompts import record_prompt
from gptcli.model.architecture import Architecture
from gptcli.model.edits import current_edits
from gptcli.tokenizer.base import Tokenizer
from gptcli.training.backends.base import Execution
from gptcli.training.planning.sizing import Extras
from gptcli.training.planning.start import Start


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config  # as the run prints and stores it; a key that is still unset is off
    start: Start
    execution: Execution
    threads: int
    arch: Architecture
    extras: Extras
    tokenizer: Tokenizer
    chat_template: str | None
    generate: dict[str, Any]  # the defaults for `generate` that the trained model keeps
    corpus: Corpus
    dataset: Dataset
    train: Sequences
    val: Sequences
    batch_size: int
    lr: float
    eval_every: int
    expected_steps: int  # an estimate, under a time budget
    evaluation_sequences: int  # how many of `val` each evaluation during the run scores
    draws_samples: bool  # during the run

    @property
    def sequence_length(self) -> float:
        """Tokens in an average example, over all of its rows."""
        return self.dataset.train_tokens / self.train.count

    def with_answer_end(self, batch: Batch) -> Batch:
        """The batch with its answers ending in a token that the model can learn. See answer_end.py."""
        return replace(batch, targets=self.dataset.encoder.targets(batch.targets))

    def validation_documents(self) -> Iterator[str | Example]:
        """The documents that the final score covers: all validation text, or its first `val_bytes`."""
        room = self.config.train.val_bytes or math.inf
        for document in self.corpus.validation.documents():
            size = len((document if isinstance(document, str) else document.text).encode())
            if size > room and isinstance(document, str):
                document = document.encode()[: int(room)].decode(errors="ignore") or document[0]
            yield document
            if (room := room - size) <= 0:
                break

    def checkpoint(self) -> Checkpoint:
        """The run's model, without its weights."""
        return Checkpoint(
            "The model in training",
            self.arch,
            {},
            self.tokenizer,
            self.chat_template,
            self.corpus.documents,
            imported=self.start.checkpoint is not None and self.start.checkpoint.imported,
            edits=current_edits(self.arch),
            generate=self.generate,
            answer_end=self.dataset.encoder.answer_end,
        )


def dataset_of(
    corpus: Corpus,
    config: Config,
    start: Start,
    tokenizer: Tokenizer,
    chat_template: str | None,
    answer_end: int | None,
    threads: int,
) -> Dataset:
    if corpus.prompts is not None:
        model, train = start.checkpoint, config.train
        assert model is not None and train.max_tokens and train.group_size
        return PromptDataset(
            corpus,
            ExampleEncoder(tokenizer, chat_template, False, answer_end),
            chat_template,
            lambda record: len(record_prompt(record, model).tokens),
            train.max_tokens,
            train.group_size,
        )
    if start.is_legacy:
        return tokenize_as_legacy(corpus, tokenizer, chat_template, threads)
    fine_tunes = config.train.start_from is not None
    return tokenize(corpus, tokenizer, chat_template, threads, answer_end=answer_end, fine_tunes=fine_tunes)
