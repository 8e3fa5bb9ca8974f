import os

import pytest
import torch

from gptcli import InputError, RunError, runtime


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """16 cores, and control groups that are files in the working directory."""
    monkeypatch.setattr(runtime, "_CGROUP", tmp_path)
    monkeypatch.setattr(runtime.psutil, "cpu_count", lambda logical: 16)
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
    assert runtime.default_threads() == expected


@pytest.mark.parametrize(("variable", "expected"), [("2", 2), ("64", 3), ("0", 3), ("many", 3)])
def test_threads_respect_affinity_and_the_environment(machine, monkeypatch, variable, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 4, 5})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert runtime.default_threads() == expected


def test_memory_respects_a_containers_limit(machine):
    (machine / "memory.max").write_text("1000000\n")
    assert runtime.total_memory(torch.device("cpu")) == 1_000_000


def test_auto_takes_a_gpu_if_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert runtime.pick_device("auto") == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert runtime.pick_device("auto") == runtime.pick_device("cuda") == torch.device("cuda:0")
    with pytest.raises(InputError, match="Available: cuda:0, cuda:1, cpu"):
        runtime.pick_device("cuda:2")


def test_running_out_of_memory_gets_advice_and_other_errors_pass(device):
    with (
        pytest.raises(RunError, match=r"Out of memory\. Use less"),
        runtime.out_of_memory_advice("Use less."),
    ):
        torch.empty(1 << 58, device=device)
    with pytest.raises(RuntimeError, match="negative"), runtime.out_of_memory_advice("Use less."):
        torch.empty(-1)
