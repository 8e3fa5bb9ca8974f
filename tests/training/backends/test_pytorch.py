"""The PyTorch backend, and what training does on a GPU. All of it but the CUDA calls runs on the CPU too."""

import dataclasses
import functools
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import gptcli
from gptcli import RunError
from gptcli.checkpoint.locating import load_model
from gptcli.config.loading import load_config
from gptcli.data.batches import Batch
from gptcli.model.architecture import FAMILIES
from gptcli.model.lora import add_lora
from gptcli.model.transformer import Transformer
from gptcli.training.backends.base import Execution
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.building import build_objective
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.objective import Objective
from gptcli.training.planning import memory
from gptcli.training.planning.execution import should_compile
from gptcli.training.precision import LossScale, autocast
from gptcli.training.state import TrainState
from tests.devices import on_cpu_and_cuda, on_cuda
from tests.support import tiny_model
from tests.training.tiny_runs import (
    WithTorch,
    interrupted,
    last_weights,
    loss_function,
    planned,
    run_on,
    same_weights,
    settings,
    text_file,
    train,
)

TOKENS = torch.randint(320, (3, 17), generator=torch.Generator().manual_seed(0))


def training_loss(module, compiler=None, checkpointed=False):
    how = {"compile": bool(compiler), "activation_checkpointing": checkpointed}
    return loss_function(Objective(module), compiler=compiler, device=module.frequencies.device, **how)


def gradients_of(module, summed_loss):
    tokens = TOKENS.to(module.frequencies.device)
    module.zero_grad()
    torch.manual_seed(0)
    total = summed_loss(tokens[:, :-1], tokens[:, 1:])
    total.backward()
    return {"loss": total} | {name: w.grad for name, w in module.named_parameters() if w.requires_grad}


def plain_gradients(module):
    def plain(inputs, targets):
        return F.cross_entropy(module(inputs).flatten(0, 1), targets.flatten(), reduction="sum")

    return gradients_of(module, plain)


@pytest.fixture
def compiler(device):
    """A GPU gets the real one. The CPU traces the same graphs, and skips the long wait for their code."""
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return functools.partial(torch.compile, backend=backend, fullgraph=True)


@on_cpu_and_cuda
@pytest.mark.parametrize(("family", "lora"), [("modern", False), ("classic", False), ("gpt2", True)])
def test_activation_checkpointing_keeps_less_and_changes_nothing(device, family, lora):
    module = tiny_model(family, dropout=0.2)
    if lora:
        add_lora(module, 2, seed=0)
    module.to(device).train()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        expected = plain_gradients(module)
        plain, kept[:] = sum(kept), []
        found = gradients_of(module, training_loss(module, checkpointed=True))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
    assert sum(kept) < plain / 3


@on_cpu_and_cuda
@pytest.mark.parametrize(("family", "checkpointed"), [("modern", True), ("gpt2", False)])
def test_compiled_blocks_share_one_graph_and_give_the_same_gradient(device, family, checkpointed, compiler):
    module = tiny_model(family, layers=3).to(device).train()
    with torch._dynamo.config.patch(error_on_recompile=True):
        found = gradients_of(module, training_loss(module, compiler, checkpointed=checkpointed))
    torch.testing.assert_close(found, plain_gradients(module), rtol=1e-3, atol=1e-3)


@on_cpu_and_cuda
def test_a_run_saved_while_compiled_loads_plainly(device, compiler, caplog):
    plain = train("plain", device=device, model={"dropout": 0.0})
    compiled = train(
        "run",
        device=device,
        model={"dropout": 0.0},
        compile=True,
        machine=WithTorch(partial(TorchBackend, compiler=compiler)),
    )
    assert "failed" not in caplog.text
    assert last_weights("run").keys() == Transformer(load_model("run").arch).state_dict().keys()
    assert compiled.val_loss == pytest.approx(plain.val_loss, rel=0.02)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_compiled_block_that_runs_twice_draws_the_same_dropout(device, compiler):
    module = tiny_model(layers=2).train()
    for block in module.blocks:
        block.dropout.p = 0.5
    once, twice = (
        gradients_of(module, training_loss(module, compiler, checkpointed=checkpointed))
        for checkpointed in (False, True)
    )
    torch.testing.assert_close(twice, once)


