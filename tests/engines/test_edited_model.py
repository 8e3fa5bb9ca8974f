"""The module is what runs: after edits to a copy of the package's files, and to a loaded model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.model import layers, transformer
from gptcli.model.mixers import attention
from tests.support import FIND_THE_COPY, ROOT, edit_model, prose, tiny_checkpoint

pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")

GREEDY = {"temperature": 0, "ignore_eos": True, "heal": False}
SLOWER = "which is slower, because"
UNCACHED = "reads the whole text again"

# Several commands in one process, since most of a command's time is the import of torch.
COMMANDS = """
import contextlib, io, json, sys
from gptcli.cli.main import run
for command in sys.argv[1:]:
    out, err = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in "12")
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run(command.split())
    print(json.dumps([status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()]))
"""
GENERATE = "generate The -m model --temperature 0 --max-tokens 20 --json"


def saved(name="model", **changes):
    save_checkpoint(Path(name), tiny_checkpoint(**changes))
    Path("a.txt").write_text(prose(12), encoding="utf-8")
    return name


def in_edited_package(edits, *commands):
    """Each command's status, stdout and stderr, from a copy of the package with these replacements."""
    shutil.copytree(ROOT / "gptcli", "edited/gptcli", dirs_exist_ok=True)
    for name, old, new in edits:
        path = Path("edited/gptcli/model", name)
        assert old in path.read_text(encoding="utf-8")
        path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(Path("edited").resolve())}
    done = subprocess.run(
        [sys.executable, "-c", FIND_THE_COPY + COMMANDS, *commands],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@torch.no_grad()
def greedy_by_the_module(model, prompt, count):
    ids = model.tokenizer.encode_prompt(prompt)
    for _ in range(count):
        ids.append(int(model.module(torch.tensor([ids]))[0, -1].argmax()))
    return ids[-count:]


def generated(model, count=20, **options):
    return model.generate("The", max_tokens=count, **GREEDY | options)[0]


def test_every_command_follows_an_edit_to_the_files(cli, monkeypatch):
    saved()
    commands = [GENERATE + " --seed 0", "eval a.txt -m model --json", GENERATE + " --quantize int8"]
    commands += [GENERATE + " --draft model", "inspect tokens miller -m model --json"]
    refused = [GENERATE + " --engine native", "export -m model --format hf --out out"]
    refused += ["export -m model --format gguf --out out"]
    *results, kept = in_edited_package(
        [("layers.py", "F.silu", "F.relu")], *commands, *refused, "export -m model --format gptcli --out kept"
    )

    def outcome(out):
        record = json.loads(out.splitlines()[-1])
        return record.get("token_ids", record.get("loss", record))

    stock = [outcome(cli(*command.split()).out) for command in commands]
    edit_model(monkeypatch, F, "silu", F.relu)
    for command, before, (status, out, err) in zip(commands, stock, results, strict=False):
        assert status == 0, err
        assert outcome(out) == outcome(cli(*command.split(), "--engine", "torch").out) != before
        assert err.count(SLOWER) == err.count("gptcli/model/layers.py is edited") == 1
        assert UNCACHED not in err
    for status, _, err in results[len(commands) :]:
        assert status == 2 and "gptcli/model/layers.py is edited" in err
    assert not Path("out").exists()
    assert kept[0] == 0 and "Load it with this same code" in kept[2]


def test_a_run_remembers_the_edit_that_it_was_trained_with(cli):
    Path("a.txt").write_text(prose(), encoding="utf-8")
    generate = "generate The -m relu --max-tokens 3"
    trained, sampled = in_edited_package(
        [("layers.py", "F.silu", "F.relu")], "train a.txt --steps 2 --out relu", generate
    )
    assert (trained[0], sampled[0]) == (0, 0) and "was trained with" not in sampled[2]

    restored = cli(*generate.split())
    assert restored.status == 0
    assert "relu was trained with edited model code (gptcli/model/layers.py" in restored.err
    assert "this is the stock model code" in restored.err
    for kind in ("hf", "gguf"):
        export = cli("export", "-m", "relu", "--format", kind, "--out", "out")
        assert export.status == 2 and "trained with edited model code" in export.err
    assert (
        cli("export", "-m", "relu", "--format", "gptcli", "--quantize", "int8", "--out", "int8").status == 0
    )
    assert "was trained with edited model code" in cli("generate", "The", "-m", "int8").err
    assert list(cli("inspect", "run", "relu", "--json").json["edits"]) == ["layers.py"]


def test_comments_and_initial_weights_keep_the_fast_paths():
    saved()
    edits = [
        ("layers.py", "x = self.up(x)  #", "# Mine.\n\n        x = (self.up(x))  # also mine:"),
        ("mixers/attention.py", "Masked multi-head", "Causal"),
        ("transformer.py", "0.02 if", "0.05 if"),
        ("architecture.py", "must be at least 1", "must be positive"),
    ]
    sample, export = in_edited_package(edits, GENERATE, "export -m model --format hf --out out")
    assert json.loads(sample[1])["engine"] == "native" and SLOWER not in sample[2]
    assert export[0] == 0
    assert len(list(Path(os.environ["GPTCLI_CACHE"], "probes").iterdir())) == 1


def test_an_edit_that_leaves_the_logits_alone_runs_and_exports():
    saved()
    edit = ("layers.py", "x = self.up(x)", "x = self.up(F.dropout(x, 0.5, self.training))")
    sample, export = in_edited_package([edit], GENERATE, "export -m model --format hf --out out")
    assert json.loads(sample[1])["engine"] == "torch"
    assert export[0] == 0


def window_by_query_length(q, k, v, mask=None):
    """A window of 80 as a newcomer writes it: right in training, and wrong with a KV cache."""
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    window = (distance >= 0) & (distance < 80)
    return F.scaled_dot_product_attention(q, k, v, window if mask is None else mask, enable_gqa=True)


def capped(method):
    return lambda self, x: 30 * torch.tanh(method(self, x) / 30)


class LateChange(transformer.Block):
    def forward(self, x, *rest):
        return super().forward(x, *rest) + (0.1 if self.attention.layer == 4 else 0)


class WithGain(layers.MLP):
    def __init__(self, arch):
        super().__init__(arch)
        self.gain = torch.nn.Parameter(torch.ones(arch.width))

    def forward(self, x):
        return super().forward(x) * self.gain


@pytest.mark.parametrize(
    "patch",
    [
        (attention, "attend", window_by_query_length),
        (transformer.Transformer, "logits", capped(transformer.Transformer.logits)),
        (transformer.Transformer, "forward", capped(transformer.Transformer.forward)),
        (transformer, "Block", LateChange),
        (transformer, "MLP", WithGain),
        (transformer, "make_norm", lambda arch: torch.nn.RMSNorm(arch.width, eps=1e-6)),
    ],
    ids=lambda patch: patch[1],
)
def test_an_export_refuses_what_a_tiny_probe_would_miss(patch, cli, monkeypatch):
    edit_model(monkeypatch, *patch)
    result = cli("export", "-m", saved(layers=5, context=128), "--format", "hf", "--out", "out")
    assert result.status == 2 and "layers.py is edited" in result.err


def test_an_edit_that_ignores_the_cache_still_gives_the_modules_text(monkeypatch, caplog):
    stock = generated(gptcli.load(saved(context=128)), 120).token_ids
    edit_model(monkeypatch, attention, "attend", window_by_query_length)
    model = gptcli.load("model")
    assert generated(model, 120).token_ids == greedy_by_the_module(model, "The", 120) != stock
    assert caplog.text.count(SLOWER) == caplog.text.count(UNCACHED) == 1


@pytest.mark.parametrize("options", [{"draft": "lookup"}, {"beams": 2}, {"num_samples": 2}])
def test_drafts_beams_and_batches_without_the_cache(options):
    model = gptcli.load(saved())
    stock = generated(model, **options)
    model.module.register_forward_hook(lambda *_: None)
    edited = generated(model, **options)
    assert (edited.token_ids, edited.engine, stock.engine) == (stock.token_ids, "torch", "native")


def shift_tokens(module):
    module.blocks[0].register_forward_hook(lambda _, __, x: x + F.pad(x, (0, 0, 1, -1)))


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.blocks[1].mlp.register_forward_hook(lambda _, __, x: -x),
        lambda module: module.register_forward_hook(lambda _, __, logits: -logits),
        lambda module: module.blocks[0].mlp.down.weight.data.zero_(),
        lambda module: module.blocks.pop(0),
        shift_tokens,
    ],
)
def test_changes_to_a_loaded_module_apply(change, engine, caplog):
    model = gptcli.load(saved(), engine=engine)
    stock, stock_loss = generated(model).token_ids, model.evaluate("a.txt").loss
    change(model.module)
    assert generated(model).token_ids == greedy_by_the_module(model, "The", 20) != stock
    assert "".join(model.stream("The", max_tokens=20, **GREEDY)) == generated(model).text
    assert model.evaluate("a.txt").loss != pytest.approx(stock_loss, rel=1e-4)
    assert caplog.text.count(SLOWER) == (engine == "auto")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_native_engine_runs_until_the_module_is_taken(quantize):
    model = gptcli.load(saved(tied_head=True), quantize=quantize)
    assert generated(model).engine == "native"
    expected = greedy_by_the_module(model, "The", 20)
    assert (generated(model).engine, generated(model).token_ids) == ("torch", expected)


