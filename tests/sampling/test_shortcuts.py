"""The sampler avoids a full sort and a full distribution. Neither may change a result."""

import itertools

import pytest
import torch

from gptcli.errors import InputError
from gptcli.sampling import choose, draw, probabilities


def logits_with_ties(spread):
    logits = torch.randn(6, 3000, generator=torch.Generator().manual_seed(0)) * spread
    logits[::2] = logits[::2].round()
    logits[:, 7] = -torch.inf
    return logits


@pytest.mark.parametrize("spread", [0.1, 1, 6])
@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.9, 0.999])
def test_top_p_keeps_what_a_full_sort_keeps(top_p, spread):
    logits = logits_with_ties(spread).double()
    ranked, order = logits.softmax(-1).sort(descending=True, stable=True)
    kept = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, order, ranked.cumsum(-1) - ranked < top_p)
    assert torch.equal(probabilities(logits, top_p=top_p) > 0, kept)


def test_logits_decide_between_weights_that_round_alike():
    kept = probabilities(torch.tensor([1.0, 4.0, 2.0, 3.0]), temperature=1e12, top_p=0.5)
    assert kept.tolist() == [0, 0.5, 0, 0.5]


def test_choose_is_draw_of_probabilities():
    logits, uniform = logits_with_ties(3), [0.0, 0.2, 0.5, 0.7, 0.99, 1 - 2**-53]
    for values in itertools.product([0, 0.8, 5], [0, 40], [0.9, 1], [0, 0.05]):
        settings = dict(zip(["temperature", "top_k", "top_p", "min_p"], values, strict=True))
        expected = draw(probabilities(logits, **settings), torch.tensor(uniform, dtype=torch.float64))
        assert choose(logits, uniform, **settings) == expected.tolist()
    with pytest.raises(InputError, match="6 rows"):
        choose(logits, [0.5])


def test_drawing_by_blocks_lands_where_a_running_total_does():
    shares = probabilities(logits_with_ties(1)[1])
    uniform = torch.rand(300, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    cumulative = shares.double().cumsum(0)
    expected = torch.searchsorted(cumulative, (1 - uniform) * cumulative[-1])
    assert torch.equal(draw(shares.expand(300, -1), uniform), expected)
