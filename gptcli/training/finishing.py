"""The end of a run: its best checkpoint comes to stand alone, and what only resuming needed goes."""

import gc
from dataclasses import replace

from gptcli import runtime
from gptcli.checkpoint.format import TRAINER_STATE, add_merged_weights, load_checkpoint, read_manifest
from gptcli.checkpoint.locating import load_base
from gptcli.checkpoint.runs import RunFolder
from gptcli.errors import notes
from gptcli.training.planning.plan import Plan


def merge_best(folder: RunFolder, plan: Plan) -> None:
    """Give the best checkpoint of a LoRA run a merged copy of the model, so that it outlives its base."""
    steps, best = folder.saved_steps(), plan.start.progress.kept_step
    checkpoint = folder.checkpoint(best if best in steps else steps[-1])
    if not read_manifest(checkpoint).has_only_adapters:
        return
    gc.collect()  # the trained model goes before its base comes back
    runtime.release_freed_memory()
    adapters, name = load_checkpoint(checkpoint).adapters, plan.config.train.start_from
    assert adapters is not None and name is not None
    base = plan.start.kept_base or load_base(replace(adapters.base, name=name), str(folder.path)).weights
    add_merged_weights(checkpoint, adapters, base)
    del base
    runtime.release_freed_memory()


def remove_trainer_states(folder: RunFolder) -> None:
    """The optimizer's moments are up to twice as large as the model, and `--from` begins without them."""
    for step in folder.saved_steps():
        path = folder.checkpoint(step) / TRAINER_STATE
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            notes.warning(f"Could not remove {path}, which is no longer needed: {error.strerror}.")
