"""Weights that NumPy and torch share, and the checksums that are remembered for their files."""

import hashlib
import json
import os
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from gptcli import InputError
from gptcli.checkpoint.adapters import weights_sha256
from gptcli.checkpoint.format import WEIGHTS
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.weights import as_float32, entries, load_tensors
from gptcli.storage import checksums
from gptcli.storage.cache import cache_folder
from tests.rigged import saved
from tests.support import tiny_checkpoint

TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.uint8, torch.int64, torch.bool]


def test_every_type_and_shape_is_read_as_the_library_reads_it():
    numbers = 10 * torch.rand(6, generator=torch.Generator().manual_seed(0))
    shaped = {"matrix": numbers.view(2, 3), "scalar": numbers[0], "empty": numbers[:0].view(0, 4)}
    tensors = {f"{name} {t}": x.to(t, copy=True) for name, x in shaped.items() for t in TYPES}
    safetensors.torch.save_file(tensors, "all.safetensors")
    for mapped in (True, False):
        weights = load_tensors(Path("all.safetensors"), mapped=mapped)
        assert weights_sha256(weights) == weights_sha256(tensors)
        for name, array in entries(weights).items():
            assert as_float32(array).tolist() == tensors[name].float().tolist()
        torch.testing.assert_close(weights, tensors, rtol=0, atol=0)


def test_floats_at_odd_addresses_are_read():
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode().ljust(81)
    Path("odd").write_bytes(len(header).to_bytes(8, "little") + header + torch.ones(2).numpy().tobytes())
    tensor = load_tensors(Path("odd"))["x"]
    assert tensor.tolist() == [1, 1] and tensor.data_ptr() % 4 == 0


def test_a_change_to_a_tensor_reaches_the_array_and_not_the_file():
    weights = load_model(saved()).weights
    weights["norm.weight"][3] = 77
    assert entries(weights)["norm.weight"][3] == 77 != load_model("model").weights["norm.weight"][3]


@pytest.fixture
def large(monkeypatch):
    """The weights of a model that are large enough to be remembered, and a list of their hashings."""
    path = Path(saved(tiny_checkpoint(vocab_size=checksums.SMALLEST_REMEMBERED // 256)), WEIGHTS)
    time.sleep(0.06 if path.stat().st_mtime_ns % 10**9 else 2.1)  # past the tick of the file's clock
    hashed, file_digest = [], hashlib.file_digest

    def counted(file, kind):
        hashed.extend([file.name] * file.name.endswith(WEIGHTS))
        return file_digest(file, kind)

    monkeypatch.setattr(hashlib, "file_digest", counted)
    return path, hashed


def test_an_unchanged_file_is_hashed_once_a_week(large):
    _, hashed = large
    load_model("model"), load_model("model")
    assert len(hashed) == 1
    (record,) = (cache_folder() / "checksums").iterdir()
    os.utime(record, (0, time.time() - 7 * 86400 - 1))
    load_model("model"), load_model("model")
    assert len(hashed) == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows has no change time")
def test_a_byte_flipped_in_place_is_refused_even_with_the_old_time(large):
    path, _ = large
    load_model("model")
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes([path.read_bytes()[before.st_size // 2] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for pause in (0, 0.06):
        time.sleep(pause)
        with pytest.raises(InputError, match="truncated or altered"):
            load_model("model")


def test_a_broken_record_or_cache_only_costs_the_hashing(large, monkeypatch):
    _, hashed = large
    load_model("model")
    (record,) = (cache_folder() / "checksums").iterdir()
    record.write_bytes(record.read_bytes()[:20] + b"\xff")
    load_model("model")
    monkeypatch.setenv("GPTCLI_CACHE", str(record))  # a file, in which nothing can be made
    load_model("model")
    assert len(hashed) == 3
