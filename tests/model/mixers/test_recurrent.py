"""A mixer whose state cannot rewind, in training, generation and the commands that refuse it."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gptcli
from gptcli.checkpoint.format import load_checkpoint, save_checkpoint
from gptcli.engines.base import Feed
from gptcli.engines.torch_engine import TorchEngine
from gptcli.model.layers import Linear
from gptcli.model.lora import add_lora, lora_parameters
from gptcli.model.mixers import MIXERS
from gptcli.model.mixers.base import RecurrentMixer
from gptcli.training.planning.sizing import flops_per_token
from tests.support import prose, tiny_checkpoint, tiny_model
from tests.training.tiny_runs import interrupted, last_weights, same_weights, train

HYBRID = {"layers": 3, "mixers": ("leaky", "attention")}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 12}


class Leaky(RecurrentMixer):
    """A leaky sum of all earlier tokens."""

    work_per_token = 7

    def __init__(self, arch, layer):
        super().__init__(arch, layer)
        self.state_shape = (arch.width,)
        self.decay = nn.Parameter(torch.rand(arch.width))
        self.out = Linear(arch.width, arch.width, bias=arch.bias)

    def scan(self, x, state):
        states = [state := state * (self.decay + 2).sigmoid() + token for token in x.unbind(1)]
        return self.out(torch.stack(states, dim=1)), state


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(MIXERS, "leaky", "Leaky")
    monkeypatch.setitem(sys.modules, "gptcli.model.mixers.leaky", sys.modules[__name__])


def saved(name="model", **changes):
    save_checkpoint(Path(name), tiny_checkpoint(**HYBRID | changes))
    return name


@pytest.mark.parametrize("mixers", [("leaky", "attention"), ("leaky",)])
@torch.no_grad()
def test_any_feeds_and_copies_give_the_uncached_logits(mixers):
    module, rng = tiny_model(layers=3, mixers=mixers), np.random.default_rng(0)
    engine, texts = TorchEngine(module), [[], [], []]
    cache = engine.new_cache(3, 32)
    for _ in range(80):
        source, target = rng.permutation(3)[:2].tolist()
        if rng.random() < 0.4:
            length = max(len(texts[source]) - rng.choice([0, 0, 2]), 0)
            cache.copy(source, target, length)
            texts[target] = texts[source][:length]
        feeds = []
        for slot in (source, target):
            start = np.clip(len(texts[slot]) - rng.choice([0, 0, 0, 1, 40]), 0, 29)
            feeds.append(Feed(slot, start, rng.integers(320, size=rng.choice([1, 1, 3])).tolist()))
            texts[slot][start:] = feeds[-1].tokens
        expected = torch.stack([module(torch.tensor([texts[feed.slot]]))[0, -1] for feed in feeds])
        torch.testing.assert_close(engine.forward(cache, feeds), expected.numpy(), rtol=1e-4, atol=1e-4)


def test_a_step_reads_one_token_even_after_a_copy():
    engine, lengths = TorchEngine(tiny_model(**HYBRID)), []
    engine.module.embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    cache = engine.new_cache(2, 32)
    engine.forward(cache, [Feed(0, 0, [1, 2, 3])])
    cache.copy(0, 1, 3)
    engine.forward(cache, [Feed(0, 3, [4]), Feed(1, 3, [5])])
    engine.forward(cache, [Feed(0, 3, [6])])
    assert lengths == [3, 1, 4]


@pytest.mark.parametrize(
    "options",
    [{}, {"draft": "lookup"}, {"draft": "draft"}, {"beams": 3}, {"num_samples": 2}, {"heal": False}],
)
def test_generation_gives_the_text_of_the_uncached_module(options):
    saved("draft", seed=1)
    cached, uncached = (gptcli.load(name, engine="torch", device="cpu") for name in (saved(), "model"))
    uncached.module.register_forward_hook(lambda *_: None)  # the engine then calls the whole module
    prompts = ["The miller crosses the riv", "The miller crosses the river. The miller", "A"]
    found, expected = (model.generate(prompts, **GREEDY | options) for model in (cached, uncached))
    assert [sample.token_ids for sample in found] == [sample.token_ids for sample in expected]


def test_auto_runs_it_in_torch_and_scores_it(caplog):
    Path("a.txt").write_text(prose(12), encoding="utf-8")
    model, uncached = (gptcli.load(saved(name, mixers=("leaky",)), device="cpu") for name in "ab")
    assert model.generate("The", **GREEDY)[0].engine == "torch"
    assert "reads the whole text again" not in caplog.text
    uncached.module.register_forward_hook(lambda *_: None)
    assert model.evaluate("a.txt").loss == pytest.approx(uncached.evaluate("a.txt").loss, rel=1e-5)


@pytest.mark.parametrize("mixers", ["leaky", "leaky,attention"])
def test_it_trains_and_resumes_with_and_without_lora(mixers):
    model = {"layers": 3, "mixers": mixers}
    assert train("whole", model=model).engine == "torch"
    interrupted("resumed", model=model)
    gptcli.train(resume="resumed")
    assert same_weights("whole", "resumed")

    train("adapted", model={"mixers": mixers}, lora=2, lora_targets=["out"], **{"from": "whole"})
    before, after = last_weights("whole"), last_weights("adapted")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.endswith("leaky.out.weight")} != set()


def test_a_student_keeps_the_mixers_and_windows_of_the_layers_it_takes():
    student = tiny_model(**HYBRID, sliding_window=4, sliding_layers=(1,)).arch.with_only_layers([1, 2])
    assert (student.mixers, student.sliding_layers) == (("attention", "leaky"), (0,))


@pytest.mark.parametrize("targets", [(), ("all-linear",), ("q_proj", "out", "up_proj")])
def test_the_planned_sizes_are_the_modules(targets):
    module = tiny_model(**HYBRID)
    arch = module.arch
    assert arch.matrix_parameters == sum(w.numel() for w in module.parameters() if w.ndim > 1)
    by_weights = arch.block_parameters + arch.vocab_size * arch.width
    assert flops_per_token(arch, 10) == 6 * (by_weights + 2 * 7 + arch.heads * arch.head_dim * 10)
    add_lora(module, 3, seed=0, targets=targets)
    assert lora_parameters(arch, 3, targets) == sum(w.numel() for w in module.parameters() if w.requires_grad)


def test_a_checkpoint_names_its_mixers_only_if_it_has_others_and_checks_their_tensors():
    saved("stock", mixers=("attention",))
    assert "mixers" not in json.loads(Path("stock/checkpoint.json").read_text())["architecture"]
    checkpoint = load_checkpoint(Path(saved()))
    assert checkpoint.arch.mixers == HYBRID["mixers"]
    checkpoint.weights["blocks.2.leaky.decay"] = torch.zeros(3)
    with pytest.raises(gptcli.InputError, match=r"blocks\.2\.leaky\.decay has shape \[3\], not \[32\]"):
        checkpoint.check()


def test_the_inspectors_show_it(cli):
    summary = cli("inspect", "model", "-m", saved(), "--json").json
    assert summary["parameters"] == sum(weight.numel() for weight in tiny_model(**HYBRID).parameters())
    assert {"leaky", "attention"} <= {part["name"] for part in summary["parts"]}
    assert {
        line["layer"] for line in cli("inspect", "attention", "A b", "-m", "model", "--json").json_lines
    } == {1}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate -m model --engine native", "lacks one of the model's features (leaky)"),
        ("train a.txt --from model --engine native", "lack one of the model's mixers (leaky)"),
        ("generate -m model --quantize int8", "mixer leaky cannot be quantised"),
        ("export -m model --format gptcli --quantize int4 --out out", "mixer leaky cannot be quantised"),
        ("export -m model --format hf --out out", "has no mixer like leaky"),
        ("export -m model --format gguf --out out", "has no mixer like leaky"),
        ("export -m model --format ollama --out out", "has no mixer like leaky"),
        ("inspect attention A -m model --layer 0", "no attention in layer 0. Give --layer one of: 1."),
        ("train a.txt --from model --set model.mixers=attention", "model.mixers cannot become"),
        ("train a.txt --set model.mixers=base", "model.mixers names 'base', but"),
        ("train a.txt --set model.mixers=leaky,attention --set model.layers=1", "from 1 to model.layers (1)"),
    ],
)
def test_what_cannot_do_it_refuses(command, message, cli):
    if "native" in command:
        pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")
    Path("a.txt").write_text(prose(), encoding="utf-8")
    saved()
    done = cli(*command.split(), *["--device", "cpu"] * ("export" not in command))
    assert done.status == 2 and message in done.err
    assert not Path("out").exists() and not Path("runs").exists()
