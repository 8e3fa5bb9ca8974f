"""Choosing the engine for a checkpoint."""

from typing import Literal

import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.base import Engine
from gptcli.engines.torch_engine import TorchEngine
from gptcli.errors import InputError


def open_engine(
    checkpoint: Checkpoint,
    *,
    engine: Literal["auto", "torch", "native"] = "auto",
    quantize: Literal["int8", "int4"] | None = None,
    device: torch.device,
    threads: int,
) -> Engine:
    if engine == "native" or quantize is not None:
        raise InputError("This build has only the torch engine, in float32.")
    return TorchEngine(checkpoint.build_module().to(device))
