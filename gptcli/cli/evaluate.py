"""`gptcli eval`: score each model, print the scores, and check the gates."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gptcli.cli import options, terminal
from gptcli.cli.meter import Meter
from gptcli.cli.options import Flags, argument, config_flags, option, valued
from gptcli.errors import InputError, notes

if TYPE_CHECKING:
    from gptcli.config.schema import EvalConfig

GATE_MISSED = 3
_GATES = {"max_loss": "loss", "max_bpb": "bits_per_byte", "min_accuracy": "accuracy", "min_reward": "reward"}
# The figures that are shown when several models get a line each.
_COMPARED = (
    "loss",
    "perplexity",
    "bits/byte",
    "accuracy",
    "normalised",
    "macro-F1",
    "reward",
    "difference",
    "verdict",
)

_VERDICTS = {
    "better": "better than the baseline, beyond noise",
    "worse": "worse than the baseline, beyond noise",
    "within noise": "within noise: this data does not tell the two apart",
    "unknown": "unknown: the text is too short to tell a difference from noise",
}


@config_flags(
    task=valued("NAME", "text (the default), answer, preference, last-word or choice."),
    reward=Annotated[
        list[str] | None, option("FILE.py:NAME", "Score its replies with this checker. Repeatable.")
    ],
    temperature=valued("T", "With --reward: draw the replies. Default: 0, the likeliest."),
    baseline=valued("MODEL", "Compare with this model, and say if it is beyond noise."),
    mistakes=valued("FILE", "Write the examples that it gets wrong, as JSONL."),
    max_tokens=valued("N", "The most tokens of an answer. Default: by the true one, or 256."),
    **options.WINDOWS,
    batch_size=valued("N", "Windows or examples at once."),
    limit=valued("N", "Only the first N examples or documents."),
    max_loss=valued("X", "Exit with 3 if the loss is higher."),
    max_bpb=valued("X", "Exit with 3 if bits per byte are higher."),
    min_accuracy=valued("X", "Exit with 3 if the accuracy is lower."),
    min_reward=valued("X", "Exit with 3 if the mean reward is lower."),
    **options.ADAPTER,
    **options.ENGINE,
)
def evaluate(
    flags: Flags,
    data: Annotated[
        list[str] | None, argument("DATA", "What to score. Default: the run's validation text.")
    ] = None,
    models: options.ModelNames = None,
    label: Annotated[
        str | None, option("COLUMN", "For a classifier: the true labels. Default: as trained.")
    ] = None,
    template: Annotated[
        str | None, option("TEXT", "For a classifier: each row's text, from {column}s.")
    ] = None,
) -> None:
    """Score a model, or several, on text, a task or a checker, or a classifier on labelled rows.

    \b
    Examples:
      gptcli eval
      gptcli eval other.txt -m runs/bard --max-bpb 2.3
      gptcli eval other.txt -m runs/modern -m runs/classic
      gptcli eval test.jsonl --task answer --min-accuracy 0.9 --mistakes wrong.jsonl
      gptcli eval test.jsonl -m runs/tuned --baseline HuggingFaceTB/SmolLM2-135M-Instruct
      gptcli eval test.csv -m runs/tickets --min-accuracy 0.9
      gptcli eval prompts.jsonl -m runs/brief --reward checks.py:brief --min-reward 0.9
      gptcli eval lambada.jsonl --task last-word -m openai-community/gpt2
    """
    names = list(dict.fromkeys(models or ()))
    gather = partial(options.gather_config, flags.config_file, flags.assignments)
    reading = {"label_field": label, "template": template}
    configs = [
        gather(eval=flags.keys | {"path": data, "model": name}, data=reading) for name in names or (None,)
    ]
    shared, several = configs[0].eval, len(configs) > 1
    if shared.reward or "task" in shared.model_fields_set:  # otherwise the model decides
        _check_gates_apply(shared, is_classifier=False)
    assigned = {text.partition("=")[0] for text in flags.assignments or ()}
    if not shared.path and assigned & {"data.path", "data.val"}:
        raise InputError("data.path and data.val are for training. Name the text to score: gptcli eval FILE")
    if not shared.path and (label or template):
        raise InputError("--label and --template describe a file. Name it: gptcli eval FILE")
    if several and shared.mistakes is not None:
        raise InputError("--mistakes is for one model. To score a second beside it, use --baseline.")
    if several and not shared.path:
        _warn_of_different_texts(names)

    from gptcli.api import evaluating
    from gptcli.api.loaded import LoadedModel
    from gptcli.data.readers.sources import STDIN, open_source

    # Only the first model could read a pipe, so several read a copy.
    pipes = {path for path in shared.path if several and (path == STDIN or Path(path).is_fifo())}
    copies = {path: open_source(path) for path in pipes}
    paths = [str(copies[path].path) if path in pipes else path for path in shared.path]
    missed = []
    for config in configs:
        model = LoadedModel(config.eval)
        _check_gates_apply(shared, is_classifier=model.checkpoint.classes is not None)
        with Meter() as meter:
            progress = partial(meter.show, status="scoring")
            scored = evaluating.evaluate(model, paths, config.data, config.eval, progress)
        del model  # before the next one is loaded
        score = dataclasses.asdict(scored)
        with suppress(SystemExit):  # a closed pipe must not open a gate
            if flags.as_json:
                terminal.result_json(score)
            elif several:
                figures = (f"{label} {text}" for label, text in _lines(score) if label in _COMPARED)
                terminal.result("  ".join([score["model"].ljust(max(map(len, names))), *figures]))
            else:
                terminal.result("\n".join(f"{label:<14} {text}" for label, text in _lines(score)))
                if "classes" in score:
                    _show_classes(score)
        missed += _missed_gates(shared, score, f" by {score['model']}" if several else "")
    for message in missed:
        terminal.note(message)
    if missed:
        raise typer.Exit(GATE_MISSED)


def _warn_of_different_texts(models: list[str]) -> None:
    from gptcli.checkpoint.locating import run_of

    if len({run.validation_hash() for run in map(run_of, models) if run} - {None}) > 1:
        notes.warning(
            "These models have different validation texts, so their scores cannot be compared. "
            "Name one text for all of them: gptcli eval FILE"
        )


def _check_gates_apply(settings: "EvalConfig", *, is_classifier: bool) -> None:
    """Refuse a gate on a measure that the task lacks, since it would pass a broken model."""
    if settings.reward:
        scored, measures = "--reward", ["reward"]
    elif is_classifier:
        scored, measures = "a classifier", ["accuracy"]
    else:
        scored = f"--task {settings.task}"
        measures = ["loss", "bits_per_byte"] if settings.task == "text" else ["accuracy"]
    for gate, measure in _GATES.items():
        if getattr(settings, gate) is not None and measure not in measures:
            flag, advice = "--" + gate.replace("_", "-"), " Add --reward." * (measure == "reward")
            raise InputError(f"{flag} does not apply: {scored} has no {measure}.{advice}")


def _missed_gates(settings: "EvalConfig", score: dict[str, Any], by_whom: str) -> list[str]:
    return [
        f"Gate missed{by_whom}: {measure} is {score[measure]:.4f}, "
        f"and --{gate.replace('_', '-')} is {limit:g}."
        for gate, measure in _GATES.items()
        if (limit := getattr(settings, gate)) is not None
        and (score[measure] > limit if gate.startswith("max") else score[measure] < limit)
    ]


def _lines(score: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The lines of a score, each with its label."""
    yield "model", score["model"]
    if "loss" in score:
        yield "text", "{bytes:,} bytes, {tokens:,} tokens, context {context}, stride {stride}".format(**score)
        yield "loss", f"{score['loss']:.4f} nats a token"
        yield "perplexity", f"{score['perplexity']:,.2f}"
        yield "bits/byte", _with_interval(score, "bits_per_byte", ".4f")
        yield score["compressor"], f"{score['compressor_bits_per_byte']:.4f} bits/byte on the same text"
        for ahead, loss in enumerate(score["future_losses"], 2):
            if loss is not None:
                yield f"token t+{ahead}", f"{loss:.4f} nats a token, by a future-token head"
    else:
        yield "examples", f"{score['examples']:,}"
        for name, label in (("accuracy", "accuracy"), ("accuracy_norm", "normalised"), ("reward", "reward")):
            if name in score:
                error = score[f"{name}_stderr"]
                yield label, f"{score[name]:.4f}" + ("" if error is None else f" ± {error:.4f}")
        if "classes" in score:
            yield from _classifier_lines(score)
        for name, mean in score["rewards"].items() if len(score.get("rewards", ())) > 1 else ():
            yield f"  {name}", "none" if mean is None else f"{mean:.4f}"
        if score.get("unscored"):
            yield "unscored", f"{score['unscored']:,} more got None from every reward"
        if score.get("cut_short"):
            fate = "count as far as they got" if "reward" in score else "count as wrong"
            yield "cut short", f"{score['cut_short']:,} did not end in time, and {fate}"
        if "perplexity" in score:
            yield "perplexity", f"{score['perplexity']:,.2f}"
    if baseline := score.get("baseline"):
        name = next(name for name in ("bits_per_byte", "reward", "accuracy") if name in score)
        measure = name.replace("_per_", "/")
        yield "baseline", f"{baseline['model']}, {measure} {baseline[name]:.4f}"
        yield "difference", _with_interval(score, "difference", "+.4f")
        yield "verdict", _VERDICTS[score["verdict"]]


