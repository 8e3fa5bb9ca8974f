"""Tests that run on the CPU everywhere, and again on a GPU where there is one."""

import pytest

_CUDA = pytest.param("cuda", marks=pytest.mark.cuda)

on_cuda = pytest.mark.parametrize("device", [_CUDA])
on_cpu_and_cuda = pytest.mark.parametrize("device", ["cpu", _CUDA])
