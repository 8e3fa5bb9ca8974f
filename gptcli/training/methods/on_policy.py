"""On-policy learning: the base class of the methods whose batches are the model's own replies to prompts."""

import itertools
import math
from collections.abc import Sequence

import torch

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import Config, SamplingConfig
from gptcli.data.corpus import Corpus
from gptcli.data.prompt_dataset import Prompts
from gptcli.data.prompt_records import PromptRecord
from gptcli.engines.base import Engine
from gptcli.errors import InputError, notes
from gptcli.model.architecture import Architecture
from gptcli.storage.hashing import derive_seed
from gptcli.training.methods.next_token import Method
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.sizing import Extras
from gptcli.training.planning.start import Start
from gptcli.training.policy import LivePolicy
from gptcli.training.rollouts import Rollout, draw_rollouts
from gptcli.training.state import TrainState

_KEYS = ("group_size", "max_tokens", "temperature")


class OnPolicy(Method):
    """A subclass makes a batch of `draw_step`, and scores `draw_validation` and `draw_final`."""

    writes_text = False  # its samples are those of its evaluations
    warms_up = False  # a batch takes long to draw
    group_size, max_tokens = 8, 64  # the defaults

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        model, train, base = config.model, config.train, start.checkpoint
        if corpus.prompts is None:
            for key in (key for key in _KEYS if getattr(train, key) is not None):
                notes.warning(
                    f"train.{key} is ignored, as only --reward, or --teacher on prompts, draws replies."
                )
            return config
        if not (train.reward or train.teacher):
            raise InputError(
                f"{corpus.name} is read as prompts without answers, so the model has nothing to imitate. "
                "Give a checker with --reward FILE.py:NAME, or a larger model with --teacher."
            )
        if base is None:
            raise InputError("Only a trained model can answer prompts. Name one with --from.")
        if train.heads_only or model.future_tokens:
            raise InputError("Prompts train no future-token heads. Leave out model.future_tokens.")
        if base.future and model.future_tokens is None:
            notes.warning(f"Prompts train no future-token heads, so those of {base.source} are left out.")
        return config.updated(model=model.fill(future_tokens=0))

    def adapt_start(self, device: torch.device, affordable: float = math.inf) -> Config:
        assert self.start.checkpoint is not None
        room = max((self.config.model.context or self.start.checkpoint.arch.context) // 2, 1)
        defaults = {"group_size": self.group_size, "max_tokens": min(self.max_tokens, room)}
        self.config = self.config.updated(train=self.config.train.fill(temperature=1.0, **defaults))
        return self.config

    def extras(self, arch: Architecture) -> Extras:
        return Extras(group=self.config.train.group_size or 1, draws_replies=True)

    def describe(self) -> dict[str, str]:
        train = self.config.train
        replies = f"{train.group_size} for each prompt, of up to {train.max_tokens} tokens"
        return {"replies": f"{replies}, at temperature {train.temperature:g}"}

    def read_start(self, plan: Plan) -> None:
        self._policy = LivePolicy(plan)

    def prepare(self, state: TrainState) -> None:
        """There is no fixed batch to evaluate on."""

    def finish_steps(self) -> None:
        del self._policy  # to make room for the final score

    def draw_step(self, state: TrainState) -> list[Rollout]:
        """The coming step's rollouts, group by group. Every rank draws a share, and gets them all."""
        plan, first = state.plan, state.progress.sequences
        assert isinstance(plan.train, Prompts)
        records = plan.train.take(range(first, first + plan.batch_size))
        seed = derive_seed(self.config.train.seed, "rollouts", first)
        return self._draw(state, records, self._options(self.config.train.group_size or 1, seed))

    def draw_validation(self, state: TrainState) -> list[Rollout]:
        """One rollout for each prompt of an evaluation, from the same seed each time."""
        records = held_out(state.plan)[: state.plan.evaluation_sequences]
        return self._draw(state, records, self._options(1, self.config.train.seed))

    def draw_final(self, engine: Engine, checkpoint: Checkpoint, plan: Plan) -> list[Rollout]:
        """One rollout for each prompt of the final score."""
        return draw_rollouts(engine, checkpoint, held_out(plan), self._options(1, self.config.train.seed))

    def _options(self, samples: int, seed: int) -> SamplingConfig:
        train = self.config.train
        given = {"temperature": train.temperature, "max_tokens": train.max_tokens}
        return SamplingConfig().updated(num_samples=samples, seed=seed, **given)

    def _draw(
        self, state: TrainState, records: Sequence[PromptRecord], options: SamplingConfig
    ) -> list[Rollout]:
        ranks = state.ranks
        first, end = (len(records) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        with self._policy.engine(state) as engine:
            own = draw_rollouts(engine, self._policy.checkpoint, records[first:end], options, first)
        runtime.release_freed_memory()  # the KV cache, before the backward pass needs the room
        return list(itertools.chain(*ranks.gather(own)))


def held_out(plan: Plan) -> list[PromptRecord]:
    """The validation prompts that the final score covers."""
    assert isinstance(plan.val, Prompts)
    return plan.val.records[: len(list(plan.validation_documents()))]
