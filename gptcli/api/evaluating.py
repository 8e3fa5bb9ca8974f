"""`gptcli eval` and `Model.evaluate`: read the data once, score each model on it, and compare."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gptcli.api.evaluating_classes import HELD_OUT, grade_classifiers
from gptcli.api.evaluating_rewards import grade_rewards
from gptcli.api.loaded import LoadedModel
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.locating import run_of
from gptcli.checkpoint.runs import RunFolder
from gptcli.config.loading import load_section
from gptcli.config.schema import DataConfig, SamplingConfig, ScoringConfig, WithModel
from gptcli.config.values import is_in_file
from gptcli.data.documents import DocumentReader
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Document, Example
from gptcli.data.prompts import read_examples, read_questions
from gptcli.data.readers.sources import CHECKPOINT_MANIFEST, RUN_RECORD, STDIN
from gptcli.data.tokens import TextEncoder, settle_control_tokens
from gptcli.errors import InputError, notes
from gptcli.evaluation.answers import AnswerRequest, AnswerScore, GeneratedAnswer, score_answers
from gptcli.evaluation.class_scores import ClassifierScore
from gptcli.evaluation.comparison import compare_rewards, compare_tasks, compare_texts
from gptcli.evaluation.preferences import score_preferences
from gptcli.evaluation.reward_scores import RewardScore
from gptcli.evaluation.scoring import encoder_of
from gptcli.evaluation.statistics import LossCells
from gptcli.evaluation.tasks import ChoiceScore, Graded, LastWordScore, score_task
from gptcli.evaluation.text import TextScore, bytes_to_score, score_text
from gptcli.generation.decoding import Decoder
from gptcli.generation.prompts import Prompt, text_prompt
from gptcli.generation.sequence import Sample
from gptcli.storage.atomic import atomically

Score = TextScore | LastWordScore | ChoiceScore | AnswerScore | ClassifierScore | RewardScore
_FIELD_KEYS = ("text_field", "prompt_field", "answer_field", "list_field")
ProgressListener = Callable[[float], object]  # called with the share of the work that is done


def evaluate(
    model: LoadedModel,
    paths: Sequence[str],
    reading: DataConfig,
    options: ScoringConfig,
    on_progress: ProgressListener,
    baseline: LoadedModel | None = None,
) -> Score:
    """Score a model and any baseline on `paths`, or by default on the model's validation text."""
    if baseline is None and options.baseline is not None:
        # As it is stored, so that a model can be compared with itself rounded or adapted.
        placement = {"device": model.device, "threads": model.threads, "engine": model.engine_choice}
        baseline = LoadedModel(load_section(WithModel, "generate", placement | {"model": options.baseline}))
    models = [model] if baseline is None else [model, baseline]
    if options.reward:
        return _evaluate_rewards(models, paths, reading, options, on_progress)
    if options.temperature is not None:
        notes.warning("--temperature has no effect without --reward.")
    if any(each.checkpoint.classes for each in models):
        return _evaluate_classifiers(models, paths, reading, options, on_progress)
    if reading.label_field or reading.template:
        raise InputError(
            f"--label and --template are for a classifier, and {model.name} is a language model."
        )
    _check_options_apply(options)
    if paths:
        reader = DocumentReader(paths, reading)
        _read_as_in_training(reader, model.trained_as)
    else:
        paths, reading = _own_validation_text(model.trained_as, options)
        reader = DocumentReader(paths, reading)
    if options.task == "text":
        return _evaluate_text(models, reader, options, on_progress)

    if options.mistakes is not None:
        _check_can_write(Path(options.mistakes), paths, models)
    items = (read_examples if options.task in ("answer", "preference") else read_questions)(reader, options)
    tell = _counting(on_progress, len(items) * len(models))
    graded = [_grade(each, items, reader.options, options, tell) for each in models]
    if options.mistakes is not None:
        _write_mistakes(Path(options.mistakes), *graded)
    return compare_tasks(*graded) if baseline else graded[0].score


def _evaluate_classifiers(
    models: list[LoadedModel],
    paths: Sequence[str],
    reading: DataConfig,
    options: ScoringConfig,
    on_progress: ProgressListener,
) -> ClassifierScore:
    if "task" in options.model_fields_set:
        name = next(model.name for model in models if model.checkpoint.classes)
        raise InputError(
            f"{name} is a classifier, which `gptcli classify` runs, so it has no --task {options.task}. "
            "Leave that out, to score its labels."
        )
    for name in ("context", "stride", "max_tokens"):
        if getattr(options, name) is not None:
            notes.warning(f"--{name.replace('_', '-')} has no effect on a classifier.")
    if not paths:
        paths, reading = _own_validation_text(models[0].trained_as, options)[0], HELD_OUT
    if options.mistakes is not None:
        _check_can_write(Path(options.mistakes), paths, models)
    graded = grade_classifiers(models, paths, reading, options, on_progress)
    if options.mistakes is not None:
        _write_mistakes(Path(options.mistakes), *graded)
    return compare_tasks(*graded) if len(graded) > 1 else graded[0].score


