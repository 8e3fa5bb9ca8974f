"""What the commands make of examples, from the first line of a run to `eval` and `generate`."""

import pytest

from gptcli.checkpoint.locating import load_model
from tests.data.files import INPUTS
from tests.training.tiny_runs import config_file, records_file


@pytest.fixture
def tiny():
    return "-c", config_file(model={"context": 128}, steps=2), "--out", "runs/a"


def test_a_run_shows_an_example_and_ends_with_the_command_that_suits_it(cli, tiny):
    lines = cli("train", INPUTS / "sharegpt.json", *tiny).err.splitlines()
    shown = [line.strip() for line in lines if line.lstrip().startswith("|")]
    assert shown[:2] == ["| <|endoftext|>System:", "| You guide visitors."]
    assert shown[-1] in [
        f"| ⟦{answer}<|endoftext|>⟧" for answer in ("It is green.", "At nine.", "Nobody does.")
    ]
    assert lines[-1] == "Next: gptcli generate -m runs/a --temperature 0.7"
    assert load_model("runs/a").generate == {"chat": True, "system": "You guide visitors."}

    # The model has a template now, but these examples do not use it.
    further = cli("train", INPUTS / "label-false.jsonl", "--from", "runs/a", "--steps", 1, "--out", "b")
    assert further.err.splitlines()[-1].endswith("PROMPT") and load_model("b").generate == {}


@pytest.mark.parametrize(
    ("length", "flags", "context"),
    [(5, [], 32), (100, [], 128), (3000, [], 4096), (9000, [], 8192), (100, ["--context", 48], 48)],
)
def test_a_new_model_gets_a_context_that_holds_its_examples(cli, length, flags, context):
    records = [{"prompt": f"{number} ", "completion": " yes"} for number in range(100)]
    data = records_file([*records, {"prompt": "b" * length, "completion": " no"}])
    plan = cli("train", data, "--steps", 10, "--set", "tokenizer.kind=byte", *flags, "--dry-run", "--json")
    assert plan.json["config"]["model"]["context"] == context


def test_eval_and_generate_take_every_shape(cli, tiny):
    assert cli("train", INPUTS / "tool-calls.jsonl", *tiny, "--context", 512).status == 0
    scored = dict.fromkeys(
        [
            "weight-zero.jsonl",
            "context-response.jsonl",
            "prompt-completion-lists.jsonl",
            "pandas-messages.csv",
        ],
        32,
    )
    for name, size in (
        scored | {"label-false.jsonl": 35, "preferences.jsonl": 32, "wrapped.json": 32}
    ).items():
        assert cli("eval", INPUTS / name, "--json").json["bytes"] == size
        samples = cli("generate", "--prompts", INPUTS / name, "--max-tokens", 1, "--json").json_lines
        assert samples[-1]["prompt"].partition("\n")[0] in ("Who keeps the lighthouse?", "Please.")


@pytest.mark.parametrize("control_tokens", [False, True])
def test_the_final_score_and_eval_read_control_tokens_as_training_did(cli, tiny, control_tokens):
    text = b"The miller <|endoftext|> " * 200
    setting = ("--set", f"data.control_tokens={control_tokens}")
    summary = cli("train", "-", *tiny, *setting, "--set", "model.context=16", "--json", stdin=text).json
    assert cli("eval", "--json").json["loss"] == summary["val_loss"]
    scored = cli("eval", "-", *setting, "--json", stdin=text)
    # The end token that closes the text, with the space after it, is the document's own.
    assert scored.json["tokens"] == (200 * 13 - 2 if control_tokens else 200 * 25)
    assert ("data.control_tokens" in scored.err) != control_tokens
