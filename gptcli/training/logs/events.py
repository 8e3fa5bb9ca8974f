"""The events that a run sends while it goes, and the summary at its end."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gptcli.config.schema import Config
from gptcli.model.architecture import Architecture

StopReason = Literal["steps", "time", "early_stop", "signal"]
Figures = dict[str, float]  # a method's own measures, by name, such as a reward or an accuracy


@dataclass(frozen=True)
class Started:
    run: str
    config: Config  # with every derived value filled in
    arch: Architecture
    tokenizer: str
    parameters: int
    trainable_parameters: int
    device: str
    ranks: int
    data: str
    train_bytes: int
    val_bytes: int
    train_tokens: int
    planned_steps: int  # an estimate, under a time budget
    epochs: float
    step: int  # above 0 when resuming
    engine: str = "torch"  # or "native"
    precision: str = "fp32"
    # One training example as the model sees it: stretches of text, each with whether it is scored.
    example: tuple[tuple[str, bool], ...] = ()
    bare_prompts: bool = False  # its examples are prompts and completions, with no chat template
    needs_prompt: bool = False  # the model has no start token to begin from
    method: str = "next_token"  # the losses of `Stepped` and `Evaluated` are this method's
    loss_name: str = "validation loss"
    details: dict[str, str] = field(default_factory=dict)  # the method's lines in the printed plan, by label
    # Counts of the examples or documents that are learned, held out, cut and left out, as in `inspect data`.
    counts: dict[str, Any] = field(default_factory=dict)
    answer_end: str | None = None  # the token that ends its answers, if not the chat template's


@dataclass(frozen=True)
class Stepped:
    step: int
    fraction: float  # of the budget that is spent
    train_loss: float
    grad_norm: float
    lr: float
    tokens: int
    tokens_per_second: float
    seconds: float
    figures: Figures = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluated:
    """A quick estimate of the validation loss, on the same sample of the validation text each time."""

    step: int
    val_loss: float
    best: bool
    figures: Figures = field(default_factory=dict)


@dataclass(frozen=True)
class Sampled:
    """A sample of the model's text at this step, from the same seed each time."""

    step: int
    text: str
    # In a run with a reward, the best and the worst replies of each evaluation.
    prompt: str | None = None
    reward: float | None = None


Event = Started | Stepped | Evaluated | Sampled
Listener = Callable[[Event], object]


@dataclass(frozen=True)
class Estimate:
    """The plan, memory and time of a run that has not started."""

    plan: Started
    tokens: int  # trained on, over the whole run
    micro_batch_size: int
    memory_per_device: int  # bytes
    seconds: float  # for the steps that are left


@dataclass(frozen=True)
class Summary:
    run: str
    steps: int
    best_step: int
    tokens: int
    parameters: int
    seconds: float
    tokens_per_second: float  # of the training steps alone
    train_loss: float | None
    # The best checkpoint's scores on the run's validation text. None after a signal, which must not wait.
    val_loss: float | None
    val_bits_per_byte: float | None
    val_future_losses: list[float | None]  # one for each future-token head
    stop_reason: StopReason
    sample: str | None
    # The engine and precision of the steps. None for a run that finished before these were recorded.
    engine: str | None = None
    precision: str | None = None
    val_preference_accuracy: float | None = None  # if the data is preference pairs
    # The rest is left out of the JSON of a run that does not have it.
    figures: Figures = field(default_factory=dict)
    val_reward: float | None = None
    start_val_reward: float | None = None
    val_kl: float | None = None  # from a teacher, on the replies to held-out prompts
    start_val_kl: float | None = None
    seconds_per_step: float | None = None  # where the model draws its own batches, with the time for that

    def to_json(self) -> dict[str, Any]:
        optional = ("figures", "val_reward", "start_val_reward", "val_kl", "start_val_kl", "seconds_per_step")
        return {name: v for name, v in asdict(self).items() if name not in optional or v not in (None, {})}


def why_stopped_early(summary: Summary) -> str:
    return "the validation loss no longer fell" if summary.val_reward is None else "the reward did not rise"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the run. It is saved, and can be resumed."""

    def __init__(self, summary: Summary, signal: int) -> None:
        super().__init__(f"Stopped and saved at step {summary.steps} in {summary.run}")
        self.summary = summary
        self.signal = signal
