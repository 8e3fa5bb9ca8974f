"""Exporting a model as a folder that transformers loads with no custom code."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import save_tensors
from gptcli.checkpoint.huggingface import classifier, files
from gptcli.checkpoint.huggingface.config import DOCUMENTS, config_from_architecture
from gptcli.checkpoint.huggingface.generation import generation_config
from gptcli.checkpoint.huggingface.tensors import HEAD, to_transformers
from gptcli.data.classes import Classes
from gptcli.export.checks import DTYPES, check_exportable, converted, refusal
from gptcli.export.destination import exporting
from gptcli.export.vocabulary import as_hub_tokenizer, stop_ids

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- gptcli
---

# {name}

A decoder-only language model, exported by gptcli. transformers loads it as `{model_class}`.

| | |
|---|---|
| parameters | {parameters:,} ({dtype}) |
| layers | {arch.layers} |
| width | {arch.width} |
| heads | {arch.heads} for queries, {arch.kv_heads} for keys and values |
| context | {arch.context:,} tokens |
| vocabulary | {arch.vocab_size:,} tokens |

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({name!r})
model = AutoModelForCausalLM.from_pretrained({name!r})
inputs = {inputs}
ids = model.generate(**inputs, {options}max_length={length})
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```

Prompt and sample together should fit in the context. The model may repeat passages of the text it
learned from, and what it writes need not be true.
"""
_CLASSIFIER_CARD = """\
---
library_name: transformers
pipeline_tag: text-classification
tags:
- gptcli
---

# {name}

A text classifier with {count:,} labels, exported by gptcli. transformers loads it as `{model_class}`.

```python
from transformers import pipeline

classify = pipeline("text-classification", {name!r}, truncation=True)
print(classify({template!r}))
```

Put a row's columns in the places in braces. The model reads the first {window:,} tokens of a text.
"""
_CHAT_INPUTS = """\
tokenizer.apply_chat_template(
    {messages},
    add_generation_prompt=True, return_tensors="pt", return_dict=True,
)"""


def export_huggingface(checkpoint: Checkpoint, out: Path, dtype: str = "f32") -> None:
    check_exportable(checkpoint, "transformers")
    if checkpoint.classes and checkpoint.arch.attention_multiplier:
        checkpoint = _granite_as_llama(checkpoint)
    arch = checkpoint.arch
    if checkpoint.classes and arch.family == "lfm2":
        raise refusal(checkpoint, "transformers has no LFM2 classifier", "gptcli")
    if arch.family in ("llama", "gemma3") and arch.width % arch.heads:
        reason = f"transformers has no {arch.family} model whose width is not a multiple of its heads"
        raise refusal(checkpoint, reason, "gguf or gptcli")
    tensors = converted(to_transformers(checkpoint.weights, arch), dtype)
    config = config_from_architecture(arch) | _token_ids(checkpoint)
    config["torch_dtype"] = str(DTYPES[dtype]).removeprefix("torch.")
    if checkpoint.documents == "line":
        config[DOCUMENTS] = "line"
    if checkpoint.classes:
        tensors.pop(HEAD, None)
        tensors |= converted({classifier.HEAD: checkpoint.classifier["weight"]}, dtype)
        _export_classifier(checkpoint, checkpoint.classes, out, config, tensors)
        return
    card = _model_card(checkpoint, out.name, config["architectures"][0], dtype)
    texts = {files.CONFIG: _json(config), "README.md": card}
    texts |= tokenizer_files(checkpoint) | generation_files(checkpoint)
    write_folder(out, texts, files.WEIGHTS, tensors)


def _granite_as_llama(model: Checkpoint) -> Checkpoint:
    """The same classifier with its multipliers in its weights, as transformers has no Granite classifier."""
    arch, weights = model.arch, dict(model.weights)
    weights["embedding.weight"] = weights["embedding.weight"].float() * arch.embedding_scale
    for name in [name for name in weights if ".attention.qkv." in name]:
        weights[name] = weights[name].to(torch.float32, copy=True)
        weights[name][: arch.query_width] *= arch.attention_scale * arch.head_dim**0.5
    llama = replace(arch, embedding_multiplier=1.0, attention_multiplier=None, fused_mlp=False)
    return replace(model, arch=llama, weights=weights)


