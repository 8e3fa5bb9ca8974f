import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import gptcli
from gptcli import InputError
from gptcli.checkpoint.runs import RunFolder
from gptcli.model import layers, transformer
from gptcli.training.machine import Machine
from tests.support import edit_model, prose
from tests.training.tiny_runs import (
    files,
    interrupted,
    last_weights,
    metrics,
    records_file,
    same_weights,
    saved_steps,
    settings,
    text_file,
    train,
)


class Killed(BaseException):
    """Ends a run without the save that a signal gets."""


def kill_at(step):
    def listener(event):
        if isinstance(event, gptcli.Stepped) and event.step == step:
            raise Killed

    return listener


def assert_resumed_equals_unbroken(data=None, at=5, **changes):
    whole = train("whole", data, **changes)
    stopped = interrupted("parts", data, at, **changes)
    assert (stopped.steps, stopped.stop_reason, stopped.val_loss) == (at, "signal", None)
    resumed = gptcli.train(resume="parts")
    assert same_weights("whole", "parts")
    assert metrics("whole") == metrics("parts")
    for field in ("steps", "best_step", "tokens", "train_loss", "val_loss", "stop_reason", "sample"):
        assert getattr(resumed, field) == getattr(whole, field)


@pytest.mark.parametrize("average", [0.0, 0.5])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_resumed_equals_unbroken(optimizer, average):
    assert_resumed_equals_unbroken(optimizer=optimizer, average=average)


@pytest.mark.parametrize("at", [1, 4, 10])
def test_a_signal_at_the_first_step_an_evaluation_or_the_last_step(at):
    assert_resumed_equals_unbroken(at=at, model={"family": "gpt2"}, micro_batch_size=3)


@pytest.mark.parametrize("changes", [{}, {"lora": 2}, {"lora": 2, "average": 0.5, "optimizer": "muon"}])
def test_resumed_equals_unbroken_when_starting_from_a_model(changes):
    train("base")
    assert_resumed_equals_unbroken(**{"from": "base"}, **changes)


@pytest.mark.parametrize("key", ["token_splitting", "token_noise"])
def test_varied_text_reaches_the_model_and_resumes(key):
    assert_resumed_equals_unbroken(tokenizer={"vocab_size": 300}, **{key: 0.3})
    train("plain", tokenizer={"vocab_size": 300})
    assert not same_weights("plain", "whole")


def test_splitting_ends_where_it_is_told_to():
    assert_resumed_equals_unbroken(tokenizer={"vocab_size": 300}, token_splitting=0.3, splitting_until=0.5)
    train("never", tokenizer={"vocab_size": 300}, token_splitting=0.3, splitting_until=0.0)
    train("plain", tokenizer={"vocab_size": 300})
    assert same_weights("plain", "never") and not same_weights("plain", "whole")


def test_resumed_equals_unbroken_on_examples():
    lines = prose(80).split(". ")
    assert_resumed_equals_unbroken(
        records_file({"instruction": line[:9], "output": line[9:]} for line in lines),
        model={"context": 128},
    )


def test_evaluating_and_saving_do_not_disturb_training():
    train("often", eval_every=1, average=0.5)
    train("never", eval_every=100, average=0.5)
    assert same_weights("often", "never")


def test_steps_logged_after_the_last_checkpoint_are_not_logged_twice():
    train("whole")
    with pytest.raises(Killed):
        train("run", on_event=kill_at(7))
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train_loss": 1.0}\n{"step": 6, "train_l')
    assert saved_steps() == [4]
    gptcli.train(resume="run")
    assert metrics("run") == metrics("whole")
    assert [line["step"] for line in metrics("run", "train_loss")] == list(range(1, 11))


@pytest.mark.parametrize(("at", "saved"), [(2, []), (6, [4])])
def test_one_command_line_survives_a_kill(at, saved):
    train("whole")
    command = {"data": "text.txt", "config": settings(), "out": "run", "resume_if_exists": True}
    with pytest.raises(Killed):
        gptcli.train(**command, on_event=kill_at(at))
    assert saved_steps() == saved
    events = []
    summary = gptcli.train(**command, on_event=events.append)
    assert events[0].step == max(saved, default=0)
    assert same_weights("whole", "run")
    assert metrics("run") == metrics("whole")
    assert gptcli.train(**command, on_event=pytest.fail) == summary


def test_a_kill_while_the_folder_is_being_made():
    Path("run").mkdir()
    Path("run/.run.json.partial").write_text("{")
    assert gptcli.train(text_file(), config=settings(), out="run", resume_if_exists=True).steps == 10


@pytest.mark.parametrize("at", [None, 7], ids=["finished", "unfinished"])
def test_going_on_removes_what_a_kill_left_of_the_runs_own_writes(at):
    command = {"data": text_file(), "config": settings(), "out": "run", "resume_if_exists": True}
    with contextlib.suppress(Killed):
        gptcli.train(**command, on_event=kill_at(at))
    for name in ("run.json", "config.yaml", "validation.jsonl", "piped-2", "theirs.gguf"):
        Path(f"run/.{name}.0a6c19ce.partial").mkdir()
    assert gptcli.train(**command).steps == 10
    assert [path.name for path in Path("run").glob("*.partial")] == [".theirs.gguf.0a6c19ce.partial"]


