import itertools
import math

import numpy as np
import pytest
import torch

from gptcli import sampling
from gptcli.config.schema import SamplingConfig
from gptcli.inspect.stages import choice_after_prompt, choice_from_logits
from tests.rigged import loaded
from tests.support import prose, tiny_checkpoint

LOGITS = [0.49, 2.15, 1.03, 0.45, -0.76, 1.46, -0.62, 3.92, 4.64, -1.17]


def stages_of(choice):
    return {stage.name: stage for stage in choice.outcomes[0].stages}


def test_each_stage_says_what_it_cut():
    logits = [math.log(share) for share in (0.4, 0.3, 0.15, 0.1, 0.05)]
    stages = stages_of(choice_from_logits(logits, [SamplingConfig(top_k=4, top_p=0.8, min_p=0.5)], 10, 0))
    assert [(name, stage.left, stage.cut) for name, stage in stages.items()] == [
        ("logits", 5, 0),
        ("temperature", 5, 0),
        ("top_k", 4, 1),
        ("top_p", 3, 1),
        ("min_p", 2, 1),
        ("final", 2, 0),
    ]
    cut = [stages[name].cut_probability for name in ("top_k", "top_p", "min_p")]
    assert cut == pytest.approx([0.05, 0.1 / 0.95, 0.15 / 0.85])
    assert stages["final"].probabilities.tolist() == pytest.approx([4 / 7, 3 / 7, 0, 0, 0])


def test_entropy_is_in_bits():
    stages = stages_of(choice_from_logits([1.0] * 8, [SamplingConfig(top_k=2)], 10, 0))
    assert [stages["logits"].entropy_bits, stages["final"].entropy_bits] == pytest.approx([3, 1])


def test_the_rest_share_one_row():
    choice = choice_from_logits(LOGITS, [SamplingConfig()], 3, 0)
    assert choice.labels == ["8", "7", "1", "(7 more)"]
    assert sum(choice.column(choice.outcomes[0].final.probabilities)) == pytest.approx(1)


def test_draws_follow_the_probabilities_and_the_seed():
    def drawn(seed):
        return choice_from_logits(LOGITS, [SamplingConfig(top_k=3, seed=seed)], 10, 4000).outcomes[0]

    outcome = drawn(1)
    assert outcome.counts.sum() == 4000
    assert outcome.counts.nonzero()[0].tolist() == [1, 7, 8]
    assert outcome.drawn.tolist() == pytest.approx(outcome.final.probabilities.tolist(), abs=0.03)
    assert outcome.counts.tolist() == drawn(1).counts.tolist() != drawn(2).counts.tolist()


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ("The miller", {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01}),
        ("the the the river", {"repetition_penalty": 1.8}),
        ("The miller cross", {"heal": True, "temperature": 3}),
        ("", {"temperature": 0}),
        (prose(12), {"top_p": 0.5}),
    ],
)
def test_the_final_stage_is_what_generate_draws_from(prompt, settings, placement, monkeypatch):
    model = loaded(tiny_checkpoint(vocab_size=352), **placement)  # 32 ids that cannot be decoded
    choice = choice_after_prompt(model._loaded, prompt, [SamplingConfig(seed=5, **settings)], 10, 1)
    seen, choose = [], sampling.Sampler.choose

    def watched(sampler, logits, uniform):
        ids, shares = sampler.filter(logits)
        seen.append(np.bincount(ids, shares, len(logits)).astype(np.float32))
        return choose(sampler, logits, uniform)

    monkeypatch.setattr(sampling.Sampler, "choose", watched)
    (sample,) = model.generate(prompt, max_tokens=1, seed=5, **settings)
    torch.testing.assert_close(choice.outcomes[0].final.probabilities, seen[0])
    assert choice.outcomes[0].counts.argmax() == sample.token_ids[0]
    assert stages_of(choice)["allowed"].cut >= 32


def test_the_likeliest_bigrams_are_those_of_a_full_search():
    model = loaded(engine="torch")
    prompt = model.tokenizer.encode_prompt("The miller")
    with torch.no_grad():
        both = model.module(torch.tensor([[*prompt, token] for token in range(320)])).softmax(-1)
    table = both[0, -2][:, None] * both[:, -1]
    best = sorted(itertools.product(range(320), repeat=2), key=table.numpy().__getitem__)[:-4:-1]

    ngrams = choice_after_prompt(model._loaded, "The miller", [SamplingConfig(joint=2)], 3, 0).ngrams
    assert [tuple(token.id for token in ngram.tokens) for ngram in ngrams] == best
    assert [ngram.probability for ngram in ngrams] == pytest.approx(
        [table[pair].item() for pair in best], rel=1e-3
    )
