"""The run folder: what survives a failure, what is chosen, and what is refused."""

import errno
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

import gptcli
from gptcli import InputError
from gptcli.checkpoint.format import load_checkpoint, load_trainer_state, save_checkpoint
from gptcli.checkpoint.locating import load_model
from tests.pretrained import edit_json
from tests.rigged import with_heads
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import files, interrupted, same_weights, text_file, train


def test_a_file_system_without_fsync(monkeypatch):
    def unsupported(descriptor):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", unsupported)
    assert train().steps == 10


def test_only_our_own_names_are_chosen_and_pruned():
    train("whole")
    interrupted()
    folder = Path("run/checkpoints")
    theirs = ["step-100.backup", "step-000100.backup", "step-100", "step-0000100", ".step-mine.partial"]
    for name in [*theirs, ".step-000007.partial", ".step-000008.partial"]:  # the last two: killed saves
        shutil.copytree(folder / "step-000004", folder / name)
    gptcli.train(resume="run")
    assert same_weights("whole", "run")
    assert sorted(path.name for path in folder.iterdir()) == sorted([*theirs, "step-000010"])


def test_a_moved_run_works_without_its_data():
    summary = train()
    tokens = gptcli.load("run").generate("The", seed=1, max_tokens=8)[0].token_ids
    Path("text.txt").unlink()
    Path("run").rename("elsewhere")
    model = gptcli.load("elsewhere")
    assert model.generate("The", seed=1, max_tokens=8)[0].token_ids == tokens
    assert model.evaluate().loss == summary.val_loss


def test_out_never_overwrites():
    train(steps=1)
    Path("papers").mkdir()
    Path("papers/thesis.tex").write_text("years of work")
    before = files()
    for out in ("run", "papers", "text.txt"):
        with pytest.raises(InputError, match=f"{out} .*--resume"):
            train(out)
    with pytest.raises(InputError, match="holds other files"):
        gptcli.train("text.txt", out="papers", resume_if_exists=True)
    assert files() == before


def test_default_folders_are_new_and_the_newest_is_used():
    assert [train(None, steps=1).run for _ in range(2)] == [str(Path("runs/text")), str(Path("runs/text-2"))]
    assert gptcli.load().name == str(Path("runs/text-2"))
    train(None, text_file("a [draft] é.txt"), steps=1)
    assert gptcli.load().name == str(Path("runs/a-draft-é"))


@pytest.mark.parametrize("name", ["model.safetensors", "vocabulary.json", "trainer.safetensors"])
def test_damaged_files_are_refused(name):
    interrupted(at=4)
    path = Path("run/checkpoints/step-000004", name)
    good = path.read_bytes()
    for damaged in (good[:-10], good[:-1] + bytes([good[-1] ^ 1])):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"{name} is truncated or altered"):
            gptcli.train(resume="run")
    path.unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        gptcli.train(resume="run")


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-000004/checkpoint.json"])
def test_a_newer_or_broken_record_is_refused(name):
    interrupted(at=4)
    path = Path("run", name)
    edit_json(path, format_version=99, something_new=1)
    for attempt in (lambda: load_model("run"), lambda: gptcli.train(resume="run")):
        with pytest.raises(InputError, match=r"has format version 99.*Upgrade gptcli"):
            attempt()
    for content, message in [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        ("{}", "no format_version"),
        ('{"format_version": 1}', "at "),
    ]:
        path.write_text(content)
        with pytest.raises(InputError, match=f"is damaged.*{message}"):
            load_model("run")


def test_a_missing_or_stray_tensor_is_an_error():
    checkpoint = tiny_checkpoint()
    weight = checkpoint.weights.pop("norm.weight")
    save_checkpoint(Path("missing"), checkpoint)
    checkpoint.weights |= {"norm.weight": weight, "_orig_mod.norm.weight": weight.clone()}
    save_checkpoint(Path("stray"), checkpoint)
    with pytest.raises(InputError, match=r"norm\.weight is missing"):
        load_checkpoint(Path("missing")).build_module()
    with pytest.raises(InputError, match=r"_orig_mod\.norm\.weight has no place"):
        load_checkpoint(Path("stray")).build_module()


def test_a_pickle_is_never_opened():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("opened",)

    Path("model.pt").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match=r"model\.pt is a pickle"):
        gptcli.load("model.pt")
    assert not Path("opened").exists()


def test_a_mistyped_run_is_never_looked_up_on_the_hub():
    train("runs/bard", steps=1)
    with pytest.raises(InputError, match=r"There is no folder runs/brad\."):
        load_model("runs/brad")
    with pytest.raises(InputError, match=r"Did you mean runs.bard"):
        load_model("bard")


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for mapped files in /proc")
def test_a_checkpoint_can_be_loaded_without_keeping_its_files_mapped_as_windows_needs(tmp_path):
    folder = tmp_path / "saved"
    save_checkpoint(folder, with_heads(tiny_checkpoint()), trainer_state={"moment": torch.ones(3)})
    checkpoint, state = load_checkpoint(folder, mapped=False), load_trainer_state(folder, mapped=False)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    mapped = load_checkpoint(folder, mapped=True)
    assert str(folder) in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(checkpoint.weights | checkpoint.future, mapped.weights | mapped.future)
    assert state["moment"].tolist() == [1, 1, 1]
