"""The engine and precision that `auto` takes on each kind of CPU, for a new run and a resumed one."""

from types import SimpleNamespace

import pytest
import torch

from gptcli import runtime
from gptcli.kernels import training as kernels
from gptcli.training.backends import timing
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import with_engine
from tests.support import tiny_model

# The narrow formats of each instruction set, and the times that differ from 1. The times are made up.
BF16, AVX512 = {"avx512_vnni": ["bf16"], "avx2": ["int16"]}, {"avx512": [], "avx2": ["int16"]}
CPUS = {
    "avx2": ({"avx2": ["int16"]}, {"native int16": 0.6, "torch fp32": 2}),
    "bf16": (BF16, {"native bf16": 0.6, "torch bf16": 1.2, "torch fp32": 2}),
    "both": ({"avx512_vnni": ["int16", "bf16"], "avx2": ["int16"]}, {}),
    "slow bf16": (BF16, {"native bf16": 1.6}),
    "amx": (BF16, {"torch bf16": 0.3}),
    "avx512": (AVX512, {"native int16": 0.8, "torch fp32": 0.8}),
    "fast int16": (AVX512, {"native int16": 0.6}),
    "accelerate": ({"baseline": []}, {"torch fp32": 0.3}),
}


@pytest.fixture
def choose(monkeypatch):
    def on(cpu, engine="auto", precision="auto", width=512, began_with=None, **execution):
        sets, seconds = CPUS[cpu]
        extension = SimpleNamespace(formats=lambda name: ["fp32", *sets[name], "int8"])
        monkeypatch.setattr(kernels, "extension", lambda: extension)
        monkeypatch.setattr(kernels, "instruction_sets", lambda: list(sets))
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": cpu == "amx"})
        monkeypatch.setattr(runtime, "has_bf16", lambda device: sets is BF16)
        monkeypatch.setattr(
            timing, "pass_seconds", lambda timed, width: {each: seconds.get(str(each), 1) for each in timed}
        )
        arch, began_with = tiny_model(width=width).arch, began_with and tuple(began_with.split())
        found = with_engine(Execution(**execution), engine, precision, arch, began_with=began_with)
        return f"{found.engine} {found.precision}"

    return on


@pytest.mark.parametrize(
    ("cpu", "request_", "expected"),
    [
        ("avx2", {}, "native int16"),
        ("avx2", {"width": 32}, "native fp32"),
        ("bf16", {}, "native bf16"),
        ("both", {}, "native int16"),
        ("both", {"width": 256}, "native bf16"),
        ("slow bf16", {"precision": "bf16", "engine": "native"}, "native bf16"),
        ("slow bf16", {}, "native fp32"),
        ("avx512", {}, "native fp32"),  # the others are faster, but within the margin
        ("fast int16", {}, "native int16"),
        ("amx", {}, "torch bf16"),
        ("amx", {"precision": "bf16"}, "torch bf16"),
        ("amx", {"precision": "fp32"}, "native fp32"),
        ("amx", {"precision": "int16"}, "native int16"),
        ("amx", {"engine": "native"}, "native fp32"),
        ("amx", {"quantize": "int8"}, "native fp32"),
        ("accelerate", {}, "torch fp32"),
    ],
)
def test_auto_switches_only_on_a_wide_margin_and_within_the_request(cpu, request_, expected, choose, caplog):
    assert choose(cpu, **request_) == expected
    assert not caplog.messages


@pytest.mark.parametrize(
    ("cpu", "request_", "began_with", "expected", "is_told"),
    [
        ("bf16", {}, "native int16", "native int16", False),
        ("avx2", {}, "native fp32", "native fp32", False),
        ("amx", {}, "native fp32", "native fp32", False),
        ("accelerate", {}, "torch fp32", "torch fp32", False),
        ("avx512", {}, "torch fp32", "torch fp32", False),
        ("bf16", {}, "torch bf16", "native bf16", False),
        ("avx2", {}, "native bf16", "native int16", True),
        ("accelerate", {}, "native int16", "torch fp32", True),
        ("avx2", {}, "torch fp16", "native int16", True),
        ("avx2", {"precision": "fp32"}, "native int16", "native fp32", False),
        ("bf16", {"engine": "torch", "width": 64}, "torch bf16", "torch bf16", False),
        ("avx2", {"engine": "torch"}, "torch bf16", "torch fp32", True),
        ("avx2", {"engine": "torch"}, "native int16", "torch fp32", True),
    ],
)
def test_a_resumed_run_keeps_its_precision_or_says_so(
    cpu, request_, began_with, expected, is_told, choose, caplog
):
    assert choose(cpu, began_with=began_with, **request_) == expected
    assert bool(caplog.messages) == is_told
    if is_told:
        assert f"began in {began_with.split()[1]}" in caplog.text
        assert f"goes on in {expected.split()[1]}" in caplog.text
