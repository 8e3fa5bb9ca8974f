"""Rows that share their prefixes give the states and the gradients of separate rows."""

import pytest
import torch

from gptcli.kernels import training as kernels
from gptcli.training.backends.native_model import NativeModel
from gptcli.training.backends.prefix_trees import PrefixTree
from tests.support import tiny_checkpoint

ROWS = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [1, 2, 3], [1, 2, 3, 6], [1, 2, 7, 4], [8, 2, 7], [8, 9]]


def padded(rows):
    inputs = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return inputs, torch.tensor([len(row) for row in rows])


def test_a_tree_has_each_prefix_once_and_is_cut_between_rows():
    inputs, lengths = padded(ROWS)
    tree = PrefixTree.of(inputs, lengths)
    assert inputs[tree.own].tolist() == [1, 2, 3, 4, 5, 6, 7, 4, 8, 2, 7, 9]
    assert list(tree.cuts(lengths, 6)) == [slice(0, 4), slice(4, 5), slice(5, 7)]


@pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")
@pytest.mark.parametrize("family", ["modern", "gpt2", "classic", "gemma3", "lfm2"])
@pytest.mark.parametrize("stretch", [1, 30])  # the longer tree has several tiles of queries
def test_shared_prefixes_equal_separate_rows(family, stretch):
    inputs, lengths = padded([[token + at for token in row for at in range(stretch)] for row in ROWS])
    module, present = tiny_checkpoint(family, context=400).build_module(), padded(ROWS)[0] > 0
    weights = torch.randn(*inputs.shape, module.arch.width, generator=torch.Generator().manual_seed(0))
    weights *= present.repeat_interleave(stretch, 1)[..., None]

    def results(hidden):
        module.zero_grad()
        (hidden * weights).sum().backward()
        gradients = [w.grad.flatten() for w in module.blocks.parameters()]
        return (hidden * weights).detach(), torch.cat(gradients)

    expected = results(module.hidden(inputs))
    for found, wanted in zip(
        results(NativeModel(module).shared_hidden(inputs, lengths)), expected, strict=True
    ):
        assert (found - wanted).norm() < 1e-3 * wanted.norm()
