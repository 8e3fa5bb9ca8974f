"""Tests that run on the CPU everywhere, and again on a GPU where there is one."""

import pytest
import torch

NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]

on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
on_cpu_and_cuda = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
