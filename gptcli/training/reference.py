"""DPO's reference: the log-probabilities of the answers before training, computed once."""

import itertools

from gptcli.data.batches import PairRows
from gptcli.errors import notes
from gptcli.training.backends.base import Backend
from gptcli.training.objectives.dpo import Dpo
from gptcli.training.planning.plan import Plan

_PAIRS_AT_ONCE = 64  # for each rank, which splits them into micro-batches


def record_reference(plan: Plan, backend: Backend, first: int) -> None:
    """Score the pairs that a DPO run will read, from number `first` on. Every rank takes a share."""
    objective, settings, ranks = backend.objective, plan.settings, plan.execution.ranks
    if not isinstance(objective, Dpo):
        return
    assert isinstance(plan.train, PairRows) and isinstance(plan.val, PairRows)
    notes.info("Scoring the pairs with the starting model, which is DPO's reference.")
    numbers, size = (
        range(first, first + int(settings.steps) * settings.batch_size),
        _PAIRS_AT_ONCE * ranks.size,
    )
    with objective.recording_reference():
        for batch in itertools.chain(
            plan.train.each_once(numbers, size), plan.val.each_once(range(plan.evaluation_sequences), size)
        ):
            backend.validation_loss(plan.taught(batch))
    ranks.sum(objective.reference)
