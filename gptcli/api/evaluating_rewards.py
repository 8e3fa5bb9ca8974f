"""`gptcli eval --reward`: each model answers the prompts, and the user's checker scores its replies."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gptcli.api.loaded import LoadedModel
from gptcli.checkpoint.locating import run_of
from gptcli.config.loading import load_section
from gptcli.config.schema import DataConfig, SamplingConfig, ScoringConfig
from gptcli.data.documents import DocumentReader
from gptcli.data.prompt_records import PromptRecord, read_prompt_records
from gptcli.data.readers.report import Report, show
from gptcli.errors import InputError
from gptcli.evaluation.reward_scores import score_replies
from gptcli.evaluation.rewards import Reply, Rewards
from gptcli.evaluation.tasks import Graded
from gptcli.generation.prompts import record_prompt
from gptcli.generation.sequence import Sample

_MOST_TOKENS = 256


def grade_rewards(
    models: list[LoadedModel],
    paths: Sequence[str],
    reading: DataConfig,
    options: ScoringConfig,
    on_progress: Callable[[float], object],
    *,
    is_held_out: bool,
) -> list[Graded]:
    """Score each model. On a run's own held-out prompts, replies are drawn as they were for its summary."""
    rewards, run = Rewards(options), run_of(models[0].trained_as)
    stored = (run.read_record().resolved or {}) if run else {}
    drawing = {"temperature": 0.0, "max_tokens": _MOST_TOKENS, "seed": 0}
    if is_held_out and stored.get("data.prompts_only"):
        drawing = {key: stored.get(f"train.{key}") or usual for key, usual in drawing.items()}
    given = options.model_dump(include={"temperature", "max_tokens", "batch_size"}, exclude_none=True)
    sampling = load_section(SamplingConfig, "generate", drawing | given)
    records = _read(DocumentReader(paths, reading), stored, options.limit)
    rewards.check(records)
    done, total = itertools.count(1), len(records) * len(models)
    return [
        _grade(each, records, rewards, sampling, lambda: on_progress(next(done) / total)) for each in models
    ]


def _read(reader: DocumentReader, stored: dict[str, Any], limit: int | None) -> list[PromptRecord]:
    """The prompts, from the fields that the model's run read if the data has those too."""

    def read(data: DataConfig) -> list[PromptRecord]:
        report = Report()
        if not (records := list(itertools.islice(read_prompt_records(reader, data, report), limit))):
            raise InputError(f"There are no prompts in {reader.name}.")
        for note in report.notes():
            show(note)
        return records

    names = {
        key: stored[f"data.{key}"] for key in ("prompt_field", "answer_field") if stored.get(f"data.{key}")
    }
    if names:
        with suppress(InputError):
            return read(reader.options.fill(**names))
    return read(reader.options)


def _grade(
    model: LoadedModel,
    records: list[PromptRecord],
    rewards: Rewards,
    sampling: SamplingConfig,
    on_reply: Callable[[], object],
) -> Graded:
    checkpoint, context = model.checkpoint, model.checkpoint.arch.context
    records = [record.for_model(checkpoint.chat_template is not None) for record in records]
    prompts = [record_prompt(record, checkpoint) for record in records]
    for record, prompt in zip(records, prompts, strict=True):
        if len(prompt.tokens) >= context:
            raise InputError(
                f"{record.place}: the prompt has {len(prompt.tokens):,} tokens, which leaves no room for a "
                f"reply in the context of {checkpoint.source}, {context:,}."
            )
    samples = {}
    for event in model.while_computing(model.decoder.run(prompts, sampling), sampling):
        if isinstance(event, Sample):
            samples[event.index] = event
            on_reply()
    replies = [Reply(record, samples[at].text, samples[at].token_ids) for at, record in enumerate(records)]
    ended = [samples[at].finish_reason != "length" for at in range(len(records))]
    return score_replies(checkpoint.source, replies, ended, rewards)
