"""What gptcli 0.1.0 stored under defaults that have changed since: three unfinished runs, and two models.

The base adds BOS, never learned its template's end token, and drops the reasoning of earlier turns. The data
has long examples, shared prompts, fields that were not read, and control tokens that were read as text.
The samples and their figures were written by that version, and must stay.
"""

import json
import shutil
from pathlib import Path

import pytest

import gptcli
from tests.formats.test_version_1 import losses
from tests.training.tiny_runs import signal_at


@pytest.fixture
def expected():
    shutil.copytree(Path(__file__).parent / "version_2_defaults", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("model", ["lora", "dpo", "text", "finished", "int8"])
def test_each_model_writes_what_it_wrote(expected, model):
    options = {"max_tokens": 12, "ignore_eos": True, "repetition_penalty": 100, "chat": False}
    engine = {"engine": "torch"} if model == "int8" else {}  # the kernels round in each CPU's own way
    sample = gptcli.load(model, device="cpu", **engine).generate("The", temperature=0, **options)[0]
    assert sample.token_ids == expected[model]["token_ids"]
    assert sample.logprobs == pytest.approx(expected[model]["logprobs"], abs=1e-4)


@pytest.mark.parametrize("run", ["lora", "dpo", "text"])
def test_each_run_resumes_as_it_began_also_a_second_time(expected, run):
    with pytest.raises(gptcli.Interrupted):
        gptcli.train(resume=run, on_event=signal_at(7))
    summary = gptcli.train(resume=run)
    assert losses(run) == pytest.approx(expected[run]["losses"], abs=1e-3)
    assert summary.val_loss == pytest.approx(expected[run]["val_loss"], abs=1e-3)
