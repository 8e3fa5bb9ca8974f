"""What a run can ask of its device: speed, memory and number format."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from gptcli import runtime
from gptcli.config.schema import ModelConfig, TrainConfig
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.training import sizing
from gptcli.training.loss import summed_loss

_CPU_ACTIVATION_BYTES = 1 << 29  # larger micro-batches are no faster on a CPU
_CUDA_OVERHEAD_BYTES = 1 << 31  # the driver's own, and one piece of the logits
_BYTES_PER_BATCH_TOKEN = 32  # its place in the text, and its id as an input and as a target
_NARROWEST_FOR_CPU_BF16 = 512  # below it, converting costs more than the products gain


def number_format(precision: str, device: torch.device, width: int) -> torch.dtype:
    """The type of the matrix products. Weights and optimizer state are always float32."""
    if precision == "bf16" and not runtime.has_bf16(device):
        raise InputError(f"train.precision: this {device.type} device has no bf16 arithmetic. Use auto.")
    if precision == "fp16" and device.type == "cpu":
        raise InputError("train.precision: fp16 is for GPUs. Use auto.")
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        return torch.bfloat16 if runtime.has_bf16(device) else torch.float16
    return torch.bfloat16 if width >= _NARROWEST_FOR_CPU_BF16 and runtime.has_bf16(device) else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    narrow = dtype != torch.float32
    return torch.autocast(device.type, dtype if narrow else None, enabled=narrow)


def seed_device(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would seed every other device as well."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextmanager
def borrowed(device: torch.device) -> Iterator[None]:
    """Make the device the current one, and leave the caller's random state as it was."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if device.type == "cpu":
            stack.enter_context(torch.random.fork_rng([]))
        else:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def measure_flops(device: torch.device, precision: str) -> float:
    """Useful operations a second, from a few passes through a model typical of this device."""
    width, context, batch = (512, 256, 32) if device.type == "cuda" else (128, 64, 16)
    arch = sizing.architecture_of(
        sizing.size_model(ModelConfig(layers=2, width=width, context=context), 1.0, 1), vocab_size=8 * width
    )
    module = Transformer(arch)
    module.initialize(seed=0)
    module.to(device)
    tokens = torch.arange(batch * context, device=device).view(batch, context) % arch.vocab_size
    times = []
    for _ in range(3):  # the first also pays for warming up
        start = time.perf_counter()
        with autocast(device, number_format(precision, device, width)):
            loss = summed_loss(module, tokens, tokens)
        loss.backward()
        loss.item()  # waits for the device
        times.append(time.perf_counter() - start)
    share_for_passes = 0.8  # the optimizer and evaluation take the rest
    return share_for_passes * tokens.numel() * sizing.flops_per_token(arch, context) / min(times)


def fitting_micro_batch(arch: Architecture, context: int, train: TrainConfig, device: torch.device) -> int:
    """How many sequences fit at once. Refuses a model that cannot fit at all, before it is allocated."""
    tables = arch.vocab_size * (1 if arch.tied_head else 2) + arch.context * (arch.positions == "learned")
    parameters = arch.block_parameters + tables * arch.width
    # Each weight also has a gradient and up to two moments, unless it is frozen.
    fixed = 4 * parameters * (2 if train.lora else 4 + bool(train.average))
    outer_widths = 3 * arch.width + 2 * sum(arch.qkv_widths) + arch.up_width + arch.mlp_width
    fixed += 16 * (train.lora or 0) * arch.layers * outer_widths
    saved_per_layer = 8 * arch.width + 3 * sum(arch.qkv_widths) + 2 * arch.up_width + arch.mlp_width
    if train.activation_checkpointing:  # each block's input, and all of one block at a time
        per_sequence = 4 * context * (arch.layers * arch.width + 2 * saved_per_layer)
    else:
        per_sequence = 4 * context * arch.layers * saved_per_layer
    if _BYTES_PER_BATCH_TOKEN * (train.batch_size or 1) * context > runtime.total_memory(torch.device("cpu")):
        raise InputError(
            f"The ids of {train.batch_size:,} sequences do not fit in memory. Lower train.batch_size."
        )
    memory = runtime.total_memory(device)
    sequences = min(train.micro_batch_size or 1, train.batch_size or 1)
    if (needed := fixed + sequences * per_sequence) > memory:
        raise InputError(
            f"Training {parameters:,} parameters on {sequences * context:,} tokens at once needs about "
            f"{needed / 1e9:,.0f} GB of memory, and the {device.type} has {memory / 1e9:,.0f} GB. Lower "
            f"{'train.lora, ' * bool(train.lora)}model.width, model.layers, model.context or "
            "train.micro_batch_size."
        )
    room = 0.7 * (memory - fixed - _CUDA_OVERHEAD_BYTES) if device.type == "cuda" else _CPU_ACTIVATION_BYTES
    return max(int(room // per_sequence), 1)
