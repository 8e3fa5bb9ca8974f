"""Samples and logs as training goes, none of which can end a run."""

import importlib.util
import json
from pathlib import Path

import pytest

import gptcli
from gptcli.checkpoint.locating import load_model
from gptcli.export.huggingface import export_huggingface
from gptcli.model.transformer import Transformer
from gptcli.storage.atomic import remove_folder
from tests.pretrained import hub_tokenizer
from tests.support import edit_model, tiny_checkpoint
from tests.training.tiny_runs import interrupted, metrics, same_weights, saved_steps, text_file, train


def samples(run):
    return [json.loads(line) for line in Path(run, "samples.jsonl").read_text().splitlines()]


def test_a_few_samples_are_kept_and_a_resume_repeats_none():
    events = []
    train("unbroken", on_event=events.append, steps=40)
    assert [sample["step"] for sample in samples("unbroken")] == [4, 12, 20, 28, 36]
    logged = [gptcli.Sampled(**line) for line in samples("unbroken")]
    assert [event for event in events if isinstance(event, gptcli.Sampled)] == logged
    interrupted(steps=40, at=13)
    with Path("run/samples.jsonl").open("a") as file:  # as if a kill had come after this
        file.write('{"step": 20, "text": "lost"}\n')
    gptcli.train(resume="run")
    assert samples("run") == samples("unbroken")


def test_tensorboard_gets_each_step_once_over_a_resume():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    interrupted(tensorboard=True, at=6)
    assert saved_steps() == [4, 6]
    remove_folder(Path("run/checkpoints/step-000006"))
    gptcli.train(resume="run")
    log = reader.EventAccumulator("run/tensorboard").Reload()
    for tag, field in (("loss/train", "train_loss"), ("loss/validation", "val_loss")):
        expected = {line["step"]: pytest.approx(line[field]) for line in metrics("run", field)}
        assert [(point.step, point.value) for point in log.Scalars(tag)] == list(expected.items())


def test_without_tensorboard_installed_nothing_is_written(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    done = cli("train", text_file(), "--tensorboard")
    assert done.status == 2 and ".[tensorboard]" in done.err and not Path("runs").exists()


def test_a_model_with_no_start_token_is_sampled_from_a_word_of_the_validation_text(cli, caplog):
    export_huggingface(tiny_checkpoint("llama", hub_tokenizer("smollm")), Path("base"), "f32")
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        if (path := Path("base", name)).exists():
            kept = {
                key: value for key, value in json.loads(path.read_text()).items() if "os_token" not in key
            }
            path.write_text(json.dumps(kept))
    assert load_model("base").tokenizer.start_id is None
    summary = train(**{"from": "base"})
    word = json.loads(Path("run/validation.jsonl").read_text().splitlines()[0])["text"].split()[0]
    assert summary.sample.startswith(word) and samples("run")[0]["text"].startswith(word)
    assert "Could not" not in caplog.text
    assert cli("train", "text.txt", "--from", "base", "--steps", 1).err.endswith(" PROMPT\n")


def test_samples_that_fail_cost_only_warnings(monkeypatch, caplog):
    stock = Transformer.hidden

    def only_whole_windows(self, tokens, *rest):
        if tokens.shape[1] == 1:
            raise ZeroDivisionError("an edit that breaks decoding")
        return stock(self, tokens, *rest)

    edit_model(monkeypatch, Transformer, "hidden", only_whole_windows)
    summary = train(steps=20)
    assert (summary.steps, summary.sample) == (20, None) and summary.val_loss < 5
    assert sum("Could not draw a sample: an edit that breaks" in text for text in caplog.messages) == 2


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl", "tensorboard"])
def test_a_log_that_cannot_be_written_costs_one_warning(name, caplog):
    if name == "tensorboard":
        pytest.importorskip("tensorboard")

    def block(event):
        if isinstance(event, gptcli.Started):
            Path("run", name).touch() if name == "tensorboard" else Path("run", name).mkdir()

    train("whole")
    train(on_event=block, tensorboard=name == "tensorboard")
    assert same_weights("whole", "run")
    assert sum(text.startswith("Could not write") for text in caplog.messages) == 1


def test_a_log_goes_on_once_it_can_be_written_again(caplog):
    def block_for_a_while(event):
        if isinstance(event, gptcli.Stepped) and event.step == 1:
            Path("run/metrics.jsonl").unlink()
            Path("run/metrics.jsonl").mkdir()
        if isinstance(event, gptcli.Stepped) and event.step == 6:
            Path("run/metrics.jsonl").rmdir()

    train("whole")
    train(on_event=block_for_a_while)
    rest = metrics("run")
    assert "Could not write" in caplog.text and rest and rest == metrics("whole")[-len(rest) :]
