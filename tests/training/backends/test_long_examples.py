"""A long example among short ones: it fits, it is learned as it would be anyway, and the rest pay nothing."""

import math
import sys

import numpy as np
import psutil
import pytest
import torch

from gptcli import InputError, runtime
from gptcli.config.loading import load_config
from gptcli.data.batches import IGNORED, Batch, PairBatch
from gptcli.kernels import training as kernels
from gptcli.model.architecture import FAMILIES, Architecture
from gptcli.model.mixers.attention import attend, attend_in_window, sliding_mask
from gptcli.training.backends.base import Execution, micro_batches
from gptcli.training.backends.choosing import open_backend
from gptcli.training.backends.native_model import NativeModel
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.methods.dpo import DpoLoss
from gptcli.training.objective import Objective
from gptcli.training.planning import memory
from gptcli.training.planning.sizing import Extras
from tests.support import tiny_model
from tests.training.backends.test_native import tamed

CPU = torch.device("cpu")
SMOLLM2 = Architecture(
    **FAMILIES["llama"]
    | {"vocab_size": 49_152, "context": 8192, "layers": 30, "width": 576, "mlp_width": 1536}
    | {"heads": 9, "kv_heads": 3, "head_dim": 64, "tied_head": True}
)


@pytest.fixture
def with_memory(monkeypatch):
    return lambda gigabytes: monkeypatch.setattr(runtime, "total_memory", lambda _: int(gigabytes * 1e9))


def config_of(context, **train):
    return load_config({"model": {"context": context}, "train": {"from": "base", "lora": 8} | train})


def sized(context, length=60, pairs=False, device=CPU, **train):
    """The execution and the footprint of a run on SmolLM2 with 16 examples a step."""
    needs = memory.Footprint(config_of(context, **train), SMOLLM2, device, extras=Extras(rows=1 + pairs))
    return needs.size_passes(Execution(device=device), 16, length), needs


def longest(pairs=False):
    return memory.Footprint(config_of(None), SMOLLM2, CPU, extras=Extras(rows=1 + pairs)).longest_window()


def test_the_longest_sequence_follows_the_memory_up_to_the_context(with_memory):
    with_memory(64)
    assert longest() == 8192
    with_memory(2)
    assert 512 < longest(pairs=True) == longest() // 2 < 4096
    execution, needs = sized(longest())
    assert needs.peak(execution, execution.micro_batch_size) < 2e9 < needs.kept(longest())
    with_memory(0.5)
    assert longest() == 512
    with pytest.raises(InputError, match="needs about 1 GB"):
        sized(512)


@pytest.mark.parametrize("pairs", [False, True])
def test_a_large_window_leaves_the_passes_of_short_examples_as_they_are(pairs, with_memory):
    with_memory(64)
    (small, _), (large, needs) = sized(512, pairs=pairs), sized(8000, pairs=pairs)
    assert (large.micro_batch_size, large.derived_for_length) == (small.micro_batch_size, 512)
    assert small.longest_kept == 512 <= large.longest_kept <= 1024
    assert needs.peak(large, large.micro_batch_size) < 5e9  # also where timing prefers PyTorch


