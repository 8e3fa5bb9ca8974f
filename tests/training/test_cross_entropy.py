"""The chunked head and loss against torch's cross-entropy over all the logits."""

import pytest
import torch
import torch.nn.functional as F

from gptcli.data.batches import IGNORED
from gptcli.training.cross_entropy import (
    ChunkedCrossEntropy,
    SoftTargets,
    cross_entropy,
    loss_and_gradient,
    scored_rows,
)
from tests.support import tiny_model


@pytest.fixture
def batch():
    inputs, targets = torch.randint(320, (2, 3, 11), generator=torch.Generator().manual_seed(0))
    targets[1, :5] = IGNORED
    return inputs, targets


def whole(module, inputs, targets):
    return F.cross_entropy(module(inputs).flatten(0, 1).float(), targets.flatten(), reduction="sum")


def chunked(module, inputs, targets, **options):
    hidden, targets, _ = scored_rows(module.hidden(inputs), targets, None)
    return ChunkedCrossEntropy(8 * 320, **options)(hidden, (module.head or module.embedding).weight, targets)


def with_gradients(module, total):
    return [total, *torch.autograd.grad(total * 0.3, [p for p in module.parameters() if p.requires_grad])]


@pytest.mark.parametrize("family", ["modern", "gpt2"])
@pytest.mark.parametrize("frozen", [None, "embedding", "blocks"])
def test_it_equals_cross_entropy(family, frozen, batch):
    module = tiny_model(family)
    if frozen:
        module.get_submodule(frozen).requires_grad_(False)
    found, expected = (with_gradients(module, way(module, *batch)) for way in (chunked, whole))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_loss_and_gradients_stay_wide(dtype, batch):
    module = tiny_model()
    with torch.autocast("cpu", dtype):
        totals = chunked(module, *batch), whole(module, *batch)
    for found, expected in zip(*(with_gradients(module, total) for total in totals), strict=True):
        assert found.dtype == torch.float32
        assert (found - expected).norm() < 0.03 * expected.norm()


def test_ignored_rows_add_nothing_where_they_cannot_be_skipped(batch):
    hidden, weight = torch.randn(33, 16, requires_grad=True), torch.randn(320, 16, requires_grad=True)
    targets = batch[1].flatten()
    totals = (
        ChunkedCrossEntropy(8 * 320)(hidden, weight, targets),
        F.cross_entropy(hidden @ weight.T, targets, reduction="sum"),
    )
    found, expected = ([total, *torch.autograd.grad(total, (hidden, weight))] for total in totals)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_with_every_target_ignored_all_is_zero(batch):
    module = tiny_model()
    total = chunked(module, batch[0], torch.full_like(batch[1], IGNORED))
    assert not any(tensor.any() for tensor in with_gradients(module, total))


def test_only_a_chunk_of_logits_exists_at_once(batch):
    rows = []
    chunked(tiny_model(), *batch, of_chunk=lambda x, y: rows.append(len(x)) or loss_and_gradient(x, y))
    assert rows == [8, 8, 8, 4]


def test_padding_the_vocabulary_changes_nothing(batch):
    module, widths = tiny_model(vocab_size=321), set()

    def of_chunk(logits, targets):
        widths.add(logits.shape[1])
        return loss_and_gradient(logits, targets)

    found = with_gradients(module, chunked(module, *batch, vocab_multiple=64, of_chunk=of_chunk))
    torch.testing.assert_close(found, with_gradients(module, whole(module, *batch)), rtol=1e-4, atol=1e-4)
    assert widths == {384}


@pytest.mark.parametrize(("share", "reverse"), [(0.0, False), (0.7, False), (1.0, False), (1.0, True)])
def test_soft_targets_in_padded_chunks_equal_the_definition(share, reverse, batch):
    hidden, weight = torch.randn(33, 16, requires_grad=True), torch.randn(320, 16, requires_grad=True)
    targets = batch[1].flatten()
    soft = SoftTargets(torch.randn(33, 320), lambda states: 2 * states, share, reverse)
    totals = (
        ChunkedCrossEntropy(8 * 384, vocab_multiple=128)(hidden, weight, targets, soft),
        cross_entropy(hidden @ weight.T, targets, soft),
    )
    found, expected = ([total, *torch.autograd.grad(total, (hidden, weight))] for total in totals)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