def _evaluate_rewards(
    models: list[LoadedModel],
    paths: Sequence[str],
    reading: DataConfig,
    options: ScoringConfig,
    on_progress: ProgressListener,
) -> RewardScore:
    for model in models:
        model.checkpoint.check_language_model()
    if "task" in options.model_fields_set or reading.label_field or reading.template:
        raise InputError("--reward scores replies to prompts, so it takes no --task, --label or --template.")
    for name in ("context", "stride"):
        if getattr(options, name) is not None:
            notes.warning(f"--{name} has no effect with --reward.")
    if is_held_out := not paths:
        paths, reading = _own_validation_text(models[0].trained_as, options)
    if options.mistakes is not None:
        checkers = [name.rpartition(":")[0] for name in options.reward if is_in_file(name)]
        _check_can_write(Path(options.mistakes), [*paths, *checkers], models)
    graded = grade_rewards(models, paths, reading, options, on_progress, is_held_out=is_held_out)
    if options.mistakes is not None:
        _write_mistakes(Path(options.mistakes), *graded)
    return compare_rewards(*graded) if len(graded) > 1 else graded[0].score


def _counting(on_progress: ProgressListener, total: int) -> Callable[[int], object]:
    """A listener for amounts of finished work, which reports their sum as a share of `total`."""
    done = 0

    def add(more: int) -> None:
        nonlocal done
        done += more
        on_progress(done / total)

    return add


def _evaluate_text(
    models: list[LoadedModel], reader: DocumentReader, options: ScoringConfig, on_progress: ProgressListener
) -> TextScore:
    # The first model decides what a document is, so that both are scored on the same bytes.
    documents = reader.options.documents
    by_line = (models[0].checkpoint.documents if documents == "auto" else documents) == "line"
    read_quietly = partial(reader.read, by_line=by_line, tell=lambda note: None)
    tell = _counting(on_progress, max(bytes_to_score(read_quietly(), options), 1) * len(models))
    results: list[Any] = []
    for model in models:
        cells = LossCells() if len(models) > 1 else None
        beginnings = (each if isinstance(each, Example) else next(iter(each)) for each in read_quietly())
        encoder = _encoder(model.checkpoint, reader.options, beginnings)
        texts, engine = read_quietly() if results else reader.read(by_line=by_line), model.engine
        with model.computing("Lower --batch-size or --context."):
            score = score_text(engine, model.checkpoint, texts, options, tell, encoder=encoder, cells=cells)
        results += [score, cells]
    return compare_texts(*results) if len(models) > 1 else score


def _grade(
    model: LoadedModel, items: Any, reading: DataConfig, options: ScoringConfig, tell: Callable[[int], object]
) -> Graded:
    engine, checkpoint = model.engine, model.checkpoint
    examples = items.values() if isinstance(items, dict) else ()
    shared: dict[str, Any] = {"encoder": _encoder(checkpoint, reading, examples), "on_progress": tell}
    if options.task == "answer":
        generate = partial(_greedy_replies, model.decoder, options.batch_size)
        with model.computing("Lower --batch-size or --max-tokens."):
            return score_answers(checkpoint, items, generate, max_tokens=options.max_tokens, **shared)
    with model.computing("Lower --batch-size or --context."):
        if options.task == "preference":
            return score_preferences(engine, checkpoint, items, options, **shared)
        return score_task(engine, checkpoint, items, options, tell)


def _encoder(checkpoint: Checkpoint, reading: DataConfig, documents: Iterable[Document]) -> ExampleEncoder:
    control_tokens = settle_control_tokens(reading.control_tokens, documents, checkpoint.tokenizer)
    return encoder_of(checkpoint, control_tokens)


def _read_as_in_training(reader: DocumentReader, model: str) -> None:
    """Give the reader the names of the fields that the model's run read, if the data has those too."""
    given, run = reader.options, run_of(model)
    stored = (run.read_record().resolved or {}) if run else {}
    if stored.get("data.control_tokens") is True:
        reader.options = given = given.fill(control_tokens=True)
    names = {key: stored[f"data.{key}"] for key in _FIELD_KEYS if stored.get(f"data.{key}", "text") != "text"}
    if not names or not given.model_fields_set.isdisjoint(_FIELD_KEYS):
        return
    reader.options = given.model_copy(update=names)
    try:
        next(reader.read(by_line=False, tell=lambda note: None))
    except InputError:
        reader.options = given


