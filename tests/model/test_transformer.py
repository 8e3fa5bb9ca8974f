import math

import pytest
import torch

from gptcli import InputError
from gptcli.model.positions import sinusoids
from tests.support import ALL_FAMILIES, tiny_model

TOKENS = torch.randint(320, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_token_changes_every_later_prediction_and_no_earlier_one(family, device):
    model, tokens = tiny_model(family).to(device), TOKENS.to(device)
    before = model(tokens)
    for position in (0, 5, 11):
        changed = tokens.clone()
        changed[0, position] = (tokens[0, position] + 1) % 320
        moved = (model(changed) != before).any(-1).tolist()
        assert moved == [[index >= position for index in range(12)], [False] * 12]


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_order_of_earlier_tokens_matters(family):
    model = tiny_model(family, layers=1, mixers=("attention",))  # without positions, it would see only a bag
    logits = model(torch.tensor([[1, 2, 3], [2, 1, 3]]))[:, -1]
    assert (logits[0] - logits[1]).abs().max() > 1e-3


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_dropout_acts_only_in_training(family):
    model = tiny_model(family, dropout=0.5)
    assert torch.equal(model(TOKENS), tiny_model(family)(TOKENS))
    assert not torch.equal(model.train()(TOKENS), tiny_model(family)(TOKENS))


def test_sinusoids_are_those_of_the_paper():
    expected = [math.sin(3), math.cos(3), math.sin(3 / 100), math.cos(3 / 100)]
    assert sinusoids(torch.tensor([3]), 4)[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"kv_heads": 3}, "multiple of model.kv_heads"), ({"head_dim": 7}, "even"), ({"layers": 0}, "layers")],
)
def test_an_impossible_shape_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        tiny_model(**changes)
