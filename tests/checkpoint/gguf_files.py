"""GGUF files and Ollama stores for the tests."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import gguf

from gptcli.export.gguf import build_gguf, write_gguf
from gptcli.model.architecture import DeltaSizes
from tests.pretrained import GEMMA_LAYOUT, ROPE_SCALINGS, hub_tokenizer
from tests.support import tiny_checkpoint

SHAPE = {"width": 64, "head_dim": 16, "context": 256}
# What llama.cpp demands of each family, with value heads that it orders otherwise than we do.
LAYOUTS = {
    "modern": {},
    "llama": {"rope_scaling": ROPE_SCALINGS["llama3"]},
    "gpt2": {},
    "qwen2": {"rope_scaling": ROPE_SCALINGS["yarn"]},
    "gemma3": GEMMA_LAYOUT,
    "granite": {},
    "granite4": {},
    "lfm2": {"layers": 3},
    "qwen3_5": {
        "rotary_dim": 8,
        "delta_sizes": DeltaSizes(key_heads=2, value_heads=4, key_dim=32, value_dim=32),
    },
}


def portable(family="llama", style="smollm", template=None, **changes):
    """A tiny model that llama.cpp can run."""
    checkpoint = tiny_checkpoint(family, hub_tokenizer(style), **SHAPE | LAYOUTS[family] | changes)
    return replace(checkpoint, chat_template=template)


def written(checkpoint, dtype="f32", metadata=None, change=lambda writer: None, name="model.gguf"):
    """The name of the exported file. In `metadata`, None removes a key."""
    writer = build_gguf(checkpoint, "model", dtype, None)
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    change(writer)
    write_gguf(writer, Path(name))
    return name


def add_to_store(store, place, file, config=None, **layers):
    """Store a model as Ollama does. `place` is like "registry.ollama.ai/library/mine/latest"."""

    def blob(kind, content):
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    listed = [blob(kind, content) for kind, content in ({"model": Path(file).read_bytes()} | layers).items()]
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"config": blob("config", config or {}), "layers": listed}))
    return manifest
