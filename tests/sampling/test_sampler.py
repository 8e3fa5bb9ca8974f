import math

import numpy as np
import pytest
import torch

from gptcli import InputError, RunError, sampling
from gptcli.sampling import draw, penalize, probabilities

LOGITS = torch.tensor([0.49, 2.15, 1.03, 0.45, -0.76, 1.46, -0.62, 3.92, 4.64, -1.17])
TOP_THREE = [0, 0.0528, 0, 0, 0, 0, 0, 0.3101, 0.6371, 0]


def random_logits(*shape):
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def kept(distribution):
    return distribution.nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("settings", "expected", "digits"),
    [
        ({}, [0.01, 0.05, 0.02, 0.01, 0, 0.02, 0, 0.29, 0.59, 0], 2),
        ({"temperature": 0.5}, [0, 0.01, 0, 0, 0, 0, 0, 0.19, 0.80, 0], 2),
        ({"temperature": 2}, [0.04, 0.10, 0.06, 0.04, 0.02, 0.07, 0.03, 0.25, 0.36, 0.02], 2),
        ({"temperature": 0}, [0, 0, 0, 0, 0, 0, 0, 0, 1, 0], 9),
        ({"top_k": 3}, TOP_THREE, 4),
        ({"top_p": 0.9}, TOP_THREE, 4),
    ],
)
def test_the_worked_example(settings, expected, digits, device):
    found = probabilities(LOGITS.to(device), **settings)
    assert found.device.type == device.type
    assert [round(value, digits) for value in found.tolist()] == expected


def test_it_equals_the_warpers_of_transformers():
    processors = pytest.importorskip("transformers.generation.logits_process")
    logits = random_logits(16, 300).double()
    history = torch.randint(300, (16, 40), generator=torch.Generator().manual_seed(1))
    seen = torch.zeros(logits.shape, dtype=torch.bool).scatter(1, history, True)
    for penalty, temperature, top_k, top_p, min_p in [
        (1.0, 1.0, 300, 0.9, 0.0),
        (1.3, 0.7, 40, 1.0, 0.0),
        (0.8, 1.5, 50, 0.6, 0.0),
        (1.0, 2.0, 300, 1.0, 0.05),
        (2.0, 3.0, 100, 0.95, 0.2),
        (1.0, 1.0, 1, 0.01, 1.0),
    ]:
        expected = logits
        for step in (
            processors.RepetitionPenaltyLogitsProcessor(penalty),
            processors.TemperatureLogitsWarper(temperature),
            processors.TopKLogitsWarper(top_k),
            processors.TopPLogitsWarper(top_p),
            processors.MinPLogitsWarper(min_p),
        ):
            expected = step(history, expected)
        found = probabilities(
            penalize(logits, seen, penalty), temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p
        )
        assert torch.equal(found > 0, expected.isfinite())
        torch.testing.assert_close(found, expected.softmax(-1))


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5, "top_k": 5, "top_p": 0.8, "min_p": 0.1}])
def test_any_batch_shape_works_and_no_input_changes(settings):
    logits = random_logits(2, 3, 20)
    penalize(logits, logits > 1, 1.5)
    distribution = probabilities(logits, **settings)
    assert draw(distribution, torch.full((2, 3), 0.5)).shape == (2, 3)
    assert torch.equal(logits, random_logits(2, 3, 20))
    assert torch.equal(distribution[1, 2], probabilities(logits[1, 2], **settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-15])
@pytest.mark.parametrize("filters", [{}, {"top_k": 5, "top_p": 0.5, "min_p": 0.9}])
def test_a_vanishing_temperature_is_the_argmax(dtype, temperature, filters):
    found = probabilities(LOGITS.to(dtype), temperature=temperature, **filters)
    assert found.tolist() == [0] * 8 + [1, 0]


def test_a_huge_temperature_is_uniform_but_for_what_is_forbidden():
    assert probabilities(torch.tensor([5, -math.inf, -5]), temperature=1e300).tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-0.1, math.nan, math.inf]),
        ("top_k", [-1]),
        ("top_p", [0, -0.5, 1.01, math.nan]),
        ("min_p", [-0.1, 1.1, math.nan]),
    ],
)
def test_settings_out_of_range_are_refused(name, values):
    for value in values:
        with pytest.raises(InputError, match=name):
            probabilities(LOGITS, **{name: value})


