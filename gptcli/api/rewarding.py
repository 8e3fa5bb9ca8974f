"""`generate --reward`: scoring samples with a checker, and keeping the best (rejection sampling)."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from gptcli.api.loaded import LoadedModel
from gptcli.config.schema import ControlTokens, DataConfig, RankingConfig, SamplingConfig
from gptcli.data.examples import Example, LeftOut
from gptcli.data.parsing import RecordParser
from gptcli.data.prompt_records import PromptRecord, prompt_record
from gptcli.data.readers.records import Record
from gptcli.data.readers.report import Report
from gptcli.data.table_files import batched
from gptcli.errors import InputError, RunError, notes
from gptcli.evaluation.rewards import Reply, Rewards
from gptcli.generation.sequence import Sample

OptionsT = TypeVar("OptionsT", bound=SamplingConfig)

_SAMPLES_TO_CHOOSE_FROM = 8
_PROMPTS_A_CALL = 8  # of a reward, which has a limit of time for each call


@dataclass(frozen=True)
class RewardedSample(Sample):
    reward: float | None  # None if every reward returned that


class Candidate(NamedTuple):
    """A sample, as far as the choice of the best depends on it."""

    reward: float | None
    ended: bool  # by itself, and not at the limit of tokens
    is_usable: bool  # as an example: it is not blank, and has not failed


def given_records(prompts: Iterable[str | Mapping[str, Any]]) -> list[PromptRecord]:
    """The caller's prompts: texts, or dicts of any shape that a file may have, with their columns."""
    data = DataConfig()
    parser = RecordParser(data, Report(), need_answers=False)

    def read(prompt: str | Mapping[str, Any], place: str) -> PromptRecord:
        if isinstance(prompt, str):
            return PromptRecord(prompt, {}, None, place)
        try:
            return prompt_record(Record(dict(prompt), place), parser, data)
        except LeftOut as reason:
            raise InputError(f"{place} is a record {reason}.") from None

    return [read(prompt, f"prompt {number}") for number, prompt in enumerate(prompts, 1)]


def sampling_for(model: LoadedModel, options: OptionsT, ranking: RankingConfig) -> OptionsT:
    """The options with their defaults under a reward: the chat template, and samples to choose from."""
    if options.novel:
        raise InputError("--novel may drop samples, but --reward scores all. Leave out one of the two.")
    defaults: dict[str, object] = {"chat": model.checkpoint.chat_template is not None}
    if ranking.best and options.beams == 1:
        defaults["num_samples"] = _SAMPLES_TO_CHOOSE_FROM
    unset = {name: value for name, value in defaults.items() if name not in options.model_fields_set}
    return model.defaults.under(options.updated(**unset))


def as_asked(record: PromptRecord, options: SamplingConfig) -> PromptRecord:
    """The record with the prompt that the model gets, so that a reward and an example have the same."""
    record = record.for_model(options.chat)
    chat = record.prompt
    if isinstance(chat, Example) and options.system is not None and chat.messages[0]["role"] != "system":
        system = {"role": "system", "content": options.system}
        return record._replace(prompt=replace(chat, messages=(system, *chat.messages)))
    return record


def score_groups(rewards: Rewards, groups: Iterable[list[Reply]]) -> Iterator[list[float | None]]:
    """The rewards of each prompt's replies. A call gets whole groups, as it does in training."""
    for batch in batched(groups, _PROMPTS_A_CALL):
        replies = [reply for group in batch for reply in group]
        totals = iter(rewards.score(replies).totals.tolist() if replies else ())
        for group in batch:
            yield [None if math.isnan(total) else total for _, total in zip(group, totals, strict=False)]


def choose_best(groups: Sequence[Sequence[Candidate]], least: float | None) -> list[int | None]:
    """The place of each group's best sample, or None for a group with none that is worth learning from.

    Of equals, one that ended wins, and then the first. Without `least`, a best that is not above 0 and not
    above any sample of any prompt counts as a failure, so that a wrong answer does not become an example.
    """
    worst = min((each.reward for group in groups for each in group if each.reward is not None), default=0)

    def is_good(each: Candidate) -> bool:
        if each.reward is None or not each.is_usable:
            return False
        return each.reward > min(worst, 0) if least is None else each.reward >= least

    def best_of(group: Sequence[Candidate]) -> int | None:
        good = [at for at, each in enumerate(group) if is_good(each)]
        return max(good, key=lambda at: (group[at].reward, group[at].ended), default=None)

    places = [best_of(group) for group in groups]
    wanted = f"above {min(worst, 0):g}" if least is None else f"of {least:g} or more"
    reason = f"no sample with some text and a reward {wanted}. --min-reward sets that bar"
    if (left_out := places.count(None)) == len(places):
        raise RunError(f"There is nothing to keep, as there is {reason}.")
    if left_out:
        notes.warning(f"Left out {left_out:,} of {len(places):,} prompts, which have {reason}.")
    return places


def rewarded_samples(
    model: LoadedModel,
    records: Sequence[PromptRecord],
    options: SamplingConfig,
    ranking: RankingConfig,
    rewards: Rewards,
    control_tokens: ControlTokens | None,
) -> list[RewardedSample]:
    """Each record's samples with their rewards, in order, or with `best` only the best of each."""
    if not records:
        return []
    options = sampling_for(model, options, ranking)
    records = [as_asked(record, options) for record in records]
    rewards.check(records)
    prompts: list[Any] = [record.prompt for record in records]
    events = model.generate(prompts, options, control_tokens)
    samples = sorted((event for event in events if isinstance(event, Sample)), key=lambda each: each.index)
    drawn = list(batched(samples, options.num_samples))
    replies = (
        [Reply(record, each.text, each.token_ids) for each in group]
        for record, group in zip(records, drawn, strict=True)
    )
    groups = [
        [RewardedSample(**vars(each), reward=reward) for each, reward in zip(group, scores, strict=True)]
        for group, scores in zip(drawn, score_groups(rewards, replies), strict=True)
    ]
    if not ranking.best:
        return [each for group in groups for each in group]
    candidates = [
        [Candidate(each.reward, each.finish_reason != "length", bool(each.text.strip())) for each in group]
        for group in groups
    ]
    places = choose_best(candidates, ranking.min_reward)
    return [group[place] for group, place in zip(groups, places, strict=True) if place is not None]
