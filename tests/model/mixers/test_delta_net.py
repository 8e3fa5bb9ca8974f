import pytest
import torch
import torch.nn.functional as F

from gptcli.model.mixers.delta_net import CHUNK, delta_chunks, delta_step


@pytest.mark.parametrize("time", [2, CHUNK, 2 * CHUNK + 5])
@pytest.mark.parametrize("fastest_decay", [0.05, 500.0])
def test_chunks_give_the_outputs_and_gradients_of_single_steps(time, fastest_decay, device):
    torch.manual_seed(0)
    q, k = F.normalize(torch.randn(2, 3, time, 8), dim=-1)
    strength, log_decay = torch.rand(3, time, 1), -fastest_decay * torch.rand(3, time, 1) ** 20
    inputs = (q, k, torch.randn(3, time, 5), strength, log_decay, torch.randn(3, 8, 5))
    inputs = [part.to(device).requires_grad_() for part in inputs]

    outputs, memory = [], inputs[-1]
    for token in zip(*(part.split(1, dim=1) for part in inputs[:-1]), strict=True):
        output, memory = delta_step(*token, memory)
        outputs.append(output)
    found, expected = delta_chunks(*inputs), (torch.cat(outputs, dim=1), memory)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    weights = [torch.randn_like(part) for part in expected]
    gradients = (torch.autograd.grad(result, inputs, weights) for result in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
