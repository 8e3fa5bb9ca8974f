"""A run's history, read from its folder: metrics, samples and settings. This imports no torch."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gptcli.checkpoint.format import read_manifest
from gptcli.checkpoint.runs import RunFolder, RunRecord
from gptcli.config.schema import Config, DataConfig
from gptcli.errors import InputError, notes

if TYPE_CHECKING:
    from gptcli.evaluation.class_scores import Predictions

Line = dict[str, Any]
NEXT_TOKEN_LOSS, DPO_LOSS, HEADS_LOSS = "validation loss", "DPO validation loss", "heads' validation loss"
CLASS_LOSS = "labels' validation loss"
ENTROPY, TEACHER_KL = "replies' entropy", "KL to the teacher"  # of a model that answers prompts itself

_STEP_FIELDS = ("step", "train_loss", "lr", "tokens", "tokens_per_second", "seconds")
_EVALUATION_FIELDS = ("step", "val_loss", "best")
_SUMMARY_NUMBERS = ("steps", "best_step", "tokens", "parameters", "seconds", "tokens_per_second")
_SUMMARY_SCORES = ("train_loss", "val_loss", "val_bits_per_byte", "val_preference_accuracy")
_CLASSIFIER_SCORES = ("val_accuracy", "val_macro_f1", "val_calibration_error")
_REWARD_SCORES = ("val_reward", "start_val_reward", "seconds_per_step")
_REWARD_STEP_FIELDS, _REWARD_EVALUATION_FIELDS = ("reward", "length", "useful_groups"), ("val_reward",)
_HELD_OUT_CHARS = 100_000
_BYTES_FOR_A_RATIO = 1_000_000
_ENDINGS = {"steps": "finished", "time": "finished on time", "early_stop": "stopped early"}


@dataclass
class LoggedSample:
    step: int | None
    text: str
    final: bool = False  # from the best checkpoint, when the run ended
    words: int = 0
    copied_words: int | None = None  # None until it is compared with the training text
    copied_spans: list[tuple[int, int]] = field(default_factory=list)

    @property
    def copied(self) -> float | None:
        return None if self.copied_words is None else self.copied_words / max(self.words, 1)

    @property
    def stretches(self) -> Iterator[tuple[str, bool]]:
        """The whole text in parts, each with whether it is copied."""
        done = 0
        for start, end in self.copied_spans:
            yield self.text[done:start], False
            yield self.text[start:end], True
            done = end
        yield self.text[done:], False


class ScoredReply(NamedTuple):
    step: int
    prompt: str
    text: str
    reward: float


@dataclass
class History:
    folder: RunFolder
    record: RunRecord
    config: Config | None
    steps: dict[str, np.ndarray]  # a column for each field of metrics.jsonl
    evaluations: dict[str, np.ndarray]
    samples: list[LoggedSample]
    held_out: LoggedSample  # the start of the validation text: how much real text repeats the training text
    why_unmeasured: str | None = "it was not asked for."  # why the samples were not compared
    predictions: "Predictions | None" = None  # a classifier's, for its held-out rows
    replies: list[ScoredReply] = field(default_factory=list)  # the best and the worst of each evaluation

    @property
    def has_reward(self) -> bool:
        return "val_reward" in self.evaluations

    @property
    def kept_replies(self) -> list[ScoredReply]:
        """The best and the worst held-out replies of the best step, which show whether the model cheats."""
        return [reply for reply in self.replies if reply.step == self.figures["best_step"]]

    @property
    def name(self) -> str:
        return str(self.folder.path)

    @property
    def status(self) -> str:
        if self.record.summary is None:
            return "unfinished"
        return _ENDINGS.get(str(self.record.summary.get("stop_reason")), "finished")

    @property
    def figures(self) -> dict[str, Any]:
        """The summary's numbers or, until there is one, what the metrics say so far."""
        figures: dict[str, Any] = dict.fromkeys(_SUMMARY_NUMBERS + _SUMMARY_SCORES + _CLASSIFIER_SCORES)
        figures |= dict.fromkeys(_REWARD_SCORES * self.has_reward)
        figures["steps"] = 0
        if len(self.steps["step"]):
            last = {name: column.item(-1) for name, column in self.steps.items()}
            figures |= {name: last[name] for name in ("seconds", "tokens_per_second", "train_loss")}
            figures |= {"steps": int(last["step"]), "tokens": int(last["tokens"])}
        if len(best := np.flatnonzero(self.evaluations["best"])):
            figures["best_step"] = int(self.evaluations["step"][best[-1]])
            if self.logged_loss == NEXT_TOKEN_LOSS:  # another kind is no estimate of the final score
                figures["val_loss"] = self.evaluations["val_loss"].item(best[-1])
            if self.has_reward:
                rewards = self.evaluations["val_reward"]
                figures |= {"val_reward": rewards.item(best[-1]), "start_val_reward": rewards.item(0)}
        summary = self.record.summary or {}
        if isinstance(summary.get("figures"), dict):  # the method's own
            summary = summary | summary["figures"]
        return figures | {name: summary[name] for name in figures if _is_number(summary.get(name))}

    @property
    def is_scored(self) -> bool:
        """Whether the best checkpoint has its final score, on the whole validation text."""
        return _is_number((self.record.summary or {}).get("val_loss"))

    @property
    def sampled_loss(self) -> float | None:
        """The loss that was logged at the best step, on a fixed sample of the validation text."""
        at_best = self.evaluations["val_loss"][self.evaluations["step"] == self.figures["best_step"]]
        return at_best.item(-1) if len(at_best) else None

    @property
    def sampled_bits_per_byte(self) -> float | None:
        loss, scale = self.sampled_loss, self.bits_per_byte_per_nat
        return None if loss is None or scale is None else loss * scale

    @cached_property
    def logged_loss(self) -> str:
        """The kind of the logged validation loss. The final score is always the next-token loss."""
        if self.config and self.config.train.heads_only:
            return HEADS_LOSS
        if self.has_reward or (self.config and self.config.train.reward):
            return ENTROPY
        if self.config and self.config.data.prompts_only:
            return TEACHER_KL
        first = next(_records(self.folder.validation), {})
        if "label" in first or (self.config and self.config.data.label_field):
            return CLASS_LOSS
        has_pairs = "rejected" in first
        is_dpo = has_pairs and (self.config is None or self.config.train.start_from is not None)
        return DPO_LOSS if is_dpo else NEXT_TOKEN_LOSS

    @property
    def copied(self) -> float | None:
        """The share of all the samples' words that are copied from the training text."""
        if self.why_unmeasured:
            return None
        words = sum(sample.words for sample in self.samples)
        return sum(sample.copied_words or 0 for sample in self.samples) / max(words, 1)

    @property
    def settings(self) -> dict[str, Any]:
        return self.config.flat(only_set=True) if self.config else {}

    @cached_property
    def edits(self) -> dict[str, str] | None:
        """The edits to the model's code that the last checkpoint records. None if there is none to read."""
        try:
            return read_manifest(self.folder.checkpoint(self.folder.saved_steps()[-1])).edits
        except (InputError, IndexError):
            return None

    @cached_property
    def bits_per_byte_per_nat(self) -> float | None:
        """The factor that turns a logged loss into bits per byte, which does not depend on the tokenizer."""
        if self.logged_loss in (DPO_LOSS, CLASS_LOSS, ENTROPY, TEACHER_KL):  # which score no given text
            return None
        figures = self.figures
        if figures["val_bits_per_byte"] and figures["val_loss"]:
            return figures["val_bits_per_byte"] / figures["val_loss"]
        try:
            return _tokens_per_byte(self.folder) / math.log(2)
        except (InputError, OSError, ValueError, ZeroDivisionError):
            return None  # nothing is saved yet, or the folder is damaged