def test_checkpointed_blocks_are_compiled_in_spite_of_hooks_like_those_of_fsdp():
    graphs = []
    torch.compiler.reset()
    compiler = functools.partial(torch.compile, backend=lambda graph, inputs: graphs.append(graph) or graph)
    module = tiny_model(layers=2).train()
    for block in module.blocks:
        block.register_forward_pre_hook(torch.compiler.disable(lambda module, arguments: None))
    gradients_of(module, training_loss(module, compiler, checkpointed=True))
    assert sum("attention" in graph.code for graph in graphs) == 1


def test_checkpointing_keeps_no_narrow_copy_of_the_weights():
    module = tiny_model(layers=3).train()
    weights, copies = {weight.data_ptr() for weight in module.blocks.parameters()}, []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten._to_copy.default and args[0].data_ptr() in weights:
                copies.append(StorageWeakRef(result.untyped_storage()))
            return result

    with autocast(torch.device("cpu"), "bf16"), Casts():
        total = training_loss(module, checkpointed=True)(TOKENS[:, :-1], TOKENS[:, 1:])
        assert total.requires_grad and copies and all(copy.expired() for copy in copies)


def test_a_compiler_that_fails_on_one_of_several_ranks_says_what_to_set():
    def backend(graph, inputs):
        raise OSError("no C compiler")

    torch.compiler.reset()

    class OneOfTwo(Ranks):
        def begin_steps(self, device):
            pass

    compiler = functools.partial(torch.compile, backend=backend)
    running = TorchBackend(Objective(tiny_model()), Execution(compile=True, ranks=OneOfTwo(size=2)), compiler)
    with pytest.raises(gptcli.RunError, match=r"no C compiler.*train\.compile=false"):
        running.loss_and_gradients(Batch(TOKENS[:, :-1].numpy(), TOKENS[:, 1:].numpy()))


@pytest.mark.parametrize("failing_call", [0, 1, 9])
def test_a_compiler_that_fails_costs_only_a_warning(failing_call, caplog):
    calls = []

    def count():
        calls.append(None)
        if len(calls) > failing_call:
            raise OSError("no C compiler\nand pages more")

    def fragile(function):
        count()
        return lambda *arguments: count() or function(*arguments)

    options = {"activation_checkpointing": True, "micro_batch_size": 2, "model": {"dropout": 0.0}}
    train(
        "plain",
        compile=True,
        machine=WithTorch(partial(TorchBackend, compiler=lambda function: function)),
        **options,
    )
    train("run", compile=True, machine=WithTorch(partial(TorchBackend, compiler=fragile)), **options)
    assert "torch.compile failed, so training goes on without it: no C compiler" in caplog.messages
    assert same_weights("plain", "run")


@pytest.mark.parametrize(
    ("device", "changes", "compiles"),
    [
        ("cuda", {"steps": 1000}, False),
        ("cuda", {"steps": 10**6}, True),
        ("cuda", {"steps": None, "time": 20}, False),
        ("cuda", {"steps": None, "time": 3600}, True),
        ("cuda", {"steps": 1000, "time": 3600}, False),
        ("cuda", {"steps": 10**6, "compile": False}, False),
        ("cpu", {"steps": 10**6}, False),
        ("cpu", {"steps": 1, "compile": True}, True),
    ],
)
def test_compiling_is_for_long_runs_on_a_gpu(device, changes, compiles):
    train = load_config({"train": changes}).train
    assert should_compile(train, torch.device(device), train.steps or 10**5, 1e9, layers=1) is compiles


def with_room_for(sequences):
    """A machine on which a pass over more sequences fails, after it has left gradients behind."""

    class Cramped(TorchBackend):
        def loss(self, inputs, targets):
            total = super().loss(inputs, targets)
            if self.model.training and len(inputs) > sequences:
                total.backward()
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return total

    return WithTorch(Cramped)


def test_a_derived_micro_batch_halves_until_it_fits():
    train("roomy", batch_size=8, micro_batch_size=2, model={"dropout": 0.0}, machine=with_room_for(8))
    train("tight", batch_size=8, model={"dropout": 0.0}, machine=with_room_for(3))
    assert same_weights("roomy", "tight")


