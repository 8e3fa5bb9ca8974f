import subprocess
import sys

import numpy as np
import pytest
import torch

from gptcli.engines import select
from gptcli.engines.base import Feed
from gptcli.errors import InputError
from gptcli.quantization.quantize import quantize_checkpoint
from gptcli.quantization.quantized_cache import quantize_once
from tests.support import ROOT, tiny_checkpoint

ENGINES = ["torch", "native"] if select.native_is_built() else ["torch"]


def opened(checkpoint=None, device="cpu", **options):
    return select.open_engine(
        checkpoint or tiny_checkpoint(), device=torch.device(device), threads=1, **options
    )


def logits(engine):
    cache = engine.new_cache(1, 8)
    engine.forward(cache, [Feed(0, 0, [5, 6, 7], 0)])
    return engine.forward(cache, [Feed(0, 3, [8])])


def test_auto_prefers_the_native_engine_on_a_cpu():
    assert opened().name == ENGINES[-1]
    assert opened(engine="torch").name == "torch"


def test_the_native_engine_is_for_the_cpu_alone():
    assert opened(device="meta").name == "torch"
    with pytest.raises(InputError, match="runs on the CPU"):
        opened(engine="native", device="meta")


def test_without_the_extension_torch_runs_and_says_so_once():
    script = """
import sys
sys.modules["gptcli.kernels._inference"] = None  # so that importing it fails
from tests.engines.test_select import opened
print(opened().name, opened().name)
opened(engine="native")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "torch torch\n"
    assert done.stderr.count("so the slower torch engine runs") == 1
    assert "InputError: This install has no native engine" in done.stderr


@pytest.mark.parametrize("engine", ENGINES)
def test_a_stored_model_needs_no_flag_and_refuses_another(engine):
    stored = quantize_checkpoint(tiny_checkpoint(), "int4")
    assert quantize_once(stored, "int4", threads=1) is stored
    assert not np.array_equal(logits(opened(stored, engine=engine)), logits(opened(engine=engine)))
    with pytest.raises(InputError, match="stored as int4"):
        quantize_once(stored, "int8", threads=1)
