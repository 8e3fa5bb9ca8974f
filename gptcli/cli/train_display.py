"""The terminal's display of a run: its plan, its progress and its summary."""

from gptcli.cli import terminal
from gptcli.cli.meter import Meter, byte_size, duration
from gptcli.shell import quoted
from gptcli.training.logs.events import Estimate, Evaluated, Event, Figures, Started, Stepped, Summary

_UNTRAINED_END = "as the model never learned the end token of its chat template"


class TrainDisplay(Meter):
    def __init__(self) -> None:
        super().__init__()
        self._started: Started | None = None
        self._loss: float | None = None

    def on_event(self, event: Event) -> None:
        match event:
            case Started():
                self._started = event
                for label, text in _plan_lines(event):
                    terminal.note(f"{label:<10} {text}")
            case Stepped():  # one batch's loss jumps about too much to read
                weight = min(max(10 / event.step, 0.1), 1)  # early on, it falls too fast to average
                last = event.train_loss if self._loss is None else self._loss
                self._loss = last + weight * (event.train_loss - last)
                loss = f"loss {self._loss:.3f}{_figures(event.figures)}"
                self.show(
                    event.fraction, f"step {event.step:,}, {loss}, {event.tokens_per_second:,.0f} tokens/s"
                )
            case Evaluated():
                loss = f"{(self._started or Started).loss_name} {event.val_loss:.3f}{_figures(event.figures)}"
                terminal.note(f"step {event.step:>6,}  {loss}{' *' * event.best}")

    def print_summary(self, summary: Summary) -> None:
        if summary.sample is not None:
            terminal.result(f"\n{summary.sample.strip()}\n")
        reason = {
            "early_stop": "Stopped early, as the validation loss no longer fell, after",
            "signal": "Stopped and saved after",
        }.get(summary.stop_reason, "Trained for")
        terminal.result(
            f"{reason} {summary.steps:,} steps in {duration(summary.seconds)} "
            f"({summary.tokens_per_second:,.0f} tokens/s)."
        )
        if summary.val_loss is not None:
            bits = "" if summary.val_bits_per_byte is None else f", {summary.val_bits_per_byte:.4f} bits/byte"
            scores = f"validation loss {summary.val_loss:.4f}{bits}{_figures(summary.figures)}"
            terminal.result(f"{summary.run}, best at step {summary.best_step:,}: {scores}.")
        if summary.val_preference_accuracy is not None:
            terminal.result(
                f"It prefers the chosen answer in {summary.val_preference_accuracy:.1%} of held-out pairs."
            )
        if losses := [f"{loss:.4f}" for loss in summary.val_future_losses if loss is not None]:
            terminal.result(f"Loss of the future-token heads: {', '.join(losses)}.")

    def print_next_command(self, summary: Summary) -> None:
        run = quoted(summary.run)
        if summary.stop_reason == "signal":
            terminal.note(f"Go on with: gptcli train --resume {run}")
        elif self._started is not None and self._started.bare_prompts:
            terminal.note(f"Next: gptcli generate -m {run} --temperature 0.7 PROMPT")
        elif self._started is not None and self._started.example:
            terminal.note(f"Next: gptcli generate -m {run} --temperature 0.7")
        else:
            prompt = " PROMPT" if self._started is not None and self._started.needs_prompt else ""
            terminal.note(f"Next: gptcli generate -m {run} --temperature 0.8 --top-p 0.9{prompt}")


def print_estimate(estimate: Estimate, as_json: bool) -> None:
    plan, train = estimate.plan, estimate.plan.config.train
    if as_json:
        terminal.result_json(
            {
                "parameters": plan.parameters,
                "trainable_parameters": plan.trainable_parameters,
                "corpus_tokens": plan.train_tokens,
                **plan.counts,
                "tokens": estimate.tokens,
                "steps": plan.planned_steps,
                "batch_size": train.batch_size,
                "micro_batch_size": estimate.micro_batch_size,
                "ranks": plan.ranks,
                "device": plan.device,
                "engine": plan.engine,
                "precision": plan.precision,
                "memory_per_device": estimate.memory_per_device,
                "estimated_seconds": estimate.seconds,
                "config": plan.config.model_dump(include={"data", "tokenizer", "model", "train"}),
            }
        )
        return
    lines = [
        *_plan_lines(plan)[1:],
        ("tokens", f"{estimate.tokens:,} in all"),
        (
            "memory",
            f"about {byte_size(estimate.memory_per_device)} a device, "
            f"for micro-batches of {estimate.micro_batch_size:,}",
        ),
        ("time", f"about {duration(estimate.seconds)}, going by a short timing of this device"),
    ]
    terminal.result("\n".join(f"{label:<10} {text}" for label, text in lines))