def _export_classifier(
    checkpoint: Checkpoint, classes: Classes, out: Path, config: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    # transformers reads the last token that is not padding, so a batch needs a pad token.
    tokenizer = as_hub_tokenizer(checkpoint.tokenizer)
    pad = next((token for token in (tokenizer.pad_id, tokenizer.end_id) if token is not None), None)
    config |= classifier.classifier_config(classes, config["architectures"][0]) | {"pad_token_id": pad}
    settings = {
        "pad_token": None if pad is None else tokenizer.control_names[pad],
        "padding_side": "right",
        "model_max_length": classes.window,
        "split_special_tokens": True,  # a text that spells a control token is plain text, as in training
    }
    card = _CLASSIFIER_CARD.format(
        name=out.name, model_class=config["architectures"][0], count=len(classes.labels), **vars(classes)
    )
    texts = {files.CONFIG: _json(config), "README.md": card} | tokenizer_files(checkpoint, **settings)
    write_folder(out, texts, files.WEIGHTS, tensors)


def write_folder(
    out: Path, texts: dict[str, str], weights_file: str, tensors: dict[str, Tensor], **metadata: str
) -> None:
    with exporting(out) as partial:
        partial.mkdir()
        save_tensors(partial / weights_file, tensors, {"format": "pt"} | metadata)
        for name, text in texts.items():
            (partial / name).write_text(text, encoding="utf-8", newline="\n")


def tokenizer_files(checkpoint: Checkpoint, **changes: Any) -> dict[str, str]:
    tokenizer = as_hub_tokenizer(checkpoint.tokenizer)
    settings = tokenizer.roles | {
        # A model's own class, such as Qwen2Tokenizer, would replace the split in tokenizer.json by its own.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": checkpoint.arch.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return {files.TOKENIZER: tokenizer.definition, files.TOKENIZER_CONFIG: _json(settings | changes)}


def generation_files(checkpoint: Checkpoint) -> dict[str, str]:
    """The model's own generation settings, and its chat template if it has one."""
    ids = _token_ids(checkpoint) | {"eos_token_id": sorted(stop_ids(checkpoint)) or None}
    texts = {files.GENERATION_CONFIG: _json(ids | generation_config(checkpoint))}
    if checkpoint.chat_template is not None:
        texts[files.CHAT_TEMPLATE] = checkpoint.chat_template
    return texts


def _token_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    tokenizer = as_hub_tokenizer(checkpoint.tokenizer)
    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
    return ids if tokenizer.pad_id is None else ids | {"pad_token_id": tokenizer.pad_id}


def _model_card(checkpoint: Checkpoint, name: str, model_class: str, dtype: str) -> str:
    needs_word = checkpoint.tokenizer.start_id is None or checkpoint.tokenizer.lead_in
    opening = '"The"' if needs_word else "tokenizer.bos_token or tokenizer.eos_token"
    plain_inputs = f'tokenizer({opening}, add_special_tokens=False, return_tensors="pt")'
    messages = [{"role": "user", "content": "Hello"}]
    if system := checkpoint.generate.get("system"):
        messages.insert(0, {"role": "system", "content": system})
    chat_inputs = _CHAT_INPUTS.format(messages=json.dumps(messages, ensure_ascii=False))
    options = "" if "do_sample" in generation_config(checkpoint) else "do_sample=True, "
    options += "tokenizer=tokenizer, " * ("stop" in checkpoint.generate)  # to find the stop strings
    return _CARD.format(
        name=name,
        model_class=model_class,
        arch=checkpoint.arch,
        parameters=sum(tensor.numel() for tensor in checkpoint.weights.values()),
        dtype=dtype,
        inputs=plain_inputs if checkpoint.chat_template is None else chat_inputs,
        options=options,
        length=min(checkpoint.arch.context, 256),
    )


def _json(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