def test_nothing_to_resume():
    with pytest.raises(InputError, match="no run to resume in run"):
        gptcli.train(resume="run")
    assert not files()
    with pytest.raises(Killed):
        train(on_event=kill_at(1))
    with pytest.raises(InputError, match=r"no checkpoint to resume.*--resume-if-exists"):
        gptcli.train(resume="run")


@pytest.mark.parametrize("finished", [False, True])
def test_other_data_shape_or_budget_is_refused(finished):
    train() if finished else interrupted()
    other = text_file("other.txt", seed=1)
    before = files()
    for changes, message in [
        ({"data": other}, "other.txt is not the text that run was training on"),
        ({"val": other}, "is not the text that run was training on"),
        ({"config": {"model.width": 64}}, "model.width cannot become 64 on a resume: run has 32"),
        ({"steps": 20}, "train.steps cannot become 20.*--from run"),
        ({"time": "1m"}, "train.time cannot become 60.*--from run"),
        ({"seed": 1}, "train.seed cannot become 1"),
        ({"out": "elsewhere"}, "use --from with --out"),
    ]:
        with pytest.raises(InputError, match=message):
            gptcli.train(resume="run", **changes)
    assert files() == before


def test_data_that_changed_in_place_is_refused():
    interrupted()
    text_file(seed=1)
    with pytest.raises(InputError, match="is not the text that run was training on"):
        gptcli.train(resume="run")


def test_the_run_and_its_data_may_move():
    train("whole")
    interrupted()
    Path("text.txt").rename("moved.txt")
    Path("run").rename("moved")
    with pytest.raises(InputError, match=r"text\.txt.*gptcli train TEXT --resume moved"):
        gptcli.train(resume="moved")
    assert gptcli.train("moved.txt", resume="moved").run == "moved"
    assert same_weights("whole", "moved")


def unfinished_runs_in(project, monkeypatch, *, first_release=False):
    """A LoRA run and a student in PROJECT/runs, beside their base and a finished twin of each."""
    Path(project, "data").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.chdir(project)
        data = text_file("data/text.txt")
        train("runs/base", data)
        for name, changes in {
            "lora": {"from": "runs/base", "lora": 2},
            "student": {"teacher": "runs/base"},
        }.items():
            train(f"../whole-{name}", data, **changes)
            interrupted(f"runs/{name}", data, **changes)
            if first_release:  # which did not record where a run was
                path = Path("runs", name, "run.json")
                record = json.loads(path.read_text())
                del record["place"], record["checksum"]
                path.write_text(json.dumps(record))


def assert_both_resume(folder):
    for name in ("lora", "student"):
        gptcli.train(resume=f"{folder}/{name}")
        assert metrics(f"whole-{name}") == metrics(f"{folder}/{name}")


@pytest.mark.parametrize("first_release", [False, True])
def test_runs_find_the_data_and_the_models_that_moved_with_them(monkeypatch, cli, first_release):
    unfinished_runs_in("project", monkeypatch, first_release=first_release)
    Path("far").mkdir()
    Path("project").rename("far/away")
    assert_both_resume("far/away/runs")
    assert cli("inspect", "run", "far/away/runs/lora", "--json").json["copying_unknown"] is None


@pytest.mark.parametrize("first_release", [False, True])
def test_runs_that_moved_alone_are_not_misled_by_files_of_the_same_names(monkeypatch, first_release):
    unfinished_runs_in("project", monkeypatch, first_release=first_release)
    Path("other/data").mkdir(parents=True)
    train("other/runs/base", text_file("other/data/text.txt", seed=1))
    for name in ("lora", "student"):
        Path("project/runs", name).rename(f"other/runs/{name}")
    assert_both_resume("other/runs")


def test_moved_runs_are_not_misled_by_a_new_project_in_their_old_place(monkeypatch):
    unfinished_runs_in("project", monkeypatch)
    Path("project").rename("archived")
    Path("project/data").mkdir(parents=True)
    train("project/runs/base", text_file("project/data/text.txt", seed=1))
    assert_both_resume("archived/runs")


def test_a_teacher_that_moved_alone_can_be_named(monkeypatch):
    unfinished_runs_in("project", monkeypatch)
    Path("project/runs/base").rename("teacher")
    with pytest.raises(InputError, match="has changed since this run began with it as its teacher"):
        gptcli.train(resume="project/runs/student", teacher="whole-student")
    gptcli.train(resume="project/runs/student", teacher="teacher")
    assert same_weights("whole-student", "project/runs/student")


