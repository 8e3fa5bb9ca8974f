"""Printing a training run: its plan, its progress and its summary."""

from collections.abc import Iterator
from typing import Any

from gptcli.cli import terminal
from gptcli.cli.meter import Meter, byte_size, duration
from gptcli.shell import quoted
from gptcli.training.logs.events import (
    Estimate,
    Evaluated,
    Event,
    Figures,
    Sampled,
    Started,
    Stepped,
    Summary,
    why_stopped_early,
)
from gptcli.training.planning.request import resume_command

_REPLIES_TO_SHOW = 4  # of each evaluation, with different rewards


class TrainDisplay(Meter):
    def __init__(self) -> None:
        super().__init__()
        self._started: Started | None = None
        self._loss: float | None = None
        self._replies: set[tuple[int, float]] = set()  # the steps and rewards of replies

    def on_event(self, event: Event) -> None:
        match event:
            case Started():
                self._started = event
                for label, text in _plan_lines(event):
                    terminal.note(f"{label:<10} {text}")
            case Stepped() if "reward" in event.figures:  # GRPO's loss is about 0 however well it goes
                self.show(event.fraction, f"step {event.step:,}{_figures(event.figures)}")
            case Stepped():  # one batch's loss jumps about too much to read
                weight = min(max(10 / event.step, 0.1), 1)  # early on, it falls too fast to average
                last = event.train_loss if self._loss is None else self._loss
                self._loss = last + weight * (event.train_loss - last)
                loss = f"loss {self._loss:.3f}{_figures(event.figures)}"
                speed = f"{event.tokens_per_second:,.0f} tokens/s"
                self.show(event.fraction, f"step {event.step:,}, {loss}, {speed}")
            case Evaluated():
                loss = f"{(self._started or Started).loss_name} {event.val_loss:.3f}{_figures(event.figures)}"
                terminal.note(f"step {event.step:>6,}  {loss}{' *' * event.best}")
            case Sampled() if event.reward is not None and (event.step, event.reward) not in self._replies:
                self._replies.add((event.step, event.reward))
                if sum(step == event.step for step, _ in self._replies) <= _REPLIES_TO_SHOW:
                    terminal.note(
                        f"{event.reward:>11.3g}  {_clipped(event.prompt, 40)} -> {_clipped(event.text, 60)}"
                    )

    def print_summary(self, summary: Summary) -> None:
        if summary.sample is not None:
            terminal.result(f"\n{summary.sample.strip()}\n")
        reason = {
            "early_stop": f"Stopped early, as {why_stopped_early(summary)}, after",
            "signal": "Stopped and saved after",
        }.get(summary.stop_reason, "Trained for")
        pace = summary.seconds_per_step
        speed = f"{pace:.2f} s a step" if pace else f"{summary.tokens_per_second:,.0f} tokens/s"
        terminal.result(f"{reason} {summary.steps:,} steps in {duration(summary.seconds)} ({speed}).")
        if summary.val_reward is not None:
            scores = f"held-out reward {summary.val_reward:.3f} (at first {summary.start_val_reward:.3f})"
            terminal.result(
                f"{summary.run}, best at step {summary.best_step:,}: {scores}{_figures(summary.figures)}."
            )
        if summary.val_kl is not None:
            scores = f"held-out KL to the teacher {summary.val_kl:.4f} (at first {summary.start_val_kl:.4f})"
            terminal.result(f"{summary.run}, best at step {summary.best_step:,}: {scores}.")
        if summary.val_loss is not None:
            bits = "" if summary.val_bits_per_byte is None else f", {summary.val_bits_per_byte:.4f} bits/byte"
            scores = f"validation loss {summary.val_loss:.4f}{bits}{_figures(summary.figures)}"
            terminal.result(f"{summary.run}, best at step {summary.best_step:,}: {scores}.")
        if (accuracy := summary.val_preference_accuracy) is not None:
            terminal.result(f"It prefers the chosen answer in {accuracy:.1%} of held-out pairs.")
        if losses := [f"{loss:.4f}" for loss in summary.val_future_losses if loss is not None]:
            terminal.result(f"Loss of the future-token heads: {', '.join(losses)}.")

    def print_next_command(self, summary: Summary) -> None:
        run, plan = quoted(summary.run), self._started
        if summary.stop_reason == "signal":
            terminal.note(
                f"Go on with: {resume_command(summary.run, plan.config.train.reward if plan else [])}"
            )
        elif summary.val_reward is not None:
            terminal.note(f"Next, read its best and worst replies: gptcli inspect run {run}")
        elif "val_macro_f1" in summary.figures:
            terminal.note(f"Next: gptcli classify -m {run} --rows TABLE --out labelled.csv")
        elif plan and (plan.bare_prompts or plan.example):
            terminal.note(f"Next: gptcli generate -m {run} --temperature 0.7{' PROMPT' * plan.bare_prompts}")
        else:
            prompt = " PROMPT" if plan and plan.needs_prompt else ""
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
    _, *lines = _plan_lines(plan)  # there is no run yet
    memory = byte_size(estimate.memory_per_device)
    lines += [
        ("tokens", f"{estimate.tokens:,} in all"),
        ("memory", f"about {memory} a device, for micro-batches of {estimate.micro_batch_size:,}"),
        ("time", f"about {duration(estimate.seconds)}, going by a short timing of this device"),
    ]
    terminal.result("\n".join(f"{label:<10} {text}" for label, text in lines))


