import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gptcli.cli.inspect.tables import width
from tests.inspect.made_runs import EMOJI, ODD_TEXT, WORDS, made_run
from tests.rigged import saved
from tests.support import learn_bpe, prose, tiny_checkpoint
from tests.training.tiny_runs import files

LOGITS = "0.49,2.15,1.03,0.45,-0.76,1.46,-0.62,3.92,4.64,-1.17"
COMMANDS = [
    ["sampling", ODD_TEXT, "--draws", "20", "--joint", "2"],
    ["sampling", "--temperature", "0,1", "--repetition-penalty", "1.2", "--min-p", "0.1"],
    ["attention", ODD_TEXT],
    ["attention", "a", "--layer", "0", "--head", "0"],
    ["model"],
    ["tokens", ODD_TEXT],
]


@pytest.fixture
def terminal(monkeypatch):
    """Call it, and stdout is one."""
    monkeypatch.delenv("NO_COLOR", raising=False)
    return lambda: monkeypatch.setattr(sys.stdout, "isatty", lambda: True)


def test_logits_need_no_model(cli):
    shares = cli("inspect", "sampling", "--logits", LOGITS, "--top-k", "3", "--json").json["probabilities"]
    assert shares == pytest.approx([0, 0.0528, 0, 0, 0, 0, 0, 0.3101, 0.6371, 0], abs=1e-4)
    assert cli("inspect", "sampling", "--logits", "[-1, -inf]", "--json").json["probabilities"] == [1, 0]


def test_logits_claim_no_penalty(cli):
    done = cli(
        "inspect", "sampling", "--logits", "[1, 2]", "--set", "generate.repetition_penalty=2", "--json"
    )
    assert json.loads(done.out)["repetition_penalty"] == 1


def test_temperatures_stand_side_by_side(cli):
    command = ["inspect", "sampling", "--logits", LOGITS, "--temperature", "0.5, 2", "--temperature", "0"]
    lines = cli(*command, "--json").json_lines
    assert [(line["temperature"], round(line["probabilities"][8], 2)) for line in lines] == [
        (0.5, 0.80),
        (2, 0.36),
        (0, 1),
    ]
    assert re.search(r"^8 +4\.64 +80\.\d% +█.* 3[56]\.\d% +█.* 100\.0% +█", cli(*command).out, re.MULTILINE)


def test_settings_come_from_the_config_and_flags_win(cli):
    Path("c.yaml").write_text(f"generate: {{model: {saved()}, prompt: The, top_k: 5, temperature: 2}}")
    found = cli(
        "inspect", "sampling", "-c", "c.yaml", "--set", "generate.top_p=0.5", "--top-k", "9", "--json"
    ).json
    assert [found[name] for name in ("prompt", "temperature", "top_k", "top_p")] == ["The", 2, 9, 0.5]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_text_json_and_a_page(cli, command):
    common = ["-m", saved(), "--device", "cpu", "--threads", "1", "--seed", "1"]
    text = cli("inspect", *command, *common, "--out", "new/page.html")
    assert text.status == 0
    assert "█" in text.out
    assert text.out.replace("\n", "").isprintable()
    assert "<script>alert" not in Path("new/page.html").read_text(encoding="utf-8")
    assert cli("inspect", *command, *common, "--json").json["model"] == "model"


def test_attention_has_a_line_for_each_head_and_the_steps_for_one(cli):
    command = ["inspect", "attention", "-", "-m", saved(), "--json"]
    lines = cli(*command, stdin=b"The miller").json_lines
    assert [(line["layer"], line["head"], line["kv_head"]) for line in lines[3:6]] == [
        (0, 3, 1),
        (1, 0, 0),
        (1, 1, 0),
    ]
    one = cli(*command, "--layer", "1", "--head", "1", stdin=b"The miller").json
    assert one["weights"] == lines[5]["weights"]
    assert one["mask"][0][:2] == [True, False]
    assert "".join(token["text"] for token in one["tokens"]) == "The miller"


