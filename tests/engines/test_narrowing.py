"""Candidates that are narrowed on the device give the tokens that whole rows give."""

import itertools
import math

import numpy as np
import pytest
import torch

from gptcli import RunError
from gptcli.config.schema import SamplingConfig
from gptcli.engines import narrowing
from gptcli.engines.cuda_graph_engine import CudaGraphEngine
from gptcli.generation import scheduler
from gptcli.generation.decoding import Decoder
from gptcli.generation.prompts import text_prompt
from gptcli.generation.sequence import Sample
from gptcli.sampling.sampler import Sampler
from gptcli.tokenizer.bpe import BpeTokenizer
from tests.devices import on_cpu_and_cuda
from tests.support import tiny_checkpoint

FILTERS = [
    (0, 0, 1, 0),
    (0, 0, 0.9, 0),
    (0.8, 40, 1, 0),
    (1.5, 1000, 0.99, 0),
    (0.8, 0, 0.9, 0),
    (2, 0, 0.7, 0),
    (1, 0, 1, 0.05),
    (1.3, 0, 0.999, 0.001),
]


@on_cpu_and_cuda
@pytest.mark.parametrize("settings", FILTERS)
def test_a_draw_is_the_whole_rows_or_is_left_to_it(device, settings):
    rng, sampler, banned = np.random.default_rng(0), Sampler(*settings), tuple(range(0, 9000, 7))
    rows = rng.normal(size=(120, 9000)) * np.geomspace(0.02, 12, 120)[:, None]  # from flat to peaked
    rows[::3] = rows[::3].round()  # ties, also across the edge of the candidates
    rows = rows.astype(np.float32)
    narrowed = narrowing.narrow(torch.tensor(rows, device=device), (settings[0],) * len(rows), banned)
    settled = []
    for row, found in zip(rows, narrowed, strict=True):
        np.testing.assert_array_equal(found.whole_row(), row)
        assert found.log_total == pytest.approx(np.logaddexp.reduce(row.astype(np.float64)), abs=1e-4)
        row[list(banned)] = -np.inf
        for uniform in rng.random(5):
            place = sampler.choose_among(found.logits, found.rest, uniform)
            assert place is None or found.ids[place] == sampler.choose(row, uniform)[0]
            settled.append(place is not None)
    assert 0.1 < np.mean(settled) < 1


def test_a_nucleus_that_rounding_could_change_is_left_to_the_whole_row():
    logits = np.array([0, -1, -50], np.float32)
    on_the_edge = 1 - math.exp(-1)  # the first token then holds half of the weight
    chosen = [Sampler(1, 0, 0.5, 0).choose_among(logits, on_the_edge + off, 0.0) for off in (-0.01, 0, 0.01)]
    assert chosen == [0, None, 1]


@pytest.mark.parametrize("settings", FILTERS)
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_broken_logits_give_no_token(settings, broken):
    logits = torch.linspace(0, 90, 2000)[None]
    logits[0, 5] = broken
    (found,), sampler = narrowing.narrow(logits, (settings[0],), ()), Sampler(*settings)
    with pytest.raises(RunError, match="NaN or infinity"):
        assert sampler.choose_among(found.logits, found.rest, 0.5) is None
        sampler.choose(found.whole_row(), 0.5)


@on_cpu_and_cuda
@pytest.mark.parametrize(
    ("settings", "narrows", "fetches"),
    [
        ({"temperature": 0}, True, False),
        ({"top_k": 40}, True, False),
        ({"temperature": 0.8, "top_p": 0.9}, True, False),
        ({"min_p": 0.05}, True, False),
        ({"top_k": 1100}, True, True),
        ({}, False, False),
        ({"top_k": 40, "repetition_penalty": 1.5}, False, False),
        ({"top_k": 40, "presence_penalty": 1}, False, False),
        ({"top_k": 40, "frequency_penalty": 1}, False, False),
        ({"top_k": 40, "logit_bias": {70: 5}}, False, False),
        ({"top_k": 40, "regex": "[a-z]{60}"}, False, False),
    ],
)
def test_seeded_samples_do_not_change(device, settings, narrows, fetches, monkeypatch):
    tokenizer = BpeTokenizer.from_merged("bpe", map(bytes, itertools.product(range(80, 123), repeat=2)))
    checkpoint = tiny_checkpoint(tokenizer=tokenizer, vocab_size=2500)  # the last ids must not be drawn
    engine = CudaGraphEngine(checkpoint, torch.device(device), lambda step, device: step)
    options = SamplingConfig(seed=3, max_tokens=20, num_samples=3, **settings)

    def samples():
        events = Decoder(engine, checkpoint).run([text_prompt("The", checkpoint, options)], options)
        return [event for event in events if isinstance(event, Sample)]

    calls = set()
    for owner, name in ((engine, "candidates"), (narrowing, "_whole_row")):

        def watched(*arguments, name=name, original=getattr(owner, name), **keywords):  # noqa: B008
            calls.add(name)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)
    narrowed = samples()
    assert ("candidates" in calls, "_whole_row" in calls) == (narrows, fetches)
    monkeypatch.setattr(scheduler, "can_narrow", lambda sequence: False)
    for ours, whole in zip(narrowed, samples(), strict=True):
        assert ours.token_ids == whole.token_ids
        assert ours.logprobs == pytest.approx(whole.logprobs, abs=1e-5)
