"""Whole runs: what they learn, what they depend on, and what they leave behind."""

import math
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

import gptcli
from gptcli import InputError, RunError
from gptcli.checkpoint.format import load_checkpoint, save_checkpoint
from gptcli.checkpoint.locating import load_model
from gptcli.kernels import training as kernels
from gptcli.model.architecture import FAMILIES
from gptcli.model.layers import Embedding
from gptcli.model.transformer import Transformer
from gptcli.tokenizer import named
from tests.support import edit_model, prose, tiny_checkpoint, tiny_tokenizer
from tests.training.tiny_runs import (
    Watched,
    files,
    interrupted,
    last_weights,
    metrics,
    run_on,
    same_weights,
    saved_steps,
    settings,
    text_file,
    train,
)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_learns_more_than_how_common_each_byte_is(family, optimizer):
    summary = train(model={"family": family}, optimizer=optimizer, steps=200, batch_size=8, eval_every=200)
    counts = torch.tensor(list(Path("text.txt").read_bytes())).bincount()
    assert summary.val_loss < torch.distributions.Categorical(counts).entropy() - 0.3
    assert load_model("run").arch.family == family


@pytest.mark.parametrize("kind", ["bpe", "char", "byte", "gpt2"])
def test_every_tokenizer_learns(kind, monkeypatch):
    monkeypatch.setattr(named, "named_tokenizer", lambda name: tiny_tokenizer())
    summary = train(tokenizer={"kind": kind}, steps=40, eval_every=40)
    assert summary.val_loss < 0.75 * math.log(load_model("run").tokenizer.vocab_size)


def test_the_seed_fixes_the_weights():
    train("first")
    torch.manual_seed(123)
    train("again")
    train("other", seed=1)
    train("undropped", model={"dropout": 0.0})
    assert same_weights("first", "again")
    assert not same_weights("first", "other")
    assert not same_weights("first", "undropped")


def test_the_summary_counts_what_happened():
    summary = train()
    assert (summary.steps, summary.tokens, summary.stop_reason) == (10, 10 * 4 * 16, "steps")
    assert summary.parameters == sum(weight.numel() for weight in last_weights("run").values())
    steps = metrics(having="train_loss")
    assert summary.train_loss == steps[-1]["train_loss"]
    assert [line["step"] for line in metrics(having="val_loss")] == [4, 8, 10]
    shares = [0.25, 0.75, 1, 1, 1, 0.9, 0.7, 0.5, 0.3, 0.1]
    assert [line["lr"] for line in steps] == pytest.approx([0.01 * share for share in shares])


def test_the_process_is_left_as_it_was_found():
    def state():
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        return torch.get_rng_state().tolist(), torch.get_num_threads(), handlers

    torch.manual_seed(7)
    before, during = state(), set()
    train(threads=2, steps=2, on_event=lambda event: during.add(torch.get_num_threads()))
    assert during == {2}
    assert state() == before


def test_training_outside_the_main_thread():
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert saved_steps()[-1] == 10


def test_training_works_where_the_caller_has_switched_gradients_off():
    train("plain")
    with torch.inference_mode():
        train("run")
    assert same_weights("plain", "run")


def test_early_stopping_keeps_the_best_checkpoint():
    Path("unlike.txt").write_text(prose(10)[::-1], encoding="utf-8")
    config = settings(steps=500, warmup=0.0, cooldown=0.0, lr=0.003, eval_every=3, patience=2)
    summary = gptcli.train(text_file(), val="unlike.txt", config=config, out="run")
    lowest = min(metrics(having="val_loss"), key=lambda line: line["val_loss"])
    assert (summary.stop_reason, summary.best_step) == ("early_stop", lowest["step"])
    assert saved_steps() == [summary.best_step, summary.steps] == [lowest["step"], lowest["step"] + 2 * 3]
    for name in ("run", f"run/checkpoints/step-{summary.best_step:06d}"):
        score = gptcli.load(name).evaluate()
        assert (score.loss, score.bits_per_byte) == (summary.val_loss, summary.val_bits_per_byte)
    assert gptcli.load(f"run/checkpoints/step-{summary.steps:06d}").evaluate().loss != summary.val_loss


