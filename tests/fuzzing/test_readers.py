"""The fuzzing targets on seeded input, and what fuzzing has found. scripts/checks/fuzz.py finds more."""

import os
import random
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gptcli import InputError
from gptcli.checkpoint import reading
from gptcli.checkpoint.locating import load_model
from tests.fuzzing import checkpoint, config, huggingface

TARGETS = pytest.mark.parametrize("target", [config, checkpoint, huggingface], ids=lambda t: t.__name__)
SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
STEP = "checkpoints/step-000004"


def read(target, data):
    with TemporaryDirectory(dir=".") as folder:
        target.read(data, Path(folder))


@pytest.mark.parametrize("target", [checkpoint, huggingface], ids=lambda t: t.__name__)
def test_the_seeds_are_models_that_run(target):
    """Otherwise every change to one would be refused for the same reason."""
    for seed in target.SEEDS:
        read(target, seed)


@TARGETS
@SEEDED
@given(seed=st.integers())
def test_a_changed_value_gives_a_result_or_a_clear_error(target, seed):
    rng = random.Random(seed)
    with suppress(InputError):
        read(target, target.mutate(rng.choice(target.SEEDS), rng))


@TARGETS
@SEEDED
@given(data=st.data(), inserted=st.binary(max_size=4), removed=st.integers(0, 4))
def test_changed_bytes_give_a_result_or_a_clear_error(target, data, inserted, removed):
    seed = target.SEEDS[data.draw(st.integers(0, len(target.SEEDS) - 1))]
    at = data.draw(st.integers(1, len(seed)))
    with suppress(InputError):
        read(target, seed[:at] + inserted + seed[at + removed :])


@pytest.mark.parametrize(
    ("sample", "name", "changes", "message"),
    [
        ("run", f"{STEP}/checkpoint.json", {"architecture__rope_theta": 0}, "rope_theta is out of range"),
        ("run", f"{STEP}/checkpoint.json", {"architecture__rope_theta": 1}, "other than 1"),
        ("run", f"{STEP}/checkpoint.json", {"architecture__head_dim": 2**32}, "head_dim is out of range"),
        ("run", f"{STEP}/checkpoint.json", {"architecture__rope_scaling__original_context": 0}, "original"),
        ("run", f"{STEP}/vocabulary.json", {"pattern": ""}, "tokenizer"),
        ("gpt2", "checkpoint.json", {"architecture__vocab_size": 10**30}, "vocab_size is out of range"),
    ],
)
def test_findings_in_checkpoints(sample, name, changes, message):
    with pytest.raises(InputError, match=message):
        read(checkpoint, checkpoint.FOLDERS.edited(sample, name, **changes))


@pytest.mark.parametrize(
    ("sample", "name", "changes", "message"),
    [
        ("gpt2", "vocab.json", {"a": 2**31}, "vocab.json has an id"),
    ],
)
def test_findings_in_hugging_face_folders(sample, name, changes, message):
    with pytest.raises(InputError, match=message):
        read(huggingface, huggingface.FOLDERS.edited(sample, name, **changes))


def test_a_split_pattern_that_backtracks_without_end():
    pattern = {"pre_tokenizer__pretokenizers__0__pattern": {"Regex": r"(a*)*\1b[^x]c"}}
    huggingface.FOLDERS.write(huggingface.FOLDERS.edited("qwen", "tokenizer.json", **pattern), Path("model"))
    tokenizer = load_model("model").tokenizer
    with pytest.raises(InputError, match="tokenizer fails on this text"):
        tokenizer.encode("a" * 60 + "b.d c")


def test_an_anchor_that_is_used_twice_prints_nothing(recwarn):
    read(config, b"train:\n  lr: &a 1\n  steps: &a 2\n")
    assert not recwarn


def test_json_that_is_nested_without_end():
    Path("config.json").write_text('{"a":' * 100_000 + "1" + "}" * 100_000)
    with pytest.raises(InputError, match=r"config\.json is damaged"):
        reading.read_json(Path("config.json"))


def test_the_limit_on_size():
    huggingface.FOLDERS.write(huggingface.SEEDS[0], Path("model"))
    os.truncate("model/config.json", reading.LARGEST_FILE + 1)
    with pytest.raises(InputError, match="may have up to 128 MiB"):
        load_model("model")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no named pipes in folders")
@pytest.mark.parametrize("name", ["checkpoint.json", "vocabulary.json", "model.safetensors"])
def test_a_pipe_is_not_waited_for(name):
    checkpoint.FOLDERS.write(checkpoint.SEEDS[0], Path("run"))
    Path("run", STEP, name).unlink()
    os.mkfifo(Path("run", STEP, name))
    with pytest.raises(InputError, match="not a regular file"):
        load_model("run")
