"""The one training loop. Every rank runs it, for every objective and on every backend."""

from gptcli.storage.hashing import derive_seed
from gptcli.training.backends.base import Backend
from gptcli.training.logs.run_log import Log
from gptcli.training.machine import seed_device
from gptcli.training.planning.plan import Plan
from gptcli.training.reference import record_reference
from gptcli.training.schedule import Budget
from gptcli.training.signals import caught_signals
from gptcli.training.state import TrainState


def train(plan: Plan, state: TrainState, backend: Backend, budget: Budget, log: Log) -> int | None:
    """Take steps until the budget is spent, or a signal comes to any rank. Returns that signal."""
    settings, ranks, progress = plan.settings, plan.execution.ranks, state.progress
    validation = plan.taught(plan.val.batch(range(plan.evaluation_sequences)))
    progress.computed_with = plan.execution.engine, plan.execution.precision

    def evaluate() -> None:
        log.catch_up()
        with budget.timing("evaluate"), state.averaged():
            loss = backend.validation_loss(validation)
        progress.record_evaluation(loss)
        if progress.evaluations_since_lowest >= settings.patience:
            budget.stop_early()
        log.evaluation(loss)

    def sample() -> None:
        log.sample(state.model_to_sample())
        ranks.barrier()

    def save() -> None:
        progress.seconds = budget.elapsed
        with budget.timing("save"):
            log.checkpoint(state.checkpoint(), None if progress.stop_reason else state.save())
            ranks.barrier()

    if plan.config.train.start_from is not None and progress.best_step is None:
        record_reference(plan, backend, progress.sequences)
        evaluate()  # so that the result is never worse than the model that it started from
        save()
    backend.warm_up(plan.batch(progress.sequences, progress.fraction))

    with caught_signals(wait=True) as signals:
        for step in budget.steps():
            # The batch and its dropout follow from the seed and the position, so a resume is exact.
            batch = plan.batch(progress.sequences, progress.fraction)
            seed = derive_seed(settings.seed, "dropout", progress.sequences + ranks.rank)
            seed_device(plan.execution.device, seed)

            rate_scale = budget.rate_scale
            loss = backend.loss_and_gradients(batch)
            norm = state.clip_and_step(step, rate_scale)
            state.update_average(step)

            budget.spend(batch.scored)
            log.step(loss, norm, lr=rate_scale * settings.lr, seconds=budget.elapsed)
            if budget.is_time_to_evaluate():
                evaluate()
            if budget.is_time_to_sample():
                sample()
            signal = int(*ranks.max(signals[0] if signals else 0))
            if signal or budget.is_time_to_save():
                save()
            if signal:
                return signal
    return signals[0] if signals else None
