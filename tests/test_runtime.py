import ctypes
import os
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from gptcli import InputError, RunError, runtime


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """16 cores, and control groups that are files in the working directory."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    (tmp_path / "cpu").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "5000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_threads_respect_a_containers_quota(machine, files, expected):
    for name, content in files.items():
        (machine / name).write_text(content)
    assert runtime.usable_cores(cgroup=machine) == expected


def test_cores_respect_affinity(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 4, 5})
    assert runtime.usable_cores(cgroup=machine) == 3


@pytest.mark.parametrize(("variable", "limit"), [("1", 1), ("64", 64), ("0", 16), ("many", 16)])
def test_threads_respect_the_environment(machine, monkeypatch, variable, limit):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert runtime.default_threads() == min(limit, runtime.usable_cores())


def test_memory_respects_a_containers_limit(machine):
    (machine / "memory.max").write_text("1000000\n")
    assert runtime.total_memory(torch.device("cpu"), cgroup=machine) == 1_000_000


@pytest.fixture
def cards(monkeypatch):
    """Pretend GPUs. The `broken` ones fail as torch does on a card that is too old."""
    cards = SimpleNamespace(count=2, broken=(), tried=[])

    def try_device(device):
        cards.tried.append(device.index)
        if device.index in cards.broken:
            raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider passing")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards.count)
    monkeypatch.setattr(runtime, "try_device", try_device)
    return cards


@pytest.mark.parametrize(
    ("name", "gpus", "rank", "expected", "tried"),
    [
        ("auto", 0, None, "cpu", []),
        ("auto", 0, 1, "cpu", []),
        ("auto", 2, None, "cuda:0", [0]),
        ("auto", 2, 1, "cuda:1", [1]),
        ("cuda", 2, None, "cuda:0", [0]),
        ("cuda", 2, 1, "cuda:1", [1]),
        ("cuda:1", 2, None, "cuda:1", [1]),
        ("cpu", 2, None, "cpu", []),
    ],
)
def test_only_the_card_that_is_taken_is_touched(name, gpus, rank, expected, tried, cards, caplog):
    cards.count = gpus
    assert runtime.pick_device(name, local_rank=rank) == torch.device(expected)
    assert cards.tried == tried and not caplog.messages


@pytest.mark.parametrize(
    ("broken", "rank", "expected"), [((0,), None, "cuda:1"), ((0, 1), None, "cpu"), ((0,), 0, "cpu")]
)
def test_auto_passes_over_a_card_that_cannot_compute_and_says_why(broken, rank, expected, cards, caplog):
    cards.broken = broken
    device = runtime.pick_device("auto", local_rank=rank)
    assert device == torch.device(expected)
    (warning,) = caplog.messages
    assert "cuda:0: CUDA error: no kernel image is available." in warning
    assert f"Using {expected} instead" in warning and "\n" not in warning


def test_a_named_card_that_is_missing_or_cannot_compute_is_refused(cards):
    cards.broken = [0]
    with pytest.raises(InputError, match=r"cuda:0: CUDA error: no kernel image.*--device cpu"):
        runtime.pick_device("cuda")
    with pytest.raises(InputError, match="Available: cuda:0, cuda:1,"):
        runtime.pick_device("cuda:2")


@pytest.mark.parametrize(
    ("cuda", "status", "visible", "expected"),
    [
        pytest.param("13.0", 0, "0", True, id="a card"),
        pytest.param("13.0", 803, "0", True, id="a fault that torch explains"),
        pytest.param("13.0", 100, "0", False, id="a driver without a card"),
        pytest.param("13.0", None, "0", False, id="no driver"),
        pytest.param("13.0", 0, "", False, id="a hidden card"),
        pytest.param(None, 0, "0", False, id="a build for the CPU"),
    ],
)
def test_a_missing_gpu_is_noticed_without_torch(cuda, status, visible, expected, tmp_path, monkeypatch):
    def driver(name):
        if status is None:
            raise OSError(f"{name}: cannot open shared object file")
        return SimpleNamespace(cuInit=lambda flags: status)

    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "torch" / "version.py").write_text(f"cuda = {cuda!r}\nhip = None")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(ctypes, "CDLL", driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert runtime.may_have_gpu() is expected
    assert expected or runtime.pick_device_name("auto") == "cpu"


def test_mps_is_taken_only_by_name(cards, monkeypatch):
    cards.count = 0
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert runtime.pick_device("auto") == torch.device("cpu")
    assert runtime.pick_device("mps") == torch.device("mps")


def test_the_real_probe_passes_on_a_real_device(device):
    assert runtime.pick_device(device.type).type == device.type
    assert runtime.try_device(device) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a working GPU")
def test_the_real_probe_catches_a_card_that_is_only_counted(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert runtime.pick_device("auto") == torch.device("cpu")
    assert "cannot compute on cuda:0" in caplog.text


def test_running_out_of_memory_gets_advice_and_other_errors_pass(device):
    with (
        pytest.raises(RunError, match=r"Out of memory\. Use less"),
        runtime.out_of_memory_advice("Use less."),
    ):
        torch.empty(1 << 58, device=device)
    with pytest.raises(RuntimeError, match="negative"), runtime.out_of_memory_advice("Use less."):
        torch.empty(-1)
