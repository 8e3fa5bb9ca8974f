import math

import pytest
import torch

from gptcli.model.mixers import attention
from gptcli.model.mixers.attention import attend, attend_by_group, attend_from_one_token
from tests.support import tiny_model


def explicit_attention(q, k, v):
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    mask = torch.full((q.shape[2], q.shape[2]), -math.inf, device=q.device).triu(1)
    return (q @ k.mT / math.sqrt(q.shape[3]) + mask).softmax(-1) @ v


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_a_layer_is_softmax_of_scaled_masked_scores_times_values(kv_heads, device):
    layer = tiny_model("llama", kv_heads=kv_heads).blocks[0].attention.to(device)
    x = torch.randn(2, 7, 32, generator=torch.Generator().manual_seed(0)).to(device)
    matrices = layer.qkv.weight.split([32, 8 * kv_heads, 8 * kv_heads])
    q, k, v = ((x @ matrix.T).view(2, 7, -1, 8).transpose(1, 2) for matrix in matrices)
    expected = explicit_attention(q, k, v).transpose(1, 2).reshape(2, 7, 32) @ layer.out.weight.T
    torch.testing.assert_close(layer(x, None, None), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_worked_case():
    layer = tiny_model("gpt2", width=4, heads=1, kv_heads=1, head_dim=3, bias=False).blocks[0].attention
    wq = [[1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]]
    wk = [[0, 0, 1], [1, 1, 0], [0, 1, 0], [1, 1, 0]]
    wv = [[0, 2, 0], [0, 3, 0], [1, 0, 3], [1, 1, 0]]
    layer.qkv.weight.copy_(torch.cat([torch.tensor(matrix).T for matrix in (wq, wk, wv)]))
    q, k, v, _ = layer.project(torch.tensor([[[1.0, 0, 1, 0], [0, 2, 0, 2], [1, 1, 1, 1]]]), None)
    assert (q @ k.mT)[0, 0, 0].tolist() == [2, 4, 4]
    # The case has no scale and no mask: undo the one, and let every token see every other.
    mixed = attend(q * math.sqrt(3), k, v, torch.ones(3, 3, dtype=torch.bool))
    assert mixed[0, 0, 0].tolist() == pytest.approx([1.937, 6.683, 1.595], abs=5e-4)


@pytest.mark.parametrize(
    ("kv_heads", "time", "masks"), [(1, 1, 2), (6, 1, 1), (3, 1, 2), (2, 5, 2), (3, 5, 1)]
)
def test_attending_by_group_equals_giving_each_head_its_own_keys(kv_heads, time, masks, device):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, *shape, 8, generator=generator) for shape in [(6, time), *[(kv_heads, 9)] * 2])
    mask = (torch.rand(masks, 1, time, 9, generator=generator) < 0.6) | (torch.arange(9) == 0)
    expected = attend(q, *(shared.repeat_interleave(6 // kv_heads, dim=1) for shared in (k, v)), mask)
    found = (attend_from_one_token if time == 1 else attend_by_group)(
        *(tensor.to(device) for tensor in (q, k, v, mask))
    )
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_last_block_of_one_query_trains_with_the_fused_kernel(monkeypatch):
    monkeypatch.setattr(attention, "attend_from_one_token", None)  # on a GPU it has no gradient
    q = torch.empty(1, 4, attention.QUERIES_AT_ONCE + 1, 8, device="meta", requires_grad=True)
    attention.attend_in_window(q, q[:, :2], q[:, 2:], 16).sum().backward()
    assert q.grad is not None
