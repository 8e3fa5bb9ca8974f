"""Format version 3: runs of a reward and of a classifier, stopped halfway, and two quantised models.

    python -m tests.formats.test_version_3

writes the sample again. That is only for a version that has not been released.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest

import gptcli
from gptcli.checkpoint.format import read_manifest, save_checkpoint
from gptcli.checkpoint.locating import load_model
from gptcli.quantization.quantize import quantize_checkpoint
from gptcli.quantization.repacking import repack
from gptcli.tokenizer.learning import byte_tokenizer
from tests.formats.test_version_1 import losses
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import interrupted, labelled_rows, low, records_file, signal_at

SAMPLE = Path(__file__).parent / "version_3"
SHAPE = {"width": 8, "mlp_width": 8, "heads": 2, "kv_heads": 1, "head_dim": 4, "tied_head": True}
MODELS = ("base", "int4", "repacked", "reward/checkpoints/step-000004", "classifier")
EXACT = {"from": "base", "precision": "fp32", "device": "cpu"}


def logprobs(model):
    loaded = gptcli.load(model, device="cpu", engine="torch")  # the kernels round in each CPU's own way
    if model == "classifier":
        return list(loaded.classify("The miller crosses river")[0].probabilities.values())
    options = {"max_tokens": 8, "ignore_eos": True, "repetition_penalty": 100}  # so that the tokens vary
    return loaded.generate("The", temperature=0, **options)[0].logprobs


def resumed(run):
    summary = gptcli.train(resume=run, **{"reward": low} if run == "reward" else {})
    return [summary.val_reward if run == "reward" else summary.val_loss, *losses(run)]


def write_sample():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        base = tiny_checkpoint("lfm2", byte_tokenizer(), **SHAPE)
        base.generate = {"top_k": 50}
        save_checkpoint(Path("base"), base)
        hybrid = tiny_checkpoint("qwen3_5", byte_tokenizer(), **SHAPE)
        save_checkpoint(Path("int4"), quantize_checkpoint(hybrid, "int4"))
        from_gguf = load_model("base")
        from_gguf.weights.block_types = {name: ["Q4_K"] for name in from_gguf.weights}
        save_checkpoint(Path("repacked"), repack(from_gguf))

        prompts = records_file(({"prompt": f"{n}?"} for n in range(20)), "prompts.jsonl")
        replies = {"batch_size": 1, "group_size": 4, "max_tokens": 2, "steps": 6, "lora": 2}
        interrupted("reward", prompts, 4, model={"dropout": 0.0}, reward=low, **replies | EXACT)
        rows = {"path": records_file(labelled_rows()[:60], "rows.jsonl"), "label_field": "who"}
        config = {"data": rows, "model": {"layers": 2, "dropout": 0.0}, "train": {"steps": 8} | EXACT}
        with pytest.raises(gptcli.Interrupted):
            gptcli.train(config=config, out="classifier", on_event=signal_at(4))

        shutil.rmtree(SAMPLE, ignore_errors=True)
        shutil.copytree(".", SAMPLE, ignore=shutil.ignore_patterns(".lock"))
        expected = {model: logprobs(model) for model in MODELS}
        expected |= {f"resumed {run}": resumed(run) for run in ("reward", "classifier")}
        (SAMPLE / "expected.json").write_text(json.dumps(expected) + "\n")


@pytest.fixture
def expected():
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("model", MODELS)
def test_each_model_predicts_what_it_did(expected, model):
    assert logprobs(model) == pytest.approx(expected[model], abs=1e-4)


@pytest.mark.parametrize("run", ["reward", "classifier"])
def test_each_run_resumes(expected, run):
    assert resumed(run) == pytest.approx(expected[f"resumed {run}"], abs=1e-3)


def test_the_sample_has_what_is_new_in_this_version(expected):
    manifest = read_manifest(Path("base"))
    assert (manifest.format_version, manifest.generate) == (3, {"top_k": 50})
    assert "embedding.scale_roots" in load_model("int4").weights
    assert "embedding.midpoints" in load_model("repacked").weights


if __name__ == "__main__":
    write_sample()
