"""A run's losses, rates and samples, written for TensorBoard."""

import importlib.util
import textwrap
from pathlib import Path

from gptcli.errors import InputError
from gptcli.training.logs.events import Evaluated, Sampled, Stepped


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError(
            '--tensorboard needs the tensorboard package. In a clone: pip install ".[tensorboard]"'
        )


class TensorBoard:
    def __init__(self, folder: Path, last_kept_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=last_kept_step + 1)
        self.close = self._writer.close

    def add(self, event: Stepped | Evaluated | Sampled) -> None:
        for name, value in getattr(event, "figures", {}).items():
            self._writer.add_scalar(f"method/{name}", value, event.step)
        match event:
            case Stepped():
                self._writer.add_scalar("loss/train", event.train_loss, event.step)
                for name in ("lr", "grad_norm", "tokens_per_second"):
                    self._writer.add_scalar(f"train/{name}", getattr(event, name), event.step)
            case Evaluated():
                self._writer.add_scalar("loss/validation", event.val_loss, event.step)
                self._writer.flush()
            case Sampled():  # TensorBoard reads text as Markdown, in which an indent keeps it as it is
                self._writer.add_text("sample", textwrap.indent(event.text, "    "), event.step)