class WithAddedLayers(layers.MLP):
    """Its layers draw their weights from torch's global generator, and two have LoRA's former names."""

    def __init__(self, arch):
        super().__init__(arch)
        self.expand = torch.nn.Linear(arch.width, 8)
        self.reduce = torch.nn.Conv1d(8, arch.width, 1)
        self.expanded_gain = torch.nn.Parameter(torch.rand(arch.width))

    def forward(self, x):
        return super().forward(x) + self.reduce(self.expand(x).mT).mT * self.expanded_gain


@pytest.mark.parametrize(
    "changes", [{"average": 0.5}, {"optimizer": "adamw"}, {"model": {"future_tokens": 1}}]
)
def test_added_layers_are_fixed_by_the_seed_and_resume(monkeypatch, changes):
    edit_model(monkeypatch, transformer, "MLP", WithAddedLayers)
    monkeypatch.setattr("gptcli.model.future.MLP", WithAddedLayers)
    for seed, out in enumerate(["first", "second"]):
        torch.manual_seed(seed)
        train(out, **changes)
    assert metrics("first") == metrics("second")
    assert_resumed_equals_unbroken(**changes)


def test_another_seed_gives_added_layers_other_weights(monkeypatch):
    edit_model(monkeypatch, transformer, "MLP", WithAddedLayers)
    for seed in (0, 1):
        train(f"run-{seed}", seed=seed, steps=1, lr=1e-9)
    first, second = (last_weights(f"run-{seed}")["blocks.0.mlp.reduce.weight"] for seed in (0, 1))
    assert (first - second).abs().max() > 0.1


def test_lora_resumes_on_a_model_with_added_layers(monkeypatch):
    edit_model(monkeypatch, transformer, "MLP", WithAddedLayers)
    train("base")
    assert_resumed_equals_unbroken(**{"from": "base"}, lora=2)


def test_a_finished_run_gives_its_summary_without_its_data():
    summary = train()
    Path("text.txt").unlink()
    before = files()
    assert gptcli.train(resume="run") == summary
    assert files() == before


def test_how_a_run_is_carried_out_may_change():
    interrupted()
    how = {"train": {"micro_batch_size": 1, "save_every": 1, "activation_checkpointing": False}}
    assert gptcli.train(resume="run", config=how, threads=1).steps == 10


def test_resuming_under_other_model_code_is_said(monkeypatch, caplog):
    interrupted()
    edit_model(monkeypatch, torch.nn.functional, "silu", torch.nn.functional.relu)
    gptcli.train(resume="run")
    assert "run was trained with the stock model code, and this is edited model code" in caplog.text


def test_lora_notices_that_its_base_was_replaced():
    train("base")
    interrupted(**{"from": "base"}, lora=2)
    shutil.rmtree("base")
    train("base", seed=1)
    with pytest.raises(InputError, match="base has changed since run began to adapt it"):
        gptcli.train(resume="run")


def test_two_trainers_cannot_share_a_folder():
    interrupted()
    before = files()
    with RunFolder(Path("run")).locked():
        with pytest.raises(InputError, match="Another gptcli is training in run"):
            gptcli.train(resume="run")
        with pytest.raises(InputError, match="Another gptcli is training in run"):
            gptcli.train("text.txt", config=settings(), out="run", resume_if_exists=True)
    assert files() == before
    assert gptcli.train(resume="run").steps == 10


def test_a_file_name_that_is_not_utf8():
    try:
        name = text_file(os.fsdecode(b"caf\xe9.txt"))
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8 names")
    assert_resumed_equals_unbroken(name)


def test_a_restarted_job_does_not_get_the_summary_of_other_text():
    train()
    text_file(seed=1)
    with pytest.raises(InputError, match="is not the text"):
        gptcli.train("text.txt", config=settings(), out="run", resume_if_exists=True)


def test_a_signal_during_the_final_score_is_reported_and_a_resume_finishes():
    class Stopped(Machine):
        handler_of_loop = None

        def now(self):
            handler = signal.getsignal(signal.SIGTERM)
            if handler is not outside:
                self.handler_of_loop = self.handler_of_loop or handler
                if handler is not self.handler_of_loop:  # so the loop is over, and the score under way
                    signal.raise_signal(signal.SIGTERM)
            return super().now()

    outside = signal.getsignal(signal.SIGTERM)
    with pytest.raises(gptcli.Interrupted) as caught:
        train(machine=Stopped())
    assert (caught.value.signal, caught.value.summary.stop_reason) == (signal.SIGTERM, "signal")
    assert gptcli.train(resume="run").val_loss == train("unbroken").val_loss


def test_varied_text_resumes_exactly():
    varied = {"tokenizer": {"vocab_size": 300}, "token_splitting": 0.3, "token_noise": 0.1}
    unbroken = train("unbroken", **varied)
    interrupted(**varied)
    assert gptcli.train(resume="run").val_loss == unbroken.val_loss
    assert train("plain", tokenizer=varied["tokenizer"]).val_loss != unbroken.val_loss
