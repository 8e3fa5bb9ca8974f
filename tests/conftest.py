"""Every test gets a folder and a cache of its own, and may run commands without starting a process."""

import io
import json
import sys
from dataclasses import dataclass

import pytest
import torch

from gptcli.cli.main import run


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPTCLI_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / tmp_path.name))
    monkeypatch.delenv("GPTCLI_DEBUG", raising=False)
    # Tiny models gain nothing from threads, and on a busy machine they lose a lot.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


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
