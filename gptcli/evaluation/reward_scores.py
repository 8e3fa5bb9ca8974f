"""`eval --reward`: the mean reward of a model's replies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from gptcli.errors import InputError
from gptcli.evaluation.rewards import Reply, Rewards
from gptcli.evaluation.tasks import Graded

_REPLIES_A_CALL = 64  # of a reward, which has a limit of time for each call


@dataclass(frozen=True)
class RewardScore:
    model: str
    reward: float  # the mean over the replies that got one
    reward_stderr: float | None  # None for a single example
    examples: int  # that got a reward
    unscored: int  # replies for which every reward returned None
    cut_short: int  # replies that had not ended at the limit of tokens, and were scored as they were
    rewards: dict[str, float | None]  # the mean of each checker


def score_replies(model: str, replies: Sequence[Reply], ended: Sequence[bool], rewards: Rewards) -> Graded:
    """Score one reply for each prompt. One counts as right if it got the highest reward of all."""
    calls = [
        rewards.score(replies[at : at + _REPLIES_A_CALL]) for at in range(0, len(replies), _REPLIES_A_CALL)
    ]
    totals = [None if math.isnan(total) else total for call in calls for total in call.totals.tolist()]
    if not (given := [total for total in totals if total is not None]):
        raise InputError(
            f"The reward returned None for every reply of {model}, so there is nothing to score."
        )
    parts = {
        name: [each for call in calls for each in call.parts[name].tolist() if not math.isnan(each)]
        for name in calls[0].parts
    }
    score = RewardScore(
        model,
        reward=fmean(given),
        reward_stderr=stdev(given) / math.sqrt(len(given)) if len(given) > 1 else None,
        examples=len(given),
        unscored=len(totals) - len(given),
        cut_short=ended.count(False),
        rewards={name: fmean(values) if values else None for name, values in parts.items()},
    )
    highest = max(given) if max(given) > min(*given, 0) else math.inf  # all may have failed alike
    records = [
        {
            "index": index,
            "prompt": reply.record.text,
            "generated": reply.text,
            "finish_reason": "eos" if ended[index] else "length",
            "reward": totals[index],
        }
        for index, reply in enumerate(replies)
    ]
    return Graded(score, [total is None or total >= highest for total in totals], records)
