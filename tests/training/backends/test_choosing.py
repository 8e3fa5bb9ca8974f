"""The precision of a run that resumes on another CPU."""

from types import SimpleNamespace

import pytest

from gptcli import runtime
from gptcli.kernels import training as kernels
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import with_engine
from tests.support import tiny_model

# AMD's family, and the narrow formats of each instruction set.
CPUS = {
    "zen 3": (25, {"avx2": ["int16"]}),
    "zen 5": (26, {"avx512_vnni": ["bf16"], "avx2": ["int16"]}),
    "arm": (0, {"baseline": []}),
}


@pytest.mark.parametrize(
    ("cpu", "engine", "precision", "began_with", "expected", "is_told"),
    [
        ("zen 5", "auto", "auto", None, "bf16", False),
        ("zen 5", "auto", "auto", ("native", "int16"), "int16", False),
        ("zen 3", "auto", "auto", ("native", "fp32"), "fp32", False),
        ("zen 3", "auto", "auto", ("native", "bf16"), "int16", True),
        ("arm", "auto", "auto", ("native", "int16"), "fp32", True),
        ("zen 3", "auto", "auto", ("torch", "fp16"), "int16", True),
        ("zen 3", "auto", "fp32", ("native", "int16"), "fp32", False),
        ("zen 5", "torch", "auto", ("torch", "bf16"), "bf16", False),
        ("zen 3", "torch", "auto", ("torch", "bf16"), "fp32", True),
        ("zen 3", "torch", "auto", ("native", "int16"), "fp32", True),
    ],
)
def test_a_resumed_run_keeps_its_precision_or_says_so(
    cpu, engine, precision, began_with, expected, is_told, monkeypatch, caplog
):
    family, sets = CPUS[cpu]
    extension = SimpleNamespace(amd_family=lambda: family, formats=lambda name: ["fp32", *sets[name], "int8"])
    monkeypatch.setattr(kernels, "extension", lambda: extension)
    monkeypatch.setattr(kernels, "instruction_sets", lambda: list(sets))
    monkeypatch.setattr(runtime, "has_bf16", lambda device: "avx512_vnni" in sets)
    found = with_engine(Execution(), engine, precision, tiny_model(width=64).arch, began_with=began_with)
    assert found.precision == expected
    assert bool(caplog.messages) == is_told
    if is_told:
        assert f"began in {began_with[1]}" in caplog.text and f"goes on in {expected}" in caplog.text
