"""Every test gets a folder and a cache of its own, and may run commands without starting a process."""

import importlib.util
import io
import json
import random
import secrets
import sys
from dataclasses import dataclass

import pytest
import torch
from huggingface_hub import constants

from gptcli.cli.main import run

_HAS_GPU = torch.cuda.is_available()  # asked now, as CUDA reads its variables only once


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPTCLI_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / tmp_path.name))
    monkeypatch.delenv("GPTCLI_DEBUG", raising=False)
    if not request.node.get_closest_marker("slow"):  # PEFT, for one, asks the Hub even about local folders
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if _HAS_GPU and not request.node.get_closest_marker("cuda"):  # or `auto` would take it
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # Tiny models gain nothing from threads, and on a busy machine they lose a lot.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    torch.manual_seed(0)  # or weights that a test draws would differ from run to run
    monkeypatch.setattr(secrets, "randbelow", random.Random(0).randrange)  # and so would unseeded samples


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json_lines(self):
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]

    @property
    def json(self):
        assert self.out, f"nothing on stdout; status {self.status}, stderr: {self.err}"
        return self.json_lines[-1]


@pytest.fixture
def cli(capsys, monkeypatch):
    def command(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Finished(status, *capsys.readouterr())

    return command


@pytest.fixture(params=["torch", "native", pytest.param("cuda", marks=pytest.mark.cuda)])
def placement(request):
    """The `engine` and `device` of each way to run a model."""
    if request.param == "native":
        pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")
    if request.param == "cuda":
        return {"engine": "torch", "device": "cuda"}
    return {"engine": request.param, "device": "cpu"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def recordings(monkeypatch, caplog):
    """The work that is recorded as CUDA graphs. Elsewhere than on a GPU, a stand-in replays it."""
    from gptcli.engines.cuda_graphs import Graphs

    recorded, real = [], Graphs.record

    def record(graphs, work):
        recorded.append(work)
        if graphs._device.type == "cuda":
            return real(graphs, work)
        first = []

        def replay():  # like a graph, it writes every result to the same tensor
            first.append(work())
            return first[0].copy_(first.pop()) if len(first) > 1 else first[0]

        return replay

    monkeypatch.setattr(Graphs, "record", record)
    yield recorded
    assert not [record for record in caplog.get_records("call") if "captured" in record.message]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not _HAS_GPU:
        pytest.skip("there is no GPU")


def pytest_addoption(parser):
    parser.addoption("--rehearse-cuda", action="store_true", help="only the CPU cases of the GPU's tests")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--rehearse-cuda"):
        for_gpu = {item.function for item in items if item.get_closest_marker("cuda")}
        items[:] = [
            item for item in items if item.function in for_gpu and not item.get_closest_marker("cuda")
        ]


class ModuleOfOptionalPackages(pytest.Module):
    """A GPU host may have only the required packages, and one failed import would stop all of its tests."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = getattr(error.__cause__, "name", None)
            if missing in ("fastapi", "httpx", "hypothesis") and not importlib.util.find_spec(missing):
                pytest.skip(f"{missing} is not installed")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return ModuleOfOptionalPackages.from_parent(parent, path=module_path)
