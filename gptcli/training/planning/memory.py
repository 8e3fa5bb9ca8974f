"""The memory that a run needs on each device, estimated before anything is allocated."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from gptcli import runtime
from gptcli.config.schema import ModelConfig, TrainConfig
from gptcli.errors import InputError
from gptcli.kernels import training as kernels
from gptcli.model.architecture import Architecture
from gptcli.model.lora import lora_parameters
from gptcli.training.backends.base import SHORT_SEQUENCE, Execution
from gptcli.training.backends.choosing import fastest_on_cpu
from gptcli.training.backends.native import NativeBackend
from gptcli.training.backends.native_model import suits_replicas
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.planning.sizing import Extras
from gptcli.training.precision import Precision

ADVICE = (
    "Lower train.micro_batch_size, or set train.activation_checkpointing=true. "
    "Failing that, lower model.context or the size of the model."
)

_CPU_ACTIVATION_BYTES = 1 << 29  # larger micro-batches are no faster on a CPU
_OVERHEAD_BYTES = {"cuda": 1 << 31, "cpu": 1 << 28}  # the driver or the libraries, and a piece of the logits
_USABLE_SHARE = 0.7  # of what the weights leave; the rest is for fragmentation and for other programs
_BYTES_PER_BATCH_TOKEN = 32  # its place in the text, and its id as an input and as a target


class Footprint(NamedTuple):
    """The memory of a run, in bytes on each device. The functions take the length of a sequence."""

    fixed: int
    context: int
    kept: Callable[[int], int]  # the activations of a sequence, in an ordinary pass
    recomputed: Callable[[int], int]  # the same with activation checkpointing
    rows: int  # sequences in one example, which are in memory together

    def peak(self, execution: Execution, sequences: int) -> int:
        """The peak memory of a run, with this many sequences in an ordinary micro-batch."""
        longest_kept = int(min(execution.longest_kept, self.context))
        ordinary = sequences * self.kept(execution.derived_for_length or longest_kept)
        longest = self.rows * max(self.kept(longest_kept), self.recomputed(self.context))
        return self.fixed + max(ordinary, longest) + _OVERHEAD_BYTES.get(execution.device.type, 0)

    def room(self, device: torch.device, memory: int) -> float:
        """The bytes that activations may take."""
        return _USABLE_SHARE * (memory - self.fixed - _OVERHEAD_BYTES.get(device.type, 0))


def trained_parameters(arch: Architecture, train: TrainConfig, extras: Extras, whole: int = 0) -> int:
    """`whole` is the exact count of the model's parameters, where that of its matrices will not do."""
    adapters = lora_parameters(arch, train.lora or 0, train.lora_targets)
    is_frozen = train.lora or extras.freezes_model
    return extras.head_parameters + (adapters if is_frozen else whole or arch.matrix_parameters)


def footprint(
    arch: Architecture,
    model: ModelConfig,
    train: TrainConfig,
    ranks: int = 1,
    extras: Extras = Extras(),  # noqa: B008 (it is frozen)
    whole_logits: bool = False,
    math_attention: bool = False,
    narrow_base: bool = False,
    narrow_activations: bool = False,
) -> Footprint:
    heads, teacher = extras.head_parameters, extras.teacher
    is_frozen, trained = train.lora or extras.freezes_model, trained_parameters(arch, train, extras)
    # A trained weight also has a gradient and up to two moments. A frozen one has a copy while it is saved.
    numbers = trained * (4 + bool(train.average))
    if narrow_base:  # 16 bits each, but for the embedding in 32 and a passing copy of the head
        numbers += arch.matrix_parameters // 2 + arch.vocab_size * arch.width
    elif is_frozen:
        numbers += 2 * arch.matrix_parameters
    if ranks > 1 and train.parallel == "fsdp":  # whole, with their gradients: the tables, and two blocks
        blocks = arch.block_parameters
        numbers = numbers // ranks + 2 * (arch.matrix_parameters - blocks + heads + 2 * blocks // arch.layers)
        if train.precision != "fp32" and not train.activation_checkpointing:
            numbers += blocks // 2  # the backward pass keeps the 16-bit copies that the products used
    elif ranks > 1:
        numbers += trained  # DDP's buckets
    numbers += 0 if teacher is None else teacher.matrix_parameters

    saved_per_layer = 8 * arch.width + 3 * sum(arch.qkv_widths) + 2 * arch.up_width + arch.mlp_width
    if narrow_activations:  # counted in 32 bits, which only the residual stream and the norms keep
        norms = (8 + 4 * arch.sandwich_norm) * arch.width + 2 * arch.qk_norm * sum(arch.qkv_widths)
        saved_per_layer = norms + (saved_per_layer - 8 * arch.width) // 2
    at_head = 20 * extras.heads * arch.width + (0 if teacher is None else 2 * teacher.up_width)
    at_head += 3 * arch.vocab_size * (1 + extras.heads) * whole_logits

    def per_layer(length: int) -> int:
        # Plain attention keeps the scores and their softmax, and a copy of the keys and values for each head.
        return saved_per_layer + 2 * arch.heads * (length + arch.head_dim) * math_attention

    def kept(length: int) -> int:
        return 4 * length * (arch.layers * per_layer(length) + at_head)

    def recomputed(length: int) -> int:  # each block's input, and one block at a time
        return 4 * length * (arch.layers * arch.width + 2 * per_layer(length) + at_head)

    ordinary = recomputed if train.activation_checkpointing or extras.freezes_model else kept
    return Footprint(4 * numbers, model.context or arch.context, ordinary, recomputed, extras.rows)


