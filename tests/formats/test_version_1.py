"""A run folder of format version 1, stopped halfway, which every later gptcli has to open and resume.

    python -m tests.formats.test_version_1

writes the sample again. That is only for a version that has not been released.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest

import gptcli
from tests.training.tiny_runs import interrupted, metrics

SAMPLE = Path(__file__).parent / "version_1"


def greedy(model):
    options = {"max_tokens": 12, "ignore_eos": True, "repetition_penalty": 100}  # so that the tokens vary
    sample = gptcli.load(model, device="cpu").generate("The", temperature=0, **options)[0]
    return {"token_ids": sample.token_ids, "logprobs": sample.logprobs}


def losses(run):
    return [line["train_loss"] for line in metrics(run, "train_loss")]


def write_sample():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        # No dropout, as the native kernels and PyTorch draw different masks.
        model = {"width": 8, "mlp_width": 8, "context": 8, "dropout": 0.0, "tied_head": True}
        recipe = {"steps": 24, "eval_every": 20, "lr": 0.05, "optimizer": "muon", "average": 0.2}
        interrupted(at=20, tokenizer={"vocab_size": 264}, model=model, **recipe)
        config = Path("run/config.yaml")
        config.write_text(config.read_text().replace(str(Path.cwd()), ".."))
        Path("run/.lock").unlink(missing_ok=True)
        shutil.rmtree(SAMPLE, ignore_errors=True)
        shutil.copytree(".", SAMPLE)
        expected = greedy("run")
        expected |= {"val_loss": gptcli.train(resume="run").val_loss, "losses": losses("run")}
        (SAMPLE / "expected.json").write_text(json.dumps(expected) + "\n")


@pytest.fixture
def expected():
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("model", ["run", "run/checkpoints/step-000020"])
def test_it_generates_the_same_tokens(model, expected):
    sample = greedy(model)
    assert sample["token_ids"] == expected["token_ids"]
    assert sample["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


def test_it_resumes(expected):
    assert gptcli.train(resume="run").val_loss == pytest.approx(expected["val_loss"], abs=1e-3)
    assert losses("run") == pytest.approx(expected["losses"], abs=1e-3)


def test_its_config_runs_again(expected):
    gptcli.train(config="run/config.yaml", out="again")
    assert losses("again") == pytest.approx(expected["losses"], abs=0.02)


if __name__ == "__main__":
    write_sample()
