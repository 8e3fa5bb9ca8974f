import os
import shutil
from pathlib import Path

import pytest

from gptcli.checkpoint.runs import RunFolder
from gptcli.config.schema import DataConfig
from gptcli.config.yaml_file import dump_settings
from gptcli.data.corpus import read_corpus
from gptcli.inspect.curves import charts
from gptcli.inspect.history import LoggedSample, read_history
from gptcli.inspect.memorisation import measure_memorisation
from gptcli.inspect.pages import render
from gptcli.inspect.report import RunReport
from tests.inspect.made_runs import WORDS, made_run
from tests.pretrained import CHAT_TEMPLATE
from tests.support import ROOT
from tests.training import tiny_runs

HALF_COPIED = " ".join(WORDS[:10] + WORDS[30:20:-1])


def read(*names):
    histories = [read_history(Path(name)) for name in names]
    measure_memorisation(histories)
    return RunReport(histories)


def charts_of(report):
    return {chart.title: chart for chart in charts(report.runs)}


def test_a_real_run_reports_its_own_summary_and_is_left_as_it_was():
    summary = tiny_runs.train()
    before = tiny_runs.files()
    (record,) = read("run").to_json()
    for name in (
        "steps",
        "best_step",
        "tokens",
        "parameters",
        "val_loss",
        "val_bits_per_byte",
        "stop_reason",
    ):
        assert record[name] == getattr(summary, name)
    assert record["samples"][-1]["text"] == summary.sample
    assert [sample["step"] for sample in record["samples"] if not sample["final"]]
    assert record["held_out_copied"] is not None
    assert tiny_runs.files() == before


@pytest.mark.parametrize("kind", ["text", "lines", "examples"])
def test_an_unfinished_run_gets_the_scale_that_its_final_score_will_have(kind):
    Path("lines.txt").write_text("\n".join(WORDS))
    examples = [{"question": f"What is {word}, in a few words?", "answer": word} for word in WORDS[:40]]
    data = {"text": None, "lines": "lines.txt", "examples": tiny_runs.records_file(examples)}[kind]
    tiny_runs.train(data=data, tokenizer={"kind": "bpe", "vocab_size": 300}, model={"context": 64})
    finished = read_history(Path("run"))
    finished.folder.write_record(finished.record.model_copy(update={"summary": None}))
    unfinished = read_history(Path("run"))
    assert unfinished.status == "unfinished"
    assert unfinished.figures["best_step"] == finished.figures["best_step"]
    assert unfinished.bits_per_byte_per_nat == pytest.approx(finished.bits_per_byte_per_nat)


def test_the_curves_hold_the_metrics():
    found = charts_of(read(made_run()))
    training, validation = found["Loss"].curves
    assert training.y.tolist() == [1 + 4 / step for step in range(1, 41)]
    assert validation.x[validation.best] == 20
    assert found["Speed"].curves[0].y.tolist() == pytest.approx([100] * 20 + [50] * 20)


def test_several_runs_overlay_in_bits_per_byte_and_name_what_differs():
    report = read(made_run("a"), made_run("b", lr=0.02))
    chart = charts_of(report)["Validation loss"]
    assert (chart.y_label, [curve.y.min() for curve in chart.curves]) == ("bits per byte", [1, 1])
    assert report.differences == {"train.lr": ["0.01", "0.02"]}

    unknown = read("a", made_run("c", finished=False))  # it has no checkpoint, and so no tokenizer
    chart = charts_of(unknown)["Validation loss"]
    assert (chart.y_label, [curve.name for curve in chart.curves]) == ("bits per byte", ["a"])
    assert "Left out" in chart.explanation and "c has no score" in unknown.verdict.text


def test_the_better_run_has_fewer_bits_per_byte_whatever_its_nats(cli):
    runs = made_run("small"), made_run("large", val_loss=4.0, val_bits_per_byte=0.8)
    assert [cells for name, cells in read(*runs).rows if "loss" in name] == [
        ["1.0000", "0.4000"],
        ["1.0000", "0.8000"],
    ]
    verdict = "large is better, with 0.8000 bits/byte on the whole validation text, against 1.0000 for small."
    assert cli("inspect", "run", *runs).out.splitlines()[-1] == verdict
    lines = cli("inspect", "run", *runs, "--json").json_lines
    assert [(line["best"], line["sample_bits_per_byte"], line["verdict"]) for line in lines] == [
        (False, 1, verdict),
        (True, 0.4, verdict),
    ]
    assert read(*runs, made_run("third")).verdict.text.startswith("large is the best")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({}, "tie"), ({"held_out": {"text": "Other words."}, "val_bits_per_byte": 0.5}, "texts differ")],
)
def test_no_run_is_better_in_a_tie_or_on_another_text(changes, reason):
    report = read(made_run("a"), made_run("b", **changes))
    assert reason in report.verdict.text
    assert [line["best"] for line in report.to_json()] == [None, None]


