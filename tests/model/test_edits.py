"""The hashes of the model's source. tests/engines/test_edited_model.py runs edited models."""

import subprocess
import sys

import torch.nn.functional as F

from gptcli.model import edits
from tests.support import edit_model, tiny_model


def test_an_unedited_model_needs_no_torch_no_probe_and_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTCLI_CACHE", str(tmp_path / "cache"))
    script = f"""
import sys
from gptcli.model.architecture import Architecture
from gptcli.model import edits
edits._STOCK = edits.fingerprints()  # whatever the files in this clone are
arch = {tiny_model().arch!r}
print(edits.find_edit(arch), edits.passes_probe("test", arch, None), "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "None True False\n"
    assert not (tmp_path / "cache").exists()


def test_the_verdict_of_a_probe_is_kept_for_each_check(monkeypatch):
    arch = tiny_model().arch
    edit_model(monkeypatch, F, "silu", F.relu)
    for check, verdict in (("one", False), ("another", True)):
        assert edits.passes_probe(check, arch, lambda probe, verdict=verdict: verdict) is verdict
        assert edits.passes_probe(check, arch, None) is verdict


def test_stored_edits_are_compared_with_this_code(monkeypatch):
    before = edits.current_edits()
    edit_model(monkeypatch, F, "silu", F.relu)
    stored = edits.current_edits()
    assert "layers.py" in stored and edits.differs_from(stored) is None
    assert "this is edited model code (" in edits.differs_from(before)
    # Earlier releases stored these too.
    for former in ({"attention.py": "0123456789abcdef"}, {"MLP.forward is replaced": ""}):
        assert next(iter(former)) in edits.differs_from(stored | former)