@pytest.mark.parametrize(("room", "micro_batch_size"), [(0, None), (3, 4)])
def test_out_of_memory_says_what_to_lower(room, micro_batch_size):
    with pytest.raises(RunError, match=r"Out of memory.*train\.micro_batch_size.*activation_checkpointing"):
        train(micro_batch_size=micro_batch_size, machine=with_room_for(room))


def test_the_micro_batch_follows_the_size_of_the_card(monkeypatch):
    shape = {"vocab_size": 50257, "layers": 12, "width": 768, "mlp_width": 3072, "head_dim": 192}
    arch = dataclasses.replace(tiny_model("gpt2").arch, **shape)

    def fitting(gigabytes, **keys):
        config = load_config({"model": {"context": 1024}, "train": keys})
        monkeypatch.setattr("gptcli.runtime.total_memory", lambda _: gigabytes * 10**9)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        needs = memory.Footprint(config, arch, torch.device("cuda"))
        return needs.size_passes(Execution(), 10**6, 1024).micro_batch_size

    assert 1 <= fitting(8) < fitting(24) < fitting(80) < fitting(80, activation_checkpointing=True) / 3


@on_cpu_and_cuda
def test_the_loss_scale(device):
    scale = LossScale(torch.device(device))

    def unscaled(value, step):
        gradients = [torch.tensor([value], device=device), torch.tensor([2.0**14], device=device)]
        scale.unscale(gradients, step)
        return torch.cat(gradients).tolist(), scale.value.item()

    assert unscaled(2.0**13, step=1) == ([0.5, 1], 2**14)
    assert unscaled(2.0**13, step=500) == ([0.5, 1], 2**15)
    assert unscaled(math.inf, step=1000) == ([0, 0], 2**14)
    assert [unscaled(math.nan, step=1) for _ in range(14)][-1] == ([0, 0], 1)
    assert math.isnan(unscaled(math.inf, step=1)[0][1])


@on_cpu_and_cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_products_train_like_float32_and_resume(device, precision):
    options = {"device": device, "model": {"dropout": 0.0}}
    exact = train("exact", precision="fp32", **options)
    machine = WithTorch(precision=precision)
    interrupted(machine=machine, **options)
    narrow = run_on(machine, resume="run")
    assert narrow.val_loss == pytest.approx(exact.val_loss, rel=0.02)
    assert not same_weights("exact", "run")


def step_on(device, precision, family):
    """A function that takes one step, and returns its loss and the norm of its gradient."""
    keys = settings(model={"family": family}, optimizer="muon", average=0.5)
    plan, method = planned(keys, text_file())
    execution = Execution(device=torch.device(device), precision=precision, micro_batch_size=2)
    backend = TorchBackend(build_objective(plan, method), execution)
    state = TrainState(plan, backend)
    method.prepare(state)
    batch = method.next_batch(state)

    def step():
        results = backend.loss_and_gradients(batch), state.clip_and_step(1, 1.0)
        state.update_average(1)
        return results

    return step


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_reads_no_value_back(family):
    """The meta device holds no values, so reading one fails."""
    assert all(result.is_meta for result in step_on("meta", "fp16", family)())


@on_cuda
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_waits_for_the_gpu(device, family, precision):
    step = step_on(device, precision, family)
    step()  # loads the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, norm = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (loss + norm).isfinite()


@on_cuda
def test_a_gpu_run_leaves_the_random_state_and_scores_the_same_on_the_cpu(device):
    before = torch.cuda.get_rng_state()
    summary = train(device=device, steps=40)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert gptcli.load(Path("run"), device="cpu").evaluate().loss == pytest.approx(summary.val_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("kv_heads", "precision", "capability", "falls_back"),
    [
        (2, "auto", (7, 5), True),
        (2, "fp32", (9, 0), True),
        (2, "auto", (8, 0), False),
        (4, "fp32", (7, 0), False),
        (2, "fp32", None, False),
    ],
)
def test_the_estimate_knows_where_grouped_attention_keeps_its_scores(
    kv_heads, precision, capability, falls_back, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    arch = tiny_model(kv_heads=kv_heads, context=1024).arch
    config, device = load_config({"train": {"precision": precision}}), "cuda" if capability else "cpu"
    needs = memory.Footprint(config, arch, torch.device(device))
    scores = 4 * arch.layers * arch.heads * 1024**2
    assert (needs.kept(1024) - 1024 * needs.kept(1) >= scores) == falls_back
