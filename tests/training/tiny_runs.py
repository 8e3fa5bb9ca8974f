"""Runs that take a moment, with every size and rate set, so that no test depends on the sizing rule."""

import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gptcli
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.runs import RunFolder
from gptcli.config.loading import load_config
from gptcli.config.yaml_file import dump_settings
from gptcli.data.corpus import read_corpus
from gptcli.export.huggingface import export_huggingface
from gptcli.training import run as runs
from gptcli.training.backends.base import Execution
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.machine import Machine
from gptcli.training.methods import choose_method
from gptcli.training.planning.planner import Planner
from gptcli.training.planning.request import make_request
from gptcli.training.planning.start import load_start
from tests.pretrained import hub_tokenizer
from tests.support import prose, tiny_checkpoint

SHAPE = {"layers": 1, "width": 32, "heads": 2, "mlp_width": 32, "context": 16, "dropout": 0.1}
RECIPE = {"steps": 10, "batch_size": 4, "lr": 0.01, "warmup": 0.2, "cooldown": 0.5, "average": 0.0}
RECIPE |= {"eval_every": 4, "patience": 0, "token_splitting": 0.0, "token_noise": 0.0, "device": "cpu"}


def settings(tokenizer=None, model=None, **train):
    """A run that starts from a model takes its shape and tokenizer from there."""
    if "from" in train:
        return {"model": {"dropout": 0.1} | (model or {}), "train": RECIPE | train}
    return {
        "tokenizer": tokenizer or {"kind": "byte"},
        "model": SHAPE | (model or {}),
        "train": RECIPE | train,
    }


def text_file(name="text.txt", sentences=60, seed=0):
    Path(name).write_text(prose(sentences, seed), encoding="utf-8")
    return name


def records_file(records, name="records.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return name


def labelled_rows():
    """Sentences whose label, in the column `who`, follows from their last word."""
    labels = {"river": 0, "orchard": "007", "boats": True}
    starts = dict.fromkeys(" ".join(line.split()[:3]) for line in prose(200).split(".")[:-1])
    return [{"body": f"{start} {end}", "who": label} for start in starts for end, label in labels.items()] * 2


def low(completion_ids, **columns):
    """A reward for replies whose tokens have low ids."""
    return [-sum(ids) / len(ids) for ids in completion_ids]


def config_file(name="tiny.yaml", **changes):
    Path(name).write_text(dump_settings(settings(**changes)), encoding="utf-8")
    return name


def train(out="run", data=None, on_event=None, machine=None, val=None, **changes):
    data, config = data or text_file(), settings(**changes)
    if machine is None:
        return gptcli.train(data, val=val, config=config, out=out, on_event=on_event)
    return run_on(machine, config | {"data": {"path": data, "val": val or []}}, out, on_event=on_event)


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def make_base(template=None, style="smollm", context=64, numbers="f32"):
    """A Hugging Face folder named `base`, with a tokenizer in the style of a published one."""
    checkpoint = tiny_checkpoint("llama", hub_tokenizer(style), context=context)
    checkpoint.chat_template = template
    export_huggingface(checkpoint, Path("base"), numbers)
    return checkpoint


def tune(records, out="run", **changes):
    return train(out, records_file(records), **{"from": "base", "model": {"dropout": 0.0}} | changes)


def run_on(machine, config=None, out=None, resume=None, on_event=None):
    """`gptcli.train`, on a machine of the test's own."""
    request = make_request(load_config(config), out and Path(out), resume and Path(resume), False)
    return runs.run(request, Ranks(), machine, machine.now(), on_event or (lambda event: None))


def planned(keys, data, ranks=None):
    """The plan and the method of a new run, for a test that takes the steps itself."""
    config = load_config(keys | {"data": {"path": data}})
    method = choose_method(config, read_corpus(config.data), load_start(config))
    ranks = ranks or Ranks()
    return Planner(method, ranks, ranks.device(config.train.device)).plan(), method


class WithTorch(Machine):
    """Trains with a PyTorch backend, with these changes to how it runs."""

    def __init__(self, kind=TorchBackend, **changes):
        self.kind, self.changes = kind, changes

    def backend(self, objective, execution):
        return self.kind(objective, replace(execution, **self.changes))


class Watched(Machine):
    """Keeps each training batch and its gradients. `model` is the module that it trained last."""

    def __init__(self):
        self.batches, self.gradients = [], []

    def backend(self, objective, execution):
        backend, self.model = super().backend(objective, execution), objective.model
        compute = backend.loss_and_gradients

        def watched(batch):
            loss = compute(batch)
            self.batches.append(batch)
            trained = {name: w for name, w in self.model.named_parameters() if w.grad is not None}
            self.gradients.append({name: weight.grad.clone() for name, weight in trained.items()})
            return loss

        backend.loss_and_gradients = watched
        return backend


def loss_function(objective, backend=TorchBackend, compiler=None, **execution):
    """The objective's summed loss of inputs and targets, as a backend computes it."""
    running = backend(objective, Execution(**execution), *[compiler] * bool(compiler))
    return lambda inputs, targets: objective(running, inputs, targets)


def signal_at(step):
    def listener(event):
        if isinstance(event, gptcli.Stepped) and event.step == step:
            signal.raise_signal(signal.SIGINT)

    return listener


def interrupted(out="run", data=None, at=5, **changes):
    with pytest.raises(gptcli.Interrupted) as caught:
        train(out, data, signal_at(at), **changes)
    return caught.value.summary


def saved_steps(run="run"):
    return RunFolder(Path(run)).saved_steps()


def last_weights(run):
    return load_model(str(RunFolder(Path(run)).checkpoint(saved_steps(run)[-1]))).weights


def same_weights(first, second):
    first, second = last_weights(first), last_weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def metrics(run="run", having="step"):
    """The lines of metrics.jsonl that have a certain field, without the timings."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if "second" not in k} for line in lines if having in line]


def files(folder="."):
    """All that is in a folder, to show that nothing has changed. The lock file may come and go."""
    paths = (path for path in Path(folder).rglob("*") if path.name != ".lock")
    return {path: path.is_file() and path.read_bytes() for path in paths}
