"""A run or an export finds its base after a move, and no export says where the user keeps it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import gptcli
from gptcli import InputError
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.without_weights import load_without_weights
from gptcli.export.huggingface import export_huggingface
from gptcli.export.peft import export_peft
from tests.pretrained import our_logits, some_ids
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import interrupted, same_weights, train

BASE, RUN = "old/models/base", "old/runs/tuned"


def make_base(folder=BASE, seed=0):
    export_huggingface(tiny_checkpoint("llama", seed=seed), Path(folder))
    return {"from": str(folder), "lora": 2}


def logits(name):
    model = load_model(str(name))
    return our_logits(model, some_ids(model, 16))


def named_base(adapter):
    return json.loads(Path(adapter, "adapter_config.json").read_text())["base_model_name_or_path"]


def test_runs_that_moved_with_their_base_load_and_resume():
    settings = make_base()
    train("whole", **settings)
    interrupted(RUN, **settings)
    interrupted("old/second", **settings | {"from": RUN})
    before = logits("old/second")
    shutil.move("old", "far/new")
    assert torch.equal(logits("far/new/second"), before)
    shutil.copy("text.txt", "far")
    gptcli.train(resume="far/new/runs/tuned")
    assert same_weights("whole", "far/new/runs/tuned")


def test_a_run_that_moved_alone_loads_and_resumes():
    settings = make_base()
    train("whole", **settings)
    interrupted(RUN, **settings)
    before = logits(RUN)
    shutil.move(RUN, "alone")
    assert torch.equal(logits("alone"), before)
    gptcli.train(resume="alone")
    assert same_weights("whole", "alone")


def test_only_the_hash_decides_which_folder_is_the_base():
    interrupted(RUN, **make_base())
    before = logits(RUN)
    shutil.move("old", "new")
    make_base(seed=1)  # where it was
    make_base("new/runs/base", seed=2)  # nearer to the run than the right one
    assert torch.equal(logits("new/runs/tuned"), before)
    shutil.rmtree("new/models")
    with pytest.raises(InputError, match="base has changed since"):
        load_model("new/runs/tuned")


@pytest.mark.parametrize("kind", ["hf", "peft", "gguf", "ollama", "gptcli"])
def test_no_export_holds_an_absolute_path(cli, tmp_path, kind):
    train(RUN, **make_base(tmp_path / BASE))
    assert cli("export", "-m", tmp_path / RUN, "--format", kind, "--out", tmp_path / "out/it").status == 0
    written = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert written and not any(tmp_path.name.encode() in data for data in written)


def test_an_export_follows_a_base_that_moved_and_loads_from_anywhere(monkeypatch, tmp_path):
    train(RUN, **make_base())
    before = logits(RUN)
    shutil.move("old", "new")
    monkeypatch.chdir("new")
    export_peft(load_model("runs/tuned"), Path("shared/adapter"))
    assert named_base("shared/adapter") == "./models/base"
    monkeypatch.chdir(tmp_path)
    shutil.move("new", "third")
    torch.testing.assert_close(logits("third/shared/adapter"), before, atol=1e-4, rtol=0)
    assert load_without_weights("third/shared/adapter").context == 32


def test_a_base_far_away_is_named_by_its_folder_alone_and_still_found(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "alice"))
    train(RUN, **make_base("alice/secret/base"))
    export_peft(load_model(RUN), Path("adapter"))
    assert named_base("adapter") == "./base"
    torch.testing.assert_close(logits("adapter"), logits(RUN), atol=1e-4, rtol=0)


def test_a_base_in_the_hubs_cache_is_named_by_its_id():
    train(RUN, **make_base("hub/models--them--small-1/snapshots/abc"))
    export_peft(load_model(RUN), Path("adapter"))
    assert named_base("adapter") == "them/small-1"
    assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == "abc"