def native_footprint(
    arch: Architecture,
    model: ModelConfig,
    train: TrainConfig,
    extras: Extras,
    precision: Precision,
) -> Footprint:
    """The footprint of a large model in the native kernels, whose threads share one copy of everything."""
    narrow, teacher = 4 if precision == "fp32" else 2, extras.teacher
    is_frozen, trained = train.lora or extras.freezes_model, trained_parameters(arch, train, extras)
    # Every matrix is packed twice, for the forward and the backward pass. int8 has a scale for each 64.
    packed = 2 * arch.matrix_parameters * (9 / 8 if train.quantize else narrow)
    # A LoRA run frees the blocks' own matrices as it packs them. Any other keeps its module whole.
    unpacked = arch.matrix_parameters - (arch.block_parameters if train.lora else 0) if is_frozen else 0
    fixed = 4 * (trained * (4 + bool(train.average)) + unpacked) + round(packed)
    fixed += 0 if teacher is None else (4 + narrow) * teacher.matrix_parameters

    saved_per_layer = (2 + 2 * arch.sandwich_norm) * arch.width + arch.heads * arch.head_dim + arch.up_width
    saved_per_layer += (1 + arch.qk_norm) * sum(arch.qkv_widths)
    at_head = 20 * extras.heads * arch.width + (0 if teacher is None else 4 * teacher.up_width)

    def kept(length: int) -> int:  # scratch takes about as much as two layers
        return 4 * length * ((arch.layers + 2) * saved_per_layer + at_head)

    def recomputed(length: int) -> int:
        return 4 * length * (arch.layers * arch.width + 3 * saved_per_layer + at_head)

    ordinary = recomputed if train.activation_checkpointing or extras.freezes_model else kept
    return Footprint(fixed, model.context or arch.context, ordinary, recomputed, extras.rows)


def footprint_on(
    device: torch.device,
    arch: Architecture,
    model: ModelConfig,
    train: TrainConfig,
    ranks: int,
    extras: Extras,
    whole_logits: bool,
) -> Footprint:
    """The footprint with the kernels that this device will use."""
    is_sharded = ranks > 1 and train.parallel == "fsdp"
    is_native = device.type == "cpu" and not (whole_logits or is_sharded or train.compile is True)
    is_native = is_native and NativeBackend.supports(arch) and kernels.extension() is not None
    is_native = is_native and (train.precision == "auto" or bool(kernels.instruction_set(train.precision)))
    if is_native and not suits_replicas(arch, model.context or arch.context, 2):
        chosen, _ = fastest_on_cpu("native" if train.quantize else train.engine, train.precision, arch.width)
        if chosen.engine == "native":
            return native_footprint(arch, model, train, extras, chosen.precision)
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    math_attention = uses_math_attention(arch, train.precision, capability)
    narrow_base = has_narrow_base(device, train, ranks, as_written=whole_logits)
    mixed = device.type == "cuda" and train.precision != "fp32"
    return footprint(arch, model, train, ranks, extras, whole_logits, math_attention, narrow_base, mixed)


