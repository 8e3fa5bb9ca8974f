"""`gptcli eval`."""

import dataclasses
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gptcli.cli import options, terminal
from gptcli.cli.meter import Meter
from gptcli.cli.options import Flags, argument, config_flags, valued
from gptcli.errors import InputError, notes

if TYPE_CHECKING:
    from gptcli.config.schema import DataConfig, EvalConfig

GATE_MISSED = 3
_GATES = {"max_loss": "loss", "max_bpb": "bits_per_byte", "min_accuracy": "accuracy"}
# What a line for each model shows.
_COMPARED = ("loss", "perplexity", "bits/byte", "accuracy", "normalised", "difference", "verdict")

_VERDICTS = {
    "better": "better than the baseline, beyond noise",
    "worse": "worse than the baseline, beyond noise",
    "within noise": "within noise: this data does not tell the two apart",
    "unknown": "unknown: the text is too short to tell a difference from noise",
}


@config_flags(
    task=valued("NAME", "text (the default), answer, preference, last-word or choice."),
    baseline=valued("MODEL", "Compare with this model, and say if it is beyond noise."),
    mistakes=valued("FILE", "Write the examples that it gets wrong, as JSONL."),
    max_tokens=valued("N", "The most tokens of an answer. Default: by the true one."),
    **options.WINDOWS,
    batch_size=valued("N", "Windows or examples at once."),
    limit=valued("N", "Only the first N examples or documents."),
    max_loss=valued("X", "Exit with 3 if the loss is higher."),
    max_bpb=valued("X", "Exit with 3 if bits per byte are higher."),
    min_accuracy=valued("X", "Exit with 3 if the accuracy is lower."),
    **options.ADAPTER,
    **options.ENGINE,
)
def evaluate(
    flags: Flags,
    data: Annotated[
        list[str] | None, argument("DATA", "What to score. Default: the run's validation text.")
    ] = None,
    models: options.ModelNames = None,
) -> None:
    """Score a model, or several, on text or on a task.

    \b
    Examples:
      gptcli eval
      gptcli eval other.txt -m runs/bard --max-bpb 2.3
      gptcli eval other.txt -m runs/modern -m runs/classic
      gptcli eval test.jsonl --task answer --min-accuracy 0.9 --mistakes wrong.jsonl
      gptcli eval test.jsonl -m runs/tuned --baseline HuggingFaceTB/SmolLM2-135M-Instruct
      gptcli eval lambada.jsonl --task last-word -m openai-community/gpt2
    """
    names = list(dict.fromkeys(models or ()))
    configs = [flags.config("eval", path=data, model=name) for name in names] or [
        flags.config("eval", path=data)
    ]
    shared, several = configs[0].eval, len(configs) > 1
    _check_gates_apply(shared)
    if not shared.path and any(
        text.startswith(("data.path=", "data.val=")) for text in flags.assignments or ()
    ):
        raise InputError("data.path and data.val are for training. Name the text to score: gptcli eval FILE")
    if several and shared.mistakes is not None:
        raise InputError("--mistakes is for one model. To score a second beside it, use --baseline.")
    if several and not shared.path:
        _warn_of_different_texts(names)

    missed = []
    with _rereadable(shared.path) if several else nullcontext(shared.path) as paths:
        for config in configs:
            score = _score(config.eval, paths, config.data)
            with suppress(SystemExit):  # a closed pipe must not open a gate
                if flags.as_json:
                    terminal.result_json(score)
                elif several:
                    figures = (f"{label} {text}" for label, text in _lines(score) if label in _COMPARED)
                    terminal.result("  ".join([score["model"].ljust(max(map(len, names))), *figures]))
                else:
                    terminal.result("\n".join(f"{label:<14} {text}" for label, text in _lines(score)))
            missed += _missed_gates(shared, score, f" by {score['model']}" if several else "")
    for message in missed:
        terminal.note(message)
    if missed:
        raise typer.Exit(GATE_MISSED)


def _score(settings: "EvalConfig", paths: list[str], reading: "DataConfig") -> dict[str, Any]:
    from gptcli.api import evaluating
    from gptcli.api.loaded import LoadedModel

    done = 0
    with Meter() as meter:

        def on_progress(more: int, total: int) -> None:
            nonlocal done
            done += more
            meter.show(done / total, "scoring")

        return dataclasses.asdict(
            evaluating.evaluate(LoadedModel(settings), paths, reading, settings, on_progress)
        )


