"""Rewards: the user's functions that score replies, called as TRL's `GRPOTrainer` calls them."""

import copy
import math
import reprlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gptcli.config.schema import ScoringConfig, TrainConfig, WithReward
from gptcli.config.values import BUILT_IN_REWARD, Function, function_name
from gptcli.data.prompt_records import PromptRecord
from gptcli.errors import InputError, RewardError
from gptcli.evaluation.matching import has_final_answer
from gptcli.evaluation.user_code import Failure, Overdue, UserFunction

_NOT_COLUMNS = ("prompt", "completion", "completion_ids")  # TRL passes these under other names, or not at all
_TIME_FOR_ONE_SAMPLE = 0.1  # of the limit, while looking for the sample that hangs


class Reply(NamedTuple):
    record: PromptRecord  # with an `Example` as its prompt, a reward gets lists of messages
    text: str
    token_ids: list[int]


class Scores(NamedTuple):
    totals: np.ndarray  # one for each reply; NaN where every reward returned None
    parts: dict[str, np.ndarray]  # of each reward, by name
    metrics: dict[str, float]  # the means of what the rewards passed to `log_metric`


class Rewards:
    """The rewards that the options name. Making this runs their files, so only do that if asked."""

    def __init__(self, options: WithReward) -> None:
        self._timeout = options.reward_timeout
        is_training, is_scoring = isinstance(options, TrainConfig), isinstance(options, ScoringConfig)
        self._section = "train" if is_training else "eval" if is_scoring else "generate"
        self._functions: dict[str, UserFunction | None] = {}  # None: the built-in one
        for number, given in enumerate(options.reward, 1):
            name = function_name(given)
            name = f"{name}_{number}" if name in self._functions else name
            if isinstance(given, Function):
                self._functions[name] = UserFunction(given.function)
            else:
                self._functions[name] = None if given == BUILT_IN_REWARD else UserFunction.load(given)

    def check(self, records: Sequence[PromptRecord]) -> None:
        """Refuse the built-in reward for records that have no answers."""
        if None in self._functions.values() and all(record.answer is None for record in records):
            raise InputError(
                f"--reward answer compares each reply with its record's answer, and {records[0].place} has "
                "none. Name the column with --set data.answer_field=NAME."
            )

    def score(self, replies: Sequence[Reply], **trainer_state: float) -> Scores:
        """Call each reward once on all the replies. `trainer_state` has fields such as `global_step`."""
        logged: dict[str, list[float]] = defaultdict(list)
        state = {"global_step": 0, "max_steps": 1, "epoch": 0.0, "is_world_process_zero": True}
        context = {
            "trainer_state": SimpleNamespace(**state | trainer_state),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: None,  # for TRL's table of completions
        }
        parts = {
            name: np.array(self._call(name, each, replies, context) if each else _answers(replies), float)
            for name, each in self._functions.items()
        }
        table = np.stack(list(parts.values()))
        totals = np.where(np.isnan(table).all(0), math.nan, np.nansum(table, 0))
        means = {name: fmean(values) for name, values in logged.items()}
        return Scores(totals, parts, {name: mean for name, mean in means.items() if math.isfinite(mean)})

    def _call(
        self, name: str, function: UserFunction, replies: Sequence[Reply], context: dict[str, Any]
    ) -> list[float | None]:
        def call(some: Sequence[Reply], seconds: float) -> Any:
            return function.call(_arguments(some) | context, seconds)

        try:
            results = call(replies, self._timeout)
        except Failure as failure:
            hung = isinstance(failure.__cause__, Overdue)
            problem = f"did not return within {self._timeout:g} s" if hung else f"raised {failure}"
            culprit = self._first_to_fail(call, replies, str(failure), hung=hung)
            advice = f" If it is only slow, raise {self._section}.reward_timeout with --set." * hung
            message = f"{failure.place}: the reward {name} {problem}.{advice}"
            sample = _shown(culprit, "The sample") if culprit else _shown(replies[0], "The first sample")
            raise RewardError(message + sample) from failure.__cause__

        opening = f"{function.place}: the reward {name} returned"
        if not isinstance(results, list) or len(results) != len(replies):
            found = f"{len(results):,} values" if isinstance(results, list) else reprlib.repr(results)
            raise RewardError(
                f"{opening} {found} for {len(replies):,} completions. Return a list with a number or None "
                f"for each.{_shown(replies[0], 'The first sample')}"
            )
        for result, reply in zip(results, replies, strict=True):
            if result is not None and not _is_finite(result):
                raise RewardError(
                    f"{opening} {reprlib.repr(result)}. Return a finite number, or None to leave a sample "
                    f"out.{_shown(reply, 'The sample')}"
                )
        return [None if result is None else float(result) for result in results]

    def _first_to_fail(
        self, call: Callable[[Sequence[Reply], float], Any], replies: Sequence[Reply], how: str, *, hung: bool
    ) -> Reply | None:
        """The first reply on which a reward fails in the same way, if called on that alone."""
        deadline = time.monotonic() + self._timeout
        for reply in replies:
            try:
                call([reply], self._timeout * (_TIME_FOR_ONE_SAMPLE if hung else 1))
            except Failure as failure:
                if str(failure) == how:
                    return reply
            if time.monotonic() > deadline:
                break
        return None


def _arguments(replies: Sequence[Reply]) -> dict[str, Any]:
    """A list for each column, and TRL's own three. They are copies, which the function may change."""
    names = dict.fromkeys(name for reply in replies for name in reply.record.columns)
    arguments = {
        name: [reply.record.columns.get(name) for reply in replies]
        for name in names
        if name not in _NOT_COLUMNS
    }
    prompts = [reply.record.prompt for reply in replies]
    arguments["prompts"] = [each if isinstance(each, str) else list(each.messages) for each in prompts]
    arguments["completions"] = [
        reply.text if isinstance(prompt, str) else [{"role": "assistant", "content": reply.text}]
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    arguments["completion_ids"] = [reply.token_ids for reply in replies]
    return {name: [copy.deepcopy(value) for value in values] for name, values in arguments.items()}


def _answers(replies: Sequence[Reply]) -> list[bool | None]:
    return [
        None if record.answer is None else has_final_answer(text, record.answer)
        for record, text, _ in replies
    ]


def _is_finite(value: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.isfinite(value)
    return False


def _shown(reply: Reply, title: str) -> str:
    record = reply.record
    return f"\n{title}, for {record.place}:\n  prompt: {record.text!r:.300}\n  reply:  {reply.text!r:.600}"