def test_usual_sequences_are_recomputed_only_if_they_would_not_fit(with_memory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with_memory(64)
    assert sized(8000, length=8000)[0].longest_kept == 8000
    assert sized(8000, device=torch.device("cuda"))[0].longest_kept == 8000
    with_memory(6)
    assert sized(8000, length=8000)[0].longest_kept < 8000


def batch_of(lengths, pairs=False):
    inputs = np.random.default_rng(0).integers(320, size=(len(lengths), max(lengths)))
    targets = np.where(np.arange(max(lengths)) < np.array(lengths)[:, None], np.roll(inputs, -1, 1), IGNORED)
    return PairBatch(inputs, targets, np.arange(len(lengths))) if pairs else Batch(inputs, targets)


@pytest.mark.parametrize(
    ("lengths", "pairs", "size", "room", "shapes"),
    [
        ([8000] + [60] * 15, False, 1, 512, [(1, 8000), (8, 60), (7, 60)]),
        ([8000, 7000, 900] + [60] * 13, False, 16, 0, [(1, 8000), (1, 7000), (1, 900), (13, 60)]),
        ([900, 800, 700, 600, 400, 60], False, 4, 512, [(2, 900), (2, 700), (2, 400)]),
        ([50, 8000, 60, 40, 30, 30], True, 1, 512, [(2, 8000), (4, 60)]),
    ],
)
def test_a_long_sequence_pads_no_short_one(lengths, pairs, size, room, shapes):
    batch = batch_of(lengths, pairs)
    parts = micro_batches(batch, size, room, Ranks(), longest_kept=1024)
    assert [part.inputs.shape for part in parts] == shapes
    assert sum(part.scored for part in parts) == batch.scored


def backend_for(engine, pairs=False, family="gemma3", **execution):
    if engine == "native" and kernels.extension() is None:
        pytest.skip("the training kernels are not built")
    module = tamed(tiny_model(family, context=2100, layers=3))  # so that one block lacks a partner
    objective = DpoLoss(module, 1e-4, 3, CPU) if pairs else Objective(module)
    engines = {"engine": "torch", "as_written": True} if engine == "as written" else {"engine": engine}
    return open_backend(objective, Execution(micro_batch_size=8, **engines | execution))


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("engine", ["native", "torch", "as written"])
def test_recomputing_the_long_sequences_changes_no_gradient(engine, pairs):
    def results(backend):
        batch = batch_of([300, 280, 20, 15, 9, 9], pairs)
        losses = [backend.loss_and_gradients(batch).item() for _ in range(2)]  # long, short, long, short
        return [*losses, backend.validation_loss(batch)], [w.grad for w in backend.model.parameters()]

    found, expected = (results(backend_for(engine, pairs, longest_kept=most)) for most in (100, math.inf))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_torch_recomputes_only_the_long_sequence():
    backend, shapes = backend_for("torch", longest_kept=100), []
    backend.model.blocks[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    backend.loss_and_gradients(batch_of([300, 20, 15]))
    assert shapes == [(1, 300), (1, 300), (2, 20)]


def test_torch_keeps_no_matrix_of_scores_and_no_such_mask():
    backend, sizes = backend_for("torch"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        backend.loss_and_gradients(batch_of([2100]))
    assert max(sizes) < 2100**2 / 4


def test_sliding_attention_in_blocks_equals_one_mask():
    q, k, v = torch.randn(3, 2, 2, 2100, 8, generator=torch.Generator().manual_seed(0))
    for window in (1, 11, 1500):
        expected = attend(q, k, v, sliding_mask(window, k, torch.arange(2100)[None]))
        torch.testing.assert_close(attend_in_window(q, k, v, window), expected)


def test_a_long_sequence_that_runs_out_of_memory_shrinks_no_micro_batch():
    class Cramped(TorchBackend):
        def loss(self, inputs, targets):
            shapes.append(inputs.shape)
            if len(shapes) == 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().loss(inputs, targets)

    module, shapes, runs = tiny_model(context=600), [], []
    module.blocks[0].register_forward_pre_hook(lambda _, inputs: runs.append(inputs[0].shape[1]))
    backend = Cramped(Objective(module), Execution(micro_batch_size=4, derived_for_length=20))
    backend.loss_and_gradients(batch_of([600] + [20] * 4))
    assert shapes == [(1, 600), (1, 600), (4, 20)] and runs == [600, 600, 20]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count freed memory otherwise")
def test_the_kernels_hold_little_for_a_long_sequence_and_give_it_back():
    if kernels.extension() is None:
        pytest.skip("the training kernels are not built")
    module = tiny_model(context=1000, layers=24, mlp_width=1024)

    def growth(longest_kept):
        """Of resident memory, after a long sequence and then after a short one."""
        native, sizes = NativeModel(module, replicas=False, longest_kept=longest_kept), []
        for length in (20, 1000, 20):
            native.loss(*map(torch.from_numpy, batch_of([length])), gradient_scale=1.0)
            sizes.append(psutil.Process().memory_info().rss)
        return sizes[1] - sizes[0], sizes[2] - sizes[1]

    (kept, _), (recomputed, afterwards) = growth(math.inf), growth(100)
    assert recomputed < kept / 4 and afterwards < 0
