"""The sizing rule: from the size of the corpus and the budget to the vocabulary, the model and the batch.

Everything follows from the compute, in floating-point operations. Training costs about six of them for each
weight and token. docs/internals.md gives the measurements behind the constants.
"""

import math
from dataclasses import dataclass, fields

from gptcli.config.schema import ModelConfig, TrainConfig
from gptcli.data.example_tokens import TEXT_WINDOW
from gptcli.data.fitting import LONGEST_NEW_CONTEXT
from gptcli.model.architecture import FAMILIES, Architecture

# Widths are multiples of 32, which the quantised formats need.
_SHAPES = (  # (layers, width)
    (1, 64), (2, 64), (3, 64), (2, 96), (3, 96), (4, 96), (3, 128), (4, 128), (5, 128), (4, 160), (5, 160),
    (5, 192), (6, 192), (5, 256), (6, 256), (6, 320), (6, 384), (8, 384), (8, 512), (10, 640), (12, 768),
    (16, 1024), (20, 1280), (24, 1536), (24, 2048),
)  # fmt: skip
ARCHITECTURE_KEYS = ModelConfig.model_fields.keys() & {field.name for field in fields(Architecture)}
DEFAULT_TOKENIZER = "bpe"
MOST_EPOCHS = 60
_TERA = 1e12
_MOST_FOR_LFM2 = 10 * _TERA  # its lead shrinks as a run grows
_BYTES_A_TOKEN = 3
_SIZE_FOR_FRESH_TEXT = 0.55
_COST_IN_INT8 = 0.65  # the frozen products take half the time, and the rest as long as before


@dataclass(frozen=True)
class Extras:
    """How a method's work and memory differ from those of plain next-token training."""

    heads: int = 0  # that each predict a further token at every position
    head_parameters: int = 0  # trained beside the model, in all
    classes: int = 0  # each has a logit at every position
    freezes_model: bool = False  # so only the heads train
    predicts_tokens: bool = True  # otherwise there are no logits, and the embedding needs a rate to train
    teacher: Architecture | None = None  # a second, frozen model that reads every batch
    has_final_score: bool = True  # otherwise the best evaluation stands for one
    rows: int = 1  # sequences in one example
    group: int = 1  # examples that the model draws for one prompt, which need not share a pass
    draws_replies: bool = False  # at every step, so an inference engine stays beside the model
    weight_copies: int = 0  # further ones of the trained weights
    cost: float = 1.0  # the run's work, over that of its steps alone


def compute_of(train: TrainConfig, corpus_bytes: int) -> float:
    """The operations that a run's budget stands for, if its time allows."""
    useful = useful_compute(corpus_bytes)
    if train.steps is None and train.epochs is None:
        return useful if train.time else min(12 * _TERA * (corpus_bytes / 1e6) ** 0.75, useful)

    def is_enough(compute: float) -> bool:
        """Whether the rule itself would choose as many steps, or else epochs, at this compute."""
        tokens = _tokens_for(compute, _block_parameters(compute, corpus_bytes, fixed_steps=True))
        if train.steps is not None:
            return tokens / batch_tokens(tokens) >= train.steps
        return tokens >= (train.epochs or 0) * corpus_bytes / _BYTES_A_TOKEN

    compute = 0.001 * _TERA
    while compute < useful and not is_enough(compute):
        compute *= 1.1
    return compute


def useful_compute(corpus_bytes: int) -> float:
    """The most compute worth spending: beyond it, more training only memorises the corpus."""
    return max(100 * _TERA * (corpus_bytes / 1e6) ** 1.5, 0.01 * _TERA)


def largest_vocabulary(corpus_bytes: int) -> int:
    return _power_of_two(1024 * (corpus_bytes / 5e5) ** 0.4, 512, 32_768)


def vocabulary_size(compute: float, corpus_bytes: int) -> int:
    affordable = _power_of_two(1400 * (compute / _TERA) ** 0.25, 512, 32_768)
    return min(affordable, largest_vocabulary(corpus_bytes))


def vocabulary_sample_bytes(seconds: float | None) -> int:
    """The bytes of text to learn merges from. More would change little, and eat into a short budget."""
    return int(min(max(50_000 * (seconds or math.inf), 1e6), 32e6))


def context_length(compute: float, needed: int = 0) -> int:
    """A new model's context. It holds examples of `needed` tokens, so that no answer loses its question."""
    fitting = 2 ** math.ceil(math.log2(min(max(needed, 1), LONGEST_NEW_CONTEXT)))
    return max(_power_of_two(44 * (compute / _TERA) ** 0.25, 32, 2048), fitting)