def test_attention_suggests_a_file_only_if_none_was_asked_for(cli):
    command = ["inspect", "attention", prose(4, 0), "-m", saved()]
    assert "--out attention.html" in cli(*command).out
    with_file = cli(*command, "--out", "maps.html").out
    assert "show the first" in with_file
    assert "--out" not in with_file


def test_wide_characters_keep_the_columns_straight(cli):
    model = saved(tiny_checkpoint(tokenizer=learn_bpe(["中文 e\u0301 " * 20], 270)))
    rows = cli("inspect", "tokens", "中文 e\u0301 abc", "-m", model).out.split("\n\n")[0].splitlines()[1:]
    assert rows[0].startswith("中文 ")
    assert len({width(row[: row.rindex("%")]) for row in rows}) == 1
    assert (width("中文"), width("e\u0301")) == (4, 1)


def test_an_emoji_is_itself_in_the_terminal_and_takes_two_cells(cli):
    Path("a.jsonl").write_text(json.dumps({"question": "q", "answer": " ".join(EMOJI)}))
    assert " ".join(EMOJI) in cli("inspect", "data", "a.jsonl").out
    assert [width(emoji) for emoji in EMOJI[:4]] == [2] * 4
    assert r"\xe2 (in \u200d)" in cli("inspect", "tokens", EMOJI[1], "-m", saved()).out


def test_colour_is_for_a_terminal_and_never_the_texts_own(cli, terminal, monkeypatch):
    command = ["inspect", "tokens", "\x1b[31m\x07", "-m", saved()]
    plain = cli(*command).out
    terminal()
    coloured = cli(*command).out
    assert set(re.findall("\x1b\\[(\\d+)m", coloured)) == {"0", "1", "2", "33"}
    assert re.sub("\x1b\\[\\d+m", "", coloured).split() == plain.split()
    monkeypatch.setenv("NO_COLOR", "1")
    assert cli(*command).out == plain


def test_a_run_is_summed_up_and_several_are_compared(cli):
    made_run("a", samples=[" ".join(WORDS[:9])])
    assert re.search(
        r"best step +20\n.*copied in samples +100\.0%", cli("inspect", "run", "a").out, re.DOTALL
    )
    assert "copied" not in cli("inspect", "run", "a", "--no-copying").out
    both = ["inspect", "run", "a", "a/", "-m", made_run("b", lr=0.02, finished=False)]
    assert re.search(r"train\.lr +0\.01 +0\.02", cli(*both).out)
    assert [(line["run"], line["finished"]) for line in cli(*both, "--json").json_lines] == [
        ("a", True),
        ("b", False),
    ]


