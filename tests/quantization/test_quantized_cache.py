"""A model is quantised once, and what is kept is used only for that same model."""

import errno
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import gptcli
from gptcli.checkpoint.format import WEIGHTS
from gptcli.checkpoint.locating import load_model
from gptcli.export.huggingface import export_huggingface
from gptcli.model import edits
from gptcli.quantization import calibration, quantize
from gptcli.quantization.quantized_cache import quantize_once
from gptcli.storage.cache import LIMITS, cache_folder
from tests.faults.failing_disk import FailingDisk
from tests.rigged import saved
from tests.support import ROOT, RUN_THE_COPY, edit_model, prose, tiny_checkpoint
from tests.training.tiny_runs import interrupted


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The source of each model that is really quantised."""
    sources, original = [], quantize.quantize_checkpoint

    def counted(checkpoint, *rest):
        sources.append(checkpoint.source)
        return original(checkpoint, *rest)

    monkeypatch.setattr(quantize, "quantize_checkpoint", counted)
    return sources


def once(name="model", kind="int8", *rest, **options):
    return quantize_once(load_model(name), kind, 1, *rest, **options).weights


def kept():
    return sorted((cache_folder() / "quantized").glob(f"*/{WEIGHTS}"))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_key_is_the_content_and_not_the_name(made):
    first = once(saved())
    assert_same(once(str(shutil.copytree("model", "copy"))), first)
    shutil.rmtree("model")
    once(saved(tiny_checkpoint(seed=1)))
    assert made == ["model", "model"]


def test_a_hugging_face_folder_is_keyed_by_its_weights_and_its_config(made):
    export_huggingface(tiny_checkpoint("llama"), Path("model"))
    assert_same(once(), once())
    config = Path("model/config.json")
    config.write_text(config.read_text().replace("1e-05", "0.01"))
    once()
    tensors = {name: 2 * w for name, w in safetensors.torch.load_file(f"model/{WEIGHTS}").items()}
    safetensors.torch.save_file(tensors, f"model/{WEIGHTS}")
    once()
    assert len(made) == 3


def test_adapters_are_part_of_the_key(made):
    saved()
    interrupted(lora=2, **{"from": "model"})
    names = ["model", "run/checkpoints/step-000004", "run/checkpoints/step-000005"]
    for name in names + names:
        once(name)
    assert made == names


def test_so_are_the_format_and_the_calibration_text(made):
    saved(tiny_checkpoint(layers=1, context=8))
    for seed in (0, 0, 1):
        Path("a.txt").write_text(prose(40, seed))
        once("model", "int4", "a.txt")
    once()
    assert len(made) == len(kept()) == 3


def test_so_is_the_code_of_the_quantiser():
    once(saved())
    shutil.copytree(ROOT / "gptcli", "edited/gptcli")
    with Path("edited/gptcli/quantization/quantize.py").open("a") as file:
        file.write("raise RuntimeError('the edit ran')")
    command = [sys.executable, "-c", RUN_THE_COPY, "generate", "-m", "../model", "--quantize", "int8"]
    assert b"the edit ran" in subprocess.run(command, cwd="edited", capture_output=True).stderr


def test_an_edited_module_neither_reads_nor_fills_the_cache(made, monkeypatch):
    once(saved())
    edit_model(monkeypatch, F, "silu", F.relu)
    once(), once()
    assert (len(made), len(kept())) == (3, 1)


def test_nor_does_a_model_whose_mixer_is_edited(made, monkeypatch):
    once(saved(tiny_checkpoint("lfm2")))
    monkeypatch.setattr(edits, "_edited_files", {"mixers/short_conv.py"})
    once(), once()
    assert (len(made), len(kept())) == (3, 1)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_an_edited_module_is_calibrated_in_float32(monkeypatch, kind):
    seen, name = set(), saved()
    monkeypatch.setattr(calibration, "_has_bf16", lambda: True)
    edit_model(monkeypatch, F, "silu", lambda x: seen.add(x.dtype) or F.relu(x))
    once(name, kind)
    assert seen == {torch.float32}


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_entry_is_made_again(damage, made):
    first = {name: tensor.clone() for name, tensor in once(saved()).items()}  # which map the file
    kept()[0].write_bytes(damage(kept()[0].read_bytes()))
    assert_same(once(), first)
    assert_same(once(), first)
    assert len(made) == 2


def test_the_entries_used_longest_ago_make_room(made, caplog, monkeypatch):
    names = [saved(tiny_checkpoint(seed=seed), name) for seed, name in enumerate("abc")]
    once("a")
    monkeypatch.setitem(
        LIMITS, "quantized", LIMITS["quantized"]._replace(size=2.5 * kept()[0].stat().st_size)
    )
    for name in "bacac":
        time.sleep(0.02)  # a tick of the file system's clock
        once(name)
    assert made == names and len(kept()) == 2
    once(saved(tiny_checkpoint(layers=12), "large"))
    assert made == [*names, "large"] and len(kept()) == 2 and "too large for the cache" in caplog.text


def test_old_entries_and_abandoned_writes_are_removed():
    once(saved())
    (old,) = kept()
    abandoned = old.parent.with_name(f"{'0' * 64}.0123abcd.partial")
    abandoned.mkdir()
    for folder in (old.parent, abandoned):
        os.utime(folder, (0, 0))
    once(saved(tiny_checkpoint(seed=1), "other"))
    assert list(abandoned.parent.iterdir()) == [kept()[0].parent] != [old.parent]


def test_of_two_at_once_one_quantises_and_the_other_waits(made):
    saved()
    with ThreadPoolExecutor(2) as pool:
        assert_same(*pool.map(once, ["model", "model"]))
    assert len(made) == len(kept()) == 1


@pytest.mark.parametrize("fault", ["full", "read-only", "not a folder"])
def test_a_cache_that_cannot_be_written_costs_a_warning(fault, cli, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = ["generate", "The", "-m", saved(), "--quantize", "int8", "--seed", 1, "--max-tokens", 9]
    with monkeypatch.context() as patch:
        if fault == "full":
            patch.setattr(os, "fsync", full)
        elif fault == "read-only":
            FailingDisk(patch, cache_folder(), errno.EROFS, failing_from=0)
        else:
            patch.setenv("GPTCLI_CACHE", f"model/{WEIGHTS}")
        failed = cli(*command)
    assert failed.status == 0 and "will be quantised again at each start" in failed.err
    assert {"full": "No space left", "read-only": "Read-only file system"}.get(fault, "written") in failed.err
    assert not list(cache_folder().glob("quantized/*"))
    assert cli(*command).out == cli(*command).out == failed.out


def test_a_change_to_the_module_does_not_reach_the_cache():
    def loss():
        return gptcli.load("model", quantize="int8").evaluate("a.txt").loss

    Path("a.txt").write_text(prose(12))
    saved()
    first = loss()
    gptcli.load("model", quantize="int8").module.norm.weight.data.zero_()
    assert loss() == first