def has_narrow_base(device: torch.device, train: TrainConfig, ranks: int, *, as_written: bool) -> bool:
    """Whether a LoRA run holds its frozen matrices in 16 bits.

    FSDP wants one type for all of a block's weights, and an edited model may use them outside a product.
    """
    is_sharded = ranks > 1 and train.parallel == "fsdp"
    is_mixed = device.type == "cuda" and train.precision != "fp32"
    return bool(train.lora) and is_mixed and not (is_sharded or as_written)


def uses_math_attention(arch: Architecture, precision: str, capability: tuple[int, int] | None) -> bool:
    """Whether PyTorch's attention keeps whole score matrices, on a GPU of this compute capability.

    Only FlashAttention takes grouped heads, and it needs 16 bits and an Ampere card or a later one.
    """
    is_grouped = arch.kv_heads != arch.heads
    return capability is not None and is_grouped and (precision == "fp32" or capability < (8, 0))


def device_memory(device: torch.device, ranks: Ranks) -> int:
    """Bytes for one rank. Ranks on one machine's CPU share its memory."""
    return runtime.total_memory(device) // (ranks.local_size if device.type == "cpu" else 1)


def longest_sequence(needs: Footprint, device: torch.device, ranks: Ranks) -> int:
    """The most tokens of one example, or of each side of a pair, that fit with activation checkpointing.

    It follows from the device's total memory, and from `train.parallel`, which should be settled first.
    A model that cannot fit at all still gets a short window, so that `size_passes` names the true cause.
    """
    room = needs.room(device, device_memory(device, ranks)) / needs.rows
    return max(_longest(needs.recomputed, room, needs.context), min(SHORT_SEQUENCE, needs.context))


def size_passes(
    execution: Execution, needs: Footprint, train: TrainConfig, examples: int, length: float
) -> Execution:
    """Settle the micro-batch, and the length beyond which a pass recomputes its activations.

    A rank takes this many `examples` a step, of this mean `length`.
    Passes are sized for the usual example and not for the window, so a rare long one costs the rest nothing.
    """
    device, rows = execution.device, needs.rows
    memory = device_memory(device, execution.ranks)
    usual = max(math.ceil(2 * length / rows), SHORT_SEQUENCE)
    longest_kept = _longest(needs.kept, needs.room(device, memory) / rows, needs.context)
    if device.type != "cuda":  # other programs share this memory, so a rare example does not take it all
        longest_kept = min(longest_kept, 2 * usual // rows)
    if longest_kept < needs.context:
        _check_fits(needs.fixed + needs.recomputed(needs.context), 1, train, device, memory)
    usual = max(min(usual, longest_kept), 1)
    fitting = fitting_micro_batch(needs._replace(context=usual), train, device, memory)
    sequences = rows * examples
    return replace(
        execution,
        micro_batch_size=train.micro_batch_size or math.ceil(sequences / math.ceil(sequences / fitting)),
        derived_for_length=0 if train.micro_batch_size else usual,
        longest_kept=longest_kept,
    )


def fitting_micro_batch(needs: Footprint, train: TrainConfig, device: torch.device, memory: int) -> int:
    """How many sequences fit at once in `memory` bytes. Refuses a model that cannot fit at all."""
    sequences, each = min(train.micro_batch_size or 1, train.batch_size or 1), needs.kept(needs.context)
    _check_fits(needs.fixed + sequences * each, sequences, train, device, memory)
    room = needs.room(device, memory) if device.type == "cuda" else _CPU_ACTIVATION_BYTES
    return max(int(room // each), 1)


def _longest(activations: Callable[[int], int], room: float, context: int) -> int:
    return bisect_right(range(1, context + 1), room, key=activations)


def _check_fits(needed: int, sequences: int, train: TrainConfig, device: torch.device, memory: int) -> None:
    if needed > memory:
        raise InputError(
            f"Training this model on {sequences:,} sequence{'s' * (sequences > 1)} at once needs about "
            f"{needed / 1e9:,.0f} GB of memory, and the {device.type} has {memory / 1e9:,.0f} GB. Lower "
            f"{'train.lora, ' * bool(train.lora)}model.width, model.layers, model.context or "
            "train.micro_batch_size, or spread it over more GPUs with train.parallel=fsdp."
        )


def check_batch_fits(batch_size: int, context: int) -> None:
    if _BYTES_PER_BATCH_TOKEN * batch_size * context > runtime.total_memory(torch.device("cpu")):
        raise InputError(f"The ids of {batch_size:,} sequences do not fit in memory. Lower train.batch_size.")
