"""The files of a run and of a checkpoint, with checksums that match, as in a file made to do harm."""

import hashlib
import json
from pathlib import Path

from gptcli.checkpoint.format import MANIFEST, save_checkpoint
from gptcli.checkpoint.runs import RunFolder, RunRecord
from gptcli.model.future import FutureHeads
from gptcli.quantization.quantize import quantize_checkpoint
from gptcli.tokenizer.characters import CharTokenizer
from tests.fuzzing.folders import Folders, contents, use_model
from tests.fuzzing.folders import mutate as mutate
from tests.pretrained import ROPE_SCALINGS, hub_tokenizer
from tests.support import tiny_checkpoint

LETTERS = CharTokenizer("abc ")


def _write_run(folder):
    run = RunFolder(folder)
    run.write_record(RunRecord(updated=1.0, requested={"train.steps": 4}, data_fingerprint="0"))
    checkpoint = tiny_checkpoint(layers=1, rope_scaling=ROPE_SCALINGS["yarn"])
    heads = FutureHeads(checkpoint.arch, 1).state_dict()
    checkpoint.future = {name: weight.fill_(0.1) for name, weight in heads.items()}
    save_checkpoint(run.checkpoint(4), checkpoint, {"step": 4, "best_step": 4})


def _alone(checkpoint):
    return lambda folder: save_checkpoint(folder, checkpoint)


def _unsealed(files):
    """A record without its own checksum is read as it is, so the checks behind that one are reached."""
    for name in files:
        if name.endswith((MANIFEST, "run.json")):
            stored = json.loads(files[name])
            stored.pop("checksum", None)
            files[name] = json.dumps(stored).encode()
    return files


_WRITERS = {
    "run": _write_run,
    "gpt2": _alone(tiny_checkpoint("gpt2", LETTERS, layers=1)),
    "int8": _alone(quantize_checkpoint(tiny_checkpoint("llama", LETTERS, layers=1), "int8")),
    "hub": _alone(tiny_checkpoint("classic", hub_tokenizer("prepend"), layers=1)),
}
FOLDERS = Folders({sample: _unsealed(contents(write)) for sample, write in _WRITERS.items()})
SEEDS = FOLDERS.seeds


def read(data: bytes, folder: Path) -> None:
    changed = FOLDERS.write(data, folder)
    if changed.name not in (MANIFEST, "run.json"):
        manifest = json.loads(changed.with_name(MANIFEST).read_bytes())
        manifest["sha256"][changed.name] = hashlib.sha256(changed.read_bytes()).hexdigest()
        changed.with_name(MANIFEST).write_text(json.dumps(manifest))
    use_model(folder)
