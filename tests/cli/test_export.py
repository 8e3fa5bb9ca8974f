import errno
import os
from pathlib import Path

import pytest

from tests.rigged import reciting, saved


@pytest.fixture
def export(cli):
    saved(reciting([*b">word", 256]))
    return lambda *arguments: cli("export", "-m", "model", *arguments)


@pytest.mark.parametrize(
    "flags",
    [["hf"], ["hf", "--dtype", "bf16"], ["gptcli", "--dtype", "f16"], ["gptcli", "--quantize", "int4"]],
)
def test_an_exported_folder_generates_alike(export, cli, flags):
    record = export("--out", "my [new] café", "--json", "--format", *flags).json
    assert "'my [new] café" in record.pop("command")
    size = sum(file.stat().st_size for file in Path("my [new] café").iterdir())
    assert record == {"model": "model", "format": flags[0], "path": "my [new] café", "bytes": size}
    assert cli("generate", ">", "-m", "my [new] café").out == ">word\n"


def test_gguf_comes_with_the_command_that_runs_it(export):
    finished = export("--format", "gguf", "--out", "a.gguf")
    assert finished.status == 0 and "-m a.gguf" in finished.out and "-c 32" in finished.out
    assert Path("a.gguf").read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("kind", ["gguf", "ollama"])
def test_a_write_that_fails_among_the_tensors_gives_the_systems_reason(export, kind):
    resource = pytest.importorskip("resource", reason="there is no limit on a file's size here")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, before[1]))  # a write then fails as on a full disk
    try:
        finished = export("--format", kind, "--out", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert finished.status == 1 and f"Could not write out: {os.strerror(errno.EFBIG)}." in finished.err
    assert list(Path().iterdir()) == [Path("model")]


@pytest.mark.parametrize("out", ["model", "taken.gguf"])
def test_an_existing_destination_is_refused_before_the_model_is_loaded(export, out):
    Path("taken.gguf").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for model in ("model", "runs/missing"):
        finished = export("--format", "gguf", "--out", out, "-m", model)
        assert finished.status == 2 and f"{out} exists already" in finished.err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["gguf", "--dtype", "f16", "--quantize", "int8"], "not both"),
        (["hf", "--quantize", "int8"], "no quantised weights"),
        (["onnx"], "onnx"),
    ],
)
def test_bad_usage_writes_nothing(export, flags, message):
    finished = export("--out", "out", "--format", *flags)
    assert finished.status == 2 and message in finished.err
    assert not Path("out").exists()