def size_model(
    model: ModelConfig, compute: float, corpus_bytes: int, *, fixed_steps: bool = False
) -> ModelConfig:
    """Fill in the unset keys. Every family gets the same shape, and as many weights in its MLP."""
    wanted = _block_parameters(compute, corpus_bytes, fixed_steps=fixed_steps)
    family = model.family or "modern"
    preset = FAMILIES[family]
    fewest_layers = len(model.mixers or preset.get("mixers", ()))
    shapes = [(model.layers or max(layers, fewest_layers), model.width or width) for layers, width in _SHAPES]
    layers, width = min(shapes, key=lambda shape: abs(math.log(10 * shape[0] * shape[1] ** 2 / wanted)))
    if model.width is None:  # room for the heads that were asked for
        multiple = math.lcm(32, 2 * (model.heads or model.kv_heads or 1))
        width = math.ceil(width / multiple) * multiple
    heads = model.heads or _head_count(width, model.kv_heads or 1)
    return model.fill(
        family=family,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=heads,
        mlp_width=width * (2 if preset["mlp"] == "swiglu" else 3),
        bias=preset["bias"],
        tied_head=preset["tied_head"],
    )


def with_best_family(sized: ModelConfig, given: ModelConfig, compute: float) -> ModelConfig:
    """The sized model as `lfm2`, where that learns plain text sooner on a CPU. Given blocks stay."""
    describes_blocks = given.model_dump(exclude_none=True, exclude={"context", "dropout", "future_tokens"})
    if describes_blocks or sized.layers == 1 or compute > _MOST_FOR_LFM2:
        return sized
    return sized.updated(family="lfm2")


def architecture_of(model: ModelConfig, vocab_size: int) -> Architecture:
    """The architecture of a sized model: its family's switches, and its own shape."""
    keys = model.model_dump(include=ARCHITECTURE_KEYS)
    preset = FAMILIES[model.family or "modern"]
    keys["mixers"] = tuple(model.mixers or preset.get("mixers", ["attention"])[: model.layers])
    return Architecture(**preset | keys, vocab_size=vocab_size, head_dim=keys["width"] // keys["heads"])


def flops_per_token(arch: Architecture, context: int) -> int:
    """Operations to train on one token, forward and backward."""
    return 6 * (arch.block_parameters + arch.width * arch.vocab_size + arch.mixing_work(context))


def run_flops_per_token(arch: Architecture, context: int, train: TrainConfig, extras: Extras) -> float:
    """`flops_per_token` for a run with these settings and extras.

    The forward pass, the activations' gradients and the weights' gradients cost a third each.
    """
    thirds = 1 if extras.freezes_model else 2 if train.lora else 3
    unused = 0 if extras.predicts_tokens else 6 * arch.width * arch.vocab_size
    own = (flops_per_token(arch, context) - unused) * (thirds / 3) * (_COST_IN_INT8 if train.quantize else 1)
    heads = 6 * (extras.head_parameters + extras.heads * arch.width * arch.vocab_size)
    teacher = 0 if extras.teacher is None else flops_per_token(extras.teacher, context) / 3
    return (own + heads + teacher) * extras.cost


def usual_context(model: ModelConfig, length: float) -> int:
    """The context that sequences of this mean length cost, which a rare long example does not change."""
    return min(model.context or 0, max(round(2 * length), TEXT_WINDOW))


def batch_tokens(training_tokens: float, *, on_gpu: bool = False) -> float:
    least = least_gpu_batch_tokens(training_tokens) if on_gpu else 0
    return min(max(2048 * (training_tokens / 1.5e6) ** 0.4, least, 256), 1 << 19)


def least_gpu_batch_tokens(training_tokens: float) -> float:
    """The tokens that keep a GPU busy for a step, or fewer if the run would then have too few steps.

    A small step takes as long as a larger one there, since launching its kernels is what costs.
    """
    return min(16_384, training_tokens / 400)


def _block_parameters(compute: float, corpus_bytes: int, *, fixed_steps: bool) -> float:
    """The number of weights in the blocks. It is lower while text is fresh, as more steps then gain more."""
    weights = 145_000 * (compute / _TERA) ** 0.5
    if not fixed_steps:
        epochs = _BYTES_A_TOKEN * _tokens_for(compute, weights) / corpus_bytes
        weights *= min(max((epochs / 2) ** 0.4, _SIZE_FOR_FRESH_TEXT), 1)
    return min(weights, 2 * corpus_bytes)


def _tokens_for(compute: float, block_parameters: float) -> float:
    return compute / (6 * 1.4 * block_parameters)  # the head adds about 0.4


def _head_count(width: int, kv_heads: int) -> int:
    """Heads of 64 numbers if they fit, else of 32, else the nearest even size."""
    counts = [count for count in range(kv_heads, min(width, 1024) + 1, kv_heads) if width % count == 0]
    return min(
        counts,
        key=lambda count: (width // count % 2, width // count not in (32, 64), abs(width // count - 64)),
        default=kv_heads,
    )


def _power_of_two(value: float, low: int, high: int) -> int:
    return 2 ** round(math.log2(min(max(value, low), high)))
