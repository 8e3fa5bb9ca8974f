"""Batches whose shape keeps changing cost a bounded number of graphs, and no cuDNN plan."""

import functools

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gptcli.data.batches import Batch
from gptcli.model.lora import add_lora
from gptcli.model.mixers.attention import attend, attend_in_window
from gptcli.training.backends.base import Execution
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.machine import Machine
from gptcli.training.objective import Objective
from tests.support import tiny_model
from tests.training.tiny_runs import chat, make_base, train, tune

SHAPES = [(4, 4), (4, 9), (3, 20), (1, 7), (2, 32), (1, 25), (5, 13), (2, 1), (2, 1030), (1, 2050)]


@pytest.fixture(autouse=True)
def no_graphs_yet():
    torch.compiler.reset()


def counting(graphs):
    """A compiler that traces both passes, as the real one does, and runs the graphs as they are."""
    trace = aot_autograd(fw_compiler=lambda graph, inputs: graph)
    return functools.partial(
        torch.compile,
        backend=lambda graph, inputs: graphs.append(graph.code) or trace(graph, inputs),
        fullgraph=True,
    )


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize(("family", "checkpointed", "kinds"), [("llama", True, 1), ("gemma3", False, 3)])
def test_each_kind_of_attention_takes_two_graphs_and_the_loss_one(family, checkpointed, kinds):
    """Gemma 3's kinds are full attention, and sliding attention within its window and beyond it."""
    graphs, backends = [], []
    for compiled in (True, False):
        model = tiny_model(family, context=4096)
        add_lora(model, 2, seed=0)
        how = {"compile": compiled, "activation_checkpointing": checkpointed, "micro_batch_size": 8}
        backends.append(TorchBackend(Objective(model), Execution(uneven=True, **how), counting(graphs)))
    for shape in SHAPES:
        batch = Batch(*np.random.default_rng(0).integers(320, size=(2, *shape)))
        found, expected = (
            [backend.loss_and_gradients(batch), *(w.grad for w in backend.model.parameters())]
            for backend in backends
        )
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert sum("scaled_dot_product" in graph for graph in graphs) == 2 * kinds == len(graphs) - 1


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_a_gpu_masks_grouped_heads_in_one_graph_for_every_shape():
    """The meta device takes a GPU's path through attention, which the CPU does not."""
    graphs = []
    compiled = counting(graphs)(attend_in_window)
    for batch, time in [(3, 20), (2, 32), (5, 13)]:
        q, k, v = (torch.empty(batch, heads, time, 8, device="meta") for heads in (4, 2, 2))
        for tensor in (q, k, v):
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 2])
        assert compiled(q, k, v, 11).shape == q.shape
    assert len(graphs) == 1 and "enable_gqa = False" in graphs[0]


def test_examples_are_planned_as_uneven_and_windows_of_text_are_not():
    planned = []

    class Noting(Machine):
        def backend(self, objective, execution):
            planned.append(execution.uneven)
            return super().backend(objective, execution)

    make_base()
    tune([chat(f"Say {number}.", str(number)) for number in range(20)], steps=1, machine=Noting())
    train("text", steps=1, machine=Noting())
    assert planned == [True, False]


@pytest.mark.parametrize(
    ("device", "how", "allowed"),
    [
        ("meta", "eager", False),
        ("meta", "any length", False),
        ("meta", "one length", True),
        ("cpu", "eager", True),  # a CPU leaves the flags alone, as threads would race for them
    ],
)
def test_cudnn_may_attend_only_in_a_graph_of_one_length(device, how, allowed):
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                seen.append(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **(kwargs or {}))

    def watched(function, inputs=None):
        def run(*arguments):
            with Watching():
                return function(*arguments)

        return run

    run = watched(attend) if how == "eager" else torch.compile(attend, backend=watched, fullgraph=True)
    x = torch.ones(2, 4, 5, 8, device=device)
    if how == "any length":
        torch._dynamo.mark_dynamic(x, 2)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        run(x, x, x)
        assert seen == [allowed] and torch.backends.cuda.cudnn_sdp_enabled()
