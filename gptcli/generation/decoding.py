"""The one decode loop: feed, sample, check for the end, and again, for a batch of samples at once."""

import secrets
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gptcli import sampling
from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.config.values import SEED_LIMIT
from gptcli.data.shuffle import derive_seed
from gptcli.engines.base import Engine
from gptcli.errors import notes
from gptcli.generation.prompts import Prompt
from gptcli.generation.sequence import Sample, Sequence
from gptcli.generation.slots import Slots

_LARGEST_DEFAULT_BATCH = 32
_CACHE_NUMBERS = 1 << 28


class Piece(NamedTuple):
    """New text of one sample."""

    sample: int
    text: str


class Decoder:
    def __init__(self, engine: Engine, checkpoint: Checkpoint) -> None:
        self.engine = engine
        self.checkpoint = checkpoint
        pieces = checkpoint.tokenizer.pieces
        gaps = [token for token, piece in enumerate(pieces) if piece is None]
        self._undecodable = torch.tensor(
            [*gaps, *range(len(pieces), engine.arch.vocab_size)], dtype=torch.int64
        )

    def run(
        self, prompts: list[Prompt], options: SamplingConfig, slots: Slots | None = None
    ) -> Iterator[Piece | Sample]:
        """The text of each sample as it comes, then the sample itself. A conversation brings its `slots`."""
        context = self.engine.arch.context
        if (longest := max(len(prompt.tokens) for prompt in prompts)) > context:
            notes.warning(f"A prompt has {longest:,} tokens. It is cut to the last {context:,}, the context.")
        slots = slots or self._slots_for(prompts, options)
        waiting = self._sequences(prompts, options)
        free = list(range(slots.cache.slots))
        active: dict[int, Sequence] = {}
        while True:
            while free and (sequence := next(waiting, None)):
                if sequence.finish_reason:
                    yield sequence.sample(self.checkpoint.source, self.engine.name)
                else:
                    active[free.pop(0)] = sequence
            if not active:
                return

            logits = slots.next_logits({slot: sequence.window for slot, sequence in active.items()})
            now = time.perf_counter()
            tokens, logprobs = self._choose(logits, list(active.values()), options)

            for (slot, sequence), token, logprob in zip(list(active.items()), tokens, logprobs, strict=True):
                if not sequence.token_ids:
                    sequence.prefilled = now
                if text := sequence.append(token, logprob):
                    yield Piece(sequence.index, text)
                if sequence.finish_reason:
                    del active[slot]
                    free.append(slot)
                    yield sequence.sample(self.checkpoint.source, self.engine.name)

    def _choose(
        self, logits: Tensor, sequences: list[Sequence], options: SamplingConfig
    ) -> tuple[list[int], list[float]]:
        scores = logits
        if options.repetition_penalty != 1:
            seen = torch.zeros(logits.shape, dtype=torch.bool)
            for row, sequence in enumerate(sequences):
                seen[row, sequence.prompt.tokens + sequence.token_ids] = True
            scores = sampling.penalize(scores, seen.to(logits.device), options.repetition_penalty)
        if len(self._undecodable):
            scores = scores.index_fill(-1, self._undecodable.to(logits.device), -torch.inf)
        if any(sequence.unfinished for sequence in sequences):
            allowed = torch.stack([self._beginning_with(sequence.unfinished) for sequence in sequences])
            scores = scores.where(allowed.to(logits.device), -torch.inf)

        tokens = sampling.choose(
            scores,
            [sequence.random.random() for sequence in sequences],
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
        )
        logprobs = logits.log_softmax(-1)
        if logprobs.is_cpu:  # for a tiny model, indexing through torch would be felt
            table = logprobs.numpy()
            return tokens, [table.item(row, token) for row, token in enumerate(tokens)]
        return tokens, logprobs[range(len(tokens)), tokens].tolist()

    def _beginning_with(self, start: bytes) -> Tensor:
        pieces = self.checkpoint.tokenizer.pieces
        allowed = torch.zeros(self.engine.arch.vocab_size, dtype=torch.bool)
        allowed[[token for token, piece in enumerate(pieces) if (piece or b"").startswith(start)]] = True
        return allowed

    def _sequences(self, prompts: list[Prompt], options: SamplingConfig) -> Iterator[Sequence]:
        first_seed = secrets.randbelow(SEED_LIMIT) if options.seed is None else options.seed
        for index in range(len(prompts) * options.num_samples):
            # The first sample takes the seed as it is, so any sample's seed, given back, repeats it.
            seed = derive_seed(first_seed, "sample", index) if index else first_seed
            prompt = prompts[index // options.num_samples]
            yield Sequence(index, prompt, options, seed, self.checkpoint.tokenizer, self.engine.arch.context)

    def _slots_for(self, prompts: list[Prompt], options: SamplingConfig) -> Slots:
        arch = self.engine.arch
        capacity = min(arch.context, max(len(prompt.tokens) for prompt in prompts) + options.max_tokens)
        fitting = _CACHE_NUMBERS // (2 * arch.layers * arch.kv_heads * arch.head_dim * capacity)
        count = options.batch_size or max(min(fitting, _LARGEST_DEFAULT_BATCH), 1)
        return Slots(self.engine, min(count, len(prompts) * options.num_samples), capacity)
