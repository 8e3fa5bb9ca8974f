"""Rollouts: the replies that a model in training draws for its prompts, and the batch that they make."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.data.batches import IGNORED, Batch
from gptcli.data.prompt_records import PromptRecord
from gptcli.engines.base import Engine
from gptcli.generation.decoding import Decoder
from gptcli.generation.events import Failed, Finished
from gptcli.generation.prompts import record_prompt


class Rollout(NamedTuple):
    record: PromptRecord
    prompt_ids: list[int]
    token_ids: list[int]  # with the end token, if the reply has one
    text: str
    log_prob: float  # of the whole reply, under the model that drew it


def draw_rollouts(
    engine: Engine,
    checkpoint: Checkpoint,
    records: Sequence[PromptRecord],
    options: SamplingConfig,
    first: int = 0,
) -> list[Rollout]:
    """`num_samples` rollouts for each record, in order. The scheduler computes each prompt once.

    `first` is the number of records that other ranks take before these, so that all seeds are as on one.
    """
    if not records:
        return []
    decoder, group = Decoder(engine, checkpoint), options.num_samples
    prompts = [record_prompt(record, checkpoint) for record in records]
    capacity = min(max(len(prompt.tokens) for prompt in prompts) + options.max_tokens, engine.arch.context)
    stepper = decoder.stepper(options, len(prompts) * group, capacity)
    found = {}
    for event in decoder.events(stepper, decoder.sequences(prompts, options, start=first * group), options):
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Finished):
            sample, at = event.sample, event.sample.index // group - first
            found[sample.index] = Rollout(
                records[at], prompts[at].tokens, sample.token_ids, sample.text, sum(sample.logprobs)
            )
    return [found[index] for index in sorted(found)]


@dataclass(frozen=True)
class RolloutBatch(Batch):
    """A rollout a row, of which only the reply is scored. Rows that begin alike are neighbours."""

    weights: np.ndarray  # (sequences,)
    numbers: np.ndarray  # (sequences,): each row's place among the rollouts
    drawn: int  # the tokens of all replies, also of any that were left out for having nothing to teach

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], weights: np.ndarray | None = None) -> "RolloutBatch":
        rows = [rollout.prompt_ids + rollout.token_ids for rollout in rollouts]
        order = sorted(range(len(rows)), key=rows.__getitem__)
        inputs = np.zeros((len(rows), max(map(len, rows)) - 1), np.int64)
        targets = np.full_like(inputs, IGNORED)
        for row, index in enumerate(order):
            tokens, reply = rows[index], rollouts[index].token_ids
            inputs[row, : len(tokens) - 1] = tokens[:-1]
            targets[row, len(tokens) - 1 - len(reply) : len(tokens) - 1] = reply
        weights = np.ones(len(rows)) if weights is None else weights
        drawn = sum(len(rollout.token_ids) for rollout in rollouts)
        return cls(inputs, targets, weights[order].astype(np.float32), np.array(order), drawn)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.inputs, self.targets, self.weights, self.numbers))

    @property
    def terms(self) -> int:
        return self.drawn

    def select(self, rows: slice | np.ndarray, length: int | None = None) -> "RolloutBatch":
        inputs, targets = super().select(rows, length)
        return RolloutBatch(inputs, targets, self.weights[rows], self.numbers[rows], self.drawn)

    def share(self, rank: int, ranks: int) -> "RolloutBatch":
        """Neighbouring rows, so that a group's prompt is on few ranks."""
        return self.select(np.array_split(np.arange(len(self.inputs)), ranks)[rank])

    def padding(self) -> "RolloutBatch":
        inputs, targets = super().padding()
        return RolloutBatch(inputs, targets, np.zeros(1, np.float32), np.full(1, -1), self.drawn)
