"""Prompts as a run's dataset. Its sequences are drawn by the model, so their sizes are upper bounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gptcli.data.batches import Batch, Sequences, places_of
from gptcli.data.corpus import Corpus
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.fitting import TOO_LONG, Counts
from gptcli.data.prompt_records import PromptRecord
from gptcli.errors import InputError, notes


@dataclass(frozen=True)
class Prompts:
    records: list[PromptRecord]
    seed: int = 0

    @property
    def count(self) -> int:
        return len(self.records)

    def take(self, numbers: Sequence[int]) -> list[PromptRecord]:
        return [self.records[index] for index, _ in places_of(numbers, self.count, self.seed)]

    def batch(self, numbers: Sequence[int]) -> Batch:
        raise TypeError("Prompts make a batch only with the model's replies.")


class PromptDataset:
    has_examples = True

    def __init__(
        self,
        corpus: Corpus,
        encoder: ExampleEncoder,
        chat_template: str | None,
        length_of: Callable[[PromptRecord], int],
        reply_tokens: int,
        group_size: int,
    ) -> None:
        """`length_of` counts a prompt's tokens."""
        assert corpus.prompts is not None
        self._name, self.encoder, self.chat_template = corpus.name, encoder, chat_template
        self._reply_tokens, self._group_size = reply_tokens, group_size
        self._parts = {
            part: [
                (record, length_of(record))
                for each in records
                if (record := each.for_model(bool(chat_template)))
            ]
            for part, records in corpus.prompts.parts.items()
        }
        self._keep_within(self.needed_context())

    def first_example(self) -> tuple[tuple[str, bool], ...]:
        return ()

    def needed_context(self) -> int:
        return max(length for part in self._parts.values() for _, length in part) + self._reply_tokens

    def fit_context(self, wanted: int, *, may_shrink: bool) -> int:
        """Leave out the prompts that have no room for a reply."""
        self._keep_within(wanted)
        room = f"room for a reply of {self._reply_tokens:,} tokens in the context of {wanted:,}"
        if empty := [part for part, records in self._kept.items() if not records]:
            raise InputError(f"No {empty[0]} prompt of {self._name} leaves {room}. Lower train.max_tokens.")
        if count := sum(sum(counts.left_out.values()) for counts in self.counts.values()):
            notes.warning(f"Left out {count:,} prompt{'s' * (count > 1)} without {room}.")
        return wanted

    def sequences(self, context: int, seed: int, *, pairs: bool = False) -> tuple[Sequences, Sequences]:
        return Prompts(self._kept["training"], seed), Prompts(self._kept["validation"])

    def _keep_within(self, context: int) -> None:
        self._kept, self.counts = dict[str, list[PromptRecord]](), dict[str, Counts]()
        for part, measured in self._parts.items():
            kept = [(record, size) for record, size in measured if size + self._reply_tokens <= context]
            self._kept[part], lost = [record for record, _ in kept], len(measured) - len(kept)
            tokens = sum(size for _, size in kept)
            self.counts[part] = Counts(len(kept), tokens, left_out={TOO_LONG: lost} if lost else {})
        training, validation = self.counts.values()
        self.train_tokens = training.tokens + training.examples * self._group_size * self._reply_tokens
        self.val_tokens = validation.tokens + validation.examples * self._reply_tokens