def _plan_lines(plan: Started) -> Iterator[tuple[str, str]]:
    """The lines of the plan, each with its label."""
    arch, model, train, details = plan.arch, plan.config.model, plan.config.train, dict(plan.details)
    yield "run", plan.run + f", resumed at step {plan.step:,}" * (plan.step > 0)
    sizes = f"{byte_size(plan.train_bytes)} to train on, {byte_size(plan.val_bytes)} held out"
    yield "text", f"{plan.data}: {sizes}"
    has_prompts = bool(plan.config.data.prompts_only)
    if plan.example or has_prompts:
        yield "prompts" if has_prompts else "examples", _counts(plan.counts)
    tokens = f", {plan.train_tokens:,} tokens" * (not has_prompts)
    yield "tokenizer", f"{plan.tokenizer}, {arch.vocab_size:,} entries{tokens}"
    if plan.config.data.control_tokens:
        yield "", "control tokens that the text spells out are read as those tokens"
    if end := plan.answer_end:
        yield "", f"answers end in {end}, as the model never learned the end token of its chat template"

    adapters = f", {plan.trainable_parameters:,} trained as LoRA" if train.lora else ""
    size = f"{plan.parameters:,} parameters{adapters}{details.pop('model', '')}"
    heads = _plural(arch.heads, "head") + f" ({arch.kv_heads} KV)" * (arch.kv_heads != arch.heads)
    shape = f"{_plural(arch.layers, 'layer')}, width {arch.width}, {heads}, context {model.context}"
    yield "model", f"{train.start_from or arch.family}, {size}: {shape}"

    steps = f"{'about ' * (train.time is not None)}{plan.planned_steps:,} steps"
    batch = _plural(train.batch_size, "prompt" if has_prompts else "sequence")
    epochs = f"{plan.epochs:.1f}" if plan.epochs >= 0.05 else "under 0.1"
    peaks = {"Muon": train.muon_lr if train.optimizer == "muon" else None, "AdamW": train.lr}
    rates = ", ".join(f"{name} {rate * train.lr_scale:g}" for name, rate in peaks.items() if rate)
    yield "training", f"{steps} of {batch} ({epochs} epochs), {rates}, dropout {model.dropout:g}"
    yield from details.items()
    yield "device", f"{plan.ranks} ranks ({train.parallel}), each " * (plan.ranks > 1) + plan.device
    yield "engine", plan.engine

    if plan.example:
        yield "example", "what is scored is between ⟦ and ⟧; gptcli inspect data shows more"
        parts = (f"⟦{_abridged(text)}⟧" if scored else _abridged(text) for text, scored in plan.example[-6:])
        for line in ("… " * (len(plan.example) > 6) + "".join(parts)).rstrip("\n").split("\n"):
            yield "", f"| {line}".rstrip()


def _plural(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _figures(figures: Figures) -> str:
    return "".join(
        f", {name.removeprefix('val_').replace('_', ' ')} {value:.3f}" for name, value in figures.items()
    )


def _counts(found: dict[str, Any]) -> str:
    others = {"without their oldest turns": found["cut"], "left out": sum(found["left_out"].values())}
    text = f"{found['training_examples']:,} to learn, {found['validation_examples']:,} held out"
    return text + "".join(f", {count:,} {what}" for what, count in others.items() if count)


def _clipped(text: str | None, width: int) -> str:
    return repr(text if text is None or len(text) <= width else text[:width] + "…")


def _abridged(text: str) -> str:
    return text if len(text) <= 400 else f"{text[:200]} … {text[-200:]}"