def _classifier_lines(score: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "macro-F1", f"{score['macro_f1']:.4f}"
    yield "calibration", f"{score['calibration_error']:.4f} between confidence and accuracy, on average"
    for taken in score["coverage"]:
        text = "no rows"
        if taken["rows"]:  # the threshold is rounded down, so that it takes them all
            least = math.floor(taken["threshold"] * 1e4) / 1e4
            text = f"{taken['rows']:,} rows ({taken['share']:.1%}), with a confidence of {least:.4f} or more"
        yield f"{taken['precision']:.0%} precision", text


def _show_classes(score: dict[str, Any]) -> None:
    from gptcli.cli.inspect.tables import headings, table
    from gptcli.inspect.labels import shortened

    rows = [
        [
            shortened(name, 50),
            *(f"{each[key]:.3f}" for key in ("precision", "recall", "f1")),
            f"{each['count']:,}",
        ]
        for name, each in score["classes"].items()
    ]
    table([[], headings("class", "precision", "recall", "F1", "count"), *rows], "<>")
    if rows := [
        [f"{each['count']:,}", shortened(each["label"], 50), shortened(each["predicted"], 50)]
        for each in score["confusions"]
    ]:
        table([[], headings("mistakes", "true", "predicted"), *rows], "><")


def _with_interval(score: dict[str, Any], name: str, spec: str) -> str:
    ends = score[f"{name}_ci95"]
    return f"{score[name]:{spec}}" + (f" (95%: {ends[0]:{spec}} to {ends[1]:{spec}})" if ends else "")
