import random

import numpy as np
import pytest

from gptcli.engines.base import Feed
from gptcli.engines.slots import SlotInput
from gptcli.evaluation.reading import BatchReader
from tests.rigged import feeds_of, loaded
from tests.support import tiny_checkpoint


@pytest.mark.parametrize("family", ["modern", "gemma3", "lfm2", "qwen3_5"])
def test_shared_openings_give_the_states_of_separate_sequences(family, placement):
    engine, rng = loaded(tiny_checkpoint(family, context=96), **placement)._loaded.engine, random.Random(0)
    reader, openings = BatchReader(engine), [rng.choices(range(256), k=length) for length in (0, 3, 70)]
    for _ in range(12):
        batch = []
        for _ in range(rng.randint(1, 3)):
            stem = rng.choice(openings) + rng.choices(range(256), k=rng.randint(0, 2))
            endings = [rng.choices(range(4), k=rng.randint(1, 3)) for _ in range(rng.randint(1, 3))]
            batch += [SlotInput(stem + ending, len(ending)) for ending in endings]
        alone = [engine.hidden(engine.new_cache(1, 96), [Feed(0, 0, *each)]) for each in batch]
        np.testing.assert_allclose(reader.hidden(batch, 96), np.concatenate(alone), atol=2e-3)


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("text", lambda text: {"prompt": text, "completion": " yes"}),
        ("preference", lambda text: {"prompt": text, "chosen": " yes", "rejected": " no"}),
        ("choice", lambda text: {"query": text, "choices": ["yes", "no"], "gold": 0}),
        ("last-word", lambda text: {"text": f"{text} yes"}),
    ],
)
def test_an_instruction_is_not_read_again_for_each_example(task, fields):
    model, instruction = loaded(tiny_checkpoint(context=256), device="cpu"), "Say if it is a prime. " * 6
    feeds = feeds_of(model)
    model.evaluate([fields(f"{instruction}{number}?") for number in range(20)], task=task, batch_size=2)
    assert sum(len(feed.tokens) for feed in feeds) < 6 * len(model.tokenizer.encode(instruction))