def test_a_run_that_stops_early_cools_down_first_even_over_a_resume():
    Path("unlike.txt").write_text(prose(10)[::-1], encoding="utf-8")
    options = {"val": "unlike.txt", "steps": 500, "warmup": 0.0, "lr": 0.003, "eval_every": 10, "patience": 2}
    summary = train("whole", **options)
    gave_up = summary.best_step + 2 * 10
    assert (summary.stop_reason, summary.steps) == ("early_stop", gave_up + gave_up // 5)
    count, rates = gave_up // 5, [line["lr"] / 0.003 for line in metrics("whole", "lr")]
    assert rates == pytest.approx([1] * gave_up + [(count - k - 0.5) / count for k in range(count)])
    assert metrics("whole", "val_loss")[-1]["step"] == summary.steps
    interrupted(at=gave_up + 2, **options)
    gptcli.train(resume="run")
    assert same_weights("whole", "run") and metrics("whole") == metrics("run")


def test_the_checkpoint_holds_the_moving_average():
    machine, seen = Watched(), []

    def record(event):
        if isinstance(event, gptcli.Stepped):
            seen.append(machine.model.head.weight.detach().clone())

    train(average=1.0, machine=machine, on_event=record)  # over the whole run: the plain mean
    torch.testing.assert_close(last_weights("run")["head.weight"], torch.stack(seen).mean(0))


@pytest.mark.parametrize(("at", "saved"), [(2, []), (4, []), (6, [4])])
def test_a_loss_that_is_not_finite_stops_the_run(at, saved):
    machine = Watched()

    def poison(event):
        if isinstance(event, gptcli.Stepped) and event.step == at:
            machine.model.head.weight.data.fill_(math.nan)

    noticed = at if at == 4 else at + 1  # by the evaluation, or by the next step
    with pytest.raises(RunError, match=f"diverged at step {noticed}: .*{'step 4' if saved else 'Nothing'}"):
        train(machine=machine, on_event=poison)
    assert saved_steps() == saved
    assert all(math.isfinite(line["train_loss"]) for line in metrics(having="train_loss"))
    if saved:
        assert math.isfinite(gptcli.load("run").evaluate().loss)


def test_a_vocabulary_larger_than_the_text_can_fill(caplog):
    train(tokenizer={"vocab_size": 10**12}, steps=1)
    size = load_model("run").arch.vocab_size
    assert 300 < size < 1000
    assert f"fills only {size} of the 1,000,000,000,000 vocabulary entries" in caplog.text


def test_the_vocabulary_is_learned_from_the_training_part_alone():
    Path("val.txt").write_text("zqzq " * 200)
    gptcli.train(text_file(), val="val.txt", config=settings({"vocab_size": 300}, steps=1), out="run")
    tokenizer = load_model("run").tokenizer
    assert (tokenizer.vocab_size, len(tokenizer.encode("zqzq"))) == (300, 4)


@pytest.mark.parametrize(
    ("train_bytes", "val_bytes", "split"), [(16, 40, "training"), (40, 16, "validation")]
)
def test_text_too_short_for_a_window(train_bytes, val_bytes, split):
    def run(out, context, extra=0):
        Path("a.txt").write_text("a" * (train_bytes + extra))
        Path("b.txt").write_text("b" * (val_bytes + extra))
        gptcli.train("a.txt", val="b.txt", config=settings(model={"context": context}, steps=1), out=out)
        return load_model(out).arch.context

    with pytest.raises(
        InputError, match=f"The {split} text for .* has 16 tokens, and a context of 16 needs 17"
    ):
        run("refused", 16)
    assert not Path("refused").exists()
    assert run("enough", 16, extra=1) == 16
    assert run("shrunk", None) == 15


@pytest.mark.parametrize(
    ("changes", "ignored"),
    [
        ({}, None),
        ({"optimizer": "muon", "muon_lr": 0.01, "embedding_lr": 0.01, "model": {"tied_head": False}}, None),
        ({"optimizer": "adamw", "muon_lr": 0.01}, "train.muon_lr"),
        ({"model": {"tied_head": True}, "embedding_lr": 0.01}, "train.embedding_lr"),
        ({"tokenizer": {"kind": "char", "vocab_size": 300}}, "tokenizer.vocab_size"),
    ],
)
def test_ignored_keys_are_named(changes, ignored, caplog):
    train(steps=1, **changes)
    assert [text.split()[0] for text in caplog.messages if "ignored" in text] == [ignored] * bool(ignored)


def inputs_of(*machines):
    return [batch.inputs.tolist() for machine in machines for batch in machine.batches]


def test_from_keeps_the_tokenizer_the_data_and_the_split():
    first, second, unbroken = Watched(), Watched(), Watched()
    train("unbroken", tokenizer={"vocab_size": 280}, steps=20, machine=unbroken)
    base = train("base", tokenizer={"vocab_size": 280}, machine=first)
    before = files("base")
    further = run_on(second, settings(**{"from": "base"}), out="run")
    assert load_model("run").tokenizer.pieces == load_model("base").tokenizer.pieces
    assert Path("run/validation.jsonl").read_bytes() == Path("base/validation.jsonl").read_bytes()
    assert inputs_of(first, second) == inputs_of(unbroken)  # it goes on to unseen text
    rates = [[line["lr"] for line in metrics(run, "lr")] for run in ("base", "run")]
    assert rates[0] == rates[1]  # it warms up again
    assert metrics()[0] == metrics("base")[-1] | {"step": 0}
    assert further.val_loss < base.val_loss
    assert files("base") == before


def test_from_with_new_data():
    train("base", tokenizer={"vocab_size": 280})
    shutil.copytree(f"base/checkpoints/step-{10:06d}", "bare")
    of_run, of_checkpoint = Watched(), Watched()
    Path("new.txt").write_text("zig zag zog " * 100)
    summary = train("run", "new.txt", machine=of_run, **{"from": "base"})
    train("other", "new.txt", machine=of_checkpoint, **{"from": "bare"})
    assert load_model("run").tokenizer.pieces == load_model("base").tokenizer.pieces
    assert "zig zag" in Path("run/validation.jsonl").read_text()
    assert inputs_of(of_run) == inputs_of(of_checkpoint)  # it begins at the first batch
    assert summary.val_loss < gptcli.load("base").evaluate("run/validation.jsonl").loss - 1


def test_from_never_gives_a_worse_model():
    base = train("base", steps=30)
    summary = train(**{"from": "base"}, lr=5.0, steps=2)
    assert (summary.best_step, summary.val_loss) == (0, base.val_loss)


def test_what_from_refuses():
    train("base")
    save_checkpoint(Path("bare"), tiny_checkpoint())
    broken = load_checkpoint(Path("bare"))
    del broken.weights["norm.weight"]
    save_checkpoint(Path("broken"), broken)
    text_file(seed=1)
    before = files()
    for data, changes, message in [
        (None, {"train.from": "base"}, "has changed since base was trained"),
        (None, {"train.from": "bare"}, "Name the text to train on.*--from bare"),
        ("text.txt", {"train.from": "broken"}, "the tensor norm.weight is missing"),
        ("text.txt", {"train.from": "base", "model.layers": 3}, "model.layers cannot become 3: base has 1"),
        ("text.txt", {"train.from": "base", "model.context": 17}, "model.context can be at most 16"),
        ("text.txt", {"train.from": "base", "tokenizer.kind": "char"}, "tokenizer.kind cannot become char"),
        ("text.txt", {"train.from": "base", "train.lora": 10**11}, "GB of memory.*train.lora"),
    ]:
        with pytest.raises(InputError, match=message):
            gptcli.train(data, config=changes, steps=1)
    assert files() == before


needs_kernels = pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")


def torch_products(**changes):
    """The summary of a run, and how many of its steps' matrix products went through PyTorch."""
    profiler, marks = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]), (2, 3)

    def profile_a_step(event):
        if isinstance(event, gptcli.Stepped) and event.step in marks:
            profiler.start() if event.step == marks[0] else profiler.stop()

    config = {"train": {"steps": 4, "device": "cpu"} | changes}
    summary = gptcli.train(text_file(), config=config, out="run", on_event=profile_a_step)
    return summary, sum(event.name in ("aten::mm", "aten::addmm", "aten::bmm") for event in profiler.events())