@contextmanager
def _rereadable(paths: list[str]) -> Iterator[list[str]]:
    """The paths, with a copy in place of stdin or a pipe, which only the first model could read."""
    with tempfile.TemporaryDirectory() as folder:
        copies = {}
        for path in dict.fromkeys(paths):
            if path == "-" or Path(path).is_fifo():
                copy = Path(tempfile.mkdtemp(dir=folder), "stdin" if path == "-" else Path(path).name)
                with (
                    nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as pipe,
                    copy.open("wb") as file,
                ):
                    shutil.copyfileobj(pipe, file)
                copies[path] = str(copy)
        yield [copies.get(path, path) for path in paths]


def _warn_of_different_texts(models: list[str]) -> None:
    from gptcli.checkpoint.locating import run_of

    if len({run.validation_hash() for run in map(run_of, models) if run} - {None}) > 1:
        notes.warning(
            "These models have different validation texts, so their scores cannot be compared. "
            "Name one text for all of them: gptcli eval FILE"
        )


def _check_gates_apply(settings: "EvalConfig") -> None:
    """Refuse a gate on a measure that the task lacks, since it would pass a broken model."""
    for gate, measure in _GATES.items():
        if getattr(settings, gate) is not None and (measure == "accuracy") == (settings.task == "text"):
            raise InputError(
                f"--{gate.replace('_', '-')} does not apply: --task {settings.task} has no {measure}."
            )


def _missed_gates(settings: "EvalConfig", score: dict[str, Any], by_whom: str) -> list[str]:
    return [
        f"Gate missed{by_whom}: {measure} is {score[measure]:.4f}, "
        f"and --{gate.replace('_', '-')} is {limit:g}."
        for gate, measure in _GATES.items()
        if (limit := getattr(settings, gate)) is not None
        and (score[measure] > limit if gate.startswith("max") else score[measure] < limit)
    ]


def _lines(score: dict[str, Any]) -> list[tuple[str, str]]:
    if "baseline" not in score:
        return _own_lines(score)
    baseline, interval = score["baseline"], score["difference_ci95"]
    measure, name = ("bits/byte", "bits_per_byte") if "loss" in score else ("accuracy", "accuracy")
    spread = f" (95%: {interval[0]:+.4f} to {interval[1]:+.4f})" if interval else ""
    return [
        *_own_lines(score),
        ("baseline", f"{baseline['model']}, {measure} {baseline[name]:.4f}"),
        ("difference", f"{score['difference']:+.4f}{spread}"),
        ("verdict", _VERDICTS[score["verdict"]]),
    ]


def _own_lines(score: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [("model", score["model"])]
    if "loss" in score:
        interval = score["bits_per_byte_ci95"]
        spread = f" (95%: {interval[0]:.4f} to {interval[1]:.4f})" if interval else ""
        return [
            *lines,
            (
                "text",
                "{bytes:,} bytes, {tokens:,} tokens, context {context}, stride {stride}".format(**score),
            ),
            ("loss", f"{score['loss']:.4f} nats a token"),
            ("perplexity", f"{score['perplexity']:,.2f}"),
            ("bits/byte", f"{score['bits_per_byte']:.4f}{spread}"),
            (score["compressor"], f"{score['compressor_bits_per_byte']:.4f} bits/byte on the same text"),
            *(
                (f"token t+{ahead}", f"{loss:.4f} nats a token, by a future-token head")
                for ahead, loss in enumerate(score["future_losses"], 2)
                if loss is not None
            ),
        ]
    lines.append(("examples", f"{score['examples']:,}"))
    for name, label in (("accuracy", "accuracy"), ("accuracy_norm", "normalised")):
        if name in score:
            error = score[f"{name}_stderr"]
            lines.append((label, f"{score[name]:.4f}" + ("" if error is None else f" ± {error:.4f}")))
    if score.get("cut_short"):
        lines.append(("cut short", f"{score['cut_short']:,} did not end in time, and count as wrong"))
    if "perplexity" in score:
        lines.append(("perplexity", f"{score['perplexity']:,.2f}"))
    return lines