def test_a_report_and_the_help_need_neither_torch_nor_matplotlib():
    script = f"""
import sys
from gptcli.cli.main import run
assert run(["inspect", "run", {made_run(samples=["a b"])!r}, "--out", "report.html"]) == 0
for command in ("sampling", "attention", "model", "tokens", "run"):
    assert run(["inspect", command, "--help"]) == 0
assert run(["inspect", "sampling", "--out", "plot.gif"]) == 2
assert not {{"torch", "matplotlib"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-X", "utf8", "-c", script], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Examples:") == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sampling --logits 1,x", "should be numbers"),
        ("sampling --logits 1,,2", "should be numbers"),
        ("sampling --logits 1,nan", "should be numbers"),
        ("sampling --logits 1,inf", "should be numbers"),
        ("sampling --logits -inf", "at least one finite"),
        ("sampling hello --logits 1,2", "cannot go with a prompt"),
        ("sampling --logits 1,2 --joint 2", "cannot go with --joint"),
        ("sampling --logits 1,2 --temperature 1,-1", "--temperature"),
        ("sampling --logits 1,2 --top-p 0", "--top-p"),
        ("sampling --logits 1,2 --draws -1", "--draws"),
        ("sampling --logits 1,2 --rows 0", "--rows"),
        ("sampling -m model --joint 4", "--joint"),
        ("attention -m model", "Give some text"),
        ("attention a -m model --head 4 --out a.html", "numbered 0 to 3"),
        ("tokens -m model", "Give some text"),
        ("tokens a -m model --stride 99", "skip tokens"),
        ("model -m ./nowhere --out plot.pdf", "must end in .html, .png or .svg"),
        ("model -m model --out model/checkpoint.json", "must end in"),
        ("model -m model --out model/a.html", "is a checkpoint"),
        ("model -m model --out hub/card.html", "is a file of the model"),
        ("model -m model --out folder.html", "is a folder"),
        ("model -m model --out hub/config.json/a.html", "is not a folder"),
        ("run model", "is not a run"),
        ("run", "There is no run"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(cli, arguments, message):
    saved()
    for folder in ("folder.html", "hub"):
        Path(folder).mkdir()
    for name in ("config.json", "model.safetensors", "card.html"):
        Path("hub", name).touch()
    before = files()
    done = cli("inspect", *arguments.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert files() == before


def test_a_report_never_replaces_the_training_text_or_writes_through_a_link(cli):
    config = Path(made_run(), "config.yaml")
    config.write_text(config.read_text().replace("words.txt", "words.html"))
    Path("words.txt").rename("words.html")
    assert "learned from" in cli("inspect", "run", "run", "--out", "words.html").err

    Path("link.html").symlink_to(config)
    assert cli("inspect", "run", "run", "--out", "link.html").status == 0
    assert config.read_text().startswith("data:")


def test_a_report_spares_the_pages_of_a_folder_that_was_trained_on(cli):
    config = Path(made_run(), "config.yaml")
    config.write_text(config.read_text().replace("/words.txt", ""))
    for name in ("index.html", "run/report.html"):
        Path(name).write_text("old")
    assert "learned from" in cli("inspect", "run", "run", "--out", "index.html").err
    assert Path("index.html").read_text() == "old"
    assert cli("inspect", "run", "run", "--out", "run/report.html").status == 0  # training skips runs


def test_a_failed_write_keeps_the_old_file(cli, monkeypatch):
    def disk_full(path, *arguments, **options):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    made_run()
    Path("report.html").write_text("old")
    before = files()
    monkeypatch.setattr(Path, "write_text", disk_full)
    assert cli("inspect", "run", "run", "--out", "report.html").status == 1
    assert files() == before


def test_a_picture_without_matplotlib_names_the_extra(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    done = cli("inspect", "sampling", "--logits", "1,2", "--out", "plot.png")
    assert (done.status, 'pip install ".[plots]"' in done.err) == (2, True)


@pytest.mark.parametrize("differ", [True, False])
def test_runs_with_different_validation_texts_are_not_compared_as_if_alike(cli, differ):
    for run, val in (("a", "one"), ("b", "two" if differ else "one")):
        Path(f"{run}.txt").write_text(prose(100, seed=run))
        Path(f"{val}.txt").write_text(prose(10, seed=val))
        settings = ["--steps", 1, "--set", "tokenizer.kind=byte", "--out", run]
        assert cli("train", f"{run}.txt", "--val", f"{val}.txt", *settings).status == 0
    finished = cli("inspect", "run", "-m", "a", "-m", "b", "--out", "page.html")
    warning = "different validation texts"
    assert ("validation text (differs)" in finished.out) == (warning in finished.err) == differ
    assert (warning in Path("page.html").read_text()) == differ
    records = cli("inspect", "run", "a", "b", "--json").json_lines
    assert [record["validation_texts_differ"] for record in records] == [differ] * 2
    assert (warning in cli("eval", "-m", "a", "-m", "b").err) == differ


def test_attention_reads_control_tokens_as_generate_does(cli):
    saved(tiny_checkpoint(), "plain")
    for setting in ("true", "false"):
        arguments = ["<|endoftext|>a", "-m", "plain", "--set", f"data.control_tokens={setting}", "--json"]
        fed = cli("generate", *arguments, "--max-tokens", 1).json["prompt_tokens"]
        assert len(cli("inspect", "attention", *arguments).json_lines[0]["weights"]) == fed
