import math
import random

import pytest
import torch

from gptcli import RunError, sampling
from gptcli.engines.cuda_graph_sampling import choose_on_device
from tests.devices import on_cpu_and_cuda

DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@on_cpu_and_cuda
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0, "top_k": 5},
        {"temperature": 1e-30},
        {"temperature": 1e-5},
        {"temperature": 1e300},
        {"temperature": 0.8, "top_p": 0.9},
        {"top_p": 1e-9},
        {"top_k": 3},
        {"top_k": 1000},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.7, "min_p": 0.3},
    ],
    ids=str,
)
def test_it_draws_what_the_sampler_draws(device, settings):
    logits = 2 * torch.randn(200, 101, generator=torch.Generator().manual_seed(0))
    logits[100:] = logits[100:].round()  # many ties
    logits[:, ::10] = -math.inf
    rng = random.Random(0)
    uniform = [0.0, 1 - 2**-53, *(rng.random() for _ in range(198))]
    there = logits.to(device, copy=True)
    found = choose_on_device(there, uniform, **DEFAULTS | settings)
    assert found.tolist() == sampling.choose(logits, uniform, **settings)
    assert torch.equal(there.cpu(), logits)


@on_cpu_and_cuda
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_broken_logits_are_an_error(device, temperature, broken):
    logits = torch.tensor([[0.0, 1.0], [2.0, broken]], device=device)
    with pytest.raises(RunError, match="NaN or infinity"):
        choose_on_device(logits, [0.5, 0.5], **DEFAULTS | {"temperature": temperature, "top_p": 0.9})