@needs_kernels
@pytest.mark.parametrize("changes", [{}, {"threads": 8, "batch_size": 2}], ids=["default", "many threads"])
def test_a_default_run_computes_with_the_kernels(changes):
    summary, products = torch_products(**changes)
    assert (summary.engine, products) == ("native", 0)


def test_the_torch_engine_computes_with_the_module():
    summary, products = torch_products(engine="torch")
    assert (summary.engine, summary.precision) == ("torch", "fp32") and products > 10


@needs_kernels
def test_both_engines_learn_the_same_and_a_resume_may_change_the_engine(cli):
    options = {"model": {"dropout": 0.0}, "precision": "fp32"}
    native = train("native", engine="native", **options)
    interrupted(engine="native", **options)
    done = cli("train", "--resume", "run", "--engine", "torch", "--json")
    assert done.json["engine"] == "torch" and re.search(r"^engine +torch", done.err, re.MULTILINE)
    assert done.json["val_loss"] == pytest.approx(native.val_loss, rel=1e-3)


def test_the_native_engine_is_refused_where_it_cannot_run(cli):
    done = cli("train", text_file(), "--engine", "native", "--set", "train.compile=true", "--device", "cpu")
    assert done.status == 2 and "The native kernels cannot train this run" in done.err
    assert not Path("runs").exists()


