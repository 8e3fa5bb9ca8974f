"""`train --label`: a classifier learns, is saved as it was evaluated, and resumes exactly."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.listing import describe_run
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.runs import RunFolder
from gptcli.config.schema import TrainConfig
from gptcli.data.batches import IGNORED, LabelBatch
from gptcli.errors import InputError
from gptcli.training.machine import Machine
from gptcli.training.methods import classifier
from gptcli.training.planning.depth import leave_one_out_r2
from tests.rigged import with_heads
from tests.support import tiny_checkpoint, tiny_model
from tests.training.tiny_runs import labelled_rows, metrics, records_file, run_on, same_weights, signal_at


@pytest.fixture(autouse=True)
def base():
    save_checkpoint(Path("base"), tiny_checkpoint(layers=3, tied_head=False))
    records_file(labelled_rows())


def config(model=None, **train):
    data = {"path": "records.jsonl", "label_field": "who"}
    keys = {"from": "base", "steps": 9, "lr": 0.003, "device": "cpu"}
    return {"data": data, "model": {"layers": 2} if model is None else model, "train": keys | train}


def classify(out="run", on_event=None, **changes):
    return gptcli.train(config=config(**changes), out=out, on_event=on_event)


def same_heads(first, second):
    return torch.equal(*(load_model(run).classifier["weight"] for run in (first, second)))


@pytest.mark.parametrize("keys", [{"engine": "native"}, {"engine": "torch"}, {"lora": 4, "lr": 0.01}])
def test_it_learns_and_the_saved_model_is_the_one_that_was_evaluated(keys):
    summary = classify(steps=90, **keys)
    (best,) = (line for line in metrics(having="val_loss") if line["step"] == summary.best_step)
    assert summary.figures["val_accuracy"] == pytest.approx(best["val_accuracy"])
    assert best["val_accuracy"] > 0.9 and summary.sample is None
    assert summary.val_loss == pytest.approx(best["val_loss"], rel=1e-3)
    assert summary.val_loss > 0.01  # a few rows that are all right do not make it certain

    assert describe_run(RunFolder(Path("run"))).val_accuracy == summary.figures["val_accuracy"]

    model, start = load_model("run"), load_model("base")
    assert model.classes.labels == (0, "007", True) and model.classes.template == "{body}"
    assert model.arch.layers == 2 and "head.weight" not in model.weights
    assert torch.equal(model.weights["embedding.weight"], start.weights["embedding.weight"])
    held_out = [json.loads(line) for line in Path("run/validation.jsonl").read_text().splitlines()]
    assert all({"body": row["text"], "who": row["label"]} in labelled_rows() for row in held_out)


def test_both_engines_take_the_same_steps():
    for engine in ("native", "torch"):
        classify(engine, engine=engine, micro_batch_size=5 if engine == "torch" else None)
    native, in_torch = (
        [line["train_loss"] for line in metrics(run, "train_loss")] for run in ("native", "torch")
    )
    assert native == pytest.approx(in_torch, rel=1e-3)


@pytest.mark.parametrize("keys", [{}, {"engine": "torch", "average": 0.5}, {"lora": 2}, {"save_every": 2}])
def test_a_resume_is_exact(keys):
    classify("unbroken", **keys)
    with pytest.raises(gptcli.Interrupted):
        classify(on_event=signal_at(4), **keys)
    load_model("run").check()  # of a LoRA run, adapters for the first layers of a deeper base
    gptcli.train(resume="run")
    assert same_weights("unbroken", "run") and same_heads("unbroken", "run")
    assert metrics("unbroken") == metrics("run")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"engine": "torch"}, {"parallel": "fsdp"}])
def test_two_ranks_take_the_steps_of_one(keys):
    one = classify("one", **keys)
    two = gptcli.train(config=config(**keys), out="two", nproc=2)
    assert two.val_loss == pytest.approx(one.val_loss, rel=1e-3)


def test_the_embedding_trains_if_it_has_a_rate(caplog):
    classify(embedding_lr=0.01)
    assert not torch.equal(*(load_model(name).weights["embedding.weight"] for name in ("run", "base")))
    assert "ignored" not in caplog.text


def test_a_lead_that_chance_explains_does_not_pick_an_early_step(monkeypatch):
    for run, accuracies, best in (("noise", [0.95, 0.9, 0.9], 9), ("fall", [0.95, 0.6, 0.6], 3)):
        figures = iter({"val_accuracy": accuracy} for accuracy in accuracies)
        monkeypatch.setattr(classifier.Classification, "evaluate", lambda *_, f=figures: (1.0, next(f)))
        assert classify(run).best_step == best


@pytest.mark.parametrize(("fits", "layers"), [({1: 0.3, 2: 0.2}, 1), ({1: 0.2, 2: 0.3}, 2)])
def test_the_probe_chooses_the_depth_once(monkeypatch, fits, layers):
    monkeypatch.setattr(classifier, "_SHALLOW", 1)
    monkeypatch.setattr(classifier, "_DEEP", 2)
    monkeypatch.setattr(classifier, "probe", lambda model, *_: fits.pop(model.arch.layers))
    with pytest.raises(gptcli.Interrupted):
        classify(model={}, on_event=signal_at(2))
    gptcli.train(resume="run")
    assert load_model("run").arch.layers == RunFolder(Path("run")).read_config().model.layers == layers


@pytest.mark.parametrize("instruction", ["", "Say who it is. " * 40])
def test_the_probe_reads_the_second_of_two_long_texts(monkeypatch, instruction):
    deep, batches = tiny_checkpoint(layers=5, context=1024), []
    save_checkpoint(Path("deep"), deep)
    records_file([row | {"first": "so on " * 150} for row in labelled_rows()[:30]])
    monkeypatch.setattr(classifier, "probe", lambda model, batch, *_: batches.append(batch) or 0.0)
    settings = config({"context": 1024}, steps=1, **{"from": "deep"})
    settings["data"]["template"] = instruction + "{first}|{body}"
    gptcli.train(config=settings, out="run")
    for inputs, targets in zip(*batches[0], strict=True):
        text = deep.tokenizer.decode(inputs[targets != IGNORED].tolist())
        assert text.endswith(("river", "orchard", "boats")) and 10 < text.count("so on") < 150


@pytest.mark.parametrize(("flops", "layers"), [(1e3, 1), (1e13, 3)])
def test_a_time_budget_takes_the_depth_that_fits(flops, layers):
    class Rated(Machine):
        def flops(self, *_):
            return flops

    run_on(Rated(), config({}, time=600, steps=2), "run")
    assert load_model("run").arch.layers == layers


def test_the_probe_equals_refitting_without_each_row():
    x = torch.randn(12, 5, generator=torch.Generator().manual_seed(0)).double()
    x, classes = (x - x.mean(0)) / x.std(0, correction=0), torch.arange(12) % 3
    y, errors = torch.eye(3).double()[classes], 0.0
    for row in range(12):
        a, b = (each[torch.arange(12) != row] for each in (x, y))
        centred = a - a.mean(0)
        weights = torch.linalg.solve(centred.T @ centred + 10 * torch.eye(5), centred.T @ b)
        errors += float(((x[row] - a.mean(0)) @ weights + b.mean(0) - y[row]).square().sum())
    assert leave_one_out_r2(x, classes, [2]) == pytest.approx(
        1 - errors / float((y - y.mean(0)).square().sum())
    )


def test_the_loss_is_half_the_whole_texts_and_half_its_openings():
    loss = classifier.ClassifierLoss(tiny_model(), 3, TrainConfig(lr=0.1, optimizer="adamw")).train()
    loss.classifier.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    texts, classes, expected = [[5, 6, 7], [8]], [2, 0], 0
    for text, label, shares in zip(texts, classes, ([1 / 28, 4 / 28, 23 / 28], [1]), strict=True):
        for end, share in enumerate(shares, 1):
            logits = loss.classifier(loss.model.hidden(torch.tensor([text[:end]]))[:, -1])
            expected += share * F.cross_entropy(logits, torch.tensor([label]), label_smoothing=0.2)
    batch = LabelBatch.of([np.array(text) for text in texts], classes)
    torch.testing.assert_close(loss(loss.model, *map(torch.from_numpy, batch)), expected)
    assert [loss.rates[f"blocks.{layer}.mlp.up.weight"] for layer in (0, 1)] == pytest.approx([0.07, 0.1])


def test_a_pass_takes_fewer_rows_if_their_logits_are_many():
    class Noting(Machine):
        def backend(self, objective, execution):
            sizes.append(execution.micro_batch_size)
            return super().backend(objective, execution)

    sizes = []
    for classes in (2, 2500):
        records_file([{"body": f"text {n}", "who": n % classes} for n in range(7500)])
        run_on(Noting(), config(steps=1, batch_size=512), f"run{classes}")
    assert sizes[-1] < sizes[0] == 512


def test_a_classifier_trains_further_only_as_a_classifier():
    classify()
    gptcli.train(start_from="run", out="further", steps=2)
    assert load_model("further").classes == load_model("run").classes
    Path("text.txt").write_text("The miller watches the river. " * 50)
    for keys in ({"start_from": "run"}, {"teacher": "run"}):
        with pytest.raises(InputError, match="is a classifier"):
            gptcli.train("text.txt", steps=1, **keys)


def test_future_token_heads_are_left_out(caplog):
    save_checkpoint(Path("headed"), with_heads(tiny_checkpoint()))
    classify(**{"from": "headed"})
    assert not load_model("run").future and "left out" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"from": None}, "--from HuggingFaceTB"),
        ({"teacher": "base"}, "Leave out --teacher"),
        ({"model": {"future_tokens": 1}}, "model.future_tokens"),
        ({"model": {"layers": 4}}, "at most 3"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(InputError, match=message):
        classify(**changes)


def test_the_command_and_inspect_data_agree(cli):
    save_checkpoint(Path("deep"), tiny_checkpoint(layers=5))
    flags = ("records.jsonl", "--label", "who", "--context", "12")
    planned = json.loads(cli("train", *flags, "--from", "deep", "--dry-run", "--json").out)
    seen = json.loads(cli("inspect", "data", *flags, "-m", "deep", "--json", "--limit", "0").out)
    assert all(seen[key] == planned[key] for key in ("training_examples", "validation_examples", "cut"))
    assert seen["cut"] and "classes" in cli("inspect", "data", *flags, "--out", "page.html").out

    shown = cli("train", *flags, "--from", "deep", "--steps", "2", "--out", "run")
    assert "a linear probe" in shown.err and "Next: gptcli classify" in shown.err
    assert "macro f1" in shown.out and "calibration error" in shown.out


def test_a_labelled_table_without_the_flag_names_it():
    for column in ("text", "body"):
        rows = [{column: row["body"], "label": row["who"]} for row in labelled_rows()]
        with pytest.raises(InputError, match="add --label"):
            gptcli.train(rows, start_from="base")


def test_an_unchanged_embedding_is_saved_in_the_type_of_the_base():
    narrow = tiny_checkpoint(layers=3)
    narrow.weights = {name: weight.bfloat16() for name, weight in narrow.weights.items()}
    save_checkpoint(Path("narrow"), narrow)
    for out, keys, dtype in (
        ("frozen", {}, torch.bfloat16),
        ("trained", {"embedding_lr": 0.01}, torch.float32),
    ):
        classify(out, steps=2, **{"from": "narrow"}, **keys)
        weights = load_model(out).weights
        assert weights["embedding.weight"].dtype == dtype
        assert weights["blocks.0.mlp.up.weight"].dtype == torch.float32
    assert torch.equal(load_model("frozen").weights["embedding.weight"], narrow.weights["embedding.weight"])


def test_a_long_first_text_leaves_the_second_in_training_scoring_and_classifying():
    rows = [
        {"first": f"{number} " + "so on " * 40, "second": row["body"].split()[-1], "who": row["who"]}
        for number, row in enumerate(labelled_rows())
    ]
    records_file(rows)
    settings = config(steps=60)
    settings["data"]["template"] = "{first} {second}"
    summary = gptcli.train(config=settings, out="run")
    assert summary.figures["val_accuracy"] > 0.9
    model = gptcli.load("run")
    held_out = [json.loads(line)["text"] for line in Path("run/validation.jsonl").read_text().splitlines()]
    assert model.classify([rows[int(text.split()[0])] for text in held_out]) == model.classify(held_out)
    assert model.evaluate().accuracy == summary.figures["val_accuracy"]