@pytest.mark.parametrize("top_k", [0, 10, 11])
def test_top_k_is_off_at_zero_and_from_the_size_of_the_vocabulary(top_k):
    torch.testing.assert_close(probabilities(LOGITS, top_k=top_k), LOGITS.softmax(-1))


@pytest.mark.parametrize(("top_p", "expected"), [(1e-9, [0]), (0.6, [0, 1]), (0.99999999, [0, 1, 2])])
def test_top_p_keeps_the_token_that_crosses_it(top_p, expected):
    assert kept(probabilities(torch.tensor([0.5, 0.3, 0.2]).log(), top_p=top_p)) == expected


def test_top_p_works_on_what_top_k_left():
    assert kept(probabilities(torch.tensor([0.5, 0.3, 0.2]).log(), top_k=2, top_p=0.6)) == [0]


@pytest.mark.parametrize(
    ("settings", "expected"), [({"temperature": 0}, [1]), ({"top_k": 2}, [1, 3]), ({"top_p": 0.4}, [1, 3])]
)
def test_ties_go_to_the_lower_id(settings, expected):
    assert kept(probabilities(torch.tensor([0.0, 5, 0, 5, 5, 5]), **settings)) == expected


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[9, math.nan, 1], [9, math.inf, 1], [-math.inf] * 3])
def test_broken_logits_are_an_error(logits, temperature):
    with pytest.raises(RunError, match="NaN or infinity"):
        probabilities(torch.tensor(logits), temperature=temperature)


def test_draws_follow_the_distribution(device):
    distribution = probabilities(LOGITS.to(device), temperature=2, top_k=6)
    evenly = (torch.arange(2000, dtype=torch.float64) + 0.5) / 2000
    shares = draw(distribution.expand(2000, -1), evenly).bincount(minlength=10) / 2000
    torch.testing.assert_close(shares, distribution, atol=1 / 2000, rtol=0)


def test_the_ends_of_the_range_never_draw_an_impossible_token():
    ends = torch.tensor([0, math.nextafter(1, 0)], dtype=torch.float64)
    assert sorted(draw(torch.tensor([[0, 0.5, 0.5, 0]] * 2), ends).tolist()) == [1, 2]


def test_arrays_give_arrays_with_the_numbers_that_tensors_give():
    logits, uniform = random_logits(3, 20), torch.tensor([0.1, 0.5, 0.9])
    for function, arguments in (
        (lambda *given: penalize(*given, 1.3), (logits, logits.abs() > 1)),
        (draw, (logits.softmax(-1), uniform)),
    ):
        tensor, array = function(*arguments), function(*(each.numpy() for each in arguments))
        assert isinstance(tensor, torch.Tensor) and isinstance(array, np.ndarray)
        assert tensor.tolist() == array.tolist()
    assert sampling.choose(logits, uniform.tolist()) == sampling.choose(logits.numpy(), uniform.tolist())


def test_probabilities_are_a_tensor_whatever_they_are_given():
    for given in (LOGITS.numpy(), LOGITS.tolist()):
        assert torch.equal(probabilities(given, top_p=0.8), probabilities(LOGITS, top_p=0.8))


@pytest.mark.parametrize("count", [1, 40, 600])
@pytest.mark.parametrize("kind", ["random", "rising", "ties", "masked"])
def test_top_k_of_a_large_vocabulary_is_that_of_a_stable_sort(kind, count):
    logits = random_logits(20_000).numpy()
    logits = {
        "random": logits,
        "rising": np.sort(logits),
        "ties": logits.round(),
        "masked": np.where(np.arange(20_000) < 3000, -np.inf, logits),
    }[kind]
    expected = np.sort(np.argsort(-logits, kind="stable")[:count])
    assert probabilities(logits, top_k=count).nonzero()[:, 0].tolist() == expected.tolist()
