"""The memory that a run needs on each device, estimated before anything is allocated."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from gptcli import runtime
from gptcli.config.schema import Config, TrainConfig
from gptcli.errors import InputError
from gptcli.generation.decoding import default_slots
from gptcli.kernels import training as kernels
from gptcli.model import edits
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

_DDP_SHARE_OF_MEMORY = 0.7  # beyond it, too little is left for a micro-batch of any size
_CPU_ACTIVATION_BYTES = 1 << 29  # larger micro-batches are no faster on a CPU
_OVERHEAD_BYTES = {"cuda": 1 << 31, "cpu": 1 << 28}  # the driver or the libraries, and a piece of the logits
_USABLE_SHARE = 0.7  # of what the weights leave; the rest is for fragmentation and for other programs
_BYTES_PER_BATCH_TOKEN = 32  # its place in the text, and its id as an input and as a target


def trained_parameters(arch: Architecture, train: TrainConfig, extras: Extras, whole: int = 0) -> int:
    """The number of trained parameters. `whole` is the model's exact count, if its matrices' will not do."""
    adapters = lora_parameters(arch, train.lora or 0, train.lora_targets)
    is_frozen = train.lora or extras.freezes_model
    embedding = 0 if extras.predicts_tokens or train.embedding_lr else arch.vocab_size * arch.width
    return extras.head_parameters + (adapters if is_frozen else (whole or arch.matrix_parameters) - embedding)


@dataclass(frozen=True)
class Footprint:
    """The memory of a run, in bytes on each device. A `length` is that of one sequence, in tokens."""

    config: Config
    arch: Architecture
    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    extras: Extras = field(default_factory=Extras)

    def with_parallelism(self) -> "Footprint":
        """Settle `train.parallel`: DDP if the whole model fits on each rank, and otherwise FSDP."""
        if self.ranks.size == 1:
            return self
        parallel = "ddp" if self.fixed < _DDP_SHARE_OF_MEMORY * self._memory else "fsdp"
        return replace(self, config=self.config.updated(train=self.config.train.fill(parallel=parallel)))

    @property
    def has_narrow_base(self) -> bool:
        """Whether a LoRA run holds its frozen matrices in 16 bits.

        FSDP wants one type for all of a block's weights, and an edited model may use them outside a product.
        """
        return bool(self.config.train.lora) and self._is_mixed and not (self._is_sharded or self._as_written)

    @cached_property
    def fixed(self) -> int:
        """The weights, their gradients and the optimizer's state."""
        arch, train, extras = self.arch, self.config.train, self.extras
        matrices, blocks = arch.matrix_parameters, arch.block_parameters
        teacher = 0 if extras.teacher is None else extras.teacher.matrix_parameters
        is_frozen, trained = train.lora or extras.freezes_model, trained_parameters(arch, train, extras)
        # Each also has a gradient and up to two moments.
        numbers = trained * (4 + bool(train.average) + extras.weight_copies)
        if self._native_precision is not None:
            narrow = 4 if self._native_precision == "fp32" else 2
            # A matrix is packed twice, for the forward and the backward pass. int8 has a scale for each 64.
            packed = round(2 * matrices * (9 / 8 if train.quantize else narrow))
            if is_frozen:  # only a LoRA run frees the blocks' own matrices as it packs them
                numbers += matrices - (blocks if train.lora else 0)
            if extras.teacher is not None:  # which is packed once, and keeps only its embedding beside that
                numbers += extras.teacher.vocab_size * extras.teacher.width
            return 4 * numbers + packed + narrow * teacher

        if self.has_narrow_base:  # 16 bits each, but for the embedding in 32 and a passing copy of the head
            numbers += matrices // 2 + arch.vocab_size * arch.width
        elif is_frozen:  # with a copy while it is saved
            numbers += 2 * matrices
        if self._is_sharded:  # whole, with their gradients: the tables, and two blocks
            whole = matrices - blocks + extras.head_parameters + 2 * blocks // arch.layers
            numbers = numbers // self.ranks.size + 2 * whole
            if train.precision != "fp32" and not train.activation_checkpointing:
                numbers += blocks // 2  # the backward pass keeps the 16-bit copies that the products used
        elif self.ranks.size > 1:
            numbers += trained  # DDP's buckets
        return 4 * (numbers + teacher)

    def kept(self, length: int) -> int:
        """The activations of a sequence in an ordinary pass."""
        if self.config.train.activation_checkpointing or self.extras.freezes_model:
            return self.recomputed(length)
        saved = self._saved_in_layers(length)
        in_layers = sum(self.arch.layers_with(mixer) * numbers for mixer, numbers in saved.items())
        scratch = 2 * max(saved.values()) if self._native_precision else 0
        return 4 * length * (in_layers + scratch + self._saved_at_head())

    def recomputed(self, length: int) -> int:
        """The activations of a sequence with checkpointing: each block's input, and one block at a time."""
        working = (3 if self._native_precision else 2) * max(self._saved_in_layers(length).values())
        return 4 * length * (self.arch.layers * self.arch.width + working + self._saved_at_head())

    def peak(self, execution: Execution, sequences: int) -> int:
        """The peak memory of a run, with this many sequences in an ordinary micro-batch."""
        longest_kept = int(min(execution.longest_kept, self._context))
        ordinary = sequences * self.kept(execution.derived_for_length or longest_kept)
        longest = self.extras.rows * max(self.kept(longest_kept), self.recomputed(self._context))
        passes, cache = max(ordinary, longest), 0
        if self.extras.draws_replies:
            replies = math.ceil((self.config.train.batch_size or 1) / self.ranks.size) * self.extras.group
            length = execution.derived_for_length or longest_kept
            cache = 4 * min(replies, default_slots(self.arch, length)) * self.arch.cached_per_slot(length)
        # On a CPU the cache is freed before the passes. A CUDA graph holds on to it.
        working = passes + cache if self.device.type == "cuda" else max(passes, cache)
        return self.fixed + working + _OVERHEAD_BYTES.get(self.device.type, 0)

    def longest_window(self) -> int:
        """The most tokens of one example, or of each side of a pair, that fit with activation checkpointing.

        A model that cannot fit at all still gets a short window, so that `size_passes` names the true cause.
        """
        return max(self._longest(self.recomputed), min(SHORT_SEQUENCE, self._context))

    def size_passes(self, execution: Execution, examples: int, length: float) -> Execution:
        """Settle the micro-batch, and the length beyond which a pass recomputes its activations.

        A rank takes this many `examples` a step, of this mean `length`. Passes are sized for the usual
        example and not for the window, so a rare long one costs the rest nothing.
        """
        rows, given = self.extras.rows, self.config.train.micro_batch_size
        usual, longest_kept = max(math.ceil(2 * length / rows), SHORT_SEQUENCE), self._longest(self.kept)
        if self.device.type != "cuda":  # other programs share this memory, so a rare example leaves some
            longest_kept = min(longest_kept, 2 * usual // rows)
        if longest_kept < self._context:
            self._check_fits(1, self.recomputed(self._context))
        usual = max(min(usual, longest_kept), 1)
        self._check_fits(min(given or 1, self.config.train.batch_size or 1), self.kept(usual))
        room = self._room if self.device.type == "cuda" else _CPU_ACTIVATION_BYTES
        passes = math.ceil(rows * examples / max(room // self.kept(usual), 1))
        size, derived_for = (given, 0) if given else (math.ceil(rows * examples / passes), usual)
        return replace(
            execution, micro_batch_size=size, derived_for_length=derived_for, longest_kept=longest_kept
        )

    def _saved_in_layers(self, length: int) -> dict[str, int]:
        """The 32-bit numbers that a block keeps of each token for the backward pass, by its mixer."""
        arch = self.arch
        if self._native_precision is not None:
            rest = (2 + 2 * arch.sandwich_norm) * arch.width + arch.up_width
        elif self._is_mixed:  # only the residual stream and the norms keep 32 bits
            rest = (8 + 4 * arch.sandwich_norm) * arch.width + arch.up_width + arch.mlp_width // 2
        else:
            rest = 8 * arch.width + 2 * arch.up_width + arch.mlp_width
        return {mixer: rest + self._saved_in_mixer(mixer, length) for mixer in arch.mixers}

    def _saved_in_mixer(self, mixer: str, length: int) -> int:
        """A mixer's part of `_saved_in_layers`. One that is not named here is taken to be like attention."""
        arch, qkv, is_native = self.arch, sum(self.arch.qkv_widths), self._native_precision is not None
        if mixer == "short_conv":
            return (3 if is_native else 4 if self._is_mixed else 7) * arch.width
        if mixer == "delta_net":  # the module's chunks keep many matrices, in 32 bits at any precision
            widths = arch.delta.input_widths
            return sum(widths) + 2 * widths[1] if is_native else 9 * sum(widths)
        if is_native:
            return (1 + arch.qk_norm) * qkv + arch.query_width
        saved = 2 * arch.qk_norm * qkv + 3 * qkv // 2 if self._is_mixed else 3 * qkv
        # Only FlashAttention takes grouped heads, and it needs 16 bits and an Ampere card or a later one.
        is_grouped = self.device.type == "cuda" and arch.kv_heads != arch.heads
        if is_grouped and (not self._is_mixed or torch.cuda.get_device_capability(self.device) < (8, 0)):
            saved += 2 * arch.heads * (length + arch.head_dim)  # the scores, their softmax, keys and values
        return saved

    def _saved_at_head(self) -> int:
        """The numbers of each token for any extra heads, a teacher, and logits that are not chunked."""
        arch, heads, teacher = self.arch, self.extras.heads, self.extras.teacher
        for_teacher = 0 if teacher is None else (4 if self._native_precision else 2) * teacher.up_width
        logits = 3 * arch.vocab_size * (1 + heads) * self._as_written + 4 * self.extras.classes
        return 20 * heads * arch.width + for_teacher + logits

    @cached_property
    def _native_precision(self) -> Precision | None:
        """The kernels' precision, if they will train the model and it is so large that threads share it."""
        train, arch = self.config.train, self.arch
        if self.device.type != "cpu" or self._as_written or self._is_sharded or train.compile is True:
            return None
        if not NativeBackend.supports(arch) or kernels.extension() is None:
            return None
        has_precision = train.precision == "auto" or kernels.instruction_set(train.precision)
        if not has_precision or suits_replicas(arch, self._context, 2):
            return None
        chosen, _ = fastest_on_cpu("native" if train.quantize else train.engine, train.precision, arch.width)
        return chosen.precision if chosen.engine == "native" else None

    @cached_property
    def _as_written(self) -> bool:
        return self.config.train.engine == "torch" or edits.find_edit(self.arch) is not None

    @property
    def _is_sharded(self) -> bool:
        return self.ranks.size > 1 and self.config.train.parallel == "fsdp"

    @property
    def _is_mixed(self) -> bool:
        return self.device.type == "cuda" and self.config.train.precision != "fp32"

    @property
    def _context(self) -> int:
        return self.config.model.context or self.arch.context

    @property
    def _memory(self) -> int:
        """The bytes for one rank. Ranks on one machine's CPU share its memory."""
        sharing = self.ranks.local_size if self.device.type == "cpu" else 1
        return runtime.total_memory(self.device) // sharing

    @property
    def _room(self) -> float:
        """The bytes that activations may take."""
        return _USABLE_SHARE * (self._memory - self.fixed - _OVERHEAD_BYTES.get(self.device.type, 0))

    def _longest(self, activations: Callable[[int], int]) -> int:
        return bisect_right(range(1, self._context + 1), self._room / self.extras.rows, key=activations)

    def _check_fits(self, sequences: int, each: int) -> None:
        if (needed := self.fixed + sequences * each) > self._memory:
            raise InputError(
                f"Training this model on {sequences:,} sequence{'s' * (sequences > 1)} at once needs about "
                f"{needed / 1e9:,.0f} GB of memory, and the {self.device.type} has {self._memory / 1e9:,.0f} "
                f"GB. Lower {'train.lora, ' * bool(self.config.train.lora)}model.width, model.layers, "
                "model.context or train.micro_batch_size, or spread it over GPUs with train.parallel=fsdp."
            )


def check_batch_fits(batch_size: int, context: int) -> None:
    if _BYTES_PER_BATCH_TOKEN * batch_size * context > runtime.total_memory(torch.device("cpu")):
        raise InputError(f"The ids of {batch_size:,} sequences do not fit in memory. Lower train.batch_size.")
