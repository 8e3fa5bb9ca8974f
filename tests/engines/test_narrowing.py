"""A draw that is narrowed on the device gives the token that the whole row gives."""

import itertools
import math

import numpy as np
import pytest
import torch

from gptcli.config.schema import SamplingConfig
from gptcli.engines import narrowing
from gptcli.engines.base import NextDraw
from gptcli.engines.cuda_graph_engine import CudaGraphEngine
from gptcli.engines.cuda_graphs import Graphs
from gptcli.generation import scheduler
from gptcli.generation.decoding import Decoder
from gptcli.generation.prompts import text_prompt
from gptcli.generation.sequence import Sample
from gptcli.sampling.processors import ban, bias_and_penalties, process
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
UNFILTERED = [(1, 0, 1, 0), (0.7, 0, 1, 0), (3, 0, 1, 0)]
CORRECTIONS = [
    {},
    {"repetition_penalty": 1.3},
    {"presence_penalty": -2.1, "logit_bias": {5: 30.1, 8999: 7.7}},
    {"repetition_penalty": 0.3, "presence_penalty": 0.6, "frequency_penalty": 1.1, "logit_bias": {9: 3.3}},
]


def drawn_on(device, rows, draws):
    return narrowing.draw(torch.tensor(rows, device=device), draws, Graphs(torch.device(device)))


def next_draw(row, sampler, settings, uniform):
    """The penalties fall on half of the likeliest tokens, and on some others."""
    seen = {*np.argsort(-row)[:40:2].tolist(), *range(300)}
    counts = {token: 1 + token % 3 for token in seen if token % 2}
    corrections = bias_and_penalties(SamplingConfig(**settings), seen, counts)
    return NextDraw([ban(np.arange(0, len(row), 7)), *corrections], sampler, uniform)


@on_cpu_and_cuda
@pytest.mark.parametrize("samplers", [*([each] for each in FILTERS + UNFILTERED), FILTERS + UNFILTERED])
def test_a_draw_is_the_whole_rows_or_is_left_to_it(device, samplers):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(240, 9000)) * np.geomspace(0.02, 12, 240)[:, None]  # from flat to peaked
    rows[::3] = rows[::3].round()  # ties, also across the edge of the candidates
    rows = rows.astype(np.float32)
    draws = [
        next_draw(row, Sampler(*sampler), settings, rng.random())
        for row, sampler, settings in zip(rows, itertools.cycle(samplers), itertools.cycle(CORRECTIONS))
    ]
    results = drawn_on(device, rows, draws)
    for row, (corrections, sampler, uniform), drawn in zip(rows, draws, results, strict=True):
        if isinstance(drawn, tuple):
            token, _ = sampler.choose(process(row, corrections), uniform)
            logprob = row[token] - np.logaddexp.reduce(row.astype(np.float64))
            assert drawn == (token, pytest.approx(logprob, abs=1e-4))
        else:
            np.testing.assert_array_equal(drawn, row)
    settled = np.mean([isinstance(drawn, tuple) for drawn in results])
    assert settled > (0.95 if samplers[0] in UNFILTERED else 0.1)


@on_cpu_and_cuda
@pytest.mark.parametrize("spread", [0.1, 2, 6])
def test_a_draw_at_the_edge_of_a_token_is_left_to_the_whole_row(device, spread):
    rng, sampler = np.random.default_rng(0), Sampler(0.9)
    row = (rng.normal(size=9000) * spread).astype(np.float32)
    shares = sampler.distribution(row).astype(np.float64)
    edges = 1 - shares.cumsum()[rng.choice(len(row), 30, p=shares / shares.sum())] / shares.sum()
    offsets = np.geomspace(1e-9, 1e-5, 5)
    uniforms = (edges[:, None] + [*offsets, *-offsets]).clip(0, 1 - 2**-53).ravel().tolist()
    results = drawn_on(device, np.tile(row, (300, 1)), [NextDraw([], sampler, each) for each in uniforms])
    settled = [(drawn[0], each) for drawn, each in zip(results, uniforms, strict=True) if len(drawn) == 2]
    assert 30 < len(settled) < 250
    assert all(token == sampler.choose(row, uniform)[0] for token, uniform in settled)


def test_the_devices_part_never_waits_and_keeps_its_shapes():
    """Meta tensors hold no values, so an operation that needs one on the host fails."""
    row = np.arange(2000.0)
    draws = [next_draw(row, Sampler(*each[0]), CORRECTIONS[-1], 0.5) for each in (FILTERS, UNFILTERED)]
    logits, graphs = torch.empty(2, 2000, device="meta"), Graphs(torch.device("meta"))
    assert narrowing.narrowed(logits[1:], draws[1:], graphs).shape == (1, 7)
    assert narrowing.narrowed(logits, draws, graphs).shape == (2, 7 + 3 * 1024)


@pytest.mark.parametrize("settings", FILTERS + UNFILTERED)
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_broken_logits_are_left_to_the_whole_row(settings, broken):
    logits = np.linspace(0, 90, 2000, dtype=np.float32)[None]
    logits[0, 5] = broken
    np.testing.assert_array_equal(drawn_on("cpu", logits, [NextDraw([], Sampler(*settings), 0.5)]), logits)


@on_cpu_and_cuda
@pytest.mark.parametrize(
    ("settings", "narrows", "fetches"),
    [
        ({"temperature": 0}, True, False),
        ({"top_k": 40}, True, False),
        ({"temperature": 0.8, "top_p": 0.9}, True, False),
        ({"min_p": 0.05}, True, False),
        ({"top_k": 1100}, True, True),
        ({}, True, False),
        ({"temperature": 0.7, "repetition_penalty": 1.5, "presence_penalty": 1}, True, False),
        ({"temperature": 0, "repetition_penalty": 1.5}, True, False),
        ({"top_k": 40, "frequency_penalty": 1, "logit_bias": {70: 5}}, True, False),
        ({"top_k": 40, "regex": "[a-z]{60}"}, False, False),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_seeded_samples_do_not_change(device, count, settings, narrows, fetches, monkeypatch, recordings):
    tokenizer = BpeTokenizer.from_merged("bpe", map(bytes, itertools.product(range(80, 123), repeat=2)))
    checkpoint = tiny_checkpoint(tokenizer=tokenizer, vocab_size=2500)  # the last ids must not be drawn
    engine = CudaGraphEngine(checkpoint, torch.device(device))
    options = SamplingConfig(seed=3, max_tokens=20, num_samples=count, **settings)

    def samples():
        events = Decoder(engine, checkpoint).run([text_prompt("The", checkpoint, options)], options)
        return [event for event in events if isinstance(event, Sample)]

    results, draw = [], narrowing.draw

    def watched(*arguments):
        results.extend(drawn := draw(*arguments))
        return drawn

    monkeypatch.setattr(narrowing, "draw", watched)
    narrowed = samples()
    assert (bool(results), any(isinstance(each, np.ndarray) for each in results)) == (narrows, fetches)
    monkeypatch.setattr(scheduler, "can_narrow", lambda sequence: False)
    for ours, whole in zip(narrowed, samples(), strict=True):
        assert ours.token_ids == whole.token_ids
        assert ours.logprobs == pytest.approx(whole.logprobs, abs=1e-5)