def _tokens_per_byte(folder: RunFolder) -> float:
    """The scored tokens of the validation text over their bytes, as the final score will count them."""
    from gptcli.checkpoint.without_weights import load_without_weights
    from gptcli.data.documents import DocumentReader
    from gptcli.data.example_tokens import ExampleEncoder
    from gptcli.data.examples import Example

    model = load_without_weights(str(folder.path))
    control_tokens = (folder.read_record().resolved or {}).get("data.control_tokens", False)
    examples = ExampleEncoder(model.tokenizer, model.chat_template, control_tokens)
    texts, sizes = examples.text, np.array(model.tokenizer.byte_counts)
    documents = DocumentReader([str(folder.validation)], DataConfig()).read(by_line=False)
    tokens = size = 0
    for number, document in enumerate(documents):
        if isinstance(document, Example):
            sequences = [each.marked for each in examples.sequences(document)]
            scored = np.concatenate([marked.tokens[marked.scored] for marked in sequences])
        else:
            scored = np.concatenate([*texts.encode_document(document, texts.opening(first=number == 0))])
            tokens += number > 0  # the token between two texts is scored, and has no bytes
        tokens, size = tokens + len(scored), size + int(sizes[scored].sum())
        if size >= _BYTES_FOR_A_RATIO:
            break
    return tokens / size