def test_a_soft_cap_on_the_logits_reaches_the_loss_and_the_final_score(monkeypatch, caplog):
    stock = Transformer.logits
    edit_model(monkeypatch, Transformer, "logits", lambda self, hidden: 0.01 * stock(self, hidden).tanh())
    summary = train(steps=30)
    assert summary.engine == "torch" and "layers.py is edited" in caplog.text
    assert sum("slower" in message for message in caplog.messages) == 1
    assert [summary.train_loss, summary.val_loss] == pytest.approx([math.log(257)] * 2, abs=0.03)


@pytest.mark.parametrize("changes", [{}, {"activation_checkpointing": True}, {"model": {"future_tokens": 1}}])
def test_an_edit_to_the_hidden_states_reaches_every_kind_of_run(changes, monkeypatch):
    stock = Transformer.hidden
    edit_model(monkeypatch, Transformer, "hidden", lambda *arguments: 0 * stock(*arguments))
    train(**changes)
    assert not last_weights("run")["blocks.0.mlp.down.weight"].any()  # it starts at 0, and got no gradient


def test_a_subclassed_tied_embedding_trains(monkeypatch):
    class Scaled(Embedding):
        def forward(self, tokens):
            return 3 * super().forward(tokens)

    train("stock", model={"family": "gpt2"})
    edit_model(monkeypatch, "gptcli.model.transformer.Embedding", Scaled)
    assert train(model={"family": "gpt2"}).val_loss < math.log(257) - 0.5
    assert not same_weights("stock", "run")


def test_the_short_flags_set_their_keys(cli):
    flags = ["--family", "gpt2", "--batch-size", 6, "--context", 24, "--lr-scale", 2, "--engine", "torch"]
    config = cli("train", text_file(), *flags, "--dry-run", "--json").json["config"]
    assert (config["model"]["family"], config["model"]["context"]) == ("gpt2", 24)
    assert [config["train"][key] for key in ("batch_size", "lr_scale", "engine")] == [6, 2, "torch"]


def test_lr_scale_multiplies_every_rate_once_even_over_a_resume():
    rates = {"lr": 0.01, "muon_lr": 0.02, "embedding_lr": 0.04}
    train("doubled", weight_decay=0.1, **{key: 2 * rate for key, rate in rates.items()})
    interrupted(weight_decay=0.1, lr_scale=2, **rates)
    gptcli.train(resume="run")
    assert same_weights("doubled", "run") and metrics("doubled") == metrics("run")


@pytest.mark.parametrize(
    ("changes", "told"),
    [({}, True), ({"muon_lr": 0.01}, False), ({"optimizer": "adamw"}, False), ({"lr": None}, False)],
)
def test_setting_only_lr_under_muon_names_the_blocks_rate(changes, told, caplog):
    train(steps=1, **changes)
    assert ("The blocks' rate is train.muon_lr" in caplog.text) == told
