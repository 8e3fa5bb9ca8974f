"""The one training loop. Every rank runs it, for every method and on every backend."""

from collections.abc import Iterator
from contextlib import contextmanager

from gptcli.errors import RewardError
from gptcli.storage.hashing import derive_seed
from gptcli.training.logs.run_log import Log
from gptcli.training.methods.next_token import Method
from gptcli.training.policy import Policy
from gptcli.training.schedule import Budget
from gptcli.training.signals import caught_signals
from gptcli.training.state import TrainState, seed_device


def train(method: Method, state: TrainState, budget: Budget, log: Log) -> int | None:
    """Take steps until the budget is spent, or a signal comes to any rank. Returns that signal."""
    plan, backend, ranks, progress = state.plan, state.backend, state.ranks, state.progress
    config, saved_step = plan.config.train, progress.step if plan.start.resumes else None
    progress.computed_with = plan.execution.engine, plan.execution.precision

    def evaluate() -> None:
        log.report_pending()
        progress.owes_evaluation = True
        with saving_if_a_reward_fails(progress.step), budget.timing("evaluate"), state.averaged():
            loss, figures = method.evaluate(state)
        progress.owes_evaluation = False
        progress.record_evaluation(method.badness(loss, figures, state))
        if 0 < config.patience <= progress.evaluations_since_lowest:
            budget.stop_early()
        log.evaluation(loss, figures, method.evaluation_samples())

    def sample() -> None:
        with state.averaged():
            log.sample(Policy(state, on_every_rank=False))
        ranks.barrier()

    def save() -> None:
        nonlocal saved_step
        if saved_step == progress.step:
            return
        saved_step, progress.seconds = progress.step, budget.elapsed
        with budget.timing("save"):
            model = method.checkpoint(state)
            log.checkpoint(model, state.norm(), None if progress.stop_reason else state.save())
            ranks.barrier()

    @contextmanager
    def saving_if_a_reward_fails(steps_done: int) -> Iterator[None]:
        try:
            yield
        except RewardError:
            if progress.stop_reason is None:  # after the last step, a checkpoint would say that all is done
                progress.step = steps_done
                save()
            raise

    method.prepare(state)
    is_at_start = config.start_from is not None and method.evaluates_start and progress.best_step is None
    if is_at_start or progress.owes_evaluation:
        evaluate()  # so that the result is never worse than the model that it started from
        save()
    if method.warms_up:
        backend.warm_up(method.next_batch(state))

    with caught_signals(wait=True) as signals:
        for step in budget.steps():
            # The batch and its dropout follow from the seed and the position, so a resume is exact.
            with saving_if_a_reward_fails(step - 1):
                batch = method.next_batch(state)
            seed = derive_seed(config.seed, "dropout", progress.sequences + ranks.rank)
            seed_device(plan.execution.device, seed)

            rate_scale = budget.rate_scale
            loss = backend.loss_and_gradients(batch)
            norm = state.clip_and_step(step, rate_scale)
            state.update_average(step)

            budget.spend(batch.scored)
            log.step(loss, norm, method.step_figures(), lr=rate_scale * plan.lr, seconds=budget.elapsed)
            if budget.is_time_to_evaluate():
                evaluate()
            if budget.is_time_to_sample():
                sample()
            signal = int(*ranks.max(signals[0] if signals else 0))
            if signal or budget.is_time_to_save():
                save()
            if signal:
                return signal
    method.finish_steps()
    return signals[0] if signals else None