def _greedy_replies(
    decoder: Decoder, batch_size: int | None, requests: Sequence[AnswerRequest], max_tokens: int
) -> Iterator[tuple[int, GeneratedAnswer]]:
    options = SamplingConfig(temperature=0, max_tokens=max_tokens, batch_size=batch_size, seed=0)
    tokenizer = decoder.checkpoint.tokenizer
    spell = TextEncoder(tokenizer).spell
    prompts = [
        # A superword may reach from a plain prompt into its answer, so that prompt is healed.
        text_prompt(request.text, decoder.checkpoint, options)
        if tokenizer.spans_words and not request.templated
        else Prompt(request.text, request.tokens, request.end_ids)
        for request in requests
    ]
    for event in decoder.run(prompts, options):
        if isinstance(event, Sample):
            ended = event.finish_reason == "eos"
            # A sample's own text lacks control tokens, of which some templates build their tool calls.
            text = event.text if tokenizer.spans_words else spell(event.token_ids[: -1 if ended else None])
            yield event.index, GeneratedAnswer(text, ended)


def _check_options_apply(options: ScoringConfig) -> None:
    if options.mistakes is not None and options.task == "text":
        raise InputError("--mistakes does not apply: --task text has no right answers. Add --task answer.")
    for name in ("context", "stride") if options.task == "answer" else ("max_tokens",):
        if getattr(options, name) is not None:
            notes.warning(f"--{name.replace('_', '-')} has no effect on --task {options.task}.")


def _own_validation_text(model: str, options: ScoringConfig) -> tuple[list[str], DataConfig]:
    run = run_of(model)
    if options.task in ("last-word", "choice") or (options.task != "text" and run is None):
        raise InputError(f"Name the file of examples: gptcli eval FILE --task {options.task}")
    if run is None:
        raise InputError(f"{model} has no validation text of its own. Name some: gptcli eval FILE")
    if not run.validation.exists():
        raise InputError(f"{run.validation} is missing. Copy it again, or name the text: gptcli eval FILE")
    stored = run.read_record().resolved or {}
    if stored.get("data.prompts_only") and not options.reward:
        raise InputError(
            f"{run.path} learned from prompts alone, so it has no text to score. Name some, or a checker "
            "for its replies: gptcli eval --reward FILE.py:NAME"
        )
    notes.info(f"Scoring the validation text of {run.path}.")
    control_tokens = stored.get("data.control_tokens", False)
    return [os.fspath(run.verified_validation())], DataConfig(control_tokens=control_tokens)


def _check_can_write(out: Path, paths: Sequence[str], models: list[LoadedModel]) -> None:
    """Refuse, before any work, a --mistakes file that cannot be written or would destroy something."""
    nearest = next(parent for parent in out.absolute().parents if os.path.lexists(parent))
    if str(out) == STDIN or (out.exists() and not out.is_file()) or not nearest.is_dir():
        raise InputError(f"--mistakes needs the name of a file to write, and {out} cannot be one.")
    if not out.exists():
        return
    file, data = out.resolve(), list(paths)
    for run in filter(None, (run_of(model.trained_as) for model in models)):
        with suppress(InputError):  # scoring does not need the config, so its damage is no reason to fail
            trained_on = run.read_config().data
            data += [*trained_on.path, *trained_on.val]
    if any(file.is_relative_to(Path(path).resolve()) for path in data):
        raise InputError(f"{out} is among the data. Give --mistakes another name.")
    run = RunFolder(file.parent)
    run_files = (RUN_RECORD, run.config.name, run.metrics.name, run.validation.name, "samples.jsonl")
    is_model = (file.parent / CHECKPOINT_MANIFEST).exists() or any(file.parent.glob("*.safetensors"))
    if (is_model and file.suffix != ".jsonl") or (run.exists() and file.name in run_files):
        raise InputError(f"{out} is a file of the model in {out.parent}. Give --mistakes another name.")


def _write_mistakes(out: Path, graded: Graded, baseline: Graded | None = None) -> None:
    wrong = [number for number, is_right in enumerate(graded.right) if not is_right]
    with atomically(out.resolve()) as partial_file, partial_file.open("w", encoding="utf-8") as file:
        for number in wrong:
            beside = {} if baseline is None else {"baseline_is_right": baseline.right[number]}
            file.write(json.dumps(graded.records[number] | beside, ensure_ascii=False) + "\n")
    notes.info(f"Wrote {len(wrong):,} mistake{'s' * (len(wrong) != 1)} to {out}.")
