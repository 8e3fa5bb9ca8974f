"""Rows that share their prefixes give the states and the gradients of separate rows."""

import pytest
import torch

from gptcli.data.batches import IGNORED, Batch
from gptcli.kernels import training as kernels
from gptcli.training.backends import native
from gptcli.training.backends.base import Execution
from gptcli.training.backends.native_model import NativeModel
from gptcli.training.backends.prefix_trees import PrefixTree
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.objective import Objective
from tests.support import tiny_checkpoint, tiny_model
from tests.training.backends.test_native import adapted, assert_close, results
from tests.training.backends.test_native_mixers import with_long_memory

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
@pytest.mark.parametrize("family", ["modern", "gpt2", "classic", "gemma3", "lfm2", "qwen3_5"])
@pytest.mark.parametrize("stretch", [1, 30])  # the longer tree has several tiles of queries
def test_shared_prefixes_equal_separate_rows(family, stretch):
    inputs, lengths = padded([[token + at for token in row for at in range(stretch)] for row in ROWS])
    module, present = tiny_checkpoint(family, context=400).build_module(), padded(ROWS)[0] > 0
    with_long_memory(module)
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


@pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")
@pytest.mark.parametrize(("family", "lora"), [("llama", False), ("lfm2", True), ("qwen3_5", True)])
@pytest.mark.parametrize("prompt", [3, 150])
def test_examples_under_a_long_prompt_compute_it_once(family, lora, prompt, monkeypatch):
    monkeypatch.setattr(native, "suits_replicas", lambda *_: False)
    passes, pack = [], NativeModel._pack
    monkeypatch.setattr(NativeModel, "_pack", lambda *given: passes.append(given[2].sum()) or pack(*given))
    tokens = torch.randint(320, (12, prompt + 41), generator=torch.Generator().manual_seed(0))
    tokens[:, :prompt] = tokens[:2, :prompt].repeat(6, 1)  # two prompts, which take turns
    targets = tokens[:, 1:].clone()
    targets[:, : prompt - 2], targets[::3, -17:] = IGNORED, IGNORED
    batch, found = Batch(tokens[:, :-1].numpy(), targets.numpy()), []
    for backend in (TorchBackend, native.NativeBackend):
        module = with_long_memory(tiny_model(family, context=600))
        module = adapted(module) if lora else module
        run = backend(Objective(module), Execution(micro_batch_size=12, derived_for_length=512))
        found.append(results(module, lambda run=run: run.loss_and_gradients(batch)))
        assert run.validation_loss(batch) == pytest.approx(float(found[0]["loss"]), rel=1e-5)
    assert_close(found[1], found[0], 3e-4)
    separate = 2 * (12 * (prompt + 40) - 4 * 17)  # in the step and in the validation
    assert sum(passes) < 0.4 * separate if prompt == 150 else sum(passes) == separate
