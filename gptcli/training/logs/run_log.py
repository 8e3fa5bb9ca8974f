"""The run's log: the metrics, samples and checkpoints that rank 0 writes as the run goes."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.runs import RunFolder
from gptcli.errors import RunError, notes
from gptcli.training.logs.events import Evaluated, Figures, Listener, Sampled, Stepped
from gptcli.training.logs.tensorboard import TensorBoard
from gptcli.training.planning.plan import Plan
from gptcli.training.policy import Policy
from gptcli.training.samples import draw_sample

_STEPS_BETWEEN_GPU_READS = 10  # reading a loss makes the host wait for the device


class Log:
    """The log that the loop reports to. This base class drops everything, as on every rank but the first."""

    def step(self, loss: Tensor, norm: Tensor, figures: Figures, *, lr: float, seconds: float) -> None: ...

    def report_pending(self) -> None:
        """Wait for the device, and report the steps whose losses have not been read yet."""

    def evaluation(self, loss: float, figures: Figures, samples: list[Sampled]) -> None: ...

    def sample(self, policy: Policy) -> None: ...

    def checkpoint(self, model: Checkpoint, norm: float, trainer_state: dict[str, Tensor] | None) -> None: ...


class RunLog(Log):
    """Rank 0's log. A checkpoint that cannot be saved ends the run; a metric or a sample never does."""

    def __init__(self, plan: Plan, folder: RunFolder, listener: Listener) -> None:
        self._plan, self._folder, self._progress, self._listener = plan, folder, plan.start.progress, listener
        self._pending: list[tuple[Stepped, Tensor, Tensor]] = []
        self._failed: set[str] = set()
        self._metrics, self._samples = folder.metrics, folder.path / "samples.jsonl"
        self._tensorboard: TensorBoard | None = None

        # Lines after the last checkpoint are dropped, as those steps will run again.
        kept = self._progress.step if folder.saved_steps() else -1
        for path in (self._metrics, self._samples):
            with self._optional(f"write {path}"):
                _drop_lines_after(path, kept)
        if plan.config.train.tensorboard:
            with self._optional("write for TensorBoard"):
                self._tensorboard = TensorBoard(folder.path / "tensorboard", kept)

    def close(self) -> None:
        if self._tensorboard is not None:
            with self._optional("write for TensorBoard"):
                self._tensorboard.close()

    def step(self, loss: Tensor, norm: Tensor, figures: Figures, *, lr: float, seconds: float) -> None:
        progress = self._progress
        event = Stepped(
            step=progress.step,
            fraction=progress.fraction,
            train_loss=math.nan,
            grad_norm=math.nan,
            lr=lr,
            tokens=progress.tokens,
            tokens_per_second=progress.tokens_per_second,
            seconds=seconds,
            figures=figures,
        )
        self._pending.append((event, loss, norm))
        if loss.is_cpu or len(self._pending) >= _STEPS_BETWEEN_GPU_READS:
            self.report_pending()

    def report_pending(self) -> None:
        pending, self._pending, began = self._pending, [], time.perf_counter()
        events = [
            replace(event, train_loss=loss.item(), grad_norm=norm.item()) for event, loss, norm in pending
        ]
        self._progress.step_seconds += time.perf_counter() - began  # a GPU was still working on them
        for event in events:
            self._require_finite(event.step, event.train_loss + event.grad_norm)
            self._progress.train_loss = event.train_loss
            self._report(event)

    def evaluation(self, loss: float, figures: Figures, samples: list[Sampled]) -> None:
        step = self._progress.step
        self._require_finite(step, loss + sum(figures.values()))
        self._report(Evaluated(step, loss, self._progress.best_step == step, figures))
        for sample in samples:
            self._report(sample)

    def sample(self, policy: Policy) -> None:
        text = None
        with self._optional("draw a sample"), policy.engine() as engine:
            text = draw_sample(engine, policy.checkpoint, self._plan)
        if text is not None:
            self._report(Sampled(self._progress.step, text))

    def checkpoint(self, model: Checkpoint, norm: float, trainer_state: dict[str, Tensor] | None) -> None:
        folder, progress = self._folder, self._progress
        self.report_pending()
        self._require_finite(progress.step, norm)
        save_checkpoint(folder.checkpoint(progress.step), model, progress.to_json(), trainer_state)
        folder.prune(keep={progress.step, progress.kept_step})

    def _report(self, event: Stepped | Evaluated | Sampled) -> None:
        path = self._samples if isinstance(event, Sampled) else self._metrics
        fields = {name: value for name, value in vars(event).items() if value is not None}
        fields |= fields.pop("figures", {})
        with self._optional(f"write {path}"), path.open("ab") as file:
            file.write(json.dumps(fields).encode() + b"\n")
        if self._tensorboard is not None:
            with self._optional("write for TensorBoard"):
                self._tensorboard.add(event)
        self._listener(event)

    @contextmanager
    def _optional(self, task: str) -> Iterator[None]:
        """Wrap work that the run can do without: a failure of any kind costs one warning."""
        try:
            yield
        except Exception as error:
            if task not in self._failed:
                reason = str(getattr(error, "strerror", None) or error).rstrip(".")
                notes.warning(f"Could not {task}: {reason}. Training goes on.")
            self._failed.add(task)

    def _require_finite(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            saved, run = self._folder.saved_steps(), self._folder.path
            kept = f"The checkpoint of step {saved[-1]} in {run} stands." if saved else "Nothing was saved."
            raise RunError(
                f"Training diverged at step {step}: the loss is not finite. {kept} "
                "Lower the learning rates, with --lr-scale 0.3 or so."
            )


def _drop_lines_after(path: Path, step: int) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        end = kept = 0
        for line in file:
            end += len(line)
            if _step_of(line) <= step:
                kept = end  # a damaged line before this one stays, and costs no other
        file.truncate(kept)


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, LookupError, TypeError):  # cut short by a kill
        return math.inf
