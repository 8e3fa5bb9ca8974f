"""The final score of a run's best checkpoint, and its final sample."""

from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import WEIGHTS
from gptcli.checkpoint.locating import best_step, load_model
from gptcli.checkpoint.runs import RunFolder
from gptcli.checkpoint.weights import Deferred, Weights, entries, load_tensors
from gptcli.engines.cuda_graph_engine import fits, may_use_bfloat16
from gptcli.errors import notes
from gptcli.training.backends.base import Execution
from gptcli.training.methods.next_token import Method
from gptcli.training.planning.plan import Plan
from gptcli.training.policy import engine_for
from gptcli.training.samples import SAMPLE_TOKENS, draw_sample

_SHORTEST_SAMPLE = 16
_MOST_SECONDS_TO_SAMPLE = 2.0  # as estimated from the size of the model, not by a clock
_SECONDS_A_WEIGHT_AND_TOKEN = 4e-10  # on a CPU that reads 10 GB/s


def score_and_sample(
    folder: RunFolder, plan: Plan, method: Method, seconds_left: Callable[[], float]
) -> dict[str, Any]:
    """Score the best checkpoint from its saved files, and sample from it for as long as the time allows.

    The results are fields of the `Summary`.
    """
    checkpoint = load_model(str(folder.path))
    checkpoint.tokenizer = plan.tokenizer  # a large one takes tens of megabytes once it is used
    runtime.release_freed_memory()
    device = scoring_device(checkpoint, plan.execution)
    if checkpoint.adapters is not None and device.type == "cpu":
        best = folder.checkpoint(best_step(folder, folder.saved_steps()[-1]))
        checkpoint.weights = _mapped_one_at_a_time(best / WEIGHTS, checkpoint.weights)
    with engine_for(checkpoint, plan, str(device)) as engine:
        results = method.score(engine, checkpoint, plan)
        seconds = min(seconds_left(), _MOST_SECONDS_TO_SAMPLE)
        affordable = seconds / (plan.arch.matrix_parameters * _SECONDS_A_WEIGHT_AND_TOKEN)
        tokens = int(min(max(affordable, _SHORTEST_SAMPLE), 2 * SAMPLE_TOKENS))
        try:
            results["sample"] = draw_sample(engine, checkpoint, plan, tokens) if method.writes_text else None
        except Exception as error:  # whatever it was, the run is saved and scored
            notes.warning(f"Could not draw a sample: {str(error).rstrip('.')}. The run itself is whole.")
    return results


def scoring_device(checkpoint: Checkpoint, execution: Execution) -> torch.device:
    """The device for the final score. A card that held the model in 16 bits or in part may be too small."""
    if (device := execution.device).type != "cuda":
        return device
    is_narrow = not execution.as_written and may_use_bfloat16(checkpoint, device)
    if fits(checkpoint.arch, device, bytes_a_weight=2 if is_narrow else 4):
        return device
    notes.info("The final score is computed on the CPU, as the model does not fit the GPU.")
    return torch.device("cpu")


def _mapped_one_at_a_time(path: Path, loaded: MutableMapping[str, Tensor]) -> MutableMapping[str, Tensor]:
    """Weights that map one matrix at a time. The whole file beside the engine's copy would be LoRA's peak."""
    if not path.exists():  # the run has lost its best checkpoint, and its last was loaded
        return loaded

    def later(name: str, array: np.ndarray) -> Deferred:
        return Deferred(array.shape, array.dtype, lambda: entries(load_tensors(path))[name])

    largest_first = sorted(entries(loaded).items(), key=lambda item: -item[1].nbytes)
    return Weights({name: later(name, array) if array.ndim == 2 else array for name, array in largest_first})
