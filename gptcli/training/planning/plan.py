"""The plan of a run, with every setting resolved. Making it writes and allocates nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import Config
from gptcli.data.augmentation import Augmentation
from gptcli.data.batches import Batch, Sequences
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset, tokenize
from gptcli.data.examples import Example
from gptcli.data.legacy_dataset import tokenize_as_legacy
from gptcli.model.architecture import Architecture
from gptcli.model.edits import current_edits
from gptcli.storage.hashing import derive_seed
from gptcli.tokenizer.base import Tokenizer
from gptcli.training.backends.base import Execution
from gptcli.training.objectives import future_tokens

_MOST_WEIGHTS_TO_SAMPLE = 400_000_000  # samples are drawn on the CPU, while the other ranks wait
_MOST_WEIGHTS_TO_MERGE = 25_000_000  # a merged copy of more would undo what LoRA saves in memory


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The config's training keys as plain values. What is off is 0, and what has no limit is infinite."""

    seed: int
    context: int
    batch_size: int
    steps: float
    seconds: float
    patience: float
    eval_every: int
    save_every: int
    val_bytes: float
    optimizer: Literal["muon", "adamw"]
    lr: float
    muon_lr: float
    embedding_lr: float
    lr_scale: float
    weight_decay: float
    warmup: float
    cooldown: float
    clip: float
    average: float
    dropout: float
    token_splitting: float
    token_noise: float
    lora_rank: int
    lora_alpha: float | None  # None: the scale that suits every rank
    lora_targets: tuple[str, ...]
    lora_dropout: float
    future_tokens: int
    heads_only: bool
    teacher_share: float
    dpo_beta: float

    @classmethod
    def of(cls, config: Config, *, dpo: bool = False) -> "Settings":
        """From a config that the planner has filled in. This is the one place that reads an unset key."""
        model, train = config.model, config.train
        assert model.context and train.batch_size and train.eval_every and train.optimizer and train.lr
        return cls(
            seed=train.seed,
            context=model.context,
            batch_size=train.batch_size,
            steps=train.steps or math.inf,
            seconds=train.time or math.inf,
            patience=train.patience or math.inf,
            eval_every=train.eval_every,
            save_every=train.save_every or train.eval_every,
            val_bytes=train.val_bytes or math.inf,
            optimizer=train.optimizer,
            lr=train.lr,
            muon_lr=train.muon_lr or train.lr,
            embedding_lr=train.embedding_lr or train.lr,
            lr_scale=train.lr_scale,
            weight_decay=train.weight_decay or 0.0,
            warmup=train.warmup or 0.0,
            cooldown=train.cooldown or 0.0,
            clip=train.clip,
            average=train.average or 0.0,
            dropout=model.dropout or 0.0,
            token_splitting=train.token_splitting or 0.0,
            token_noise=train.token_noise or 0.0,
            lora_rank=train.lora or 0,
            lora_alpha=train.lora_alpha,
            lora_targets=tuple(train.lora_targets),
            lora_dropout=train.lora_dropout,
            future_tokens=model.future_tokens or 0,
            heads_only=bool(train.heads_only),
            teacher_share=train.teacher_share if train.teacher else 0.0,
            dpo_beta=train.dpo_beta if dpo else 0.0,
        )


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config  # as the run prints and stores it
    settings: Settings
    execution: Execution
    threads: int
    arch: Architecture
    tokenizer: Tokenizer
    chat_template: str  # empty if the model has none
    imported: bool  # the weights began outside gptcli
    generate: dict[str, Any]  # the defaults for `generate` that the trained model keeps
    is_legacy: bool  # the run began under 0.1.0, and keeps that release's batches
    corpus: Corpus
    dataset: Dataset
    train: Sequences
    val: Sequences
    expected_steps: int  # an estimate, under a time budget
    evaluation_sequences: int  # how many of `val` each evaluation during the run scores

    @property
    def sequence_length(self) -> float:
        """Tokens in an average sequence, or in both sides of an average pair."""
        return self.dataset.train_tokens / self.train.count

    @property
    def draws_samples(self) -> bool:
        """Whether the model is small enough to sample from during the run."""
        most = _MOST_WEIGHTS_TO_MERGE if self.settings.lora_rank else _MOST_WEIGHTS_TO_SAMPLE
        return self.arch.matrix_parameters <= most and not self.settings.heads_only

    def batch(self, first: int, fraction: float) -> Batch:
        """The batch that begins with sequence number `first`, when `fraction` of the run is over."""
        plain = self.train.batch(range(first, first + self.settings.batch_size))
        seed = derive_seed(self.settings.seed, "variation", first)  # another label would change stored runs
        return self.taught(self._augmentation.apply(plain, seed, fraction))

    def taught(self, batch: Batch) -> Batch:
        """The batch with the end token that the model can learn among its targets."""
        return replace(batch, targets=self.dataset.encoder.targets(batch.targets))

    def validation_documents(self) -> Iterator[str | Example]:
        """What the final score covers: all of the validation text, or its first `val_bytes`."""
        room = self.settings.val_bytes
        for document in self.corpus.validation.documents():
            size = len((document if isinstance(document, str) else document.text).encode())
            if size > room and isinstance(document, str):
                document = document.encode()[: int(room)].decode(errors="ignore") or document[0]
            yield document
            if (room := room - size) <= 0:
                break

    def checkpoint(self, source: str, weights: dict[str, torch.Tensor]) -> Checkpoint:
        prefix = future_tokens.PREFIX
        own = {name: weight for name, weight in weights.items() if not name.startswith(prefix)}
        heads = {name.removeprefix(prefix): weight for name, weight in weights.items() if name not in own}
        return Checkpoint(
            source,
            self.arch,
            own,
            self.tokenizer,
            self.chat_template or None,
            self.corpus.documents,
            future=heads,
            imported=self.imported,
            edits=current_edits(),
            generate=self.generate,
            answer_end=self.dataset.encoder.answer_end,
        )

    @cached_property
    def _augmentation(self) -> Augmentation:
        return Augmentation(self.tokenizer, self.settings.token_splitting, self.settings.token_noise)


def dataset_of(
    corpus: Corpus,
    tokenizer: Tokenizer,
    chat_template: str | None,
    threads: int,
    *,
    answer_end: int | None,
    fine_tunes: bool,
    is_legacy: bool,
) -> Dataset:
    if is_legacy:
        return tokenize_as_legacy(corpus, tokenizer, chat_template, threads)
    return tokenize(corpus, tokenizer, chat_template, threads, answer_end=answer_end, fine_tunes=fine_tunes)