def _plan_lines(plan: Started) -> list[tuple[str, str]]:
    arch, model, train = plan.arch, plan.config.model, plan.config.train
    heads = f"{arch.heads} head{'s' * (arch.heads > 1)}" + f" ({arch.kv_heads} KV)" * (
        arch.kv_heads != arch.heads
    )
    adapters = f", {plan.trainable_parameters:,} trained as LoRA" if train.lora else ""
    details = dict(plan.details)
    adapters += details.pop("model", "")
    steps = f"{'about ' * (train.time is not None)}{plan.planned_steps:,} steps"
    sequences = f"{train.batch_size} sequence{'s' * (train.batch_size != 1)}"
    epochs = f"{plan.epochs:.1f}" if plan.epochs >= 0.05 else "under 0.1"
    reads_controls = bool(plan.config.data.control_tokens)
    peaks = {"Muon": train.muon_lr if train.optimizer == "muon" else None, "AdamW": train.lr}
    rates = ", ".join(f"{name} {rate * train.lr_scale:g}" for name, rate in peaks.items() if rate)
    return [
        ("run", plan.run + f", resumed at step {plan.step:,}" * (plan.step > 0)),
        (
            "text",
            f"{plan.data}: {byte_size(plan.train_bytes)} to train on, {byte_size(plan.val_bytes)} held out",
        ),
        *([("examples", _counts(plan))] if plan.example else []),
        ("tokenizer", f"{plan.tokenizer}, {arch.vocab_size:,} entries, {plan.train_tokens:,} tokens"),
        *([("", "control tokens that the text spells out are read as those tokens")] * reads_controls),
        *([("", f"answers end in {plan.answer_end}, {_UNTRAINED_END}")] if plan.answer_end else []),
        (
            "model",
            f"{train.start_from or arch.family}, {plan.parameters:,} parameters{adapters}: "
            f"{arch.layers} layer{'s' * (arch.layers > 1)}, width {arch.width}, {heads}, "
            f"context {model.context}",
        ),
        (
            "training",
            f"{steps} of {sequences} ({epochs} epochs), {rates}, dropout {model.dropout:g}",
        ),
        *details.items(),
        (
            "device",
            plan.device if plan.ranks == 1 else f"{plan.ranks} ranks ({train.parallel}), each {plan.device}",
        ),
        ("engine", plan.engine),
        *_example_lines(plan.example),
    ]


def _figures(figures: Figures) -> str:
    return "".join(
        f", {name.removeprefix('val_').replace('_', ' ')} {value:.3f}" for name, value in figures.items()
    )


def _counts(plan: Started) -> str:
    found = plan.counts
    others = {"without their oldest turns": found["cut"], "left out": sum(found["left_out"].values())}
    said = [f"{count:,} {what}" for what, count in others.items() if count]
    return ", ".join(
        [f"{found['training_examples']:,} to learn", f"{found['validation_examples']:,} held out", *said]
    )


def _example_lines(example: tuple[tuple[str, bool], ...]) -> list[tuple[str, str]]:
    if not example:
        return []
    marked = "".join(f"⟦{_abridged(text)}⟧" if scored else _abridged(text) for text, scored in example[-6:])
    heading = "what is scored is between ⟦ and ⟧; gptcli inspect data shows more"
    lines = ("… " * (len(example) > 6) + marked).rstrip("\n").split("\n")
    return [("example", heading), *(("", f"| {line}".rstrip()) for line in lines)]


def _abridged(text: str) -> str:
    return text if len(text) <= 400 else f"{text[:200]} … {text[-200:]}"
