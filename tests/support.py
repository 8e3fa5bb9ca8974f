"""Small models and texts for the tests, and the skips for what a machine may lack."""

import functools
import random
from pathlib import Path

import pytest
import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.data.classes import Classes
from gptcli.model import edits
from gptcli.model.architecture import FAMILIES, IMPORTED_FAMILIES, Architecture, DeltaSizes
from gptcli.model.transformer import Transformer
from gptcli.tokenizer.learning import BpeLearner

ROOT = Path(__file__).parent.parent

_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
_TINY_SWITCHES = {
    "gemma3": {"sliding_window": 11, "sliding_layers": (0,), "sliding_rope_theta": 100.0},
    "granite": _GRANITE,
    "granite4": _GRANITE,
    "qwen3_5": {
        "mixers": ("delta_net", "attention"),
        "rotary_dim": 4,
        "conv_size": 4,
        "delta_sizes": DeltaSizes(key_heads=2, value_heads=4, key_dim=8, value_dim=12),
    },
}
ALL_FAMILIES = {
    name: one | _TINY_SWITCHES.get(name, {}) for name, one in (FAMILIES | IMPORTED_FAMILIES).items()
}

# The start of a script that runs a copy of the package. An editable install's import hook would find the
# clone, so the plain search of sys.path has to come first.
FIND_THE_COPY = "import importlib.machinery, sys; sys.meta_path.insert(0, importlib.machinery.PathFinder)\n"
RUN_THE_COPY = FIND_THE_COPY + "from gptcli.cli.main import main; main()"


def prose(sentences=400, seed=0):
    """Made-up text with a grammar that a tiny model can learn."""
    rng = random.Random(seed)
    who = ["The miller", "A grey heron", "Our neighbour", "The old ferry", "Nobody", "The café's cat"]
    does = ["watches", "crosses", "remembers", "avoids", "paints", "measures", "follows"]
    what = ["the river", "a narrow bridge", "the orchard", "every lantern", "the north road", "two boats"]
    when = ["at dawn", "in winter", "after the rain", "on market day", "before supper"]
    lines = (" ".join(rng.choice(part) for part in (who, does, what, when)) for _ in range(sentences))
    return "".join(line + rng.choice([". ", ". ", ".\n", ".\n\n"]) for line in lines)


def learn_bpe(documents, vocab_size, kind="bpe"):
    return BpeLearner(kind, documents, vocab_size, threads=1).tokenizer(vocab_size)


@functools.cache
def tiny_tokenizer():
    return learn_bpe([prose()], 320)


def tiny_model(family="modern", seed=0, dropout=0.0, **changes):
    """Every weight is random and large, so that a wrong layout or a lost bias shows."""
    shape = {"vocab_size": 320, "context": 32, "layers": 2, "width": 32, "mlp_width": 64}
    heads = {"heads": 4, "kv_heads": 4 if family == "gpt2" else 2, "head_dim": 8}
    module = Transformer(Architecture(**shape | heads | ALL_FAMILIES[family] | changes), dropout)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        parameter.data.normal_(mean, 0.3, generator=generator)
    return module.eval()


def tiny_checkpoint(family="modern", tokenizer=None, **changes):
    tokenizer = tokenizer or tiny_tokenizer()
    module = tiny_model(family, **{"vocab_size": tokenizer.vocab_size} | changes)
    return Checkpoint(f"tiny-{family}", module.arch, module.state_dict(), tokenizer)


def tiny_classifier(labels=("card", "cash", 7), template="{text}", **changes):
    checkpoint = tiny_checkpoint(**changes)
    weight = torch.randn(len(labels), checkpoint.arch.width, generator=torch.Generator().manual_seed(0))
    checkpoint.classifier = {"weight": 0.3 * weight}
    checkpoint.classes = Classes(tuple(labels), "label", template, checkpoint.arch.context)
    return checkpoint


def edit_model(monkeypatch, *patch):
    """Make a change by `monkeypatch.setattr(*patch)`, and have it look like an edit to layers.py."""
    monkeypatch.setattr(*patch)
    sources = edits._SOURCES | {"layers.py": b"edited = True"}
    monkeypatch.setattr(edits, "_SOURCES", sources)
    monkeypatch.setattr(edits, "_read_sources", lambda: sources)
    monkeypatch.setattr(edits, "_edited_files", set())


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public corpus {name} is not in ../shared/data")
    return path


@functools.cache
def hub_folder(model_id):
    import huggingface_hub

    patterns = ["*.json", "merges.txt", "model.safetensors", "*.jinja"]
    try:
        folder = huggingface_hub.snapshot_download(model_id, allow_patterns=patterns, ignore_patterns="*/*")
    except Exception as error:
        pytest.skip(f"{model_id} cannot be fetched from the Hugging Face Hub: {type(error).__name__}")
    return Path(folder)