def read_history(path: Path) -> History:
    folder = RunFolder(path)
    if not folder.exists():
        raise InputError(f"{path} is not a run: it has no run.json, which `gptcli train` writes first.")
    record = folder.read_record()
    metrics = list(_records(folder.metrics, _is_metric))
    steps = _columns([line for line in metrics if "train_loss" in line], _STEP_FIELDS, _REWARD_STEP_FIELDS)
    evaluated = [line for line in metrics if "train_loss" not in line]
    evaluations = _columns(evaluated, _EVALUATION_FIELDS, _REWARD_EVALUATION_FIELDS)
    logged = list(_records(path / "samples.jsonl", _is_sample))
    samples = [LoggedSample(line["step"], line["text"]) for line in logged if "reward" not in line]
    held_out = LoggedSample(None, _held_out_text(folder))
    history = History(folder, record, _config(folder), steps, evaluations, samples, held_out)
    history.replies = [
        ScoredReply(line["step"], str(line.get("prompt")), line["text"], line["reward"])
        for line in logged
        if _is_number(line.get("reward"))
    ]
    if isinstance(text := (record.summary or {}).get("sample"), str) and not history.has_reward:
        history.samples.append(LoggedSample(history.figures["best_step"], text, final=True))
    _warn_of_missing_parts(history)
    return history


def _warn_of_missing_parts(history: History) -> None:
    """Warn of a file that is gone or cut short, which leaves no bad line to notice."""
    folder = history.folder
    logged, saved = int(history.steps["step"].max(initial=0)), max(folder.saved_steps(), default=0)
    if history.record.summary is not None and logged < saved:
        notes.warning(f"{folder.metrics} is missing or cut short: it has {logged:,} of {saved:,} steps.")
    if history.record.validation_sha256 is not None:
        try:
            folder.verified_validation()
        except InputError as error:
            notes.warning(str(error).partition(" Copy it again")[0])


def _is_metric(line: Line) -> bool:
    names = _STEP_FIELDS if "train_loss" in line else _EVALUATION_FIELDS
    return all(_is_number(line.get(name)) for name in names)


def _is_sample(line: Line) -> bool:
    return isinstance(line.get("step"), int) and isinstance(line.get("text"), str)


def _config(folder: RunFolder) -> Config | None:
    try:
        return folder.read_config()
    except InputError as error:
        notes.warning(f"{error} The report has no settings for this run.")
        return None


def _held_out_text(folder: RunFolder) -> str:
    texts, size = [], 0
    for line in _records(folder.validation):
        messages = line.get("messages")
        turns = messages if isinstance(messages, list) else []
        fields = [turn.get("content") for turn in turns if isinstance(turn, dict)]
        texts += [text for text in fields or line.values() if isinstance(text, str)]
        size += len(texts[-1]) if texts else 0
        if size >= _HELD_OUT_CHARS:
            break
    return "\n".join(texts)[:_HELD_OUT_CHARS]


def _records(path: Path, is_sound: Callable[[Line], bool] = bool) -> Iterator[Line]:
    """The lines of a JSONL file, if there is one. The last may be half written."""
    if not path.is_file():
        return
    damaged = 0
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict) and is_sound(record):
                yield record
            elif line.endswith(b"\n") and line.strip():
                damaged += 1
    if damaged:
        notes.warning(f"{path}: left out {damaged:,} damaged line{'s' * (damaged > 1)}.")


def _columns(lines: list[Line], names: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, np.ndarray]:
    names += tuple(name for name in optional if lines and all(_is_number(line.get(name)) for line in lines))
    return {name: np.array([line[name] for line in lines], np.float64) for name in names}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e30  # which NaN is not