def test_runs_that_the_first_release_stored_are_compared():
    shutil.copytree(ROOT / "tests/formats/version_2_defaults", "old")
    lora, finished, dpo = (read_history(Path("old", name)) for name in ("lora", "finished", "dpo"))
    assert lora.bits_per_byte_per_nat == pytest.approx(finished.bits_per_byte_per_nat)
    assert RunReport([finished, lora]).verdict.text.startswith(f"{lora.name} is ahead so far")

    report = RunReport([dpo, finished])
    assert report.verdict.best is None and "--task preference" in report.verdict.text
    line = next(report.to_json())
    assert (line["val_loss"], line["sample_bits_per_byte"]) == (None, None) and 0 < line["sample_loss"] < 0.7


def test_a_run_with_edited_code_has_a_page():
    run = read_history(Path(made_run()))
    run.edits = {"Attention.forward": "0123456789"}
    assert "Attention.forward 01234567" in render("run", RunReport([run]))


@pytest.mark.slow
def test_a_long_run_makes_a_small_page():
    report = read(made_run(steps=100_000, samples=["a b c"] * 500))
    assert max(len(curve.x) for chart in charts(report.runs) for curve in chart.curves) < 300
    assert len(render("run", report)) < 100_000


def test_a_line_being_written_is_passed_over_and_a_damaged_one_is_counted(caplog):
    metrics = Path(made_run(finished=False), "metrics.jsonl")
    whole = metrics.read_text()
    metrics.write_text(whole + '{"step": 41, "train_l')
    assert read("run").runs[0].figures["steps"] == 40
    assert not caplog.text

    metrics.write_text('\x00\n[]\n{"step": 0, "train_loss": NaN}\n' + whole)
    assert len(read("run").runs[0].steps["step"]) == 40
    assert "3 damaged lines" in caplog.text


def test_a_run_with_only_its_record_has_a_report():
    made_run("bare", finished=False)
    for name in ("metrics.jsonl", "samples.jsonl", "config.yaml"):
        Path("bare", name).unlink()
    assert "No steps have been logged" in render("run", read("bare"))
    assert "Validation loss" in render("run", read("bare", made_run()))
    assert read("bare", "run").differences == {}


def test_memorisation_is_measured_in_a_moved_run():
    shutil.move(made_run(samples=["nothing like it", HALF_COPIED]), "elsewhere")
    (run,) = read("elsewhere").runs
    assert [sample.copied for sample in run.samples] == [0, 0.5]
    assert run.copied == 10 / 23


def test_memorisation_goes_by_the_second_split_where_a_run_made_one():
    tiny_runs.make_base(CHAT_TEMPLATE)
    answers = [" ".join(letter * 8) for letter in "abc"]
    too_long = [tiny_runs.chat(f"{number}? " * 80, "No") for number in range(30)]
    records = [*(tiny_runs.chat(answer[0], answer) for answer in answers), *too_long]
    first_split = read_corpus(DataConfig(path=[tiny_runs.records_file(records)]))
    assert all(example.text.endswith("No") for example in first_split.val)
    tiny_runs.tune(records)
    history = read_history(Path("run"))
    history.samples = [LoggedSample(1, answer) for answer in answers]
    measure_memorisation([history])
    expected = [answer not in history.held_out.text for answer in answers]
    assert [sample.copied for sample in history.samples] == expected and sum(expected) == 2


def test_validation_text_is_no_training_text():
    assert read(made_run(samples=[" ".join(WORDS[-20:])])).runs[0].copied == 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [(os.remove, "cannot be read"), (lambda name: Path(name).write_text("other " * 99), "has changed")],
)
def test_data_that_is_gone_or_changed_is_said_so(change, reason, caplog):
    made_run(samples=[HALF_COPIED])
    change("words.txt")
    report = read("run")
    assert report.runs[0].copied is None
    assert reason in caplog.text
    assert reason in render("run", report)


def test_each_validation_loss_says_what_it_covers():
    def losses(report):
        return {name: cells for name, cells in report.rows if "loss" in name}

    made_run("scored", val_loss=2.25), made_run("unfinished", finished=False)
    assert losses(read("scored")) == {
        "validation loss (sample)": ["2.0000"],
        "validation loss (whole text)": ["2.2500"],
    }
    assert list(losses(read("unfinished"))) == ["validation loss (sample)"]
    assert charts_of(read("scored"))["Loss"].curves[1].name == "validation loss (sample)"


@pytest.mark.parametrize(
    ("train", "name", "cell", "unit"),
    [
        ({"from": "base"}, "DPO validation loss (sample), nats/pair", "2.0000", "nats a pair"),
        ({"heads_only": True}, "heads' validation loss (sample), bits/byte", "0.5000", "bits per byte"),
    ],
)
def test_a_logged_loss_of_another_kind_has_its_own_row_and_charts_and_no_winner(train, name, cell, unit):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    runs = made_run("plain", held_out=pair), made_run("other", held_out=pair, val_bits_per_byte=0.5)
    RunFolder(Path("other")).config.write_text(dump_settings({"train": {"from": "base"} | train}))
    report = RunReport([read_history(Path(run)) for run in runs])
    rows = dict(report.rows)
    assert (rows["validation loss (sample), bits/byte"], rows[name]) == (["1.0000", "-"], ["-", cell])
    drawn = [(chart.y_label, [curve.name for curve in chart.curves]) for chart in charts(report.runs)]
    assert drawn[:6] == [("bits per byte", ["plain"])] * 3 + [(unit, ["other"])] * 3
    assert report.verdict.best is None