def test_a_model_loaded_for_the_native_engine_also_runs_its_module_once_that_is_taken(caplog):
    model, calls = gptcli.load(saved(), engine="native"), []
    model.module.norm.register_forward_hook(lambda *_: calls.append(1))
    assert generated(model).engine == "torch" and calls
    assert caplog.text.count(SLOWER) == 1


def test_a_soft_cap_reaches_a_quantised_tied_head(monkeypatch):
    name = saved(tied_head=True)
    logits = transformer.Transformer.logits
    edit_model(monkeypatch, transformer.Transformer, "logits", lambda self, x: logits(self, x).tanh())
    assert gptcli.load(name, quantize="int8").module(torch.tensor([[5, 6]])).abs().max() <= 1


def test_a_subclassed_tied_embedding_runs_and_is_not_quantised_away(cli, monkeypatch):
    class Scaled(layers.Embedding):
        def forward(self, tokens):
            return super().forward(tokens) * 0.1

    stock = generated(gptcli.load(saved(tied_head=True))).token_ids
    assert (
        cli("export", "-m", "model", "--format", "gptcli", "--quantize", "int8", "--out", "int8").status == 0
    )
    edit_model(monkeypatch, transformer, "Embedding", Scaled)
    model = gptcli.load("model")
    assert generated(model).token_ids == greedy_by_the_module(model, "The", 20) != stock
    assert cli("inspect", "model", "-m", "model").status == 0
    for name in ("model", "int8"):
        with pytest.raises(gptcli.InputError, match="embedding has an edited forward"):
            gptcli.load(name, quantize="int8")


def test_a_new_parameter_is_loaded_and_counted(cli, monkeypatch):
    class Gated(transformer.Block):
        def __init__(self, arch, *rest):
            super().__init__(arch, *rest)
            self.gate = torch.nn.Parameter(torch.ones(arch.width))

        def forward(self, x, *rest):
            return super().forward(x, *rest) * self.gate

    stock = cli("inspect", "model", "-m", saved("stock"), "--json").json["parameters"]
    edit_model(monkeypatch, transformer, "Block", Gated)
    assert cli("inspect", "model", "-m", saved(), "--json").json["parameters"] == stock + 2 * 32
    model = gptcli.load("model", quantize="int8")
    assert generated(model).token_ids == greedy_by_the_module(model, "The", 20)
